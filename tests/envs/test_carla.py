import importlib
import importlib.util
import json
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from harness.config.compose import compose
from harness.envs.checks.checked import CheckedEnv
from harness.errors import CannotMakeEnv

FAKE = Path(__file__).parent.parent / "fake_carla"
REAL_DOCSTRINGS = """
import carla, json
classes = {name: kind for name, kind in vars(carla).items() if isinstance(kind, type)}
print(json.dumps({f"{name}.{member}": str(getattr(getattr(kind, member, None), "__doc__", ""))
                  for name, kind in classes.items() for member in dir(kind)}))
"""


@pytest.fixture
def served(monkeypatch):
    """Starts the fake server, and gives the overrides for an env on it."""
    monkeypatch.syspath_prepend(FAKE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serve = importlib.import_module("server").serve
        threading.Thread(target=serve, args=(listener, 0), daemon=True).start()
        yield ["env=carla", f"env.server.address=127.0.0.1:{listener.getsockname()[1]}"]
    for name in ("carla", "server", "harness.envs.simulators.driving.carla_env"):
        del sys.modules[name]


@pytest.fixture
def driven(served):
    """Returns an episode that steers into the next lane, and what the adapter used of the client."""
    env = CheckedEnv(compose(served).env)
    env.reset(0, None)
    outcomes = [env.step(np.int64(action)) for action in [21] * 2 + [26] * 5]
    env.close()
    return outcomes, sys.modules["carla"].USED


def test_a_town_that_the_server_lacks_is_refused_with_those_that_it_has(served):
    with pytest.raises(
        CannotMakeEnv, match=r"no Town99\. Set env\.kwargs\.town to one of: Town04, Town10HD_Opt"
    ):
        CheckedEnv(compose([*served, "env.kwargs.town=Town99"]).env)


def test_the_adapter_gives_the_stubs_reward_and_the_newest_frame_as_rgb(driven):
    outcomes, _ = driven
    assert [outcome.reward for outcome in outcomes] == [1, 1, 1, 1, 0, 0, 0]
    assert [outcome.terminated for outcome in outcomes] == [False] * 6 + [True]
    assert outcomes[0].observation["observation"][0, 0].tolist() == [3, 2, 12]


@pytest.mark.skipif(not importlib.util.find_spec("carla"), reason="CARLA has no client for this Python")
def test_every_call_fits_a_signature_of_the_real_client(driven):
    real = json.loads(
        subprocess.run([sys.executable, "-I", "-c", REAL_DOCSTRINGS], capture_output=True, check=True).stdout
    )
    _, used = driven
    assert len(used["calls"]) > 30
    assert [pair for pair in used["attributes"] if ".".join(pair) not in real] == []
    for owner, method, positional, keywords in used["calls"]:
        overloads = re.findall(rf"^{method}\((.*)\) -> ", real[f"{owner}.{method}"], re.MULTILINE)
        assert any(fits(overload, positional, keywords) for overload in overloads), (owner, method, overloads)


def fits(overload, positional, keywords):
    _self, *parameters = re.findall(r"\(\w+\)(\w+)(=?)", overload)
    rest = dict(parameters[positional:])
    required = {name for name, has_default in rest.items() if not has_default}
    return positional <= len(parameters) and required <= set(keywords) <= set(rest)


@pytest.mark.docker
def test_a_server_runs_under_its_own_cap_and_is_replaced_when_it_leaks_past_it(new_run, engine):
    server = [
        f"env.server.image={engine.image_id}",
        "env.server.gpus=0",
        "env.server.memory=160MiB",
        "env.pip=[]",
        f"env.server.command=[/opt/venv/bin/python,'{FAKE}/server.py','200']",
        f"env.data='{FAKE}'",
    ]
    run = new_run(
        "env=carla", f"env.code={FAKE}", *server, "train.steps=600", "budget.memory=1500MiB", "runtime=docker"
    )
    run.start().until(lambda: run.events("start"))
    caps = sorted(container.attrs["HostConfig"]["Memory"] // 2**20 for container in run.containers())
    assert run.wait() == 0, run.output
    assert caps == [160, 256, 1084]
    assert {event["role"] for event in run.events("oom", "crash", "hang")} == {"server"}
    assert run.events("oom")[0]["cap_bytes"] == 160 * 2**20
    assert run.record["restarts"] == 0
    assert run.record["exact"] is False
    assert run.containers() == []

"""A worker leaves out the imports that it cannot need, and takes the rest from one file in an image."""

import gc
import importlib
import inspect
import json
import os
import subprocess
import sys

import pytest
from tensorboardX.record_writer import RecordWriter

from bootstrap import ROOT
from harness.config.compose import compose
from harness.host.runtimes.base import PYTHON
from harness.util import assets, event_protos, imports
from harness.worker import bytecode, portable
from harness.worker.protocol.tasks import EvaluateTask, ExportTask, TrainerTask
from harness.worker.roles import ahead
from tests.inprocess import Trainer

SOON = ["agent.learning_starts=20", "agent.batch_size=4"]
PUZZLE = ["env=gym", f"env.code={ROOT / 'examples'}", "env.id=puzzles:Doors"]
RUNS = {
    "dqn": ["agent=dqn", "env=carla_stub", "agent.prioritized=true", *SOON],
    "ppo": ["agent=ppo", "env=cartpole", "agent.rollout_steps=20", "agent.batch_size=4"],
    "gaussian": ["agent=ppo", "env=pendulum", "agent.rollout_steps=20", "agent.batch_size=4"],
    "sac": ["agent=sac", "env=pendulum", "agent.layer_norm=true", "agent.orthogonal_init=true", *SOON],
    "td3": ["agent=td3", "env=pendulum", "train.overlap=true", *SOON],
}
RUNS = {name: [*overrides, "train.steps=24"] for name, overrides in RUNS.items()}
TRAIN = """
import json, pathlib, sys
from harness.config.compose import compose
from harness.worker.protocol.tasks import TrainerTask
from harness.worker.roles import ahead
ahead.import_agent(TrainerTask(config=compose(["env=cartpole"]).for_workers()))
from tests.inprocess import Trainer
runs = json.loads(sys.argv[1])
weights = {name: Trainer(pathlib.Path(name).resolve(), *runs[name]).train().result[0] for name in runs}
print(json.dumps([weights, sorted(sys.modules)]))
"""
IN_IMAGE = """
from harness.util import assets
from harness.worker import bytecode
with bytecode.used():
    import torch
print(type(torch.nn.__loader__).__module__, assets.source_digest(), assets.digest(assets.source_files()))
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The folder of a package `heavy`, which has a module `light`."""
    folder = tmp_path / "heavy"
    folder.mkdir()
    (folder / "__init__.py").write_text("VALUE = 1")
    (folder / "light.py").write_text("VALUE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    forget_package()


def forget_package():
    sys.modules.pop("heavy", None)
    sys.modules.pop("heavy.light", None)


def test_a_deferred_package_runs_only_at_its_first_use(package):
    with imports.deferring("heavy"):
        assert importlib.import_module("heavy.light").VALUE == 2
    heavy = importlib.import_module("heavy")
    assert not hasattr(heavy, "__wrapped__")
    assert "VALUE" not in vars(heavy)
    assert heavy.VALUE == 1
    assert not hasattr(heavy, "OTHER")


def test_the_collector_is_left_as_it_was():
    with imports.without_collection():
        with imports.without_collection():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


def test_our_agents_reach_the_same_weights_without_torchs_tracing(tmp_path):
    """After a change of torch's version, see that this holds, and then name it in TRIED_TORCH."""
    environment = os.environ | portable.variables(True) | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", TRAIN, json.dumps(RUNS)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    weights, loaded = json.loads(done.stdout.splitlines()[-1])
    assert "torch._refs" not in loaded
    assert "tensorboardX.writer" not in loaded
    for name, overrides in RUNS.items():
        assert weights[name] == Trainer(tmp_path / f"usual-{name}", *overrides).train().result[0]


@pytest.mark.parametrize(
    ("task", "overrides", "may_trace"),
    [
        (TrainerTask(), ["env=cartpole"], False),
        (TrainerTask(probe=True), ["env=cartpole"], False),
        (EvaluateTask(), ["env=cartpole"], False),
        (TrainerTask(), [*PUZZLE, "env.sidecar=true"], False),
        (TrainerTask(), [*PUZZLE, "env.sidecar=false"], True),
        (TrainerTask(), ["env=cartpole", "callbacks=[{_target_:mine.Callback}]"], True),
        (TrainerTask(), ["env=cartpole", "agent.activation=gelu"], True),
        (TrainerTask(), ["env=pendulum", "agent=td7"], True),
        (TrainerTask(only_begins=True), ["env=cartpole"], True),
        (ExportTask(), ["env=cartpole"], True),
    ],
)
def test_all_of_torch_is_there_for_a_trace_and_for_the_users_code(task, overrides, may_trace):
    assert ahead._may_trace(task, compose(overrides)) == may_trace


def test_an_event_is_written_as_tensorboardx_writes_it(tmp_path):
    event = event_protos.Event(wall_time=1.5, step=7)
    writer = RecordWriter(str(tmp_path / "events"))
    writer.write(event.SerializeToString())
    writer.close()
    assert event_protos.as_record(event) == (tmp_path / "events").read_bytes()


@pytest.fixture
def packed(package, tmp_path, monkeypatch):
    """A file with the bytecode of `heavy`, whose source has since changed."""
    light = importlib.import_module("heavy.light")
    with monkeypatch.context() as patched:
        patched.setattr(sys, "modules", {"heavy": sys.modules["heavy"], "heavy.light": light})
        bytecode.write(tmp_path / "bytecode")
    forget_package()
    (package / "light.py").write_text("VALUE = 300")
    return tmp_path / "bytecode"


def test_a_module_comes_from_the_file_and_looks_as_usual(package, packed):
    with bytecode.used(packed):
        light = importlib.import_module("heavy.light")
    assert light.VALUE == 2
    assert sys.modules["heavy"].__path__ == [str(package)]
    assert inspect.getsource(light) == "VALUE = 300\n"
    assert importlib.reload(light).VALUE == 300


def test_a_module_that_is_not_on_the_path_does_not_come_from_the_file(packed, tmp_path):
    sys.path.remove(str(tmp_path))
    with bytecode.used(packed), pytest.raises(ModuleNotFoundError):
        importlib.import_module("heavy")


@pytest.mark.docker
def test_an_image_has_the_file_and_its_sources_digest(engine):
    output = engine.client.containers.run(
        engine.image_id,
        entrypoint=[PYTHON, "-c", IN_IMAGE],
        working_dir="/opt/app",
        network_mode="none",
        remove=True,
    )
    assert output.decode().split() == [bytecode.__name__, assets.source_digest(), assets.source_digest()]

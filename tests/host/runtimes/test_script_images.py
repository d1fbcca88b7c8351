"""A script without harness.job in Docker: with the versions that it pins, and in an image of its own."""

import csv
import io
import re
import subprocess
import tarfile

import pytest
from tensorboardX import SummaryWriter

from harness import api
from harness.errors import Refused

pytestmark = [pytest.mark.docker, pytest.mark.slow, pytest.mark.timeout(600)]

# Gymnasium 1.0 has neither `final_info` nor `final_observation` here.
OLD_STYLE = """
import os, pathlib, time
import gymnasium, torch
from tensorboardX import SummaryWriter

assert os.path.realpath(torch.__file__).startswith("/opt/venv/")
envs = gymnasium.vector.SyncVectorEnv(
    [lambda: gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1"))]
)
envs.reset(seed=0)
with SummaryWriter() as writer:
    for step in range(600):
        *_, truncated, info = envs.step(envs.action_space.sample())
        if truncated[0]:
            writer.add_scalar("charts/episodic_return", info["final_info"][0]["episode"]["r"].item(), step)
while not pathlib.Path("go").exists():
    time.sleep(0.1)
"""
# It outgrows its cap once, and then waits for a stop.
SHELL = """
echo "$PYTHONPATH $KEY" > seen
cp logged events.out.tfevents.1
if [ ! -e leaked ]; then : > leaked; x=x; while :; do x=$x$x; done; fi
trap 'echo > saved; exit' TERM
: > waiting
while :; do sleep 1; done
"""


def steps(path):
    with path.open() as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


def test_a_script_that_dies_on_our_gymnasium_runs_and_resumes_with_its_pin(new_run, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "train.py").write_text(OLD_STYLE)
    (code / "requirements.txt").write_text("gymnasium==0.29.1\ntorch>=2\n")
    overrides = [
        "agent=script",
        "agent.path=train.py",
        f"env.code={code}",
        "runtime=docker",
        "budget.memory=1GiB",
    ]

    ours = new_run(*overrides, "agent.packages=harness", "train.retries=1").start()
    assert ours.wait() == 1
    assert "KeyError: 'final_info'" in ours.output

    run = new_run(*overrides).start()
    assert run.until(lambda: run.record.get("steps") == 599), run.output
    api.stop(run.path)
    run.wait()
    (code / "requirements.txt").write_text("gymnasium==1.0.0\n")
    (run.path / "work/go").touch()
    assert run.resume().wait() == 0, run.output
    assert run.record["provenance"]["setting"]["package gymnasium"] == "0.29.1"
    assert run.record["provenance"]["changed"] == {}
    assert steps(run.path / "episodes.csv") == [199, 399, 599]


@pytest.fixture
def bare_image(engine):
    """An image with a shell and no Python, whose variables would break any Python that read them."""
    programs = ["/bin/sh", "/bin/cp", "/bin/sleep"]
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", dereference=True) as archive:
        for path in {*programs, *re.findall(r"(/\S+) \(0x", listed)}:
            archive.add(path)
    name = "harness-test-bare"
    changes = ["ENV PYTHONPATH=/mine PYTHONHOME=/nowhere PATH=/bin", "USER 1234", 'ENTRYPOINT ["/bin/false"]']
    engine.client.api.import_image_from_data(content.getvalue(), repository=name, changes=changes)
    yield name
    engine.client.images.remove(name)


def test_a_script_in_its_own_image_has_the_cap_restarts_secrets_scalars_and_a_stop(
    new_run, tmp_path, bare_image
):
    code = tmp_path / "code"
    with SummaryWriter(str(code)) as writer:
        writer.add_scalar("loss", 1, 7)
    next(code.iterdir()).rename(code / "logged")
    (code / "train.sh").write_text(SHELL)
    overrides = ["agent=script", "agent.args=sh train.sh", f"env.code={code}", "budget.memory=256MiB"]
    with pytest.raises(Refused, match="is not here"):
        api.plan([*overrides, "agent.image=harness-test-absent", f"run.root={tmp_path}"])

    run = new_run(
        *overrides, f"agent.image={bare_image}", "env.secrets=KEY", environment={"KEY": "hush-1234"}
    )
    run.start()
    assert run.until(lambda: (run.path / "work/waiting").exists()), run.output
    api.stop(run.path)
    run.wait()
    assert (run.path / "work/saved").exists()
    assert len(run.events("oom")) == 1
    assert (run.path / "work/seen").read_text() == "/mine hush-1234\n"
    assert steps(run.path / "metrics.csv") == [7]
    assert run.record["steps"] == 7

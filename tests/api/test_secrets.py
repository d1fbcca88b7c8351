"""env.variables and env.secrets reach the user's code, and no secret is stored or shown. All are made up."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from harness import api
from harness.config import frozen, schema
from harness.host.runtimes import containers
from harness.host.supervise.progress import Silent
from harness.host.trackers.source import Source
from harness.storage import record
from harness.storage.folder import RunFolder
from tests.support import ENVS, QUICK

SECRET = "m4de-up-" + "s3cret"
CARELESS = [*QUICK, "env=gym", f"env.code={ENVS}", "env.id=leaky:Careless", "eval.every_steps=0"]
GIVEN = ["env.variables.LEVEL=07", "env.secrets=[SIM_KEY]"]
PRINTED = "level 07, key <hidden> of 14 characters"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("SIM_KEY", SECRET)


def holds_secret(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return SECRET.encode() in content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return any(holds_secret(archive.read(name)) for name in archive.namelist())


def with_secret(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return [path for path in files if holds_secret(path.read_bytes())]


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    """A run whose env raised once in its sidecar, with all that it said."""
    home = tmp_path_factory.mktemp("careless")
    said = []
    watcher = Silent()
    watcher.say = said.append
    own = [f"env.variables.MARKS={home}", "env.kwargs.fails=true", "env.sidecar=true", "runtime=local"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIM_KEY", SECRET)
        run = api.train([*CARELESS, *GIVEN, *own, "train.steps=300", f"run.root={home}"], watcher=watcher)
    return run, "\n".join(said)


def test_a_secret_that_an_env_prints_raises_and_keeps_is_stored_nowhere(careless):
    run, said = careless
    assert run.state == "done"
    assert f"[sim] {PRINTED}" in (run.path / "run.log").read_text()
    assert "<hidden> was not accepted" in run.record.last_error
    assert SECRET not in said
    assert with_secret(run.path, os.environ["HARNESS_CACHE"]) == []


def test_each_start_reads_the_secret_anew_and_is_refused_without_it(careless, tmp_path, monkeypatch):
    path = shutil.copytree(careless[0].path, tmp_path / "copy")
    monkeypatch.delenv("SIM_KEY")
    for start in (lambda: api.resume(path, ["train.steps=320"]), lambda: api.evaluate(path, episodes=1)):
        with pytest.raises(api.Refused, match=r"env\.secrets names SIM_KEY"):
            start()
    monkeypatch.setenv("SIM_KEY", "the-next-key")
    assert api.resume(path, ["train.steps=320"]).record.inexact_reasons == []
    assert "key <hidden> of 12 characters" in (path / "run.log").read_text()
    assert api.evaluate(path, episodes=1).episodes == 1


@pytest.mark.parametrize("debug", [False, True])
def test_a_script_gets_both_and_the_caller_keeps_its_own_environment(tmp_path, debug):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(
        "import os\n"
        "open('seen', 'w').write(os.environ['LEVEL'] + os.environ['SIM_KEY'][::-1])\n"
        "raise ValueError(os.environ['SIM_KEY'])\n"
    )
    script = ["agent=script", "agent.path=train.py", f"env.code={tmp_path}/code", "train.retries=1"]
    run = api.train([*script, *GIVEN, "runtime=local", f"run.root={tmp_path}/runs"], debug=debug)
    assert (run.path / "work/seen").read_text() == f"07{SECRET[::-1]}"
    assert "ValueError: <hidden>" in run.message
    assert with_secret(run.path) == []
    assert "LEVEL" not in os.environ


@pytest.mark.docker
def test_a_container_gets_the_secret_and_its_engine_does_not(tmp_path, monkeypatch):
    inspected = []
    start = containers.DockerRuntime.start

    def inspecting(runtime, spec):
        process = start(runtime, spec)
        inspected.append(runtime.client.api.inspect_container(process.container.id))
        return process

    monkeypatch.setattr(containers.DockerRuntime, "start", inspecting)
    own = ["env.sidecar=true", "runtime=docker", "train.steps=20", f"run.root={tmp_path}"]
    run = api.train([*CARELESS, *GIVEN, *own])
    assert f"[sim] {PRINTED}" in (run.path / "run.log").read_text()
    assert {each["Config"]["Labels"]["harness.role"] for each in inspected} == {"probe", "trainer", "sim"}
    assert SECRET not in json.dumps(inspected)


def test_an_older_run_with_a_secret_setting_opens_and_shows_it_nowhere(careless, tmp_path, monkeypatch):
    monkeypatch.delenv("SIM_KEY")
    folder = RunFolder(shutil.copytree(careless[0].path, tmp_path / "old"))
    run = record.read(folder)
    run.config["env"]["kwargs"] |= {"api_key": SECRET, "server": f"http://me:{SECRET}@127.0.0.1"}
    run.provenance.asked = run.config
    run.provenance.command.append(f"env.kwargs.api_key={SECRET}")
    run.state = "failed"
    run.message = f"{SECRET} was not accepted"
    run.inexact_reasons = [run.message]
    run.write(folder)
    folder.config.write_bytes(frozen.dump(schema.validate(run.config)))
    assert api.verify(folder.path).ok
    page = api.report(folder.path, output=tmp_path / "shared")
    pack = api.pack(folder.path, output=tmp_path / "shared")
    assert "env.kwargs.api_key" in page.read_text()
    assert pack.hidden_keys == ["env.kwargs.api_key", "env.kwargs.server"]
    assert with_secret(tmp_path / "shared") == []
    assert Source(folder).settings["env.kwargs.server"] == "http://me:<hidden>@127.0.0.1"


CHATTY = """
import os
from gymnasium.envs.classic_control import CartPoleEnv

class Chatty(CartPoleEnv):
    def __init__(self, fails=False):
        super().__init__()
        self.fails = fails
        self.requests = []

    def reset(self, **arguments):
        self.requests = [*self.requests[-3:], f"key={os.environ['SIM_KEY']}&seed={arguments['seed']}"]
        assert "<env" not in self.requests[0]
        return super().reset(**arguments)

    def step(self, action):
        if self.fails and self.np_random_seed % 2:
            raise RuntimeError(f"refused {self.requests[-1]}")
        return super().step(action)
"""


def test_a_secret_in_found_state_in_a_projects_file_or_in_a_failed_evaluation_is_stored_nowhere(tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "chatty.py").write_text(CHATTY)
    (code / "notes.txt").write_text(f"my key is {SECRET}")
    task = [*QUICK, "env=gym", f"env.code={code}", "env.id=chatty:Chatty", *GIVEN, "runtime=local"]
    run = api.train([*task, "train.steps=90", "eval.every_steps=80", f"run.root={tmp_path}/runs"])
    assert run.state == "done", run.message
    assert run.record.exact
    assert "refused key=<hidden>" in api.evaluate(run.path, ["env.kwargs.fails=true"], episodes=8).failure
    assert with_secret(run.path) == []

"""Which role does a task, and which image a stored run goes on in."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import create_model

from harness.config.compose import compose
from harness.config.schema import Config, TrainConfig
from harness.host.runtimes import apptainer, choose, containers, image, image_file, stages
from harness.worker.main import ROLES
from harness.worker.protocol import version
from harness.worker.protocol.tasks import EvaluateTask, ExportTask, SidecarTask, TrainerTask

TODAYS_LABELS = {version.IMAGE_LABEL: version.label()}
OTHER_LABELS = [{}, {version.IMAGE_LABEL: "2-00000000"}]


@pytest.mark.parametrize(
    ("task_type", "agent", "fields", "role"),
    [
        (TrainerTask, "dqn", {}, "trainer"),
        (TrainerTask, "dqn", {"probe": True}, "probe"),
        (TrainerTask, "script", {"probe": True}, "script"),
        (TrainerTask, "rllib", {"probe": True}, "rllib"),
        (EvaluateTask, "ppo", {}, "evaluate"),
        (EvaluateTask, "rllib", {}, "rllib_evaluate"),
        (ExportTask, "ppo", {}, "export"),
        (ExportTask, "rllib", {}, "rllib_export"),
        (SidecarTask, "dqn", {"port": 1, "token": "a"}, "sidecar"),
    ],
)
def test_a_task_goes_to_the_role_that_reads_it(task_type, agent, fields, role):
    assert task_type(config={"agent": {"name": agent}}, **fields).role == role
    assert ROLES[role].task is task_type


@pytest.mark.parametrize("role", ROLES)
def test_each_role_has_its_module(role):
    assert importlib.util.find_spec(ROLES[role].module)


def test_a_new_config_key_is_another_protocol(monkeypatch):
    train = create_model("Train", __base__=TrainConfig, later_key=(int, 0))
    monkeypatch.setattr(version, "Config", create_model("Later", __base__=Config, train=(train, ...)))
    assert version.label.__wrapped__() != version.label()


def test_only_the_thin_stage_of_an_image_has_the_label():
    packages, source = stages.stages(compose([]), "cpu")
    assert version.IMAGE_LABEL.encode() not in packages.files["Dockerfile"]
    assert f"LABEL {version.IMAGE_LABEL}={version.label()}".encode() in source.files["Dockerfile"]


def choose_in_engine(monkeypatch, own_labels):
    """Returns the image that a run of the image sha256:own gets, and what the user is told."""
    images = SimpleNamespace(get=lambda name: SimpleNamespace(id=name, labels=own_labels))
    engine = SimpleNamespace(
        client=SimpleNamespace(images=images), is_apart=False, enforcer="Docker", limits_swap=True
    )
    monkeypatch.setattr(containers, "DockerRuntime", lambda kind: engine)
    monkeypatch.setattr(image, "ensure", lambda *_: "sha256:today")
    said = []
    runtime = choose.choose(compose(["runtime=docker"]), said.append, "sha256:own")
    return runtime.image_id, "\n".join(said)


def test_a_run_goes_on_in_its_own_image_while_that_speaks_todays_protocol(monkeypatch):
    image_id, said = choose_in_engine(monkeypatch, TODAYS_LABELS)
    assert image_id == "sha256:own"
    assert "The run's image" not in said


@pytest.mark.parametrize("own_labels", OTHER_LABELS)
def test_a_run_whose_image_speaks_another_protocol_goes_on_in_todays_and_says_so(monkeypatch, own_labels):
    image_id, said = choose_in_engine(monkeypatch, own_labels)
    assert image_id == "sha256:today"
    assert "another protocol" in said


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("own_labels", [TODAYS_LABELS, *OTHER_LABELS])
def test_the_same_holds_for_an_image_file(tmp_path, monkeypatch, own_labels, is_named):
    own = tmp_path / "own.sif"
    own.touch()
    labels = {"own.sif": own_labels | {"harness.id": "sif:own"}, "today.sif": {"harness.id": "sif:today"}}
    monkeypatch.setattr(image_file, "program", lambda: "apptainer")
    monkeypatch.setattr(image_file, "cached", lambda _: tmp_path / "absent.sif" if is_named else own)
    monkeypatch.setattr(image_file, "labels", lambda path: labels[path.name])
    monkeypatch.setattr(image_file, "ensure", lambda *_: Path("today.sif"))
    monkeypatch.setattr(image_file, "check", lambda *_: None)
    monkeypatch.setattr(
        apptainer,
        "ApptainerRuntime",
        lambda path, image_id: SimpleNamespace(image_id=image_id, closes_network=True, enforcer=None),
    )
    config = compose(["runtime=apptainer"]).but(runtime={"image": str(own) if is_named else None})

    said = []
    runtime = choose.choose(config, said.append, "sif:own")
    is_current = own_labels == TODAYS_LABELS
    assert runtime.image_id == ("sif:own" if is_current else "sif:today")
    assert ("another protocol" in said[0]) == (not is_current)

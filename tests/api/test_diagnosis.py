import pytest

from harness import api
from harness.host.runtimes import trial_runs


def verdicts(*overrides):
    return {check.name: check for check in api.doctor(overrides)}


@pytest.mark.docker
def test_the_doctor_tries_the_limits_for_real(tmp_path, monkeypatch):
    checks = verdicts(f"run.root={tmp_path}", "budget=small")
    assert list(checks) == [
        "docker",
        "image",
        "memory limit",
        "swap limit",
        "mount",
        "gpu",
        "memory",
        "disk",
        "path limit",
    ]
    assert [name for name, check in checks.items() if check.verdict == "problem"] == []
    assert checks["memory limit"].finding.endswith("was killed.")
    monkeypatch.setattr(trial_runs, "TAKEN_BYTES", 2**20)  # A container that lives, as under no real limit.
    assert "cgroup" in verdicts(f"run.root={tmp_path}")["memory limit"].remedy


def test_each_problem_comes_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent/docker.sock")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    checks = verdicts(f"run.root={tmp_path}", "run.path_limit=60", "budget.gpus=1", "budget.memory=9TiB")
    remedies = {name: check.remedy for name, check in checks.items() if check.verdict == "problem"}
    assert list(remedies) == ["docker", "gpu", "memory", "path limit"]
    assert "start Docker" in remedies["docker"]
    assert "run.name" in remedies["path limit"]


def script_in(image, tmp_path):
    (tmp_path / "train.py").touch()
    script = ["agent=script", "agent.path=train.py", f"env.code={tmp_path}"]
    return [*script, f"agent.image={image}", f"run.root={tmp_path}"]


@pytest.mark.docker
def test_the_doctor_looks_for_the_users_own_images(tmp_path, engine):
    missing = verdicts(*script_in("nobody/has-this:1", tmp_path))
    assert missing["agent.image"].verdict == "problem"
    assert missing["image"].verdict == "warning"
    assert verdicts(*script_in(engine.image_id, tmp_path))["agent.image"].verdict == "ok"
    server = verdicts("env=carla", "env.server.image=nobody/has-this:1", f"run.root={tmp_path}")
    assert server["env.server.image"].verdict == "problem"


def test_the_doctor_says_that_an_own_image_needs_an_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent/docker.sock")
    checks = verdicts(*script_in("mine:1", tmp_path), "runtime=local")
    assert "needs Docker or Podman" in checks["agent.image"].remedy

from harness.config.compose import compose
from harness.host.runtimes import stages
from harness.util import assets
from harness.worker.protocol import version


def tags(*overrides):
    return [stage.tag for stage in stages.stages(compose(overrides), "cuda13")]


def test_a_change_of_source_rebuilds_only_the_thin_layer(monkeypatch):
    before = tags("env=atari")
    monkeypatch.setattr(assets, "source_files", lambda: {"harness/new.py": b""})
    after = tags("env=atari")
    assert before[:2] == after[:2]
    assert before[2] != after[2]
    thin = stages.stages(compose([]), "cuda13")[-1].files["Dockerfile"]
    assert thin.startswith(b"COPY harness /opt/app/harness\n")
    assert b"install" not in thin


def test_only_the_thin_layer_names_the_protocol():
    packages, thin = stages.stages(compose([]), "cuda13")
    assert f"\nLABEL {version.IMAGE_LABEL}={version.label()}\n".encode() in thin.files["Dockerfile"]
    assert b"LABEL" not in packages.files["Dockerfile"]


def test_extra_packages_are_a_layer_of_their_own_on_the_shared_one():
    plain = tags()
    with_pip = tags("env.pip=mujoco")
    with_apt = tags("env.apt=[libgl1]")
    assert with_pip[0] == plain[0]
    assert with_apt[0] == plain[0]
    assert tags("runtime.base_image=other")[0] != plain[0]
    assert len({plain[1], *with_pip[1:], *with_apt[1:]}) == 5

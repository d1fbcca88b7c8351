"""The user's own config folder."""

import pytest

from harness.config import frozen
from harness.config.compose import Sources, compose
from harness.config.folders import Folders
from harness.errors import Refused
from harness.storage import configs

EXPERIMENT = "# @package _global_\n# Größe\ndefaults:\n  - override /agent: ppo\nseed: 3\nrun:\n  name: été\n"


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / "my [conf], ü" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return Sources(Folders.find(tmp_path / "my [conf], ü"))

    return write


@pytest.mark.parametrize(
    "content",
    [
        EXPERIMENT.encode(),
        EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig"),
        EXPERIMENT.partition("\n")[2].encode(),
    ],
    ids=["clean", "BOM and CRLF", "no package line"],
)
def test_an_experiment_loads_as_people_save_it(save, content):
    config = compose(["+experiment=mine", "agent.epochs=2"], save("experiment/mine.yaml", content))
    assert config.agent.name == "ppo"
    assert config.agent.epochs == 2
    assert config.seed == 3
    assert config.run.name == "été"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EXPERIMENT.replace("  name", "\tname").encode(), "line 7, there is a tab"),
        (EXPERIMENT.encode("cp1252"), "line 2: this is not UTF-8"),
        (EXPERIMENT.encode("utf-16"), "line 1: this is not UTF-8"),
        (b"seed: 1\nseed: 2\n", "line 2, seed is set again"),
        (b"a: &a [1]\nb: [*a, *a]\n", "line 2 it has an alias"),
        (b"seed: 1\nx: \x07\n", "line 2 is a character"),
        ("run:\n  name:\u00a0a".encode(), "line 2 is a no-break space"),
        (b"", "this file has none"),
        (b"just words", "line 1: a config holds"),
        (b"#" * 2**21, "larger than 1 MiB"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_is_named_with_its_line(save, content, message):
    with pytest.raises(Refused, match=rf"mine\.yaml.*{message}"):
        compose(["experiment=mine"], save("experiment/mine.yaml", content))


def test_an_own_env_builds_on_ours_and_a_shadowed_one_is_named(save):
    save("env/cartpole.yaml", b"id: Mine-v0")
    sources = save("env/hill.yaml", b"defaults: [gym, _self_]\nid: MountainCar-v0")
    assert compose(["env=hill"], sources).env.id == "MountainCar-v0"
    with pytest.raises(Refused, match=r"cartpole\.yaml would not be used.*Rename it"):
        compose(["env=cartpole"], sources)
    (warning,) = sources.folders.shadow_warnings()
    assert "cartpole.yaml is not used" in warning


def test_a_whole_config_trains_as_it_is_and_its_text_is_never_interpolated(tmp_path):
    config = compose(["agent=sac", "env=pendulum"]).but(env={"kwargs": {"a": "${oc.env:HOME}"}})
    (tmp_path / "best.yaml").write_bytes(frozen.dump(config))
    sources = Sources(whole=configs.read_whole(tmp_path / "best.yaml"))
    assert compose([], sources) == config
    assert compose(["runtime=local", "seed=4"], sources).runtime.kind == "local"

"""Values as people write them: in any letter case, as tuples and arrays, and with mistakes that are named."""

import re
from pathlib import Path

import numpy as np
import pytest

from harness import api
from harness.config import literals
from harness.config.compose import Sources, changed, compose, without_code
from harness.config.folders import Folders
from harness.config.mappings import typed
from harness.envs.making import decoded
from harness.errors import Refused
from harness.util import paths

URL = "s3://host/runs"


@pytest.fixture
def folder_with(tmp_path):
    def write(name, text):
        path = tmp_path / "conf" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return Sources(Folders.find(tmp_path / "conf"))

    return write


def test_a_choice_may_have_any_letter_case():
    loud = "agent=PPO env=CartPole budget=Small runtime=LOCAL agent.activation=ReLU"
    loud += (
        " agent.recurrent=LSTM agent.compiled=Auto runtime.torch=CPU run.if_exists=Resume track.wandb=Offline"
    )
    assert compose(loud.split()) == compose(loud.lower().split())
    assert compose(["+experiment=Smoke"]) == compose(["+experiment=smoke"])


def test_a_choice_in_a_file_may_have_any_letter_case(folder_with):
    text = "defaults:\n  - override /agent: SAC\nagent:\n  activation: Tanh\nrun:\n  name: Tanh\n"
    config = compose(["experiment=mine"], folder_with("experiment/mine.yaml", text))
    assert config.agent.name == "sac"
    assert config.agent.activation == "tanh"
    assert config.run.name == "Tanh"


def test_letter_case_decides_between_two_files_that_differ_only_in_it(folder_with):
    sources = folder_with("agent/Ppo.yaml", "defaults: [sac, _self_]")
    assert compose(["agent=Ppo"], sources).agent.name == "sac"
    with pytest.raises(Refused, match="There is no agent=PPO"):
        compose(["agent=PPO"], sources)


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_stable_baselines_policy_is_said_to_be_needless(agent):
    with pytest.raises(Refused, match="Leave it out: the networks follow from the observation space"):
        compose([f"agent={agent}", "agent.policy=MlpPolicy"])


@pytest.mark.parametrize(
    ("text", "array"),
    [
        ("np.array([1,2])", np.array([1, 2])),
        ("np.array([[0.5, inf], [-1, 2]], dtype=np.float32)", np.float32([[0.5, np.inf], [-1, 2]])),
        ("array((1,0),dtype='bool')", np.array([True, False])),
        ("numpy.array([3], uint8)", np.uint8([3])),
    ],
)
def test_a_typed_array_reaches_the_env_as_an_array(text, array):
    kwargs = compose(["env=cartpole", f"env.kwargs.goal={text}"]).env.kwargs
    np.testing.assert_array_equal(decoded("env.kwargs", kwargs)["goal"], array, strict=True)


def test_an_array_from_python_or_from_yaml_keeps_its_dtype(folder_with):
    array = np.float32([[0.1, -np.inf]])
    sources = folder_with(
        "experiment/goal.yaml", "env: {kwargs: {goal: {_array_: [[0.1, -.inf]], dtype: float32}}}"
    )
    from_python = compose(typed({"env.kwargs.goal": array}, sweep=True))
    for config in (from_python, compose(["experiment=goal"], sources)):
        np.testing.assert_array_equal(decoded("env.kwargs", config.env.kwargs)["goal"], array, strict=True)


def test_another_array_replaces_the_whole_of_a_stored_one():
    config = compose(["env.kwargs.goal=np.array([1],dtype=np.uint8)"])
    kwargs = changed(config, ["env.kwargs.goal=np.array([0.5])"]).env.kwargs
    assert decoded("env.kwargs", kwargs)["goal"].tolist() == [0.5]


def test_rows_of_unequal_length_are_refused():
    with pytest.raises(Refused, match="cannot be made an array"):
        decoded("env.kwargs", compose(["env.kwargs.goal=np.array([[1],[2,3]])"]).env.kwargs)


@pytest.mark.parametrize("given", [["agent.config.n_step=(2, 5)"], {"agent.config": {"n_step": (2, 5)}}])
def test_a_tuple_in_rllibs_settings_stays_a_tuple(given):
    config = compose(["agent=rllib", *typed(given)])
    assert literals.decoded(config.agent.config, str) == {"n_step": (2, 5)}


def test_a_list_of_ours_may_be_typed_as_a_tuple():
    config = compose(["agent.hidden=(8,)", "agent.lr=[(0,0.1),(9,0.01)]"])
    assert config == compose(["agent.hidden=[8]", "agent.lr=[[0,0.1],[9,0.01]]"])


def test_in_a_sweep_a_layer_with_pairs_is_one_value():
    layers = [[16, [5, 3], 2]]
    assert typed({"agent.conv": layers}, sweep=True) == ["agent.conv=[[16,[5,3],2]]"]
    assert typed({"agent.conv": [layers, [[8, 3, 1]]]}, sweep=True) == ["agent.conv=[[16,[5,3],2]],[[8,3,1]]"]


@pytest.mark.parametrize("key", ["run.root", "env.code", "env.data", "train.init_from", "runtime.image"])
def test_a_url_in_a_path_setting_is_refused(key):
    with pytest.raises(Refused, match=f"{key}={URL} is a URL"):
        compose([f"{key}={URL}"])


def test_a_url_is_refused_in_a_file_a_search_and_a_resume(folder_with):
    attempts = [
        lambda: compose(["experiment=far"], folder_with("experiment/far.yaml", f"run:\n  root: {URL}\n")),
        lambda: api.search([f"search.space={URL}"]),
        lambda: api.plan(config_file=URL),
        lambda: api.plan(config_dir=URL),
        lambda: changed(compose([]), [f"run.root={URL}"]),
        lambda: without_code([f"env.code={URL}"]),
        lambda: paths.absolute(Path(URL)),
    ]
    for attempt in attempts:
        with pytest.raises(Refused, match="is a URL"):
            attempt()


@pytest.mark.parametrize("path", ["C://runs", "C:\\runs", "runs/a://b", "./s3:/host", "12:30"])
def test_a_path_with_a_colon_is_no_url(path):
    assert compose([f"run.root={path}"]).run.root == path


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "hydra:\n  run:\n    dir: out\n",
            "hydra.run.dir is a setting of Hydra's that the harness does not use. Use run.root",
        ),
        ("hydra: {sweeper: {params: {seed: '1,2'}, max_batch_size: 1}}", "hydra.sweeper.max_batch_size is"),
        ("hydra: {job: {chdir: true}}", "Leave it out"),
        ("# @package hydra.sweep\ndir: out\n", "hydra.sweep.dir is"),
        ("defaults:\n  - override /hydra/launcher: basic\n", "Use launcher=slurm"),
    ],
)
def test_a_setting_of_hydras_that_would_do_nothing_is_refused(folder_with, text, words):
    with pytest.raises(Refused, match=re.escape(words)):
        compose(["experiment=mine"], folder_with("experiment/mine.yaml", text))


def test_a_typed_setting_of_hydras_gets_its_remedy():
    with pytest.raises(Refused, match=r"Use run\.root"):
        compose(["hydra.run.dir=out"])


def test_a_file_that_ours_would_stand_in_for_is_refused(folder_with):
    sources = folder_with("config.yaml", "seed: 1\noptimizer: adam\n")
    assert compose([], sources).seed == 0  # That is another program's.
    folder_with("agent/shared/network.yaml", "hidden: [8]\n")
    with pytest.raises(Refused, match=r"network\.yaml would not be used"):
        compose([], sources)
    folder_with("config.yaml", "seed: 1\n")
    with pytest.raises(Refused, match="Move it into experiment/"):
        compose(["agent=rllib"], sources)

"""env=fmu on a real library, for FMI 2 and FMI 3, and on the water tanks."""

import gc
import shutil
import sys
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

from bootstrap import ROOT
from driver import Run
from harness.envs.simulators.fmu import Fmu, controller, model
from harness.envs.simulators.fmu.instance import FmuFailed
from harness.errors import CannotMakeEnv
from harness.util import temporary
from tests.fmus.build import EXPERIMENT, plant
from tests.test_docs import run_page

USUAL = {"inputs": ["u"], "outputs": ["x"], "reward": "cost"}
ONCE = 'canBeInstantiatedOnlyOncePerProcess="true"'


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv(temporary.VARIABLE, str(folder))
    return folder


@pytest.fixture(params=[2, 3])
def make(request, tmp_path):
    path = plant(tmp_path / "plant.fmu", request.param)

    def made(**kwargs):
        env = Fmu(str(path), **USUAL | kwargs)
        env.reset(seed=0)
        return env

    return made


def play(env, act, seed=0):
    observation, _ = env.reset(seed=seed)
    steps = []
    while not (steps and any(steps[-1][2:4])):
        steps.append(env.step(act(observation)))
        observation = steps[-1][0]
    return steps


def test_a_step_sets_the_inputs_simulates_and_reads_the_outputs(make):
    env = make()
    observation, reward, *_, info = env.step(np.float32([1]))
    assert env.action_space == spaces.Box(-1, 1, (1,))
    assert observation.tolist() == [0.25]
    assert reward == -0.0625
    assert info == {"u": 1, "x": 0.25}


def test_an_episode_is_truncated_at_the_fmus_stop_time_or_after_the_given_seconds(make):
    steps = play(make(), lambda _: [0])
    assert len(steps) == 20
    assert steps[-1][2:4] == (False, True)
    assert len(play(make(step_seconds=0.1, episode_seconds=0.3), lambda _: [0])) == 3


@pytest.mark.parametrize(
    "kwargs", [{"end": "is_high"}, {"end": lambda values: values["x"] > 1}, {"parameters": {"limit": 1}}]
)
def test_an_end_condition_or_the_fmu_itself_terminates_an_episode(make, kwargs):
    steps = play(make(episode_seconds=np.inf, **kwargs), lambda _: [1])
    assert steps[-1][2:4] == (True, False)
    assert steps[-2][0][0] <= 1 < steps[-1][0][0]


def test_a_reward_function_can_read_the_time_and_any_variable(make):
    env = make(reward=lambda values: values["time"] + values["u"] + values["gain"], start_seconds=100)
    assert env.step([0.25])[1] == 101.75
    with pytest.raises(CannotMakeEnv, match=r"'gian'.*nearest are: 'gain'"):
        make(reward=lambda values: values["gian"]).step([0])


def test_without_names_all_outputs_are_observed(make):
    env = make(outputs=None, inputs={"v": [-1, [2, 3]]})
    assert env.action_space.high.tolist() == [2, 3]
    assert env.step(np.float32([2, -1]))[0].tolist() == [0, 0, 4, -2]


def test_integers_and_booleans_are_choices(make):
    assert make(inputs=["gear"]).action_space == spaces.Discrete(3, start=1)
    assert make(inputs=["gear", "brake"]).action_space == spaces.MultiDiscrete([3, 2], start=[1, 0])
    mixed = make(inputs=["gear", "u", "brake"])
    assert mixed.step((np.float32([1]), np.array([3, 0])))[0].tolist() == [0.75]
    mixed.reset()
    assert mixed.step((np.float32([1]), np.array([3, 1])))[0].tolist() == [0]


def test_continuous_rounds_them(make):
    env = make(inputs=["gear", "u", "brake"], continuous=True)
    assert env.action_space.low.tolist() == [1, -1, 0]
    assert env.step(np.float32([1.7, 1, 0.4]))[0].tolist() == [0.5]


def test_a_bound_that_float32_rounds_up_is_not_passed(make):
    env = make(inputs={"u": [0, 0.1]})
    assert env.step(env.action_space.high)[4]["u"] == 0.1


def test_parameters_start_values_constant_inputs_and_texts_are_set(make):
    parameters = {"body": {"mass": 2}, "X": 4, "u": 1, "label": "-"}
    env = make(parameters=parameters, inputs=["gear"])
    assert env.step(2)[0].tolist() == [3.5]


@pytest.mark.parametrize("reuse_instance", [True, False])
def test_random_parameters_follow_the_seed(make, reuse_instance):
    ranges = {"x": [1, 2], "gear": [2, 3]}
    env = make(random_parameters=ranges, outputs=["x", "gear"], reuse_instance=reuse_instance)
    starts = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    assert len(set(starts[:, 0])) == 20
    assert (abs(starts[:, 0] - 1.5) <= 0.5).all()
    assert set(starts[:, 1]) == {2, 3}
    first, again = (play(env, lambda _: [1], seed=3)[-1][1] for _ in range(2))
    assert first == again


def test_a_structural_parameter_sizes_the_arrays(tmp_path):
    path = plant(tmp_path / "plant.fmu", 3)
    env = Fmu(str(path), {"v": [0, 9]}, ["w"], lambda values: values["w"].sum(), parameters={"n": 3})
    env.reset()
    observation, reward, *_ = env.step(np.float32([1, 2, 3]))
    assert observation.tolist() == [2, 4, 6]
    assert reward == 12


@pytest.mark.parametrize(("status", "word"), [(2, "discard"), (3, "error"), (4, "fatal")])
def test_a_failed_step_names_the_status_and_the_fmus_message(make, status, word):
    env = make(parameters={"fail_at": 1, "status": status}, reuse_instance=True)
    with pytest.raises(FmuFailed, match=rf"step from 1 s.*\({word}\).*logged: the solver gave up( at 1 s)?$"):
        play(env, lambda _: [1])
    env.reset()
    assert env.step([1])[0].tolist() == [0.25]


def test_a_warning_is_only_logged(make, capsys):
    assert len(play(make(parameters={"fail_at": 9, "status": 1}), lambda _: [1])) == 20
    assert "the solver gave up" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"inputs": ["geer"]}, "'geer', which is no numeric input.*nearest are: 'gear'"),
        ({"inputs": ["x"]}, "'x', which is no numeric input"),
        ({"inputs": ["v"]}, "gives v no min and max"),
        ({"inputs": ["u", "U"]}, "set one variable twice"),
        ({"inputs": []}, "nothing to set"),
        ({"inputs": {"u": [0, 2]}}, "takes values from -1 to 1"),
        ({"inputs": {"u": [1, 0]}}, "low is above its high"),
        ({"inputs": {"u": 1}}, r"a range is \[low, high\]"),
        ({"inputs": {"gear": [1, 2.5]}}, "takes a whole number"),
        ({"outputs": ["ishigh"]}, "nearest are: 'is_high'"),
        ({"outputs": ["label"]}, "no numeric variable"),
        ({"parameters": {"mass": 1}}, "nearest are: 'body.mass'"),
        ({"parameters": {"cost": 1}}, "'cost', which is no parameter"),
        ({"parameters": {"status": 2**40}}, "takes values from -2147483648"),
        ({"parameters": {"limit": "high"}}, "takes a finite number"),
        ({"parameters": {"v": [1, 2, 3]}}, r"has the shape \(2,\)"),
        ({"parameters": {"x": 1}, "random_parameters": {"x": [0, 1]}}, "set one variable twice"),
        ({"parameters": {"u": 1}, "continuous": "yes"}, "must be true or false"),
        ({"reward": None}, "Set env.kwargs.reward"),
        ({"reward": "cots"}, "nearest are: 'cost'"),
        ({"reward": "no_module:reward"}, "cannot find no_module:reward"),
        ({"step_seconds": 0}, "must be above 0"),
        ({"step_seconds": "1s"}, "must be a number"),
        ({"step_seconds": 3}, "10 s is no whole number of steps of 3 s"),
        ({"episode_seconds": -np.inf}, "no whole number of steps"),
        ({"tolerance": 2}, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_refused(make, kwargs, message):
    with pytest.raises(CannotMakeEnv, match=message):
        make(**kwargs)


@pytest.mark.parametrize(
    ("built", "kwargs", "message"),
    [
        ({"edits": [("<CoSimulation", "<ModelExchange")]}, {}, "only for model exchange"),
        ({"edits": [('"2.0"', '"1.0" numberOfContinuousStates="0"')]}, {}, "is of FMI 1"),
        ({"edits": [("</ModelVariables>", "")]}, {}, "modelDescription.xml of plant.fmu cannot be read"),
        ({"binary": "binaries/win64/plant.dll"}, {}, "has binaries for win64.*runtime=local"),
        ({"binary": "sources/plant.c"}, {}, "Export it with a binary"),
        ({"content": b"no library"}, {}, "cannot be started: Failed to load"),
        ({"edits": [(EXPERIMENT, "")]}, {}, "Set env.kwargs.step_seconds"),
        ({"edits": [(EXPERIMENT, "")]}, {"step_seconds": 1}, "Set env.kwargs.episode_seconds"),
        ({"version": 3, "abilities": 'fixedInternalStepSize="0.2"'}, {}, "multiple of the FMU's fixed step"),
    ],
)
def test_an_fmu_that_cannot_be_used_is_refused(tmp_path, monkeypatch, built, kwargs, message):
    monkeypatch.chdir(tmp_path)
    path = plant(tmp_path / "plant.fmu", **built)
    with pytest.raises(CannotMakeEnv, match=message):
        Fmu("plant.fmu", **USUAL | kwargs).reset()
    assert path.samefile("plant.fmu")


def test_a_damaged_or_oversized_file_is_refused_and_leaves_nothing(tmp_path, scratch, monkeypatch):
    path = plant(tmp_path / "plant.fmu")
    whole = path.read_bytes()
    middle = len(whole) // 2
    for content in (b"", whole[:middle], whole[:middle] + bytes(64) + whole[middle + 64 :]):
        path.write_bytes(content)
        with pytest.raises(CannotMakeEnv, match="is damaged, or no zip file"):
            Fmu(str(path), **USUAL)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("plant/modelDescription.xml", "")
    with pytest.raises(CannotMakeEnv, match=r"no modelDescription\.xml at its top"):
        Fmu(str(path), **USUAL)
    monkeypatch.setattr(model, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(CannotMakeEnv, match=r"unpacks to .* Unzip it yourself"):
        Fmu(str(plant(path)), **USUAL)
    assert list(scratch.iterdir()) == []


def test_an_unzipped_fmu_is_used_where_it_lies(tmp_path):
    shutil.unpack_archive(plant(tmp_path / "plant.fmu"), tmp_path / "plant", "zip")
    env = Fmu(str(tmp_path / "plant"), **USUAL)
    assert len(play(env, lambda _: [1])) == 20
    env.close()
    assert (tmp_path / "plant/modelDescription.xml").exists()


def test_envs_share_one_folder_which_goes_with_the_last(make, scratch):
    first = make()
    second = make()
    assert len(list(scratch.iterdir())) == 1
    first.close()
    assert second.step([1])[0].tolist() == [0.25]
    second.close()
    assert list(scratch.iterdir()) == []


def test_an_fmu_for_one_instance_refuses_a_second_env_until_the_first_is_closed(tmp_path):
    path = str(plant(tmp_path / "plant.fmu", abilities=ONCE))
    first = Fmu(path, **USUAL)
    with pytest.raises(CannotMakeEnv, match="only once in a process"):
        Fmu(path, **USUAL)
    first.close()
    assert len(play(Fmu(path, **USUAL), lambda _: [1])) == 20


def test_a_saved_episode_goes_on_in_another_env_with_the_same_parameters_only(make):
    first = make()
    first.step([1])
    state = first.save_episode()
    second = make()
    second.load_episode(state)
    assert second.step([-1])[1] == first.step([-1])[1]
    with pytest.raises(ValueError, match="have changed"):
        make(parameters={"gain": 2}).load_episode(state)


def test_without_fmpy_the_refusal_has_the_command(tmp_path, monkeypatch):
    path = plant(tmp_path / "plant.fmu")
    monkeypatch.setitem(sys.modules, "fmpy", None)
    with pytest.raises(CannotMakeEnv, match=r"pip install -e '\.\[fmu\]'"):
        Fmu(str(path), **USUAL)


def test_the_tanks_controller_is_far_better_than_a_constant_input(scratch):
    gc.collect()  # So that no other test's env still has the tanks open.
    env = Fmu()
    controlled = sum(step[1] for seed in range(3) for step in play(env, controller, seed))
    constant = sum(step[1] for seed in range(3) for step in play(env, lambda _: [0.57, 0.57], seed))
    assert constant < 4 * controlled < 0
    env.close()
    assert list(scratch.iterdir()) == []


def test_a_fixed_parameter_of_the_tanks_is_no_longer_drawn():
    env = Fmu(parameters={"start_level1": 0.5})
    starts = np.array([env.reset(seed=seed)[0] for seed in range(3)])
    env.close()
    assert set(starts[:, 0]) == {0.5}
    assert len(set(starts[:, 1])) == 3


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.timeout(600)
def test_the_pages_commands_go_from_a_users_fmu_to_an_export(tmp_path):
    run_page(ROOT / "docs/fmu.md", tmp_path)
    run = Run(tmp_path / "runs/tanks")
    assert run.record["plan"]["runtime"] == "docker"
    assert run.record["config"]["replay"]["capacity"] == 5_000_000
    assert run.record["exact"]
    assert (run.path / "export/latest.onnx").exists()

"""env=sumo, with the real SUMO."""

import os
import re
import subprocess
import sys
from functools import partial
from importlib import metadata
from itertools import groupby
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

from bootstrap import ROOT
from harness.config.compose import compose
from harness.envs.simulators.sumo import TrafficLight, controller, packages
from harness.envs.simulators.sumo.settings import Settings
from harness.envs.simulators.sumo.simulation import SumoFailed
from harness.errors import CannotMakeEnv
from tests.inprocess import Trainer
from tests.restarts import restarted, unbroken
from tests.support import QUICK

GRID = {"net": "2x2grid/2x2.net.xml", "routes": "2x2grid/2x2.rou.xml"}
SUMO_RLS_OBSERVATION = "sumo_rl.environment.observations:DefaultObservationFunction"


@pytest.fixture
def make():
    envs = []

    def make_env(**kwargs):
        for env in envs:
            env.close()
        envs.append(TrafficLight(**{"episode_seconds": 150} | kwargs))
        return envs[-1]

    yield make_env
    for env in envs:
        env.close()


def play(env, seed):
    """Returns each step of an episode with seeded, random actions."""
    rng = np.random.default_rng(0)
    env.reset(seed=seed)
    steps = []
    is_over = False
    while not is_over:
        observation, reward, _, is_over, info = env.step(rng.integers(env.action_space.n))
        steps.append((observation.tolist(), reward, info))
    return steps


def shown(env, act, light, tmp_path):
    """Returns each state that a light showed in an episode, with its seconds, as SUMO recorded them."""
    events = tmp_path / "events.add.xml"
    events.write_text(
        f'<additional><timedEvent type="SaveTLSStates" source="{light}" dest="a.xml"/></additional>'
    )
    env = env(additional=events)
    observation, _ = env.reset(seed=0)
    is_over = False
    while not is_over:
        observation, _, _, is_over, _ = env.step(act(observation))
    states = [each.attrib["state"] for each in ElementTree.parse(tmp_path / "a.xml").iter("tlsState")]
    return [(state, len(list(seconds))) for state, seconds in groupby(states)]


def test_the_presets_kwargs_are_the_defaults():
    kwargs = compose(["env=sumo"]).env.kwargs
    assert kwargs == Settings().model_dump(mode="json")


@pytest.mark.parametrize(
    ("reward", "step", "yellow", "green"), [("diff-waiting-time", 5, 2, 5), ("pressure", 4, 3, 9)]
)
def test_every_step_is_that_of_sumo_rls_own_env(make, monkeypatch, reward, step, yellow, green):
    monkeypatch.setenv("SUMO_BINARY", str(metadata.distribution("eclipse-sumo").locate_file("sumo/bin/sumo")))
    timings = {"step_seconds": step, "yellow_seconds": yellow, "min_green_seconds": green}
    ours = play(make(reward=reward, observation_class=SUMO_RLS_OBSERVATION, **timings), seed=7)
    examples = packages.examples("*.xml")
    env = packages.sumo_rl().SumoEnvironment(
        str(examples[Settings().net]),
        str(examples[Settings().routes]),
        num_seconds=150,
        delta_time=step,
        yellow_time=yellow,
        min_green=green,
        reward_fn=reward,
        single_agent=True,
        add_per_agent_info=False,
    )
    theirs = play(env, seed=7)
    env.close()
    assert [each[:2] for each in ours] == [each[:2] for each in theirs]
    for (*_, our_info), (*_, their_info) in zip(ours, theirs, strict=True):
        assert {key: our_info[key] for key in their_info} == pytest.approx(their_info)


def test_the_seed_alone_decides_the_traffic(make):
    env = make()
    first = play(env, 1)
    assert play(env, 2) != first
    assert play(env, 1) == first
    assert play(env, None) != first


def test_a_second_env_is_refused_until_the_first_is_closed(make):
    first = make()
    whole = play(first, 0)
    with pytest.raises(CannotMakeEnv, match="one simulation in a process"):
        TrafficLight()
    assert play(first, 0) == whole
    make(**GRID, light=1).reset(seed=1)
    with pytest.raises(CannotMakeEnv, match="one simulation in a process"):
        first.reset(seed=0)
    assert play(make(), 0) == whole


def test_the_other_lights_keep_their_programs(make, tmp_path):
    grid = partial(make, **GRID, light=2)
    assert shown(grid, lambda _: 0, "2", tmp_path) == [("GGrrrrGGrrrr", 150)]
    assert [seconds for _, seconds in shown(grid, lambda _: 0, "1", tmp_path)][:4] == [33, 3, 6, 3]


def test_a_light_under_its_own_program_ignores_the_actions(make, tmp_path):
    states = shown(partial(make, own_program=True), lambda _: 1, "t", tmp_path)
    assert states[:3] == [("GGrr", 42), ("yyrr", 2), ("rrGG", 42)]


def test_an_own_program_with_all_red_phases_has_the_spaces_of_a_controlled_light(make, tmp_path):
    net = tmp_path / "red.net.xml"
    text = packages.examples("*.net.xml")[Settings().net].read_text()
    net.write_text(re.sub(r'(state="(yyrr|rryy)"/>)', r'\1<phase duration="1" state="rrrr"/>', text))
    observation, _ = make(net=net, own_program=True).reset(seed=0)
    assert observation in make(net=net).observation_space


def test_no_green_lasts_longer_than_its_limit(make, tmp_path):
    states = shown(partial(make, max_green_seconds=20), lambda _: 0, "t", tmp_path)
    assert states[:5] == [("GGrr", 20), ("yyrr", 2), ("rrGG", 8), ("rryy", 2), ("GGrr", 18)]


def test_the_controller_is_a_fixed_time_plan(make, tmp_path):
    states = shown(make, controller, "t", tmp_path)
    assert states[1:9] == [("yyrr", 2), ("rrGG", 18), ("rryy", 2), ("GGrr", 8)] * 2


def test_the_controller_refuses_another_net():
    with pytest.raises(ValueError, match="default net"):
        controller(np.zeros(22))


def test_a_late_start_and_sumos_own_options_are_obeyed(make):
    env = make(start_seconds=600, options=["--scale", 4, "--step-length=0.5", "--time-to-teleport", 300])
    *_, info = play(env, 0)[-1]
    assert info["step"] == 750
    assert info["system_backlog"] > 50


def test_own_functions_get_sumo_rls_signal(make, tmp_path, monkeypatch):
    (tmp_path / "own_lights.py").write_text(
        "import gymnasium, numpy, sumo_rl\n"
        "def clock(signal): return signal.sumo.simulation.getTime() + signal.env.sim_step\n"
        "class Ahead(sumo_rl.ObservationFunction):\n"
        "    def __call__(self): return numpy.float32(self.ts.get_out_lanes_density())\n"
        "    def observation_space(self): return gymnasium.spaces.Box(0, 1, (len(self.ts.out_lanes),))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    env = make(**GRID, light="1", reward="own_lights:clock", observation_class="own_lights:Ahead")
    observation, reward, _ = play(env, 0)[-1]
    lanes = env.episode.signal.out_lanes
    assert reward == 300
    assert len(observation) == len(lanes)
    assert lanes == sorted(lanes)  # Otherwise their order would differ after a restart.


def test_files_as_people_save_them_give_the_same_episode(make, tmp_path):
    folder = tmp_path / "Straße 1"
    folder.mkdir()
    text = packages.examples("*.rou.xml")[Settings().routes].read_text()
    (folder / "ROUTES.XML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert play(make(routes=[folder / "ROUTES.XML"], light="T", reward="Queue"), 0) == play(make(), 0)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (GRID, "has 4 traffic lights. Name the one to control in env.kwargs.light, such as: 1, 2, 5, 6"),
        (GRID | {"light": 55}, "no traffic light of the net. The nearest are: '5'"),
        ({"reward": "presure"}, "The nearest are: 'pressure'"),
        ({"reward": "math:nothing"}, "env.kwargs.reward"),
        ({"observation_class": "math:sqrt"}, "has no observation_space"),
        ({"net": "2x2.net.xml"}, "The nearest examples are: '2x2grid/2x2.net.xml'"),
        ({"net": GRID["net"]}, "The edge 'n_t' within the route 'route_ns' is not known"),
        ({"routes": []}, "no traffic"),
        ({"yelow_seconds": 3}, "The nearest are: yellow_seconds"),
        ({"delta_time": 3}, "delta_time is env.kwargs.step_seconds here"),
        ({"time_to_teleport": 3}, r"options=\[--time-to-teleport,VALUE\]"),
        ({"step_seconds": 0, "start_seconds": -1}, "start_seconds is -1.*step_seconds is 0"),
        ({"step_seconds": 2}, "must be longer than yellow_seconds=2"),
        ({"max_green_seconds": 8}, "must be at least 10"),
        ({"max_green_seconds": 30, "own_program": True}, "cannot be kept"),
        ({"options": ["--random"]}, "--random would take"),
        ({"options": ["--seed", 1]}, "seed"),
        ({"options": ["--step-length", 2]}, "must divide a second"),
        ({"options": ["--no-such"]}, "no-such"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(kwargs, message):
    with pytest.raises(CannotMakeEnv, match=message):
        TrafficLight(**kwargs)
    assert not packages.libsumo().isLoaded()


def test_a_fault_late_in_the_routes_is_told_in_sumos_words(make, tmp_path):
    trips = [(0, "t_s"), (300, "t_s"), (600, "t_s"), (601, "nowhere")]
    lines = [f'<trip id="{time}" depart="{time}" from="n_t" to="{edge}"/>' for time, edge in trips]
    (tmp_path / "late.rou.xml").write_text(f"<routes>{''.join(lines)}</routes>")
    env = make(routes=tmp_path / "late.rou.xml", episode_seconds=700)
    with pytest.raises(SumoFailed, match="nowhere"):
        play(env, 0)


def test_no_socket_is_ever_opened_and_another_sumo_home_is_not_used(tmp_path, closed_network):
    code = "from harness.envs.simulators.sumo import *; env = TrafficLight(); env.reset(); print(env.step(0))"
    trace = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=bind,listen", f"--output={tmp_path}/calls"]
    variables = os.environ | {"SUMO_HOME": str(tmp_path)}
    subprocess.run([*closed_network, *trace, sys.executable, "-c", code], cwd=ROOT, env=variables, check=True)
    assert re.findall(r"(bind|listen)\(", (tmp_path / "calls").read_text()) == []


def test_nothing_is_left_after_an_episode(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    make().close()
    descriptors = psutil.Process().num_fds()
    env = make()
    env.reset(seed=0)
    play(env, 2)
    env.reset(seed=3)
    env.close()
    assert not packages.libsumo().isLoaded()
    assert psutil.Process().num_fds() <= descriptors
    assert list(tmp_path.iterdir()) == []


def test_a_restart_in_the_middle_of_several_envs_episodes_changes_nothing(tmp_path):
    overrides = [*QUICK, "env=sumo", "env.kwargs.episode_seconds=350", "train.envs=2", "env.isolate=true"]
    overrides += ["checkpoint.every_steps=180", "eval.every_steps=200", "eval.episodes=1"]
    overrides += ["eval.best_episodes=1", "eval.max_steps=10"]
    whole = unbroken(tmp_path / "whole", overrides)
    again = restarted(tmp_path / "again", overrides, 190, "kill")
    assert again.result == whole.result
    assert again.sent("inexact") == []
    assert b"info/system_total_waiting_time" in whole.folder.metrics.read_bytes()


def test_the_only_training_env_needs_no_child_and_evaluation_gets_one(tmp_path):
    overrides = [*QUICK, "env=sumo", "env.kwargs.episode_seconds=100", "train.steps=50", "env.isolate=true"]
    children = set(psutil.Process().children())
    trainer = Trainer(tmp_path, *overrides)
    trainer.pool.prepare()
    assert set(psutil.Process().children()) == children
    assert trainer.parts.evaluator.play(1, 100)[1] == 20
    assert len(set(psutil.Process().children()) - children) == 1
    trainer.pool.close()

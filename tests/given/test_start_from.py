"""replay.start_from and train.offline, in the test's own process, on datasets that Minari has written."""

import json

import numpy as np
import pytest
import torch
from controllers import Heater, Panel
from gymnasium import spaces

from harness.data import loading, pieces
from harness.errors import Refused
from harness.replay.store import Store
from tests.agents.batches import random_batch, spaced
from tests.given.runs import HEATER, OFFLINE, PANEL, everything, heater_episodes, write_dataset
from tests.inprocess import Trainer
from tests.restarts import Killed, restarted, unbroken


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_STEPS_EACH", 3)
    monkeypatch.setattr(loading, "PIECE_BYTES", 400)


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", heater_episodes(), Heater)


@pytest.mark.parametrize(
    ("data_format", "envs", "depth"),
    [("hdf5", 1, 1), ("hdf5", 1, 3), ("hdf5", 3, 1), ("hdf5", 4, 3), ("arrow", 2, 2), ("parquet", 1, 2)],
)
def test_each_step_is_in_the_replay_once_with_its_own_frames(tmp_path, data_format, envs, depth):
    episodes = heater_episodes()
    data = write_dataset(tmp_path / "data", episodes, Heater, data_format)
    trainer = Trainer(tmp_path / "run", *HEATER, data, f"train.envs={envs}", f"env.frame_stack={depth}")
    batch = everything(trainer)
    _, rows = np.unique(batch.numbers, return_index=True)
    rows = rows[batch.rewards[rows].argsort()]
    before = []
    after = []
    for episode in episodes:
        for step in range(len(episode["rewards"])):
            frames = np.arange(step + 1 - depth, step + 1)
            before.append(episode["observations"][frames.clip(0)])
            after.append(episode["observations"][(frames + 1).clip(0)])

    def joined(name):
        return np.concatenate([episode[name] for episode in episodes])

    np.testing.assert_array_equal(batch.observations["observation"][rows], before)
    np.testing.assert_array_equal(batch.next_observations["observation"][rows], after)
    np.testing.assert_array_equal(batch.rewards[rows], joined("rewards"))
    np.testing.assert_array_equal(batch.terminated[rows], joined("terminations"))
    np.testing.assert_array_equal(batch.begins_episode[rows], np.array(before)[:, -1, 0] == 0)
    np.testing.assert_allclose(batch.actions[rows], (joined("actions") - 20) / 10, atol=1e-7)


def test_n_steps_end_with_the_data_and_its_rewards_are_clipped_as_the_runs_own(tmp_path, data):
    overrides = [*HEATER, data, "env.clip_reward=true", "train.steps=5"]
    batch = everything(Trainer(tmp_path / "run", *overrides).train(), n_step=3, gamma=0.5)
    assert batch.n_steps[:10].tolist() == [3, 3, 3, 3, 3, 2, 1, 3, 2, 1]
    assert batch.rewards[:3].tolist() == [0.25, 0.6875, 1.125]
    assert batch.terminated[:10].tolist() == [False] * 7 + [True] * 3
    assert batch.n_steps[36:38].tolist() == [2, 1]
    assert batch.begins_episode[38]


def panel_episode():
    times = np.arange(4)
    camera = np.broadcast_to(np.uint8(60 * times)[:, None, None, None], (4, 40, 40, 3)).copy()
    return {
        "observations": {"camera": camera, "dials": (5 + times, np.int8([[1, 0]] * 4))},
        "actions": np.array([1, -1, 0]),
        "rewards": np.ones(3),
        "terminations": np.array([False, False, True]),
        "truncations": np.zeros(3, bool),
        "infos": {"action_mask": np.arange(3) != times[:, None] % 3},
    }


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_jpeg_pictures_nested_parts_and_masks_arrive(tmp_path, data_format):
    episode = panel_episode()
    data = write_dataset(tmp_path / "data", [episode], Panel, data_format)
    batch = everything(Trainer(tmp_path / "run", *PANEL, data))
    seen = batch.next_observations
    np.testing.assert_allclose(
        seen["observation['camera']"][:, 0], episode["observations"]["camera"][1:], atol=1
    )
    assert seen["observation['dials'][0]"].ravel().tolist() == [1, 2, 3]
    np.testing.assert_array_equal(seen["action_mask"][:, 0], episode["infos"]["action_mask"][1:])
    assert batch.actions.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"infos": None}, "has no action_mask"),
        ({"actions": np.array([-1, -1, 0])}, "its mask forbids"),
        ({"actions": np.array([2, -1, 0])}, r"an action is \[2.0\]"),
    ],
)
def test_bad_choices_are_refused(tmp_path, change, words):
    data = write_dataset(tmp_path / "data", [panel_episode() | change], Panel)
    with pytest.raises(Refused, match=words):
        Trainer(tmp_path / "run", *PANEL, data)


@pytest.mark.parametrize(
    ("name", "place", "value", "words"),
    [
        ("observations", (5, 1), np.nan, r"episode_2, in the steps from 3 on, observation\[1, 1\] is nan"),
        ("actions", 1, 30.01, r"episode_2.* an action is \[30.01.*outside Box\(10.0, 30.0"),
        ("actions", 1, np.inf, r"an action is \[inf\]"),
        ("rewards", 6, np.nan, "a reward is nan"),
        ("terminations", 2, True, "a step follows the episode's termination"),
        ("truncations", 0, True, "a step follows the episode's termination or truncation"),
        ("observations", None, np.zeros((8, 3)), r"has the shape \(3,\), and the env has \(2,\)"),
        ("observations", None, np.zeros((7, 2)), "has 7 rows, and must have 8"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(tmp_path, name, place, value, words):
    episodes = heater_episodes()
    if place is None:
        episodes[2][name] = value
    else:
        episodes[2][name][place] = value
    data = write_dataset(tmp_path / "data", episodes, Heater)
    with pytest.raises(Refused, match=words):
        Trainer(tmp_path / "run", *HEATER, data)


def test_actions_of_another_range_are_refused(tmp_path):
    data = write_dataset(tmp_path / "data", heater_episodes(), Heater, action_space=spaces.Box(0, 30, (1,)))
    with pytest.raises(
        Refused, match=r"Its action space is Box\(0.0, 30.0, .*, and the env takes Box\(10.0, 30.0"
    ):
        Trainer(tmp_path / "run", *HEATER, data)


def test_observations_of_another_range_are_refused_unless_the_user_vouches_for_them(tmp_path):
    data = write_dataset(
        tmp_path / "data",
        [panel_episode()],
        Panel,
        observation_space=spaces.Dict(
            camera=Panel.observation_space["camera"],
            dials=spaces.Tuple([spaces.Discrete(20), spaces.MultiBinary(2)]),
        ),
    )
    with pytest.raises(Refused, match=r"has the range \[0.0, 19.0\], and the env's has \[5.0, 13.0\]"):
        Trainer(tmp_path / "run", *PANEL, data)
    assert len(Trainer(tmp_path / "run", *PANEL, data, "env.units=wrapped").parts.replay) == 3


def test_a_damaged_dataset_is_refused_and_its_env_is_never_made(tmp_path, data):
    metadata = tmp_path / "data/data/metadata.json"
    without_spaces = {"data_format": "hdf5", "total_episodes": 7, "env_spec": '{"entry_point": "absent:Env"}'}
    metadata.write_text(json.dumps(without_spaces), "utf-8-sig")
    assert len(Trainer(tmp_path / "run", *HEATER, data).parts.replay) == 38
    arrays = metadata.with_name("main_data.hdf5")
    arrays.write_bytes(arrays.read_bytes()[:5000])
    with pytest.raises(Refused, match="damaged or malformed"):
        Trainer(tmp_path / "other", *HEATER, data)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([*HEATER, "replay.capacity=37"], "takes 38 transitions, and replay.capacity is 37"),
        ([*HEATER, "train.envs=100"], "too few for 100 envs"),
        ([*HEATER, f"replay.checksum=xxh3:{'0' * 32}"], "has changed"),
        ([*HEATER, "env.wrappers=[gymnasium.wrappers.NormalizeReward]"], "agent.normalize_rewards"),
        ([*HEATER, "env.wrappers=[gymnasium.wrappers.FlattenObservation]"], "env.units=wrapped"),
        ([*HEATER, "env.wrappers=[{_target_: gymnasium.wrappers.ClipReward, min_reward: 0}]"], "ClipReward"),
        ([*HEATER[:2], "agent=custom", "agent.target=given_agents:WithColumns"], "columns"),
        ([*HEATER[:2], "agent=custom", "agent.target=given_agents:WithRewards"], "its own rewards"),
    ],
)
def test_a_run_that_would_misread_the_data_is_refused(tmp_path, data, overrides, words):
    with pytest.raises(Refused, match=words):
        Trainer(tmp_path / "run", *overrides, data)


def test_loose_recordings_give_what_their_run_stored(tmp_path):
    recording = ["record.every_episodes=1", "record.disk=10MiB", "train.steps=14"]
    first = Trainer(tmp_path / "first", *PANEL, *recording).train()
    second = Trainer(tmp_path / "second", *PANEL, f"replay.start_from={first.folder.recordings}")
    np.testing.assert_equal(vars(everything(second)), vars(everything(first)))


ONLINE = [
    *HEATER,
    "train.envs=2",
    "agent.update_every_steps=10",
    "replay.capacity=200",
    "agent.imitation=0.2",
]


@pytest.mark.parametrize(
    ("base", "how"),
    [(ONLINE, "kill"), (OFFLINE, "stop"), ([*OFFLINE, "agent=sac"], "kill")],
    ids=["online", "td3", "sac"],
)
def test_a_resume_is_exact_and_needs_no_data(tmp_path, data, base, how):
    extras = ["agent.prioritized=true", "agent.n_step=2", "agent.normalize_observations=true"]
    overrides = [*base, *extras, data, "checkpoint.every_steps=50", "eval.every_steps=100", "eval.episodes=1"]
    expected = unbroken(tmp_path / "unbroken", overrides).result
    again = restarted(tmp_path / "again", overrides, 130, how)
    assert again.result == expected
    (tmp_path / "data").rename(tmp_path / "gone")
    assert Trainer(tmp_path / "again", *overrides, "train.steps=310").train().run.step == 310


def test_a_kill_while_it_loads_changes_nothing(tmp_path, data, monkeypatch):
    add = Store.add

    def dying_add(store, *arguments, **keywords):
        add(store, *arguments, **keywords)
        if store.window[1] == 30:
            store.save()
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(Store, "add", dying_add)
        with pytest.raises(Killed):
            unbroken(tmp_path / "again", [*ONLINE, data])
    assert list((tmp_path / "again/replay").iterdir())
    again = unbroken(tmp_path / "again", [*ONLINE, data])
    assert again.result == unbroken(tmp_path / "unbroken", [*ONLINE, data]).result


def test_offline_each_step_is_an_update_and_no_env_steps(tmp_path, data, monkeypatch):
    monkeypatch.delattr(Heater, "step")
    trainer = Trainer(tmp_path / "run", *OFFLINE, data, "train.steps=25", "agent.normalize_observations=true")
    agent = trainer.train().parts.agent
    assert agent.optimizers["critics"].updates == 25
    assert len(trainer.parts.replay) == 38
    assert agent.features.moments.save()["count"] == 38


@pytest.mark.parametrize("agent", ["sac", "td3"])
def test_only_given_actions_are_imitated(tmp_path, data, monkeypatch, agent):
    overrides = [
        *HEATER,
        f"agent={agent}",
        data,
        "train.demonstrator=controllers:ramp",
        "agent.batch_size=500",
    ]
    trainer = Trainer(tmp_path / "run", *overrides, "train.demonstrator_steps=7", "agent.imitation=0.5")
    for _ in range(20):
        trainer.run.status.is_in_turn = True
        trainer.parts.take_turn()
    batches = []
    monkeypatch.setattr(trainer.parts.agent, "fit", lambda batch, _: batches.append(batch) or ({}, None))
    list(trainer.parts.agent.rehearse(trainer.parts.replay))
    (batch,) = batches
    is_given = np.isin(batch["rewards"], everything(trainer).rewards[:45])
    assert not is_given.all()
    assert batch["imitation"].tolist() == (0.5 * is_given).tolist()


@pytest.mark.parametrize("agent", ["sac", "td3"])
def test_compiled_imitation_gives_the_gradients_of_that_in_torch(tmp_path, agent):
    overrides = [f"agent={agent}", *spaced("box", "matrix"), "agent.hidden=[24,7]"]
    compiled = Trainer(tmp_path / "compiled", *overrides, "agent.compiled=true").parts.agent
    in_torch = Trainer(tmp_path / "torch", *overrides, "agent.compiled=false").parts.agent

    def fit(agent, seed):
        torch.manual_seed(seed)
        metrics, _ = agent.fit(random_batch(agent, 15, seed) | {"imitation": torch.arange(15.0) % 3 * 5}, 0)
        return metrics

    for seed in range(4):
        metrics = fit(compiled, seed)
        assert metrics == pytest.approx(fit(in_torch, seed), rel=1e-3, abs=1e-5)
    assert metrics["imitation_loss"] > 0.01
    for name, optimizer in compiled.optimizers.items():
        torch.testing.assert_close(optimizer.means, in_torch.optimizers[name].means, atol=1e-6, rtol=1e-3)

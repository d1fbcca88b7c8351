"""A replay as a Minari dataset, which Minari itself reads back."""

import json

import h5py
import numpy as np
import pytest
from controllers import Heater, Panel
from shapes import Spaced

from harness import api
from harness.config.compose import compose
from harness.data import hdf5, pieces, seals
from harness.data.units import Units
from harness.envs.checks.actions import writer_for
from harness.envs.spec import Interface
from harness.errors import Refused
from harness.host.results import exporting
from harness.storage.folder import RunFolder
from harness.storage.record import Provenance, Record
from tests.agents.batches import spaced
from tests.given.runs import HEATER, OFFLINE, PANEL, everything, export, heater_episodes, write_dataset
from tests.inprocess import Trainer

RAMP = ["train.demonstrator=controllers:ramp"]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_STEPS_EACH", 3)
    monkeypatch.setattr(hdf5, "EPISODES_FOR_EACH_OPENING", 2)


def test_a_dataset_comes_out_as_it_went_in(tmp_path):
    episodes = heater_episodes()
    data = write_dataset(tmp_path / "in", episodes, Heater)
    trainer = Trainer(tmp_path / "run", *OFFLINE, data, "env.frame_stack=2", "train.steps=1").train()
    dataset = export(trainer, tmp_path / "out")
    assert dataset.observation_space == Heater.observation_space
    assert dataset.action_space == Heater.action_space
    assert dataset.total_steps == 38
    for found, expected in zip(dataset, episodes, strict=True):
        for name, values in expected.items():
            np.testing.assert_allclose(getattr(found, name), values, rtol=1e-7, err_msg=name)


def test_an_overwritten_ring_gives_each_envs_partial_episodes(tmp_path):
    overrides = [*HEATER, *RAMP, "train.envs=2", "replay.capacity=26", "train.steps=46"]
    dataset = export(Trainer(tmp_path / "run", *overrides).train(), tmp_path / "out")
    times = [episode.observations[:, 0].tolist() for episode in dataset]
    assert times == [[3, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2]] * 2
    for episode in dataset:
        np.testing.assert_array_equal(episode.actions[:, 0], episode.observations[1:, 1])
        np.testing.assert_allclose(episode.actions[:, 0], 10 + 2.5 * episode.observations[:-1, 0])
        assert episode.truncations.tolist() == [False] * (len(episode) - 1) + [True]
    notes = dataset.storage.get_episode_metadata(range(3))
    assert [each.get("lacks_first_steps", False) for each in notes] == [True, False, False]

    again = Trainer(tmp_path / "again", *HEATER, f"replay.start_from={tmp_path}/out", "env.frame_stack=3")
    stacks = everything(again).observations["observation"][:, :, 0].astype(int).tolist()
    assert set(map(tuple, stacks)) == {tuple(np.arange(time - 2, time + 1).clip(0)) for time in range(7)}


def test_pictures_nested_parts_and_masks_come_back_without_loss(tmp_path):
    first = Trainer(tmp_path / "first", *PANEL, "train.steps=17").train()
    dataset = export(first, tmp_path / "out")
    assert dataset.observation_space == Panel.observation_space
    assert dataset.action_space == Panel.action_space
    assert dataset[0].observations["dials"][0].tolist() == list(range(5, 13))
    assert dataset[0].actions.tolist() == dataset[0].rewards.tolist()
    assert dataset[0].terminations[-1]
    assert not dataset[0].truncations.any()
    second = Trainer(tmp_path / "second", *PANEL, f"replay.start_from={tmp_path}/out")
    np.testing.assert_equal(vars(everything(second)), vars(everything(first)))


@pytest.mark.parametrize("does", ["discrete", "multi_discrete", "box", "matrix", "unbounded", "mixed"])
def test_any_action_is_converted_as_the_env_converts_it(tmp_path, does):
    trainer = Trainer(tmp_path, "agent=ppo", *spaced("nested", does), "agent.hidden=[4]")
    interface = Interface.model_validate(trainer.pool.description["interface"])
    units = Units(
        trainer.spec, Interface.model_validate_json(interface.model_dump_json()), scales_actions=True
    )
    space = Spaced(sees="nested", does=does).action_space
    assert units.action_space == space
    (action,) = trainer.spec.actions.draw(1, np.random.default_rng(0))
    own = units.arrays_of(writer_for(space, scale=True).write(action))
    np.testing.assert_equal(units.write_actions(action[None]), own)
    np.testing.assert_allclose(units.read_actions(own)[0], action, atol=1e-6)


def _edit_rewards(data):
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file["episode_0/rewards"][0] = 1


def _name_an_author(data):
    metadata = json.loads((data / "metadata.json").read_text())
    (data / "metadata.json").write_text(json.dumps(metadata | {"author": ["me"]}))


def _add_notes(data):
    (data / "notes.txt").write_text("mine")


def _leave(data):
    pass


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_edit_rewards, "has been changed"),
        (_name_an_author, "has been changed"),
        (_add_notes, "has been changed"),
        (_leave, "the data that this run started from"),
    ],
)
def test_an_export_replaces_no_dataset_that_somebody_needs(tmp_path, change, words):
    out = tmp_path / "out"
    export(Trainer(tmp_path / "first", *HEATER, "train.steps=5").train(), out)
    assert seals.is_unbroken(out)
    change(out / "data")
    folder = RunFolder(tmp_path / "run")
    folder.path.mkdir()
    folder.make_subfolders()
    config = compose([*OFFLINE, f"replay.start_from={out}"]).plain()
    Record(provenance=Provenance(command=[], created="", inputs_sha256={}), config=config, plan={}).write(
        folder
    )
    with pytest.raises(Refused, match=words):
        api.export(folder.path, format="minari", output=out)


def test_no_export_replaces_a_folder_that_has_gained_a_file(tmp_path):
    for name in ("new/weights", "old/weights", "old/notes"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    with pytest.raises(Refused, match="has notes, which this export would delete"):
        exporting.move(tmp_path / "new", tmp_path / "old")
    (tmp_path / "old/notes").unlink()
    exporting.move(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old/weights").read_text() == "new/weights"

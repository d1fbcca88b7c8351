import csv
import struct

import av
import numpy as np
from tensorboardX.proto.event_pb2 import Event

from tests.inprocess import Trainer
from tests.support import QUICK

DRIVING = ["env=carla_stub", "env.kwargs.size=16", "agent.learning_starts=1e6", "checkpoint.every_steps=100"]
POLE = [*QUICK, "env=cartpole", "checkpoint.every_steps=300"]


def episodes(trainer):
    return list(csv.DictReader(trainer.folder.episodes.open()))


def recorded(trainer):
    return {path.name: dict(np.load(path)) for path in trainer.folder.recordings.glob("*.npz")}


def roll_back(trainer, step):
    for path in trainer.folder.checkpoints.iterdir():
        if int(path.name) > step:
            path.rename(trainer.folder.spare / f"lost-{path.name}")


def test_every_nth_episode_is_recorded_whole_and_once_also_across_a_restart(tmp_path):
    overrides = [
        *DRIVING,
        "record.every_episodes=2",
        "record.disk=1GiB",
        "train.steps=500",
        "checkpoint.keep=9",
    ]
    unbroken = Trainer(tmp_path, *overrides).train()
    before = recorded(unbroken)
    assert set(before) == {f"{row['step']}-0.npz" for row in episodes(unbroken)[1::2]}
    for row in episodes(unbroken)[1::2]:
        arrays = before[f"{row['step']}-0.npz"]
        assert len(arrays["observation"]) == int(row["length"]) + 1
        assert len(arrays["action"]) == int(row["length"])
        assert np.isclose(arrays["reward"].sum(), float(row["return"]))
        with av.open(str(unbroken.folder.recordings / f"{row['step']}-0.mp4")) as video:
            assert sum(1 for _ in video.decode(video=0)) == int(row["length"]) + 1
    for step in (300, 200, 100):
        roll_back(unbroken, step)
        np.testing.assert_equal(recorded(Trainer(tmp_path, *overrides).train()), before)
        for lost in unbroken.folder.spare.glob("lost-*"):
            lost.rename(lost.with_name(f"gone-{step}-{lost.name}"))


def test_good_episodes_are_recorded_within_their_disk_and_change_no_result(tmp_path):
    trainer = Trainer(
        tmp_path / "a", *POLE, "train.steps=3000", "record.above_return=12", "record.disk=40KiB"
    ).train()
    good = [f"{row['step']}-0.npz" for row in episodes(trainer) if float(row["return"]) > 12]
    kept = recorded(trainer)
    assert 0 < len(kept) < len(good)
    assert set(kept) == set(good[-len(kept) :])
    assert sum(path.stat().st_size for path in trainer.folder.recordings.iterdir()) <= 40 * 1024
    assert trainer.result == Trainer(tmp_path / "b", *POLE, "train.steps=3000").train().result
    assert not (tmp_path / "b" / "recordings").exists()


def test_tensorboard_shows_each_step_once_after_a_restart(tmp_path):
    roll_back(Trainer(tmp_path, *POLE, "train.steps=1100").train(), 600)
    trainer = Trainer(tmp_path, *POLE, "train.steps=1500").train()
    (path,) = trainer.folder.tensorboard.iterdir()
    content = path.read_bytes()
    losses = []
    while content:
        (size,) = struct.unpack_from("<Q", content)
        event = Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]
        losses += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "loss"]
    rows = csv.DictReader(trainer.folder.metrics.open())
    assert losses == [(int(row["step"]), np.float32(row["loss"])) for row in rows]
    assert len(losses) == 6

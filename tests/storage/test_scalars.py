"""From a script's event files to the run's tables."""

import math
import random
import struct
import tracemalloc
import zipfile

import pytest
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.scalar import summary_v2 as tf2_scalars
from tensorboard.plugins.text import summary_v2 as tf2_text

from harness.config.compose import compose_for_sweep
from harness.host.sweep.trial_scores import Scorer
from harness.storage import event_files, tables
from harness.storage.folder import RunFolder
from harness.storage.scalar_reader import ScalarReader
from harness.storage.script_logs import ScriptLogs
from harness.util.event_protos import Event, masked_crc32c
from harness.util.units import MIB

RETURN = "charts/episodic_return"


def framed(content):
    length = struct.pack("<Q", len(content))
    checksums = [struct.pack("<I", masked_crc32c(each[:MIB])) for each in (length, content)]
    return length + checksums[0] + content + checksums[1]


def event(tag, step, value):
    found = Event(step=step, wall_time=1.0)
    found.summary.value.add(tag=tag, simple_value=value)
    return framed(found.SerializeToString())


class Script:
    """Plays a script's part and its worker's."""

    def __init__(self, path):
        self.folder = RunFolder(path)
        self.folder.work.mkdir()
        self.folder.spare.mkdir()
        with zipfile.ZipFile(self.folder.code, "w") as archive:
            archive.writestr("old/events.out.tfevents.0", "")
        self.said = []
        self.starts = 0
        self.reader = None
        self.restart()

    def restart(self):
        if self.reader:
            self.reader.close()
        self.starts += 1
        self.logs = ScriptLogs(self.folder)
        self.reader = ScalarReader(self.folder, self.said.append)

    def file(self, folder="logs"):
        path = self.folder.work / folder / f"events.out.tfevents.{self.starts}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(framed(Event(wall_time=random.random()).SerializeToString()))
        return path

    def append(self, content, folder="logs"):
        with self.file(folder).open("ab") as file:
            file.write(content)

    def log(self, tag, steps, value=1.0, folder="logs"):
        self.append(b"".join(event(tag, step, value) for step in steps), folder)

    def rows(self, table="metrics"):
        while self.reader.look(self.logs.find()):
            pass
        return list(tables.numbers(self.folder, getattr(self.folder, table)))

    def column(self, name):
        return [(row["step"], row[name]) for row in self.rows() if name in row]


@pytest.fixture
def script(tmp_path):
    found = Script(tmp_path)
    yield found
    found.reader.close()


def test_torchs_writer_gives_scalars_of_both_styles_and_nothing_else(script):
    import torch
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(script.folder.work / "runs/a") as writer:
        writer.add_scalar("old", 0.1, 5)
        writer.add_scalar("new", 2.5, 5, new_style=True)
        writer.add_scalar("double", 1e100, 6, new_style=True, double_precision=True)
        writer.add_scalars("both", {"a": 1, "b": 2}, 7)
        writer.add_text("words", "1", 5)
        writer.add_histogram("weights", torch.ones(1), 5)
        writer.add_hparams({"lr": 1}, {"old": 9})
    assert script.rows()[1:] == [
        {"step": 5, "old": 0.1, "new": 2.5},
        {"step": 6, "double": 1e100},
        {"step": 7, "both/both_a": 1, "both/both_b": 2},
    ]


def test_sb3s_mean_is_the_return_and_makes_no_episodes(script):
    from stable_baselines3.common.logger import configure

    logger = configure(str(script.folder.work / "tb/PPO_1"), ["tensorboard"])
    for step in (100, 200):
        logger.record("rollout/ep_rew_mean", step / 10)
        logger.dump(step)
    logger.close()
    assert script.column("return") == [(100, 10), (200, 20)]
    assert script.rows("episodes") == []
    assert script.reader.standing.recent_return == 20


def test_tensorflows_tensors_are_read_as_numbers_or_as_bytes(script):
    packed = summary_pb2.Summary()
    packed.value.add(tag="packed").tensor.MergeFrom(type(packed.value[0].tensor)(dtype=1))
    packed.value[0].tensor.tensor_content = struct.pack("<f", 1.5)
    for summary in (tf2_scalars.scalar_pb("listed", 4), tf2_text.text_pb("text", "4"), packed):
        script.append(framed(event_pb2.Event(step=3, summary=summary).SerializeToString()))
    assert script.rows() == [{"step": 3, "listed": 4, "packed": 1.5}]


def test_each_episode_gets_a_row_and_one_steps_episodes_get_their_mean(script):
    for step, total in ((10, 1), (10, 3), (20, 8)):
        script.log(RETURN, [step], total)
        script.log("charts/episodic_length", [step], 2 * total)
    script.log(RETURN, [20], 100, folder="eval")
    assert script.column("return") == [(10, 2), (20, 8)]
    assert [list(row.values()) for row in script.rows("episodes")] == [[10, 1, 2], [10, 3, 6], [20, 8, 16]]
    assert script.reader.standing == (20, 4, 0)


def test_a_trial_is_scored_where_the_writer_of_its_metric_stands(script):
    overrides = ["agent=script", "agent.path=a.py", "agent.uses_job=false", "train.steps=50"]
    base, settings = compose_for_sweep([*overrides, "search.metric=return", "search.grace_steps=25"])
    scorer = Scorer(settings.search, base)
    script.log("loss", [90], folder="ahead")
    script.append(b"".join(event(RETURN, step, step) for step in range(1, 25)))
    script.rows()
    assert scorer.at_rung(script.folder, 25) is None
    script.append(b"".join(event(RETURN, step, step) for step in range(25, 81)))
    script.rows()
    assert scorer.at_rung(script.folder, 25).score == 15.5
    assert scorer.at_end(script.folder) == (70.5, 80, 20, None)


def test_pieces_of_several_writers_in_any_order_give_the_table_of_one_reading(script):
    chance = random.Random(0)
    left = {name: b"".join(event(name, step, step) for step in range(0, 90, 3)) for name in "abc"}
    while any(left.values()):
        name = chance.choice("abc")
        size = chance.randrange(200)
        script.append(left[name][:size], folder=name)
        left[name] = left[name][size:]
        script.reader.look(script.logs.find())
    assert script.rows() == [dict.fromkeys(["step", *"abc"], step) for step in range(0, 90, 3)]


def test_two_writers_of_one_tag_keep_their_columns_through_a_restart(script):
    for folder, steps in (("first", [1, 2, 3]), ("second", [3, 4])):
        script.log("loss", steps, 1, f"{folder}/train")
        script.log("loss", steps, 2, f"{folder}/val")
        script.restart()
    assert script.rows() == [{"step": step, "loss/train": 1, "loss/val": 2} for step in (1, 2, 3, 4)]


@pytest.mark.parametrize("was_read", [True, False])
@pytest.mark.parametrize("first_episode_ends", [5, 12, 40])
def test_a_start_from_the_beginning_leaves_nothing_of_the_one_before(script, first_episode_ends, was_read):
    script.log(RETURN, [12, 30, 95, 400])
    script.log("loss", [200, 300, 400])
    script.log("by_epoch", [1, 2])
    if was_read:
        script.rows()
    script.restart()
    script.log(RETURN, [first_episode_ends], 7, folder="new")
    assert script.rows() == [{"step": first_episode_ends, "return": 7, RETURN: 7}]
    assert script.reader.standing.rewinds == 1


def test_a_start_from_a_save_keeps_the_rows_before_it(script):
    script.log("settings/lr", [0])
    script.log("loss", range(0, 1000, 100))
    script.log("score", [0, 900])
    script.log("since_start", [1, 2, 3])
    script.rows()
    script.file().unlink()
    script.restart()
    script.log("settings/lr", [0], 2)
    script.log("score", [300], 2)
    script.log("since_start", [1], 2)
    script.log("loss", [300], 2)
    assert script.column("loss") == [(0, 1), (100, 1), (200, 1), (300, 2)]
    assert script.column("score") == [(0, 1), (300, 2)]
    assert script.column("settings/lr") == [(0, 2)]
    assert script.column("since_start") == [(1, 2)]
    assert script.reader.standing.rewinds == 0


def test_a_file_that_a_restart_writes_over_is_read_from_its_beginning(script):
    script.log("loss", [1, 2])
    script.rows()
    path = script.file()
    script.restart()
    script.log("loss", [1, 2, 3], 5)
    script.file().replace(path)
    assert script.column("loss") == [(1, 5), (2, 5), (3, 5)]


def test_the_logs_of_other_runs_are_left_out(script, tmp_path):
    script.log("loss", [1], folder="old")
    script.file("old").rename(script.folder.work / "old/events.out.tfevents.0")
    script.log("loss", [1], folder="../data")
    (script.folder.work / "data").symlink_to(tmp_path / "data")
    assert script.rows() == []


def test_any_damaged_byte_costs_at_most_its_own_record(script):
    records = [event("loss", step, step) for step in range(1, 6)]
    for place in range(len(records[0]) * 2, len(records[0]) * 3):
        content = bytearray(b"".join(records))
        content[place] ^= 0x41
        script.file().write_bytes(content)
        with script.file().open("rb") as file:
            found = [
                each for some in event_files.read(file, len(content), event_files.Position()) for each in some
            ]
        assert found == [("loss", step, step) for step in (1, 2, 4, 5)]


@pytest.mark.parametrize(
    "noise", [bytes(6 * MIB), random.Random(0).randbytes(6 * MIB)], ids=["zeros", "noise"]
)
def test_a_file_of_nothing_but_damage_is_given_up(script, noise):
    script.log("loss", [1])
    script.append(noise)
    script.log("other", [2], folder="good")
    assert script.rows() == [{"step": 1, "loss": 1}, {"step": 2, "other": 1}]
    assert "too damaged" in script.said[0]


def test_a_huge_picture_is_passed_over_unread(script):
    script.append(framed(bytes(30 * MIB)))
    script.log("loss", [1])
    tracemalloc.start()
    rows = script.rows()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == [{"step": 1, "loss": 1}]
    assert peak < 5 * MIB


def test_past_the_most_tags_only_the_return_gets_in(script):
    script.append(b"".join(event(f"tag{number}", 1, 1) for number in range(3000)))
    script.log(RETURN, [1], 5)
    (row,) = script.rows()
    assert len(row) == 1003
    assert row["return"] == 5
    assert len(script.said) == 1


def test_tags_stay_text(script):
    for tag in ("=1+1", "step", 'a,"b"\nc', "x" * 300 + "1", "x" * 300 + "2", "$é{"):
        script.log(tag, [1], math.nan if tag == "step" else 1)
    (row,) = script.rows()
    assert {"'=1+1", 'a,"b"\\nc', "$é{"} < row.keys()
    assert [len(name) for name in row if name.startswith("x")] == [200, 200]
    assert row["step"] == 1
    assert math.isnan(row["step (tag)"])


def test_a_table_that_was_saved_over_and_a_damaged_store_are_made_again(script):
    script.log("loss", [1, 2, 3])
    script.restart()
    script.log("loss", [3, 4], 2)
    whole = script.rows()
    script.folder.metrics.write_text("step;loss\n")
    assert script.rows() == whole
    script.restart()
    script.folder.scalars.write_bytes(b"damage" * 1000)
    script.folder.metrics.unlink()
    assert script.rows() == whole

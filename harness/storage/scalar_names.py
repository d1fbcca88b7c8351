"""The columns that a script's TensorBoard tags get in metrics.csv, and the tags that hold its return."""

import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Collection

from harness.storage.scalars import Series
from harness.storage.tables import MAX_NAME_CHARACTERS, as_text

RETURN = "return"
# The tags with each episode's return, as CleanRL logs it, and for each the tag of that episode's length.
EPISODE_TAGS = {
    f"{group}{total}": f"{group}{length}"
    for group in ("charts/", "train/", "rollout/", "")
    for total, length in (
        ("episodic_return", "episodic_length"),
        ("episode_return", "episode_length"),
        ("episode_reward", "episode_length"),
    )
}
# The tags with a mean of recent returns, as Stable-Baselines3 and RLlib log it.
MEAN_TAGS = ("rollout/ep_rew_mean", "ray/tune/env_runners/episode_return_mean")
RETURN_TAGS = (RETURN, *EPISODE_TAGS, *MEAN_TAGS)  # The first that a script logs is its return.
_EVALUATION = re.compile(r"(^|[/_-])(eval|evaluation|test|val|validation)[^/a-z]*$", re.I)


def columns(all_series: Collection[Series]) -> dict[Series, str]:
    """Returns each series' column. That is its tag, unless one start logged the tag in several folders.

    A restart often logs into a new folder, so the folder alone makes no other column.
    """
    folders: dict[tuple[str, int], set[str]] = defaultdict(set)
    for series in all_series:
        folders[series.tag, series.start].add(series.folder)
    names = {series: _column(series, folders[series.tag, series.start]) for series in all_series}
    taken = set(names.values())
    for series, name in names.items():  # A start may have ended before its second writer had logged.
        with_folder = _as_name(f"{series.tag}/{posixpath.basename(series.folder)}")
        if name == _as_name(series.tag) and with_folder in taken:
            names[series] = with_folder
    return names


def of_training(all_series: Collection[Series], tag: str) -> list[Series]:
    """Returns the series of a tag, without those of an evaluation's writer if there is another writer."""
    tagged = [series for series in all_series if series.tag == tag]
    return [series for series in tagged if not _EVALUATION.search(series.folder)] or tagged


def return_tag(all_series: Collection[Series]) -> str | None:
    tags = {series.tag for series in all_series}
    return next((tag for tag in RETURN_TAGS if tag in tags), None)


def _column(series: Series, folders: set[str]) -> str:
    others = folders - {series.folder}
    if all(other.startswith(f"{series.folder}/") or not series.folder for other in others):
        return _as_name(series.tag)
    folder = posixpath.basename(series.folder)
    if folder in map(posixpath.basename, others):
        folder = series.folder.removeprefix(f"{posixpath.commonpath(list(folders))}/")
    return _as_name(f"{series.tag}/{folder}")


def _as_name(text: str) -> str:
    """Returns any text as a column's name: one short line that is no formula, and not the first column's."""
    name = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    if name in ("", "step"):
        name = f"{name} (tag)".lstrip()
    name = str(as_text(name))
    if len(name) > MAX_NAME_CHARACTERS:
        checksum = f"~{zlib.crc32(name.encode()):08x}"
        name = name[: MAX_NAME_CHARACTERS - len(checksum)] + checksum
    return name

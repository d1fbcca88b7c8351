"""Records chosen training episodes. Each step goes straight to a spool file, and none stays in memory.

An episode that is kept becomes `<step>-<env>.npz`, with an MP4 beside it if the agent sees pictures.
"""

import shutil
import zipfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.config.schema import Config
from harness.envs.episodes import EndedEpisode
from harness.envs.outcomes import Outcome, Outcomes
from harness.envs.spec import Part, Spec
from harness.job import video
from harness.replay.observations import Observation
from harness.storage.folder import RunFolder
from harness.util import durable
from harness.util.units import KIB, MIB
from harness.worker.protocol.heartbeat import Heartbeat, Phase

# An episode needs room for its spool, and then beside that for its .npz and its video.
COPIES = 3
OVERHEAD_BYTES = 16 * KIB


class Recorder:
    def __init__(self, config: Config, spec: Spec, folder: RunFolder, heartbeat: Heartbeat) -> None:
        assert config.record.disk is not None
        self._settings = config.record
        self._limit_bytes = config.record.disk
        self._spec = spec
        self._heartbeat = heartbeat
        self._folder = folder.recordings
        self._spool = folder.spare / "spool"
        fields = [(name, part.dtype, part.shape) for name, part in spec.observation.items()]
        fields += [("action", spec.actions.dtype, spec.actions.shape), ("reward", "<f8", ())]
        self._row = np.zeros((), [*fields, ("terminated", "?"), ("truncated", "?")])
        self._reserved: dict[int, int] = {}  # the bytes of each env whose episode is being spooled
        self._kept: deque[tuple[Path, int]] = deque()  # each file and its size, oldest first
        self._nth: set[int] = set()  # the envs whose episode is kept whatever its return
        self._reserved_bytes = 0
        self._held_bytes = 0  # those, and the kept files'

    def start(self, step: int) -> None:
        """Drops what a dead trainer recorded after this step."""
        shutil.rmtree(self._spool, ignore_errors=True)
        with durable.writing(self._folder):
            self._spool.mkdir(exist_ok=True)
            self._folder.mkdir(exist_ok=True)
        recordings = []
        for path in self._folder.glob("*-*"):
            prefix, _, _ = path.stem.partition("-")
            if prefix.isdecimal():
                recordings.append((int(prefix), path))
        for end_step, path in sorted(recordings):
            if end_step > step:
                path.unlink()
            else:
                self._keep(path)

    def begin(self, env: int, number: int, observation: Observation) -> None:
        """Begins an episode, new or rebuilt. Episodes are numbered in the order that they began, from 1."""
        self.abandon(env)
        every = self._settings.every_episodes
        is_nth = bool(every and number) and number % every == 0
        if is_nth:
            self._nth.add(env)
        if is_nth or self._settings.above_return is not None:
            self._reserved[env] = 0
            self._add(env, np.zeros(()), Outcome(observation))

    def add(self, envs: np.ndarray, actions: np.ndarray, outcomes: Outcomes) -> None:
        """Adds a step of these envs."""
        if not self._reserved:
            return
        is_spooled = np.isin(envs, list(self._reserved))
        for row in np.flatnonzero(is_spooled).tolist():
            self._add(int(envs[row]), actions[row], outcomes.row(row))

    def _add(self, env: int, action: np.ndarray, outcome: Outcome) -> None:
        more_bytes = COPIES * self._row.nbytes
        if not self._reserved[env]:
            more_bytes += OVERHEAD_BYTES
        if self._reserved_bytes + more_bytes > self._limit_bytes:
            print("An episode is too long for record.disk, and is not recorded.")
            self.abandon(env)
            return
        self._reserved[env] += more_bytes
        self._reserved_bytes += more_bytes
        self._held_bytes += more_bytes
        while self._held_bytes > self._limit_bytes and self._kept:
            oldest, size_bytes = self._kept.popleft()
            oldest.unlink(missing_ok=True)
            self._held_bytes -= size_bytes
        parts = outcome.observation.values()
        self._row[()] = (*parts, action, outcome.reward, outcome.terminated, outcome.truncated)
        durable.append(self._spool / str(env), self._row.tobytes())

    def end(self, step: int, episode: EndedEpisode) -> None:
        """Keeps the episode if it was chosen, or if its return is high enough."""
        env = episode.env
        above = self._settings.above_return
        is_good = above is not None and episode.total_reward > above
        if env in self._reserved and (is_good or env in self._nth):
            draft = self._spool / "draft"
            self._write_arrays(env, draft)
            self._publish(draft, f"{step}-{env}.npz")
            camera = video.camera(self._spec)
            if camera:
                self._write_video(env, draft, *camera)
                self._publish(draft, f"{step}-{env}.mp4")
        self.abandon(env)

    def _write_arrays(self, env: int, path: Path) -> None:
        """Writes the spool as an .npz file, one column at a time."""
        count = (self._spool / str(env)).stat().st_size // self._row.nbytes
        with (
            durable.writing(path),
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as npz,
        ):
            for name in self._row.dtype.names or ():
                # The first row holds only the observation after the reset.
                skipped = 0 if name in self._spec.observation else 1
                column = self._row[name]
                shape = (count - skipped, *column.shape)
                with npz.open(f"{name}.npy", "w", force_zip64=True) as file:
                    header = {"descr": column.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                    for rows in self._read(env, skipped):
                        file.write(rows[name].tobytes())

    def _write_video(self, env: int, path: Path, name: str, part: Part) -> None:
        with video.writing(path) as film:
            for rows in self._read(env):
                for frame in rows[name]:
                    film.add(video.picture({name: frame}, name, part))

    def _read(self, env: int, skipped: int = 0) -> Iterator[np.ndarray]:
        """Yields the spool's rows after the `skipped` ones, about a MiB at a time."""
        chunk_bytes = max(1, MIB // self._row.nbytes) * self._row.nbytes
        with (self._spool / str(env)).open("rb") as file:
            file.seek(skipped * self._row.nbytes)
            while content := file.read(chunk_bytes):
                self._heartbeat.beat(Phase.WORKING)
                yield np.frombuffer(content, self._row.dtype)

    def _publish(self, draft: Path, name: str) -> None:
        durable.sync_file(draft)
        durable.rename(draft, self._folder / name)
        self._keep(self._folder / name)

    def _keep(self, path: Path) -> None:
        size_bytes = path.stat().st_size
        self._kept.append((path, size_bytes))
        self._held_bytes += size_bytes

    def abandon(self, env: int) -> None:
        """Deletes the spool of this env's episode, if it has one."""
        if env in self._reserved:
            self._nth.discard(env)
            self._reserved_bytes -= self._reserved[env]
            self._held_bytes -= self._reserved.pop(env)
            (self._spool / str(env)).unlink(missing_ok=True)

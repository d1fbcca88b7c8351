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
from harness.envs.spec import Spec
from harness.job import video
from harness.replay.observations import Observation
from harness.storage.folder import RunFolder
from harness.util import durable
from harness.util.units import KIB, MIB
from harness.worker.protocol.heartbeat import Heartbeat, Phase

# An episode needs room for its spool, and then beside that for its archive and video.
COPIES, OVERHEAD_BYTES = 3, 16 * KIB


class Recorder:
    def __init__(self, config: Config, spec: Spec, folder: RunFolder, heartbeat: Heartbeat) -> None:
        assert config.record.disk is not None
        self._settings, self._limit_bytes = config.record, config.record.disk
        self._spec, self._heartbeat = spec, heartbeat
        self._folder, self._spool = folder.recordings, folder.spare / "spool"
        fields = [(name, part.dtype, part.shape) for name, part in spec.observation.items()]
        fields += [("action", spec.actions.dtype, spec.actions.shape), ("reward", "<f8", ())]
        self._row = np.zeros((), [*fields, ("terminated", "?"), ("truncated", "?")])
        self._reserved: dict[int, int] = {}  # for each episode that is being spooled
        self._kept: deque[tuple[Path, int]] = deque()
        self._nth: set[int] = set()  # the envs whose episode is kept whatever its return
        self._held_bytes = self._reserved_bytes = 0

    def start(self, step: int) -> None:
        """Drops what a dead trainer recorded after this step."""
        shutil.rmtree(self._spool, ignore_errors=True)
        with durable.writing(self._folder):
            self._spool.mkdir(exist_ok=True)
            self._folder.mkdir(exist_ok=True)
        ours = [(path.stem.partition("-")[0], path) for path in self._folder.glob("*-*")]
        for ended, path in sorted((int(ended), path) for ended, path in ours if ended.isdecimal()):
            if ended > step:
                path.unlink()
            else:
                self._keep(path)

    def begin(self, env: int, number: int, observation: Observation) -> None:
        """Also when an episode is rebuilt. Episodes are numbered in the order that they began, from 1."""
        self.abandon(env)
        every = self._settings.every_episodes
        if is_nth := bool(every and number) and number % every == 0:
            self._nth.add(env)
        if is_nth or self._settings.above_return is not None:
            self._reserved[env] = 0
            self._add(env, np.zeros(()), Outcome(observation))

    def add(self, envs: np.ndarray, actions: np.ndarray, outcomes: Outcomes) -> None:
        """A step of these envs."""
        for row in np.flatnonzero(np.isin(envs, list(self._reserved))).tolist() if self._reserved else ():
            self._add(int(envs[row]), actions[row], outcomes.row(row))

    def _add(self, env: int, action: np.ndarray, outcome: Outcome) -> None:
        more_bytes = COPIES * self._row.nbytes + (0 if self._reserved[env] else OVERHEAD_BYTES)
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
        self._row[()] = (*outcome.observation.values(), action, *outcome[1:4])
        durable.append(self._spool / str(env), self._row.tobytes())

    def end(self, step: int, episode: EndedEpisode) -> None:
        env, above = episode.env, self._settings.above_return
        if env in self._reserved and (
            env in self._nth or (above is not None and episode.total_reward > above)
        ):
            self._write_archive(env, draft := self._spool / "draft")
            self._publish(draft, f"{step}-{env}.npz")
            if camera := video.camera(self._spec):
                with video.writing(draft) as film:
                    for rows in self._read(env):
                        for frame in rows[camera[0]]:
                            film.add(video.picture({camera[0]: frame}, *camera))
                self._publish(draft, f"{step}-{env}.mp4")
        self.abandon(env)

    def _write_archive(self, env: int, path: Path) -> None:
        """The first row holds only the observation after the reset."""
        count = (self._spool / str(env)).stat().st_size // self._row.nbytes
        with (
            durable.writing(path),
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for name in self._row.dtype.names or ():
                skipped, column = int(name not in self._spec.observation), self._row[name]
                shape = (count - skipped, *column.shape)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    header = {"descr": column.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                    for rows in self._read(env, skipped):
                        file.write(rows[name].tobytes())

    def _read(self, env: int, skipped: int = 0) -> Iterator[np.ndarray]:
        with (self._spool / str(env)).open("rb") as file:
            file.seek(skipped * self._row.nbytes)
            while content := file.read(max(1, MIB // self._row.nbytes) * self._row.nbytes):
                self._heartbeat.beat(Phase.WORKING)
                yield np.frombuffer(content, self._row.dtype)

    def _publish(self, draft: Path, name: str) -> None:
        durable.sync_file(draft)
        durable.rename(draft, self._folder / name)
        self._keep(self._folder / name)

    def _keep(self, path: Path) -> None:
        self._kept.append((path, path.stat().st_size))
        self._held_bytes += self._kept[-1][1]

    def abandon(self, env: int) -> None:
        if env in self._reserved:
            self._nth.discard(env)
            self._reserved_bytes -= self._reserved[env]
            self._held_bytes -= self._reserved.pop(env)
            (self._spool / str(env)).unlink(missing_ok=True)

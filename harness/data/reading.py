"""Reads replay.start_from as checked pieces in the agent's form, and takes its checksum on the way."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from harness.config.schema import Config
from harness.data import changes, minari_reading, sources, stored_runs
from harness.data.changes import Changes
from harness.data.pieces import Data, Start, Steps
from harness.data.sources import Source
from harness.data.survey import Survey, require_checksum
from harness.data.units import NO_BOUND, TOLERANCE, Units
from harness.envs.spec import MASK, Interface, Spec
from harness.errors import EnvFault, HarnessError, Refused
from harness.replay.observations import Observation
from harness.storage import record

# What the libraries raise for a file that is not what it should be.
DAMAGE = (
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Block:
    """Successive steps of one episode, as a replay stores them."""

    age: int  # the episode's steps before these
    first: Observation  # the episode's, as a batch of one
    observations: Observation  # after each step
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    idle: np.ndarray  # which steps only give frames to the stacks of later ones


class Reader:
    """One pass over the data. `beat` is called as a sign of life."""

    def __init__(self, config: Config, spec: Spec, interface: Interface, beat: Callable[[], None]) -> None:
        self._config = config
        self._units = Units(spec, interface, scales_actions=not config.agent.uses_env_spaces)
        self._beat = beat
        self._kind = ""
        self._steps = 0
        self._idle_steps = 0
        self._episodes = 0
        self._total_reward = 0.0
        # Each column has its own, so that the checksum does not depend on the size of a piece.
        self._digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        # Of the episode under way:
        self._start = Start("", {})
        self._first: Observation = {}
        self._latest: Observation = {}
        self._age = 0
        self._has_ended = False

    def blocks(self, path: Path) -> Iterator[Block]:
        """Yields all of the data. Raises Refused at the first thing that the run could not learn from."""
        try:
            source = sources.find(path)
            self._kind = source.kind
            data = self._open(source)
            own = Changes.of(self._config.env, self._units.interface)
            changes.require_fit_for_data(own, data.changes, self._config.env)
            if self._config.env.units == "own":
                self._require_same_bounds(data)
            for piece in data.pieces:
                self._beat()
                if isinstance(piece, Start):
                    self._begin(piece)
                else:
                    yield self._block(piece)
            if self._steps == self._idle_steps:
                raise Refused("It has no steps.")
        except EnvFault as fault:
            where = f"In {self._start.name}, in the steps from {self._age:,} on"
            raise Refused(f"replay.start_from={path} does not fit the env. {where}, {fault}.") from fault
        except HarnessError as error:
            raise Refused(f"replay.start_from={path} cannot be used. {error}") from error
        except DAMAGE as error:
            raise Refused(f"replay.start_from={path} is damaged or malformed: {error!r:.300}") from error
        require_checksum(self._config, self.survey())

    def survey(self) -> Survey:
        """Returns what `blocks` has found."""
        checksum = xxhash.xxh3_128()
        for name in sorted(self._digests):
            checksum.update(name.encode() + self._digests[name].digest())
        return Survey(
            kind=self._kind,
            steps=self._steps,
            idle_steps=self._idle_steps,
            episodes=self._episodes,
            mean_return=self._total_reward / self._episodes,
            checksum=f"xxh3:{checksum.hexdigest()}",
        )

    def _open(self, source: Source) -> Data:
        if source.kind == "minari":
            return minari_reading.read(source.path, self._units)
        if not source.run:
            pieces = stored_runs.recorded_pieces(source.recordings(), self._units, is_guess=True)
            return Data(pieces, Changes(), {})
        run = record.read(source.run)
        origin = stored_runs.Origin.of(run, run.plan["footprint"])
        self._require_same_spaces(origin.units)
        if source.kind == "run":
            return Data(
                stored_runs.replay_pieces(source.run, origin.units), origin.in_replay, origin.units.bounds()
            )
        pieces = stored_runs.recorded_pieces(source.recordings(), origin.units, is_guess=False)
        return Data(pieces, origin.in_recordings, origin.units.bounds())

    def _require_same_spaces(self, theirs: Units) -> None:
        ours = self._units
        if theirs.action_space != ours.action_space:
            raise Refused(f"Its env took {theirs.action_space}, and this one takes {ours.action_space}.")
        for name, part in ours.spec.observation.items():
            other = theirs.spec.observation.get(name)
            if not other:
                raise Refused(f"It has no {name}. It has: {', '.join(theirs.spec.observation):.300}.")
            if other.shape != part.shape:
                raise Refused(f"Its {name} has the shape {other.shape}, and the env has {part.shape}.")

    def _require_same_bounds(self, data: Data) -> None:
        """Refuses observations whose range is another, as that of bytes is for pictures from 0 to 1."""
        for name, ours in self._units.bounds().items():
            if name not in data.bounds or name in self._units.interface.limits:
                continue
            own_range = np.array([np.min(ours[0]), np.max(ours[1])], float)
            low, high = data.bounds[name]
            their_range = np.array([np.min(low), np.max(high)], float)
            are_known = (np.abs(own_range) < NO_BOUND) & (np.abs(their_range) < NO_BOUND)
            if not np.allclose(own_range[are_known], their_range[are_known], TOLERANCE, 0):
                raise Refused(
                    f"Its {name} has the range {their_range.tolist()}, and the env's has "
                    f"{own_range.tolist()}. If its values are as this run's env gives them all the same, set "
                    "env.units=wrapped."
                )

    def _begin(self, start: Start) -> None:
        self._start = start
        self._age = 0
        self._has_ended = False
        self._first = self._read(start.observations)
        self._latest = self._first
        self._episodes += 1
        self._digests["starts"].update(f"{self._steps},{start.is_reset};".encode())

    def _block(self, steps: Steps) -> Block:
        count = len(steps.rewards)
        seen = self._read(steps.observations)
        actions = self._actions(steps.actions, seen)
        rewards = self._rewards(steps.rewards)
        terminated = self._terminations(steps)
        ages = self._age + np.arange(count)
        # Without the frames before them, an episode's oldest steps have no whole stacks.
        lacking_frames = 0 if self._start.is_reset else self._config.env.frame_stack - 1
        block = Block(self._age, self._first, seen, actions, rewards, terminated, ages < lacking_frames)
        self._latest = {name: part[-1:] for name, part in seen.items()}
        self._age += count
        self._steps += count
        self._idle_steps += int(block.idle.sum())
        return block

    def _read(self, observations: Observation) -> Observation:
        seen = self._units.read_observations(observations)
        for name in seen:
            self._note(name, observations[name])
        return seen

    def _actions(self, own: list[np.ndarray], seen: Observation) -> np.ndarray:
        spec = self._units.spec.actions
        actions = self._units.read_actions(own)
        outside = self._units.are_outside(own)
        if outside.any():
            action = [array[outside.argmax()].tolist() for array in own]
            raise EnvFault(f"an action is {str(action)[1:-1]:.200}, which is outside {spec.space}")
        if MASK in seen:
            masks = np.concatenate([self._latest[MASK], seen[MASK][:-1]])
            if not spec.are_allowed(actions, masks).all():
                raise EnvFault("an action is one that its mask forbids")
        for place, array in enumerate(own):
            self._note(f"action {place}", array)
        return actions

    def _rewards(self, own: np.ndarray) -> np.ndarray:
        rewards = own.astype(np.float64)
        is_good = np.abs(rewards) <= np.finfo(np.float32).max
        if not is_good.all():
            raise EnvFault(f"a reward is {rewards[is_good.argmin()]}")
        self._note("rewards", rewards)
        self._total_reward += float(rewards.sum())
        return rewards.clip(-1, 1) if self._config.env.clip_reward else rewards

    def _terminations(self, steps: Steps) -> np.ndarray:
        if not np.isin([steps.terminated, steps.truncated], (0, 1)).all():
            raise EnvFault("a termination or a truncation is neither true nor false")
        terminated = steps.terminated.astype(bool)
        ends = terminated | steps.truncated.astype(bool)
        if self._has_ended or ends[:-1].any():
            raise EnvFault("a step follows the episode's termination or truncation")
        self._has_ended = bool(ends[-1])
        self._note("terminations", terminated)
        return terminated

    def _note(self, name: str, array: np.ndarray) -> None:
        self._digests[name].update(array.tobytes())

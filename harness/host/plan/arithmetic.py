"""From a footprint and a budget to caps, replay capacity and disk. Pure: it reads no machine and no clock."""

import math

from pydantic import BaseModel

from harness.config.agents import ScriptConfig
from harness.config.schema import Config
from harness.data import survey
from harness.errors import Refused
from harness.host.plan.footprint import Footprint
from harness.host.supervise.policy import Caps
from harness.replay.layout import Field
from harness.storage.journal import LOG_BYTES, RESERVE_BYTES
from harness.storage.programs import PROGRAMS_BYTES
from harness.util.units import GIB, MIB, exact_bytes, round_up, show_bytes

# On the memory that the probe measured. Leaks are left out.
MARGIN = 0.05
LOOSE_MARGIN = 0.10  # on a checkpoint's size and on GPU memory, which no benchmark holds to the real ones
# Page cache for the library code that a process runs. With less, it rereads that code from disk.
TRAINER_LIBRARY_BYTES = 160 * MIB
SIM_LIBRARY_BYTES = 32 * MIB
# A simulator's use moves with its episodes, and the probe sees few of them.
SIM_HEADROOM = 1.5
MIN_SIM_BYTES = 256 * MIB
SIM_UNIT_BYTES = 128 * MIB
# For a Slurm job with budget=auto.
JOB_MARGIN = 0.25
MOST_JOB_BYTES = 16 * GIB
JOB_UNIT_BYTES = 256 * MIB

TRACKER_BYTES = {"mlflow": 192 * MIB, "wandb": 128 * MIB}  # Their senders were seen to take 180 and 96 MiB.
COPIES_OF_ACTIONS = 2.125  # one in buffers that grow by an eighth, and one while a checkpoint is written
MIN_CAPACITY = 1000
MOST_CAPACITY = 10**9
ROOM_FOR_EACH_GIVEN = 2  # with replay.capacity=auto, so that the first steps do not push given data out
LEAST_SCRIPT_BYTES = 128 * MIB
MOST_RECORD_BYTES = GIB  # with record.disk=auto
EPISODE_ROW_BYTES = 48
METRICS_ROW_BYTES = 256
EVENT_BYTES = 256
BLOCK_BYTES = 4096


class Plan(BaseModel):
    """What a run gets, and what it is predicted to use.

    `trainer_bytes` and `sim_bytes` are the caps. With `tracker_bytes`, they add up to `memory_bytes`.
    """

    replay_capacity: int
    bytes_per_transition: int
    trainer_bytes: int
    sim_bytes: int
    predicted_peak_bytes: int

    memory_bytes: int
    sims: int
    server_bytes: int  # the cap of each sidecar's server. These are part of `sim_bytes`.
    evaluation_bytes: int = 0  # the part of `sim_bytes` that is for evaluation's own sidecar and server
    predicted_trainer_bytes: int
    replay_room_bytes: int
    capacity_in_ram: int
    transitions_held: int
    disk_bytes: int
    record_bytes: int = 0  # the part of `disk_bytes` that recordings may take
    predicted_gpu_bytes: int = 0
    tracker_bytes: int = 0  # for the processes that send to trackers, which have no cap
    footprint: Footprint

    @property
    def caps(self) -> Caps:
        each = self.sim_bytes // max(1, self.sims) - self.server_bytes
        return Caps(self.trainer_bytes, each, self.sims, self.server_bytes)

    @property
    def trainer_floor_bytes(self) -> int:
        return self.predicted_trainer_bytes + TRAINER_LIBRARY_BYTES


def compute(config: Config, footprint: Footprint, memory_bytes: int) -> Plan:
    """Shares `memory_bytes` out, and sizes the replay. Raises Refused if the run cannot fit."""
    if not footprint.measured:
        return _unmeasured(config, footprint, memory_bytes)
    server_bytes = config.env.own_server.memory if config.env.own_server else 0
    sims = 0
    sim_bytes = 0
    evaluation_bytes = 0
    if config.env.sidecar:
        each_bytes = _sim_cap(config, footprint) + server_bytes
        sims = config.train.hosts
        if config.evaluates_apart:
            sims += 1
            evaluation_bytes = each_bytes
        sim_bytes = sims * each_bytes
    tracker_bytes = _tracker_bytes(config)
    trainer_bytes = memory_bytes - sim_bytes - tracker_bytes

    working = _with_margin(footprint.trainer_bytes) + footprint.growth_bytes
    working += int(COPIES_OF_ACTIONS * _actions_bytes(config, footprint))
    if footprint.data:
        working += footprint.data.reader_bytes
    room = trainer_bytes - working - TRAINER_LIBRARY_BYTES
    transition_bytes = footprint.heap_bytes_each + 2 * footprint.heap_bytes_each_slot
    layout = footprint.layout(config, 1)
    if layout:
        transition_bytes += layout.bytes_per_transition(footprint.episode_steps)

    given = footprint.fixed_capacity or config.replay.capacity
    ceiling = config.agent.max_capacity
    if given:  # It is served from disk, and needs room only for its part on the heap.
        least_room = _heap_bytes(config, footprint, given)
    else:
        least_room = min(MIN_CAPACITY, ceiling) * transition_bytes
    if room < least_room:
        problem = _too_small(memory_bytes, working, least_room, sim_bytes, tracker_bytes)
        if evaluation_bytes:
            problem += f" With env.server.evaluation=false it needs {show_bytes(evaluation_bytes)} less."
        raise Refused(problem)

    in_ram = room // transition_bytes if transition_bytes else ceiling
    # Trackers and evaluation must not change the result, so they take nothing from a replay on disk.
    most = (room + tracker_bytes + evaluation_bytes) // transition_bytes if layout else in_ram
    if given:
        capacity = given
    elif most >= ceiling:
        capacity = ceiling
    else:
        capacity = _round_down(most)
    if footprint.data:
        roomy = min(ROOM_FOR_EACH_GIVEN * footprint.data.rows(config), MOST_CAPACITY)
        if not given and capacity < roomy:
            return compute(config.but(replay={"capacity": roomy}), footprint, memory_bytes)
        survey.require_room(config, footprint.data, capacity)

    held = min(capacity, _stored_steps(config, footprint))
    predicted_trainer = working + _heap_bytes(config, footprint, capacity)
    predicted_sims = sims * (_with_margin(footprint.sim_bytes) + _with_margin(footprint.server_bytes))
    disk_bytes = _disk_bytes(config, footprint, capacity)
    record_bytes = _record_bytes(config, disk_bytes)
    return Plan(
        replay_capacity=capacity,
        bytes_per_transition=transition_bytes,
        trainer_bytes=trainer_bytes,
        sim_bytes=sim_bytes,
        predicted_peak_bytes=predicted_trainer + predicted_sims,
        memory_bytes=memory_bytes,
        sims=sims,
        server_bytes=server_bytes,
        evaluation_bytes=evaluation_bytes,
        predicted_trainer_bytes=predicted_trainer,
        replay_room_bytes=room,
        capacity_in_ram=in_ram,
        transitions_held=held,
        disk_bytes=disk_bytes + record_bytes,
        record_bytes=record_bytes,
        predicted_gpu_bytes=_gpu_bytes(footprint),
        tracker_bytes=tracker_bytes,
        footprint=footprint,
    )


def for_a_job(config: Config, footprint: Footprint) -> Plan:
    """Returns the plan of a Slurm job with budget.memory=auto, which asks for little more than it needs."""
    if not footprint.measured:
        raise Refused(
            "A script without harness.job is not measured, so Slurm needs a size for budget.memory."
        )
    roomy = compute(config, footprint, MOST_JOB_BYTES)
    trainer_bytes = roomy.trainer_floor_bytes + roomy.transitions_held * roomy.bytes_per_transition
    needed_bytes = _with_margin(trainer_bytes, JOB_MARGIN) + roomy.sim_bytes + roomy.tracker_bytes
    asked_bytes = min(round_up(needed_bytes, JOB_UNIT_BYTES), MOST_JOB_BYTES)
    return compute(config.but(replay={"capacity": roomy.replay_capacity}), footprint, asked_bytes)


def _gpu_bytes(footprint: Footprint) -> int:
    """Returns the GPU memory with its margin. Raises Refused if the GPU has less."""
    gpu_bytes = _with_margin(footprint.gpu_bytes, LOOSE_MARGIN)
    if gpu_bytes > footprint.gpu_total_bytes:
        raise Refused(
            f"The run needs {show_bytes(gpu_bytes)} of GPU memory with its margin, and the GPU has "
            f"{show_bytes(footprint.gpu_total_bytes)}. Free it of other programs, or lower agent.batch_size."
        )
    return gpu_bytes


def _actions_bytes(config: Config, footprint: Footprint) -> int:
    """Returns the most that the actions of unfinished episodes can take. The probe sees only their start."""
    if not (footprint.spec and config.env.seeds_each_episode):
        return 0
    envs = config.train.total_envs
    actions = footprint.spec.actions
    longest = min(config.env.max_rebuild_steps, math.ceil(config.train.steps / envs))
    if footprint.time_limit is not None:
        longest = min(longest, footprint.time_limit)
    return envs * longest * Field(shape=actions.shape, dtype=actions.dtype).nbytes


def _stored_steps(config: Config, footprint: Footprint) -> int:
    """Returns how many transitions go into the replay in all, with those of replay.start_from."""
    given = footprint.data.rows(config) if footprint.data else 0
    return given if config.train.offline else given + config.train.steps


def _heap_bytes(config: Config, footprint: Footprint, capacity: int) -> int:
    held = min(capacity, _stored_steps(config, footprint))
    return _slots(capacity) * footprint.heap_bytes_each_slot + held * footprint.heap_bytes_each


def _saved_buffer_bytes(config: Config, footprint: Footprint, capacity: int) -> int:
    """Returns the part of a checkpoint that is RLlib's replay buffer."""
    held = min(capacity, config.train.steps)
    return _slots(capacity) * footprint.saved_bytes_each_slot + held * footprint.saved_bytes_each


def _slots(capacity: int) -> int:
    """Returns the capacity rounded up to a power of two."""
    return 2 ** (capacity - 1).bit_length()


def _unmeasured(config: Config, footprint: Footprint, memory_bytes: int) -> Plan:
    """Returns a plan in which the trainer gets the whole budget, and nothing is predicted."""
    tracker_bytes = _tracker_bytes(config)
    least_bytes = LEAST_SCRIPT_BYTES + tracker_bytes
    if memory_bytes < least_bytes:
        raise Refused(
            f"budget.memory={exact_bytes(memory_bytes)} is too small: a script shares it with two small "
            f"processes of the harness. Set budget.memory={exact_bytes(least_bytes)} or more."
        )
    disk_bytes = _disk_bytes(config, footprint, 1)
    return Plan(
        replay_capacity=config.replay.capacity or config.agent.max_capacity,
        bytes_per_transition=0,
        trainer_bytes=memory_bytes - tracker_bytes,
        sim_bytes=0,
        predicted_peak_bytes=0,
        memory_bytes=memory_bytes,
        sims=0,
        server_bytes=0,
        predicted_trainer_bytes=0,
        replay_room_bytes=0,
        capacity_in_ram=0,
        transitions_held=0,
        disk_bytes=disk_bytes,
        record_bytes=_record_bytes(config, disk_bytes),
        tracker_bytes=tracker_bytes,
        footprint=footprint,
    )


def check_disk(plan: Plan, config: Config, free_bytes: int, already_bytes: int, where: object) -> None:
    """Raises Refused if the run may outgrow budget.disk or the disk. `already_bytes` is what it has there."""
    limit_bytes = config.budget.disk
    missing_bytes = plan.disk_bytes - already_bytes - free_bytes
    if limit_bytes and plan.disk_bytes > limit_bytes:
        has = f"budget.disk is {show_bytes(limit_bytes)}"
        remedy = f"Set budget.disk={_typed(plan.disk_bytes, MIB)}"
    elif missing_bytes > 0:
        has = f"only {show_bytes(free_bytes)} is free at {where}"
        remedy = f"Free {show_bytes(missing_bytes)}, or use a larger disk"
        if already_bytes:
            has += f", beside the {show_bytes(already_bytes)} that it holds"
        else:
            remedy += " with run.root"
    else:
        return
    if already_bytes:
        remedy += ", or lower checkpoint.keep or checkpoint.every_steps."
    else:
        remedy += ", or lower replay.capacity or train.steps."
    if config.checkpoint.snapshot_every_steps:
        remedy += f" It also keeps {_snapshots(config):,} snapshots, by checkpoint.snapshot_every_steps."
    raise Refused(
        f"Too little disk: the run may need {show_bytes(plan.disk_bytes)}, and {has}. That is "
        f"{plan.transitions_held:,} transitions of {show_bytes(plan.bytes_per_transition)} uncompressed, and "
        f"{config.checkpoint.keep + 1} checkpoints with their replay. {remedy}"
    )


def _tracker_bytes(config: Config) -> int:
    return sum(TRACKER_BYTES[kind] for kind in config.track.kinds)


def _sim_cap(config: Config, footprint: Footprint) -> int:
    asked = config.budget.sim_memory
    if not asked:
        roomy = footprint.sim_bytes * SIM_HEADROOM + SIM_LIBRARY_BYTES
        return max(MIN_SIM_BYTES, round_up(roomy, SIM_UNIT_BYTES))
    needed = _with_margin(footprint.sim_bytes) + SIM_LIBRARY_BYTES
    if asked < needed:
        raise Refused(
            f"budget.sim_memory={exact_bytes(asked)} is too small: the simulator took "
            f"{show_bytes(footprint.sim_bytes)} in the probe, and needs {show_bytes(needed)} with its margin "
            f"and libraries. Set budget.sim_memory={_typed(needed)} or more."
        )
    return asked


def _disk_bytes(config: Config, footprint: Footprint, capacity: int) -> int:
    """Returns the most that the run's folder can take, without its recordings."""
    steps = config.train.steps
    keep = config.checkpoint.keep
    every_steps = config.checkpoint.every_steps

    replay = 0
    checkpoint = _with_margin(footprint.checkpoint_bytes, LOOSE_MARGIN) + footprint.growth_bytes
    layout = footprint.layout(config, capacity)
    if layout:
        stored_steps = _stored_steps(config, footprint)
        episode_steps = footprint.episode_steps
        data = footprint.data
        if data:
            episode_steps = min(episode_steps, data.steps / (data.episodes + layout.envs))
        if data and layout.envs > 1:  # It goes through a spool.
            replay = data.steps * layout.bytes_per_transition(episode_steps)
        replay += layout.disk_bytes(stored_steps, keep * max(every_steps, layout.envs), episode_steps)
        checkpoint += min(capacity, stored_steps) * footprint.heap_bytes_each
    checkpoint += _saved_buffer_bytes(config, footprint, capacity) + _actions_bytes(config, footprint)

    checkpoints = (keep + 2) * checkpoint  # One more while it is written, and room for the best policy.
    if config.eval_every_steps and not config.agent.own_loop:
        # A contest for the best puts the agent's state aside, and may keep the policy that it displaces.
        checkpoints += footprint.checkpoint_bytes + footprint.policy_bytes
    snapshot = round_up(footprint.policy_bytes or footprint.checkpoint_bytes, BLOCK_BYTES)
    checkpoints += _snapshots(config) * snapshot

    rows = steps / footprint.episode_steps * EPISODE_ROW_BYTES
    rows += steps / config.train.log_every_steps * METRICS_ROW_BYTES
    records = 3 * rows + steps / every_steps * EVENT_BYTES + 2 * LOG_BYTES + RESERVE_BYTES + MIB
    inputs = footprint.input_bytes
    if isinstance(config.agent, ScriptConfig):  # Its code is also unpacked into work/.
        inputs *= 2
    return int(replay + checkpoints + records + inputs + PROGRAMS_BYTES)


def _snapshots(config: Config) -> int:
    """Returns how many snapshots the run keeps by its end."""
    every_steps = config.checkpoint.snapshot_every_steps
    if not every_steps:
        return 0
    return config.train.steps // max(every_steps, config.train.total_envs) + 1


def _record_bytes(config: Config, others_bytes: int) -> int:
    """Returns the disk that recordings may take. With `auto`, that is what budget.disk leaves."""
    if not config.record.is_on:
        return 0
    if config.record.disk:
        return config.record.disk
    if not config.budget.disk:
        return MOST_RECORD_BYTES
    left_bytes = (config.budget.disk - others_bytes) // MIB * MIB
    return max(MIB, min(left_bytes, MOST_RECORD_BYTES))


def _too_small(memory_bytes: int, working: int, least_room: int, sim_bytes: int, tracker_bytes: int) -> str:
    needed = working + TRAINER_LIBRARY_BYTES + least_room + sim_bytes + tracker_bytes
    parts = [
        f"the trainer {show_bytes(working)}",
        f"its libraries {show_bytes(TRAINER_LIBRARY_BYTES)}",
        f"the least replay {show_bytes(least_room)}",
    ]
    if sim_bytes:
        parts.append(f"the simulator {show_bytes(sim_bytes)}")
    if tracker_bytes:
        parts.append(f"trackers {show_bytes(tracker_bytes)}")
    return (
        f"budget.memory={exact_bytes(memory_bytes)} is too small. This run needs {show_bytes(needed)}: "
        f"{' + '.join(parts)}. Set budget.memory={_typed(needed)} or more."
    )


def _with_margin(measured_bytes: int, margin: float = MARGIN) -> int:
    return int(measured_bytes * (1 + margin))


def _round_down(count: int) -> int:
    """Rounds down to 1, 2 or 5 times a power of ten, so that noise in the probe rarely moves it."""
    power = 10 ** (len(str(count)) - 1)
    return max(step * power for step in (1, 2, 5) if step * power <= count)


def _typed(needed_bytes: int, unit: int = 64 * MIB) -> str:
    """Returns a size that is enough, as a user would type it."""
    return exact_bytes(round_up(needed_bytes, unit))

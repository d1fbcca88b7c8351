"""From a footprint and a budget to caps, replay capacity and disk. Pure: it reads no machine and no clock."""

import math

from pydantic import BaseModel

from harness.config.agents import ScriptConfig
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan.footprint import Footprint
from harness.host.supervise.policy import Caps
from harness.replay.layout import Field
from harness.storage.journal import LOG_BYTES, RESERVE_BYTES
from harness.util.units import GIB, MIB, exact_bytes, round_up, show_bytes

# On the memory that the probe measured. Leaks are left out.
MARGIN = 0.05
LOOSE_MARGIN = 0.10  # on a checkpoint's size and on GPU memory, which no benchmark holds to the real ones
# Page cache for the library code that a process runs. With less, it rereads that code from disk.
TRAINER_LIBRARY_BYTES, SIM_LIBRARY_BYTES = 160 * MIB, 32 * MIB
# A simulator's use moves with its episodes, and the probe sees few of them.
SIM_HEADROOM, MIN_SIM_BYTES, SIM_UNIT_BYTES = 1.5, 256 * MIB, 128 * MIB
# For a Slurm job with budget=auto.
JOB_MARGIN, MOST_JOB_BYTES, JOB_UNIT_BYTES = 0.25, 16 * GIB, 256 * MIB
TRACKER_BYTES = {"mlflow": 192 * MIB, "wandb": 128 * MIB}  # Their senders were seen to take 180 and 96 MiB.
COPIES_OF_ACTIONS = 2.125  # one in buffers that grow by an eighth, and one while a checkpoint is written
MIN_CAPACITY = 1000
LEAST_SCRIPT_BYTES = 128 * MIB
MOST_RECORD_BYTES = GIB  # with record.disk=auto
EPISODE_ROW_BYTES, METRICS_ROW_BYTES, EVENT_BYTES, BLOCK_BYTES = 48, 256, 256, 4096


class Plan(BaseModel):
    """`trainer_bytes` and `sim_bytes` are the caps. With `tracker_bytes`, they add up to `memory_bytes`."""

    replay_capacity: int
    bytes_per_transition: int
    trainer_bytes: int
    sim_bytes: int
    predicted_peak_bytes: int

    memory_bytes: int
    sims: int
    server_bytes: int  # the part of `sim_bytes` that is a server's own cap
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
        each = (self.sim_bytes - self.server_bytes) // max(1, self.sims)
        return Caps(self.trainer_bytes, each, self.sims, self.server_bytes)

    @property
    def trainer_floor_bytes(self) -> int:
        return self.predicted_trainer_bytes + TRAINER_LIBRARY_BYTES


def compute(config: Config, footprint: Footprint, memory_bytes: int) -> Plan:
    if not footprint.measured:
        return _unmeasured(config, footprint, memory_bytes)
    sims = config.train.hosts if config.env.sidecar else 0
    server_bytes = config.env.own_server.memory if config.env.own_server else 0
    sim_bytes = server_bytes + (sims * _sim_cap(config, footprint) if sims else 0)
    trainer_bytes = memory_bytes - sim_bytes - (tracker_bytes := _tracker_bytes(config))

    working = _with_margin(footprint.trainer_bytes) + footprint.growth_bytes
    working += int(COPIES_OF_ACTIONS * _actions_bytes(config, footprint))
    room = trainer_bytes - working - TRAINER_LIBRARY_BYTES
    each = footprint.heap_bytes_each + 2 * footprint.heap_bytes_each_slot
    if layout := footprint.layout(config, 1):
        each += layout.bytes_per_transition(footprint.episode_steps)

    # A capacity that is given is served from disk, and needs room only for its part on the heap.
    given, ceiling = footprint.fixed_capacity or config.replay.capacity, config.agent.max_capacity
    least_room = _heap_bytes(config, footprint, given) if given else min(MIN_CAPACITY, ceiling) * each
    if room < least_room:
        raise Refused(_too_small(memory_bytes, working, least_room, sim_bytes, tracker_bytes))

    in_ram = room // each if each else ceiling
    # A tracker must not change the result, so it takes nothing from a replay that can lie on disk.
    most = (room + tracker_bytes) // each if layout else in_ram
    capacity = given or (ceiling if most >= ceiling else _round_down(most))
    held = min(capacity, config.train.steps)
    predicted_trainer = working + _heap_bytes(config, footprint, capacity)
    predicted_sims = sims * _with_margin(footprint.sim_bytes) + _with_margin(footprint.server_bytes)
    disk_bytes, gpu_bytes = (
        _disk_bytes(config, footprint, capacity),
        _with_margin(footprint.gpu_bytes, LOOSE_MARGIN),
    )
    if gpu_bytes > footprint.gpu_total_bytes:
        raise Refused(
            f"The run needs {show_bytes(gpu_bytes)} of GPU memory with its margin, and the GPU has "
            f"{show_bytes(footprint.gpu_total_bytes)}. Free it of other programs, or lower agent.batch_size."
        )
    record_bytes = _record_bytes(config, disk_bytes)
    return Plan(
        replay_capacity=capacity,
        bytes_per_transition=each,
        trainer_bytes=trainer_bytes,
        sim_bytes=sim_bytes,
        predicted_peak_bytes=predicted_trainer + predicted_sims,
        memory_bytes=memory_bytes,
        sims=sims,
        server_bytes=server_bytes,
        predicted_trainer_bytes=predicted_trainer,
        replay_room_bytes=room,
        capacity_in_ram=in_ram,
        transitions_held=held,
        disk_bytes=disk_bytes + record_bytes,
        record_bytes=record_bytes,
        predicted_gpu_bytes=gpu_bytes,
        tracker_bytes=tracker_bytes,
        footprint=footprint,
    )


def for_a_job(config: Config, footprint: Footprint) -> Plan:
    """For budget.memory=auto, where the memory is not there to be taken and must be asked for."""
    if not footprint.measured:
        raise Refused(
            "A script without harness.job is not measured, so Slurm needs a size for budget.memory."
        )
    roomy = compute(config, footprint, MOST_JOB_BYTES)
    trainer_bytes = roomy.trainer_floor_bytes + roomy.transitions_held * roomy.bytes_per_transition
    needed_bytes = round_up(
        _with_margin(trainer_bytes, JOB_MARGIN) + roomy.sim_bytes + roomy.tracker_bytes, JOB_UNIT_BYTES
    )
    return compute(
        config.but(replay={"capacity": roomy.replay_capacity}), footprint, min(needed_bytes, MOST_JOB_BYTES)
    )


def _actions_bytes(config: Config, footprint: Footprint) -> int:
    """Returns the most that the actions of unfinished episodes can take. The probe sees only their start."""
    if not (footprint.spec and config.env.seeds_each_episode):
        return 0
    envs, actions = config.train.total_envs, footprint.spec.actions
    longest = min(config.env.max_rebuild_steps, math.ceil(config.train.steps / envs))
    if footprint.time_limit is not None:
        longest = min(longest, footprint.time_limit)
    return envs * longest * Field(shape=actions.shape, dtype=actions.dtype).nbytes


def _heap_bytes(config: Config, footprint: Footprint, capacity: int) -> int:
    held = min(capacity, config.train.steps)
    return _slots(capacity) * footprint.heap_bytes_each_slot + held * footprint.heap_bytes_each


def _saved_buffer_bytes(config: Config, footprint: Footprint, capacity: int) -> int:
    """Returns the part of a checkpoint that is RLlib's replay buffer."""
    held = min(capacity, config.train.steps)
    return _slots(capacity) * footprint.saved_bytes_each_slot + held * footprint.saved_bytes_each


def _slots(capacity: int) -> int:
    """Returns the capacity rounded up to a power of two."""
    return 2 ** (capacity - 1).bit_length()


def _unmeasured(config: Config, footprint: Footprint, memory_bytes: int) -> Plan:
    """The trainer gets the whole budget, and nothing is predicted."""
    if memory_bytes < (least_bytes := LEAST_SCRIPT_BYTES + (tracker_bytes := _tracker_bytes(config))):
        raise Refused(
            f"budget.memory={exact_bytes(memory_bytes)} is too small: a script shares it with two small "
            f"processes of the harness. Set budget.memory={exact_bytes(least_bytes)} or more."
        )
    capacity, disk_bytes = (
        config.replay.capacity or config.agent.max_capacity,
        _disk_bytes(config, footprint, 1),
    )
    zeros = ["bytes_per_transition", "sim_bytes", "predicted_peak_bytes", "sims", "server_bytes"]
    zeros += ["predicted_trainer_bytes", "replay_room_bytes", "capacity_in_ram", "transitions_held"]
    known = {"replay_capacity": capacity, "trainer_bytes": memory_bytes - tracker_bytes}
    known |= {"memory_bytes": memory_bytes, "tracker_bytes": tracker_bytes}
    known |= {"disk_bytes": disk_bytes, "record_bytes": _record_bytes(config, disk_bytes)}
    return Plan.model_validate({**dict.fromkeys(zeros, 0), **known, "footprint": footprint})


def check_disk(plan: Plan, config: Config, free_bytes: int, already_bytes: int, where: object) -> None:
    """`already_bytes` is what a resumed run has on disk."""
    limit = config.budget.disk
    if limit and plan.disk_bytes > limit:
        has, remedy = f"budget.disk is {show_bytes(limit)}", f"Set budget.disk={_typed(plan.disk_bytes, MIB)}"
    elif plan.disk_bytes - already_bytes > free_bytes:
        has = f"only {show_bytes(free_bytes)} is free at {where}"
        has += f", beside the {show_bytes(already_bytes)} that it holds" if already_bytes else ""
        remedy = f"Free {show_bytes(plan.disk_bytes - already_bytes - free_bytes)}, or use a larger disk"
        remedy += "" if already_bytes else " with run.root"
    else:
        return
    smaller = (
        "checkpoint.keep or checkpoint.every_steps" if already_bytes else "replay.capacity or train.steps"
    )
    snapshots = ""
    if every_steps := config.checkpoint.snapshot_every_steps:
        count = _snapshots(config, every_steps)
        snapshots = f" It also keeps {count:,} snapshots, by checkpoint.snapshot_every_steps."
    raise Refused(
        f"Too little disk: the run may need {show_bytes(plan.disk_bytes)}, and {has}. That is "
        f"{plan.transitions_held:,} transitions of {show_bytes(plan.bytes_per_transition)} uncompressed, and "
        f"{config.checkpoint.keep + 1} checkpoints with their replay. {remedy}, or lower {smaller}."
        f"{snapshots}"
    )


def _tracker_bytes(config: Config) -> int:
    return sum(TRACKER_BYTES[kind] for kind in config.track.kinds)


def _sim_cap(config: Config, footprint: Footprint) -> int:
    if not (asked := config.budget.sim_memory):
        roomy = footprint.sim_bytes * SIM_HEADROOM + SIM_LIBRARY_BYTES
        return max(MIN_SIM_BYTES, round_up(roomy, SIM_UNIT_BYTES))
    if asked < (needed := _with_margin(footprint.sim_bytes) + SIM_LIBRARY_BYTES):
        raise Refused(
            f"budget.sim_memory={exact_bytes(asked)} is too small: the simulator took "
            f"{show_bytes(footprint.sim_bytes)} in the probe, and needs {show_bytes(needed)} with its margin "
            f"and libraries. Set budget.sim_memory={_typed(needed)} or more."
        )
    return asked


def _disk_bytes(config: Config, footprint: Footprint, capacity: int) -> int:
    steps, keep, every = config.train.steps, config.checkpoint.keep, config.checkpoint.every_steps
    replay, checkpoint = 0, _with_margin(footprint.checkpoint_bytes, LOOSE_MARGIN) + footprint.growth_bytes
    if layout := footprint.layout(config, capacity):
        replay = layout.disk_bytes(steps, keep * max(every, layout.envs), footprint.episode_steps)
        checkpoint += min(capacity, steps) * footprint.heap_bytes_each
    checkpoint += _saved_buffer_bytes(config, footprint, capacity) + _actions_bytes(config, footprint)
    checkpoints = (keep + 2) * checkpoint  # One more while it is written, and room for the best policy.
    if config.eval_every_steps and not config.agent.own_loop:
        # A contest for the best puts the agent's state aside, and may keep the policy that it displaces.
        checkpoints += footprint.checkpoint_bytes + footprint.policy_bytes
    if snapshot_every := config.checkpoint.snapshot_every_steps:
        checkpoints += _snapshots(config, snapshot_every) * round_up(
            footprint.policy_bytes or footprint.checkpoint_bytes, BLOCK_BYTES
        )
    rows = steps / footprint.episode_steps * EPISODE_ROW_BYTES
    rows += steps / config.train.log_every_steps * METRICS_ROW_BYTES
    records = 3 * rows + steps / every * EVENT_BYTES + 2 * LOG_BYTES + RESERVE_BYTES + MIB
    return int(
        replay
        + checkpoints
        + records
        + footprint.input_bytes * (2 if isinstance(config.agent, ScriptConfig) else 1)
    )


def _snapshots(config: Config, every_steps: int) -> int:
    return config.train.steps // max(every_steps, config.train.total_envs) + 1


def _record_bytes(config: Config, others_bytes: int) -> int:
    if not config.record.is_on:
        return 0
    left = (config.budget.disk - others_bytes) // MIB * MIB if config.budget.disk else MOST_RECORD_BYTES
    return config.record.disk or max(MIB, min(left, MOST_RECORD_BYTES))


def _too_small(memory_bytes: int, working: int, least_room: int, sim_bytes: int, tracker_bytes: int) -> str:
    needed = working + TRAINER_LIBRARY_BYTES + least_room + sim_bytes + tracker_bytes
    parts = f"the trainer {show_bytes(working)} + its libraries {show_bytes(TRAINER_LIBRARY_BYTES)}"
    parts += f" + the least replay {show_bytes(least_room)}"
    parts += f" + the simulator {show_bytes(sim_bytes)}" if sim_bytes else ""
    parts += f" + trackers {show_bytes(tracker_bytes)}" if tracker_bytes else ""
    return (
        f"budget.memory={exact_bytes(memory_bytes)} is too small. This run needs {show_bytes(needed)}: "
        f"{parts}. Set budget.memory={_typed(needed)} or more."
    )


def _with_margin(measured_bytes: int, margin: float = MARGIN) -> int:
    return int(measured_bytes * (1 + margin))


def _round_down(count: int) -> int:
    """To 1, 2 or 5 times a power of ten, so that noise in the probe rarely moves it."""
    power = 10 ** (len(str(count)) - 1)
    return max(step * power for step in (1, 2, 5) if step * power <= count)


def _typed(needed_bytes: int, unit: int = 64 * MIB) -> str:
    return exact_bytes(round_up(needed_bytes, unit))

"""A sweep's jobs, or a search's trials, as Slurm arrays. No process of the sweep's own stays behind."""

from collections import defaultdict

from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.errors import Refused
from harness.host.plan import slurm_jobs
from harness.host.runs import lifecycle, submitting
from harness.host.slurm import allocation, commands, submissions
from harness.host.slurm.commands import Request
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Resources
from harness.util.units import MIB, exact_bytes, show_bytes

LARGEST_ARRAY = 1000
SAMPLER_BYTES = 128 * MIB  # A trial's supervisor has also loaded Optuna.
TRIALS_IN_A_ROW = 4  # so that later trials can learn from earlier ones

Arrays = dict[Request, list[int]]  # the numbers of the jobs that ask for the same


def group(folder: SweepFolder, configs: dict[int, Config], *, is_search: bool) -> Arrays:
    """Groups the jobs by what they ask of Slurm. Raises Refused if Slurm would never run one of them."""
    arrays: Arrays = defaultdict(list)
    for number, config in configs.items():
        assert config.budget.memory
        memory_bytes: int = config.budget.memory
        if is_search:
            memory_bytes += SAMPLER_BYTES
        arrays[slurm_jobs.request(config, memory_bytes, folder)].append(number)
    for request in arrays:
        commands.check(request)
    return arrays


def share_out(arrays: Arrays, settings: SweepSettings, at_once: int | None, *, is_search: bool) -> Resources:
    """Returns the sweep's allotment, with the most jobs that all of its limits let run at once."""
    sweep = settings.sweep
    if sweep.address:
        raise Refused("sweep.address names a Ray cluster, so it does not go with launcher=slurm.")
    largest_bytes = max(request.memory_bytes for request in arrays)
    most_cpus = max(request.cpus for request in arrays)
    if sweep.memory and sweep.memory < largest_bytes:
        raise Refused(
            f"sweep.memory={exact_bytes(sweep.memory)} is too small: the largest job asks Slurm for "
            f"{show_bytes(largest_bytes)}. Raise it, or set sweep.memory=auto."
        )
    limits = [_count(arrays)]
    if at_once:
        limits.append(at_once)
    elif is_search:
        limits.append(max(2, settings.search.trials // TRIALS_IN_A_ROW))
    if sweep.memory:
        limits.append(sweep.memory // largest_bytes)
    if sweep.cpus:
        limits.append(max(1, int(sweep.cpus // most_cpus)))
    return Resources(
        memory_bytes=sweep.memory,
        cpus=None,
        reserve_bytes=0,
        worker_bytes=allocation.SUPERVISOR_BYTES,
        slots=min(limits),
    )


def submit(folder: SweepFolder, arrays: Arrays, slots: int) -> str:
    """Sends the arrays, and returns words for the user. The caller holds the submissions' lock."""
    count = _count(arrays)
    is_limited = slots < count
    # It is 0 on a cluster that allows no arrays. Each job is then sent by itself.
    array_size = min(LARGEST_ARRAY, int(commands.settings().get("MaxArraySize", LARGEST_ARRAY)))
    at_a_time = max(1, array_size)
    submissions.forget(folder)
    sent_ids: list[str] = []
    for request, all_numbers in arrays.items():
        for first in range(0, len(all_numbers), at_a_time):
            numbers = all_numbers[first : first + at_a_time]
            options = []
            if array_size:
                options.append(f"--array=0-{len(numbers) - 1}%{slots}")
            if sent_ids and is_limited:  # Slurm limits each array by itself, so they take turns.
                options.append(f"--dependency=afterany:{sent_ids[-1]}")
            sent_id = _send(folder, request, numbers, options)
            sent_ids.append(sent_id)
            for index, number in enumerate(numbers):
                task_id = f"{sent_id}_{index}" if array_size else sent_id
                submissions.note(folder.job(number), task_id, request.name)

    noun = "jobs" if count > 1 else "job"
    limit = f", to run {slots:,} at once" if is_limited else ""
    words = f"Slurm has {count:,} {noun} in its queue{limit}, under {', '.join(sent_ids[:8])}."
    return lifecycle.with_commands(f"Sweep folder: {folder.path}\n{words}", folder)


def _send(folder: SweepFolder, request: Request, numbers: list[int], options: list[str]) -> str:
    command = slurm_jobs.command(submitting.JOB_MODULE, folder.path, *numbers)
    try:
        return commands.submit(request, command, *options)
    except Refused as refusal:
        raise Refused(f"{refusal} `resume` sends the rest, once those that were sent have ended.") from None


def _count(arrays: Arrays) -> int:
    return sum(len(numbers) for numbers in arrays.values())

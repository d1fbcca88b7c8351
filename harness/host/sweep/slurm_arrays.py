"""A sweep's jobs, or a search's trials, as Slurm arrays. No process of the sweep's own stays behind."""

import itertools
from collections import defaultdict

from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.errors import Refused
from harness.host.plan import jobs
from harness.host.runs import lifecycle
from harness.host.slurm import allocation, commands, submissions, submitting
from harness.host.slurm.commands import Request
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Resources
from harness.util.units import MIB, exact_bytes, show_bytes

LARGEST_ARRAY = 1000
SAMPLER_BYTES = 128 * MIB  # A trial's supervisor has also loaded Optuna.
TRIALS_IN_A_ROW = 4  # so that later trials can learn from earlier ones

Arrays = dict[Request, list[int]]  # the numbers of the jobs that ask for the same


def group(folder: SweepFolder, configs: dict[int, Config], *, is_search: bool) -> Arrays:
    """Raises Refused if Slurm would never run one of them."""
    arrays: Arrays = defaultdict(list)
    for number, config in configs.items():
        assert config.budget.memory
        arrays[jobs.request(config, config.budget.memory + is_search * SAMPLER_BYTES, folder)].append(number)
    for request in arrays:
        commands.check(request)
    return arrays


def share_out(arrays: Arrays, settings: SweepSettings, at_once: int | None, *, is_search: bool) -> Resources:
    sweep, count = settings.sweep, sum(map(len, arrays.values()))
    if sweep.address:
        raise Refused("sweep.address names a Ray cluster, so it does not go with launcher=slurm.")
    memory_bytes, cpus = (max(getattr(each, name) for each in arrays) for name in ("memory_bytes", "cpus"))
    if (sweep.memory or memory_bytes) < memory_bytes:
        raise Refused(
            f"sweep.memory={exact_bytes(sweep.memory or 0)} is too small: the largest job asks Slurm for "
            f"{show_bytes(memory_bytes)}. Raise it, or set sweep.memory=auto."
        )
    limits = [count, at_once or (max(2, settings.search.trials // TRIALS_IN_A_ROW) if is_search else count)]
    limits += [sweep.memory // memory_bytes] if sweep.memory else []
    limits += [max(1, int(sweep.cpus // cpus))] if sweep.cpus else []
    return Resources(
        memory_bytes=sweep.memory,
        cpus=None,
        reserve_bytes=0,
        worker_bytes=allocation.SUPERVISOR_BYTES,
        slots=min(limits),
    )


def submit(folder: SweepFolder, arrays: Arrays, slots: int) -> str:
    """The caller holds the submissions' lock. Returns words for the user."""
    count, sent = sum(map(len, arrays.values())), list[str]()
    size = min(LARGEST_ARRAY, int(commands.settings().get("MaxArraySize", LARGEST_ARRAY)))
    submissions.forget(folder)
    for request, all_numbers in arrays.items():
        rest = iter(all_numbers)
        while numbers := list(itertools.islice(rest, max(1, size))):
            more = [f"--array=0-{len(numbers) - 1}%{slots}"] * bool(size)
            if sent and slots < count:  # Slurm limits each array by itself, so they take turns.
                more += [f"--dependency=afterany:{sent[-1]}"]
            try:
                command = jobs.command(submitting.JOB_MODULE, folder.path, *numbers)
                sent.append(commands.submit(request, command, *more))
            except Refused as refusal:
                raise Refused(
                    f"{refusal} `resume` sends the rest, once those that were sent have ended."
                ) from None
            for index, number in enumerate(numbers):
                submissions.note(
                    folder.job(number), f"{sent[-1]}_{index}" if size else sent[-1], request.name
                )
    limit = f", to run {slots:,} at once" if slots < count else ""
    words = f"Slurm has {count:,} job{'s' * (count > 1)} in its queue{limit}, under {', '.join(sent[:8])}."
    return lifecycle.with_commands(f"Sweep folder: {folder.path}\n{words}", folder)

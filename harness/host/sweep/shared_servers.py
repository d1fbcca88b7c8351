"""Keeps the jobs of a sweep from playing at the same time in the one world of a user's server."""

from collections import Counter
from collections.abc import Sequence

from harness.config.schema import Config
from harness.errors import Refused


def require_turns(configs: Sequence[Config], at_once: int | None) -> None:
    """Refuses jobs that have an address in common, unless one runs at a time. None sets no limit."""
    if at_once == 1:
        return
    uses: Counter[str] = Counter()
    for config in configs:
        if config.env.server and not config.env.server.shared:
            uses.update(config.env.server.addresses)
    for address, count in uses.items():
        if count == 1:
            continue
        first = configs[0]
        remedy = "launcher.at_once=1" if first.launcher.is_slurm else f"sweep.cpus={first.cpus:g}"
        raise Refused(
            f"Several jobs would play at once on the server at {address}, which holds one world. Let the "
            f"harness start a server for each, with env.server.command, or run one at a time, with {remedy}."
        )

"""A Ray of the job's own: on loopback, behind a token, with a private home, contacting nothing outside.

It lives in the job's scratch folder and under its cap, and its keeper ends it.
"""

import os
import secrets
from pathlib import Path

from harness.units import MIB

OBJECT_STORE_BYTES = 128 * MIB


def start(scratch: Path, cpus: int) -> None:
    """Call it before anything imports Ray, which reads these settings then."""
    home = scratch / "home"
    home.mkdir()
    # Without this file, a starting Ray asks cloud metadata addresses which cloud it is in.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    paths = [str(Path.cwd()), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        USERPROFILE=str(home),
        PYTHONPATH=os.pathsep.join(paths),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_memory_monitor_refresh_ms="0",
        RAY_ROTATION_MAX_BYTES=str(MIB),
        RAY_ROTATION_BACKUP_COUNT="1",
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_task_events_report_interval_ms="0",
    )
    import ray

    ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=str(scratch / "r"),
        _plasma_directory=str(scratch),
    )

"""A Ray of a job's own: on loopback, behind a token, with a private home, contacting nothing outside.

It lives in the job's scratch folder and under its cap, and its keeper ends it.
"""

import os
import secrets
import site
import sys
from pathlib import Path
from typing import Any

from harness.util import assets
from harness.util.units import MIB

OBJECT_STORE_BYTES = 128 * MIB
# Ray reads these at import. They keep it from contacting anything or starting a cluster by accident.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def start(scratch: Path, cpus: int, *, gpus: int = 0, **options: Any) -> None:
    """Starts the closed Ray. Call it before anything imports Ray, which reads these settings then."""
    home = scratch / "home"
    home.mkdir()
    # Without this file, a starting Ray asks cloud metadata addresses which cloud it is in.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Folders of the user's code that are on the path, such as src/.
    inner = [each for each in sys.path if Path.cwd() in Path(each).parents and "-packages" not in each]
    paths = [str(Path.cwd()), *inner, str(scratch / "defined")]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    for name in [name for name in os.environ if name.startswith("RAY_")]:  # They describe some other Ray.
        del os.environ[name]
    os.environ.update(
        QUIET | LOOPBACK,
        HARNESS_USERS_HOME=str(Path.home()),
        HARNESS_CACHE=str(assets.cache_dir()),
        PYTHONUSERBASE=site.getuserbase(),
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
        RAY_worker_niceness="0",
    )
    import ray

    ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=str(scratch / "r"),
        _plasma_directory=str(scratch),
        **options,
    )


def stop(scratch: Path) -> None:
    """Shuts Ray down, in a process with no keeper. It does nothing unless `start` was given this folder."""
    if (scratch / "r").exists():
        import ray

        ray.shutdown()


def users_home() -> dict[str, str]:
    """Returns the variables that give a process its real home back, if a closed Ray's worker starts it."""
    home = os.environ.get("HARNESS_USERS_HOME")
    return {"HOME": home, "USERPROFILE": home} if home else {}

"""Tries the harness on today's Linux, as an ordinary user, in a QEMU guest: `guest.py [CHECK ...]`.

It needs root, mmdebstrap, QEMU 10, Docker, Apptainer and about 60 GB. It takes hours, unless
GUEST_ACCELERATOR=kvm works here. Give the start of a check's name, as in `podman` or `docker:doctor`.
The first part of a name is a guest of its own, so checks that differ in it can run at the same time.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from bootstrap import PYTHON, ROOT, become, install, offer_base_image

if __name__ == "__main__" and Path(sys.prefix).resolve() != PYTHON.parent.parent.resolve():
    become(install(dev=True), *sys.argv)

from filelock import FileLock

import guest_checks
import guest_machine
from driver import until
from guest_machine import UID, Guest, as_user
from harness import api
from harness.config.compose import compose
from harness.host.runtimes import choose, image_file, stages
from harness.util import assets

IN_CONTAINERS = ("doctor", "sidecar_oom", "trainer_oom", "child_oom", "killed_supervisor", "main_job")
CHECKS = [f"{runtime}:{check}" for runtime in ("docker", "podman", "apptainer") for check in IN_CONTAINERS]
CHECKS += ["apptainer:slurm", "local:slurm", "local:nfs", "power:cuts"]
CUTS = 20
AWAIT_LOGIN = f"until [ -S /run/user/{UID}/bus ]; do sleep 1; done"
NFS_SERVER = f"""
mkdir -p /srv/runs /mnt/runs /run/spaces; rm -rf /srv/runs/*; chown {UID} /srv/runs
mount --bind /run/spaces /run/spaces; mount --make-private /run/spaces
echo '/srv/runs 10.9.0.0/16(rw,sync,fsid=0,root_squash,no_subtree_check)' >/etc/exports
systemctl start nfs-server
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(CHECKS))
    parser.add_argument("checks", nargs="*", default=[""], metavar="CHECK")
    parser.add_argument("--folder", type=Path, default=Path("/var/tmp/harness-guest"), help="which is kept")
    options = parser.parse_args()
    chosen = [name for name in CHECKS if name.startswith(tuple(options.checks))]
    if not chosen:
        parser.error("no check has such a name")
    offer_base_image()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "make.lock"):
        if not (folder / guest_machine.BASE).exists():
            guest_machine.make(folder)
        guest_machine.copy_python(folder)
        weights = _unbroken_weights(folder)
    passed = list[bool]()
    for runtime, names in groupby(chosen, lambda name: name.partition(":")[0]):
        if runtime == "power":
            passed.append(_passes("power:cuts", partial(_power_cuts, folder / runtime, weights)))
            continue
        _bring_image(runtime, folder / runtime)
        with guest_machine.booted(folder / runtime) as guest:
            (guest.folder / "exchange/weights.json").write_text(weights)
            guest.run(AWAIT_LOGIN)
            passed += [_passes(name, partial(_check, guest, *name.split(":"))) for name in names]
    return int(not all(passed))


def _passes(name: str, check: Callable[[], str]) -> bool:
    began = time.monotonic()
    try:
        found = check()
        verdict = "passed"
    except (AssertionError, RuntimeError, TimeoutError) as error:
        verdict = "FAILED"
        found = str(error)
    print(f"{name} {verdict} in {time.monotonic() - began:,.0f} s\n{found}", flush=True)
    return verdict == "passed"


def _unbroken_weights(folder: Path) -> str:
    """Returns the weights of each job's unbroken run as JSON. They are trained once for each source."""
    inputs = {"jobs": repr(guest_checks.JOBS).encode(), "source": assets.source_digest().encode()}
    kept = folder / f"weights-{assets.digest(inputs):.12}.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir=folder) as root:
            quick = ["runtime=local", "checkpoint.every_steps=100000", f"run.root={root}"]
            runs = {name: api.train([*overrides, *quick]) for name, overrides in guest_checks.JOBS.items()}
        kept.write_text(json.dumps({name: run.record.weights_sha256 for name, run in runs.items()}))
    return kept.read_text()


def _check(guest: Guest, runtime: str, check: str) -> str:
    if check == "nfs":
        guest.run(NFS_SERVER)
    elif runtime == "docker":
        guest.run("systemctl start docker")
    user = "root" if check in ("slurm", "nfs") else guest_machine.USER
    return guest.run(_in_guest(check, runtime, user=user), 4 * guest_checks.WAIT_S)


def _bring_image(runtime: str, folder: Path) -> None:
    """Builds the image here and copies it into the guest, which has no network, unless it has today's."""
    if runtime == "local":
        return
    folder.mkdir(exist_ok=True)
    config = compose(["runtime=docker", "runtime.torch=cuda13"])
    packages, whole = (stage.tag for stage in stages.stages(config, "cuda13"))
    note = folder / "image"
    if note.exists() and note.read_text() == whole:
        return
    if runtime == "apptainer":
        source = image_file.ensure(config, lambda _: None)
        size = source.stat().st_size
        script = f"head -c {size} /dev/vdb >{guest_checks.IMAGE_FILE}"
    else:
        choose.choose(config, lambda _: None)
        source = folder / "image.tar"
        subprocess.run(["docker", "save", "--output", source, packages, whole], check=True)
        load = "systemctl start docker; docker load" if runtime == "docker" else as_user("podman", "load")
        script = f"{load} </dev/vdb; sync; fstrim /"
    with guest_machine.booted(folder, [source]) as guest:
        guest.run(f"{AWAIT_LOGIN}\n{script}")
    (folder / "image.tar").unlink(missing_ok=True)
    note.write_text(whole)


def _power_cuts(folder: Path, weights: str) -> str:
    """Cuts the power at random moments of a run that saves several times a second."""
    rng = random.Random(0)
    counted = 0
    lines = []

    def events(guest: Guest) -> list[dict[str, Any]]:
        with suppress(OSError, ValueError):
            return json.loads((guest.folder / "exchange/events.json").read_bytes())
        return []

    for cut in range(CUTS + 1):
        with guest_machine.booted(folder, is_bare=True) as guest:
            (folder / "exchange/weights.json").write_text(weights)
            guest.run(f"rm -rf {guest_checks.HOME}/cuts; sync" if cut == 0 else "true")
            if cut == CUTS:
                lines.append(guest.run(_in_guest("until_the_cut")))
            else:
                ended = guest.start(_in_guest("until_the_cut")).with_suffix(".code")
                until(lambda: events(guest)[2:] or ended.exists(), guest_checks.WAIT_S)  # noqa: B023
                time.sleep(rng.uniform(0, 4))
                assert not ended.exists(), ended.with_suffix(".out").read_text()
                guest.cut_power()
            seen = events(guest)
            first, *_, last = seen
        assert first["step"] >= counted, (counted, seen)
        assert all(each["kind"] != "corrupt" for each in seen), (counted, seen)
        lines.append(f"Start {cut}: {counted:,} had been counted, and it went on from {first['step']:,}.")
        print(lines[-1], file=sys.stderr, flush=True)
        counted = last["step"]
    return "\n".join(lines)


def _in_guest(*arguments: str, user: str = guest_machine.USER) -> str:
    return as_user(sys.executable, ROOT / "scripts/guest_checks.py", *arguments, user=user)


if __name__ == "__main__":
    sys.exit(main())

"""Rewrites the hashed locks from pyproject.toml. Arguments go to uv, as in `--upgrade`."""

import subprocess
import sys

from bootstrap import DEV_LOCK, INSTALLER_LOCK, PEERS_LOCK, PRODUCT_LOCK, ROOT, install
from harness.host.runtimes import torch_builds

if __name__ == "__main__":
    compile_lock = [str(install()), "-m", "uv", "pip", "compile", "--quiet", "--universal"]
    compile_lock += ["--python-version=3.11", "--generate-hashes", "--no-header", "--no-annotate"]
    for lock, sources in {
        PRODUCT_LOCK: ["pyproject.toml"],
        INSTALLER_LOCK: ["--group=installer"],
        DEV_LOCK: ["--group=dev", f"--constraints={PRODUCT_LOCK}", f"--excludes={PRODUCT_LOCK}"],
        PEERS_LOCK: ["--group=peers", f"--constraints={PRODUCT_LOCK}", f"--excludes={PRODUCT_LOCK}"],
    }.items():
        subprocess.run([*compile_lock, *sources, "-o", str(lock), *sys.argv[1:]], cwd=ROOT, check=True)
    # Each older CUDA has a torch of its own. All else stays as the main lock has it.
    for_linux = [each for each in compile_lock if each != "--universal"]
    for build in torch_builds.CUDA.values():
        if not build.torch:
            continue
        command = [*for_linux, "--python-platform=x86_64-manylinux_2_28", "-"]
        locked = subprocess.run(
            command, input=f"torch=={build.torch}", stdout=subprocess.PIPE, text=True, check=True
        )
        (PRODUCT_LOCK.parent / build.lock).write_text(torch_builds.split(locked.stdout)[1])

"""Copies this Python into one folder that runs in any Linux image. It runs in the build of an image.

The folder has the interpreter, its standard library, and each system library that these and the folder's
packages load, with the loader itself. It reads no variable of Python's, and nothing of the image but /bin/sh.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# Its name for itself is this script's, so that `sys.executable` starts another like it.
LAUNCHER = """#!/bin/sh
exec {0}/lib/{1} --library-path {0}/lib --argv0 {0}/bin/python {0}/bin/interpreter -u -X utf8 "$@"
"""
SEARCH_PATH = ["../stdlib", "../stdlib/lib-dynload", "../packages", "../app"]
LEFT_OUT = shutil.ignore_patterns(
    "*-packages", "config-*", "ensurepip", "idlelib", "test", "sitecustomize.py"
)


def bundle(folder: Path) -> None:
    """Adds this Python to a folder that already has its packages/."""
    interpreter = Path(sys.executable).resolve()
    (folder / "bin").mkdir()
    (folder / "lib").mkdir()
    shutil.copy(interpreter, folder / "bin" / "interpreter")
    shutil.copytree(sysconfig.get_path("stdlib"), folder / "stdlib", ignore=LEFT_OUT)
    for library in _libraries([interpreter, *folder.rglob("*.so")]):
        if not library.is_relative_to(folder):
            shutil.copy(library, folder / "lib")

    (loader,) = (folder / "lib").glob("ld*.so*")
    launcher = folder / "bin" / "python"
    launcher.write_text(LAUNCHER.format(folder, loader.name))
    launcher.chmod(0o755)
    launcher.with_name("python._pth").write_text("\n".join(SEARCH_PATH) + "\n")


def _libraries(programs: list[Path]) -> set[Path]:
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return {Path(path) for path in re.findall(r"(/\S+) \(0x", listed)}


if __name__ == "__main__":
    bundle(Path(sys.argv[1]))

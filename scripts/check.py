"""Installs into .venv if need be, then runs the linters and the tests. Arguments go to pytest."""

import subprocess
import sys

from bootstrap import ROOT, install, offer_base_image

if __name__ == "__main__":
    tools = install(dev=True).parent
    offer_base_image()
    for tool, *arguments in [
        ["ruff", "check", "."],
        ["ruff", "format", "--check", "."],
        ["mypy"],
        ["lint-imports"],
        ["python", "-m", "compileall", "-q", "harness"],  # Tests start hundreds of processes that import it.
        ["pytest", "--numprocesses=2", "--dist=worksteal", "--durations=10", *sys.argv[1:]],
    ]:
        code = subprocess.call([tools / tool, *arguments], cwd=ROOT)
        if code:
            sys.exit(code)

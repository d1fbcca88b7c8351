"""Installs into .venv if need be, then runs `python -m harness` with the same arguments."""

import sys

from bootstrap import become, install

if __name__ == "__main__":
    become(install(), "-m", "harness", *sys.argv[1:])

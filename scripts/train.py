"""Installs into .venv if need be, then runs `python -m harness` with the same arguments."""

import os
import sys

import bootstrap

if __name__ == "__main__":
    # The harness calls it back if the run turns out to have no container, so torch is fetched only once.
    os.environ["HARNESS_TORCH_INSTALLER"] = bootstrap.__file__
    bootstrap.offer_base_image()
    python = bootstrap.install(torch=False)
    bootstrap.become(python, "-m", "harness", *sys.argv[1:])

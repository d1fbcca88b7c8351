"""Every function, argument, flag, key, default and JSON field of commit 4096509 is still there."""

import json
import os
import subprocess
import sys
from pathlib import Path

from bootstrap import ROOT


def offers(source, runs):
    command = [sys.executable, Path(__file__).with_name("surface.py"), runs]
    environment = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, env=environment, cwd=runs, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout))


def test_all_that_the_release_offered_is_offered_today(release):
    then, today = (offers(source, release / "runs") for source in (release / "source", ROOT))
    assert len(then) > 1000
    gone = {each.rpartition(": ")[2] for each in then - today}
    assert gone == {"eval.max_steps=2000", "search.metric=return"}  # CHANGELOG.md has each.

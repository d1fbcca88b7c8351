"""Each function, argument, flag, key, default and JSON field in commit 3166009's docs is still there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from bootstrap import ROOT

# CHANGELOG.md has each of these.
CHANGED = {
    "env.action_mask=False",
    "env.kwargs.address=None",
    "env.kwargs.continuous=False",
    "env.kwargs.size=64",
    "env.kwargs.town=Town04",
    "env.server.command=['/bin/bash', 'CarlaUE4.sh', '-RenderOffScreen', '-nosound']",
    "eval.max_steps=2000",
    "key runtime.cpu_torch",
    "runtime.cpu_torch=False",
}


def offers(source, runs):
    """Returns what that source offers, each with the name by which the docs would show it."""
    command = [sys.executable, Path(__file__).with_name("surface.py"), runs]
    environment = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, env=environment, cwd=runs, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def names_in_docs(source):
    """Returns each word that stands in a code block or between backticks."""
    names = set()
    for page in [source / "README.md", *source.glob("docs/*.md")]:
        if page.name != "architecture.md":  # It is about the inside.
            for code in re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.S):
                names.update(re.findall(r"--?[a-z][\w-]*", code), re.findall(r"\w+", code))
    return names


def test_all_that_the_release_documented_is_offered_today(release_2):
    shown = names_in_docs(release_2 / "source")
    then = offers(release_2 / "source", release_2 / "runs")
    documented = {offer for offer, name in then.items() if name in shown}
    assert len(documented) > 1000
    gone = documented - offers(ROOT, release_2 / "runs").keys()
    assert {offer.rpartition(": ")[2] for offer in gone} == CHANGED

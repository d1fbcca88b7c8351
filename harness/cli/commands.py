"""One function for each command. Each imports what it needs, and returns the exit code."""

import json
import shlex
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import reports
from harness.cli.terminal import Terminal
from harness.errors import Refused
from harness.runs.folder import RunFolder

if TYPE_CHECKING:
    from harness.api.training import Run


def plan(options: Namespace) -> int:
    from harness.config.compose import compose
    from harness.plan.planner import plan_new

    with Terminal(sys.stderr if options.json else sys.stdout) as terminal:
        planned = plan_new(compose(options.overrides), terminal.say)
        if options.json:
            print(json.dumps(planned.summary(), indent=1))
        else:
            terminal.print(reports.plan(planned))
    return 0


def train(options: Namespace) -> int:
    from harness.api import training
    from harness.config.compose import compose
    from harness.plan.planner import plan_new

    with Terminal(sys.stdout) as terminal:
        planned = plan_new(compose(options.overrides), terminal.say)
        terminal.print(reports.plan(planned))
        with training.create(planned, options.command) as run:
            if not options.detach:
                return _train(run, terminal)
        return _detach(run.folder, terminal)


def resume(options: Namespace) -> int:
    from harness.api import training

    folder = RunFolder.open(options.run)
    with Terminal(sys.stdout) as terminal:
        with training.reopen(folder, options.overrides, terminal, from_start=options.from_start) as run:
            if not run:
                terminal.say(f"{folder.name} is already done. A larger train.steps continues it.")
                return 0
            for warning in run.planned.warnings:
                terminal.say(f"Warning: {warning}")
            if not options.detach:
                return _train(run, terminal)
        return _detach(folder, terminal)


def evaluate(options: Namespace) -> int:
    from harness.api.evaluate import evaluate

    overrides = [f"eval.episodes={options.episodes}", *options.overrides]
    result = evaluate(RunFolder.open(options.run), overrides, Terminal(sys.stderr), best=options.best)
    print(json.dumps(result, indent=1) if options.json else reports.evaluation(result))
    return 0


def status(options: Namespace) -> int:
    from harness.api.status import status, status_of_all

    path = Path(options.run).expanduser()
    is_root = not RunFolder(path).exists() and (path.is_dir() or options.run == "runs")
    runs = status_of_all(path) if is_root else [status(RunFolder.open(path))]
    if not runs and options.run != "runs":
        raise Refused(f"{path} is not a run folder, and holds none.")
    if options.json:
        print(json.dumps(runs if is_root else runs[0], indent=1))
    else:
        Terminal(sys.stdout).print(reports.status(runs) if runs else f"There is no run in {path}.")
    return 0


def stop(options: Namespace) -> int:
    from harness.api import training
    from harness.api.status import status

    folder = RunFolder.open(options.run)
    was_running = training.stop(folder)
    now = status(folder)
    print(f"{folder.name} {'is' if was_running else 'was already'} {now['state']} at step {now['steps']:,}.")
    return 0


def verify(options: Namespace) -> int:
    from harness.runs import locks
    from harness.runs.verify import verify

    folder = RunFolder.open(options.run)
    with locks.reading(folder):
        verdict = verify(folder)
    print(
        json.dumps({"ok": verdict.ok, **asdict(verdict)}, indent=1)
        if options.json
        else reports.verdict(verdict)
    )
    return 0 if verdict.ok else 1


def reproduce(options: Namespace) -> int:
    from harness.api.reproduce import reproduce

    with Terminal(sys.stdout) as terminal:
        result = reproduce(RunFolder.open(options.run), terminal, options.command)
        terminal.end_live_view()
        terminal.say(reports.reproduction(result))
    return 1 if result.difference else result.ending.exit_code


def clean(options: Namespace) -> int:
    from harness.api.clean import clean

    lines = list(clean(map(Path, options.roots), dry_run=options.dry_run))
    print("\n".join(lines) or "There is nothing to remove.")
    return 0


def _train(run: "Run", terminal: Terminal) -> int:
    ending = run.train(terminal)
    terminal.end_live_view()
    Terminal(sys.stderr if ending.exit_code == 1 else sys.stdout).say(reports.ending(run, ending))
    return ending.exit_code


def _detach(folder: RunFolder, terminal: Terminal) -> int:
    from harness.api import training

    pid, path = training.detach(folder), shlex.quote(str(folder.path))
    terminal.say(f"Training in the background, as process {pid}.")
    terminal.say(f"  python -m harness status {path}\n  python -m harness stop {path}")
    return 0

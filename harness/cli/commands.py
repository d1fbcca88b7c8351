"""One function for each command. Each calls the API, prints, and returns the exit code."""

import json
import shlex
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness import api
from harness.cli import reports, tables
from harness.cli.terminal import Terminal
from harness.storage.folder import RunFolder


def plan(options: Namespace) -> int:
    with Terminal(sys.stderr if options.json else sys.stdout) as terminal:
        planned = api.plan(options.overrides, watcher=terminal, **_sources(options))
        if options.json:
            _print_json(planned.summary())
        else:
            terminal.print(tables.plan(planned))
    return 0


def train(options: Namespace) -> int:
    with Terminal(sys.stdout) as terminal:
        given = {"watcher": terminal, "detach": options.detach, **_sources(options)}
        if options.multirun and options.debug:
            raise api.Refused("--debug is for one run. Leave out -m, and give each key one value.")
        if options.multirun:
            return _conclude(api.sweep(options.overrides, **given), terminal)
        result = api.train(
            options.overrides,
            on_plan=lambda planned: terminal.print(tables.plan(planned)),
            debug=options.debug,
            **given,
        )
        return _conclude(result, terminal)


def search(options: Namespace) -> int:
    with Terminal(sys.stdout) as terminal:
        result = api.search(options.overrides, watcher=terminal, detach=options.detach, **_sources(options))
        return _conclude(result, terminal)


def import_config(options: Namespace) -> int:
    imported = api.import_config(
        options.file,
        options.overrides,
        output=options.output,
        entry=options.entry,
        algorithm=options.algorithm,
        force=options.force,
        config_dir=options.config_dir,
    )
    print(reports.imported(imported))
    return 0


def resume(options: Namespace) -> int:
    with Terminal(sys.stdout) as terminal:
        result = api.resume(
            options.run,
            options.overrides,
            watcher=terminal,
            from_start=options.from_start,
            detach=options.detach,
            debug=options.debug,
            requeue=True,
        )
        return _conclude(result, terminal)


def fork(options: Namespace) -> int:
    with Terminal(sys.stdout) as terminal:
        result = api.fork(
            options.run,
            options.overrides,
            step=options.step,
            watcher=terminal,
            on_plan=lambda planned: terminal.print(tables.plan(planned)),
            detach=options.detach,
        )
        return _conclude(result, terminal)


def status(options: Namespace) -> int:
    found = api.status(options.run)
    if options.json:
        _print_json(found)
    elif found:
        Terminal(sys.stdout).print(tables.status(found))
    else:
        Terminal(sys.stdout).print(f"There is no run in {options.run}.")
    return 0


def stop(options: Namespace) -> int:
    was_running = api.stop(options.run)
    now = api.status(options.run)
    assert isinstance(now, dict)
    where = f" at step {now['steps']:,}" if now.get("counts_steps") else ""
    verb = "is" if was_running else "was already"
    print(f"{now['name']} {verb} {now['state']}{where}.")
    return 0


def evaluate(options: Namespace) -> int:
    given = {
        "episodes": options.episodes,
        "best": options.best,
        "step": options.step,
        "video": options.video,
        "watcher": Terminal(sys.stderr),
    }
    if RunFolder(Path(options.run).expanduser()).exists():
        result = api.evaluate(options.run, options.overrides, output=options.output, **given)
        if options.json:
            _print_json(asdict(result))
        else:
            print(reports.evaluation(result))
        return result.exit_code
    if options.output:
        raise api.Refused("--output is for one run's videos. With --video alone, each run keeps its own.")
    results = api.evaluate_all(options.run, options.overrides, **given)
    if options.json:
        _print_json(list(map(asdict, results.runs)))
    else:
        Terminal(sys.stdout).print(tables.evaluations(results))
        print(f"For the table of a paper: python -m harness report {shlex.quote(options.run)}")
    return results.exit_code


def export(options: Namespace) -> int:
    done = api.export(
        options.run,
        options.overrides,
        format=options.format,
        best=options.best,
        step=options.step,
        output=options.output,
        wrapped=options.wrapped,
        watcher=Terminal(sys.stderr),
    )
    print(done)
    return 0


def report(options: Namespace) -> int:
    page = api.report(options.runs, output=options.output, scale=options.scale)
    print(f"The report is {page}, with its figures and tables beside it.")
    return 0


def track(options: Namespace) -> int:
    sent = api.track(options.run, options.overrides)
    print(reports.tracking(sent))
    return int(any(each.problem for each in sent))


def pack(options: Namespace) -> int:
    print(reports.pack(api.pack(options.run, output=options.output, include=options.include)))
    return 0


def verify(options: Namespace) -> int:
    verdict = api.verify(options.run, repair=options.repair)
    if options.json:
        _print_json({"ok": verdict.ok, **asdict(verdict)})
    else:
        print(reports.verdict(verdict))
    return 0 if verdict.ok else 1


def reproduce(options: Namespace) -> int:
    def confirm() -> None:
        if not sys.stdin.isatty():
            raise api.Refused("There is no terminal to ask on, so nothing was run. To go on, add --yes.")
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise api.Refused("Nothing was run.")

    with Terminal(sys.stdout) as terminal:
        result = api.reproduce(
            options.run,
            options.overrides,
            data=options.data,
            watcher=terminal,
            confirm=confirm,
            yes=options.yes,
        )
        terminal.end_live_view()
        terminal.say(reports.reproduction(result))
    return 1 if result.difference else result.ending.exit_code


def clean(options: Namespace) -> int:
    lines = api.clean(options.roots, dry_run=options.dry_run)
    print("\n".join(lines) or "There is nothing to remove.")
    return 0


def image(options: Namespace) -> int:
    with Terminal(sys.stderr) as terminal:
        path = api.image(options.overrides, output=options.output, watcher=terminal, **_sources(options))
    print(f"The image is {path}. Copy it anywhere, and train with runtime.image=FILE.")
    return 0


def doctor(options: Namespace) -> int:
    checks = api.doctor(options.overrides, watcher=Terminal(sys.stderr), **_sources(options))
    if options.json:
        _print_json(list(map(asdict, checks)))
    else:
        Terminal(sys.stdout).print(tables.checks(checks))
    return int(any(check.verdict == "problem" for check in checks))


def _sources(options: Namespace) -> dict[str, Any]:
    return {"config_dir": options.config_dir, "config_file": options.config}


def _conclude(result: Any, terminal: Terminal) -> int:
    """Prints how a run or a sweep has ended, and returns its exit code."""
    terminal.end_live_view()
    if isinstance(result, api.Result):
        stream = sys.stderr if result.exit_code == 1 else sys.stdout
        Terminal(stream).say(reports.ending(result))
    else:
        if result.state != "running":
            terminal.print(tables.jobs(result.jobs))
        terminal.say(reports.sweep_ending(result))
    return result.exit_code


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))

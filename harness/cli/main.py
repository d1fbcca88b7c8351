"""The command line's grammar and exit codes. It imports little, so that help and refusals come at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from harness.errors import HarnessError, Refused
from harness.supervise.signals import on_stop_signals

INTERRUPTED = 130
COMMANDS = {
    "train": "train a new run (the default command)",
    "plan": "show what fits the budget, and train nothing",
    "resume": "go on with a run from its last good checkpoint",
    "eval": "play a run's policy greedily",
    "status": "show a run, or every run in a root",
    "stop": "checkpoint and end a running run",
    "verify": "check every stored byte of a run",
    "reproduce": "train a run again, and compare",
    "clean": "remove leftover containers, unused images and scratch folders",
}
EPILOG = "Exit codes: 0 done, 1 failed, 2 refused before training, 130 interrupted."


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(arguments: Sequence[str]) -> int:
    def interrupt() -> None:
        raise KeyboardInterrupt

    try:
        with on_stop_signals(interrupt):
            name, options = _parse(list(arguments))
            from harness.cli import commands

            return getattr(commands, "evaluate" if name == "eval" else name)(options)
    except HarnessError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


def _parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    command = ["python", "-m", "harness", *arguments]
    first = arguments[0] if arguments else "="
    if "=" not in first and not first.startswith(("-", "~")) and first not in COMMANDS:
        raise Refused(f"{first!r} is neither key=value nor a command: {', '.join(COMMANDS)}.")
    name = arguments.pop(0) if first in COMMANDS else "train"
    options = _parser(name, is_default=first != name).parse_intermixed_args(arguments)
    options.command = command
    return name, options


def _parser(name: str, *, is_default: bool) -> Parser:
    listing = "\n".join(f"  {each:<10} {text}" for each, text in COMMANDS.items())
    parser = Parser(
        prog="python -m harness" + ("" if is_default else f" {name}"),
        description=f"commands:\n{listing}" if is_default else COMMANDS[name],
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if name in ("resume", "eval", "stop", "verify", "reproduce"):
        parser.add_argument("run", metavar="RUN", help="a run folder")
    if name == "status":
        parser.add_argument("run", metavar="RUN", nargs="?", default="runs", help="a run folder or a root")
    if name == "clean":
        parser.add_argument("roots", metavar="ROOT", nargs="*", default=["runs"], help="more runs to look at")
        parser.add_argument("--dry-run", action="store_true", help="only say what would go")
    if name in ("train", "plan", "resume", "eval"):
        parser.add_argument(
            "overrides", metavar="key=value", nargs="*", help="as in agent=dqn env=carla_stub"
        )
    if name in ("train", "resume"):
        parser.add_argument("--detach", action="store_true", help="keep training after the terminal closes")
    if name == "eval":
        parser.add_argument("--episodes", type=int, default=10, metavar="N", help="how many (default 10)")
        parser.add_argument("--best", action="store_true", help="the best evaluated policy, not the latest")
    if name == "resume":
        parser.add_argument(
            "--from-start", action="store_true", help="drop all progress, and train from step 0"
        )
    if name in ("plan", "eval", "status", "verify"):
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser

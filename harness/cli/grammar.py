"""The commands, their arguments and their help."""

import argparse
import sys
from pathlib import Path
from typing import Any, NoReturn

from harness import __version__
from harness.config.folders import GROUPS, Folders
from harness.errors import Refused


def step(text: str) -> int:
    """Also as the harness prints it, or as 1e6."""
    number = float(text.replace(",", "_"))
    if not number.is_integer() or number < 0:
        raise ValueError
    return int(number)


NEW = "overrides config-dir config"
# Each command's purpose and arguments.
COMMANDS = {
    "train": (
        "train a new run (the default command); with -m, a sweep of them",
        f"{NEW} multirun detach debug",
    ),
    "run": ("the same for any command: run [key=value ...] -- COMMAND", f"{NEW} multirun detach debug"),
    "plan": ("show what fits the budget, and train nothing", f"{NEW} json"),
    "search": ("search for the best settings, stopping poor trials early", f"{NEW} detach"),
    "resume": ("go on with a run or a sweep", "run overrides detach from-start debug"),
    "fork": (
        "train a new run from a checkpoint of another, under changed settings",
        "run overrides step detach",
    ),
    "status": ("show a run, a sweep, or all of them in a root", "place json"),
    "stop": ("checkpoint and end a run or a sweep", "run"),
    "eval": (
        "play the policy of a run, or of each run in a sweep or a root",
        "run overrides episodes best step video output json",
    ),
    "export": (
        "write a run's policy as ONNX or as an RLlib module",
        "run overrides format best step wrapped output",
    ),
    "report": ("make an HTML page, figures and tables of runs and sweeps", "runs scale output"),
    "track": ("send past runs to MLflow or Weights & Biases", "run overrides"),
    "verify": ("check every stored byte of a run or a sweep", "run repair json"),
    "pack": ("write one file from which others can reproduce a run", "run pack-file include"),
    "reproduce": ("train a run or a pack again, and compare", "original overrides data yes"),
    "clean": ("remove leftover containers, unused images and scratch folders", "roots dry-run"),
    "image": ("build the image as one file, for Apptainer", f"{NEW} file"),
    "doctor": ("check the runtime, its limits, the image, GPU, disk and paths", f"{NEW} json"),
}
TAKE_A_COMMAND = ("run", "plan", "search", "doctor", "image")
FLAGS = {
    "best": "the best evaluated policy, not the latest",
    "wrapped": "a policy for the env under its wrappers, not for the raw env",
    "debug": "run in this process, where print and breakpoint() work",
    "detach": "keep training after the terminal closes",
    "dry-run": "only say what would go",
    "from-start": "put all progress aside, and train from step 0",
    "json": "print JSON",
    "repair": "mend what a second copy or the replay's parity can",
    "video": "film each episode",
    "yes": "run a pack's code without asking",
}
ARGUMENTS: dict[str, tuple[list[str], dict[str, Any]]] = {
    **{name: ([f"--{name}"], {"action": "store_true", "help": text}) for name, text in FLAGS.items()},
    "multirun": (["-m", "--multirun"], {"action": "store_true", "help": "sweep, as in -m seed=1,2,3"}),
    "overrides": (["overrides"], {"metavar": "key=value", "nargs": "*", "help": "as in train.steps=50000"}),
    "run": (["run"], {"metavar": "RUN", "help": "its folder"}),
    "runs": (["runs"], {"metavar": "RUN_OR_SWEEP", "nargs": "+", "help": "its folder, or a root"}),
    "place": (["run"], {"metavar": "RUN", "nargs": "?", "default": "runs", "help": "its folder, or a root"}),
    "roots": (
        ["roots"],
        {"metavar": "ROOT", "nargs": "*", "default": ["runs"], "help": "more runs to look at"},
    ),
    "config-dir": (["--config-dir"], {"metavar": "DIR", "help": "your own config folder (default ./conf)"}),
    "config": (["--config"], {"metavar": "FILE", "help": "a whole config, such as a search's best.yaml"}),
    "episodes": (
        ["--episodes"],
        {"type": int, "default": 10, "metavar": "N", "help": "how many (default 10)"},
    ),
    "step": (["--step"], {"type": step, "metavar": "N", "help": "the checkpoint or snapshot of that step"}),
    "scale": (
        ["--scale"],
        {"metavar": "FILE", "help": "YAML, with the returns that count as 0 and 1 in each env"},
    ),
    "original": (["run"], {"metavar": "RUN_OR_PACK", "help": "a run's folder, or a file from `pack`"}),
    "data": (["--data"], {"metavar": "DIR", "help": "where the data that a pack needs is (default .)"}),
    "pack-file": (["-o", "--output"], {"metavar": "FILE", "help": "where to write (default NAME.pack.zip)"}),
    "format": (
        ["--format"],
        {"type": str.lower, "choices": ["onnx", "rlmodule"], "default": "onnx", "help": "(default onnx)"},
    ),
    "include": (
        ["--include"],
        {"action": "append", "default": [], "metavar": "FILE", "help": "pack a file that it would leave out"},
    ),
    "file": (["-o", "--output"], {"metavar": "FILE", "help": "where to write (default harness.sif)"}),
    "output": (["-o", "--output"], {"metavar": "PATH", "help": "where to write (by default, into the run)"}),
}
EXIT_CODES = "Exit codes: 0 done, 1 failed, 2 refused before training, 130 interrupted."


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    first = arguments[0] if arguments else "="
    if "=" not in first and not first.startswith(("-", "~")) and first not in COMMANDS:
        raise Refused(f"{first!r} is neither key=value nor a command: {', '.join(COMMANDS)}.")
    name = arguments.pop(0) if first in COMMANDS else "train"
    purpose, takes = COMMANDS[name]
    command = []
    if name in TAKE_A_COMMAND and "--" in arguments:
        arguments, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    program = "harness" if Path(sys.argv[0]).stem == "harness" else "python -m harness"
    listing = "\n".join(["commands:", *(f"  {each:<10} {text}" for each, (text, _) in COMMANDS.items())])
    wants_groups = "config" in takes.split() and {"-h", "--help"} & set(arguments)
    parser = Parser(
        prog=f"{program} {name}" if first == name else program,
        description=purpose if first == name else listing,
        epilog=f"{_groups(arguments)}\n\n{EXIT_CODES}" if wants_groups else EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"harness {__version__}")
    for flags, details in map(ARGUMENTS.__getitem__, takes.split()):
        parser.add_argument(*flags, **details)
    if name == "run" and not command and not {"-h", "--help"} & set(arguments):
        parser.error("name the command after two dashes, as in: run budget=small -- python train.py")
    options = parser.parse_intermixed_args(arguments)
    if command:
        from harness.config.mappings import literal

        chosen = [
            each for each in options.overrides if each.startswith(("agent=", "agent.path=", "agent.args="))
        ]
        if chosen:
            parser.error(f"{chosen[0]} does not go with a command, which is the agent")
        options.overrides = ["agent=script", f"agent.args={literal(command)}", *options.overrides]
    return "train" if name == "run" else name, options


def _groups(arguments: list[str]) -> str:
    early = Parser(add_help=False, allow_abbrev=False)
    early.add_argument("--config-dir")
    folders = Folders.find(early.parse_known_args(arguments)[0].config_dir)
    lines = [
        f"  {'+' * (group == 'experiment') + group + '=':<13} {', '.join(folders.choices(group))}"
        for group in GROUPS
    ]
    return "\n".join(["config groups:", *lines])

"""The commands, their arguments and their help."""

import argparse
import sys
from pathlib import Path
from typing import Any, NoReturn

from harness import __version__
from harness.config.folders import GROUPS, Folders
from harness.errors import Refused


def step(text: str) -> int:
    """Reads a step's number, also as the harness prints it, or as 1e6."""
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
    "import": (
        "turn an RLlib config or an entry of RL Zoo into an experiment file",
        "foreign overrides experiment-file entry algorithm force config-dir",
    ),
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
        "write a run's policy as ONNX, C or an RLlib module, or its replay as a Minari dataset",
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
    "wrapped": "a policy or a dataset for the env under its wrappers, not for the raw env",
    "debug": "run in this process, where print and breakpoint() work",
    "detach": "keep training after the terminal closes",
    "dry-run": "only say what would go",
    "force": "replace the file if it exists",
    "from-start": "put all progress aside, and train from step 0",
    "json": "print JSON",
    "repair": "repair what a second copy or the replay's parity can",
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
    "foreign": (["file"], {"metavar": "FILE", "help": "YAML, JSON or Python. It is read, and never run"}),
    "experiment-file": (
        ["-o", "--output"],
        {"metavar": "FILE", "help": "where to write (default conf/experiment/NAME.yaml)"},
    ),
    "entry": (["--entry"], {"metavar": "NAME", "help": "which of the file's entries, such as CartPole-v1"}),
    "algorithm": (["--algorithm"], {"metavar": "NAME", "help": "such as ppo, if the file does not say"}),
    "pack-file": (["-o", "--output"], {"metavar": "FILE", "help": "where to write (default NAME.pack.zip)"}),
    "format": (
        ["--format"],
        {
            "type": str.lower,
            "choices": ["onnx", "c", "rlmodule", "minari"],
            "default": "onnx",
            "help": "(default onnx)",
        },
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
    """Returns the name of the harness's command, and its options."""
    is_named = bool(arguments) and arguments[0] in COMMANDS
    name = "train"
    if is_named:
        name, *arguments = arguments
    elif arguments and "=" not in arguments[0] and not arguments[0].startswith(("-", "~")):
        raise Refused(f"{arguments[0]!r} is neither key=value nor a command: {', '.join(COMMANDS)}.")

    users_command = []
    if name in TAKE_A_COMMAND and "--" in arguments:
        dashes = arguments.index("--")
        users_command = arguments[dashes + 1 :]
        arguments = arguments[:dashes]

    parser = _parser(name, arguments, is_named=is_named)
    if name == "run" and not users_command and not _asks_for_help(arguments):
        parser.error("name the command after two dashes, as in: run budget=small -- python train.py")
    options = parser.parse_intermixed_args(arguments)
    if users_command:
        from harness.config.mappings import literal

        for override in options.overrides:
            if override.startswith(("agent=", "agent.path=", "agent.args=")):
                parser.error(f"{override} does not go with a command, which is the agent")
        options.overrides = ["agent=script", f"agent.args={literal(users_command)}", *options.overrides]
    if name == "run":
        name = "train"
    return name, options


def _parser(name: str, arguments: list[str], *, is_named: bool) -> Parser:
    """Returns a command's parser. If the user has named no command, its help lists them all."""
    purpose, takes = COMMANDS[name]
    program = "harness" if Path(sys.argv[0]).stem == "harness" else "python -m harness"
    if is_named:
        program += f" {name}"
        description = purpose
    else:
        lines = [f"  {each:<10} {text}" for each, (text, _) in COMMANDS.items()]
        description = "\n".join(["commands:", *lines])
    epilog = EXIT_CODES
    if "config" in takes.split() and _asks_for_help(arguments):
        epilog = f"{_groups(arguments)}\n\n{EXIT_CODES}"
    parser = Parser(
        prog=program,
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"harness {__version__}")
    for argument in takes.split():
        flags, details = ARGUMENTS[argument]
        parser.add_argument(*flags, **details)
    return parser


def _asks_for_help(arguments: list[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def _groups(arguments: list[str]) -> str:
    """Returns the help's list of config groups, with the choices in the user's own config folder too."""
    early = Parser(add_help=False, allow_abbrev=False)
    early.add_argument("--config-dir")
    known, _ = early.parse_known_args(arguments)
    folders = Folders.find(known.config_dir)
    lines = ["config groups:"]
    for group in GROUPS:
        key = "+experiment=" if group == "experiment" else f"{group}="
        lines.append(f"  {key:<13} {', '.join(folders.choices(group))}")
    return "\n".join(lines)

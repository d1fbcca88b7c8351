"""The command line's entry and exit codes. It imports little, so that help and refusals come at once."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from harness.cli import grammar
from harness.errors import HarnessError, Refused
from harness.host.supervise.signals import interrupt, on_stop_signals
from harness.util import imports
from harness.worker import portable

INTERRUPTED = 130
FUNCTIONS = {"eval": "evaluate", "import": "import_config"}  # where Python has taken a command's name


def run() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] in (["plan"], ["status"]):  # A third of their time would go on looking for cycles.
        gc.disable()
    portable.may_start_anew = True
    code = main(sys.argv[1:])
    if "torch" not in sys.modules:  # After --debug, its extensions would report what was not collected.
        gc.freeze()  # The same, at the exit.
    sys.exit(code)


def main(arguments: Sequence[str]) -> int:
    try:
        with on_stop_signals(interrupt):
            name, options = grammar.parse(list(arguments))
            with imports.without_collection():
                from harness.cli import commands

            command = getattr(commands, FUNCTIONS.get(name, name))
            return command(options)
    except HarnessError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(error, file=sys.stderr)
        return 1
    except UnicodeEncodeError as error:
        encoding = sys.getfilesystemencoding()
        if encoding == "utf-8":
            raise
        problem = f"{error.object!r:.200} cannot be written in this locale's encoding, {encoding}."
        print(f"{problem} Set PYTHONUTF8=1, or use a UTF-8 locale.", file=sys.stderr)
        return Refused.exit_code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED

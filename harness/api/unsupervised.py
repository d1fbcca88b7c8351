"""A run inside the caller's own process, for `--debug` and for a script under plain python.

It has no container, cap, probe, sidecar or restart. Its folder is an ordinary run's.
"""

import hashlib
import os
import pdb
import re
import runpy
import shlex
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from harness.compiler import store
from harness.config import compose, overrides, scripts, secret_settings, variables
from harness.config.compose import Sources
from harness.config.folders import Folders
from harness.config.schema import Config
from harness.envs import code
from harness.errors import HarnessError, Refused
from harness.host.plan import planner
from harness.host.runs import code_updates, lifecycle
from harness.host.runtimes import torch_choice
from harness.host.runtimes.local import short_temp_folder
from harness.host.supervise import data_watch
from harness.host.supervise.progress import Silent, Watcher
from harness.host.supervise.record_updater import RecordUpdater
from harness.host.supervise.supervisor import Ending
from harness.host.supervise.worker import without_secrets
from harness.job import script_job, seeding
from harness.storage import inputs, locks, programs, record
from harness.storage.folder import RunFolder
from harness.storage.journal import Journal
from harness.util import closed_ray, durable
from harness.util.secret_values import Hider
from harness.worker import portable
from harness.worker.keeper.process_tree import describe_exit
from harness.worker.main import ROLES
from harness.worker.protocol import messages
from harness.worker.protocol.link import NOT_EXPECTED, SCRIPT_VARIABLE, TAKEN, Link, Stopped
from harness.worker.protocol.tasks import TrainerTask
from harness.worker.roles import script
from harness.worker.roles.script_scalars import ScalarWatch

NOTICE = "Debugging: all runs in this process, with no container, memory cap, sidecar or restart."
_PYTHON = re.compile(r"python[\d.]*")


class Session:
    """Stands in for the supervisor: it keeps the run's record. The caller holds the owner's lock."""

    def __init__(
        self, folder: RunFolder, config: Config, scratch: Path, code: Path | None, watcher: Watcher
    ) -> None:
        os.environ.update(variables.for_worker(config.env.variables, config.env.secrets))
        self.folder = folder
        self.config = config
        self.record = record.read(folder)
        self.record.state = "running"
        self.record.message = None
        record.write_config(folder, self.record, config)
        folder.stop_request.unlink(missing_ok=True)
        self._updater = RecordUpdater(Journal(folder, self.record), watcher, None)
        self._say = watcher.say
        self._hider = secret_settings.hider(config.plain())
        self._check_data()
        self._updater.trainer_started()
        task = TrainerTask(
            folder=str(folder.path),
            config=config.for_workers(),
            code=str(code) if code else None,
            command=scripts.command(config),
            expects_checkpoint=self.record.checkpoint_step > 0,
            is_mended=self.record.has_new_code,
            programs_key=programs.key_for(folder),
        )
        self.link = Link(task, scratch, self._report)

    def check_script(self, script_file: Path) -> None:
        """Ends the run's exactness if its script is not the one that it began with."""
        if not script_file.is_file():
            return
        provenance = self.record.provenance
        sha256 = hashlib.sha256(script_file.read_bytes()).hexdigest()
        if self.record.checkpoint_step and provenance.script_sha256 not in (None, sha256):
            reason = f"{script_file.name} was edited before the run went on."
            self._report(messages.Inexact(step=self.record.checkpoint_step, reason=reason))
        provenance.script_sha256 = sha256

    def close(self, error: BaseException | None) -> Ending:
        """Notes how the run ended, and returns that."""
        store.use(None)
        if isinstance(error, Stopped | KeyboardInterrupt):
            ending = Ending("stopped", f"Go on with: {self._go_on()}", interrupted=True)
        elif error:
            what = str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
            step = self.link.heartbeat.read()["step"]
            ending = Ending("failed", f"The run failed at step {step:,}. {self._hider.hide(what)}")
        else:
            self._check_data()
            ending = Ending("done")
        if not self.record.counts_steps:
            self.record.steps = self.link.heartbeat.read()["step"]
        self._updater.close(ending.state, ending.message)
        self.folder.stop_request.unlink(missing_ok=True)
        return ending

    def _report(self, report: messages.Report) -> None:
        if isinstance(report, messages.Progressed) and self.folder.stop_request.exists():
            self.link.stop_asked = True
        self._updater.report(without_secrets(report, self._hider))

    def _check_data(self) -> None:
        data_watch.check(self.folder, self.record, self._updater.report, self._say)

    def _go_on(self) -> str:
        """Returns the command that goes on with this run."""
        command = self.link.task.command
        if command and not self.config.env.code:
            place = [f"run.root={self.config.run.root}", f"run.name={self.folder.name}"]
            return shlex.join([*command[:2], *place])
        return f"python -m harness resume {shlex.quote(str(self.folder.path))}"


def debug_new(config: Config, command: Sequence[str], watcher: Watcher) -> tuple[Session, Ending]:
    """Trains a new run here, with the user's files where they are, so that an editor's breakpoints hold."""
    _require_fit(config)
    portable.take_effect(config.is_portable)
    planned = planner.plan_unsupervised(config, archives_code=True)
    lifecycle.lay_out(planned, command)
    folder = planned.location.folder
    with locks.own(folder):
        own = planned.config.env.code
        return _debug(folder, planned.config, Path(own) if own else None, watcher)


def debug_stored(folder: RunFolder, typed: Sequence[str], watcher: Watcher) -> tuple[Session, Ending]:
    """Goes on with a stored run here, with the code of its archive."""
    with locks.own(folder):
        run = record.read(folder)
        config = code_updates.amend_but_code(folder, run, typed)
        _require_fit(config)
        torch_choice.require_here(config, watcher.say)
        portable.take_effect(config.is_portable)
        given = inputs.read(folder, run.provenance.inputs_sha256)
        scripts.settle(config, given.get(folder.code.name))
        return _debug(folder, config, folder.code if config.env.code else None, watcher)


def start_script() -> None:
    """Makes or opens the run of a script under plain python. Its key=value arguments are the config."""
    typed = [word for word in sys.argv[1:] if overrides.is_setting(word)]
    sys.argv[1:] = [word for word in sys.argv[1:] if word not in typed]
    ours = [
        "agent=script",
        "env=cartpole",
        "agent.uses_job=true",
        f"agent.path={Path(sys.argv[0]).name or '-'}",
    ]
    config = compose.compose([*ours, *typed], Sources(Folders.find()))
    held = ExitStack()
    folder = RunFolder(Path(config.run.root or "runs", config.run.name or "").expanduser().resolve())
    if config.run.name and folder.exists():
        held.enter_context(locks.own(folder))
        changes = [word for word in typed if not word.startswith("run.")]
        config = compose.amend(record.read_config(folder, record.read(folder)), changes)
        _require_fit(config)
    else:
        _require_fit(config)
        planned = planner.plan_unsupervised(config, archives_code=False)
        own_words = Hider(secret_settings.in_words(sys.argv[1:])).hide_in_tree(sys.argv[1:])
        lifecycle.lay_out(planned, ["python", sys.argv[0], *typed, *own_words])
        folder = planned.location.folder
        held.enter_context(locks.own(folder))
        config = planned.config
    held.enter_context(locks.write(folder))
    session = Session(folder, config, held.enter_context(_scratch()), None, _Printer())
    session.check_script(Path(sys.argv[0]))
    print(f"No supervisor, so no cap and no restarts. The run is in {folder.path}", file=sys.stderr)

    def end(error: BaseException | None = None) -> None:
        with held:
            run = script_job.joined()
            if run:
                if run.was_stopped and not error:
                    error = Stopped()
                if not error:
                    run.close()
                run.close_envs()
            ending = session.close(error)
            if ending.state == "stopped":
                print(f"Stopped. {ending.message}", file=sys.stderr)

    script_job.at_the_end(end, end)
    script_job.adopt(session.link)


def _debug(
    folder: RunFolder, config: Config, own_code: Path | None, watcher: Watcher
) -> tuple[Session, Ending]:
    watcher.say(f"{NOTICE}\nRun folder: {folder.path}")
    with durable.writing(folder.path):
        folder.make_subfolders()
    with _scratch() as scratch, _as_before():
        session = Session(folder, config, scratch, own_code, watcher)
        try:
            if session.link.task.command:
                _run_script(session.link, folder)
            else:
                work = ROLES[session.link.task.role].load()
                work(session.link)
        except BaseException as error:
            ending = session.close(error)
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            if isinstance(error, Exception) and sys.stdin.isatty():
                pdb.post_mortem(error.__traceback__)
            return session, ending
        finally:
            closed_ray.stop(scratch)
        return session, session.close(None)


def _run_script(link: Link, folder: RunFolder) -> None:
    program, *words = link.task.command
    runs_here = _is_plain_python(program, words) and not link.task.config["agent"]["venv"]
    uses_job = link.task.config["agent"]["uses_job"]
    with locks.write(folder):
        script.prepare_work(link, folder)
        if uses_job and not runs_here:
            raise Refused(
                "--debug runs a job in this process, so it takes only `python FILE` or `python -m MODULE`."
            )
        os.chdir(folder.work)
        sys.path[:0] = code.import_roots(folder.work)
        code.define(link.task.config["env"].get("definitions"), link.scratch)
        os.environ[SCRIPT_VARIABLE] = TAKEN if uses_job else NOT_EXPECTED
        run = script_job.adopt(link if uses_job else None)
        scalars = None
        if not run:
            script.announce(link)
            scalars = ScalarWatch(link, folder)
        try:
            if runs_here:
                exit_code = _run_python(words)
            else:
                with script.start(link, folder, NOT_EXPECTED) as process:
                    exit_code = process.wait()
            if run and run.was_stopped:
                raise Stopped
            if exit_code:
                raise HarnessError(f"The script ended with {describe_exit(exit_code)}.")
            if run:
                run.close()
                run.close_envs()
        finally:
            script_job.adopt(None)
            if scalars:  # Only now, since its imports would cross those of a script in this process.
                scalars.finish()
        link.send(messages.Finished(answer={} if run else {"end_reason": script.EXITED}))


def _is_plain_python(program: str, words: list[str]) -> bool:
    """Says whether a command is `python FILE` or `python -m MODULE`, with no options for Python itself."""
    if not (_PYTHON.fullmatch(program) and words):
        return False
    return words[0] == "-m" or not words[0].startswith("-")


def _run_python(words: list[str]) -> int:
    """Does in this process what `python WORDS` would, and returns the exit code."""
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            path = Path(words[0]).resolve()
            sys.path.insert(0, str(path.parent))
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, str):
            raise HarnessError(ending.code) from ending
        return ending.code or 0
    return 0


@contextmanager
def _scratch() -> Iterator[Path]:
    """Gives a temporary folder whose path is short, since Ray makes sockets in it."""
    with tempfile.TemporaryDirectory(
        prefix="harness-", dir=short_temp_folder(), ignore_cleanup_errors=True
    ) as path:
        yield Path(path)


@contextmanager
def _as_before() -> Iterator[None]:
    """Puts back after the block what a run changes in its process."""
    path = list(sys.path)
    arguments = sys.argv
    environment = dict(os.environ)
    try:
        with chdir(Path.cwd()):
            yield
    finally:
        seeding.mix_with(None)
        sys.path[:] = path
        sys.argv = arguments
        os.environ.clear()
        os.environ.update(environment)


def _require_fit(config: Config) -> None:
    """Raises Refused for a config that cannot run in this process."""
    variables.read_secrets(config.env.secrets)
    if config.env.own_server:
        raise Refused(
            "Only a supervisor can start the env's server. Start it yourself, and set env.server.address."
        )


class _Printer(Silent):
    def say(self, text: str) -> None:
        print(text, file=sys.stderr)

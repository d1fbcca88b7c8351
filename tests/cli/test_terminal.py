import io
import os

import pytest
from rich.console import Console

from harness.cli import tables
from harness.cli.terminal import Terminal
from harness.host.results.evaluating import Evaluation
from harness.host.supervise.progress import Gauge, Progress
from harness.storage.job_status import JobStatus

PROGRESS = Progress(
    50, 200, 12.5, [Gauge("trainer", 2**29, 2**30)], restarts=2, sim_restarts=0, training=True
)


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_live_view(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = Screen()
    with Terminal(screen) as terminal:
        terminal.show(PROGRESS)
    for part in ("\x1b[", "step 50 of 200", "512 MiB of 1.00 GiB", "return 12.5", "restarts 2"):
        assert part in screen.getvalue()


def test_users_text_is_not_markup():
    pipe = io.StringIO()
    Terminal(pipe).say("[bold]run[/] :smile:")
    assert pipe.getvalue() == "[bold]run[/] :smile:\n"


def test_a_closed_pipe_does_not_end_the_run():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        Terminal(pipe).say("nobody is listening")
        assert pipe.write("still open") == 10


@pytest.mark.parametrize(("width", "shown"), [(80, "dqn Acrobot-v1 7"), (120, "env.id=Acrobot-v1 seed=7")])
def test_a_narrow_live_view_still_tells_jobs_apart(width, shown):
    job = JobStatus("000", ["agent=dqn", "env.id=Acrobot-v1", "seed=7"], "running", 1000, 30000, 5.0)
    out = io.StringIO()
    Console(file=out, width=width).print(tables.job_rows([job], [], fold=False))
    assert shown in out.getvalue().splitlines()[1]


def test_eval_shows_a_small_return_of_one_episode():
    done = Evaluation(0.02304, 0.0, 1, 0, step=8, returns=[0.02304], lengths=[3], videos=[])
    assert done.describe() == "Mean return 0.023, deviation 0, over 1 episode, with the policy of step 8."

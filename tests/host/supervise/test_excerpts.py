"""A failure shows the user's own frames and last output, and names a log that is kept."""

import re
from pathlib import Path

import pytest

from harness import api
from harness.host.supervise import excerpts
from tests.support import ENVS, troubled

CHAINED = """\
epoch 1\repoch 2
Traceback (most recent call last):
  File "/opt/app/harness/envs/making.py", line 3, in make
    env = factory()
  File "/tmp/job/code/mine.py", line 9, in __init__
    self.map = np.load(path)
               ^^^^^^^^^^^^^
  File "/opt/venv/lib/python3.11/site-packages/numpy/a.py", line 1, in load
    return read()
  File "/opt/venv/lib/python3.11/site-packages/numpy/b.py", line 2, in read
    raise OSError
OSError: no map

The above exception was the direct cause of the following exception:

Traceback (most recent call last):
  File "/opt/app/harness/worker/protocol/link.py", line 5, in run_worker
    main(link)
harness.errors.CannotMakeEnv: Cannot make it"""


def test_only_the_users_frames_and_the_one_that_raised_are_kept():
    found = excerpts.of(CHAINED.split("\n"))
    assert re.findall(r'(\w+)\.py"', "".join(found.traceback)) == ["mine", "b"]
    assert found.traceback[-1] == "OSError: no map"
    assert found.output == ["epoch 2"]


def test_an_error_that_the_process_survived_is_not_blamed():
    assert excerpts.of([*CHAINED.split("\n"), *["fine"] * 50]) == excerpts.Excerpt([], ["fine"] * 10)


@pytest.mark.parametrize(
    ("overrides", "line", "printed"),
    [
        (troubled(fault="raise_at_once"), 'raise RuntimeError("it has no wheels")', ""),
        (
            [*troubled(fault="raise_at_once"), "env.sidecar=true"],
            'raise RuntimeError("it has no wheels")',
            "",
        ),
        ([*troubled(fault="hang", at=5), "env.sidecar=true", "env.timeout_s=1"], "in strike", "helper"),
        ([*troubled(fault="abort", at=5)], "in strike", ""),
        (
            ["agent=custom", "agent.target=own_agents:BadGreedy", "env=cartpole", f"env.code={ENVS}"],
            "return self.net(inputs[:, :0])",
            "about to act",
        ),
    ],
    ids=["env", "sidecar", "hang", "abort", "agent"],
)
def test_a_failure_in_the_probe_shows_its_cause(tmp_path, overrides, line, printed):
    with pytest.raises(api.Refused) as refusal:
        api.plan([*overrides, "runtime=local", f"run.root={tmp_path}"])
    message = str(refusal.value)
    assert line in message
    assert f'File "{ENVS}/' in message
    assert f"  {printed}" in message
    assert not re.search(r'harness/\w+/\w+\.py"', message)
    log = Path(message.rpartition("The whole log is ")[2])
    assert "worker/protocol/link.py" in log.read_text()

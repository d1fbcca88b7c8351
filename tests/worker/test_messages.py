import pytest

from harness.worker.protocol import messages
from harness.worker.protocol.messages import Report


def test_what_a_servers_keeper_adds_to_its_vitals_is_passed_over():
    line = b'{"kind": "pulse", "used_bytes": 1, "peak_bytes": 2, "oom": 0, "code": 0}'
    assert Report.decode(line) == messages.Vitals(used_bytes=1, peak_bytes=2)


@pytest.mark.parametrize("line", [b"[]", b"3", b'{"kind": "exit"}', b'{"kind": "what"}', b"Traceback \xff"])
def test_garbage_is_output(line):
    assert Report.decode(line) == messages.Output(text=line.decode(errors="replace"))


def test_a_launch_does_not_show_its_secrets():
    launch = messages.Launch(role="trainer", task={}, sample_s=1, variables={"KEY": "a secret"})
    assert "a secret" not in repr(launch)

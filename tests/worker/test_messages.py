from harness.worker.protocol import messages
from harness.worker.protocol.messages import Order, Report


def test_the_releases_messages_are_understood():
    assert Report.decode(b'{"kind": "finished", "played": [[1.0, 2]]}', 1).answer == {"played": [[1.0, 2]]}
    saved = b'{"kind": "checkpoint", "step": 5, "weights_sha256": "a", "reason": "end", "bytes": 9}'
    assert Report.decode(saved, 1) == messages.Checkpointed(step=5, weights_sha256="a", reason="end", bytes=9)


def test_a_field_from_a_later_release_is_passed_over_and_garbage_is_output():
    assert Order.decode(b'{"kind": "cap", "cap_bytes": 1, "later": 2}') == messages.SetCap(cap_bytes=1)
    for line in (b"[]", b"3", b'{"kind": "hello"}', b'{"kind": "what"}', b"Traceback \xff"):
        assert Report.decode(line) == messages.Output(text=line.decode(errors="replace"))

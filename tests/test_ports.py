import itertools
import socket

from harness.util import ports


def from_block(monkeypatch, reservation):
    """Makes the next search begin where this reservation lies, as another process's may."""
    block = (reservation.first - ports.FIRST_PORT) // ports.BLOCK_PORTS
    monkeypatch.setattr(ports, "_blocks", itertools.count(block))


def test_ports_that_are_reserved_and_not_yet_in_use_go_to_nobody_else(monkeypatch):
    first = ports.reserve(4)
    from_block(monkeypatch, first)
    second = ports.reserve(4)
    second.release()
    first.release()
    assert abs(second.first - first.first) >= 4


def test_a_range_with_one_port_in_use_is_passed_over(monkeypatch):
    first = ports.reserve(4)
    first.release()
    from_block(monkeypatch, first)
    with socket.create_server(("127.0.0.1", first.first + 3)):
        second = ports.reserve(4)
    second.release()
    assert second.first != first.first


def test_a_fixed_port_goes_to_one_at_a_time_and_not_while_a_program_listens():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert ports.reserve_fixed(port) is None
    first = ports.reserve_fixed(port)
    assert first.first == port
    assert ports.reserve_fixed(port) is None
    first.release()

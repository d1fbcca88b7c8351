import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import Refused
from harness.host.sweep.resources import Need, Pool, auto_job_bytes, room_bytes, share_out
from harness.util.units import GIB, MIB, parse_bytes

NEEDS = st.lists(
    st.builds(
        Need, st.integers(300, 9000).map(lambda mib: mib * MIB), st.sampled_from([0.25, 1, 3]), st.just(0)
    ),
    min_size=1,
    max_size=30,
)


def laptop(memory_bytes, cpus=8):
    return Pool(memory_bytes, [Need(memory_bytes, cpus, 0)], 400 * MIB, 60 * MIB, is_cluster=False)


@given(st.integers(100, 40_000), NEEDS)
def test_the_largest_job_fits_beside_the_reserve_or_the_refusal_names_a_budget_where_it_does(
    mebibytes, needs
):
    pool = laptop(mebibytes * MIB)
    try:
        shares = share_out(pool, needs)
    except Refused as refusal:
        pool = laptop(parse_bytes(re.search(r"Set sweep.memory=(\w+)", str(refusal))[1]))
        shares = share_out(pool, needs)
    assert max(need.memory_bytes for need in needs) + shares.reserve_bytes <= pool.memory_bytes
    assert shares.reserve_bytes > pool.own_bytes + shares.slots * pool.worker_bytes
    assert 1 <= shares.slots <= len(needs)


@pytest.mark.parametrize(("memory", "cpus", "slots"), [(12, 8, 2), (13, 8, 3), (64, 8, 8), (64, 2, 2)])
def test_memory_or_cpus_decide_how_many_run_at_once(memory, cpus, slots):
    assert share_out(laptop(memory * GIB, cpus), [Need(4 * GIB, 1, 0)] * 20).slots == slots


def test_an_auto_budget_is_an_equal_share():
    pool = laptop(16 * GIB, 2)
    shares = share_out(pool, [Need(2 * GIB, 1, 0)] * 6)
    assert 7.5 * GIB <= auto_job_bytes(pool, shares) <= room_bytes(pool, shares) / 2


def test_on_a_cluster_a_job_must_fit_one_node_and_the_sweeps_memory_limits_their_count():
    nodes = [Need(6 * GIB, 4, 0), Need(3 * GIB, 4, 1)]
    assert share_out(Pool(None, nodes, GIB, MIB, True), [Need(4 * GIB, 1, 0)] * 50).slots == 50
    assert share_out(Pool(10 * GIB, nodes, GIB, MIB, True), [Need(4 * GIB, 1, 0)] * 50).slots == 2
    with pytest.raises(Refused, match="no machine has that"):
        share_out(Pool(None, nodes, GIB, MIB, True), [Need(4 * GIB, 1, 1)])

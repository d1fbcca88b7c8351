from hypothesis import given, settings
from hypothesis import strategies as st

from harness.host.claims.room import Held, Room, Waiter, served_first

MACHINE = 10


def held(size, *, is_reserve=False, gpus=()):
    return Held(
        version=2, name="holder", memory_bytes=size, used_bytes=0, gpus=list(gpus), is_reserve=is_reserve
    )


def waiter(place, size, is_dependent=True, gpu_count=0):
    return Waiter(
        version=2,
        name=f"w{place}",
        place=place,
        needed_bytes=size,
        unheld_bytes=MACHINE,
        gpu_count=gpu_count,
        usable_gpus=["a", "b"],
        is_dependent=is_dependent,
    )


def room(claims, earlier, is_dependent=False):
    return Room(MACHINE, claims, list(served_first(earlier, claims, is_dependent=is_dependent)), [])


def test_a_waiter_that_cannot_fit_holds_nobody_up():
    assert room([held(2)], [waiter(0, 11)]).free_bytes == 8
    assert room([held(2, is_reserve=True)], [waiter(0, 9)]).free_bytes == 8  # Not beside its own sweep.


def test_only_dependents_pass_a_waiter_that_needs_a_reserve_to_end():
    claims = [held(2, is_reserve=True)]
    line = [waiter(0, 9, is_dependent=False)]
    assert room(claims, line, is_dependent=True).free_bytes == 8
    assert room(claims, line).free_bytes == 0


def test_a_waiter_for_gpus_keeps_its_own_share_and_no_more():
    now = room([held(2, gpus=["a"])], [waiter(0, 3, gpu_count=2)])
    assert now.free_bytes == 5
    assert now.free_gpus(["a", "b", "c"]) == ["c"]


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([[], ["a"]])), max_size=3),
    st.lists(st.tuples(st.integers(1, 12), st.booleans(), st.integers(0, 2)), max_size=5),
)
def test_with_only_reserves_left_the_line_moves_if_any_job_fits(reserves, demands):
    claims = [held(size, is_reserve=True, gpus=gpus) for size, gpus in reserves]
    line = [waiter(place, *demand) for place, demand in enumerate(demands)]

    def fits(each, earlier):
        now = room(claims, earlier, each.is_dependent)
        return each.needed_bytes <= now.free_bytes and each.gpu_count <= len(now.free_gpus(each.usable_gpus))

    if any(fits(each, []) for each in line if each.is_dependent):
        assert any(fits(each, line[: each.place]) for each in line)

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.util.units import GIB, MIB, exact_bytes, parse_bytes, show_return


@pytest.mark.parametrize(
    "text", ["4g", "4G", "4GiB", "4 GiB", " 4\u00a0gib ", "4Gi", "4096m", "4.0g", 4 * GIB]
)
def test_every_usual_spelling_gives_the_same_size(text):
    assert parse_bytes(text) == 4 * GIB


def test_gb_is_decimal():
    assert parse_bytes("1.5GB") == 1_500_000_000


@pytest.mark.parametrize(("text", "why"), [("4", "add a unit"), ("1,5g", "point"), ("-1g", "not a size")])
def test_an_ambiguous_size_says_why(text, why):
    with pytest.raises(ValueError, match=why):
        parse_bytes(text)


@given(st.integers(1, 2**60) | st.integers(1, 2**20).map(lambda count: count * MIB))
def test_a_written_size_reads_back_exactly(count):
    assert parse_bytes(exact_bytes(count)) == count


@pytest.mark.parametrize(
    ("value", "text"), [(0.02304, "0.023"), (-0.5, "-0.5"), (-0.0, "0"), (1, "1.0"), (-1205.04, "-1,205.0")]
)
def test_a_small_return_keeps_its_digits(value, text):
    assert show_return(value) == text

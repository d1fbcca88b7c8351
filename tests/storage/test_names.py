import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.config.compose import compose
from harness.errors import Refused
from harness.host.plan import names
from harness.storage.folder import LONGEST_INNER_PATH

CONFIG = compose([])


@given(st.text(min_size=1))
def test_an_invented_name_is_short_legal_and_new_whatever_the_env(env_id):
    first, second = (names.invent(CONFIG.but(env={"id": env_id})) for _ in range(2))
    assert re.fullmatch("[a-z0-9-]{1,28}", first)
    assert first != second


@pytest.mark.parametrize("name", ["a/b", "a:b", "..", "NUL", "com1.txt", "end.", "tab\t", "x" * 65])
def test_a_name_that_windows_would_reject_is_refused_everywhere(name):
    with pytest.raises(Refused, match="cannot be used"):
        names.check(name)


def test_no_path_inside_a_run_passes_sixty_characters():
    assert len(LONGEST_INNER_PATH) <= 60

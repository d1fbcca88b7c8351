"""Env ids of a version that is not installed, or in another letter case."""

import re

import pytest

from harness.config.compose import compose
from harness.envs import making
from harness.errors import CannotMakeEnv


def make(name):
    return making.make(compose(["env=gym", f"env.id={name}"]).env)


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("pettingzoo.classic.tictactoe_v2", "pettingzoo.classic.tictactoe_v3"),
        ("pettingzoo.classic.rps_v1:env", "pettingzoo.classic.rps_v2:env"),
        ("pettingzoo:classic/rps-v1", "pettingzoo:classic/rps-v2"),
        ("Pendulum-v0", "Pendulum-v1"),
        ("gymnasium:Pendulum-v7", "gymnasium:Pendulum-v1"),
        ("Hopper-v2", "Hopper-v5"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_another_version_is_named_and_nothing_is_said_to_be_missing(name, instead):
    with pytest.raises(CannotMakeEnv, match=re.escape(f"Set env.id={instead},")) as refusal:
        make(name)
    assert "install them" not in str(refusal.value)


def test_a_package_that_is_missing_is_still_said_to_be():
    with pytest.raises(CannotMakeEnv, match=r"No module named 'no_such_zoo'.*install them"):
        make("no_such_zoo.simple_spread_v4")


def test_an_id_may_have_any_letter_case():
    assert make("cartpole-v1").spec.id == "CartPole-v1"

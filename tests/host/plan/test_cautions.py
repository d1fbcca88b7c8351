import pytest

from harness.config.compose import compose
from harness.host.plan import cautions


@pytest.mark.parametrize(
    ("overrides", "is_warned"),
    [
        ("env=sumo", False),
        ("env=sumo env.apt=[libgl1,ffmpeg]", True),
        ("env=cartpole env.apt=[libgl1]", True),
    ],
)
def test_a_local_run_is_warned_only_of_the_users_own_apt_packages(overrides, is_warned):
    found = cautions._about_the_setting(compose(overrides.split()), "local")
    assert ("env.apt is installed only in an image." in found) == is_warned

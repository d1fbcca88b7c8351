"""What a command asked for in the release that first wrote format 2, where some keys had other defaults.

With run.if_exists=resume a run's name comes from its settings, so only this finds a run of that release.
"""

from typing import Any

from harness.config.schema import Config

# For each section and key: today's default, and what a run of that release has in its place.
FORMER_DEFAULTS: dict[tuple[str, str], tuple[Any, Any]] = {
    ("env", "score"): ("own", None),
    ("env", "action_mask"): (None, False),
    ("env", "channels"): ("auto", None),
    ("env", "picture_scale"): ("auto", None),
    ("train", "mix_seeds"): (True, False),
}
FORMER_EVAL_MAX_STEPS = 2000
# The keys that decide a result and that it lacked, with the value that stands for their absence.
LATER_KEYS: dict[str, Any] = {
    "env.score": None,
    "env.channels": None,
    "env.picture_scale": None,
    "env.secrets": [],
    "train.mix_seeds": False,
}


def is_its_config(config: Config) -> bool:
    return config.env.score is None


def with_former_defaults(config: Config) -> Config:
    """Returns the config with that release's default in each key that decides a result and has today's."""
    for (section, key), (today, former) in FORMER_DEFAULTS.items():
        if getattr(getattr(config, section), key) == today:
            config = config.but(**{section: {key: former}})
    return config


def without_later_keys(flat: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key not in LATER_KEYS or value != LATER_KEYS[key]}

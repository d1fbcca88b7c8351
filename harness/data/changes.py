"""Finds what stands between an env's own values and those in a run's replay."""

import json
from typing import Any

from pydantic import BaseModel

from harness.config.schema import EnvConfig
from harness.envs.spec import Interface
from harness.errors import Refused
from harness.util import assets

CLIPPED_REWARDS = "env.clip_reward=true"
AGENTS_REWARDS = "the agent's own rewards()"


class Changes(BaseModel):
    """What has changed a replay's values. With its defaults, they are the env's own."""

    wrappers: list[str] = []  # that change observations or actions, or may
    reward_wrappers: list[str] = []
    arguments: str = ""  # a digest of env.wrappers, if any of those changes a value
    settings: list[str] = []  # each as `key=value`. Given data goes through a run's own settings too.

    @staticmethod
    def of(env: EnvConfig, interface: Interface) -> "Changes":
        """Returns what these settings and wrappers do to the env's values."""
        settings = []
        if env.clip_reward:
            settings.append(CLIPPED_REWARDS)
        if interface.limits:
            settings.append(f"env.clip_observations={json.dumps(env.clip_observations, sort_keys=True)}")
        if interface.zeroed:
            settings.append(f"env.leave_out={json.dumps(env.leave_out)}")
        if env.is_preset:
            return Changes(settings=settings)

        configured = [str(each["_target_"]).replace(":", ".").rpartition(".")[2] for each in env.wrappers]
        found = interface.wrappers
        if found is None or found.obstacle:  # Then nothing is known to be harmless.
            wrappers = [*([found.obstacle.split()[0]] if found and found.obstacle else []), *configured]
            reward_wrappers = []
        else:
            wrappers = [*found.carried, *found.unknown]
            reward_wrappers = [*found.rewards, *(name for name in configured if "Reward" in name)]
        arguments = json.dumps(env.wrappers, sort_keys=True).encode()
        return Changes(
            wrappers=list(dict.fromkeys(wrappers)),
            reward_wrappers=list(dict.fromkeys(reward_wrappers)),
            arguments=assets.digest({"wrappers": arguments})[:16] if wrappers or reward_wrappers else "",
            settings=settings,
        )

    @property
    def all_wrappers(self) -> list[str]:
        return list(dict.fromkeys([*self.wrappers, *self.reward_wrappers]))

    @property
    def names(self) -> list[str]:
        return [*self.all_wrappers, *self.settings]

    def but(self, **values: Any) -> "Changes":
        return self.model_copy(update=values)


def require_fit_for_data(own: Changes, data: Changes, env: EnvConfig) -> None:
    """Refuses data whose values would mean something else than those of the run's own steps."""
    _refuse_normalizers(own.all_wrappers)
    for setting in data.settings:
        if setting not in own.settings:
            raise Refused(f"It was stored under {setting}, which this run does not have.")
    has_same_wrappers = (own.all_wrappers, own.arguments) == (data.all_wrappers, data.arguments)
    if has_same_wrappers or env.units == "wrapped":
        return
    theirs = ", ".join(data.all_wrappers) or "no wrapper"
    ours = ", ".join(own.all_wrappers) or "no wrapper"
    if theirs == ours:
        ours += " with other arguments"
    raise Refused(
        f"As far as it tells, it is for the env under {theirs}, and this run's env is under {ours}. A "
        "wrapper may change observations, actions or rewards, and none is applied to data. Use the same "
        "wrappers. Or, if the data is as this run's wrapped env gives it, set env.units=wrapped."
    )


def require_fit_for_demonstrator(own: Changes, env: EnvConfig) -> None:
    """Refuses to show a demonstrator anything but the env's own values, unless the user expects that."""
    _refuse_normalizers(own.wrappers)
    between = [*own.wrappers, *(each for each in own.settings if each != CLIPPED_REWARDS)]
    if between and env.units == "own":
        raise Refused(
            f"train.demonstrator works in the env's own units, and {', '.join(between)} may change "
            "observations or actions on the way. Leave that out. Or, if the demonstrator is written for "
            "the env as the agent meets it, set env.units=wrapped."
        )


def _refuse_normalizers(wrappers: list[str]) -> None:
    for name in wrappers:
        if name in ("NormalizeObservation", "NormalizeReward"):
            raise Refused(
                f"The scale of {name} moves during training, so no demonstrator or given data can be in "
                "its units. Use agent.normalize_observations and agent.normalize_rewards in its place."
            )

"""Finds the state of a curriculum, or of any env that remembers, in which a stored policy is to be played."""

from dataclasses import replace
from typing import Any

from harness.envs.lasting import carry
from harness.storage import policies
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy


def is_known(folder: RunFolder, policy: Policy) -> bool:
    """Says whether the run has the state of this policy's step. Older policy files do not hold it."""
    return policy.holds_env_state or any(each.step == policy.step for each in Checkpoints(folder).all())


def with_own_state(folder: RunFolder, policy: Policy) -> Policy:
    """Returns the policy with the state of its own step, which must be known."""
    return policy if policy.holds_env_state else _with_state_of(folder, policy, policy.step)


def with_latest_state(folder: RunFolder, policy: Policy) -> Policy:
    return _with_state_of(folder, policy, None)


def has_state(policy: Policy) -> bool:
    return carry.without_statistics(policy.env_state) is not None


def names_in(tree: Any) -> set[str]:
    """Returns the last part of each key of a state, without underscores round it."""
    if isinstance(tree, dict):
        own = {str(key).rpartition(".")[2].strip("_") for key in tree}
        return own | names_in(list(tree.values()))
    if isinstance(tree, list | tuple):
        return {name for item in tree for name in names_in(item)}
    return set()


def _with_state_of(folder: RunFolder, policy: Policy, step: int | None) -> Policy:
    checkpoint = policies.checkpoint_state(folder, step)
    state = carry.of_saved_pool(checkpoint["envs"]) if "envs" in checkpoint else None
    return replace(policy, env_state=state, holds_env_state=True)

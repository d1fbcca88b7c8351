"""Brings a stored checkpoint's state to today's form, so that all other code can read it strictly.

This is done at every read, and no file is rewritten. To change what a checkpoint holds, raise
CHECKPOINT_FORMAT and add one step here. Stored configs have their steps in `configs`.

Only these parts of a state may be absent, since not every job has them: `envs` with `statistics`, and
`replay` with `sampler`. A replay's files have a format of their own, which `replay/format1.py` tells apart.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.storage import renames
from harness.util.trees import State

CHECKPOINT_FORMAT = 4

KIND = "$kind"
OWN_ATTRIBUTES = "agent.own_attributes."
# Every state of DQN, PPO, SAC or TD3 has had these keys.
BUILT_IN_AGENT_KEYS = {"weights", "targets", "optimizers", "normalizers"}


def checkpoint(state: State, stored_format: int) -> State:
    """Returns the state in today's form. It may change the state that it is given."""
    if stored_format < 2:
        state = _from_1(state)
    if stored_format < 3:
        state = _from_2(state)
    if stored_format < 4:
        state = _from_3(state)
    _rename_classes([state.get("tracked"), state.get("found")])
    return state


def _from_1(old: State) -> State:
    """Turns format 1's one agent and its collector into what a job tracks."""
    new = {
        "step": old["step"],
        "tables": old["tables"],
        "results": old["results"],
        "recent_return": old["recent_return"],
        "weights": old["agent"]["weights"],
        "tracked": {},
        "inexact_reasons": [],
        "end_reason": None,
    }
    collector = old.get("collector")
    if not collector:  # agent=rllib had none.
        return new

    layout = dict(old["replay"]["layout"])
    layout["envs"] = layout.pop("lanes")
    replay = old["replay"] | {"layout": layout}
    replay["envs"] = replay.pop("lanes")
    new["replay"] = replay
    new["envs"] = {"begun": collector["begun"], "episodes": collector["episodes"]}
    new["inexact_reasons"] = collector["inexact_reasons"]
    new["tracked"] = {
        "agent": {KIND: "object", "state": old["agent"]},
        "chosen": {"actions": collector["chosen"], "columns": {}},
    }
    return new


def _from_2(state: State) -> State:
    """Fills in what is absent. Format 2 gained keys over time, so a checkpoint may have any of them."""
    _fill_job(state)
    if "envs" in state:
        state.setdefault("statistics", {})
        _fill_envs(state["envs"])
    if "replay" in state:
        state.setdefault("sampler", None)
        if "logs" in state["replay"]:  # A replay of format 1 has none, and a reader of its own.
            state["replay"].setdefault("has_idle", False)
    if "found" not in state:
        state["found"] = _take_own_attributes(state["tracked"])
    for node in list(_dicts_in(state["tracked"].get("agent"))):
        if node.keys() >= BUILT_IN_AGENT_KEYS:
            _fill_built_in_agent(node)
        if node.keys() >= {"factor", "_peak", "_seen"}:
            _fill_scale(node)
    return state


def _from_3(state: State) -> State:
    """Adds the saved states of long episodes, of which an older run has none and takes none.

    Updates in torch were not compiled then, and stay so.
    """
    for node in list(_dicts_in(state["tracked"].get("agent"))):
        if node.keys() >= BUILT_IN_AGENT_KEYS:
            refusals = dict.fromkeys(("learning", "acting"), "the run began so")
            node["traces"] = {"refusals": refusals, "histories": {}}
    pool = state.get("envs", {})
    if "episodes" in pool:
        pool["saving"] = {"every_steps": 0, "has_passed": False, "problem": None}
        for episode in pool["episodes"]:
            episode["base"] = None
            episode["candidate"] = None
    return state


def _fill_job(state: State) -> None:
    state.setdefault("total_steps", None)  # Unknown, which counts as changed.
    state.setdefault("unbounded", [])
    state.setdefault("convolves", any(array.ndim > 2 for array in state["weights"].values()))
    state.setdefault("gradients", {})
    state.setdefault("streams", None)  # The global random streams then stay as they were seeded.
    state["results"].setdefault("longest_episode", 0)
    for table in state["tables"].values():
        table.setdefault("columns", None)  # Each number of columns is then tried.


def _fill_envs(pool: State) -> None:
    if "tapes" in pool:  # These are vector envs.
        pool.setdefault("reached", {})
        return
    pool.setdefault("past", 0)
    pool.setdefault("harmless", [])
    for episode in pool["episodes"]:
        episode.setdefault("number", 0)
        episode.setdefault("calls", [])


def _fill_built_in_agent(agent: State) -> None:
    agent.setdefault("behind", {})
    agent.setdefault("attributes", {})
    agent.setdefault("buffers", [])
    agent.setdefault("frozen", [])
    agent.setdefault("noise", {})
    if "sampler" in agent:  # This is DQN, SAC or TD3.
        agent.setdefault("drawn", np.empty(0, np.int64))
    else:
        agent.setdefault("rollout", None)


def _fill_scale(scale: State) -> None:
    """Gives a range to a picture's scale that knew only its largest value."""
    scale["offset"] = 0.0
    scale["range"] = [0.0, scale.pop("_peak")]
    scale["seen"] = scale.pop("_seen")


def _take_own_attributes(tracked: State) -> State:
    """Returns `found`, made of the attributes of a user's module and learner that the agent itself kept."""
    agent = tracked.get("agent")
    own = agent.get("state") if isinstance(agent, dict) else None
    changed = {}
    if isinstance(own, dict) and "targets" in own:
        for inner_path, tree in own.pop("own_attributes", {}).items():
            for node in _dicts_in(tree):
                if _kind_of(node) == "same":
                    node["as"] = node["as"].replace(OWN_ATTRIBUTES, "agent.", 1)
            path = f"agent.{inner_path}"
            owner, _, name = path.rpartition(".")
            changed[path] = {"owner": owner, "name": name, "shared": False, "value": tree}
    return {"changed": changed, "numbers": {}}


def _rename_classes(tree: Any) -> None:
    """Gives today's name to each class and function of the harness that the tree names."""
    for node in _dicts_in(tree):
        kind = _kind_of(node)
        key = "name" if kind == "code" else "type"
        if kind and isinstance(node.get(key), str):
            node[key] = renames.today(node[key])


def _kind_of(node: State) -> str | None:
    kind = node.get(KIND)
    return kind if isinstance(kind, str) else None


def _dicts_in(tree: Any) -> Iterator[State]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
            waiting.extend(node.values())
        elif isinstance(node, list | tuple):
            waiting.extend(node)

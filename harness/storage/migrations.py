"""What earlier formats stored, in today's form. It is done at every read, and no file is rewritten."""

from typing import Any

from harness.util.trees import State

OWN_ATTRIBUTES = "agent.own_attributes."


def checkpoint(state: State, stored_format: int) -> State:
    if stored_format == 1:
        state = _from_1(state)
    return state if "found" in state else _with_found(state)


def _with_found(old: State) -> State:
    """Before `found`, a built-in agent itself kept the attributes of a user's module and learner."""
    agent = old.get("tracked", {}).get("agent")
    own = agent.get("state") if isinstance(agent, dict) else None
    attributes = own.pop("own_attributes", {}) if isinstance(own, dict) and "targets" in own else {}
    changed = {}
    for path, tree in attributes.items():
        owner, _, name = f"agent.{path}".rpartition(".")
        changed[f"agent.{path}"] = {"owner": owner, "name": name, "shared": False, "value": _moved(tree)}
    return old | {"found": {"changed": changed, "numbers": {}}}


def _moved(tree: Any) -> Any:
    """Points the references among those attributes to their new paths."""
    if isinstance(tree, list | tuple):
        return type(tree)(map(_moved, tree))
    if not isinstance(tree, dict):
        return tree
    if tree.get("$kind") == "same":
        return tree | {"as": tree["as"].replace(OWN_ATTRIBUTES, "agent.", 1)}
    return {key: _moved(value) for key, value in tree.items()}


def _from_1(old: State) -> State:
    """Format 1 had one agent and its collector, where format 2 has whatever a job tracks."""
    new = {name: old[name] for name in ("step", "tables", "results", "recent_return")}
    new |= {"weights": old["agent"]["weights"], "tracked": {}, "inexact_reasons": [], "end_reason": None}
    if collector := old.get("collector"):  # agent=rllib had none.
        replay, layout = dict(old["replay"]), dict(old["replay"]["layout"])
        replay["envs"], layout["envs"] = replay.pop("lanes"), layout.pop("lanes")
        new["replay"] = replay | {"layout": layout}
        new["envs"] = {name: collector[name] for name in ("begun", "episodes")}
        new["inexact_reasons"] = collector["inexact_reasons"]
        agent = {"$kind": "object", "state": old["agent"]}
        new["tracked"] = {"agent": agent, "chosen": {"actions": collector["chosen"], "columns": {}}}
    return new

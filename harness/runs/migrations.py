"""What earlier formats stored, in today's form. It is done at every read, and no file is rewritten."""

from harness.trees import State


def checkpoint(state: State, stored_format: int) -> State:
    return _from_1(state) if stored_format == 1 else state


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

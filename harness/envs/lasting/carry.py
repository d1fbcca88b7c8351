"""Reads and builds a carry: the state of an env that outlives an episode, in its stored form."""

from typing import Any

from harness.util.trees import State

# The parts of a carry: what each get_state gave, what Gymnasium's wrappers keep, and what `found.py` found.
LAYERS = "$layers"
STATISTICS = "$statistics"
FOUND = "$found"


def statistics(carry: Any) -> State:
    """Returns what Gymnasium's normalizers have learned, without which a policy sees other inputs."""
    return carry[STATISTICS] if is_layered(carry) else {}


def with_statistics(carry: Any, learned: State) -> Any:
    if is_layered(carry):
        return carry | {STATISTICS: carry[STATISTICS] | learned}
    if not learned:
        return carry
    return {LAYERS: own_states(carry), STATISTICS: learned}


def own_states(carry: Any) -> list[Any]:
    """Returns what the get_state of each layer gave."""
    if is_layered(carry):
        return carry[LAYERS]
    return [] if carry is None else [carry]


def found_in(carry: Any) -> Any:
    return carry.get(FOUND) if is_layered(carry) else None


def with_found(carry: Any, found: Any) -> Any:
    """Returns the carry with this found state. With None, it leaves an env's attributes as they are."""
    if not is_layered(carry):
        if found is None:
            return carry
        return {LAYERS: own_states(carry), STATISTICS: {}, FOUND: found}
    if found is None and FOUND not in carry:
        return carry
    return carry | {FOUND: found}


def without_statistics(carry: Any) -> Any:
    """Returns the env's own lasting state, or None if it has none."""
    if not is_layered(carry):
        return carry
    own = {name: part for name, part in carry.items() if name != STATISTICS}
    return own if any(own.values()) else None


def of_saved_pool(saved: State) -> Any:
    """Returns what `EnvPool.lasting_state` gave when the pool was saved."""
    if "episodes" in saved:
        return saved["episodes"][0]["carry"]
    return {LAYERS: [], STATISTICS: saved["moments"]} | saved["reached"]


def is_layered(carry: Any) -> bool:
    return isinstance(carry, dict) and LAYERS in carry

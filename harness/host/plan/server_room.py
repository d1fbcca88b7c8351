"""What a plan says and decides about env.server: room for the runners' servers, and for evaluation's."""

from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import arithmetic
from harness.host.plan.arithmetic import Plan
from harness.host.plan.footprint import Footprint, refuse_callbacks_on_evaluation
from harness.util.units import GIB, MIB, exact_bytes, round_up, show_bytes

COMPANY_BYTES = GIB  # the least that a trainer and its sidecars could do with
ADVICE_UNIT_BYTES = 256 * MIB
NO_EVALUATION = "There is no evaluation during training, since"
OPEN_IN_APPTAINER = "Under Apptainer, the server and its client share this machine's network."


def check(config: Config, memory_bytes: int) -> None:
    """Refuses, before any probe, a budget that the runners' servers alone would use up."""
    server = config.env.own_server
    if not server or memory_bytes >= config.servers_bytes + COMPANY_BYTES:
        return
    each = f" for each of {config.train.hosts} runners" if config.train.hosts > 1 else ""
    raise Refused(
        f"budget.memory={exact_bytes(memory_bytes)} leaves too little beside env.server.memory="
        f"{exact_bytes(server.memory)}{each}. Set budget.memory={exact_bytes(config.servers_bytes + 4 * GIB)}"
        ", or lower env.server.memory."
    )


def require_our_envs(config: Config, found: Footprint) -> None:
    if config.env.own_server and not found.spec:
        raise Refused(
            "env.server.command is for run.envs(), and the script makes its own envs. Have it call "
            "run.envs(), or start the server in the script."
        )


def settled(config: Config, found: Footprint, memory_bytes: int) -> Config:
    """Returns the config with env.server.evaluation=auto decided: true if one more server has room."""
    server = config.env.own_server
    if not (server and config.evaluates_apart and server.evaluation is None):
        return config
    without = _with_evaluation(config, wanted=False)
    plan = arithmetic.compute(without, found, memory_bytes)
    if memory_bytes >= _needed_bytes(plan):
        return _with_evaluation(config, wanted=True)
    refuse_callbacks_on_evaluation(config, f"those need a server of their own. {_remedy(plan).rstrip('.')}")
    return without


def warnings(config: Config, plan: Plan, runtime_kind: str) -> list[str]:
    server = config.env.server
    if not server:
        return []
    found = []
    if config.env.own_server and runtime_kind == "apptainer":
        found.append(OPEN_IN_APPTAINER)
    if config.eval_every_steps or not config.eval.every_steps or config.agent.own_loop:
        return found
    if not (server.shared or server.could_serve_evaluation(config.train.hosts)):
        way = "Add one to env.server.address" if server.address else "Put {port} in env.server.command"
        found.append(f"{NO_EVALUATION} that needs a server of its own. {way}.")
    elif server.shared or server.address or _needed_bytes(plan) <= plan.memory_bytes:
        found.append(f"{NO_EVALUATION} env.server.evaluation is false.")
    else:
        found.append(f"{NO_EVALUATION} the budget has no room for its server. {_remedy(plan)}")
    return found


def _with_evaluation(config: Config, *, wanted: bool) -> Config:
    assert config.env.server
    return config.but(env={"server": config.env.server.model_copy(update={"evaluation": wanted})})


def _pair_bytes(plan: Plan) -> int:
    """Returns the caps of one server and its client."""
    return plan.server_bytes + plan.caps.sim_bytes


def _free_bytes(plan: Plan) -> int:
    """Returns what the plan has left once the whole replay is in memory. It may be negative."""
    transitions = max(plan.transitions_held, min(arithmetic.MIN_CAPACITY, plan.replay_capacity))
    return plan.replay_room_bytes - transitions * plan.bytes_per_transition


def _needed_bytes(plan: Plan) -> int:
    """Returns the budget that would add a server for evaluation to a plan with none."""
    return plan.memory_bytes - _free_bytes(plan) + _pair_bytes(plan)


def _remedy(plan: Plan) -> str:
    """Returns the settings that add that server. A larger budget alone might go to a larger replay."""
    sizes = (
        f"One takes {show_bytes(_pair_bytes(plan))} with its client, and the replay leaves "
        f"{show_bytes(max(0, _free_bytes(plan)))}."
    )
    budget = exact_bytes(round_up(_needed_bytes(plan), ADVICE_UNIT_BYTES))
    return (
        f"{sizes} For one, set budget.memory={budget} replay.capacity={plan.replay_capacity} "
        "env.server.evaluation=true."
    )

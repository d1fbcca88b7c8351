"""The one place that decides whether an agent's updates are laid out by hand, traced, or in torch.

The host must know the first before any agent is made, and without torch. So all that the config alone tells
is in the pure function `why_not_compiled`, which `Config.is_compiled` calls too. The two differ only for a
user's subclass and for a run from before `agent.compiled`: the host counts on neither being laid out by hand,
and here either may turn out to be.
"""

from inspect import isfunction, ismethod

from harness.agents.updates.base import AgentParts, TorchUpdates, Updates
from harness.agents.updates.compiled import CompiledUpdates
from harness.agents.updates.traces import Traces
from harness.config.agents import BuiltInConfig, OffPolicyConfig, why_not_compiled
from harness.config.schema import Config
from harness.errors import Refused
from harness.worker import provenance


class Choice:
    """The agent is asked twice: when our own code has made it, and once a subclass has had its say."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._parts_as_made: list[object] = []

    def note_parts(self, agent: AgentParts) -> None:
        """Remembers the networks, the loss and the optimizers that the kernels are written for."""
        self._parts_as_made = _parts(agent)

    def make_updates(
        self, agent: AgentParts, in_torch: type[TorchUpdates], compiled: type[CompiledUpdates] | None
    ) -> Updates:
        """Returns compiled updates where they can be had and are not turned off, and else those in torch."""
        reason = self._why_not_compiled(agent)
        if compiled and not reason:
            provenance.ARITHMETIC_CHANGES.add("compiled updates")
            return compiled(agent)
        reason = reason or f"{type(agent).__name__} has no compiled updates"
        if self._config.is_compiled:  # The host and the loop have counted on it.
            raise Refused(f"The updates cannot be compiled, since {reason}. Set agent.compiled=false.")
        return in_torch(agent)

    def make_traces(self, settings: BuiltInConfig, key: str) -> Traces:
        """Returns what runs the agent's functions in torch. `key` names its setting `compiled`."""
        reason = why_not_traced(settings)
        if reason and settings.compiled is True:
            raise Refused(f"The updates cannot be compiled, since {reason}. Set {key}=auto.")
        return Traces(
            reason, key if settings.compiled is True else None, is_on_gpu=bool(self._config.budget.gpus)
        )

    def _why_not_compiled(self, agent: AgentParts) -> str | None:
        reason = why_not_compiled(agent.settings, self._config.budget.gpus)
        if reason:
            return reason
        if agent.settings.compiled is None and _can_keep_its_arithmetic(agent):
            return "the run began so"
        if _parts(agent) != self._parts_as_made:
            return f"{type(agent).__name__} has changed its networks, loss or optimizers"
        return None


def why_not_traced(settings: BuiltInConfig) -> str | None:
    """Returns what keeps the updates in torch from the compiler, or None."""
    if settings.compiled is False:
        return "agent.compiled is false"
    if settings.compiled is None:
        return "the run began so"
    return None


def _can_keep_its_arithmetic(agent: AgentParts) -> bool:
    """Says whether a run from before `agent.compiled` began in torch.

    Off-policy agents on a vector had updates of their own then, which the compiled ones have replaced.
    """
    return not (agent.features.is_one_vector and isinstance(agent.settings, OffPolicyConfig))


def _parts(agent: AgentParts) -> list[object]:
    """Returns all that the kernels would not follow a change in."""
    networks = list(agent.module.modules())
    hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in networks]
    patched_methods = []
    for owner in (*networks, agent.loss.learner):
        patched_methods += [name for name, part in vars(owner).items() if isfunction(part) or ismethod(part)]
    parameters = [id(each) for each in agent.module.parameters()]
    optimizers = list(agent.optimizers.values())
    return [agent.loss, agent.loss.learner, optimizers, networks, hooks, patched_methods, parameters]

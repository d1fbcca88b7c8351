"""An RLlib Learner, used for its module and its loss. `Learner.update` costs more than a whole step here."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

from harness.agents import connectors
from harness.compiler.primitives import is_tracing
from harness.config.agents import BuiltInConfig
from harness.config.frozen import flatten
from harness.envs.code import find
from harness.errors import Refused
from harness.job.metrics import name_problem

RLLIB_NAMES = {"gelu": "GELU", "leaky_relu": "LeakyReLU"}  # of the activations that it spells otherwise


class Logged(dict[str, Any]):
    """Takes the place of a Learner's metrics logger, and keeps only the latest of each value."""

    def __init__(self) -> None:
        self.users: dict[str, Any] = {}  # what a user's own Learner has logged

    def log_value(self, key: Any, value: Any, **_: Any) -> None:
        self._keep({key[-1] if isinstance(key, tuple) else key: value})

    def log_dict(self, values: dict[str, Any], **_: Any) -> None:
        self._keep(values)

    def _keep(self, values: dict[str, Any]) -> None:
        self.update(values)
        logging_module = sys._getframe(2).f_globals["__name__"]
        if not logging_module.startswith(("ray.", "harness.")):
            self.users |= flatten(values)


class Loss:
    """Builds an RLlib Learner with its module. Call it for the loss of a batch."""

    def __init__(self, config: Any, observation_space: Any, action_space: Any, device: torch.device) -> None:
        class WithoutOptimizers(config.learner_class):
            # RLlib would ask a running Ray which GPU to use.
            _device = property(lambda _: device, lambda *_: None)

            def configure_optimizers(self) -> None:
                """Makes none, since harness.agents.adam takes the steps."""

        self.logged = Logged()
        self.spaces = {DEFAULT_MODULE_ID: (observation_space, action_space)}
        self.config = config
        lean = config.copy(copy_frozen=False).learners(learner_class=WithoutOptimizers)
        with connectors.built_quickly():
            self.learner = lean.build_learner(spaces=self.spaces)
        self.learner.metrics = self.logged
        self.module = self.learner.module[DEFAULT_MODULE_ID]
        if self.module.is_stateful():
            raise Refused(
                "agent.module has a state of its own, which only agent=rllib can train. For an LSTM or a "
                "GRU after the default encoder, use agent=ppo with agent.recurrent."
            )
        # The tensors of the online networks, and those of their targets.
        self._pairs: tuple[list[torch.Tensor], list[torch.Tensor]] | None = None

    def __call__(self, batch: dict[str, Any], outputs: dict[str, Any]) -> torch.Tensor:
        return self.learner.compute_loss_for_module(
            module_id=DEFAULT_MODULE_ID, config=self.config, batch=batch, fwd_out=outputs
        )

    def numbers(self, **names: str) -> dict[str, float]:
        """Returns what the last loss logged, given as our_name="RLlib's". A user's loss may log less."""
        return {ours: self.logged[theirs].item() for ours, theirs in names.items() if theirs in self.logged}

    def users_numbers(self, taken: tuple[str, ...]) -> dict[str, float]:
        """Returns the mean of each value that a user's Learner has logged since the last call.

        A name that is `taken`, or that a column cannot have, gets a prefix.
        """
        found = {}
        for name, value in self.logged.users.items():
            column = name
            if name in (*taken, "return", "eval_return") or name_problem(name):
                column = f"learner/{name!r:.100}".replace("'", "")
            with suppress(RuntimeError, TypeError, ValueError):  # Not all values have a mean.
                found[column] = torch.as_tensor(value).double().mean().item()
        self.logged.users.clear()
        return found

    def forget(self) -> None:
        """Drops the tensors that the last loss has left behind, which a program would have to make anew."""
        self.logged.clear()
        if hasattr(self.learner, "_temp_losses"):  # SAC's has them.
            self.learner._temp_losses.clear()

    def target_names(self) -> set[str]:
        """Returns the names in the module's `state_dict` that only a target network has."""
        if not isinstance(self.module, TargetNetworkAPI):
            return set()
        online_ids: set[int] = set()
        target_ids: set[int] = set()
        for online, target in self.module.get_target_network_pairs():
            online_ids.update(map(id, online.state_dict(keep_vars=True).values()))
            target_ids.update(map(id, target.state_dict(keep_vars=True).values()))
        target_ids -= online_ids
        tensors = self.module.state_dict(keep_vars=True)
        return {name for name, tensor in tensors.items() if id(tensor) in target_ids}

    @torch.no_grad()
    def move_targets(self, tau: float = 1.0) -> None:
        """Moves each target network by this share of the way to its online one."""
        pairs = self._pairs
        if not pairs:
            online_networks, target_networks = zip(*self.module.get_target_network_pairs(), strict=True)
            pairs = _float_tensors(online_networks), _float_tensors(target_networks)
        online, target = pairs
        if is_tracing():  # Only so can a program follow a share that changes.
            for follower, leader in zip(target, online, strict=True):
                follower.lerp_(leader, tau)
        else:
            self._pairs = pairs
            torch._foreach_lerp_(target, online, tau)


def _float_tensors(networks: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    tensors = [tensor for network in networks for tensor in network.state_dict().values()]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def with_networks(config: Any, catalog: type, settings: BuiltInConfig, **model: Any) -> Any:
    """Gives an RLlib config the networks, and the user's own classes, that an agent's settings name."""
    model |= {
        "fcnet_hiddens": settings.hidden,
        "fcnet_activation": RLLIB_NAMES.get(settings.activation, settings.activation),
        "head_fcnet_hiddens": settings.head_hidden,
    }
    if settings.head_hidden:
        model["head_fcnet_activation"] = RLLIB_NAMES.get(settings.head_activation, settings.head_activation)
    critic_hidden = getattr(settings, "critic_hidden", None)
    if critic_hidden:
        model["critic_hiddens"] = critic_hidden
    if settings.layer_norm:
        model["layer_norm"] = True
    model |= {"conv_filters": settings.conv, "conv_hidden": settings.conv_hidden, **settings.model}
    module = _subclass("agent.module", settings.module, RLModule)
    config = config.rl_module(rl_module_spec=RLModuleSpec(module, catalog_class=catalog), model_config=model)
    learner = _subclass("agent.learner", settings.learner, config.learner_class)
    if learner:
        config = config.learners(learner_class=learner)
    return config.training(gamma=settings.gamma)


def _subclass(key: str, name: str | None, base: type) -> type | None:
    """Returns the class that this setting names, if it names one."""
    if not name:
        return None
    found = find(key, name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise Refused(f"{key}={name} must be a subclass of {base.__module__}.{base.__name__}.")
    return found

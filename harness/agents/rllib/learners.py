"""What RLlib's checkpoint leaves out of a learner: SAC's temperature, PPO's KL coefficient, schedules,
the counters of target updates, and the attributes of a user's subclass. Nothing is pickled.

The functions here run wherever a learner lives, which with `num_learners` is another process.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.rllib.utils.lambda_defaultdict import LambdaDefaultDict
from ray.rllib.utils.schedules.scheduler import Scheduler

from harness.job import foreign
from harness.util.trees import State

# RLlib's checkpoint has these, or a new learner makes them for itself, or they last for one update.
NOT_SAVED = frozenset(
    """
    config iterator metrics _agg_event _compiled_update_initialized _device _gpu_loader_in_queue
    _gpu_loader_threads _is_built _learner_connector _learner_index _learner_state _learner_state_lock
    _learner_state_queue _learner_thread _learner_thread_in_queue _learner_thread_out_queue
    _lr_scheduler_classes _model_io_lock _module _module_obj _module_optimizers _module_spec _named_optimizers
    _node _num_updates _num_updates_lock _optimizer_name_to_module _optimizer_parameters _params
    _placement_group _possibly_compiled_update _rank _submitted_updates _temp_losses _torch_compile_cfg
    _torch_compile_complete_update _torch_compile_forward_train _update_kwargs _weights_seq_no
    """.split()  # noqa: SIM905
)
MONITORING_PREFIX = "_metrics_"


class SavedLearners:
    """Saves the learners' attributes. Give it to `run.track`.

    Make it before RLlib's checkpoint is loaded, as it may set learning rates.
    """

    def __init__(self, learners: Any, report_loss: Callable[[str], None]) -> None:
        self._learners = learners
        self._report_loss = report_loss
        self._on_each(_make_lr_schedulers)

    def state_dict(self) -> State:
        # All learners take the same updates, and RLlib too saves only the first.
        state, lost = self._on_each(_captured)[0]
        self._report(lost)
        return state

    def load_state_dict(self, state: State) -> None:
        self._report(self._on_each(partial(_restore, state=state))[0])

    def _report(self, lost: list[str]) -> None:
        for path in lost:
            self._report_loss(foreign.loss_of(path))

    def _on_each(self, function: Callable[[Any], Any]) -> list[Any]:
        answers = [each.get() for each in self._learners.foreach_learner(function)]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers


def _make_lr_schedulers(learner: Any) -> None:
    """Makes torch's schedulers now. RLlib would in the first update, too late to restore them."""
    classes = getattr(learner, "_lr_scheduler_classes", None)
    if not classes:
        return
    for module_id, names in learner._module_optimizers.items():
        kinds = classes[module_id] if isinstance(classes, dict) else classes
        learner._lr_schedulers[module_id] = {
            name: [kind(learner._named_optimizers[name]) for kind in kinds] for name in names
        }


def _captured(learner: Any) -> tuple[State, list[str]]:
    return foreign.capture(type(learner).__name__, _attributes(learner))


def _restore(learner: Any, state: State) -> list[str]:
    def put(name: str, value: Any) -> None:
        live = getattr(learner, name, None)
        if isinstance(live, defaultdict):
            live.update(_without_schedulers(live, value))
        elif name != "_optimizer_lr_schedules":  # Its tensors were restored in place.
            setattr(learner, name, value)

    return foreign.restore(type(learner).__name__, _attributes(learner), state, put)


def _attributes(learner: Any) -> dict[str, Any]:
    return {
        name: _plain(learner, name, value)
        for name, value in list(vars(learner).items())
        if name not in NOT_SAVED and not name.startswith(MONITORING_PREFIX)
    }


def _plain(learner: Any, name: str, value: Any) -> Any:
    """Returns the attribute in a form that can be tracked, with the learner's own tensors in it."""
    if name == "_optimizer_lr_schedules":
        return [scheduler.get_current_value() for scheduler in value.values()]
    if not isinstance(value, defaultdict):
        return value
    if isinstance(value, LambdaDefaultDict) or name == "_grad_scalers":
        for module_id in learner.module.keys():  # noqa: SIM118
            value[module_id]  # RLlib makes a module's entry at its first use.
    return {
        key: each.get_current_value() if isinstance(each, Scheduler) else each for key, each in value.items()
    }


def _without_schedulers(live: dict[Any, Any], restored: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the restored entries but for the schedulers, whose values were restored in place."""
    return {key: each for key, each in restored.items() if not isinstance(live.get(key), Scheduler)}

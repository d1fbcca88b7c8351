"""Any RLlib algorithm, run by RLlib's own `train()`, with the user's settings passed through."""

import io
import json
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tree
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils import force_list
from ray.tune.registry import register_env

from harness.agents.encoders import fitted_layers
from harness.agents.rllib import monitors
from harness.agents.rllib.buffer import SavedBuffer
from harness.agents.rllib.envs import SIDES_OF_RLLIB, Maker
from harness.agents.rllib.learners import SavedLearners
from harness.agents.rllib.settings import apply_settings, is_rllibs
from harness.config import defaults
from harness.config.agents import RllibConfig
from harness.config.schema import Config
from harness.envs.code import find
from harness.errors import Refused
from harness.job import Job
from harness.storage import arrays
from harness.util import seeds, trees
from harness.util.trees import State

ALGORITHMS = ("APPO", "DQN", "IMPALA", "PPO", "SAC")
METRICS = ("total_loss", "policy_loss", "vf_loss", "qf_loss", "qf_mean", "entropy", "eval_return")
EPISODES = "harness_episodes"
# Beside RLlib's files in its archive: the lasting state of each env.
ENV_STATES = "envs.json"
ENV_ARRAYS = "envs.safetensors"
# RLlib's buffers are Python objects on the heap: what a transition costs, over its observation's bytes.
BUFFER_FACTOR = 1.25
BUFFER_OVERHEAD_BYTES = 700


class RllibAlgorithm:
    """Builds, trains, plays and saves one of RLlib's algorithms. It needs a running Ray."""

    def __init__(self, config: Config, scratch: Path, step: int = 0) -> None:
        assert isinstance(config.agent, RllibConfig)
        self._folder = scratch / "c"
        self._trained_state: Any = None  # of the first env, in the checkpoint that was loaded
        self._needs_new_env = False
        rllib = _algorithm(config.agent.algorithm).get_default_config().environment("harness")
        rllib.env_runners(num_env_runners=config.train.runners, num_envs_per_env_runner=config.train.envs)
        # In this process: a remote learner is a second copy of torch.
        rllib.learners(num_learners=0, num_gpus_per_learner=config.budget.gpus)
        rllib.reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
        # A restart must not play the first episodes again.
        rllib.debugging(seed=seeds.derive(config.seed, seeds.Stream.EPISODES, step) // 2, log_sys_usage=False)
        self.has_buffer = "capacity" in (getattr(rllib, "replay_buffer_config", None) or {})
        if self.has_buffer:
            rllib.replay_buffer_config = rllib.replay_buffer_config | {"capacity": config.capacity}
        has_own_networks = _has_own_networks(rllib, config.agent.config)
        has_own_filters = "conv_filters" in str(config.agent.config.get("model_config"))
        self._maker = Maker(config.env, scratch / "env-fault", has_own_networks, has_own_filters)
        register_env("harness", self._maker)
        try:
            apply_settings(rllib, config.agent, is_resumed=step > 0)
            rllib.callbacks(
                on_episode_end=[_log_episode, *force_list(rllib.callbacks_on_episode_end)],
                on_evaluate_start=[_begin_evaluation, *force_list(rllib.callbacks_on_evaluate_start)],
            )
            with self._naming_faults():
                with closing(self._maker(None)) as env:
                    _suit(rllib, env, config.agent.config)
                    self.time_limit: int | None = env.time_limit
                    if config.env.action_mask is None:
                        _require_no_ignored_mask(env)
                self._algorithm = rllib.build_algo()
        except (AssertionError, TypeError, ValueError) as error:
            raise Refused(f"RLlib refuses this {config.agent.algorithm}: {error!s:.800}") from error

    def track(self, run: Job) -> None:
        """Keeps all of the algorithm in the run's checkpoints, and restores it after a restart."""
        learners = SavedLearners(self._algorithm.learner_group, run.inexact)
        run.track_archive(self.save, self.load)
        run.track(learner=learners)
        if self.has_buffer:
            buffer = self._algorithm.local_replay_buffer
            self._saved_buffer = SavedBuffer(buffer, self._algorithm.config, run.inexact)
            run.track(buffer=self._saved_buffer)
        run.define_weights(self.weights)

    def buffer_footprint(self) -> dict[str, int]:
        """Returns what the plan must know of the replay buffer. Call it when that has some episodes."""
        if not self.has_buffer:
            return {}
        space = self._algorithm.env_runner_group.get_spaces()["__env_single__"][0]
        observation_bytes = sum(np.asarray(leaf).nbytes for leaf in tree.flatten(space.sample()))
        found = self._saved_buffer.measure()
        heap_bytes = int(BUFFER_FACTOR * observation_bytes) + BUFFER_OVERHEAD_BYTES
        found["heap_bytes_each"] = heap_bytes + found.pop("saving_bytes_each")
        return found

    def learn_at_once(self) -> None:
        """Brings the first update and any evaluation forward, since the probe must see them."""
        self._algorithm.config._is_frozen = False
        self._algorithm.config.num_steps_sampled_before_learning_starts = 0
        self._algorithm.config.evaluation_interval = 1 if self._algorithm.config.evaluation_interval else None

    def iterate(self) -> tuple[int, list[tuple[float, int]], dict[str, float]]:
        """Trains for one iteration. Returns the step reached, the episodes that ended, and mean metrics."""
        with self._naming_faults():
            result = self._algorithm.train()
        modules = list(result.get("learners", {}).values())
        found = {name: [float(module[name]) for module in modules if name in module] for name in METRICS}
        evaluated = _episodes(result.get("evaluation", {}).get("env_runners", {}))
        found["eval_return"] = [score for score, _ in evaluated]
        metrics = {}
        for name, values in found.items():
            if values and np.isfinite(values).all():
                metrics[name] = float(np.mean(values))
        runners = result.get("env_runners", {})
        return int(runners.get("num_env_steps_sampled_lifetime", 0)), _episodes(runners), metrics

    def weights(self) -> State:
        modules = self._algorithm.learner_group.get_weights()
        return {
            f"{module}.{name}": np.asarray(array)
            for module in modules
            for name, array in modules[module].items()
        }

    def start_from(self, weights: State) -> None:
        their_shapes = {name: array.shape for name, array in weights.items()}
        our_shapes = {name: array.shape for name, array in self.weights().items()}
        for name in sorted(their_shapes | our_shapes):
            theirs = their_shapes.get(name, "absent")
            ours = our_shapes.get(name, "absent")
            if theirs != ours:
                raise Refused(
                    f"The weights of train.init_from do not fit: {name} is {theirs} there and {ours} here. "
                    "Use a run of agent=rllib with the same algorithm, policies, networks and spaces."
                )
        learners = self._algorithm.learner_group
        modules = learners.get_weights()
        learners.set_weights(
            {module: {name: weights[f"{module}.{name}"] for name in modules[module]} for module in modules}
        )
        self._algorithm.env_runner_group.sync_weights(
            from_worker_or_learner_group=learners, inference_only=True
        )

    def play(
        self, seed: int, max_steps: int | None, *, carry: bool = True, beat: Callable[[], None] = lambda: None
    ) -> tuple[list[float], bool]:
        """Plays one greedy episode, through RLlib's own connectors, for at most `max_steps`.

        Returns the env's own reward at each step, added up over its agents, and whether the env itself ended
        the episode. With `carry` the env has the lasting state that training reached, and else a new env's.
        """
        runner = self._algorithm.env_runner
        with self._naming_faults():
            if self._needs_new_env or not carry:
                runner.make_env()
            self._needs_new_env = True  # if this episode fails
            monitors.ask(runner.env, "evaluate", self._trained_state if carry else None, max_steps)
            runner._seed = seed
            runner._needs_initial_reset = True
            # A step at a time, or else RLlib would keep every observation of a long episode.
            while not any(each.is_done for each in runner.sample(num_timesteps=1, explore=False)):
                runner._ongoing_episodes_for_metrics.clear()
                beat()
            runner._done_episodes_for_metrics.clear()
        self._needs_new_env = False
        return monitors.ask(runner.env, "played")[0]

    def save(self) -> bytes:
        """Returns RLlib's checkpoint as one zip file, since its paths are too long for a run folder."""
        self._algorithm.save_to_path(self._folder)
        skeleton, parts = trees.split(monitors.lasting_states(self._algorithm.env_runner_group))
        (self._folder / ENV_STATES).write_text(json.dumps(skeleton), "utf-8")
        arrays.write(self._folder / ENV_ARRAYS, parts)
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for path in sorted(self._folder.rglob("*")):
                archive.write(path, path.relative_to(self._folder))
        shutil.rmtree(self._folder)
        return content.getvalue()

    def load(self, content: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.extractall(self._folder)
        self._algorithm.restore_from_path(self._folder)
        if (self._folder / ENV_STATES).exists():  # An older checkpoint has only RLlib's files.
            skeleton = json.loads((self._folder / ENV_STATES).read_text("utf-8"))
            states = trees.join(skeleton, arrays.read(self._folder / ENV_ARRAYS))
            monitors.set_lasting_states(self._algorithm.env_runner_group, states)
            self._trained_state = states[0] if states else None
        shutil.rmtree(self._folder)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._maker.raise_any_fault()


def _algorithm(name: str) -> Any:
    if name.upper() in ALGORITHMS:
        name = f"ray.rllib.algorithms.{name.lower()}:{name.upper()}"
    elif "." not in name and ":" not in name:
        raise Refused(f"agent.algorithm={name} is not one of {', '.join(ALGORITHMS)}, nor module:Class.")
    found = find("agent.algorithm", name)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise Refused(f"agent.algorithm={name} must be a subclass of RLlib's Algorithm.")
    return found


def _log_episode(
    *, episode: Any, prev_episode_chunks: Any, env: Any, env_index: int, metrics_logger: Any, **_: Any
) -> None:
    score = monitors.ask(env, "score")[env_index]
    length = sum(map(len, [*prev_episode_chunks, episode]))
    # As text, since RLlib takes a pair apart when it merges its runners' series.
    metrics_logger.log_value(EPISODES, f"{score} {length}", reduce="item_series")


def _episodes(results: dict[str, Any]) -> list[tuple[float, int]]:
    """Returns the score and the length of each episode that `_log_episode` has put in these results."""
    ended = (text.split() for text in np.ravel(results.get(EPISODES, ())))
    return [(float(score), int(length)) for score, length in ended]


def _begin_evaluation(*, algorithm: Any, **_: Any) -> None:
    """Gives the envs of RLlib's own evaluation the lasting state that training has reached."""
    states = monitors.lasting_states(algorithm.env_runner_group)

    def in_runner(runner: Any) -> None:
        if runner.env:
            monitors.ask(runner.env, "evaluate", states[0] if states else None)

    if algorithm.eval_env_runner_group:
        algorithm.eval_env_runner_group.foreach_env_runner(in_runner)


def _require_no_ignored_mask(env: Any) -> None:
    env.reset()  # A mask may come in the info.
    if env.ignores_mask:
        raise Refused(
            "The env gives an action mask, and agent=rllib would play forbidden actions. For one agent, use "
            "agent=ppo or agent=dqn. For several, read the mask from the observation in a module of your "
            "own, in agent.config.rl_module_spec. To play without it, set env.action_mask=false."
        )


def _suit(rllib: Any, env: Any, settings: dict[str, Any]) -> None:
    """Fills in what RLlib has no default for: layers for a picture of any size, and who learns what."""
    spaces_by_agent = getattr(env, "observation_spaces", None) or {}
    if spaces_by_agent:
        _fit_layers(rllib, list(spaces_by_agent.values()), settings)
        _assign_policies(rllib, env, settings)
    elif env.observation_space:
        _fit_layers(rllib, [env.observation_space], settings)


def _fit_layers(rllib: Any, spaces: list[Any], settings: dict[str, Any]) -> None:
    """Gives RLlib's default networks our convolutions, if it has none for one of these pictures."""
    sides = {space.shape[:2] for space in spaces if space.shape and len(space.shape) == 3}
    if sides <= set(SIDES_OF_RLLIB):
        return
    if _has_own_networks(rllib, settings) or rllib.model_config.get("conv_filters"):
        return
    height, width = np.min(list(sides), axis=0).tolist()
    layers = fitted_layers(defaults.of_agent("ppo")["conv"], height, width)
    rllib.rl_module(model_config=settings.get("model_config", {}) | {"conv_filters": layers})


def _assign_policies(rllib: Any, env: Any, settings: dict[str, Any]) -> None:
    """Gives all agents one policy if they have the same spaces, and else one each, unless the user chose."""
    if "policies" in settings or "policy_mapping_fn" in settings or rllib.is_multi_agent:
        return
    agents = list(env.observation_spaces)
    pairs = [(env.observation_spaces[agent], env.action_spaces[agent]) for agent in agents]
    are_alike = all(pair == pairs[0] for pair in pairs)
    policies = {agent: "shared" if are_alike else str(agent) for agent in agents}
    rllib.multi_agent(
        policies=set(policies.values()), policy_mapping_fn=lambda agent, *_, **__: policies[agent]
    )


def _has_own_networks(rllib: Any, settings: dict[str, Any]) -> bool:
    return bool({"rl_module_spec", "env_to_module_connector"} & settings.keys()) or not is_rllibs(rllib)

"""The worker behind `eval RUN` for `agent=rllib`."""

import traceback
from functools import partial
from pathlib import Path

from harness.config import schema
from harness.envs import code
from harness.errors import CannotMakeEnv, HarnessError, Refused
from harness.storage import scoring
from harness.storage.checkpoints import ARCHIVE
from harness.storage.scoring import Episode, Score
from harness.util import closed_ray, seeds
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import EvaluateTask
from harness.worker.roles.rllib import LOGICAL_CPUS


def main(link: Link[EvaluateTask]) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    config = schema.validate(link.task.config)
    config = config.but(train={"envs": 1, "runners": 0}, env={"clip_reward": False})
    closed_ray.start(link.scratch, LOGICAL_CPUS, gpus=config.budget.gpus)
    from harness.agents.rllib.algorithm import RllibAlgorithm

    agent = RllibAlgorithm(config, link.scratch, step=1)
    agent.load(Path(link.task.folder, ARCHIVE).read_bytes())
    horizon_steps = scoring.horizon(scoring.EVAL_HORIZON_STEPS, link.task.longest_episode)
    horizon_steps = max(horizon_steps, agent.time_limit or 0)
    carries = config.eval.env_state != "initial"
    beat = partial(link.heartbeat.beat, Phase.ITERATING)
    errors: list[Exception] = []

    def play(episode: int, max_steps: int | None) -> Episode | None:
        """Plays one episode, and returns None if it fails twice."""
        seed = seeds.of_episode(config.seed, seeds.Stream.TEST, config.eval.seed, episode)
        for _ in range(2):
            beat()
            try:
                rewards, has_ended = agent.play(seed, max_steps or horizon_steps, carry=carries, beat=beat)
            except (CannotMakeEnv, MemoryError, Refused):
                raise
            except Exception as error:
                traceback.print_exception(error)
                errors.append(error)
            else:
                return Episode.of(rewards, has_ended=has_ended)
        return None

    score = Score(config.eval.max_steps).extended(play, config.eval.episodes)
    if not score.returns:
        raise HarnessError("The env failed in every episode that was tried.") from errors[-1]
    failure = f"{errors[-1]!s:.300}" if score.failed_episodes else None
    link.send(messages.Finished(answer={"played": score.played, "failure": failure}))

"""The worker behind `eval RUN`."""

from pathlib import Path

from harness.config import schema
from harness.envs import code
from harness.errors import CannotMakeEnv, HarnessError
from harness.job.collector import open_pool
from harness.storage import scoring
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy
from harness.util import seeds
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import EvaluateTask


def main(link: Link[EvaluateTask]) -> None:
    task = link.task
    code.enter(task.code, link.scratch, task.config["env"])
    config = schema.validate(task.config)
    folder = RunFolder(Path(task.folder))
    pool = open_pool(config, link)
    from harness.rl import agent as agents  # With a GPU only now, while a sidecar starts.
    from harness.rl.evaluation import Evaluator, Filming

    agent = agents.make(config, pool.spec)
    policy = Policy.unpack(folder.start_weights.read_bytes(), "The policy")
    agent.start_from(policy.weights)

    evaluator: Evaluator
    if task.video:
        evaluator = Filming(folder.videos, config, agent, pool, link)
    else:
        evaluator = Evaluator(config, agent, pool, link)
    evaluator.use_env_of(policy)
    evaluator.stream = seeds.Stream.TEST
    evaluator.horizon_steps = scoring.horizon(scoring.EVAL_HORIZON_STEPS, task.longest_episode)

    score = evaluator.run(0)
    if not score.returns:
        if isinstance(evaluator.last_error, CannotMakeEnv):
            raise evaluator.last_error
        raise HarnessError("The env failed in every episode that was tried.") from evaluator.last_error
    link.send(messages.Finished(answer={"played": score.played, "failure": evaluator.last_failure}))
    pool.close()

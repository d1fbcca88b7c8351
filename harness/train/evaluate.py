"""The job behind `eval RUN`."""

from functools import partial
from typing import Any

from harness.envs.spec import Spec
from harness.runs.policies import Policy
from harness.train import setup
from harness.worker.link import Link, run_job


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    (bank,) = setup.open_banks(config, link)
    from harness.agents import base
    from harness.train.evaluation import Evaluator
    from harness.train.filming import Filming

    spec = Spec.model_validate(link.job["spec"])
    agent = base.make(config, spec)
    agent.start_from(Policy.unpack(folder.start_weights.read_bytes(), "The policy").weights)
    make: Any = partial(Filming, folder.videos) if link.job["video"] else Evaluator
    evaluator = make(config=config, spec=spec, agent=agent, bank=bank, link=link, recover=bank.replace)
    link.send("finished", played=evaluator.run(0))
    setup.close_banks([bank])


if __name__ == "__main__":
    run_job(main)

"""The trainer's job. A first start, a restart and a resume are all this."""

from harness.envs.spec import Spec
from harness.runs import locks
from harness.train import setup
from harness.worker.link import Link, run_job


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    with locks.write(folder):
        banks = setup.open_banks(config, link)
        from harness.train import loop  # Takes seconds, in which a sidecar starts.
        from harness.train.trainer import Trainer

        trainer = Trainer(config, Spec.model_validate(link.job["spec"]), folder, banks, link)
        link.send("setting", setting=setup.setting(config))
        trainer.restore(expected=link.job["expects_checkpoint"])
        loop.train(config, trainer, link)
    link.send("finished")
    setup.close_banks(banks)


if __name__ == "__main__":
    run_job(main)

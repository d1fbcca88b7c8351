"""The trainer's job. A first start, a restart and a resume are all this."""

from harness.envs.spec import Spec
from harness.runs import locks
from harness.train import setup
from harness.worker.link import Link, run_job


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    with locks.write(folder):
        banks = setup.open_banks(config, link)
        from harness.train import assembly, loop  # Takes seconds, in which a sidecar starts.

        parts = assembly.assemble(config, Spec.model_validate(link.job["spec"]), folder, banks, link)
        link.send("setting", setting=setup.setting(config))
        parts.restore(expected=link.job["expects_checkpoint"])
        loop.train(config, parts, link)
    link.send("finished", step=parts.collector.step)
    setup.close_banks(banks)


if __name__ == "__main__":
    run_job(main)

"""Ends runs half way in the test's own process, and lets them go on."""

import pytest

from harness.worker.protocol.link import Stopped
from tests.inprocess import Trainer

STEPS = 300
WAYS = ("kill", "stop", "more steps")


class Killed(BaseException):
    pass


def end_at(trainer, step, how):
    """Ends a start at that step, as a kill or a stop would."""
    take_turn = trainer.parts.take_turn

    def turn():
        if trainer.run.step >= step and how == "kill":
            raise Killed
        take_turn()
        trainer.link.stop_asked = how == "stop" and trainer.run.step >= step

    trainer.parts.take_turn = turn
    with pytest.raises((Killed, Stopped)):
        trainer.train()


def restarted(path, overrides, step, how="more steps"):
    if how == "more steps":
        Trainer(path, *overrides, f"train.steps={step}").train()
    else:
        end_at(Trainer(path, *overrides, f"train.steps={STEPS}"), step, how)
    return Trainer(path, *overrides, f"train.steps={STEPS}").train()


def unbroken(path, overrides):
    return Trainer(path, *overrides, f"train.steps={STEPS}").train()

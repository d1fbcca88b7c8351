import numpy as np

HEATER = ["env=gym", "env.id=controllers:Heater", "agent=td3", "agent.hidden=[8]", "agent.batch_size=8"]
HEATER += ["agent.learning_starts=30"]
PANEL = ["env=gym", "env.id=controllers:Panel", "agent=dqn", "agent.hidden=[8]", "env.action_mask=true"]


def everything(trainer, **options):
    replay = trainer.parts.replay
    return replay.read(np.arange(*replay.window), **options)

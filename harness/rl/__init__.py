"""The agent interface in plain torch, callbacks, and the loop that runs them. See docs/own-agent.md."""

from harness.config.values import Schedule, due, value_at
from harness.envs.episodes import EndedEpisode
from harness.errors import Diverged, Refused
from harness.job import Batch, Column, Hindsight, Replay, compiled
from harness.job.collector import Transition
from harness.replay.observations import Observation
from harness.rl.agent import Agent, Metrics, Settings, Setup
from harness.rl.callbacks import Callback, Evaluation, StopAtReturn, StopWithoutImprovement

__all__ = [
    "Agent",
    "Batch",
    "Callback",
    "Column",
    "Diverged",
    "EndedEpisode",
    "Evaluation",
    "Hindsight",
    "Metrics",
    "Observation",
    "Refused",
    "Replay",
    "Schedule",
    "Settings",
    "Setup",
    "StopAtReturn",
    "StopWithoutImprovement",
    "Transition",
    "compiled",
    "due",
    "value_at",
]

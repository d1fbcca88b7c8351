import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from harness.data.minari_writing import Writer
from harness.data.stored_runs import replay_pieces
from harness.data.units import Units
from harness.envs.spec import Interface

HEATER = ["env=gym", "env.id=controllers:Heater", "agent=td3", "agent.hidden=[8]", "agent.batch_size=8"]
HEATER += ["agent.learning_starts=30"]
OFFLINE = [*HEATER[:-1], "train.offline=true"]
PANEL = ["env=gym", "env.id=controllers:Panel", "agent=dqn", "agent.hidden=[8]", "env.action_mask=true"]


def everything(trainer, **options):
    replay = trainer.parts.replay
    return replay.read(np.arange(*replay.window), **options)


def heater_episodes(lengths=(7, 3, 7, 5, 7, 7, 2)):
    """Each observation is the step in its episode, and the step in all. Short episodes are terminated."""
    episodes = []
    before = 0
    for length in lengths:
        times = np.arange(length + 1)
        numbers = before + times
        is_last = times[1:] == length
        episodes.append(
            {
                "observations": np.float32(np.stack([times, numbers], axis=1)),
                "actions": np.float32(10 + numbers[:-1, None] % 21),
                "rewards": numbers[:-1] / 4,
                "terminations": is_last & (length < 7),
                "truncations": is_last & (length >= 7),
            }
        )
        before += length
    return episodes


def write_dataset(path, episodes, env, data_format="hdf5", **spaces):
    """Has Minari itself write the episodes."""
    path.mkdir()
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space} | spaces
    storage = MinariStorage.new(path / "data", data_format=data_format, **spaces)
    storage.update_episodes(EpisodeBuffer(**each) for each in episodes)
    return f"replay.start_from={path}"


def export(trainer, path):
    """Does what the worker of `export --format minari` does, and has Minari itself open the result."""
    interface = Interface.model_validate(trainer.pool.description["interface"])
    units = Units(trainer.spec, interface, scales_actions=True)
    Writer(units).write(path, replay_pieces(trainer.folder, units), {"dataset_id": "test-v0"}, {})
    return minari.MinariDataset(path / "data")

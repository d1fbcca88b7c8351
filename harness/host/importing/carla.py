"""Translates the `env_config` of CARLA's RLlib integration, which has the parts `carla` and `experiment`."""

from typing import Any

from harness.host.importing import envs
from harness.host.importing.translation import NO_CLASS, Translation
from harness.host.importing.values import Code

EXPERIMENT = "env_config.experiment"
SERVER = "env_config.carla"
KWARGS = {
    f"{SERVER}.timestep": "timestep",
    f"{SERVER}.timeout": "timeout_s",
    f"{SERVER}.enable_map_assets": "enable_map_assets",
}
OWN_KWARGS = ("hero", "background_activity", "town", "weather")
NOT_NEEDED = {
    "host": "the harness starts the server. For one that you run, give env.server.address",
    "retries_on_error": "the harness restarts a server that fails",
    "resolution_x": "the server has no window",
    "resolution_y": "the server has no window",
    "show_display": "the server has no window",
    "enable_rendering": "the server renders if a camera needs it",
}


def is_carlas(env_config: Any) -> bool:
    experiment = env_config.get("experiment") if isinstance(env_config, dict) else None
    return isinstance(experiment, dict) and ("carla" in env_config or "hero" in experiment)


def translate(translation: Translation) -> None:
    translation.groups["env"] = "carla"
    translation.skip("env", why="env=carla is the env")
    env_config = dict(translation.given.pop("env_config"))
    experiment = dict(env_config.pop("experiment"))
    translation.take_in("env_config.", env_config)
    translation.given |= {f"{EXPERIMENT}.{name}": value for name, value in experiment.items()}

    task = experiment.pop("type", None)
    if isinstance(task, Code) and task.name:
        translation.put({"env.kwargs.experiment": task.name}, f"{EXPERIMENT}.type")
    else:
        translation.settings["env.kwargs.experiment"] = NO_CLASS
        translation.skip(f"{EXPERIMENT}.type", why="the class is given as env.kwargs.experiment=module:Class")
    others = {}
    for name, value in translation.arguments(experiment, EXPERIMENT).items():
        if name in OWN_KWARGS:
            translation.put({f"env.kwargs.{name}": value}, f"{EXPERIMENT}.{name}")
        else:
            others[name] = value
    if others:
        translation.put({"env.kwargs.config": others}, *(f"{EXPERIMENT}.{name}" for name in others))

    for key, name in KWARGS.items():
        if translation.value(key) is not None:
            read = translation.flag if name.startswith("enable") else translation.number
            translation.put({f"env.kwargs.{name}": read(key)}, key)
    _quality(translation)
    for name, why in NOT_NEEDED.items():
        translation.skip(f"{SERVER}.{name}", why=why)


def _quality(translation: Translation) -> None:
    key = f"{SERVER}.quality_level"
    level = translation.value(key)
    if level in ("Low", "Epic"):
        usual = envs.preset("env/carla")["server"]["command"]
        command = [word for word in usual if not word.startswith("-quality-level")]
        translation.put({"env.server.command": [*command, f"-quality-level={level}"]}, key)

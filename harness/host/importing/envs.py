"""From an env's name in another library's file to our `env` keys, with the packages that it needs."""

import re
from typing import Any

from harness.config import defaults, files
from harness.config.schema import ATARI, PRESET_WRAPPER
from harness.host.importing.translation import Translation
from harness.host.importing.values import Code
from harness.util import assets

ATARI_ID = re.compile(
    r"(?:ale_py:)?(?:ALE/(?P<game>\w+)-v5|(?P<old>\w+?)(?:NoFrameskip|Deterministic)-v(?P<version>[04]))"
)
MUJOCO = (
    "(Ant|HalfCheetah|Hopper|Humanoid|HumanoidStandup|Inverted(Double)?Pendulum|Reacher|Swimmer|Walker2d)"
)
# Versions that Gymnasium has dropped, and the oldest that it has.
DROPPED = {
    "Pendulum-v0": "v1",
    r"FrozenLake(8x8)?-v0": "v1",
    r"(LunarLander(Continuous)?|BipedalWalker(Hardcore)?|CarRacing)-v[012]": "v3",
    f"{MUJOCO}-v[123]": "v4",
}
# For each family of envs, the preset that has its packages.
PRESETS = {
    f"{MUJOCO}-v.": "tuned_ppo_hopper",
    "(LunarLander|BipedalWalker|CarRacing).*": "tuned_ppo_lunarlander",
    "MiniGrid-.*": "tuned_ppo_doorkey",
}
# For each family that Gymnasium lacks, the module that registers it, and the package of that.
MODULES = {
    "MiniGrid-.*": ("minigrid", None),
    r"\w+Bullet(Duck)?Env-v0": ("pybullet_envs_gymnasium", "pybullet_envs_gymnasium"),
    r"\w+NoVel-v\d": ("rl_zoo3.import_envs", "rl_zoo3"),
}
DISCRETE = r"(CartPole|MountainCar|Acrobot|LunarLander|FrozenLake(8x8)?|Taxi|CliffWalking|MiniGrid-.*)-v\d"
NEEDS_NOTHING = rf"{DISCRETE}|(Pendulum|MountainCarContinuous)-v\d|.*:.*"
CAR_RACING = "CarRacing"
OPENCV = "opencv"


def translate(translation: Translation, key: str) -> None:
    """Chooses the env that the key names. Without a name, env.id is left for the user to give."""
    given = translation.given.get(key)
    translation.groups["env"] = "gym"
    if isinstance(given, Code) and given.name and ":" in given.name:
        note = "the module is imported, so give env.code for its folder"
        translation.put({"env.id": given.name}, key, note=note)
        return
    if not isinstance(given, str) or given.startswith("<"):
        translation.settings["env.id"] = defaults.NO_DEFAULT
        if given is not None:
            translation.lacks(key, why="it names no env that can be found. Give env.id=module:Class")
        return
    atari = ATARI_ID.fullmatch(given)
    if atari:
        _translate_atari(translation, key, atari)
        return

    name = _todays_version(given)
    translation.has_pictures = name.startswith(CAR_RACING)
    family = _matching(PRESETS, name)
    packages = preset(f"experiment/{family}")["env"]["pip"] if family else []
    module, package = _matching(MODULES, name) or (None, None)
    ours: dict[str, Any] = {"env.id": f"{module}:{name}" if module else name}
    if packages or package:
        ours["env.pip"] = packages or [package]
    if name != given:
        translation.lacks(key, why="Gymnasium has dropped this version", nearest=ours)
    elif "env.pip" in ours or re.fullmatch(NEEDS_NOTHING, name):
        translation.put(ours, key)
    else:
        note = "unless Gymnasium has it, write module:ID for what registers it, and give env.code or env.pip"
        translation.put(ours, key, note=note)


def is_atari(translation: Translation) -> bool:
    return translation.groups["env"] == "atari"


def is_discrete(translation: Translation) -> bool:
    """Says whether the env is known to have no continuous action."""
    name = translation.settings.get("env.id", "").rpartition(":")[2]
    return is_atari(translation) or bool(re.fullmatch(DISCRETE, name))


def atari_wrapper(**arguments: Any) -> dict[str, Any]:
    """Returns the wrapper of env=atari, with some arguments changed."""
    (usual,) = [each for each in preset("env/atari")["wrappers"] if each["_target_"] == PRESET_WRAPPER]
    return dict(usual | arguments)


def note_atari_differences(translation: Translation, *, ends_at_lost_life: bool) -> None:
    why = "ours presses no button at a reset"
    if ends_at_lost_life:
        why += ", and a lost life ends no episode"
    translation.differs("the preprocessing of Atari games", why)


def add_wrapper(translation: Translation, wrapper: dict[str, Any]) -> None:
    translation.settings["env.wrappers"] = [*translation.settings.get("env.wrappers", []), wrapper]


def add_package(translation: Translation, name: str) -> None:
    """Adds a package to env.pip. One that env=atari has gets its version."""
    of_atari = preset("env/atari")["pip"]
    pinned = next((each for each in of_atari if each.startswith(name)), name)
    packages = translation.settings.get("env.pip", of_atari if is_atari(translation) else [])
    if pinned not in packages:
        translation.settings["env.pip"] = [*packages, pinned]


def put_kwargs(translation: Translation, key: str, values: Any) -> None:
    """Gives the env the arguments that stand at this key."""
    kwargs = translation.arguments(values, key)
    if not isinstance(values, Code):
        translation.put({"env.kwargs": translation.settings.get("env.kwargs", {}) | kwargs}, key)


def _translate_atari(translation: Translation, key: str, name: re.Match[str]) -> None:
    translation.groups["env"] = "atari"
    translation.has_pictures = True
    ours: dict[str, Any] = {"env.id": f"{ATARI}{name['game'] or name['old']}-v5"}
    if name["version"] == "4":
        ours["env.kwargs"] = {"repeat_action_probability": 0.0}
    translation.put(ours, key, note="under env=atari, whose wrapper skips the frames")


def _todays_version(name: str) -> str:
    version = _matching(DROPPED, name)
    return f"{name.rpartition('-')[0]}-{version}" if version else name


def _matching(table: dict[str, Any], name: str) -> Any:
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def preset(name: str) -> Any:
    """Returns the values of one of the files in conf/."""
    return files.load((assets.CONF_DIR / f"{name}.yaml").read_bytes())

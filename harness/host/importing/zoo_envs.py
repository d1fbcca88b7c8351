"""Translates what an entry of RL Zoo says of its env."""

from typing import Any

from harness.config import literals
from harness.host.importing import envs
from harness.host.importing.translation import IS_CODE, Translation, are_sizes
from harness.host.importing.values import ANY_KEYS, Code, shown

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
ATARI_ARGUMENTS = ("noop_max", "frame_skip", "screen_size")  # which Gymnasium's wrapper has too
RESIZE = "rl_zoo3.wrappers.YAMLCompatResizeObservation"
PACKAGES = {"rl_zoo3": "rl_zoo3", "sb3_contrib": "sb3-contrib", "stable_baselines3": "stable-baselines3"}
INFO_KEYS = "monitor_kwargs.info_keywords"


def translate(translation: Translation) -> None:
    envs.translate(translation, "entry")
    if translation.given.get("env_kwargs"):
        envs.put_kwargs(translation, "env_kwargs", translation.given["env_kwargs"])
    translation.put({"env.frame_stack": translation.count("frame_stack", 1)}, "frame_stack")
    info_keys = translation.value(INFO_KEYS)
    if isinstance(info_keys, list | tuple):
        translation.put({"env.info_keys": list(info_keys)}, INFO_KEYS)

    given = translation.given.get("env_wrapper") or []
    for each in given if isinstance(given, list) else [given]:
        _add_wrapper(translation, each)
    keys = [key for key in ("env.wrappers", "env.clip_reward", "env.pip") if key in translation.settings]
    if given:
        translation.put({key: translation.settings[key] for key in keys}, "env_wrapper")
    if envs.is_atari(translation) and "env.clip_reward" not in translation.settings:
        why = "env=atari skips frames and clips rewards"
        translation.differs("an Atari game without AtariWrapper", why)


def _add_wrapper(translation: Translation, given: Any) -> None:
    """Adds a wrapper that is given as its name, or as {name: its arguments}."""
    name = given
    arguments: Any = {}
    if isinstance(given, dict) and len(given) == 1:
        ((name, arguments),) = given.items()
    if isinstance(name, Code) and name.name:
        name = name.name
    if isinstance(name, Code) or str(name).startswith(ANY_KEYS):
        translation.differs("one of env_wrapper", f"{IS_CODE}. It is left out")
        return
    if not isinstance(name, str):
        translation.problems.add([f"env_wrapper has {shown(given)}: must be a name, or {{name: arguments}}."])
        return
    name = name.replace(":", ".")
    arguments = translation.arguments(arguments or {}, f"env_wrapper.{name}")
    if name == ATARI_WRAPPER and envs.is_atari(translation):
        _add_atari_wrapper(translation, arguments)
        return
    if name == RESIZE and are_sizes(arguments.get("shape")):
        name = "gymnasium.wrappers.ResizeObservation"
        arguments = {"shape": {literals.TUPLE: arguments["shape"]}}
        envs.add_package(translation, envs.OPENCV)
    package = PACKAGES.get(name.partition(".")[0])
    if package:
        envs.add_package(translation, package)
    envs.add_wrapper(translation, {"_target_": name, **arguments})


def _add_atari_wrapper(translation: Translation, arguments: dict[str, Any]) -> None:
    same = {name: arguments.pop(name) for name in ATARI_ARGUMENTS if name in arguments}
    envs.add_wrapper(translation, envs.atari_wrapper(**same))
    translation.settings["env.clip_reward"] = arguments.pop("clip_reward", True)
    envs.note_atari_differences(translation, ends_at_lost_life=arguments.pop("terminal_on_life_loss", True))
    for name, value in arguments.items():
        translation.differs(
            f"AtariWrapper's {shown(name)}={shown(value)}", "our wrapper has no such argument"
        )

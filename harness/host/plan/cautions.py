"""The warnings that a plan gives: about a run that can start, and may not do what its user expects."""

import math

from harness.config import effects, files, requirements, scripts
from harness.config.agents import PpoConfig
from harness.config.schema import NO_ENV, Config, EnvConfig
from harness.host.plan import first_update
from harness.host.plan.footprint import Footprint
from harness.util import assets

# Of each env, in a rollout.
LEAST_STEPS_EACH = 4
USUAL_STEPS_EACH = 32

UNREPEATABLE = (
    "The env gave two different episodes for one seed and the same actions. It ignores its seed, or has "
    "state that outlives an episode and no get_state and set_state."
)
PLAIN_SCRIPT = (
    "The script does not use harness.job, so a restart keeps only what the script saves and loads itself."
)
UNKNOWN = (
    "The plan cannot know the script's memory, its disk or the paths that it writes, since a script without "
    "harness.job is not probed. It gets the whole budget as its cap."
)


def inexact_reasons(config: Config, footprint: Footprint) -> list[str]:
    """Returns why a restart may change the run's result, as far as that is known before it starts."""
    if config.agent.inexact_reason:
        return [config.agent.inexact_reason]
    if scripts.is_plain(config):
        return [PLAIN_SCRIPT]
    if not footprint.repeatable:
        return [UNREPEATABLE]
    return footprint.inexact_reasons


def warnings(config: Config, footprint: Footprint, runtime_kind: str) -> list[str]:
    """Returns all warnings but those about the run's location."""
    inexact = [f"The run will not be exact. {reason}" for reason in inexact_reasons(config, footprint)]
    others = [
        *_about_the_setting(config, runtime_kind),
        *_about_the_agent(config, footprint),
        *_about_given_steps(config, footprint),
        *footprint.notes,
    ]
    return inexact + list(dict.fromkeys(others))


def _about_the_setting(config: Config, runtime_kind: str) -> list[str]:
    env = config.env
    found = []
    if env.opens_network:
        found.append("The network is open, for env.network or env.server.address.")
    if config.budget.cpus and runtime_kind in ("local", "apptainer") and not config.launcher.is_slurm:
        found.append("budget.cpus is enforced only in Docker.")
    if env.apt and runtime_kind == "local" and not _is_apt_of_preset(env):
        found.append("env.apt is installed only in an image.")
    if runtime_kind == "local":
        missing = requirements.unmet_here(env.requirements or [])
        if missing:
            found.append(f"The project requires {', '.join(missing)}, which only an image would install.")
    return found


def _is_apt_of_preset(env: EnvConfig) -> bool:
    """Says whether env.apt has only what a shipped config of this env lists."""
    presets = (files.load(path.read_bytes()) for path in (assets.CONF_DIR / "env").glob("*.yaml"))
    return any(each.get("id") == env.id and set(env.apt) <= set(each.get("apt", ())) for each in presets)


def _about_the_agent(config: Config, footprint: Footprint) -> list[str]:
    agent = config.agent
    found: list[str] = []
    if footprint.spec:
        are_images = [bool(part.image) for part in footprint.spec.inputs.values()]
        found += effects.warnings(agent, has_images=any(are_images), has_vectors=not all(are_images))

    makes_own_envs = footprint.measured and agent.uses_env_spaces and not footprint.spec
    if scripts.is_plain(config):
        found.append(UNKNOWN)
    elif makes_own_envs and config.env.id != NO_ENV:
        found.append(f"The script does not call run.envs(), so the harness makes no {config.env.id}.")

    too_short = first_update.too_short(config.plain(), vars(footprint), config.train.steps)
    if too_short:
        found.append(too_short)

    if isinstance(agent, PpoConfig):
        envs = config.train.total_envs
        steps_each = math.ceil(agent.rollout_steps / envs)
        if envs > 1 and steps_each < LEAST_STEPS_EACH:
            found.append(
                f"A rollout has only {steps_each} of each env's steps, so PPO "
                f"looks no further ahead than that. Try agent.rollout_steps={USUAL_STEPS_EACH * envs}."
            )
    return found


def _about_given_steps(config: Config, footprint: Footprint) -> list[str]:
    train = config.train
    found = []
    if train.demonstrator and train.demonstrator_steps >= train.steps:
        found.append("train.demonstrator plays all of train.steps, so the agent plays only in evaluation.")
    if train.offline and config.agent.name == "dqn":
        found.append("DQN has no term that keeps it near the data, so it may overrate untried actions.")
    if footprint.data and not train.offline and config.replay.capacity:
        free = config.replay.capacity - footprint.data.rows(config)
        if free < train.steps:
            found.append(f"From step {free:,} on, new steps push the data of replay.start_from out.")
    return found

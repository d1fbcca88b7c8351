"""Brings a stored config to today's form, so that the schema can be strict.

Every stored config passes through `migrated` when it is read: those in run.json, sweep.json and a pack,
config.yaml, and a file that is given to --config. There is one step for each version:

    1  as commit 4096509 wrote it
    2  as commit 3166009 wrote it
    3  today's

A config holds no version number, since users edit and write these files too. So each step changes only what
is still in the older form, and all steps are always taken.

A new key needs nothing here: a stored config gets its default from conf/. List it in the last step if stored
runs must have another value, and before you change its default.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from harness.config import defaults, files, keys, schema, servers
from harness.config.agents import KINDS
from harness.config.effects import PRIORITY_KEYS
from harness.config.facts import Fact
from harness.config.files import WholeConfig
from harness.config.schema import Config
from harness.errors import Refused

Values = dict[str, Any]

# The keys that every stored config has, if its agent takes them. One that lacks any is refused.
# fmt: off
ORIGINAL_KEYS = {
    "agent": [
        "name", "lr", "gamma", "batch_size", "grad_clip", "normalize_observations", "normalize_rewards",
        "hidden", "activation", "conv", "conv_hidden", "module", "learner", "model", "max_capacity",
        "learning_starts", "update_every_steps", "n_step", "prioritized", "priority_alpha", "priority_beta",
        "target_every_steps", "double", "dueling", "epsilon", "tau", "initial_alpha", "target_entropy",
        "policy_delay", "exploration_noise", "target_noise", "target_noise_clip",
        "rollout_steps", "epochs", "gae_lambda", "clip", "value_coeff", "entropy_coeff",
        "algorithm", "config", "target", "settings", "path", "args", "uses_job",
    ],
    "env": [
        "id", "kwargs", "wrappers", "frame_stack", "clip_reward", "info_keys", "code", "data", "pip", "apt",
        "sidecar", "server", "network", "timeout_s", "start_timeout_s", "max_rebuild_steps", "carry_state",
    ],
    "budget": ["memory", "sim_memory", "disk", "cpus", "gpus"],
    "runtime": ["kind", "base_image"],
    "seed": [],
    "train": ["steps", "envs", "runners", "threads", "init_from", "log_every_steps", "timeout_s", "retries"],
    "eval": ["every_steps", "episodes", "max_steps"],
    "replay": ["capacity"],
    "checkpoint": ["every_steps", "keep"],
    "run": ["root", "name", "path_limit"],
}
# fmt: on

# The keys that each version added, with the value under which an older run goes on as it began.
ADDED_IN_2: Values = {
    "agent": {
        "compiled": None,
        "adam_eps": 1e-8,
        "layer_norm": False,
        "orthogonal_init": False,
        "noise_correlation": 0.0,
        "updates_at_once": 1,
        "hindsight": None,
        "hindsight_share": 0.8,
        "learn_alpha": True,
        "value_clip": None,
        "target_kl": None,
        "normalize_advantages": "rollout",
        "initial_log_std": 0.0,
        "recurrent": None,
        "recurrent_size": 64,
        "sequence_steps": 16,
    },
    "env": {
        "isolate": None,
        "skip_failing_episodes": False,
        "vector": False,
        "action_mask": False,
        "reset_options": {},
        "leave_out": [],
        "clip_observations": None,
        "one_hot": None,
        "requirements": [],
        "definitions": None,
    },
    "runtime": {"torch": None, "image": None},
    "launcher": {
        "kind": "here",
        "partition": None,
        "account": None,
        "time": None,
        "at_once": None,
        "options": [],
    },
    "train": {"overlap": False, "portable": False, "time_limit": None},
    "checkpoint": {"every_s": 600.0, "snapshot_every_steps": 0},
    "record": {"every_episodes": 0, "above_return": None, "disk": None},
    "track": {"mlflow": None, "wandb": None, "project": "harness"},
    "callbacks": [],
    "run": {"if_exists": "refuse"},
}
SAC_ADAM_EPS = 1e-7  # in place of the other agents' value above
ADDED_IN_3: Values = {
    "agent": {"label": None},
    "env": {
        "ignore_state": [],
        "score": None,
        "channels": None,
        "picture_scale": None,
        "include": [],
        "variables": {},
        "secrets": [],
        "not_secret": [],
    },
    "train": {"mix_seeds": False},
    "eval": {"seed": 0, "env_state": "trained", "best_episodes": None},
    "search": {"episodes": 20},
}


# A server of version 2 had only these keys. It was neither told its port nor checked.
SERVER_KEYS_IN_2 = {"address", "image", "command", "memory", "gpus"}
ADDED_TO_SERVER_IN_3: Values = {
    "ports": 1,
    "default_port": 2000,
    "ready": "none",
    "shared": False,
    "evaluation": False,
}


def migrated(stored: Any) -> Any:
    """Returns a config's plain values in today's form. What is malformed is left for the schema to refuse."""
    if not isinstance(stored, dict):
        return stored
    values = {name: copy.copy(section) for name, section in stored.items()}
    agent = values.get("agent")
    agent_name = agent.get("name") if isinstance(agent, dict) else None
    _replace_cpu_torch(values)
    _complete_server(values.get("env"))
    for section, name in later_keys(agent_name):
        if name is None:
            if section not in values:
                values[section] = value_if_absent(section, None, agent_name)
            continue
        if section not in ORIGINAL_KEYS:
            values.setdefault(section, {})
        if isinstance(values.get(section), dict) and name not in values[section]:
            values[section][name] = value_if_absent(section, name, agent_name)
    return values


def migrated_sweep_settings(stored: Any) -> Any:
    """Does the same for the sections `sweep` and `search`."""
    if not isinstance(stored, dict):
        return stored
    values = dict(stored)
    for section in ("sweep", "search"):
        if isinstance(values.get(section), dict):
            absent = defaults.of_section(section) | ADDED_IN_3.get(section, {})
            values[section] = absent | values[section]
    return values


# The types for a field of a stored record.
StoredConfig = Annotated[Values, BeforeValidator(migrated)]
StoredSweepSettings = Annotated[Values, BeforeValidator(migrated_sweep_settings)]


def parse(content: bytes) -> Config:
    """Reads a run's config.yaml."""
    return schema.validate(migrated(files.load(content)))


def read_whole(path: Path) -> WholeConfig:
    """Reads the file that --config names, such as a search's best.yaml."""
    text = files.read_text(path)
    verbatim = [key.split(".") for key in keys.having(Fact.VERBATIM)]
    values = files.with_numbers_as_typed(files.load(text.encode()), text, verbatim)
    if not isinstance(values, dict) or ORIGINAL_KEYS.keys() - values.keys():
        raise Refused(
            f"{path} is not a whole config, with {', '.join(ORIGINAL_KEYS)}. "
            "Put a part of one in conf/experiment/NAME.yaml, and choose it with +experiment=NAME."
        )
    if _is_before_3(values):
        _reset_idle_priorities(values["agent"])
    return WholeConfig(path, migrated_sweep_settings(migrated(values)))


def later_keys(agent_name: object) -> Iterator[tuple[str, str | None]]:
    """Yields the section and name of each key that a stored config may lack. A key at the top has no name."""
    for section, field in Config.model_fields.items():
        kind = KINDS.get(str(agent_name)) if section == "agent" else field.annotation
        names = getattr(kind, "model_fields", None)
        if names is None and section not in ORIGINAL_KEYS:
            yield section, None
        for name in names or ():
            if name not in ORIGINAL_KEYS.get(section, ()):
                yield section, name


def value_if_absent(section: str, name: str | None, agent_name: object) -> Any:
    """Returns the value that a stored config gets for a key that it lacks."""
    if (section, name, agent_name) == ("agent", "adam_eps", "sac"):
        return SAC_ADAM_EPS
    for added in (ADDED_IN_2, ADDED_IN_3):
        if name is None and section in added:
            return copy.copy(added[section])
        if name is not None and name in added.get(section, ()):
            return copy.copy(added[section][name])
    usual = defaults.of_section(section, agent_name)
    return usual if name is None else usual[name]


def _is_before_3(values: Values) -> bool:
    runtime = values.get("runtime")
    return isinstance(runtime, dict) and "cpu_torch" in runtime


def _replace_cpu_torch(values: Values) -> None:
    """Turns runtime.cpu_torch, which version 3 dropped, into runtime.torch=cpu."""
    if not _is_before_3(values):
        return
    runtime = values["runtime"]
    was_asked = runtime.pop("cpu_torch")
    # Without an image it chose only what to install, where runtime.torch=cpu would refuse another build.
    if was_asked and runtime.get("kind") != "local":
        runtime["torch"] = "cpu"


def _complete_server(env: Any) -> None:
    server = env.get("server") if isinstance(env, dict) else None
    if not isinstance(server, dict):
        return
    if server.keys() == SERVER_KEYS_IN_2 and not servers.PLACEHOLDER.search(str(server["command"])):
        server = ADDED_TO_SERVER_IN_3 | server
    env["server"] = servers.with_defaults(server)


def _reset_idle_priorities(agent: Any) -> None:
    """Gives their defaults to the keys that a new run is refused without agent.prioritized."""
    if isinstance(agent, dict) and agent.get("prioritized") is False:
        usual = defaults.of_section("agent", agent.get("name"))
        agent.update({key: usual[key] for key in PRIORITY_KEYS if key in usual})

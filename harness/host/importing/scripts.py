"""Finds the RLlib configs that a Python file builds, by following its statements without running them."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from harness.host.importing import merging, rllib_keys
from harness.host.importing.changes import READING_METHODS, Built
from harness.host.importing.expressions import from_text, last_name, parse, part_of
from harness.host.importing.merging import WITH_A_DICT
from harness.host.importing.statements import Statements
from harness.host.importing.values import Code, is_class, merged, require_small

# As in PPOConfig(), PPOTrainer(config=...) and PPO(config=...).
CONFIG_CLASS = re.compile(r"([A-Z][A-Za-z0-9]*)Config")
TRAINER_CLASS = re.compile(r"([A-Z][A-Z0-9]+)(?:Trainer)?")
ALGORITHMS = ("DQN", "PPO", "SAC", "TD3", "APPO", "IMPALA", "DDPG", "A2C", "A3C", "BC", "CQL", "MARWIL")
# The methods of a config that take settings, with the names of those that are usually given by position.
SETTERS = {
    "environment": ["env", "env_config"],
    "framework": ["framework"],
    "callbacks": ["callbacks_class"],
}
GROUPS_OF_SETTINGS = ("environment", "env_runners", "rollouts", "learners", "training", "rl_module")
BUILDERS = ("build", "build_algo")
WITHOUT_SETTINGS = (*BUILDERS, "build_learner", "validate", "freeze")
DICT_METHODS = (*READING_METHODS, "pop", "popitem", "setdefault", "clear")
# The settings whose defaults are numbers or words, which no code can change in place.
PLAIN_DEFAULTS = {
    key for each in rllib_keys.OLD.values() for key, value in each.items() if not isinstance(value, list)
}
# Two names that a config takes for one setting.
SYNONYMS = {"lambda": "lambda_", "num_workers": "num_env_runners"}
# Functions of Ray's and of argparse's that leave their arguments as they are.
RAYS_READERS = (
    "run Tuner RunConfig TuneConfig register_env run_rllib_example_script_experiment check_learning_achieved "
    "add_argument set_defaults"
)
WITH_CONSTANTS = ("ray.rllib.utils", "ray.tune", "ray.air")
# Constants of RLlib's whose value is not their name in lower case.
CONSTANTS = {"ENV_RUNNER_RESULTS": "env_runners", "EVALUATION_RESULTS": "evaluation"}
EXAMPLES_PARSER = "add_rllib_example_script_args"
EXAMPLES_ARGUMENTS = {
    "algo": "PPO",
    "num_gpus": 0,
    "num_learners": None,
    "num_env_runners": None,
    "framework": "torch",
}
EXAMPLES_STOPS = {"timesteps": "num_env_steps_sampled_lifetime", "reward": "episode_return_mean"}
# Unlike a dict's, a DefaultModelConfig's own default for this overrides that of PPO.
MODEL_CLASS_DEFAULTS = {"vf_share_layers": True}
# The sections of Ray 1's DEFAULT_CONFIG, which all of its shallow copies share.
DEFAULT_SECTIONS = (
    "model env_config exploration_config evaluation_config replay_buffer_config multiagent optimizer "
    "optimization Q_model policy_model q_model_config policy_model_config"
)
DIFFERING = Code("one of several values")


def read(text: str, module: str) -> Any:
    """Returns the file's configs as Tune's experiments by name, or else RL Zoo's `hyperparams`."""
    script = Script(module)
    script.follow_module(parse(text).body)
    if not script.configs:
        return script.names.get("hyperparams")
    experiments = {}
    for number, built in enumerate(script.configs, 1):
        name = built.name or built.algorithm.lower()
        if name in experiments:
            name = f"{name}_{number}"
        stop = built.stop if built.has_own_stop else built.stop or script.stop or script.examples_stop
        config: dict[str, Any] = _agreed(built.trained or [built.settings, *built.dicts]) | script.lost
        for section in DEFAULT_SECTIONS.split():
            if config.get(section) == {}:
                del config[section]
        for one, other in SYNONYMS.items():
            if one in config and other in config and config[one] != config[other]:
                config[one] = config[other] = Code("a value that is set under two names")
        env = config.get("env")
        if isinstance(env, str):
            config["env"] = script.envs.get(env, env)
        elif isinstance(env, Code) and not is_class(env):  # It may be a constant of another module.
            config["env"] = Code(env.text)
        experiments[name] = {"run": built.algorithm, "config": config, "stop": stop}
    return experiments


class Script(Statements):
    def __init__(self, module: str) -> None:
        super().__init__(module)
        self.stop: Any = None
        self.examples_stop: dict[str, Any] = {}
        self.envs: dict[str, Any] = {}  # the classes that are registered, by their names
        self.lost: dict[str, Code] = {}  # changes to what may be one of the configs
        self._stops: dict[int, tuple[Code, Any]] = {}  # each RunConfig with its stop, by its id
        self._origins: dict[int, Built] = {}  # the config of each result of `to_dict`, by its id
        self._defaults: dict[str, dict[str, Any]] = {}  # each algorithm's DEFAULT_CONFIG
        self._arguments: dict[str, Any] = {}  # the defaults of the command's options
        self._parsed = Code("the command's arguments", holds=(self._arguments,))

    def attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        if owner is self._parsed:
            return self._arguments.get(node.attr, self.code(node))
        if isinstance(owner, Built) and node.attr not in (*GROUPS_OF_SETTINGS, *WITH_A_DICT):
            if node.attr == "model_config":  # It gives a copy, with RLlib's own entries.
                return part_of(node, owner.settings.get(node.attr))
            return owner.settings.get(node.attr, self.missing(node, owner.settings, node.attr))
        if not (isinstance(owner, Code) and owner.name) or owner.holds:
            return Code(ast.unparse(node), holds=(owner,))
        if node.attr == "DEFAULT_CONFIG":
            return self._default_config(owner.name)
        return Code(ast.unparse(node), f"{owner.name.replace(':', '.')}:{node.attr}")

    def missing(self, node: ast.expr, owner: dict[str, Any], key: Any) -> Code:
        return self.code(node) if key in PLAIN_DEFAULTS else super().missing(node, owner, key)

    def call(self, node: ast.Call) -> Any:
        name = last_name(node.func)
        owner = self._owner(node.func) if isinstance(node.func, ast.Attribute) else None
        if isinstance(owner, Built) and name not in DICT_METHODS:
            return self._call_config(owner, name, node)
        if isinstance(owner, Built) and name == "pop":  # It removes nothing.
            name = "get"
        if isinstance(owner, Built | dict | list):
            return self._call_container(self.entries(owner), name, node)
        if name in ("dict", "int", "float") and owner is None and name not in self.names:
            return super().call(node)
        called = owner if isinstance(node.func, ast.Attribute) else self.value(node.func)
        arguments = [self.value(each) for each in node.args]
        keywords = self.keywords(node)
        if name == "deepcopy" and len(arguments) == 1 and not self.defines(called):
            return self._copy(arguments[0])
        if isinstance(owner, Code) and name in GROUPS_OF_SETTINGS:
            self._note_lost(keywords or [name], node.end_lineno or node.lineno)
        if name == "register_env" and len(arguments) == 2 and isinstance(arguments[0], str):
            self._note_env(arguments[0], node.args[1])
        self._note_option(name, arguments, keywords, node.lineno)
        if isinstance(keywords.get("stop"), dict | Code):
            self.stop = keywords["stop"]
        algorithm = _algorithm(CONFIG_CLASS, name)
        if name == "get_default_config" and isinstance(owner, Code):
            algorithm = _algorithm(TRAINER_CLASS, owner.text)
        if algorithm:
            return self._new(Built(algorithm))
        if name == "run" and not _is_tunes(node, called):
            return self.call_other(node, called, arguments, keywords)
        self._note_training(name, arguments, keywords, node.lineno)

        if name == "get_trainable_cls" and arguments and isinstance(arguments[0], str):
            return Code(arguments[0])
        if name == "DefaultModelConfig":
            return MODEL_CLASS_DEFAULTS | keywords
        if name in ("grid_search", "choice") and arguments and isinstance(arguments[0], list):
            return {"grid_search": arguments[0]}
        if name == "parse_args":
            if any(each not in (None, [], ()) for each in (*arguments, *keywords.values())):
                self.escape(self._parsed, node.lineno)
            return self._parsed
        if name == "RunConfig" and not self.defines(called):
            code = self.code(node)
            self._stops[id(code)] = (code, keywords.get("stop"))
            return code
        is_rays = name in RAYS_READERS.split() or _algorithm(TRAINER_CLASS, name)
        if is_rays and not self.defines(called):
            return self.code(node)
        return self.call_other(node, called, arguments, keywords)

    def bring_in(self, statement: ast.Import | ast.ImportFrom) -> None:
        for each in statement.names:
            if each.name == "*":
                self.unbind_all(statement.lineno)
                continue
            name = each.asname or each.name.partition(".")[0]
            value: Any
            if isinstance(statement, ast.Import):
                value = Code(name, each.name if each.asname else name)
            elif each.name == "DEFAULT_CONFIG":
                value = self._default_config(str(statement.module))
            elif each.name.isupper() and str(statement.module).startswith(WITH_CONSTANTS):
                value = CONSTANTS.get(each.name, each.name.lower())
            else:
                value = Code(name, f"{statement.module}:{each.name}")
            self.changes.note(value)
            self.bind(name, value, statement.lineno)

    def assign(self, target: ast.expr, value: Any) -> None:
        super().assign(target, value)
        if isinstance(target, ast.Name):
            if isinstance(value, Built) and not value.name:
                value.name = target.id
            if target.id == "stop":
                self.stop = value if self.stop is None else _agreed_value([self.stop, value])

    def assign_unseen(self, target: ast.Attribute | ast.Subscript, owner: Any, value: Any) -> None:
        super().assign_unseen(target, owner, value)
        if isinstance(owner, Code) and "config" in last_name(target.value).lower():
            key = target.attr if isinstance(target, ast.Attribute) else self.key(target.slice)
            self._note_lost([key.text if isinstance(key, Code) else key], target.lineno)

    def changeable(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and node.attr == "model_config":
            return self.entries(self.value(node))
        value = super().changeable(node)
        return self._arguments if value is self._parsed else value

    def _default_config(self, module: str) -> dict[str, Any]:
        return self._defaults.setdefault(module, {section: {} for section in DEFAULT_SECTIONS.split()})

    def _owner(self, method: ast.Attribute) -> Any:
        """Returns what a method is called on. In `config.model.update(...)`, that is made if need be."""
        if method.attr == "update" and isinstance(method.value, ast.Attribute | ast.Subscript):
            return self.changeable(method.value)
        return self.value(method.value)

    def _call_container(self, owner: Any, name: str, node: ast.Call) -> Any:
        if name == "update" and isinstance(owner, dict):
            self.changes.update(owner, self._given(name, node), node.lineno)
            return None
        arguments = [self.value(each) for each in node.args] + list(self.keywords(node).values())
        return self.changes.call(owner, name, arguments, self.code(node), node.lineno)

    def _call_config(self, built: Built, name: str, node: ast.Call) -> Any:
        if name in WITHOUT_SETTINGS or name.startswith("get_"):
            self.changes.update(built.settings, _only(self.keywords(node), "env"), node.lineno)
            if name in BUILDERS:
                self._note_trained(built, built.settings)
            return self.code(node)
        if name == "to_dict":
            built.dicts.append(self.changes.copied(built.settings))
            self._origins[id(built.dicts[-1])] = built
            return built.dicts[-1]
        if name == "copy":
            return self._copy(built)
        if name == "from_dict" and built.settings:  # It begins from the defaults.
            built = self._new(Built(built.algorithm))
        given = self._given(name, node)
        merging.apply(self.changes, built.settings, name, given, node.end_lineno or node.lineno)
        return built

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Built):
            return self._new(Built(value.algorithm, self.changes.copied(value.settings)))
        return Code(f"a copy of {value.text}") if isinstance(value, Code) else self.changes.copied(value)

    def _given(self, method: str, node: ast.Call) -> dict[str, Any]:
        """Returns the settings that a method is called with."""
        given: dict[str, Any] = {}
        names = SETTERS.get(method, [])
        for place, argument in enumerate(node.args):
            if method in WITH_A_DICT:
                given |= self.spread(argument)
            elif place < len(names):
                given[names[place]] = self.value(argument)
            else:
                given[f"{method} at line {argument.lineno}"] = part_of(argument, self.value(argument))
        keywords = self.keywords(node)
        return merged(given, keywords, node.lineno) if method == "update" else given | keywords

    def _note_lost(self, keys: Iterable[str], line: int) -> None:
        for key in keys:
            self.lost[f"{key} at line {line}"] = Code("a change to a config that cannot be followed")

    def _note_env(self, name: str, creator: ast.expr) -> None:
        """Notes an env's class, if it is registered as it is, or as `lambda config: Class(config)`."""
        if isinstance(creator, ast.Lambda) and isinstance(creator.body, ast.Call):
            call = creator.body
            if not call.keywords and list(map(last_name, call.args)) == [
                each.arg for each in creator.args.args
            ]:
                creator = call.func
        value = self.value(creator)
        if not (isinstance(value, Code) and value.name):
            value = name
        self.envs[name] = _agreed_value([self.envs.get(name, value), value])

    def _note_option(self, function: str, arguments: list[Any], keywords: dict[str, Any], line: int) -> None:
        """Notes the defaults of the command's options, which stand for `args.NAME`."""
        if function in ("ArgumentParser", EXAMPLES_PARSER):
            self.changes.note(self._arguments)
        if function == "add_argument" and "default" in keywords:
            flags = [each for each in arguments if isinstance(each, str) and each.startswith("--")]
            if flags and "dest" not in keywords:
                name = flags[0][2:].replace("-", "_")
                value = _converted(keywords["default"], keywords.get("type"))
                value = _agreed_value([self._arguments.get(name, value), value])  # of several parsers
                self.changes.update(self._arguments, {name: value}, line)
        elif function == "set_defaults":
            self.changes.update(self._arguments, keywords, line)
        elif function == EXAMPLES_PARSER:
            self._arguments |= EXAMPLES_ARGUMENTS
            for name, criterion in EXAMPLES_STOPS.items():
                if f"default_{name}" in keywords:
                    self._arguments[f"stop_{name}"] = keywords[f"default_{name}"]
                    self.examples_stop[criterion] = keywords[f"default_{name}"]

    def _note_training(
        self, function: str, arguments: list[Any], keywords: dict[str, Any], line: int
    ) -> None:
        """Notes a call such as `tune.run("PPO", config={...})` or `PPOTrainer(env=..., config={...})`."""
        algorithm = _algorithm(TRAINER_CLASS, function)
        config: Any = keywords.get("config", keywords.get("param_space"))
        if algorithm and config is None and arguments:
            config = arguments[0]
        if function in ("run", "Tuner"):
            trainable = arguments[0] if arguments else keywords.get("trainable")
            named = trainable.text if isinstance(trainable, Code) else trainable
            algorithm = _algorithm(TRAINER_CLASS, named) if isinstance(named, str) else None
        built = self._origins.get(id(config), config)
        if isinstance(built, dict) and algorithm:
            built = self._new(Built(algorithm))
            built.trained.append(self.changes.copied(config) | _only(keywords, "env"))
            if function == "Tuner" and "env" not in keywords:  # It reads the dict only in `fit`.
                built.trained.append(config)
        elif isinstance(built, Built) and (algorithm or function in ("run", "Tuner")):
            self.changes.update(self.entries(config), _only(keywords, "env"), line)
            self._note_trained(built, self.entries(config))
        elif isinstance(built, Code) and algorithm:
            self._note_lost(["config"], line)
        if isinstance(built, Built):
            stop = self.stop
            if function in ("run", "Tuner"):
                run_config = keywords.get("run_config")
                stop = self._stops.get(id(run_config), (None, keywords.get("stop", run_config)))[1]
            built.stop = self.changes.copied(stop)
            built.has_own_stop = function in ("run", "Tuner")

    def _note_trained(self, built: Built, settings: dict[str, Any]) -> None:
        """Notes the settings as they are now, and as they will be at the end."""
        built.trained += [self.changes.copied(settings), settings]

    def _new(self, built: Built) -> Built:
        self.changes.note(built.settings)
        self.configs.append(built)
        return built


def _algorithm(pattern: re.Pattern[str], name: str) -> str | None:
    found = pattern.fullmatch(name.rpartition(".")[2])
    return found[1].upper() if found and found[1].upper() in ALGORITHMS else None


def _is_tunes(node: ast.Call, called: Any) -> bool:
    """Says whether a call of `run` is one of Tune's."""
    is_from_ray = isinstance(called, Code) and str(called.name).startswith(("ray.", "ray:"))
    return is_from_ray or ast.unparse(node.func).endswith("tune.run")


def _converted(default: Any, kind: Any) -> Any:
    """Returns an option's default. argparse passes one that is a text through the option's `type`."""
    if not isinstance(default, str) or kind in (None, Code("str")):
        return default
    return from_text(f"{kind.text}({default!r})") if kind in (Code("int"), Code("float")) else Code(default)


def _agreed(versions: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the entries that all versions of a dict have alike. Any other is unknown."""
    require_small(versions)
    keys = dict.fromkeys(key for each in versions for key in each)
    return {key: _agreed_value([each.get(key, DIFFERING) for each in versions]) for key in keys}


def _agreed_value(versions: list[Any]) -> Any:
    require_small(versions)
    if all(each == versions[0] for each in versions):
        return versions[0]
    return _agreed(versions) if all(isinstance(each, dict) for each in versions) else DIFFERING


def _only(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {key: values[key]} if key in values else {}

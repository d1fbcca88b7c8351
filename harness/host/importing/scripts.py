"""Finds the RLlib configs that a Python file builds, by following its statements without running them."""

import ast
import copy
import re
from collections.abc import Iterable
from typing import Any

from harness.host.importing.changes import READING_METHODS, Built
from harness.host.importing.expressions import last_name, parse, part_of
from harness.host.importing.statements import Statements
from harness.host.importing.values import ANY_KEYS, Code, merged, require_small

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
WITH_A_DICT = ("update", "update_from_dict", "from_dict")
WITHOUT_SETTINGS = ("to_dict", "build", "build_algo", "build_learner", "validate", "freeze")
DICT_METHODS = (*READING_METHODS, "pop", "popitem", "setdefault", "clear")
ENV_KEYS = ("env", "env_config")
# Functions of Ray's and of argparse's that leave their arguments as they are.
RAYS_READERS = (
    "run Tuner RunConfig TuneConfig register_env run_rllib_example_script_experiment check_learning_achieved "
    "add_argument set_defaults"
)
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
        stop = built.stop or script.stop or script.examples_stop
        config: dict[str, Any] = built.settings | script.lost
        if isinstance(config.get("env"), str):
            config["env"] = script.envs.get(config["env"], config["env"])
        experiments[name] = {"run": built.algorithm, "config": config, "stop": stop}
    return experiments


class Script(Statements):
    def __init__(self, module: str) -> None:
        super().__init__(module)
        self.stop: Any = None
        self.examples_stop: dict[str, Any] = {}
        self.envs: dict[str, Code] = {}  # the classes that are registered, by their names
        self.lost: dict[str, Code] = {}  # changes to what may be one of the configs
        self._arguments: dict[str, Any] = {}  # the defaults of the command's options
        self._parsed = Code("the command's arguments", holds=(self._arguments,))

    def attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        if owner is self._parsed:
            return self._arguments.get(node.attr, self.code(node))
        if isinstance(owner, Built) and node.attr not in (*GROUPS_OF_SETTINGS, *WITH_A_DICT):
            return owner.settings.get(node.attr, self.code(node))
        if not (isinstance(owner, Code) and owner.name):
            return Code(ast.unparse(node), holds=(owner,))
        if node.attr == "DEFAULT_CONFIG":
            return {}
        return Code(ast.unparse(node), f"{owner.name.replace(':', '.')}:{node.attr}", owner.holds)

    def call(self, node: ast.Call) -> Any:
        name = last_name(node.func)
        owner = self._owner(node.func) if isinstance(node.func, ast.Attribute) else None
        if isinstance(owner, Built) and name not in DICT_METHODS:
            return self._call_config(owner, name, node)
        if isinstance(owner, Built | dict | list):
            return self._call_container(self.entries(owner), name, node)
        if name in ("dict", "int", "float"):
            return super().call(node)
        called = owner if isinstance(node.func, ast.Attribute) else self.value(node.func)
        arguments = [self.value(each) for each in node.args]
        keywords = self.keywords(node)
        if isinstance(owner, Code) and name in GROUPS_OF_SETTINGS:
            self._note_lost(keywords or [name], node.end_lineno or node.lineno)
        if name == "register_env" and len(arguments) == 2 and isinstance(arguments[0], str):
            self._note_env(arguments[0], node.args[1])
        self._note_option(name, arguments, keywords)
        self.stop = keywords.get("stop", self.stop)
        algorithm = _algorithm(CONFIG_CLASS, name)
        if name == "get_default_config" and isinstance(owner, Code):
            algorithm = _algorithm(TRAINER_CLASS, owner.text)
        if algorithm:
            return self._new(Built(algorithm))
        self._note_training(name, arguments, keywords)

        if name == "get_trainable_cls" and arguments and isinstance(arguments[0], str):
            return Code(arguments[0])
        if name == "DefaultModelConfig":
            return MODEL_CLASS_DEFAULTS | keywords
        if name in ("grid_search", "choice") and arguments and isinstance(arguments[0], list):
            return {"grid_search": arguments[0]}
        if name == "parse_args":
            return self._parsed
        is_imported = not self.defines(called)
        if is_imported and (name in RAYS_READERS.split() or _algorithm(TRAINER_CLASS, name)):
            return self.code(node)
        return self.call_other(node, called, arguments, keywords)

    def bring_in(self, statement: ast.Import | ast.ImportFrom) -> None:
        for each in statement.names:
            name = each.asname or each.name
            if isinstance(statement, ast.Import):
                self.names[name] = Code(name, each.name)
            elif each.name == "DEFAULT_CONFIG":
                self.names[name] = {}
            elif each.name.isupper() and str(statement.module).startswith(("ray.rllib.utils", "ray.tune")):
                self.names[name] = CONSTANTS.get(each.name, each.name.lower())
            else:
                self.names[name] = Code(name, f"{statement.module}:{each.name}")

    def assign(self, target: ast.expr, value: Any) -> None:
        super().assign(target, value)
        if isinstance(target, ast.Name):
            if isinstance(value, Built) and not value.name:
                value.name = target.id
            if target.id == "stop":
                self.stop = value

    def assign_unseen(self, target: ast.Attribute | ast.Subscript, owner: Any, value: Any) -> None:
        super().assign_unseen(target, owner, value)
        if isinstance(owner, Code) and "config" in last_name(target.value).lower():
            key = target.attr if isinstance(target, ast.Attribute) else self.key(target.slice)
            self._note_lost([key], target.lineno)

    def changeable(self, node: ast.expr) -> Any:
        value = super().changeable(node)
        return self._arguments if value is self._parsed else value

    def _owner(self, method: ast.Attribute) -> Any:
        """Returns what a method is called on. In `config.model.update(...)`, that is made if need be."""
        if method.attr == "update" and isinstance(method.value, ast.Attribute | ast.Subscript):
            return self.changeable(method.value)
        return self.value(method.value)

    def _call_container(self, owner: Any, name: str, node: ast.Call) -> Any:
        if name == "update" and isinstance(owner, dict):
            self.changes.update(owner, self._given(name, node), node.lineno)
            return None
        arguments = [self.value(each) for each in node.args]
        return self.changes.call(owner, name, arguments, self.code(node), node.lineno)

    def _call_config(self, built: Built, name: str, node: ast.Call) -> Any:
        if name in WITHOUT_SETTINGS or name.startswith("get_"):
            self.changes.update(built.settings, _only(self.keywords(node), "env"), node.lineno)
            return built if name == "to_dict" else self.code(node)
        if name == "copy":
            require_small(built.settings)
            return self._new(Built(built.algorithm, copy.deepcopy(built.settings)))
        line = node.end_lineno or node.lineno
        changes = self._given(name, node)
        for key, value in changes.items():  # RLlib merges these into what it has.
            old = built.settings.get(key)
            if isinstance(value, dict) and isinstance(old, dict):
                changes[key] = merged(old, value, line)
            elif isinstance(value, dict) and isinstance(old, Code):
                changes[key] = {f"{ANY_KEYS}{line}": old} | value
        out_of_reach = () if name in ("environment", *WITH_A_DICT) else ENV_KEYS
        kept = {key: built.settings[key] for key in out_of_reach if key in built.settings.keys() - changes}
        self.changes.update(built.settings, changes, line)
        built.settings |= kept
        return built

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
        return given | self.keywords(node)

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
        if isinstance(value, Code) and value.name:
            self.envs[name] = value

    def _note_option(self, function: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
        """Notes the defaults of the command's options, which stand for `args.NAME`."""
        if function == "add_argument" and "default" in keywords:
            flags = [each for each in arguments if isinstance(each, str) and each.startswith("--")]
            if flags and "dest" not in keywords:
                self._arguments[flags[0][2:].replace("-", "_")] = keywords["default"]
        elif function == "set_defaults":
            self._arguments |= keywords
        elif function == EXAMPLES_PARSER:
            self._arguments |= EXAMPLES_ARGUMENTS
            for name, criterion in EXAMPLES_STOPS.items():
                if f"default_{name}" in keywords:
                    self._arguments[f"stop_{name}"] = keywords[f"default_{name}"]
                    self.examples_stop[criterion] = keywords[f"default_{name}"]

    def _note_training(self, function: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
        """Notes a call such as `tune.run("PPO", config={...})` or `PPOTrainer(env=..., config={...})`."""
        algorithm = _algorithm(TRAINER_CLASS, function)
        config = keywords.get("config", keywords.get("param_space"))
        if algorithm and config is None and arguments:
            config = arguments[0]
        if function in ("run", "Tuner"):
            trainable = arguments[0] if arguments else keywords.get("trainable")
            named = trainable.text if isinstance(trainable, Code) else trainable
            algorithm = _algorithm(TRAINER_CLASS, named) if isinstance(named, str) else None
        if isinstance(config, dict) and algorithm:
            config = self._new(Built(algorithm, dict(config)))
        if isinstance(config, Built):
            config.settings |= _only(keywords, "env")
            config.stop = self.stop

    def _new(self, built: Built) -> Built:
        self.configs.append(built)
        return built


def _algorithm(pattern: re.Pattern[str], name: str) -> str | None:
    found = pattern.fullmatch(name.rpartition(".")[2])
    return found[1].upper() if found and found[1].upper() in ALGORITHMS else None


def _only(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {key: values[key]} if key in values else {}

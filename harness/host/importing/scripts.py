"""Finds the RLlib configs that a Python file builds, by following its statements without running them."""

import ast
import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from harness.host.importing.expressions import Expressions, last_name, parse
from harness.host.importing.values import Code, require_small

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
WITHOUT_SETTINGS = ("to_dict", "build", "build_algo", "build_learner", "validate", "freeze", "get")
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
ARGUMENTS = Code("the command's arguments")
# Unlike a dict's, a DefaultModelConfig's own default for this overrides that of PPO.
MODEL_CLASS_DEFAULTS = {"vf_share_layers": True}


@dataclass(eq=False)
class Built:
    """An AlgorithmConfig, or a dict that is handed to an algorithm."""

    algorithm: str
    settings: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    stop: Any = None


def read(text: str, module: str) -> Any:
    """Returns the file's configs as Tune's experiments by name, or else RL Zoo's `hyperparams`."""
    script = Script(module)
    script.follow(parse(text).body)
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


class Script(Expressions):
    """A function's body, a loop's or a branch is a block, which may or may not run.

    What a block does to its own values counts. A change to an outer value is noted as `Code` beside it.
    """

    def __init__(self, module: str) -> None:
        super().__init__()
        self.configs: list[Built] = []
        self.stop: Any = None
        self.examples_stop: dict[str, Any] = {}
        self.envs: dict[str, Code] = {}  # the classes that are registered, by their names
        self.lost: dict[str, Code] = {}  # changes to what may be one of the configs
        self._module = module
        self._arguments: dict[str, Any] = {}  # the defaults of the command's options
        self._block: object = None
        self._homes: dict[int, tuple[Any, object]] = {}  # each dict and its block, by its id

    def follow(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._follow(statement)

    def value(self, node: ast.expr) -> Any:
        value = super().value(node)
        settings = value.settings if isinstance(value, Built) else value
        if isinstance(settings, dict):
            self._homes.setdefault(id(settings), (settings, self._block))
        return value

    def attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        if owner is ARGUMENTS:
            return self._arguments.get(node.attr, self.code(node))
        if isinstance(owner, Built):
            return owner.settings.get(node.attr, self.code(node))
        if not (isinstance(owner, Code) and owner.name):
            return self.code(node)
        if node.attr == "DEFAULT_CONFIG":
            return {}
        return Code(ast.unparse(node), f"{owner.name.replace(':', '.')}:{node.attr}")

    def call(self, node: ast.Call) -> Any:
        name = last_name(node.func)
        owner = self.value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        if isinstance(owner, Built):
            return self._call_config(owner, name, node)
        if isinstance(owner, dict):
            return self._call_dict(owner, name, node)
        if name in ("dict", "int", "float"):
            return super().call(node)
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
        return ARGUMENTS if name == "parse_args" else self.code(node)

    def _follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign():
                value = self.value(statement.value)
                for target in statement.targets:
                    self._assign(target, value)
            case ast.AnnAssign(value=ast.expr() as node):
                self._assign(statement.target, self.value(node))
            case ast.AugAssign():
                changed = ast.BinOp(statement.target, statement.op, statement.value)
                self._assign(statement.target, self.value(changed))
            case ast.Expr(value=ast.expr() as node) | ast.Return(value=ast.expr() as node):
                self.value(node)
            case ast.Import() | ast.ImportFrom():
                self._import(statement)
            case ast.ClassDef():
                self.names[statement.name] = Code(statement.name, f"{self._module}:{statement.name}")
            case ast.FunctionDef():
                self.names[statement.name] = Code(statement.name, f"{self._module}:{statement.name}")
                parameters = [each.arg for each in ast.walk(statement.args) if isinstance(each, ast.arg)]
                self._follow_block(statement.body, parameters)
            case ast.If() if ast.unparse(statement.test) == "__name__ == '__main__'":
                self.follow(statement.body)
            case ast.With() | ast.Try():
                self.follow(statement.body)
            case ast.If() | ast.While() | ast.For():
                self._follow_branches(statement)

    def _follow_branches(self, statement: ast.If | ast.While | ast.For) -> None:
        varying = _names_in(statement.target) if isinstance(statement, ast.For) else []
        for body in (statement.body, statement.orelse):
            for name, value in self._follow_block(body, varying).items():
                if name not in self.names and isinstance(value, Built):
                    self.names[name] = value
                elif value is not self.names.get(name):
                    self.names[name] = Code(f"{name}, which line {statement.lineno} may change")

    def _follow_block(self, body: list[ast.stmt], unknown: list[str]) -> dict[str, Any]:
        """Follows statements that may not run. Returns the names as they would be afterwards."""
        outer_names = self.names
        outer_block = self._block
        self.names = outer_names | {name: Code(name) for name in unknown}
        self._block = body
        self.follow(body)
        inner_names = self.names
        self.names = outer_names
        self._block = outer_block
        return inner_names

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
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

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
            if isinstance(value, Built) and not value.name:
                value.name = target.id
            if target.id == "stop":
                self.stop = value
        elif isinstance(target, ast.Attribute | ast.Subscript):
            key = target.attr if isinstance(target, ast.Attribute) else self.key(target.slice)
            owner = self._changeable(target.value)
            if owner is not None:
                self._change(owner, {key: value}, target.lineno)
            elif isinstance(target, ast.Subscript) and "config" in last_name(target.value).lower():
                self._note_lost([key], target.lineno)
        else:
            self.names |= {name: Code(name) for name in _names_in(target)}

    def _changeable(self, node: ast.expr) -> dict[str, Any] | None:
        """Returns the dict that an expression stands for. One of RLlib's defaults, as `model`, is made."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            value = self.value(node)
            if value is ARGUMENTS:
                return self._arguments
            return value.settings if isinstance(value, Built) else _as_dict(value)
        owner = self._changeable(node.value)
        if owner is None:
            return None
        key = node.attr if isinstance(node, ast.Attribute) else self.key(node.slice)
        inner = owner.setdefault(key, {})
        self._homes.setdefault(id(inner), (inner, self._home(owner)))
        return _as_dict(inner)

    def _home(self, settings: dict[str, Any]) -> object:
        return self._homes.get(id(settings), (None, None))[1]

    def _change(self, settings: dict[str, Any], changes: dict[str, Any], line: int) -> None:
        if self._home(settings) is self._block:
            settings.update(changes)
            return
        for key in changes:
            settings[f"{key} at line {line}"] = Code("a change that may or may not be reached")

    def _call_dict(self, owner: dict[str, Any], name: str, node: ast.Call) -> Any:
        if name == "copy":
            return dict(owner)
        if name == "update":
            self._change(owner, self._given(name, node), node.lineno)
        return self.code(node)

    def _call_config(self, built: Built, name: str, node: ast.Call) -> Any:
        if name in WITHOUT_SETTINGS or name.startswith("get_"):
            self._change(built.settings, _only(self.keywords(node), "env"), node.lineno)
            return built if name == "to_dict" else self.code(node)
        if name == "copy":
            require_small(built.settings)
            return self._new(Built(built.algorithm, copy.deepcopy(built.settings)))
        changes = self._given(name, node)
        for key, value in changes.items():  # RLlib merges these into what it has.
            if isinstance(value, dict) and isinstance(built.settings.get(key), dict):
                changes[key] = built.settings[key] | value
        self._change(built.settings, changes, node.end_lineno or node.lineno)
        return built

    def _given(self, method: str, node: ast.Call) -> dict[str, Any]:
        """Returns the settings that a method is called with."""
        given: dict[str, Any] = {}
        names = SETTERS.get(method, [])
        for place, argument in enumerate(node.args):
            value = self.value(argument)
            if method in WITH_A_DICT and isinstance(value, dict):
                given |= value
            elif place < len(names):
                given[names[place]] = value
            else:
                given[f"{method} at line {argument.lineno}"] = self.code(argument)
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


def _as_dict(value: Any) -> dict[str, Any] | None:
    return value if isinstance(value, dict) else None


def _only(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {key: values[key]} if key in values else {}


def _names_in(node: ast.expr) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]

"""Random scripts, beside what running them with the installed RLlib gives.

Each value of an import must be the one that is trained with, or else be unknown.
"""

import copy
import importlib
import random
import runpy
import textwrap

import pytest
from ray.rllib.algorithms.dqn import DQNConfig

from harness.host.importing import scripts
from harness.host.importing.values import has_code, is_open

SCRIPTS_PER_SEED = 150
START = """\
G = 1
H = [2]
K = [3]
T = {"lr": 4, "hiddens": H}
U = {"lr": 5, "hiddens": [6]}
E = {"a": U, "b": T}
R = {"type": "Own", "capacity": 7}
class C:
    t = U
    h = K
config = DQNConfig()
"""
END = """
config.training(gamma=G, epsilon=[T["lr"], U["lr"], K, H, T["hiddens"], R["capacity"]])
config.build()
"""
# The module that the scripts import. An import cannot see into it.
HELPERS = """\
from contextlib import suppress
from copy import deepcopy
kept = []
YES = True
NO = False
KEY = "lr"
def same(value):
    return value
def fail():
    raise OSError
def keep(value):
    kept.append(value)
def change_kept():
    for each in list(kept):
        if callable(each):
            each()
        elif isinstance(each, list):
            each.append(-1)
        else:
            each["lr"] = -2
"""
# In these, each word in angle brackets is replaced by one of its choices.
CHOICES = {
    "number": ["<new>", "<new>", "G", 'T["lr"]', 'U.get("lr", <new>)', "config.lr"],
    "list": ["H", "K", "H", "K", "[<new>]", "C.h", 'T["hiddens"]', "config.hiddens", "H.copy()", "same(K)"],
    "dict": [
        *["T", "U"] * 4,
        *["C.t", 'E["a"]', 'E["b"]', "same(T)", "(T if <flag> else U)", "deepcopy(T)", "{**U, KEY: <new>}"],
        *['{"lr": <number>, "hiddens": <list>}', "dict(T, lr=<new>)"],
    ],
    "section": [
        *["config.model", "config.env_config", 'config["model"]', 'config.get("env_config")', "R", "S"],
        *["config.replay_buffer_config", "config.model_config", "config.to_dict()"],
    ],
    "flag": ["YES", "NO"],
    "simple": [
        "G = <number>",
        "<list>.append(<new>)",
        "H = <list>",
        "K = <list>",
        "K += [<new>]",
        "H, K = K, H",
        "[each.append(<new>) for each in [<list>]]",
        "<flag> or <dict>.update(lr=<new>)",
        "<dict>.update(<dict>)",
        "T = <dict>",
        "U = <dict>",
        "T, U = U, T",
        '<dict>["lr"] = <number>',
        '<dict>["lr"] = <number>',
        '<dict>["hiddens"] = <list>',
        '<dict>["lr"] += 1',
        "<dict>.update(lr=<number>)",
        "<dict>.update({KEY: <new>})",
        'E["a"] = <dict>',
        'E["b"] = <dict>',
        "C.t = <dict>",
        "C.h = <list>",
        "S = <section>",
        '<section>["lr"] = <new>',
        '<section>["capacity"] = <new>',
        'S["hiddens"] = <list>',
        '<section>.setdefault("capacity", <new>)',
        "keep(<dict>)",
        "keep(<list>)",
        "keep(<section>)",
        "keep(f)",
        "change_kept()",
        "f()",
        "f()",
        "same(f)()",
        "f = lambda: <dict>.update(lr=<new>)",
        "config.lr = <number>",
        'config.pop("lr")',
        "config.training(**<dict>)",
        "config.training(model=<dict>)",
        "config.training(hiddens=<list>)",
        "config.training(replay_buffer_config=R)",
        'config.training(replay_buffer_config={"capacity": <new>})',
        'config.training(replay_buffer_config={"type": "PrioritizedEpisodeReplayBuffer"})',
        "config.environment(env_config=<dict>)",
        "config.environment(env_config=E)",
        'config.environment(env_config={"a": {"lr": <new>}})',
        "config.rl_module(model_config=<dict>)",
        'config.rl_module(model_config={"capacity": <new>})',
        'config.update_from_dict({"model": <dict>, "lr": <number>})',
    ],
}
COMPOUND = [
    "if <flag>:\n<body>",
    "if <flag>:\n<body>\nelse:\n<body>",
    "for _ in range(3):\n<body>",
    "for _ in range(3):\n<body>\n    if <flag>:\n        break\n<body>",
    "while not <list>.count(0):\n<body>\n    break",
    "for T in [T, U]:\n<body>",
    "try:\n<body>\n    fail()\n<body>\nexcept OSError:\n<body>",
    "with suppress(OSError):\n    fail()\n<body>",
]
AT_THE_TOP = [
    "def f():\n<body>",
    "def f():\n<body>\n    if <flag>:\n        return\n<body>",
    "def f():\n    global G\n    G = <new>",
    "def g():\n    return <list>\nsame(g)().append(<new>)",
    "def g(n):\n    T['lr'] = n\n    if n:\n        g(n - 1)\ng(2)",
    "class D:\n    H = []\n    def run(self):\n        H.append(<new>)\nd = D()\n<simple>\nd.run()",
    "from random_script_constants import *",
]
SECTIONS = {"model": "model", "env_config": "env_config", "model_config": "_model_config"}
COMPARED = {name: name for name in ("lr", "gamma", "epsilon", "hiddens", "replay_buffer_config")} | SECTIONS


class Writer:
    def __init__(self, seed):
        self._rng = random.Random(seed)
        self._numbers = iter(range(10, 10**9))

    def script(self):
        lines = [self._statement(AT_THE_TOP) for _ in range(self._rng.randint(1, 7))]
        ending = self._rng.choice(["", "", self._filled("<simple>")])
        return "\n".join(
            ["from random_script_helpers import *", START, "S = {}\nf = dict", *lines, END, ending]
        )

    def _statement(self, others=()):
        is_simple = self._rng.random() < (0.65 if others else 0.9)
        return self._filled("<simple>" if is_simple else self._rng.choice([*COMPOUND, *others]))

    def _filled(self, text):
        while "<" in text:
            before, _, rest = text.partition("<")
            word, _, after = rest.partition(">")
            text = before + self._choice(word) + after
        return text

    def _choice(self, word):
        if word == "new":
            return str(next(self._numbers))
        if word == "body":
            lines = [self._statement() for _ in range(self._rng.randint(1, 3))]
            return textwrap.indent("\n".join(lines), "    ")
        return self._rng.choice(CHOICES[word])


def trained_with(path):
    """Runs a script, and returns the values that it builds an algorithm with, or None if it fails."""
    built = []

    class Config(DQNConfig):
        def build(self):
            built.append(copy.deepcopy({name: getattr(self, each) for name, each in COMPARED.items()}))

    try:
        runpy.run_path(str(path), {"DQNConfig": Config})
    except (KeyError, RecursionError, TypeError, UnboundLocalError):
        return None
    return built[0]


def compare(ours, theirs, default, key):
    """Yields the key of each value that is known, and whether it is right."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        default = default if isinstance(default, dict) else {}
        for name, value in ours.items():
            yield from compare(value, theirs.get(name), default.get(name), f"{key}.{name}")
        if not is_open(ours):
            for name in theirs.keys() - ours.keys():
                if theirs[name] != default.get(name):
                    yield f"{key}.{name}", False
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from compare(*pair, None, f"{key}.{place}")
    elif not has_code(ours):
        yield key, ours == theirs


@pytest.mark.parametrize("seed", range(4))
def test_a_value_is_what_running_gives_or_is_unknown(seed, tmp_path, monkeypatch):
    (tmp_path / "random_script_helpers.py").write_text(HELPERS)
    (tmp_path / "random_script_constants.py").write_text("G = -3\nH = [-4]\n")
    monkeypatch.syspath_prepend(tmp_path)
    helpers = importlib.import_module("random_script_helpers")
    defaults = {name: getattr(DQNConfig(), each) for name, each in COMPARED.items()}
    writer = Writer(seed)
    known = 0
    for _ in range(SCRIPTS_PER_SEED):
        text = writer.script()
        (tmp_path / "train.py").write_text(text)
        helpers.kept.clear()
        theirs = trained_with(tmp_path / "train.py")
        if theirs is None:
            continue
        (experiment,) = scripts.read(text, "train").values()
        ours = {
            key: each for key, each in experiment["config"].items() if key in COMPARED or is_open({key: 0})
        }
        for key, is_right in compare(ours, theirs, defaults, "config"):
            assert is_right, f"{key} of:\n{text}"
            known += 1
    assert known > 3 * SCRIPTS_PER_SEED

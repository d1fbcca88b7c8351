"""A change to a script's value is followed, or else the value is listed. It is never translated stale."""

import pytest

from harness.errors import Refused
from harness.host.importing import scripts
from harness.host.importing.values import has_code

START = 'H = [32]\nT = {"lr": 0.1, "gamma": 0.5}\nG = 0.9\n'
END = '\nconfig = PPOConfig().environment("CartPole-v1").training(**T, lambda_=G, hidden=H)\n'


def settings(before, after=""):
    (experiment,) = scripts.read(START + before + END + after, "train").values()
    return experiment["config"]


@pytest.mark.parametrize(
    "change",
    [
        "H.append(8)",
        "H.extend([8, 4])",
        "A = H\nA += [8]",
        "A = H.copy()\nA.append(8)",
        "A = H + [1]\nA.append(8)",
        'del T["lr"]',
        'G = T.pop("lr")',
        'T.setdefault("lr", 3)\nT.setdefault("clip_param", 3)',
        'A = T\nA |= {"lr": 3}',
        'def f(d, lr=3):\n    d["lr"] = lr\nf(T)',
        'def f():\n    T["lr"] = G\nG = 0.2\nf()',
        "def f():\n    return H\nf().append(8)",
        "print(T, len(H), sorted(H), T.get('lr'))\nfor key, value in T.items():\n    print(key)",
        "try:\n    pass\nfinally:\n    G = 0.1",
    ],
)
def test_a_plain_change_gives_what_python_does(change):
    names = {}
    exec(START + change, names)  # noqa: S102
    assert settings(change) == {
        "env": "CartPole-v1",
        **names["T"],
        "lambda_": names["G"],
        "hidden": names["H"],
    }


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("H.reverse()", "hidden"),
        ("H[0] = 8", "hidden"),
        ("del H[0]", "hidden"),
        ("A = H\nA *= 2", "hidden"),
        ("add = H.append\nadd(8)", "hidden"),
        ("shuffle(H)", "hidden"),
        ("tweak({'a': [H]})", "hidden"),
        ("if x:\n    H.append(8)", "hidden"),
        ("if H.pop():\n    pass", "hidden"),
        ("[H.append(each) for each in x]", "hidden"),
        ("x or H.append(8)", "hidden"),
        ("A, B = H, T\nA.append(8)", "hidden"),
        ("T.clear()", "lr"),
        ("T.update(load())", "lr"),
        ("T = {**T, **load()}", "lr"),
        ("T[name()] = 3", "lr"),
        ("T.pop(name())", "lr"),
        ("if x:\n    del T['lr']", "lr"),
        ("while x:\n    T['lr'] /= 2", "lr"),
        ("for each in [T]:\n    each['lr'] = 3", "lr"),
        ("A = T if x else {}\nA['lr'] = 3", "lr"),
        ("if x:\n    A = T\nA['lr'] = 3", "lr"),
        ("def f():\n    if x:\n        return\n    T['lr'] = 3\nf()", "lr"),
        ("def f():\n    T['lr'] = 3\nlater(f)", "lr"),
        ("class C:\n    def f(self):\n        T['lr'] = 3\nC().f()", "lr"),
        ("def f():\n    global G\n    G = 0.1\nf()", "lambda_"),
        ("try:\n    x()\nexcept OSError:\n    G = 0.1", "lambda_"),
        ("match x:\n    case 1:\n        G = 0.1", "lambda_"),
        ("with x() as G:\n    pass", "lambda_"),
        ("for G in x:\n    pass", "lambda_"),
        ("print(G := 0.1)", "lambda_"),
        ("globals()['G'] = 0.1", "lambda_"),
    ],
)
def test_any_other_change_makes_the_value_unknown(change, key):
    assert has_code(settings(change)[key])


@pytest.mark.parametrize(
    "change",
    [
        "tweak(config)",
        "setattr(config, 'lr', 3)",
        "config.training(**load())",
        "config.update_from_dict(load())",
        "if x:\n    config.lr = 3",
    ],
)
def test_a_change_to_the_config_itself_makes_its_value_unknown(change):
    assert has_code(settings("", change)["lr"])


@pytest.mark.parametrize(
    "use",
    [
        "algo = config.build_algo()\nfor _ in range(3):\n    report(algo.train(), config.lr)",
        "def train(given):\n    given.build().train()\ntrain(config)",
        "tune.Tuner('PPO', param_space=config.to_dict()).fit()",
        "run_rllib_example_script_experiment(config, args)",
    ],
)
def test_training_with_a_config_leaves_it_known(use):
    assert settings("", use) == settings("")


def test_the_report_has_no_stale_value(imported):
    done = imported("a.py", START + "del T['gamma']\nif x:\n    T['lr'] = 3" + END)
    assert done.agent.gamma == 0.99
    assert done.agent.lr == 5e-5
    assert "lr" in done.keys("without_equal")


def test_calls_that_multiply_are_refused(monkeypatch):
    monkeypatch.setattr("harness.host.importing.statements.MOST_STEPS", 5000)
    calls = "".join(f"def f{each + 1}():\n    f{each}()\n    f{each}()\n" for each in range(40))
    with pytest.raises(Refused, match="steps to follow"):
        settings(calls + "f40()")

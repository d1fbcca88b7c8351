"""A change to a script's value is followed, or else the value is listed. It is never translated stale."""

import copy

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
        'T.setdefault("lr", 3)',
        "A = deepcopy(H)\nA.append(8)\nH = A",
        "f = lambda lr: T.update(lr=lr)\nf(3)",
        "for each in range(3):\n    if each:\n        break\nG = 0.1",
        'A = T\nA |= {"lr": 3}',
        'def f(d, lr=3):\n    d["lr"] = lr\nf(T)',
        'def f():\n    T["lr"] = G\nG = 0.2\nf()',
        "def f():\n    return H\nf().append(8)",
        "print(T, len(H), sorted(H), T.get('lr'))\nfor key, value in T.items():\n    print(key)",
        "try:\n    pass\nfinally:\n    G = 0.1",
    ],
)
def test_a_plain_change_gives_what_python_does(change):
    names = {"deepcopy": copy.deepcopy}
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
        ("names = globals()\nG = 0.2\nnames['G'] = 0.1", "lambda_"),
        ("from constants import *", "lambda_"),
        ("try:\n    x()\n    G = 0.1\nexcept OSError:\n    pass", "lambda_"),
        ("class C:\n    pass\nC.t = T\nT['lr'] = 1\nA = C.t\nA['lr'] = 3", "lr"),
        ("def f():\n    T['lr'] = 3\nlater(f)\nT = {'lr': 1}\nnow()", "lr"),
        ("def f(n):\n    T['lr'] = n\n    if n:\n        f(n - 1)\nf(2)", "lr"),
        ("for key, value in x:\n    T.update({key: value})", "lr"),
        ("lazy = (T.update(lr=3) for _ in x)\nT['lr'] = 1\nlist(lazy)", "lr"),
        ("runner.run(T)", "lr"),
        ("T.setdefault('clip_param', 3)", "clip_param"),
        ("A = B = []\nfor _ in x:\n    A.append(8)\n    A = B\n    B = H", "hidden"),
        ("def f():\n    return H\nlater(f)", "hidden"),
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
        "if x:\n    if y:\n        other = config\n    other.lr = 3",
        "config.build()\nconfig.lr = 3",
        "tweak(config.to_dict())",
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


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("m = config.model\nm['fcnet_hiddens'] = [8]", "model"),
        ("config['hiddens'].append(8)", "hiddens"),
        ("config.model_config['fcnet_hiddens'] = [8]\nconfig.lr = config.model_config", "lr"),
        ("config.update_from_dict({'lambda': 0.5})", "lambda_"),
    ],
)
def test_a_change_by_another_way_makes_a_setting_unknown(change, key):
    assert has_code(settings("", change)[key])


@pytest.mark.parametrize(
    ("change", "key", "value"),
    [
        ("config.training(model=M)\nM['a'] = 2", "model", {"a": 1}),
        ("config.environment(env_config=M)\nM['a'] = 2", "env_config", {"a": 1}),
        ("config.rl_module(model_config=M)\nM['a'] = 2", "model_config", {"a": 2}),
        ("config.rl_module(model_config=M).rl_module(model_config={'b': 2})", "model_config", {"b": 2}),
        ("d = config.to_dict()\nd['lr'] = 3\nconfig.build()", "lr", 0.1),
        ("d = config.to_dict()\nd['lr'] = 3\ntune.run('PPO', config=d)", "lr", 3),
        ("config.pop('lr')", "lr", 0.1),
    ],
)
def test_a_config_copies_or_keeps_a_dict_as_rllib_does(change, key, value):
    assert settings("M = {'a': 1}", change)[key] == value


def test_each_run_of_tune_has_its_own_values_and_its_own_stop():
    text = (
        "d = {'model': {'a': 1}}\ntune.run('PPO', config=d, stop={'timesteps_total': 5})\n"
        "d['model']['a'] = 2\ntune.run('PPO', config=d)"
    )
    first, second = scripts.read(text, "train").values()
    assert first["config"] == {"model": {"a": 1}}
    assert first["stop"] == {"timesteps_total": 5}
    assert second["config"] == {"model": {"a": 2}}
    assert second["stop"] is None


def test_an_option_has_the_value_that_argparse_gives():
    option = "parser.add_argument('--g', type=float, default='0.5')\n"
    assert settings(option + "G = parser.parse_args().g")["lambda_"] == 0.5
    assert has_code(settings(option + "G = parser.parse_args(['--g', '1']).g")["lambda_"])
    assert has_code(
        settings(option + "if x:\n    parser.set_defaults(g=1)\nG = parser.parse_args().g")["lambda_"]
    )


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("training(replay_buffer_config={'type': pick()})", "replay_buffer_config.type"),
        ("environment(env_config=load())", "env_config"),
        ("environment(constants.ENV_ID)", "env"),
        ("environment(Settings.Env)", "env"),
    ],
)
def test_an_unknown_value_is_listed_and_not_guessed(imported, change, key):
    start = "import constants\nclass Settings:\n    Env = 'Acrobot-v1'\n"
    done = imported("a.py", f"{start}DQNConfig().environment('CartPole-v1').{change}", "env.id=CartPole-v1")
    assert key in done.keys("without_equal")
    assert done.agent.prioritized


def test_an_unknown_wrapper_of_the_zoos_is_listed(imported):
    text = "hyperparams = {'CartPole-v1': dict(n_timesteps=9, env_wrapper=[pick(), {pick(): {}}])}"
    assert [each.given for each in imported("ppo.py", text).done.without_equal] == ["one of env_wrapper"] * 2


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

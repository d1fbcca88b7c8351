"""What is read and what is written: nothing runs, text stays text, and no file is lost."""

import json
import random

import pytest

from harness.cli.main import main
from harness.errors import Refused
from harness.host.importing import rllib, rllib_keys, zoo

SMALL = "run: DQN\nenv: CartPole-v1\nconfig: {lr: 1e-3}\n"


def doubling(first, line):
    return "\n".join([first, *(line.format(new=each + 1, old=each) for each in range(40))])


def test_a_file_as_windows_saves_it_is_read(imported):
    assert imported("A.YAML", "\ufeff" + SMALL.replace("\n", "\r\n")).agent.lr == 0.001


def test_a_file_is_replaced_only_when_asked(imported):
    path = imported("a.yaml", SMALL).done.path
    path.write_text("mine")
    with pytest.raises(Refused, match="exists already"):
        imported("a.yaml", SMALL)
    assert path.read_text() == "mine"
    assert imported("a.yaml", SMALL, force=True).agent.lr == 0.001
    with pytest.raises(Refused, match="is the file to import"):
        imported("a.yaml", SMALL, output="a.yaml", force=True)


def test_text_stays_text(imported):
    texts = ["${oc.env:HOME}", r"a\${seed}", "1e3", "null", "4:00", "# @package x", "a\nb: c", "é", "0x1f"]
    kwargs = {"texts": texts, "defaults": ["x"], "${seed}": 1}
    directives = {"made": {"_object_": "math:sqrt"}, "open": "???", "nested": [{"_target_": "math.sqrt"}]}
    config = {"env_config": kwargs | directives, "x\n# @package agent\nseed: 7": 1, "hydra": {"run": 1}}
    done = imported("a.json", json.dumps({"run": "PPO", "env": "My${seed}-v0", "config": config}))
    assert done.config.env.kwargs == kwargs
    assert done.config.env.id == "My${seed}-v0"
    assert done.config.seed == 0
    assert done.keys("without_equal") >= {f"env_config.{name}" for name in directives}


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("ppo.yml", "CartPole-v1: {policy_kwargs: \"open('ran', 'w')\"}", "policy_kwargs"),
        ("ppo.yml", "CartPole-v1: {policy_kwargs: 'dict(net_arch=[9**9**9])'}", "policy_kwargs.net_arch"),
        ("a.yaml", f"{SMALL}gamma: !!python/object/apply:builtins.open [ran, w]", "gamma"),
    ],
)
def test_code_is_reported_and_not_evaluated(imported, tmp_path, name, text, key):
    assert key in imported(name, text).keys("without_equal")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", doubling("a0: &a0 [1]", "a{new}: &a{new} [*a{old}, *a{old}]"), "expands to over"),
        (
            "a.yaml",
            doubling("a0: &a0 {x: 1}", "a{new}: &a{new} {{<<: [*a{old}, *a{old}]}}"),
            "expands to over",
        ),
        ("a.yaml", "a: &a [*a]", "expands to over"),
        (
            "a.py",
            doubling("a0 = [1]", "a{new} = [a{old}, a{old}]") + "\nPPOConfig().training(x=a40)",
            "expands",
        ),
        ("a.json", "[" * 100_000, "levels of nesting"),
        ("a.json", "{'lr': 1}", "At line 1, it is not valid JSON"),
        ("a.yaml", "lr: 1\n\tgamma: 1", "At line 2"),
        ("a.yaml", "x" * 2**21, "larger than 1 MiB"),
        ("a.yaml", "", "has no `key: value` lines"),
        ("a.yaml", "colour: red", "has none of the keys"),
        ("a.yaml", "agent: {lr: 1}", "is a config of ours already"),
        ("a.py", "def (", "At line 1, it is not valid Python"),
        ("a.py", "print(1)", "builds no config"),
        ("smoke.yaml", SMALL, "has an experiment smoke of its own"),
        ("a.yaml", SMALL.replace("lr: 1e-3", "lr: -1.5, gamma: 7"), "This config has 2 problems"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_and_nothing_is_written(imported, tmp_path, name, text, words):
    with pytest.raises(Refused, match=words):
        imported(name, text)
    assert not (tmp_path / "conf").exists()


def test_any_value_at_any_key_is_translated_or_refused():
    """Whatever is translated has each of its keys in the report."""
    rng = random.Random(0)
    odd = [
        None,
        True,
        0,
        -1,
        3,
        0.5,
        1e300,
        10**30,
        "x",
        "auto",
        [],
        [2],
        [2, 3],
        [[1, 2]],
        {},
        {"a": 1},
        [{}],
    ]
    others = (
        "env env_config horizon clip_rewards stop.training_iteration stop.time_total_s training_intensity "
    )
    others += (
        "evaluation_interval env_wrapper env_kwargs policy_kwargs.net_arch noise_type use_sde n_timesteps"
    )
    model = [f"{section}.{name}" for section in ("model", "model_config") for name in rllib_keys.MODEL]
    translated = 0
    for _ in range(4000):
        table = rng.choice([zoo.DEFAULTS, rllib_keys.NEW, rllib_keys.OLD])
        algorithm = rng.choice(list(table))
        values = {key: rng.choice(odd) for key in rng.sample([*table[algorithm], *others.split(), *model], 4)}
        if table is zoo.DEFAULTS:
            done = zoo.translate(values, algorithm, "Pendulum-v1", None)
        else:
            done = rllib.translate(values, algorithm, None, is_new=table is rllib_keys.NEW)
        findings = [*done.translated, *done.not_needed, *done.without_equal]
        reported = {key.removesuffix(".a") for each in findings for key in each.keys}
        translated += not done.problems
        assert done.problems or reported >= values.keys(), values
    assert translated > 400


def test_the_command_prints_three_lists_and_how_to_train(imported, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text(SMALL.replace("lr: 1e-3", "lr: 1e-3, framework: tf, noisy: true"))
    assert main(["import", "a.yaml", "budget=small", "-o", "other/experiment/mine.yaml"]) == 0
    translated, not_needed, lacking, ending = capsys.readouterr().out.split("\n\n")[1:]
    assert "  lr=0.001 -> agent.lr=0.001\n" in translated
    assert "framework=tf: our agents use torch" in not_needed
    assert "noisy=true: our DQN is neither" in lacking
    assert f"python -m harness +experiment=mine --config-dir {tmp_path / 'other'}" in ending
    assert "override /budget: small" in (tmp_path / "other/experiment/mine.yaml").read_text()


@pytest.mark.parametrize(
    ("name", "text", "starts"),
    [
        (
            "ppo.yml",
            "CartPole-v1: {gamma: 1.5, batch_size: -4, learning_rate: fast, n_epochs: 2.5, clip_range: -1}",
            ["batch_size=-4", "clip_range=-1", "gamma=1.5", "learning_rate=fast", "n_epochs=2.5"],
        ),
        (
            "a.yaml",
            SMALL.replace("lr: 1e-3", "gamma: 1.5, train_batch_size: lots, model: {fcnet_hiddens: big}"),
            ["gamma=1.5", "model.fcnet_hiddens=big", "train_batch_size=lots"],
        ),
        (
            "sac.yml",
            "Pendulum-v1: {n_envs: 1, tau: 3, gradient_steps: 4, target_update_interval: 2, gamma: x}",
            ["gamma=x", "tau=3, target_update_interval=2"],
        ),
    ],
)
def test_all_bad_values_are_listed_at_once_under_their_own_names(imported, name, text, starts):
    with pytest.raises(Refused) as refusal:
        imported(name, text)
    lines = str(refusal.value).splitlines()[1:]
    assert sorted(line.removeprefix("- ").partition(":")[0] for line in lines) == starts


def test_a_bad_value_of_the_command_keeps_our_name(imported):
    with pytest.raises(Refused, match=r"^agent\.lr=-1"):
        imported("a.yaml", SMALL, "agent.lr=-1")


@pytest.mark.parametrize(
    ("updates", "tau", "reason"),
    [(1, 0.5, "the interval does nothing"), (8, 1 - 0.5**0.25, "2 of a round's 8")],
)
def test_sacs_target_interval_is_explained(updates, tau, reason):
    values = {"tau": 0.5, "target_update_interval": 4, "gradient_steps": updates}
    done = zoo.translate(values, "sac", "Pendulum-v1", None)
    (finding,) = [each for each in done.translated + done.without_equal if "tau" in each.keys]
    assert done.settings["agent.tau"] == pytest.approx(tau, rel=1e-5)
    assert reason in finding.outcome

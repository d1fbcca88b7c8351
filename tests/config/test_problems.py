"""A bad config gets one refusal, which lists all of its problems and invents none."""

import pytest

from harness import api
from harness.config import compose
from harness.config.folders import Folders
from harness.errors import Refused


def problems(overrides, sources=compose.OURS_ALONE):
    with pytest.raises(Refused) as refusal:
        compose.compose(overrides, sources)
    first, *others = str(refusal.value).splitlines()
    if not others:
        return [first]
    assert first == f"This config has {len(others)} problems:"
    return [line.removeprefix("- ") for line in others]


def test_each_problem_is_listed_as_it_would_be_alone():
    mistakes = [
        ["trian.steps=5"],
        ["eval.episods=5"],
        ["no_value"],
        ["search.trials=4"],
        ["agent.learning_rate=0.1"],
        ["agent.clip=0.1"],
        ["agent.gamma=2"],
        ["agent.conv=[[8,0,1]]"],
        ["checkpoint.keep=0"],
        ["budget.memory=lots"],
        ["seed=-1"],
        ["launcher.partition=long"],
        ["budget.gpus=1", "train.portable=true"],
        ["env.vector=true", "env.isolate=true"],
        ["agent.hindsight_share=0.5"],
        ["agent.head_activation=tanh"],
        ["agent.model.use_attention=true"],
        ["agent.model.dim=84"],
        ["env.data=[s3://bucket/maps]"],
        ["env.kwargs.password=hunter2hunter2"],
        ["track.project=mine"],
    ]
    alone = [problem for each in mistakes for problem in problems(each)]
    assert len(alone) == len(mistakes)
    assert sorted(problems([line for each in mistakes for line in each])) == sorted(alone)


def test_a_files_problems_are_listed_with_the_commands(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "defaults: [{override /env: gym}]\nenv: {idd: CartPole-v1}\ntrain: {steps: -1}\nextra: {a: 1}\n"
    (tmp_path / "experiment/bad.yaml").write_text(text)
    found = problems(["+experiment=bad", "eval.episods=1"], compose.Sources(Folders(tmp_path)))
    assert sorted(found) == [
        "There is no setting env.idd. Did you mean env.id?",
        "There is no setting eval.episods. Did you mean eval.episodes?",
        "There is no setting extra.",
        "env.id needs a value: add env.id=... to the command.",
        "train.steps=-1: must be greater than or equal to 1.",
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        ["agent=ppo", "agent.recurrent=lstn", "agent.recurrent_size=32"],
        ["agent.compiled=false", "env=cartpole", "train.overlap=true", "train.runners=-1"],
        ["agent=pop", "agent.clip=0.1"],
        ["eval.episodes=none", "eval.best_episodes=2"],
    ],
)
def test_the_stand_in_for_a_bad_value_causes_no_further_problem(overrides):
    assert len(problems(overrides)) == 1


def test_a_resumes_overrides_are_listed_too():
    config = compose.compose([])
    with pytest.raises(Refused, match="This config has 3 problems"):
        compose.changed(config, ["train.stpes=1", "checkpoint.keep=0", "budget.gpus=7"])


@pytest.mark.parametrize(
    "choice", ["runtime: local", "env: cartpole", "agent: ppo", "budget: small", "launcher: slurm"]
)
def test_a_groups_choice_written_as_a_key_gets_advice_that_works(tmp_path, choice):
    file = tmp_path / "experiment/mine.yaml"
    file.parent.mkdir()
    sources = compose.Sources(Folders(tmp_path))
    file.write_text(f"# @package _global_\n{choice}\n")
    (problem,) = problems(["+experiment=mine"], sources)
    advice = f"defaults: [override /{choice}]"
    assert advice in problem
    file.write_text(f"# @package _global_\n{advice}\n")
    assert compose.compose(["+experiment=mine"], sources) == compose.compose([choice.replace(": ", "=")])


def test_a_sweep_lists_its_unknown_keys_with_its_bad_values():
    overrides = ["seed=1,2", "trian.steps=5", "agent.gamma=0.9,2", "checkpoint.keep=0", "sweep.memory=4g,8g"]
    with pytest.raises(Refused) as refusal:
        api.sweep([*overrides, "env=gym", "env.id=choice("])
    first, *others = str(refusal.value).splitlines()
    assert first == "This config has 5 problems:"
    for words in ("trian.steps", "agent.gamma=2", "checkpoint.keep=0", "whole sweep", "Cannot read env.id"):
        assert sum(words in line for line in others) == 1, words


@pytest.mark.parametrize("more", [[], ["trian.steps=5"]])
def test_a_sweep_over_agents_lists_no_key_that_only_defines_one_of_them(more):
    with pytest.raises(Refused, match=r"agent=dqn has no setting agent\.clip") as refusal:
        api.sweep(["agent=dqn,custom", "agent.clip=0.1", "agent.target=a.B", *more])
    assert "agent.target" not in str(refusal.value).replace("agent.target=a.B", "")

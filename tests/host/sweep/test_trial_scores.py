"""How a search's trials are scored and compared."""

import csv
import math

import pytest

from harness import api
from harness.config.compose import compose_for_sweep
from harness.host.supervise.progress import SILENT
from harness.host.sweep import closing, resuming, sampling, trial_scores, trials
from harness.host.sweep.trial_scores import Mark, Scorer
from harness.storage import policies, record, sweeps, tables
from harness.storage.folder import SweepFolder
from harness.storage.scoring import Episode, Score
from tests.host.sweep.searches import Search
from tests.support import ENVS, QUICK

BY_RETURN = "search.metric=return"
BY_EVALUATION = ("search.metric=eval_return", "eval.episodes=20")
LUCKY_AT_LAST = [100] * 38 + [500] * 2
STEADY = [200] * 40


def closed(search):
    return closing.close(search.folder, search.record)


def prepared_for_resume(search, *overrides):
    """Does all that a resume does before it starts trials."""
    sweep = search.record
    resuming.amend(search.folder, sweep, overrides, SILENT.say)
    sweep.write(search.folder)
    return list(resuming.reopen_jobs(search.folder, sweep))


def test_two_lucky_episodes_do_not_make_the_best_trial(tmp_path):
    search = Search(tmp_path, BY_RETURN, "search.trials=2")
    search.add_played(0, LUCKY_AT_LAST)
    search.add_played(1, STEADY)
    result = closed(search)
    assert [job.score for job in result.jobs] == [140, 200]
    assert (
        "The best trial is 001, with return 200 over its last 20 episodes. That score chose it"
        in result.message
    )
    assert (
        f"For a score that chose nothing: python -m harness eval {search.folder.job(1).path}"
        in result.message
    )


def test_short_episodes_all_count_over_the_last_tenth_of_the_steps(tmp_path):
    search = Search(tmp_path, BY_RETURN)
    job = search.add_played(0, [0] * 980 + [10] * 20)
    assert Scorer.of(search.record).at_end(job) == Mark(2, 4000, 100)


def test_an_info_key_is_averaged_over_as_many_episodes(tmp_path):
    search = Search(tmp_path, "search.metric=info/success")
    rows = [{"step": step, "info/success": int(step == 4000)} for step in range(200, 4001, 200)]
    job = search.add(0, rows, [(step, 0) for step in range(100, 4001, 100)])
    assert Scorer.of(search.record).at_end(job) == Mark(0.1, 4000, 20)


def test_too_few_episodes_name_no_best_trial_until_the_user_accepts_them(tmp_path):
    search = Search(tmp_path, BY_RETURN, "search.trials=2")
    search.add_played(0, [400, 500])
    search.add_played(1, STEADY)
    result = closed(search)
    assert result.exit_code == 1
    assert "search.episodes=2" in result.message
    assert not search.folder.best.exists()

    result = api.resume(tmp_path, ["search.episodes=2"])
    assert result.exit_code == 0
    assert "The best trial is 000" in result.message


def test_a_trial_is_compared_only_over_enough_episodes(tmp_path):
    search = Search(tmp_path, BY_RETURN)
    search.add_played(0, [200] * 80)
    search.add_played(1, LUCKY_AT_LAST[20:], steps=2000, state="stopped")
    trial = trials.Trial(search.folder, search.entries[1])
    assert not trial.is_pruned(1000)  # It has ended ten episodes.
    assert trial.is_pruned(2000)
    verdict = trial.verdict("stopped", None)
    assert verdict.verdict == "pruned"
    assert verdict.step == 2000
    assert verdict.score == 140


def test_a_resumed_trial_is_not_compared_again_at_a_rung_that_it_has_passed(tmp_path):
    search = Search(tmp_path, BY_RETURN)
    search.add_played(0, [200] * 80)
    search.add_played(1, [100] * 30, steps=1400, state="stopped")
    assert trials.Trial(search.folder, search.entries[1]).is_pruned(1400)
    resumed = trials.Trial(search.folder, search.entries[1])
    resumed.starts_at(1200)
    assert not resumed.is_pruned(1400)


def test_a_trial_that_ended_before_it_was_stopped_is_done_in_the_index_and_the_table(tmp_path):
    search = Search(tmp_path, BY_RETURN, "search.trials=2")
    search.add_played(0, STEADY, verdict="pruned", score=7, rules=2)
    search.add(1, [{"step": 4000, "return": math.nan}])
    assert api.status(tmp_path)["jobs"][0]["state"] == "pruned"
    closed(search)
    with search.folder.table.open() as table:
        assert [row["state"] for row in csv.DictReader(table)] == ["done", "failed"]
    assert [(entry.verdict, entry.score) for entry in search.entries] == [(None, 200), ("failed", None)]


def test_no_other_evaluation_stands_in_for_one_that_failed(tmp_path):
    search = Search(tmp_path, *BY_EVALUATION)
    rows = [{"step": 1000, "eval_failed_episodes": 1}, {"step": 2000, "eval_return": 9}]
    job = search.add(0, [*rows, {"step": 4000, "eval_failed_episodes": 1}])
    scorer = Scorer.of(search.record)
    assert [scorer.at_rung(job, rung) for rung in scorer.rungs] == [None, Mark(9, 2000, 20)]
    assert scorer.at_end(job) is None


def test_a_cut_score_is_never_compared_with_a_whole_one(tmp_path):
    search = Search(tmp_path, *BY_EVALUATION, "search.trials=2")
    endless = Score(None, [Episode(1000, 1000, False, 1000)] * 20, is_cut=True)
    falling = Score(None, [Episode(2000, 4000, True, 500)] * 20)
    for number, (cell, score) in enumerate([("eval_return_cut_at_1000", endless), ("eval_return", falling)]):
        job = search.add(number, [{"step": 4000, cell: score.mean_return}])
        job.best.write_bytes(
            policies.Policy({}, 1, judgement=policies.Judgement(score, 1, "", "", False)).pack()
        )
    assert not Scorer.of(search.record).is_outdone(Mark(1000, 1, 20, 1000), [Mark(2000, 1, 20)])
    assert (
        "is 000, with eval_return 1000 over an evaluation of 20 episodes, each cut" in closed(search).message
    )


@pytest.mark.parametrize(
    ("steps", "grace_steps"), [(20000, 5000), (1900, 1000), (1001, 250), (10**6 + 50, 10**5)]
)
def test_a_trial_is_evaluated_before_its_first_rung_and_at_its_end(steps, grace_steps):
    base, settings = compose_for_sweep(
        [f"train.steps={steps}", f"search.grace_steps={grace_steps}", BY_EVALUATION[0]]
    )
    evaluation = trial_scores.reporting_enough(base, settings.search).eval
    assert evaluation.every_steps <= grace_steps
    assert steps % evaluation.every_steps <= steps / 1000
    assert evaluation.episodes == 20


@pytest.mark.parametrize(
    ("overrides", "metric"),
    [([], "eval_return"), (["eval.every_steps=0"], "return"), (["agent=rllib"], "return")],
)
def test_trials_go_by_their_evaluations_where_they_have_any(overrides, metric):
    assert trial_scores.metric_for("auto", compose_for_sweep(overrides)[0]) == metric


def test_an_old_search_keeps_its_scores_until_it_gets_new_trials(tmp_path):
    search = Search(tmp_path, BY_RETURN, "search.trials=3", is_old=True)
    search.add_played(0, LUCKY_AT_LAST, score=500)
    search.add_played(1, STEADY, score=200)
    search.add_played(2, LUCKY_AT_LAST[20:], steps=2000, state="stopped", verdict="pruned", score=500)
    assert "000, with return 500 in its last row" in api.resume(tmp_path).message

    assert prepared_for_resume(search, "search.trials=4") == [3]
    assert [entry.score for entry in search.entries] == [140, 200, 140]


def test_an_old_search_by_evaluations_trains_its_open_and_finished_trials_again(tmp_path):
    search = Search(tmp_path, "search.metric=eval_return", is_old=True)
    search.add(0, [{"step": 4000, "eval_return": 500}], score=500)
    search.add(1, [{"step": 1000, "eval_return": 5}], state="stopped", verdict="pruned", score=5)
    search.add(2, [{"step": 1000, "eval_return": 50}], state="stopped")
    assert prepared_for_resume(search) == [3, 4, 5]
    assert [entry.score for entry in search.entries] == [None] * 5
    assert [entry.point["agent.lr"] for entry in search.entries[3:]] == [0.01, 0.03]
    assert search.record.base_config["eval"]["episodes"] == 20
    assert prepared_for_resume(search) == [3, 4, 5]


def test_no_point_is_tried_twice():
    space = "search.space={agent.n_step: {low: 1, high: 6}, agent.double: [true, false]}"
    search = compose_for_sweep([space])[1].search
    known = []
    for number in range(12):
        entry = sampling.next_entry(search, known, number)
        verdict = "pruned" if number % 2 else None
        known.append(entry.model_copy(update={"score": 1.0 * number, "rules": 2, "verdict": verdict}))
    assert len({tuple(entry.overrides) for entry in known}) == 12


def test_a_search_under_tune_scores_each_trial_on_the_same_episodes(tmp_path):
    overrides = [
        "env=gym",
        f"env.code={ENVS}",
        "env.id=score_envs:Luck",
        "agent.hidden=[8]",
        "train.steps=200",
    ]
    overrides += ["search.space={agent.learning_starts: [300, 400]}", "search.metric=auto", "runtime=local"]
    result = api.search([*overrides, "budget.memory=1GiB", "sweep.cpus=1", f"run.root={tmp_path}"])
    assert [job.state for job in result.jobs] == ["done", "done"], result.message
    assert result.jobs[0].score == result.jobs[1].score  # Neither has learned, so their policies are one.
    assert "over an evaluation of 20 episodes" in result.message

    first = SweepFolder(result.path).job(0)
    assert record.read(first).config["eval"]["episodes"] == 20
    assert result.jobs[0].score == list(tables.numbers(first, first.metrics))[-1]["eval_return"]


def test_a_search_under_tune_prunes_a_trial_that_is_outdone(tmp_path):
    """The metric is the setting that is searched, and with this seed the second point is the worse."""
    overrides = [
        "env=gym",
        f"env.code={ENVS}",
        "env.id=shapes:Slow",
        *QUICK,
        "agent.learning_starts=20",
        "train.steps=1200",
        "search.space={agent.epsilon: {low: 0.0, high: 1.0}}",
        "search.metric=epsilon",
        "search.mode=min",
        "search.seed=1",
        "search.grace_steps=100",
        "search.trials=2",
        "runtime=local",
        "budget.memory=1GiB",
        "sweep.cpus=1",
        f"run.root={tmp_path}",
    ]
    result = api.search(overrides)
    assert [job.state for job in result.jobs] == ["done", "pruned"], result.message
    assert result.jobs[1].steps < 1200
    assert sweeps.entries(SweepFolder(result.path))[1].step == 100

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import archives
from harness import api
from harness.host.results import curves, figures, groups, leaks, report
from harness.storage import job_status
from harness.storage.folder import SweepFolder
from harness.storage.memory_log import Sample
from harness.util.units import KIB, MIB
from tests.api.test_stored_runs import ARCHIVES
from tests.host.results.summaries import made_up


def life(grown, started=0.0, process="trainer"):
    steps = range(0, 10_000, 250)
    return [
        Sample(started + step / 100, step, process, started, int(400 * MIB + grown(step)), 2**32)
        for step in steps
    ]


def test_a_steady_leak_is_named_with_its_process_and_rate():
    noise = np.random.default_rng(0).normal(0, 5 * MIB, 10_000)
    samples = [*life(lambda step: 0), *life(lambda step: 256 * KIB * step + noise[step], 200, "sim")]
    (leak,) = leaks.find(samples, 0, 0)
    assert leak.process == "sim"
    assert leak.bytes_per_step == pytest.approx(256 * KIB, rel=0.02)
    assert (
        str(leaks.Leak("sim", 256 * KIB, MIB))
        == "The simulator leaks about 256 KiB a step, or 60.0 MiB a minute."
    )


@pytest.mark.parametrize(
    "grown",
    [
        lambda step: 300 * MIB * (step > 5000),
        lambda step: 300 * MIB * (1 - 0.999**step),
        lambda step: 50 * KIB * step,
    ],
    ids=["one jump", "settling", "a buffer that fills as planned"],
)
def test_other_growth_is_no_leak(grown):
    assert leaks.find(life(grown), 50 * KIB, 10**6) == []


def test_a_band_is_students_interval_where_five_seeds_came_that_far():
    runs = [[(10, 1), (60, 1)], [(10, 2), (30, 8)], [(10, 3), (30, 6)], [(10, 4)], [(10, 5)]]
    rows = [[{"step": step, "x": value} for step, value in run] for run in runs]
    found = curves.curve([curves.binned(each, 1)["x"] for each in rows])
    assert found.steps.tolist() == [10, 30, 60]
    assert found.mean.tolist() == [3, 5, 1]
    margin = 2.7764 * (2.5 / 5) ** 0.5
    assert 3 - found.low[0] == pytest.approx(margin, rel=1e-4)
    assert found.high[0] - 3 == pytest.approx(margin, rel=1e-4)
    assert np.isnan([found.low[1:], found.high[1:]]).all()


def test_runs_are_grouped_over_seeds_and_named_by_what_sets_them_apart():
    overrides = [[], ["seed=1", "budget=small"], ["agent.lr=0.1"], ["agent=ppo"]]
    found = groups.groups([made_up(Path(), "env=cartpole", *each) for each in overrides])
    assert {group.label: len(group.runs) for group in found} == {
        "dqn on CartPole-v1, agent.lr=0.0005": 2,
        "dqn on CartPole-v1, agent.lr=0.1": 1,
        "ppo on CartPole-v1": 1,
    }


def test_a_formula_stays_text_in_the_sweeps_table(tmp_path):
    job = job_status.JobStatus(
        "000", ["+experiment=a", "b=1"], "failed", recent_return=-3.5, cause='=HYPERLINK("x")'
    )
    folder = SweepFolder(tmp_path)
    job_status.write_table(folder, [job])
    (row,) = csv.DictReader(folder.table.open(newline=""))
    assert row["overrides"] == "'+experiment=a b=1"
    assert row["cause"] == '\'=HYPERLINK("x")'
    assert row["return"] == "-3.5"


def test_a_report_is_one_page_with_its_figures_and_overwrites_only_a_report(tmp_path):
    archives.unpack(ARCHIVES[0], tmp_path)
    for _ in range(2):
        page = api.report(tmp_path / "stored")
    assert {path.name for path in page.parent.iterdir()} >= {
        "index.html",
        "learning.png",
        "learning.svg",
        "planned.svg",
    }
    assert {source[:5] for source in page.read_text().split('src="')[1:]} == {"data:"}
    with pytest.raises(api.Refused, match="holds other files"):
        api.report(tmp_path, output=tmp_path)


def test_an_agent_has_one_colour_in_every_figure(tmp_path):
    # The two envs rank them in another order.
    runs = []
    for agent, env, score in [("dqn", "A", 1), ("ppo", "A", 2), ("dqn", "B", 2), ("ppo", "B", 1)]:
        run = made_up(tmp_path / f"{agent}{env}", f"agent={agent}", "env=gym", f"env.id={env}")
        runs.append(run)
        run.folder.path.mkdir()
        run.folder.episodes.write_text(f"step,return\n1,{score}\n")
    gallery = SimpleNamespace(add_all=lambda _, drawn: list(drawn))
    legends = [each.legends[0] for each in report._results(gallery, groups.groups(runs), [])["learning"]]
    pairs = {
        (text.get_text()[:3], line.get_color())
        for legend in legends
        for text, line in zip(legend.get_texts(), legend.get_lines(), strict=True)
    }
    assert len(legends) == 2
    assert len(pairs) == 2
    assert len({colour for _, colour in pairs}) == 2


def test_no_two_curves_of_a_figure_share_a_colour():
    charts = [[SimpleNamespace(agent=f"{n:02}") for n in range(first, 40, 4)] for first in range(4)]
    colours = figures.curve_colours(charts)
    assert [len({colours[curve.agent] for curve in chart}) for chart in charts] == [10] * 4

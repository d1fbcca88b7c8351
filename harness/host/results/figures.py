"""A report's figures."""

import math
import textwrap
from collections import Counter, defaultdict
from itertools import chain, cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from harness.host.results.curves import Curve
from harness.host.results.estimates import CONFIDENCE, Estimate
from harness.host.results.groups import Group
from harness.host.results.run_summary import RunSummary
from harness.host.results.scores import Measure, Score
from harness.storage import memory_log
from harness.util.units import MIB

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in an override is no formula.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.hashsalt": "harness",
}
WIDTH_IN = 8.0
HEIGHT_IN = 3.6
LINE_IN = 0.2
LABEL_CHARACTERS = 100
PANEL_COLUMNS = 3
PANEL_IN = 1.9
# The ten usual ones, and then their lighter shades.
CURVE_COLOURS = [to_hex(colormaps["tab20"](place)) for place in (*range(0, 20, 2), *range(1, 20, 2))]
PROCESS_COLOURS = ("tab:blue", "tab:orange", "tab:green", "tab:cyan")
RESTART_COLOURS = ("tab:red", "tab:purple", "tab:brown", "tab:pink", "tab:gray", "tab:olive")

Chart = list[tuple[Group, Curve]]
Colours = dict[str, str]  # by Group.agent


def curve_colours(charts: list[list[Group]]) -> Colours:
    """Returns a colour for each agent in all of these figures, which no other in the same figure has."""
    agents = [{group.agent for group in groups} for groups in charts]
    chosen: Colours = {}
    for agent in sorted(set().union(*agents)):
        beside = [chosen.get(other) for together in agents if agent in together for other in together]
        uses = Counter(chosen.values())
        chosen[agent] = min(CURVE_COLOURS, key=lambda colour: (colour in beside, uses[colour]))
    return chosen


def learning(chart: Chart, what: str, colours: Colours) -> Figure:
    labels = [_label(group, len(curve.seeds)) for group, curve in chart]
    figure, axes = _figure(sum(label.count("\n") + 1 for label in labels))
    lines = _draw(axes, chart, colours)
    title = what
    if any(curve.has_band for _, curve in chart):
        title += f", with {CONFIDENCE:.0%} confidence over seeds"
    elif any(len(curve.seeds) > 1 for _, curve in chart):
        title += ", with a thin line for each seed"
    axes.set(title=title, xlabel="env steps", ylabel="return")
    figure.legend(lines, labels, loc="outside lower left")
    return figure


def metrics(charts: dict[str, Chart], title: str, colours: Colours) -> Figure:
    """Draws a panel for each metric."""
    labels = {group.agent: _label(group, len(group.runs)) for chart in charts.values() for group, _ in chart}
    rows = math.ceil(len(charts) / PANEL_COLUMNS)
    legend_lines = sum(each.count("\n") + 1 for each in labels.values())
    figure = Figure((WIDTH_IN, 0.6 + PANEL_IN * rows + LINE_IN * legend_lines), layout="constrained")
    lines: dict[str, Any] = {}
    for place, (name, chart) in enumerate(charts.items(), 1):
        axes = figure.add_subplot(rows, min(len(charts), PANEL_COLUMNS), place)
        for (group, _), line in zip(chart, _draw(axes, chart, colours), strict=True):
            lines[group.agent] = line
        axes.set_title(_fit(name, 30), fontsize=10)
        axes.tick_params(labelsize=8)
    figure.suptitle(_fit(title, 80))
    figure.legend([lines[agent] for agent in labels], labels.values(), loc="outside lower left")
    return figure


def scores(shown: list[Score], title: str, colours: Colours) -> Figure:
    rows = [
        (
            score.group.agent,
            score.mean,
            list(score.returns.values()),
            colours.get(score.group.agent, "tab:gray"),
        )
        for score in shown
        if score.mean
    ]
    return _intervals(rows, title, "return: the mean, and a dot for each seed")


def overall(measure: Measure, most: int, colours: Colours) -> Figure:
    rows = [
        (each.method, each.interquartile_mean, [*chain(*each.scaled)], colours.get(each.method, "tab:gray"))
        for each in measure.overall[:most]
    ]
    title = f"Over {len(measure.tasks)} tasks: {measure.name}"
    return _intervals(rows, title, "scaled return: the interquartile mean, and a dot for each run")


def _intervals(rows: list[tuple[str, Estimate, list[float], str]], title: str, what: str) -> Figure:
    figure = Figure((WIDTH_IN, 1.3 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.use_sticky_edges = False
    for place, (_, estimate, seeds, colour) in enumerate(rows):
        if estimate.low is not None and estimate.high is not None:
            axes.barh(place, estimate.high - estimate.low, 0.5, estimate.low, color=colour, alpha=0.25)
        axes.vlines(estimate.value, place - 0.32, place + 0.32, color=colour, linewidth=2.5)
        offsets = np.linspace(-0.18, 0.18, len(seeds) + 2)[1:-1]  # so that equal scores each show
        axes.plot(seeds, place + offsets, "o", color=colour, markersize=4, alpha=0.7)
    if any(estimate.low is not None for _, estimate, _, _ in rows):
        what += f". Bars are {CONFIDENCE:.0%} intervals"
    axes.set_yticks(range(len(rows)), [_fit(row[0], 36) for row in rows], fontsize=9)
    axes.set(xlabel=_fit(what, 90), ylim=(len(rows) - 0.4, -0.6))
    axes.grid(visible=False, axis="y")
    figure.suptitle(_fit(title, 80))
    return figure


def _draw(axes: Any, chart: Chart, colours: Colours) -> list[Any]:
    """Draws the curves, and returns the line of each mean."""
    lines = []
    for group, curve in chart:
        style = {"color": colours[group.agent], "marker": "o" if len(curve.steps) < 15 else None}
        lines += axes.plot(curve.steps, curve.mean, markersize=4, zorder=3, **style)
        if curve.has_band and len(curve.steps) == 1:
            axes.vlines(curve.steps, curve.low, curve.high, color=style["color"])
        elif curve.has_band:
            axes.fill_between(
                curve.steps, curve.low, curve.high, color=style["color"], alpha=0.18, linewidth=0
            )
        elif len(curve.seeds) > 1:
            axes.plot(curve.steps, curve.seeds.T, markersize=2, linewidth=0.6, alpha=0.45, **style)
    axes.set_xlim(0, None)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return lines


def _label(group: Group, seeds: int) -> str:
    noun = "seeds" if seeds > 1 else "seed"
    return _fit(f"{group.label} ({seeds} {noun})")


def _time_unit(span_s: float) -> tuple[str, int]:
    """Returns the name of the unit that suits an axis of this length, and its seconds."""
    if span_s > 7200:
        return "hours", 3600
    if span_s > 180:
        return "minutes", 60
    return "seconds", 1


def memory(run: RunSummary) -> Figure | None:
    lives: dict[str, dict[float, list[memory_log.Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in memory_log.read(run.folder):
        lives[sample.process][sample.started].append(sample)
    if not lives:
        return None
    start = min(started for each in lives.values() for started in each)
    span_s = max(life[-1].time for each in lives.values() for life in each.values()) - start
    unit, unit_s = _time_unit(span_s)
    figure, axes = _figure(2)
    trainer_first = sorted(lives.items(), key=lambda item: (item[0] != "trainer", item[0]))
    for (process, each), colour in zip(trainer_first, cycle(PROCESS_COLOURS)):
        for number, life in enumerate(each.values()):
            times = [(sample.time - start) / unit_s for sample in life]
            name = f"_{process}" if number else process  # The legend leaves out a name that begins with "_".
            axes.plot(times, [sample.used_bytes / MIB for sample in life], color=colour, label=name)
            caps = [sample.cap_bytes / MIB for sample in life]
            axes.plot(times, caps, color=colour, linestyle="--", linewidth=1, label=f"{name} cap")
    causes = dict.fromkeys(restart.cause for restart in run.restarts)
    for cause, colour in zip(causes, cycle(RESTART_COLOURS)):
        times = [(restart.time - start) / unit_s for restart in run.restarts if restart.cause == cause]
        label = f"{cause} ({len(times)})"
        full_height = axes.get_xaxis_transform()
        axes.vlines(times, 0, 1, colour, ":", label, transform=full_height)
    axes.set(title=_fit(f"Memory of {run.name}"), xlabel=unit, ylabel="MiB", ylim=(0, None))
    figure.legend(loc="outside lower left", ncols=4)
    return figure


def planned_against_real(runs: list[RunSummary]) -> Figure:
    figure = Figure((WIDTH_IN, 1.5 + 0.36 * len(runs)), layout="constrained")
    axes = figure.subplots()
    places = range(len(runs))
    for shift, name, sizes in (
        (-0.2, "predicted peak", [run.record.plan["predicted_peak_bytes"] for run in runs]),
        (0.2, "real peak", [run.record.peak_bytes for run in runs]),
    ):
        bars = axes.barh(
            [place + shift for place in places], [size / MIB for size in sizes], 0.38, label=name
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.set_yticks(places, [run.name[-36:] for run in runs])
    axes.set(title="Planned against real memory", xlabel="MiB")
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    figure.legend(loc="outside lower left", ncols=2)
    return figure


def _figure(legend_lines: int) -> tuple[Figure, Any]:
    figure = Figure((WIDTH_IN, HEIGHT_IN + LINE_IN * legend_lines), layout="constrained")
    return figure, figure.subplots()


def _fit(text: str, characters: int = LABEL_CHARACTERS) -> str:
    return textwrap.fill("".join(filter(str.isprintable, text)), characters, max_lines=3, placeholder=" ...")

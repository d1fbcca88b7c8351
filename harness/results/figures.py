"""A report's figures."""

import textwrap
from collections import Counter, defaultdict
from itertools import cycle
from typing import Any

from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from harness.results.curves import CONFIDENCE, Curve
from harness.results.run_summary import RunSummary
from harness.runs import memory_log
from harness.units import MIB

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
WIDTH_IN, HEIGHT_IN, LINE_IN = 8.0, 3.6, 0.2
LABEL_CHARACTERS = 100
# The ten usual ones, and then their lighter shades.
CURVE_COLOURS = [to_hex(colormaps["tab20"](place)) for place in (*range(0, 20, 2), *range(1, 20, 2))]
RESTART_COLOURS = ("tab:red", "tab:purple", "tab:brown", "tab:pink", "tab:gray", "tab:olive")


def curve_colours(charts: list[list[Curve]]) -> dict[str, str]:
    """A colour for each `Curve.agent` in all of these figures, which no other in the same figure has."""
    agents = [{curve.agent for curve in curves} for curves in charts]
    chosen: dict[str, str] = {}
    for agent in sorted(set().union(*agents)):
        beside = [chosen.get(other) for together in agents if agent in together for other in together]
        uses = Counter(chosen.values())
        chosen[agent] = min(CURVE_COLOURS, key=lambda colour: (colour in beside, uses[colour]))
    return chosen


def learning(curves: list[Curve], what: str, colours: dict[str, str]) -> Figure:
    labels = [_fit(f"{curve.label} ({curve.seeds} seed{'s' * (curve.seeds > 1)})") for curve in curves]
    figure, axes = _figure(sum(label.count("\n") + 1 for label in labels))
    lines = []
    for curve in curves:
        colour, marker = colours[curve.agent], "o" if len(curve.steps) < 15 else None
        lines += axes.plot(curve.steps, curve.mean, color=colour, marker=marker, markersize=4)
        low, high = curve.mean - curve.margin, curve.mean + curve.margin
        axes.fill_between(curve.steps, low, high, color=colour, alpha=0.18, linewidth=0)
        if len(curve.steps) == 1:
            axes.vlines(curve.steps, low, high, color=colour)
    band = (
        f", with {CONFIDENCE:.0%} confidence over seeds" if any(curve.seeds > 1 for curve in curves) else ""
    )
    axes.set(title=f"{what}{band}", xlabel="env steps", ylabel="return", xlim=(0, None))
    lowest, highest = min(curve.extent[0] for curve in curves), max(curve.extent[1] for curve in curves)
    if room := (highest - lowest) / 10:  # With few seeds, a band would dwarf the curves.
        axes.set_ylim(lowest - room, highest + room)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(lines, labels, loc="outside lower left")
    return figure


def memory(run: RunSummary) -> Figure | None:
    lives: dict[str, dict[float, list[memory_log.Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in memory_log.read(run.folder):
        lives[sample.process][sample.started].append(sample)
    if not lives:
        return None
    start = min(started for each in lives.values() for started in each)
    span_s = max(life[-1].time for each in lives.values() for life in each.values()) - start
    unit, unit_s = ("hours", 3600) if span_s > 7200 else ("minutes", 60) if span_s > 180 else ("seconds", 1)
    figure, axes = _figure(2)
    trainer_first = sorted(lives.items(), key=lambda item: (item[0] != "trainer", item[0]))
    for (process, each), colour in zip(
        trainer_first, cycle(("tab:blue", "tab:orange", "tab:green", "tab:cyan"))
    ):
        for number, life in enumerate(each.values()):
            times, name = [(sample.time - start) / unit_s for sample in life], "_" * bool(number) + process
            axes.plot(times, [sample.used_bytes / MIB for sample in life], color=colour, label=name)
            caps = [sample.cap_bytes / MIB for sample in life]
            axes.plot(times, caps, color=colour, linestyle="--", linewidth=1, label=f"{name} cap")
    causes = dict.fromkeys(restart.cause for restart in run.restarts)
    for cause, colour in zip(causes, cycle(RESTART_COLOURS)):
        times = [(restart.time - start) / unit_s for restart in run.restarts if restart.cause == cause]
        label, full_height = f"{cause} ({len(times)})", axes.get_xaxis_transform()
        axes.vlines(times, 0, 1, colour, ":", label, transform=full_height)
    axes.set(title=_fit(f"Memory of {run.name}"), xlabel=unit, ylabel="MiB", ylim=(0, None))
    figure.legend(loc="outside lower left", ncols=4)
    return figure


def planned_against_real(runs: list[RunSummary]) -> Figure:
    figure = Figure((WIDTH_IN, 1.5 + 0.36 * len(runs)), layout="constrained")
    axes, places = figure.subplots(), range(len(runs))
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


def _fit(text: str) -> str:
    return textwrap.fill(
        "".join(filter(str.isprintable, text)), LABEL_CHARACTERS, max_lines=3, placeholder=" ..."
    )

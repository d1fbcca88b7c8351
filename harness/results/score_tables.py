"""Scores as CSV for a spreadsheet, and as LaTeX for a paper."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from harness.results.estimates import CONFIDENCE, Estimate
from harness.results.groups import NEVER_A_DIFFERENCE, Group
from harness.results.scores import Measure, Score
from harness.runs.tables import as_csv

NAMES = ("summary.csv", "summary.tex", "overall.csv", "chances.csv")
FIGURES = ("measure", "seeds", "left_out", "episodes", "mean", "low", "high", "deviation", "returns")
# Ligatures and an optional argument would each change what is printed, so those characters get braces.
LATEX = {each: f"\\{each}" for each in "#$%&_{}"} | {each: f"{{{each}}}" for each in "[]*`'"}
LATEX |= {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "-": "-{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def files(measures: list[Measure]) -> dict[str, bytes]:
    """By name. A table that would be empty is left out."""
    keys = key_columns(score.group for measure in measures for score in measure.scores)
    summary = [
        key_cells(score.group, keys) | {"measure": measure.name} | _figures(score)
        for measure in measures
        for score in measure.scores
    ]
    overall = [
        {"agent": each.method, "measure": measure.name, "tasks": len(measure.tasks), "runs": each.runs}
        | _cells("interquartile_mean", each.interquartile_mean)
        for measure in measures
        for each in measure.overall
    ]
    chances = [
        {"agent": each.method, "over": each.over, "measure": measure.name} | _cells("chance", each.chance)
        for measure in measures
        for each in measure.chances
    ]
    found = {"summary.csv": as_csv([*keys, *FIGURES], summary), "summary.tex": _latex(measures, keys)}
    others = {"overall.csv": overall, "chances.csv": chances}
    return found | {name: as_csv(list(rows[0]), rows) for name, rows in others.items() if rows}


def key_columns(groups: Iterable[Group]) -> list[str]:
    """Each swept key, and any other that sets a group apart."""
    swept, named = dict[str, None](), dict[str, None]()
    for group in groups:
        swept |= dict.fromkeys(key for run in group.runs for key in run.swept)
        named |= dict.fromkeys(group.named)
    keys = dict.fromkeys(["agent", "env.id" if "env.id" in swept else "env", *swept, *named])
    return [key for key in keys if not key.startswith(NEVER_A_DIFFERENCE)]


def key_cells(group: Group, keys: Sequence[str]) -> dict[str, str]:
    typed = {key: value for run in group.runs for key, value in run.swept.items() if value}
    known = {"agent": group.kind, "env": group.env} | typed | group.settings
    return {key: "null" if (value := known.get(key, "")) is None else str(value) for key in keys}


def shown(estimate: Estimate, places: int | None = None) -> tuple[str, str]:
    """The value and its interval, with digits as far as the interval tells them apart."""
    if places is None:
        spread = (estimate.high or 0) - (estimate.low or 0) or abs(estimate.value) / 10 or 1
        places = min(6, max(0, 1 - math.floor(math.log10(spread))))
    interval = "" if estimate.low is None else f"[{estimate.low:z.{places}f}, {estimate.high:z.{places}f}]"
    return f"{estimate.value:z.{places}f}", interval


def seeds_shown(score: Score) -> str:
    """What stands in for an interval."""
    return ", ".join(shown(Estimate(each))[0] for each in sorted(score.returns.values()))


def _figures(score: Score) -> dict[str, object]:
    counts = {"seeds": len(score.returns), "left_out": score.left_out, "episodes": score.episodes}
    returns = "; ".join(f"seed {seed}: {each:.6g}" for seed, each in score.returns.items())
    return counts | _cells("mean", score.mean) | {"deviation": score.deviation, "returns": returns}


def _cells(name: str, estimate: Estimate) -> dict[str, object]:
    figures = {key: each and float(f"{each:.10g}") for key, each in asdict(estimate).items()}
    return {name if key == "value" else key: each for key, each in figures.items()}


def _latex(measures: list[Measure], keys: list[str]) -> bytes:
    interval, parts = rf"{100 * CONFIDENCE:g}\% interval", [r"% These tables need \usepackage{booktabs}."]
    for measure in measures:
        rows = []
        for score in measure.scores:
            mean, around = shown(score.mean)
            seeds = f"{len(score.returns)}{f' of {len(score.group.runs)}' * bool(score.left_out)}"
            figures = [seeds, *_math(mean, around or f"({seeds_shown(score)})")]
            rows.append([*map(_text, key_cells(score.group, keys).values()), *figures])
        has_seeds = any(score.mean.low is None for score in measure.scores)
        has_intervals = any(score.mean.low is not None for score in measure.scores)
        spread = " or ".join([*[interval] * has_intervals, *["(each seed)"] * has_seeds])
        parts.append(
            _tabular(measure.name, [*map(_text, keys), "seeds", "mean return", spread], len(keys), rows)
        )
        if rows := [
            [_text(each.method), *_math(*shown(each.interquartile_mean, 2))] for each in measure.overall
        ]:
            parts.append(_tabular(measure.name, ["agent", "interquartile mean", interval], 1, rows))
        if rows := [
            [_text(each.method), _text(each.over), *_math(*shown(each.chance, 2))] for each in measure.chances
        ]:
            parts.append(_tabular(measure.name, ["agent", "beats", "chance", interval], 2, rows))
    return ("\n\n".join(parts) + "\n").encode(errors="replace")


def _tabular(measure: str, head: list[str], text_columns: int, rows: list[list[str]]) -> str:
    first, *rest = (" & ".join(cells) + r" \\" for cells in (head, *rows))
    begin = rf"\begin{{tabular}}{{{'l' * text_columns}{'r' * (len(head) - text_columns)}}}"
    lines = [
        f"% {_text(measure)}",
        begin,
        r"\toprule",
        first,
        r"\midrule",
        *rest,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _text(text: str) -> str:
    escaped = "".join(LATEX.get(each, each if each.isprintable() else " ") for each in text)
    return re.sub(r"-\{\}(?!-)", "-", escaped).replace("(", "{(}", escaped.startswith("("))


def _math(*figures: str) -> list[str]:
    return [f"${each}$" if each else "--" for each in figures]

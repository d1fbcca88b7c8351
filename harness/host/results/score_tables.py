"""Scores as CSV for a spreadsheet, and as LaTeX for a paper."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.host.results.estimates import CONFIDENCE, Estimate
from harness.host.results.groups import NEVER_A_DIFFERENCE, Group
from harness.host.results.scores import Measure, Score
from harness.host.results.seed_scores import FINAL
from harness.storage.tables import as_csv

NAMES = ("summary.csv", "summary.tex", "overall.csv", "chances.csv")
FIGURES = (
    "measure",
    "seeds",
    "left_out",
    "episodes",
    "mean",
    "low",
    "high",
    "deviation",
    "returns",
    "failed",
    "cut_at",
)
NO_SCORE = "no score"
# Ligatures and an optional argument would each change what is printed, so those characters get braces.
LATEX = {each: f"\\{each}" for each in "#$%&_{}"} | {each: f"{{{each}}}" for each in "[]*`'"}
LATEX |= {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "-": "-{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


@dataclass(frozen=True)
class Unborn:
    """Jobs of a sweep that differ only in their seed, and of which none became a run."""

    swept: dict[str, str]
    seeds: int


def files(
    measures: list[Measure], groups: Sequence[Group] = (), unborn: Sequence[Unborn] = ()
) -> dict[str, bytes]:
    """Returns the tables by name, but for those that would be empty.

    Those of `groups` that have no score at all get a row in the summary, and so do the `unborn`.
    """
    scored = [score.group for measure in measures for score in measure.scores]
    unscored = [group for group in groups if not any(group is other for other in scored)]
    keys = key_columns([*scored, *unscored])
    keys += dict.fromkeys(key for each in unborn for key in each.swept if key not in keys)
    summary = [
        key_cells(score.group, keys) | {"measure": measure.name} | _figures(score)
        for measure in measures
        for score in measure.scores
    ]
    nothing = {"measure": NO_SCORE, "seeds": 0}
    summary += [key_cells(group, keys) | nothing | {"left_out": group.size} for group in unscored]
    summary += [each.swept | nothing | {"left_out": each.seeds} for each in unborn]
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
    tables = {"summary.csv": as_csv([*keys, *FIGURES], summary), "summary.tex": _latex(measures, keys)}
    if overall:
        tables["overall.csv"] = as_csv(list(overall[0]), overall)
    if chances:
        tables["chances.csv"] = as_csv(list(chances[0]), chances)
    return tables


def key_columns(groups: Iterable[Group]) -> list[str]:
    """Returns each swept key, and any other that sets a group apart."""
    swept = dict[str, None]()
    named = dict[str, None]()
    for group in groups:
        swept |= dict.fromkeys(key for run in group.runs for key in run.swept)
        named |= dict.fromkeys(group.named)
    keys = dict.fromkeys(["agent", "env.id" if "env.id" in swept else "env", *swept, *named])
    return [key for key in keys if not key.startswith(NEVER_A_DIFFERENCE)]


def key_cells(group: Group, keys: Sequence[str]) -> dict[str, str]:
    typed = {key: value for run in group.runs for key, value in run.swept.items() if value}
    known = {"env": group.env} | typed | group.settings | {"agent": group.kind}
    values = {key: known.get(key, "") for key in keys}
    return {key: "null" if value is None else str(value) for key, value in values.items()}


def shown(estimate: Estimate, places: int | None = None) -> tuple[str, str]:
    """Returns the value and its interval as text, with digits as far as the interval tells them apart."""
    if places is None:
        width = (estimate.high or 0) - (estimate.low or 0)
        spread = width or abs(estimate.value) / 10 or 1
        places = min(6, max(0, 1 - math.floor(math.log10(spread))))
    interval = ""
    if estimate.low is not None:
        interval = f"[{estimate.low:z.{places}f}, {estimate.high:z.{places}f}]"
    return f"{estimate.value:z.{places}f}", interval


def seeds_shown(score: Score) -> str:
    """Returns each seed's return as text, which stands in for an interval."""
    return ", ".join(shown(Estimate(each))[0] for each in sorted(score.returns.values()))


def _figures(score: Score) -> dict[str, object]:
    counts = {"seeds": len(score.returns), "left_out": score.left_out, "episodes": score.episodes}
    returns = "; ".join(f"seed {seed}: {each:.6g}" for seed, each in score.returns.items())
    mean = _cells("mean", score.mean) if score.mean else {}
    rest = {"deviation": score.deviation, "returns": returns, "failed": score.failed, "cut_at": score.cut_at}
    return counts | mean | rest


def _cells(name: str, estimate: Estimate) -> dict[str, object]:
    return {name: _rounded(estimate.value), "low": _rounded(estimate.low), "high": _rounded(estimate.high)}


def _rounded(figure: float | None) -> float | None:
    return float(f"{figure:.10g}") if figure else figure


def _latex(measures: list[Measure], keys: list[str]) -> bytes:
    interval = rf"{100 * CONFIDENCE:g}\% interval"
    parts = [r"% These tables need \usepackage{booktabs}."]
    for measure in measures:
        rows = [_latex_row(score, keys) for score in measure.scores]
        means = [score.mean for score in measure.scores if score.mean]
        spreads = []
        if any(mean.low is not None for mean in means):
            spreads.append(interval)
        if any(mean.low is None for mean in means):
            spreads.append("(each seed)")
        head = [*map(_text, keys), "seeds", measure.heading, " or ".join(spreads)]
        parts.append(_tabular(measure, head, len(keys), rows))
        if measure.overall:
            rows = [
                [_text(each.method), *_math(*shown(each.interquartile_mean, 2))] for each in measure.overall
            ]
            parts.append(_tabular(measure, ["agent", "interquartile mean", interval], 1, rows))
        if measure.chances:
            rows = [
                [_text(each.method), _text(each.over), *_math(*shown(each.chance, 2))]
                for each in measure.chances
            ]
            parts.append(_tabular(measure, ["agent", "beats", "chance", interval], 2, rows))
    return ("\n\n".join(parts) + "\n").encode(errors="replace")


def _latex_row(score: Score, keys: list[str]) -> list[str]:
    seeds = f"{len(score.returns)} of {score.group.size}" if score.left_out else str(len(score.returns))
    if score.mean:
        mean, around = shown(score.mean)
        figures = _math(mean, around or f"({seeds_shown(score)})")
    else:
        figures = [NO_SCORE, f"the env failed for {score.failed}"]
    return [*map(_text, key_cells(score.group, keys).values()), seeds, *figures]


def _tabular(measure: Measure, head: list[str], text_columns: int, rows: list[list[str]]) -> str:
    """Returns one table. Any measure but the plain one is named inside it, since a comment is not printed."""
    first, *rest = (" & ".join(cells) + r" \\" for cells in (head, *rows))
    alignment = "l" * text_columns + "r" * (len(head) - text_columns)
    begin = rf"\begin{{tabular}}{{{alignment}}}"
    lines = [f"% {_text(measure.name)}", begin, r"\toprule", first, r"\midrule", *rest, r"\bottomrule"]
    if measure.name != FINAL:
        lines.append(rf"\multicolumn{{{len(head)}}}{{l}}{{{_text(measure.name)}}} \\")
    return "\n".join([*lines, r"\end{tabular}"])


def _text(text: str) -> str:
    escaped = "".join(LATEX.get(each, each if each.isprintable() else " ") for each in text)
    escaped = re.sub(r"-\{\}(?!-)", "-", escaped)
    if escaped.startswith("("):  # A rule before it would take that for an argument.
        return "{(}" + escaped[1:]
    return escaped


def _math(*figures: str) -> list[str]:
    return [f"${each}$" if each else "--" for each in figures]

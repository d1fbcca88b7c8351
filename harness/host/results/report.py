"""One HTML page that needs no other file, with its figures and tables in files beside it."""

import base64
import io
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import resources
from itertools import chain, islice
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from harness import __version__
from harness.errors import HarnessError, Refused
from harness.host.results import (
    curves,
    estimates,
    figures,
    groups,
    score_tables,
    scores,
    seed_scores,
    sweep_secrets,
)
from harness.host.results.groups import Group
from harness.host.results.run_summary import RunSummary
from harness.host.runs import lifecycle
from harness.host.runs.status import runs_of, status
from harness.storage import job_status, latest_return, score_columns, scoring, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.util import durable
from harness.util.units import MIB, show_bytes, show_return

MAX_CURVES = 10
MAX_METRICS = 24
MAX_MEMORY_FIGURES = 24
MAX_RESTARTS_LISTED = 50
MAX_SCORES = 20
MAX_MEASURES_DRAWN = 3
MAX_VIDEOS = 4
MAX_VIDEO_BYTES = 8 * MIB
PAGE = "index.html"
FIGURE_NAMES = ("learning", "evaluation", "metrics", "scores", "overall", "memory", "planned")
MARK = b'<meta name="generator" content="harness'

Picture = dict[str, str] | None


@dataclass
class Gallery:
    """Saves each figure as it comes, and gives it back in the form that the page embeds."""

    folder: Path
    written: set[Path] = field(default_factory=set)

    def add(self, name: str, figure: Figure | None) -> Picture:
        if not figure:
            return None
        for kind in ("png", "svg"):
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=150)
            self.save(f"{name}.{kind}", content.getvalue())
        source = f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
        return {"name": name, "source": source, "title": figure.get_suptitle() or figure.axes[0].get_title()}

    def add_all(self, name: str, drawn: Iterator[Figure]) -> list[Picture]:
        return [self.add(f"{name}-{number}" if number else name, each) for number, each in enumerate(drawn)]

    def save(self, name: str, content: bytes) -> None:
        path = self.folder / name
        durable.replace(path, content)
        self.written.add(path)

    def clear_older(self) -> None:
        pictures = [f"{name}*.{kind}" for name in FIGURE_NAMES for kind in ("png", "svg")]
        for pattern in (*pictures, *score_tables.NAMES):
            for path in set(self.folder.glob(pattern)) - self.written:
                path.unlink()


def write(targets: Sequence[RunFolder | SweepFolder], folder: Path, scale: scores.Scale | None) -> Path:
    """Writes the report into a folder that is empty or holds an earlier one, and returns its page."""
    page = folder / PAGE
    is_a_report = page.is_file() and MARK in page.read_bytes()[:500]
    if folder.is_dir() and any(folder.iterdir()) and not is_a_report:
        raise Refused(f"{folder} holds other files than a report. Name a new or empty folder with --output.")
    runs, unreadable = _read(targets)
    runs, unborn = _with_absent_jobs(targets, runs)
    of_equal_length = groups.groups(runs, ["train.steps"])
    measures = scores.measures(of_equal_length, scale)
    with durable.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if not page.exists():  # So that a report which is cut short can be made again.
        durable.write(page, MARK)
    gallery = Gallery(folder)
    grouped = groups.groups(runs)
    for name, content in score_tables.files(measures, of_equal_length, unborn).items():
        gallery.save(name, content)
    # Runs that had trouble come first.
    started = [run for run in runs if run.record.starts]
    pictured = sorted(started, key=lambda run: not (run.leaks or run.restarts))[:MAX_MEMORY_FIGURES]
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings(action="ignore"):  # of missing glyphs
        values = _results(gallery, grouped, measures)
        values["planned"] = None
        if pictured:
            values["planned"] = gallery.add("planned", figures.planned_against_real(pictured))
        values["memory"] = [
            (run, gallery.add(f"memory-{number}", figures.memory(run))) for number, run in enumerate(pictured)
        ]
    text = _template().render(
        values,
        title=_title(targets),
        made=lifecycle.now(),
        runs=runs,
        unreadable=unreadable,
        groups=grouped,
        keys=score_tables.key_columns(score.group for each in measures for score in each.scores),
        is_scaled=bool(scale),
        videos=list(islice(_videos(grouped), MAX_VIDEOS)),
        sweeps=[
            (status(each), *sweep_secrets.without_secrets(each))
            for each in targets
            if isinstance(each, SweepFolder)
        ],
    )
    durable.replace(page, text.encode(errors="backslashreplace"))
    gallery.clear_older()
    return page


def _title(targets: Sequence[RunFolder | SweepFolder]) -> str:
    names = ", ".join(target.name for target in targets[:3])
    return f"{names} and more" if len(targets) > 3 else names


def _sweeps(targets: Sequence[RunFolder | SweepFolder]) -> list[SweepFolder]:
    return [target for target in targets if isinstance(target, SweepFolder)]


def _read(targets: Sequence[RunFolder | SweepFolder]) -> tuple[list[RunSummary], list[str]]:
    swept: dict[RunFolder, dict[str, str]] = {}
    for sweep in _sweeps(targets):
        entries = list(sweeps.entries(sweep))
        values = job_status.swept([entry.overrides for entry in entries])
        swept |= {sweep.job(entry.number): each for entry, each in zip(entries, values, strict=True)}
    runs = []
    unreadable = []
    for folder, name in runs_of(targets).items():
        try:
            runs.append(RunSummary.read(name, folder, swept.get(folder, {})))
        except HarnessError as error:
            unreadable.append(str(error))
    return runs, unreadable


def _with_absent_jobs(
    targets: Sequence[RunFolder | SweepFolder], runs: list[RunSummary]
) -> tuple[list[RunSummary], list[score_tables.Unborn]]:
    """Tells each run of the seeds beside it that have no run. Also returns the groups with none."""
    by_folder = {run.folder: run for run in runs}
    unborn = []
    for sweep in _sweeps(targets):
        entries = list(sweeps.entries(sweep))
        alike: dict[tuple[tuple[str, str], ...], dict[RunFolder, str]] = defaultdict(dict)
        for entry, swept in zip(entries, job_status.swept([each.overrides for each in entries]), strict=True):
            others = tuple(
                pair for pair in swept.items() if not pair[0].startswith(groups.NEVER_A_DIFFERENCE)
            )
            alike[others][sweep.job(entry.number)] = swept.get("seed", "")
        for others, seeds in alike.items():
            absent = frozenset(seed for folder, seed in seeds.items() if folder not in by_folder)
            present = [folder for folder in seeds if folder in by_folder]
            for folder in present:
                by_folder[folder] = replace(by_folder[folder], absent_seeds=absent)
            if not present:
                unborn.append(score_tables.Unborn(dict(others), len(absent)))
    return list(by_folder.values()), unborn


def _results(gallery: Gallery, grouped: list[Group], measures: list[scores.Measure]) -> dict[str, object]:
    """Draws the figures of results. Each env has its own, since returns of different envs share no scale."""
    by_env: dict[str, dict[str, figures.Chart]] = defaultdict(lambda: defaultdict(list))
    for group in grouped:
        for metric, curve in curves.of_group(group).items():
            by_env[group.env][metric].append((group, curve))
    returns: dict[str, list[tuple[figures.Chart, str]]] = {"learning": [], "evaluation": []}
    for charts in by_env.values():
        if curves.EPISODES in charts:
            returns["learning"].append(_best(charts.pop(curves.EPISODES), "Training episodes"))
        for metric in sorted(filter(curves.is_evaluation, charts)):
            returns["evaluation"].append(_best(charts.pop(metric), _evaluation_title(metric)))
    drawn = {group.label for chart, _ in returns["learning"] for group, _ in chart}
    panels = [_panels(env, charts, drawn) for env, charts in by_env.items() if charts]
    together = [chart for charts in returns.values() for chart, _ in charts]
    together += [[*chain(*charts.values())] for charts, _ in panels]
    colours = figures.curve_colours([[group for group, _ in chart] for chart in together])
    pictured = measures[:MAX_MEASURES_DRAWN]
    values: dict[str, object] = {"measures": measures}
    for name, titled in returns.items():
        values[name] = gallery.add_all(
            name, (figures.learning(chart, title, colours) for chart, title in titled)
        )
    values["metrics"] = gallery.add_all("metrics", (figures.metrics(*each, colours) for each in panels))
    values["scores"] = gallery.add_all(
        "scores", (figures.scores(*each, colours) for measure in pictured for each in _scores(measure))
    )
    values["overall"] = gallery.add_all(
        "overall", (figures.overall(each, MAX_SCORES, colours) for each in pictured if each.overall)
    )
    return values


def _evaluation_title(metric: str) -> str:
    cut_at = score_columns.cut_at(metric)
    if cut_at:
        return f"Evaluation, {scoring.cut_words(cut_at)}"
    return f"Evaluation, {seed_scores.OLD_WAY}" if metric == curves.OLD_EVALUATIONS else "Greedy evaluation"


def _best(chart: figures.Chart, what: str) -> tuple[figures.Chart, str]:
    best = sorted(chart, key=lambda each: -each[1].last_mean)[:MAX_CURVES]
    return best, what + _of(len(best), len(chart), "best")


def _panels(
    env: str, charts: dict[str, figures.Chart], drawn: set[str]
) -> tuple[dict[str, figures.Chart], str]:
    """Returns an env's other metrics, for the groups whose returns are drawn, and their title.

    If there are too many, the table's last metrics are kept: they are the user's own.
    """
    shown = {
        metric: [each for each in chart if each[0].label in drawn] or chart[:MAX_CURVES]
        for metric, chart in list(charts.items())[-MAX_METRICS:]
    }
    return shown, f"Losses and other metrics on {env}{_of(len(shown), len(charts), 'last')}"


def _scores(measure: scores.Measure) -> Iterator[tuple[list[scores.Score], str]]:
    by_env: dict[str, list[tuple[float, scores.Score]]] = defaultdict(list)
    for score in measure.scores:
        if score.mean:
            by_env[score.group.env].append((score.mean.value, score))
    for env, every in by_env.items():
        best = [score for _, score in sorted(every, key=lambda each: -each[0])[:MAX_SCORES]]
        yield best, f"{env}, {measure.name}{_of(len(best), len(every), 'best')}"


def _of(shown: int, count: int, which: str) -> str:
    return f": the {which} {shown} of {count}" if shown < count else ""


def _videos(grouped: list[Group]) -> Iterator[dict[str, str]]:
    """Yields for each group the latest video of its first run that has one: from `eval`, or a recording."""
    for group in grouped:
        found = (
            (run, path)
            for place in ("videos", "recordings")
            for run in group.runs
            for path in sorted(getattr(run.folder, place).glob("*.mp4"), key=_step_of, reverse=True)
        )
        for run, path in found:
            with suppress(FileNotFoundError):  # A live run deletes its oldest recordings.
                source = ""
                if path.stat().st_size <= MAX_VIDEO_BYTES:
                    source = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
                title = f"{group.label}: {run.name}/{path.relative_to(run.folder.path)}"
                yield {"title": title, "source": source}
                break


def _step_of(video: Path) -> int:
    step = video.stem.partition("-")[0]
    return int(step) if step.isdecimal() else 0


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "bytes": show_bytes,
        "command": shlex.join,
        "number": _number,
        "shown": score_tables.shown,
        "seeds": score_tables.seeds_shown,
    }
    environment.globals |= {
        "version": __version__,
        "most_restarts": MAX_RESTARTS_LISTED,
        "shown_return": latest_return.shown,
        "tally": job_status.tally,
        "shared_overrides": job_status.shared_overrides,
        "key_cells": score_tables.key_cells,
        "scoring": scores,
        "estimates": estimates,
    }
    return environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else show_return(value)

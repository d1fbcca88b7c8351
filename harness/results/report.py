"""One HTML page that needs no other file, and each of its figures as PNG and SVG."""

import base64
import io
import shlex
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from harness import __version__, durable, lifecycle
from harness.errors import HarnessError, Refused
from harness.results import curves, figures
from harness.results.run_summary import RunSummary
from harness.runs import job_status, sweeps
from harness.runs.folder import RunFolder, SweepFolder
from harness.runs.status import status
from harness.units import show_bytes

MAX_CURVES, MAX_MEMORY_FIGURES, MAX_RESTARTS_LISTED = 10, 24, 50
PAGE = "index.html"
FIGURE_NAMES = ("learning", "evaluation", "memory", "planned")
MARK = b'<meta name="generator" content="harness'


@dataclass
class Gallery:
    """Saves each figure as it comes, and gives it back in the form that the page embeds."""

    folder: Path
    written: set[Path] = field(default_factory=set)

    def hang(self, name: str, figure: Figure | None) -> dict[str, str] | None:
        if not figure:
            return None
        for kind in ("png", "svg"):
            figure.savefig(content := io.BytesIO(), format=kind, dpi=150)
            durable.replace(path := self.folder / f"{name}.{kind}", content.getvalue())
            self.written.add(path)
        source = f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
        return {"name": name, "source": source, "title": figure.axes[0].get_title()}

    def clear_older(self) -> None:
        for pattern in (f"{name}*.{kind}" for name in FIGURE_NAMES for kind in ("png", "svg")):
            for path in set(self.folder.glob(pattern)) - self.written:
                path.unlink()


def write(targets: Sequence[RunFolder | SweepFolder], folder: Path) -> Path:
    page = folder / PAGE
    if folder.is_dir() and any(folder.iterdir()) and not (page.is_file() and MARK in page.read_bytes()[:500]):
        raise Refused(f"{folder} holds other files than a report. Name a new or empty folder with --output.")
    runs, unreadable = _read(targets)
    with durable.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if not page.exists():  # So that a report which is cut short can be made again.
        durable.write(page, MARK)
    gallery, groups = Gallery(folder), curves.groups(runs)
    # Runs that had trouble come first.
    pictured = sorted(
        (each for each in runs if each.record.starts), key=lambda s: not (s.leaks or s.restarts)
    )
    pictured = pictured[:MAX_MEMORY_FIGURES]
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings(action="ignore"):  # of missing glyphs
        values = {
            **_learning(gallery, groups),
            "planned": gallery.hang("planned", figures.planned_against_real(pictured)) if pictured else None,
            "memory": [
                (each, gallery.hang(f"memory-{number}", figures.memory(each)))
                for number, each in enumerate(pictured)
            ],
        }
    content = _template().render(
        values,
        title=", ".join(target.name for target in targets[:3]) + (" and more" if targets[3:] else ""),
        made=lifecycle.now(),
        runs=runs,
        unreadable=unreadable,
        groups=groups,
        sweeps=[
            (status(each), sweeps.read(each), job_status.of_sweep(each))
            for each in targets
            if isinstance(each, SweepFolder)
        ],
    )
    durable.replace(page, content.encode(errors="backslashreplace"))
    gallery.clear_older()
    return page


def _read(targets: Sequence[RunFolder | SweepFolder]) -> tuple[list[RunSummary], list[str]]:
    named: dict[RunFolder, str] = {}
    for target in targets:
        if isinstance(target, RunFolder):
            named.setdefault(target, target.name)
        else:
            jobs = (target.job(entry.number) for entry in sweeps.entries(target))
            named |= {job: f"{target.name}/{job.name}" for job in jobs if job.exists()}
    runs, unreadable = [], []
    for folder, name in named.items():
        try:
            runs.append(RunSummary.read(name, folder))
        except HarnessError as error:
            unreadable.append(str(error))
    return runs, unreadable


def _learning(
    gallery: Gallery, groups: dict[str, list[RunSummary]]
) -> dict[str, list[dict[str, str] | None]]:
    charts = {
        "learning": _charts("Training episodes", groups, curves.training_returns),
        "evaluation": _charts("Greedy evaluation", groups, curves.evaluation_returns),
    }
    colours = figures.curve_colours([shown for each in charts.values() for shown, _ in each])
    return {
        name: [
            gallery.hang(f"{name}-{number}" if number else name, figures.learning(shown, title, colours))
            for number, (shown, title) in enumerate(each)
        ]
        for name, each in charts.items()
    }


def _charts(
    what: str, groups: dict[str, list[RunSummary]], points: Callable[[RunSummary], curves.Points]
) -> list[tuple[list[curves.Curve], str]]:
    """Curves and a title for each env, since returns of different envs share no scale."""
    by_env: dict[str, list[curves.Curve]] = {}
    for label, runs in groups.items():
        if curve := curves.curve(label, list(map(points, runs)), max(run.record.steps for run in runs)):
            by_env.setdefault(runs[0].record.config["env"]["id"], []).append(curve)
    charts = []
    for found in by_env.values():
        best = sorted(found, key=lambda curve: -curve.mean[-1])[:MAX_CURVES]
        charts.append(
            (best, what if len(best) == len(found) else f"{what}: the best {len(best)} of {len(found)}")
        )
    return charts


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"bytes": show_bytes, "command": shlex.join, "number": _number}
    environment.globals |= {"version": __version__, "most_restarts": MAX_RESTARTS_LISTED}
    environment.globals |= {"tally": job_status.tally, "shared_overrides": job_status.shared_overrides}
    return environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"

"""Runs the docs' quick commands: each block that is marked `sh` or `python quick`."""

import csv
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import key_reference
import pytest

from bootstrap import ROOT
from driver import Run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python quick)\n(.*?)^```", re.M | re.S)
WITH_OWN_TEST = ("fmu.md", "own-building.md", "carla.md", "sumo.md", "sweeps.md", "results.md", "tutorial.md")
NETWORK_CALLS = "trace=connect,bind,sendto,sendmsg,sendmmsg"
LOOPBACK = re.compile(r"(::ffff:)?127\.[\d.]+|::1")


def run_page(page, folder, prefix=(), **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for kind, text in BLOCK.findall(page.read_text()):
        interpreter = ["sh", "-ec"] if kind == "sh" else [sys.executable, "-c"]
        command = [*prefix, *interpreter, text]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PATH": path} | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.docker
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text()) and page.name not in WITH_OWN_TEST],
    ids=lambda page: page.name,
)
def test_a_pages_quick_commands_work(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.slow
def test_the_tutorial_survives_its_kill_and_ends_with_a_table(tmp_path):
    run_page(ROOT / "docs/tutorial.md", tmp_path)
    first, killed = (Run(tmp_path / "runs" / name) for name in ("first", "killed"))
    assert killed.record["restarts"] == 1
    assert killed.result == first.result
    with (tmp_path / "runs/rates/report/summary.csv").open() as file:
        slow, fast = csv.DictReader(file)
    assert slow["agent.settings.lr"] == "0.001"
    # All fast seeds are at the top score, so their interval allows for one that fails, and is wide.
    assert float(slow["high"]) < float(fast["mean"])
    assert float(slow["mean"]) < float(fast["low"])


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.timeout(600)
def test_the_page_for_a_building_ends_with_a_score_on_other_weather_and_a_search(tmp_path):
    run_page(ROOT / "docs/own-building.md", tmp_path)
    run = Run(tmp_path / "runs/warehouse")
    assert run.record["exact"]
    assert "info/degree_hours" in (run.path / "metrics.csv").read_text()
    assert "newark.epw" in "".join(path.read_text() for path in run.path.glob("evals/*.json"))
    assert "building.idf" in (tmp_path / "runs/tuning/best.yaml").read_text()
    assert list(tmp_path.rglob("eplusout*")) == []


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.timeout(600)
def test_the_sumo_page_scores_a_policy_and_the_lights_own_program(tmp_path):
    run_page(ROOT / "docs/sumo.md", tmp_path)
    run = Run(tmp_path / "runs/rush")
    assert run.record["exact"]
    assert len(list(run.path.glob("evals/*.json"))) == 2


@pytest.mark.docker
def test_the_results_page_leaves_recordings_a_video_an_export_and_a_report(tmp_path):
    run_page(ROOT / "docs/results.md", tmp_path)
    run = tmp_path / "runs/first"
    with av.open(str(run / "videos/400-0.mp4")) as video:
        assert len({frame.to_ndarray().tobytes() for frame in video.decode(video=0)}) > 1
    for made in ("recordings/*.npz", "recordings/*.mp4", "export/best.onnx", "report/memory-0.png"):
        assert list(run.glob(made)), made


@pytest.mark.docker
def test_the_sweeps_pages_sweep_and_search_stay_on_loopback_and_leave_nothing_behind(
    tmp_path, closed_network
):
    home = tmp_path / "home"
    home.mkdir()
    work = tmp_path / "work"
    work.mkdir()
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-s0",
        "-e",
        NETWORK_CALLS,
        "-A",
        "-o",
        tmp_path / "trace",
    ]
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as temporary:
        own = {"HOME": str(home), "TMPDIR": temporary, "MPLCONFIGDIR": str(tmp_path / "matplotlib")}
        run_page(ROOT / "docs/sweeps.md", work, [*closed_network, *trace], **own)
        assert list(Path(temporary).iterdir()) == []
        assert list(home.iterdir()) == []
    calls = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls))
    assert len(addresses) > 0
    assert [each for each in addresses if not LOOPBACK.fullmatch(each)] == []
    assert "htons(53)" not in calls  # A name that is looked up, through a resolver on loopback.
    assert (work / "runs/grid/report/learning.png").exists()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
            target, _, anchor = link.partition("#")
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
                assert anchor in anchors, (page.name, anchor)


def test_the_reference_of_keys_is_what_its_script_writes():
    assert key_reference.PAGE.read_text("utf-8") == key_reference.page()

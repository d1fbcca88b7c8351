"""These need no GPU, since nvidia-smi is a script that answers as NVIDIA documents it."""

import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from harness import api
from harness.config.compose import compose
from harness.errors import Refused
from harness.host.claims import gpus
from harness.host.runtimes import installs, stages, torch_choice, trial_runs
from harness.host.runtimes.base import in_container

SMI = """#!/bin/sh
case $1 in
-L) printf 'GPU 0: One (UUID: GPU-aaaa-1)\\nGPU 1: Two (UUID: GPU-bbbb-2)\\n{parts}';;
*compute_cap) printf 'GPU-aaaa-1, {capability}\\nGPU-bbbb-2, {capability}\\n';;
*) printf '0, GPU-aaaa-1, 8192, {driver}, One\\n1, GPU-bbbb-2, 40960, {driver}, Two\\n';;
esac
"""
PARTS = "  MIG 3g.20gb     Device  0: (UUID: MIG-cccc-3)\\n  MIG 1g.5gb      Device  1: (UUID: MIG-dddd-4)\\n"


@pytest.fixture
def cards(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def plug_in(driver="580.65.06", capability="8.0", parts=""):
        (tmp_path / "nvidia-smi").write_text(SMI.format(driver=driver, capability=capability, parts=parts))
        (tmp_path / "nvidia-smi").chmod(0o755)

    return plug_in


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        ("GPU-aa", ["GPU-aaaa-1"]),
        ("MIG-dddd-4", ["MIG-dddd-4"]),
        ("1", ["MIG-cccc-3", "MIG-dddd-4"]),
        ("", []),
    ],
)
def test_gpus_are_named_by_index_short_uuid_or_mig_id(cards, monkeypatch, visible, found):
    cards(parts=PARTS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in gpus.find()] == found


@pytest.mark.parametrize(
    ("driver", "capability", "build", "torch"),
    [
        ("580.65.06", "8.0", "cuda13", b"2.16"),
        ("535.104.05", "8.6", "cuda12.8", b"2.10"),
        ("580.65.06", "7.0", "cuda12.8", b"2.10"),
        ("550.54", "6.1", "cuda12.6", b"2.7"),
    ],
)
def test_the_build_is_the_newest_that_the_driver_and_the_card_can_run(
    cards, driver, capability, build, torch
):
    cards(driver, capability)
    config = compose(["budget.gpus=1"])
    assert torch_choice.candidates(config) == [build]
    lock = stages.stages(config, build)[0].files["requirements.lock"]
    assert lock.count(b"\ntorch==") == 1
    assert b"\ntorch==" + torch in lock
    assert b"\nray==" in lock


def test_the_doctor_names_the_driver_or_card_that_will_not_do_and_runs_an_update(
    cards, monkeypatch, tmp_path
):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent/docker.sock")

    def check():
        checks = api.doctor(["runtime=local", "budget.gpus=1", f"run.root={tmp_path}"])
        return next(each for each in checks if each.name == "gpu")

    cards("470.82", "")
    assert "driver 525 or later, and this one is 470" in check().finding
    with pytest.raises(Refused, match="No build of torch suits it"):
        torch_choice.candidates(compose(["budget.gpus=1"]))
    cards(capability="6.1")
    assert "this card has 6.1" in check().finding
    assert check().remedy.endswith("cuda12.6")
    cards()
    assert "an update on it fails" in check().finding
    monkeypatch.setattr(trial_runs, "DEVICE", "cpu")
    assert check().verdict == "ok"


def test_with_no_gpu_the_cpu_build_is_taken_where_it_can_be_had(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        index = f"http://127.0.0.1:{mirror.server_port}"
        monkeypatch.setenv("HARNESS_TORCH_INDEX", index)
        config = compose([])
        assert torch_choice.pick(config, lambda _: False) == "cuda13"
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/torch-2.whl").touch()
        assert torch_choice.pick(config, lambda _: False) == "cpu"
        assert torch_choice.pick(config, lambda build: build == "cuda13") == "cuda13"
        mirror.shutdown()
    usual, small = (stages.stages(config, build)[0].files for build in ("cuda13", "cpu"))
    option = stages.stages(config, "cpu")[0].variables["TORCH_SOURCE"]
    torch = small["torch.txt"]
    assert option == f"--default-index={index}"
    assert b"\n" + torch + b" " in usual["requirements.lock"]
    assert b"\nnvidia-" not in small["requirements.lock"]
    assert b"\ntorch==" not in small["requirements.lock"]
    assert b"\nray==" in small["requirements.lock"]


def test_a_build_that_this_python_lacks_is_refused_for_a_local_run():
    with pytest.raises(Refused, match=r"this Python's cuda13 build.*bootstrap\.py cuda12\.6"):
        api.plan(["runtime=local", "runtime.torch=cuda12.6"])


def test_an_installed_build_that_cannot_use_the_gpu_is_replaced_or_named(cards, tmp_path, monkeypatch):
    cards(driver="550.1", capability="7.0")
    config = compose(["runtime=local", "budget.gpus=1"])
    build = tmp_path / "build"
    build.write_text("cpu")
    monkeypatch.setattr(torch_choice, "installed", build.read_text)
    monkeypatch.delenv(torch_choice.INSTALLER_VARIABLE, raising=False)
    with pytest.raises(Refused, match=r"cpu build cannot use the One.*bootstrap\.py cuda12\.8"):
        torch_choice.require_here(config, print)

    (tmp_path / "install.py").write_text(f"import sys; open({str(build)!r}, 'w').write(sys.argv[1])")
    monkeypatch.setenv(torch_choice.INSTALLER_VARIABLE, str(tmp_path / "install.py"))
    torch_choice.require_here(config, print)
    assert build.read_text() == "cuda12.8"


def test_a_local_script_that_has_claimed_no_gpu_sees_none(cards, tmp_path, monkeypatch):
    cards()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    (tmp_path / "code").mkdir()
    look = "import os, pathlib; pathlib.Path('seen').write_text(os.environ['CUDA_VISIBLE_DEVICES'])"
    (tmp_path / "code/look.py").write_text(look)
    script = ["agent=script", "agent.path=look.py", f"env.code={tmp_path / 'code'}", "budget=small"]
    run = api.train([*script, "runtime=local", f"run.root={tmp_path / 'runs'}"]).path
    assert (run / "work/seen").read_text() == ""


def test_pips_mirror_and_the_proxies_reach_uv(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = http://127.0.0.1:1/simple\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:2")
    found = installs.for_uv(installs.network_settings())
    assert found["UV_DEFAULT_INDEX"] == "http://127.0.0.1:1/simple"
    assert found["https_proxy"] == "http://127.0.0.1:2"


def test_a_windows_folder_is_mounted_at_a_linux_path():
    paths = ["D:\\maps\\town 1", "\\\\server\\share\\maps", "/data/a:b"]
    assert list(map(in_container, paths)) == ["/mnt/d/maps/town 1", "/mnt/server/share/maps", "/data/a:b"]

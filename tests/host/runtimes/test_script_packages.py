"""A script's own environment, made by the real uv from tiny packages that stand in for ours."""

import subprocess
import zipfile

import pytest

from harness.host.runtimes import script_packages

OURS = {
    "torch==2": ["nvidia-blas==2", "nvidia-fft==2", "triton==2"],
    "nvidia-blas==2": [],
    "nvidia-fft==2": [],
    "triton==2": [],
    "gymnasium==2": [],
    "shimmy==2": ["gymnasium>=2"],
    "pandas==2": [],
}
OTHERS = {
    "torch==1": ["nvidia-blas==1", "nvidia-fft==2"],
    "torch==3": [],
    "nvidia-blas==1": [],
    "gymnasium==1": [],
    "pandas==3": [],
    "baselines==1": ["gymnasium<2", "torch", "pandas"],
    "vision==2": ["torch==2"],
    "vision==3": ["torch==3"],
}


def wheel(folder, pin, needs):
    name, version = pin.split("==")
    about = f"{name.replace('-', '_')}-{version}"
    requires = "".join(f"Requires-Dist: {each}\n" for each in needs)
    files = {
        f"{name.replace('-', '/')}/__init__.py": f"VERSION = {version}",
        f"{about}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{about}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    listed = "".join(f"{each},,\n" for each in [*files, f"{about}.dist-info/RECORD"])
    path = folder / f"{about}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in (files | {f"{about}.dist-info/RECORD": listed}).items():
            archive.writestr(member, text)
    return path


class Built:
    def __init__(self, target):
        self.target = target

    def has(self, module):
        """Returns the version that the script would import, and whose copy that is."""
        code = f"import {module} as m, os; print(m.VERSION, os.path.realpath(m.__file__))"
        words = subprocess.run(
            [self.target / "bin/python", "-Ic", code], capture_output=True, text=True
        ).stdout
        if not words:
            return None
        return f"{'own' if str(self.target) in words else 'our'} {words.split()[0]}"


@pytest.fixture
def build(tmp_path, monkeypatch):
    (tmp_path / "wheels").mkdir()
    for pin, needs in (OURS | OTHERS).items():
        path = wheel(tmp_path / "wheels", pin, needs)
        if pin in OURS:
            zipfile.ZipFile(path).extractall(tmp_path / "ours")
    monkeypatch.setattr(script_packages, "OUR_PACKAGES", tmp_path / "ours")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")

    def make(*lines, python="", keeps_torch=False):
        wanted = tmp_path / "pip.txt"
        wanted.write_text("\n".join(["--no-index", f"--find-links {tmp_path}/wheels", *lines]))
        script_packages.build(tmp_path / "script", wanted, python, keeps_torch=keeps_torch)
        return Built(tmp_path / "script")

    return make


def test_only_what_differs_is_installed_and_what_that_breaks_is_hidden(build):
    built = build("baselines")
    assert built.has("gymnasium") == "own 1"
    assert built.has("torch") == "our 2"
    assert built.has("nvidia.blas") == "our 2"
    assert built.has("pandas") == "our 2"
    assert built.has("shimmy") is None


def test_a_package_is_taken_in_the_version_that_fits_our_torch(build):
    built = build("vision")
    assert built.has("vision") == "own 2"
    assert built.has("torch") == "our 2"
    assert built.has("shimmy") == "our 2"


def test_another_torch_gets_its_own_libraries_and_none_that_it_does_not_ask_for(build, tmp_path):
    built = build("torch==1")
    assert built.has("torch") == "own 1"
    assert built.has("nvidia.blas") == "own 1"
    assert built.has("nvidia.fft") == "our 2"
    assert built.has("triton") is None
    assert (tmp_path / "ours/nvidia/blas/__init__.py").read_text() == "VERSION = 2"


def test_a_chosen_build_of_torch_is_not_replaced(build):
    with pytest.raises(SystemExit, match="torch==1"):
        build("torch==1", keeps_torch=True)


def test_a_python_that_cannot_be_had_is_named(build):
    with pytest.raises(SystemExit, match=r"Python ==3\.99\.\* cannot be had"):
        build("pandas", python="==3.99.*")

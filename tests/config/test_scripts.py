import pytest

from harness.config import scripts
from harness.config.compose import compose
from harness.config.mappings import typed
from harness.errors import Refused
from harness.storage.archive import code_archive

FILES = {
    "plain.py": "import harness_of_another_kind\n# from harness import job",
    "direct.py": "from harness import job",
    "tools/indirect.py": "def main():\n    import helper",
    "tools/helper.py": "import harness.sb3",
    "pack/__main__.py": "from .inner import run",
    "pack/inner.py": "from harness.job import current as run",
    "go.sh": "#!/bin/sh\nexec python -u direct.py",
}


def settled(folder, **agent):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    config = compose(
        typed({"agent": "script", "env.code": folder, **{f"agent.{k}": v for k, v in agent.items()}})
    )
    return scripts.settle(config, code_archive.take(folder, set()))


@pytest.mark.parametrize(
    ("command", "uses_job"),
    [
        ("python plain.py", False),
        ("python ./direct.py", True),
        ("python tools/indirect.py", True),
        ("python -m pack", True),
        ("sh go.sh", True),
        ("sh -c 'python direct.py --x'", True),
        ("python -c 'from harness import job'", True),
    ],
)
def test_a_commands_imports_show_whether_it_uses_the_job(tmp_path, command, uses_job):
    assert settled(tmp_path, args=command).agent.uses_job is uses_job


def test_paths_become_the_snapshots_and_settings_become_arguments(tmp_path):
    config = settled(
        tmp_path,
        path=tmp_path / "plain.py",
        args=[tmp_path / "go.sh", "-n{n}", 2],
        settings={"n": 3, "fast": True},
    )
    assert scripts.command(config) == ["python", "./plain.py", "./go.sh", "-n3", "2", "--fast=true"]


def test_a_file_that_the_archive_lacks_is_refused(tmp_path):
    with pytest.raises(Refused, match=r"agent\.path=trian\.py is no file"):
        settled(tmp_path, path="trian.py")


def test_a_setting_that_a_shell_would_drop_is_refused(tmp_path):
    config = settled(tmp_path, args="bash -ec 'python plain.py {lr}'", settings={"lr": 1})
    assert config.agent.uses_job is False
    with pytest.raises(Refused, match=r"Put \{lr\} into the command"):
        settled(tmp_path, args="bash -ec 'python plain.py'", settings={"lr": 1})

from harness.config import defaults
from harness.util import assets


def test_an_image_has_the_defaults_with_which_a_worker_reads_an_older_run():
    groups = [f"{section}/{name}" for section, name in defaults.GROUP_FILES.items()]
    needed = {f"harness/conf/{name}.yaml" for name in ("config", "agent/td3", "agent/shared/replay", *groups)}
    assert needed <= assets.source_files().keys()

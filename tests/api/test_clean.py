import io
import secrets
import tarfile

import pytest

from harness.api import cleaning as clean
from harness.runs import locks
from harness.runs.folder import RunFolder
from harness.runs.record import Provenance, Record
from harness.supervise.runtimes import containers, image


def tiny_image(client, tag):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo(tag))
    client.api.import_image_from_data(content.getvalue(), *tag.split(":"))
    return client.images.get(tag)


def run_folder(path, state, image_id):
    path.mkdir()
    (folder := RunFolder(path)).make_subfolders()
    provenance = Provenance(command=[], created="", inputs_sha256={}, setting={"image": image_id})
    Record(state=state, plan={}, provenance=provenance, config={}).write(folder)
    return folder


@pytest.mark.docker
def test_clean_removes_only_its_own_leftovers(engine, tmp_path, monkeypatch):
    # Names of the test's own, so that it cannot reach the user's real images and containers.
    ours, client = f"harness-test-{secrets.token_hex(4)}", engine.client
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(image, "REPOSITORY", ours)
    monkeypatch.setattr(containers, "FOLDER_LABEL", f"{ours}.folder")
    tags = [f"{ours}:of-done", f"{ours}:of-stopped", f"{ours}-foreign:latest"]
    of_done, of_stopped, foreign = (tiny_image(client, tag) for tag in tags)
    done, live = (
        run_folder(tmp_path / "a", "done", of_done.id),
        run_folder(tmp_path / "b", "stopped", of_stopped.id),
    )
    labels = [{f"{ours}.folder": str(folder.path), "harness.run": folder.name} for folder in (done, live)]
    made = [client.containers.create(foreign.id, "none", labels=each) for each in (*labels, {})]
    try:
        with locks.own(live):
            assert len(list(clean.clean([tmp_path], dry_run=True))) == 2
            assert len(list(clean.clean([tmp_path]))) == 2
        left = {container.id for container in client.containers.list(all=True, ignore_removed=True)}
        assert [container.id in left for container in made] == [False, True, True]
        assert [bool(image.find(client, tag)) for tag in tags] == [False, True, True]
        assert done.exists()
    finally:
        for container in made:
            containers.remove(container)
        for tag in filter(lambda tag: image.find(client, tag), tags):
            client.images.remove(tag)

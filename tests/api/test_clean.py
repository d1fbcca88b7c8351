import io
import secrets
import shutil
import tarfile

import pytest

from harness import api
from harness.errors import Refused
from harness.host.claims import registry
from harness.host.runtimes import containers, image
from harness.host.runtimes.local import LocalRuntime
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.storage.record import Provenance, Record
from tests.conftest import unavailable
from tests.users import ALICE, BOB


def tiny_image(client, tag):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(tag))
    client.api.import_image_from_data(content.getvalue(), *tag.split(":"))
    return client.images.get(tag)


def run_folder(path, state, image_id):
    path.mkdir()
    folder = RunFolder(path)
    folder.make_subfolders()
    provenance = Provenance(command=[], created="", inputs_sha256={}, setting={"image": image_id})
    Record(state=state, plan={}, provenance=provenance, config={}).write(folder)
    return folder


@pytest.fixture
def client():
    """Docker, with no image built."""
    try:
        return containers.DockerRuntime().client
    except Refused as reason:
        unavailable(f"The container tests need Docker. {reason}")


def test_clean_removes_only_its_own_leftovers(client, tmp_path, public, monkeypatch):
    # Names of the test's own, so that it cannot reach the user's real images and containers.
    ours = f"harness-test-{secrets.token_hex(4)}"
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(image, "REPOSITORY", ours)
    monkeypatch.setattr(containers, "FOLDER_LABEL", f"{ours}.folder")
    tags = [f"{ours}:of-done", f"{ours}:of-stopped", f"{ours}-foreign:latest"]
    of_done, of_stopped, foreign = (tiny_image(client, tag) for tag in tags)
    done = run_folder(tmp_path / "a", "done", of_done.id)
    live = run_folder(tmp_path / "b", "stopped", of_stopped.id)
    labels = [{f"{ours}.folder": str(folder.path), "harness.run": folder.name} for folder in (done, live)]
    made = [client.containers.create(foreign.id, "none", labels=each) for each in (*labels, {})]
    try:
        with locks.own(live):
            assert len(api.clean([tmp_path], dry_run=True)) == 2
            assert len(api.clean([tmp_path])) == 2
        left = {container.id for container in client.containers.list(all=True, ignore_removed=True)}
        assert [container.id in left for container in made] == [False, True, True]
        assert [bool(image.find(client, tag)) for tag in tags] == [False, True, True]
        assert done.exists()
    finally:
        for container in made:
            containers.remove(container)
        for tag in filter(lambda tag: image.find(client, tag), tags):
            client.images.remove(tag)


@pytest.fixture
def images(client, monkeypatch):
    """Makes tiny images, in a repository that `clean` takes for the harness's."""
    ours = f"harness-test-{secrets.token_hex(4)}"
    made = []
    monkeypatch.setattr(image, "REPOSITORY", ours)
    monkeypatch.setattr(containers, "FOLDER_LABEL", f"{ours}.folder")

    def make(name):
        made.append(tiny_image(client, f"{ours}:{name}").id)
        return made[-1]

    yield make
    for image_id in filter(lambda each: image.find(client, each), made):
        client.images.remove(image_id)


def start_run(path, state, image_id):
    folder = run_folder(path, state, image_id)
    registry.remember(folder, image_id)
    return folder


def test_clean_keeps_the_image_of_another_users_stopped_run(images, as_user, public, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(public / "cache"))
    ids = {state: images(state) for state in ("stopped", "done", "deleted")}
    home = public / f"home-{ALICE}"
    as_user(ALICE, lambda _: [start_run(home / state, state, ids[state]) for state in ids]).hear()
    shutil.rmtree(home / "deleted")
    assert api.clean([]) == [f"Removed image {image.REPOSITORY}:{name}." for name in ("done", "deleted")]
    assert len(list(public.glob("claims/image-*"))) == 2


def test_clean_keeps_a_base_that_nothing_is_built_on_yet(images, public, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(public / "cache"))
    images("base-bookworm")
    images("unused")
    assert api.clean([]) == [f"Removed image {image.REPOSITORY}:unused."]


def test_a_run_that_cannot_be_read_needs_its_image_until_it_is_done(as_user, public):
    home = public / f"home-{ALICE}"
    folder = as_user(ALICE, lambda _: start_run(home / "run", "stopped", "sha256:a")).hear()
    (public / "claims/image-odd.json").write_text('{"folder": 3}')
    (public / "claims/image-folder.json").mkdir()

    def bobs_clean(_):
        registry.release_image(folder)
        registry.drop_notes_of_deleted_runs()
        return registry.needed_images([folder, RunFolder(home)])

    assert as_user(BOB, bobs_clean).hear() == {"sha256:a"}
    as_user(ALICE, lambda _: registry.release_image(folder)).hear()
    assert as_user(BOB, bobs_clean).hear() == set()


def test_clean_removes_no_image_when_it_cannot_see_the_others_notes(images, public, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(public / "cache"))
    images("unknown")
    (public / "claims").touch()
    assert [line[:25] for line in api.clean([])] == ["Images were not looked at"]


def test_a_run_notes_its_image_until_it_is_done(public, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalRuntime, "image_id", "sha256:a")
    code = tmp_path / "code"
    code.mkdir()
    (code / "main.py").write_text(f"import os\nassert os.path.exists({str(tmp_path / 'fixed')!r})")
    script = ["agent=script", "agent.path=main.py", f"env.code={code}", "runtime=local", "train.retries=1"]
    failed = api.train([*script, "budget.memory=1GiB", f"run.root={tmp_path / 'runs'}"])
    assert failed.state == "failed"
    assert len(list(public.glob("claims/image-*"))) == 1
    (tmp_path / "fixed").touch()
    assert api.resume(failed.path).state == "done"
    assert list(public.glob("claims/image-*")) == []

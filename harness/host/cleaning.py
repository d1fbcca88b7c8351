"""Removes what this tool left behind, and nothing else. Run folders are never touched."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError
from docker.models.images import Image

from harness.config import compose
from harness.errors import Refused
from harness.host.claims import registry
from harness.host.runtimes import containers, image, image_file, podman, stages, torch_builds
from harness.host.supervise.one_off import scratch_root
from harness.storage import locks
from harness.storage.folder import RunFolder

BUILDS = [torch_builds.CPU, *torch_builds.CUDA]


def clean(roots: list[Path], *, dry_run: bool) -> Iterator[str]:
    """Yields a line for each thing that it removes. Runs under `roots` count beside every user's."""
    for kind in podman.engines():
        try:
            runtime = containers.DockerRuntime(kind)
        except Refused as reason:
            yield f"Containers and images were not looked at. {reason}"
            continue
        yield from _clean_containers(runtime, dry_run)
        yield from _clean_images(runtime, roots, dry_run)
    with suppress(OSError):
        for path in _unneeded_files(roots):
            if not dry_run:
                path.unlink()
            yield _line(f"image {path}", dry_run)
    for path in scratch_root().glob("*"):
        if not _is_in_use(RunFolder(path)):
            if not dry_run:
                shutil.rmtree(path, ignore_errors=True)
            yield _line(f"the scratch folder {path}", dry_run)


def _line(thing: str, dry_run: bool) -> str:
    verb = "Would remove" if dry_run else "Removed"
    return f"{verb} {thing}."


def _clean_containers(runtime: containers.DockerRuntime, dry_run: bool) -> Iterator[str]:
    for container in runtime.containers(containers.FOLDER_LABEL):
        folder = RunFolder(Path(container.labels[containers.FOLDER_LABEL]))
        if not _is_in_use(folder):
            if not dry_run:
                containers.remove(container)
            yield _line(f"container {container.short_id} of {container.labels['harness.run']}", dry_run)


def _is_in_use(folder: RunFolder) -> bool:
    try:
        return locks.is_owned(folder) or locks.is_written(folder)
    except OSError:
        return True  # Another user's.


def _needed_ids(roots: list[Path]) -> set[str]:
    return registry.needed_images(
        RunFolder(path) for root in roots for depth in ("*", "*/*") for path in root.glob(depth)
    )


def _unneeded_files(roots: list[Path]) -> list[Path]:
    """Returns the image files in Apptainer's cache that neither a run nor the default config needs."""
    files = set(image_file.cache().glob("*.sif"))
    if not files:
        return []
    usual = compose.compose([])
    needed_ids = _needed_ids(roots) | {image_file.id_of(usual, build) for build in BUILDS}
    return sorted(files - {image_file.cached(image_id) for image_id in needed_ids})


def _clean_images(runtime: containers.DockerRuntime, roots: list[Path], dry_run: bool) -> Iterator[str]:
    try:
        needed_ids = _needed_ids(roots)
    except OSError as error:
        yield f"Images were not looked at, since those that runs need are not known: {error}."
        return
    for tag in _unneeded_tags(runtime, needed_ids):
        with suppress(APIError):  # A container has just started from it.
            if not dry_run:
                runtime.client.images.remove(tag)
            yield _line(f"image {tag}", dry_run)
    if not dry_run:
        registry.drop_notes_of_deleted_runs()


def _unneeded_tags(runtime: containers.DockerRuntime, needed_ids: set[str]) -> list[str]:
    usual = compose.compose([])
    needed_tags = {stage.tag for build in BUILDS for stage in stages.stages(usual, build)}
    base_prefix = f"{image.REPOSITORY}:{image.BASE_TAG_PREFIX}"

    def is_needed(one: Image) -> bool:
        return one.id in needed_ids or any(
            tag in needed_tags or tag.startswith(base_prefix) for tag in one.tags
        )

    images = runtime.client.images.list(image.REPOSITORY)
    kept = [each for each in images if is_needed(each)]
    layers = [each.attrs["RootFS"]["Layers"] for each in kept]

    def is_under_a_kept_one(own: list[str]) -> bool:
        return any(others[: len(own)] == own for others in layers)

    unneeded = [each for each in images if not is_under_a_kept_one(each.attrs["RootFS"]["Layers"])]
    tags = [tag for each in unneeded for tag in each.tags if tag.startswith(f"{image.REPOSITORY}:")]
    return sorted(tags, reverse=True)  # Thin layers go before the images under them.

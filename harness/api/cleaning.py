"""Removes what this tool left behind, and nothing else. Run folders are never touched."""

import shutil
from collections.abc import Iterable, Iterator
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
from harness.util.paths import absolute

BUILDS = [torch_builds.CPU, *torch_builds.CUDA]


def clean(roots: Iterable[str | Path] = ("runs",), *, dry_run: bool = False) -> list[str]:
    """Returns a line for each thing. Runs under `roots` count beside those that any user has started."""
    return list(_clean(list(map(absolute, roots)), dry_run))


def _clean(roots: list[Path], dry_run: bool) -> Iterator[str]:
    verb = "Would remove" if dry_run else "Removed"
    for kind in podman.engines():
        try:
            runtime = containers.DockerRuntime(kind)
        except Refused as reason:
            yield f"Containers and images were not looked at. {reason}"
            continue
        for container in runtime.containers(containers.FOLDER_LABEL):
            if not _is_in_use(RunFolder(Path(container.labels[containers.FOLDER_LABEL]))):
                if not dry_run:
                    containers.remove(container)
                yield f"{verb} container {container.short_id} of {container.labels['harness.run']}."
        yield from _clean_images(runtime, roots, verb, dry_run)
    with suppress(OSError):
        for path in _unneeded_files(roots):
            if not dry_run:
                path.unlink()
            yield f"{verb} image {path}."
    for path in scratch_root().glob("*"):
        if not _is_in_use(RunFolder(path)):
            if not dry_run:
                shutil.rmtree(path, ignore_errors=True)
            yield f"{verb} the scratch folder {path}."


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
    """Of Apptainer's images in the cache."""
    if not (files := set(image_file.cache().glob("*.sif"))):
        return []
    usual = (image_file.id_of(compose.compose([]), build) for build in BUILDS)
    return sorted(files - set(map(image_file.cached, [*_needed_ids(roots), *usual])))


def _clean_images(
    runtime: containers.DockerRuntime, roots: list[Path], verb: str, dry_run: bool
) -> Iterator[str]:
    try:
        needed_ids = _needed_ids(roots)
    except OSError as error:
        yield f"Images were not looked at, since those that runs need are not known: {error}."
        return
    for tag in _unneeded_tags(runtime, needed_ids):
        with suppress(APIError):  # A container has just started from it.
            if not dry_run:
                runtime.client.images.remove(tag)
            yield f"{verb} image {tag}."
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

"""A recipe as one zip file, whose comment is the SHA-256 of all the bytes before it."""

import hashlib
import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt

from harness import __version__
from harness.config import schema
from harness.errors import Refused
from harness.host.results import pack_configs, pack_secrets
from harness.host.results.recipes import Mark, Recipe
from harness.storage.archive import code_archive
from harness.storage.archive.project_files import Reason
from harness.storage.folder import CODE, START_WEIGHTS, RunFolder
from harness.storage.record import Stretch
from harness.util import assets, durable
from harness.util.units import MIB, show_bytes

FORMAT = 1
SUFFIX = ".pack.zip"
MANIFEST = "pack.json"
LOCK = "requirements.lock"
DIGEST_CHARACTERS = 64
MAX_BYTES = 256 * MIB  # for the file, and for what it unpacks to
MAX_MANIFEST_BYTES = 8 * MIB
MOST_MARKS = 20_000
MOST_WEIGHTS = 1000
MOST_STRETCHES = 100
DAMAGE = (EOFError, LookupError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


class _Version(BaseModel):
    format: PositiveInt


class Manifest(_Version):
    harness: str
    stretches: Annotated[list[Stretch], Field(min_length=1, max_length=MOST_STRETCHES)]
    needs: list[str]  # files and folders that are not in the pack
    is_done: bool
    weights: dict[int, str]
    marks: dict[str, list[Mark]]
    span_steps: PositiveInt
    setting: dict[str, str]
    inexact_reasons: list[str]
    withheld: list[str] = []  # files of the code, and keys whose values are hidden


@dataclass(frozen=True)
class Pack:
    path: Path
    bytes: int
    step: int
    weights_sha256: str
    code_files: int
    needs: list[str]
    warnings: list[str]
    files: list[str]  # of the code, in any of its versions
    left_out: dict[str, Reason]
    hidden_keys: list[str]


def write(folder: RunFolder, recipe: Recipe, path: Path, include: Sequence[str] = ()) -> Pack:
    """Writes the pack. `include` names files of the code that it takes although they may be secret."""
    if path.exists() and not _is_a_pack(path):
        raise Refused(f"{path} exists, and is no earlier pack. Name a new path with --output.")
    cleaned = pack_secrets.clean(recipe, include)
    recipe = cleaned.recipe
    configs = [pack_configs.pinned(schema.validate(each.config), recipe.setting) for each in recipe.stretches]
    places = pack_configs.Places(configs)
    stride = math.ceil(len(recipe.weights) / MOST_WEIGHTS)
    steps = sorted(recipe.weights, reverse=True)[::stride]
    manifest = Manifest(
        format=FORMAT,
        harness=__version__,
        stretches=[
            each.model_copy(update={"config": places.concealed(config)})
            for each, config in zip(recipe.stretches, configs, strict=True)
        ],
        needs=places.needs,
        is_done=recipe.is_done,
        weights={step: recipe.weights[step] for step in sorted(steps)},
        marks={table.name: list(recipe.marks(table.name)) for table in (folder.episodes, folder.metrics)},
        span_steps=recipe.span_steps,
        setting=recipe.setting,
        inexact_reasons=list(map(places.scrubbed, recipe.inexact_reasons)),
        withheld=[*cleaned.left_out, *cleaned.hidden_keys],
    )
    members = {MANIFEST: manifest.model_dump_json().encode(), LOCK: (assets.DOCKER_DIR / LOCK).read_bytes()}
    names = {
        sha256: f"{sha256}{Path(name).suffix}" for each in recipe.stretches for name, sha256 in _inputs(each)
    }
    members |= {names[sha256]: content for sha256, content in recipe.files.items()}
    size = sum(map(len, members.values()))
    if size > MAX_BYTES - MIB:
        raise Refused(
            f"The run's code and first weights take {show_bytes(size)}, and a pack may have "
            f"{show_bytes(MAX_BYTES)}."
        )
    with durable.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    content = _sealed(members)
    durable.replace(path, content)
    archives = [code_archive.members(members[name]) for name in members if name.endswith(".zip")]
    files = sorted({name for archive in archives for name in archive})
    with_a_path = {
        name for archive in archives for name, file in archive.items() if places.is_named_in(file.content)
    }
    return Pack(
        path=path,
        bytes=len(content),
        step=recipe.last_step,
        weights_sha256=recipe.weights[recipe.last_step],
        code_files=len(files),
        needs=places.needs,
        warnings=[
            f"Your file {name} names a folder of this machine, and is packed as it is."
            for name in sorted(with_a_path)
        ],
        files=files,
        left_out=cleaned.left_out,
        hidden_keys=cleaned.hidden_keys,
    )


def read(path: Path, data: Path) -> tuple[Recipe, bytes]:
    """Returns a pack's recipe and its lock. What it needs besides itself is looked for in `data`."""
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise Refused(f"{path} has {show_bytes(size)}, and a pack may have {show_bytes(MAX_BYTES)}.")
    content = path.read_bytes()
    if _digest(content) != content[-DIGEST_CHARACTERS:]:
        raise Refused(
            f"{path} fails its checksum: it is damaged or cut short, or is no file of `harness pack`."
        )
    try:
        manifest, members = _unpacked(content)
        files = {
            hashlib.sha256(each).hexdigest(): each
            for name, each in members.items()
            if name not in (MANIFEST, LOCK)
        }
        for stretch in manifest.stretches:
            _require_inputs(stretch, files)
        if manifest.stretches[-1].step not in manifest.weights:
            raise ValueError("it has no weights to compare")
        lock = members[LOCK]
    except DAMAGE as error:
        raise Refused(f"{path} is no sound pack: {' '.join(str(error).split()):.300}.") from error
    missing = [name for name in manifest.needs if not (data / name).exists()]
    if missing:
        raise Refused(
            f"The run needs {', '.join(missing):.400}, which a pack does not hold. Get that from its "
            "author, and put it into the current folder, or into one that you name with --data."
        )
    stretches = [
        each.model_copy(update={"config": pack_configs.revealed(each.config, data)})
        for each in manifest.stretches
    ]
    recipe = Recipe(
        stretches=stretches,
        files=files,
        is_done=manifest.is_done,
        weights=manifest.weights,
        marks=lambda table: manifest.marks.get(table, ()),
        span_steps=manifest.span_steps,
        setting=manifest.setting,
        inexact_reasons=manifest.inexact_reasons,
        withheld=manifest.withheld,
    )
    return recipe, lock


def _unpacked(content: bytes) -> tuple[Manifest, dict[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        _require_within(archive, MAX_BYTES, 10 * MOST_STRETCHES)
        if archive.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"its {MANIFEST} is over {show_bytes(MAX_MANIFEST_BYTES)}")
        members = {name: archive.read(name) for name in archive.namelist()}
    found = _Version.model_validate_json(members[MANIFEST]).format
    if found > FORMAT:
        raise Refused(
            f"The pack has format {found}, and this release reads up to {FORMAT}. Upgrade the harness."
        )
    return Manifest.model_validate_json(members[MANIFEST]), members


def _require_within(archive: zipfile.ZipFile, most_bytes: int, most_files: int) -> None:
    members = archive.infolist()
    if len(members) > most_files or sum(each.file_size for each in members) > most_bytes:
        raise ValueError(f"it unpacks to over {show_bytes(most_bytes)} or {most_files:,} files")
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members):
        raise ValueError("it is compressed in a way that cannot be held to a size")


def _require_inputs(stretch: Stretch, files: dict[str, bytes]) -> None:
    for name, sha256 in _inputs(stretch):
        if sha256 not in files or name not in (CODE, START_WEIGHTS):
            raise ValueError(f"it lacks its {name:.40}")
        if name == CODE:
            archive = zipfile.ZipFile(io.BytesIO(files[sha256]))
            _require_within(archive, code_archive.MAX_BYTES, code_archive.MAX_FILES)


def _inputs(stretch: Stretch) -> list[tuple[str, str]]:
    return [*stretch.inputs_sha256.items(), *((CODE, each.after) for each in stretch.mended)]


def _sealed(members: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = bytes(DIGEST_CHARACTERS)
        for name, each in members.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, each, zipfile.ZIP_DEFLATED)
    return content.getvalue()[:-DIGEST_CHARACTERS] + _digest(content.getvalue())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(memoryview(content)[:-DIGEST_CHARACTERS]).hexdigest().encode()


def _is_a_pack(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()

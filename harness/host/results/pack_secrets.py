"""Takes the secrets out of a run's recipe before it is packed, whichever release stored the run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from harness.config import schema, secret_settings
from harness.errors import Refused
from harness.host.results.recipes import Recipe
from harness.storage.archive import code_archive, secret_files
from harness.storage.archive.code_archive import Member
from harness.storage.archive.project_files import Project, Reason
from harness.storage.folder import CODE
from harness.storage.record import Stretch
from harness.util.secret_values import Hider


@dataclass(frozen=True)
class Cleaned:
    recipe: Recipe
    left_out: dict[str, Reason]  # files of the code
    hidden_keys: list[str]


def clean(recipe: Recipe, include: Sequence[str]) -> Cleaned:
    """Returns the recipe as others may have it. `include` names files to pack in spite of a reason."""
    hiders = [secret_settings.hider(stretch.config) for stretch in recipe.stretches]
    codes = {sha256 for stretch in recipe.stretches for sha256 in stretch.code_checksums}
    files = {sha256: content for sha256, content in recipe.files.items() if sha256 not in codes}
    left_out: dict[str, Reason] = {}
    stretches = []
    names: set[str] = set()
    for stretch in recipe.stretches:
        new_checksums = {}
        for sha256 in stretch.code_checksums:
            members = code_archive.members(recipe.files[sha256])
            names |= members.keys()
            reasons = _reasons(members, stretch, hiders)
            reasons = {name: reason for name, reason in reasons.items() if name not in include}
            kept = {name: member for name, member in members.items() if name not in reasons}
            archive = code_archive.zipped(kept) if reasons else recipe.files[sha256]
            new_checksums[sha256] = hashlib.sha256(archive).hexdigest()
            files[new_checksums[sha256]] = archive
            left_out |= reasons
        stretches.append(_rewritten(stretch, new_checksums))
    for name in include:
        if name not in names:
            raise Refused(f"--include names {name}, which is no file of the run's {CODE}.")
    inexact_reasons = recipe.inexact_reasons
    for hider in hiders:
        inexact_reasons = hider.hide_in_tree(inexact_reasons)
    hidden_keys = {key for stretch in recipe.stretches for key in secret_settings.find(stretch.config)}
    cleaned = replace(recipe, stretches=stretches, files=files, inexact_reasons=inexact_reasons)
    return Cleaned(cleaned, left_out, sorted(hidden_keys))


def _reasons(members: dict[str, Member], stretch: Stretch, hiders: list[Hider]) -> dict[str, Reason]:
    """Returns why each file may not be shared, by what the archive says and by the folder that it is from.

    An older archive has lost its files' permissions, and does not say which were links or ignored.
    """
    env = schema.validate(stretch.config).env
    folder = Path(str(env.code))
    project = Project(folder, set(), env.include) if folder.is_dir() else None
    modules_modes = [member.mode for name, member in members.items() if name.endswith(".py")]
    is_all_closed = secret_files.are_all_owner_only(modules_modes)
    reasons = {}
    for name, member in members.items():
        if _is_secret(PurePosixPath(name), member.content, hiders):
            reasons[name] = Reason.SECRET
        elif secret_files.is_owner_only(member.mode) and not is_all_closed:
            reasons[name] = Reason.OWNER_ONLY
        elif project:
            reason = project.reason_for(name)
            if reason:
                reasons[name] = reason
    return reasons


def _is_secret(path: PurePosixPath, content: bytes, hiders: list[Hider]) -> bool:
    return (
        secret_files.has_secret_name(path)
        or any(secret_files.has_secret_name(folder, is_folder=True) for folder in path.parents)
        or secret_files.has_secret_content(path, content)
        or any(hider.is_in(content) for hider in hiders)
    )


def _rewritten(stretch: Stretch, new_checksums: dict[str, str]) -> Stretch:
    """Returns the stretch with its secret settings hidden, and its archives under their new checksums."""
    changed = stretch.model_copy(deep=True)
    changed.config = secret_settings.hidden(stretch.config)
    if CODE in changed.inputs_sha256:
        changed.inputs_sha256[CODE] = new_checksums[changed.inputs_sha256[CODE]]
    for update in changed.mended:
        update.before = new_checksums[update.before]
        update.after = new_checksums[update.after]
    return changed

"""Packs a run for others, and trains a run or a pack again, comparing the two as it goes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from harness.config import compose, frozen, requirements, schema
from harness.config.agents import CustomConfig, ScriptConfig
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import gathering, location, planner
from harness.host.plan.planner import Planned
from harness.host.results import packs
from harness.host.results.recipes import Recipe
from harness.host.runs import code_updates, forking, lifecycle
from harness.host.runtimes import choose, own_image
from harness.host.supervise.progress import Watcher
from harness.host.supervise.record_updater import differences
from harness.host.supervise.supervisor import Ending
from harness.storage import data_checksums, record
from harness.storage.folder import RunFolder
from harness.storage.record import Stretch
from harness.util import assets

OTHER_LOCK = (
    "Warning: the pack was made under another lock than this harness has. If the runs differ, install the "
    f"{packs.LOCK} that is in it, and the author's version of the harness."
)


@dataclass(frozen=True)
class Reproduction:
    folder: RunFolder
    ending: Ending
    difference: tuple[int, str] | None  # the first step that differs, and where that shows
    changes: dict[str, tuple[str, str]]
    original_inexact_reasons: list[str]
    span_steps: int = 1  # A long run's pack has one checksum for the rows of so many steps.


def pack(folder: RunFolder, target: Path, include: Sequence[str]) -> packs.Pack:
    """Writes a run's pack to a file, or into a folder under the run's name."""
    if target.is_dir():
        target /= "-".join(folder.path.relative_to(folder.root).parts) + packs.SUFFIX
    recipe = Recipe.of(folder, packs.MOST_MARKS)
    made = packs.write(folder, recipe, target, include)
    if recipe.inexact_reasons:
        made.warnings.append(f"The run is not exact, so it may not reproduce. {recipe.inexact_reasons[0]}")
    elif not all(schema.validate(each.config).is_portable for each in recipe.stretches):
        made.warnings.append("The run is not portable, so it may reproduce only on this kind of CPU or GPU.")
    return made


def reproduce_pack(
    path: Path, data: Path, overrides: Sequence[str], watcher: Watcher, confirm: Callable[[], None] | None
) -> Reproduction:
    """Trains a pack again, once the watcher has been told what it does and `confirm` has not raised."""
    recipe, lock = packs.read(path, data)
    configs = [_config(stretch, recipe, None, overrides) for stretch in recipe.stretches]
    watcher.say(_warning(configs, recipe))
    if confirm:
        confirm()
    if lock != (assets.DOCKER_DIR / packs.LOCK).read_bytes():
        watcher.say(OTHER_LOCK)
    return _reproduce(recipe, configs, None, _command(path, overrides), watcher)


def reproduce_run(original: RunFolder, overrides: Sequence[str], watcher: Watcher) -> Reproduction:
    """Trains a stored run again, in the same root."""
    recipe = Recipe.of(original)
    configs = [_config(stretch, recipe, original, overrides) for stretch in recipe.stretches]
    return _reproduce(recipe, configs, original, _command(original.path, overrides), watcher)


def _command(path: Path, overrides: Sequence[str]) -> list[str]:
    return ["python", "-m", "harness", "reproduce", str(path), *overrides]


def _reproduce(
    recipe: Recipe, configs: list[Config], original: RunFolder | None, command: list[str], watcher: Watcher
) -> Reproduction:
    """Trains each stretch as a fork of the one before, until one differs. A pack has no `original`."""
    for config in configs:
        gathering.data_folders(config)  # It refuses a missing folder.
    data_changes = _data_changes(recipe, configs)
    for words in data_checksums.describe(data_changes):
        watcher.say(words)

    parent: RunFolder | None = None
    for stretch, config in zip(recipe.stretches, configs, strict=True):
        inputs = {name: recipe.files[sha256] for name, sha256 in stretch.inputs_sha256.items()}
        fill = None
        if parent:
            if not original:  # A pack's forks never fall back to local processes either.
                config = config.but(runtime={"kind": record.read(parent).plan["runtime"]})
            fork = forking.plan(parent, config, None, inputs.get(parent.code.name), watcher.say)
            planned = fork.planned
            fill = fork.fill
        elif original and len(configs) == 1:
            planned = _plan_in_own_image(config, inputs, original, watcher)
        else:
            where = location.choose(config)
            runtime = choose.choose(config, watcher.say, needs_container=not original)
            planned = planner.plan_with(config, where, runtime, inputs, watcher.say)
        with lifecycle.create(planned, command, fill) as again:
            watcher.say(f"Training it again in {again.folder.path}.")
            ending = _train(again, stretch, recipe, watcher)
        reached = again.record.checkpoint_step
        difference = recipe.difference(again.folder, min(reached, _last_compared_step(stretch, recipe)))
        if difference or reached < stretch.step:
            break
        parent = again.folder

    if ending.state == "done" and not difference and reached != recipe.last_step:
        difference = min(reached, recipe.last_step), "the run's length"
    changes = differences(recipe.setting, again.record.provenance.latest)
    changes |= {f"env.data {folder}": change for folder, change in data_changes.items()}
    return Reproduction(again.folder, ending, difference, changes, recipe.inexact_reasons, recipe.span_steps)


def _last_compared_step(stretch: Stretch, recipe: Recipe) -> int:
    """Returns how far a stretch is compared. The step of a fork is compared with the next stretch."""
    return stretch.step if stretch is recipe.stretches[-1] else stretch.step - 1


def _config(stretch: Stretch, recipe: Recipe, original: RunFolder | None, overrides: Sequence[str]) -> Config:
    """Returns the config under which a stretch is trained again. An override may not change its result."""
    config = schema.validate(stretch.config).here().with_default_section("track")
    is_last = stretch is recipe.stretches[-1]
    # A user's code may go by train.steps, in a schedule say, so that stays as it was.
    steps = stretch.step if is_last and not _is_users(config) else config.train.steps
    root = str(original.root) if original else None
    config = config.but(train={"steps": steps}, run={"name": None, "root": root, "if_exists": "refuse"})
    places = [each for each in overrides if each.startswith("run.")]
    changed = compose.changed(config, [each for each in overrides if each not in places])
    if changed.train.steps != config.train.steps or changed.launcher.is_slurm:
        raise Refused("`reproduce` trains as far as the first run did, and on this machine.")
    keys = list(frozen.differences_in_result(config, changed))
    if keys:
        raise Refused(
            f"{keys[0]} would make this another run. `reproduce` takes keys such as budget.* and runtime."
        )
    changed = compose.changed(changed, places)
    return changed if is_last else changed.but(run={"name": None})


def _is_users(config: Config) -> bool:
    return isinstance(config.agent, CustomConfig | ScriptConfig)


def _warning(configs: list[Config], recipe: Recipe) -> str:
    """Returns all that the user should know before a pack runs."""
    envs = [config.env for config in configs]
    packages = [line for env in envs for line in (*env.pip, *(env.requirements or ()), *env.apt)]
    images = {config.runtime.base_image for config in configs} - {compose.compose([]).runtime.base_image}
    images |= {env.own_server.image for env in envs if env.own_server and env.own_server.image}
    images |= set(filter(None, map(own_image.image_of, configs)))
    secrets = [*(name for env in envs for name in env.secrets), *requirements.variables_in(packages)]
    lists: dict[str, Collection[str]] = {
        "It installs": packages,
        "It uses the images": images,
        "It is given these variables of your environment": secrets,
        "It can read the folders": [folder for env in envs for folder in env.data],
        "It learns from the data in": [each.replay.start_from for each in configs if each.replay.start_from],
        "Its author kept back, as secret, what the run may need": recipe.withheld,
    }
    lines = ["This runs the code of the pack's author, so go on only if you trust them."]
    if configs[-1].runtime.kind == "local":
        lines.append("With runtime=local that code can do all that you can.")
    else:
        lines.append("It runs in a container, which is no sure defence against hostile code.")
    lines += [f"{words}: {', '.join(sorted(set(names)))}." for words, names in lists.items() if names]
    in_apptainer = configs[-1].runtime.kind == "apptainer" or configs[-1].runtime.image
    if any(env.opens_network or (env.own_server and in_apptainer) for env in envs):
        lines.append("It opens the network.")
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _data_changes(recipe: Recipe, configs: list[Config]) -> dict[str, tuple[str, str]]:
    """Returns both checksums of each folder of env.data that is not what the first run had."""
    changes: dict[str, tuple[str, str]] = {}
    for stretch, config in zip(recipe.stretches, configs, strict=True):
        if stretch.data:
            now = data_checksums.of_folders(config.env.data)
            changes |= data_checksums.changes(config.env.data, stretch.data, now)
    return changes


def _plan_in_own_image(
    config: Config, inputs: dict[str, bytes], original: RunFolder, watcher: Watcher
) -> Planned:
    """Plans the run in the original's own image, if that is at hand."""
    planned = planner.plan_again(config, original, record.read(original), watcher.say, in_place=False)
    return replace(planned, inputs=inputs)


def _train(again: lifecycle.Run, stretch: Stretch, recipe: Recipe, watcher: Watcher) -> Ending:
    """Trains one stretch, with each code update at its step, and stops at the first difference."""
    difference = cache(partial(recipe.difference, again.folder))
    last_compared = _last_compared_step(stretch, recipe)

    def should_stop() -> bool:
        # An episode that a code update cuts short gets its row at a checkpoint's step, and after it.
        return bool(difference(min(again.record.checkpoint_step - 1, last_compared)))

    for update in stretch.mended:
        if again.record.checkpoint_step < update.step:
            ending = again.train(watcher, should_stop, stop_at=update.step)
            if again.record.checkpoint_step < update.step:
                return ending
        watcher.say(f"From step {update.step:,} on it has the updated code, as the first run had.")
        code_updates.adopt(again.folder, again.record, recipe.files[update.after], update.step)
    if again.record.checkpoint_step >= stretch.step:
        return Ending("stopped")
    is_last = stretch is recipe.stretches[-1]
    ends_by_itself = is_last and (recipe.is_done or not _is_users(again.planned.config))
    ending = again.train(watcher, should_stop, stop_at=0 if ends_by_itself else stretch.step)
    has_arrived = ending.state == "stopped" and again.record.checkpoint_step == stretch.step
    return Ending("done") if has_arrived else ending

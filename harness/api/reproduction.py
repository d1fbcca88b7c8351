"""Packs a run for others, and trains a run or a pack again, comparing the two as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from harness import assets, forking, lifecycle
from harness.api.arguments import PathLike
from harness.config import compose, frozen, schema
from harness.config.agents import CustomConfig, ScriptConfig
from harness.config.mappings import Overrides, typed
from harness.config.schema import Config
from harness.errors import Refused
from harness.plan import location, planner
from harness.plan.planner import Planned
from harness.results import packs
from harness.results.recipes import Recipe
from harness.runs import mending, record
from harness.runs.folder import RunFolder
from harness.runs.record import Stretch
from harness.supervise.progress import SILENT, Watcher
from harness.supervise.record_updater import differences
from harness.supervise.runtimes import choose
from harness.supervise.supervisor import Ending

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


def pack(path: PathLike, *, output: PathLike | None = None) -> packs.Pack:
    """One file with a run's config, code, lock and checksums, from which `reproduce` trains it anywhere."""
    folder = RunFolder.open(path)
    name = "-".join(folder.path.relative_to(folder.root).parts) + packs.SUFFIX
    target = Path(output or ".").expanduser().resolve()
    recipe = Recipe.of(folder, packs.MOST_MARKS)
    made = packs.write(folder, recipe, target / name if target.is_dir() else target)
    if recipe.inexact_reasons:
        made.warnings.append(f"The run is not exact, so it may not reproduce. {recipe.inexact_reasons[0]}")
    elif not all(schema.validate(each.config).is_portable for each in recipe.stretches):
        made.warnings.append("The run is not portable, so it may reproduce only on this kind of CPU or GPU.")
    return made


def reproduce(
    path: PathLike,
    overrides: Overrides = (),
    *,
    data: PathLike | None = None,
    watcher: Watcher = SILENT,
    confirm: Callable[[], None] = lambda: None,
) -> Reproduction:
    """Of a run's folder or a pack. `data` holds what a pack needs besides itself.

    A pack runs its author's code. The watcher is told so first, and then `confirm` may raise.
    """
    place, original = Path(path).expanduser().resolve(), None
    if place.is_file():
        recipe, lock = packs.read(place, Path(data or ".").expanduser().resolve())
    elif not place.exists():
        raise Refused(f"There is no pack or run at {place}.")
    elif data:
        raise Refused("--data is for a pack. A run's folder knows where its data is.")
    else:
        recipe = Recipe.of(original := RunFolder.open(path))
    configs = [_config(each, recipe, original, typed(overrides)) for each in recipe.stretches]
    if not original:
        watcher.say(_warning(configs))
        confirm()
        if lock != (assets.DOCKER_DIR / packs.LOCK).read_bytes():
            watcher.say(OTHER_LOCK)
    command, folder = ["python", "-m", "harness", "reproduce", str(place), *typed(overrides)], None
    for stretch, config in zip(recipe.stretches, configs, strict=True):
        given = {name: recipe.files[sha256] for name, sha256 in stretch.inputs_sha256.items()}
        fork = folder and forking.plan(folder, config, None, given.get(folder.code.name), watcher.say)
        planned = fork.planned if fork else _plan(config, given, None if configs[1:] else original, watcher)
        with lifecycle.create(planned, command, fork.fill if fork else None) as again:
            watcher.say(f"Training it again in {(folder := again.folder).path}.")
            ending = _train(again, stretch, recipe, watcher)
        last_step = min(again.record.checkpoint_step, stretch.step - (stretch is not recipe.stretches[-1]))
        if (
            difference := recipe.difference(folder, last_step)
        ) or again.record.checkpoint_step < stretch.step:
            break
    if ending.state == "done" and not difference and again.record.checkpoint_step != recipe.last_step:
        difference = min(again.record.checkpoint_step, recipe.last_step), "the run's length"
    changes = differences(recipe.setting, again.record.provenance.latest)
    return Reproduction(again.folder, ending, difference, changes, recipe.inexact_reasons, recipe.span_steps)


def _config(stretch: Stretch, recipe: Recipe, original: RunFolder | None, overrides: Sequence[str]) -> Config:
    config = schema.validate(stretch.config).here().model_copy(update={"track": schema.TrackConfig()})
    is_last = stretch is recipe.stretches[-1]
    config = config.but(
        # A user's code may go by train.steps, in a schedule say, so that stays as it was.
        train={"steps": config.train.steps if _is_users(config) or not is_last else stretch.step},
        run={"name": None, "root": original and str(original.root), "if_exists": "refuse"},
    )
    places = [each for each in overrides if each.startswith("run.")]
    changed = compose.changed(config, [each for each in overrides if each not in places])
    if changed.train.steps != config.train.steps or changed.launcher.is_slurm:
        raise Refused("`reproduce` trains as far as the first run did, and on this machine.")
    if keys := list(frozen.differences_in_result(config, changed)):
        raise Refused(
            f"{keys[0]} would make this another run. `reproduce` takes keys such as budget.* and runtime."
        )
    changed = compose.changed(changed, places)
    return changed if is_last else changed.but(run={"name": None})


def _is_users(config: Config) -> bool:
    return isinstance(config.agent, CustomConfig | ScriptConfig)


def _warning(configs: list[Config]) -> str:
    packages = sorted(
        {line for each in configs for line in (*each.env.pip, *(each.env.requirements or ()), *each.env.apt)}
    )
    images = {each.runtime.base_image for each in configs} - {compose.compose([]).runtime.base_image}
    images |= {str(each.env.own_server.image) for each in configs if each.env.own_server}
    lines = [
        "This runs the code of the pack's author, so go on only if you trust them.",
        "Without a container that code can do all that you can, and a container confines only accidents.",
        *[f"It installs: {', '.join(packages):.600}."] * bool(packages),
        *[f"It uses the images: {', '.join(sorted(images)):.300}."] * bool(images),
        *["It opens the network."] * any(each.env.opens_network for each in configs),
    ]
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _plan(config: Config, given: dict[str, bytes], original: RunFolder | None, watcher: Watcher) -> Planned:
    """In the original's own image, if that is at hand."""
    if original:
        planned = planner.plan_again(config, original, record.read(original), watcher.say, in_place=False)
        return replace(planned, inputs=given)
    return planner.plan_with(
        config, location.choose(config), choose.choose(config, watcher.say), given, watcher.say
    )


def _train(again: lifecycle.Run, stretch: Stretch, recipe: Recipe, watcher: Watcher) -> Ending:
    difference, is_last = cache(partial(recipe.difference, again.folder)), stretch is recipe.stretches[-1]

    def should_stop() -> bool:
        # An episode that mended code cuts short gets its row at a checkpoint's step, and after it.
        return bool(difference(min(again.record.checkpoint_step - 1, stretch.step - (not is_last))))

    for mend in stretch.mended:
        if again.record.checkpoint_step < mend.step:
            ending = again.train(watcher, should_stop, stop_at=mend.step)
            if again.record.checkpoint_step < mend.step:
                return ending
        watcher.say(f"From step {mend.step:,} on it has the mended code, as the first run had.")
        mending.adopt(again.folder, again.record, recipe.files[mend.after], mend.step)
    if again.record.checkpoint_step >= stretch.step:
        return Ending("stopped")
    ends_by_itself = is_last and (recipe.is_done or not _is_users(again.planned.config))
    ending = again.train(watcher, should_stop, stop_at=0 if ends_by_itself else stretch.step)
    has_arrived = ending.state == "stopped" and again.record.checkpoint_step == stretch.step
    return Ending("done") if has_arrived else ending

"""Packs a run for others, and trains a run or a pack again, comparing the two as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from harness.api.arguments import PathLike
from harness.config import compose, frozen, requirements, schema
from harness.config.agents import CustomConfig, ScriptConfig
from harness.config.mappings import Overrides, typed
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import gathering, location, planner
from harness.host.plan.planner import Planned
from harness.host.results import packs
from harness.host.results.recipes import Recipe
from harness.host.runs import forking, lifecycle, mending
from harness.host.runtimes import choose
from harness.host.supervise.progress import SILENT, Watcher
from harness.host.supervise.record_updater import differences
from harness.host.supervise.supervisor import Ending
from harness.storage import data_checksums, record
from harness.storage.folder import RunFolder
from harness.storage.record import Stretch
from harness.util import assets
from harness.util.paths import absolute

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


def pack(path: PathLike, *, output: PathLike | None = None, include: Sequence[str] = ()) -> packs.Pack:
    """One file with a run's config, code, lock and checksums, from which `reproduce` trains it anywhere.

    It leaves out each file that may be a secret, unless `include` names it.
    """
    folder = RunFolder.open(path)
    name = "-".join(folder.path.relative_to(folder.root).parts) + packs.SUFFIX
    target = absolute(output or ".")
    recipe = Recipe.of(folder, packs.MOST_MARKS)
    made = packs.write(folder, recipe, target / name if target.is_dir() else target, include)
    if recipe.inexact_reasons:
        made.warnings.append(f"The run is not exact, so it may not reproduce. {recipe.inexact_reasons[0]}")
    elif not all(schema.validate(each.config).is_portable for each in recipe.stretches):
        made.warnings.append("The run is not portable, so it may reproduce only on this kind of CPU or GPU.")
    return made


def _nobody_was_asked() -> None:
    raise Refused("A pack runs its author's code, so nothing was run. If you trust them, pass yes=True.")


def reproduce(
    path: PathLike,
    overrides: Overrides = (),
    *,
    data: PathLike | None = None,
    watcher: Watcher = SILENT,
    confirm: Callable[[], None] = _nobody_was_asked,
    yes: bool = False,
) -> Reproduction:
    """Of a run's folder or a pack. `data` holds what a pack needs besides itself.

    A pack runs its author's code. The watcher is told so first. Then, unless `yes` is given, `confirm` is
    called and raises for no. A pack runs only in a container, unless the overrides have runtime=local.
    """
    place, original = absolute(path), None
    if place.is_file():
        recipe, lock = packs.read(place, absolute(data or "."))
    elif not place.exists():
        raise Refused(f"There is no pack or run at {place}.")
    elif data:
        raise Refused("--data is for a pack. A run's folder knows where its data is.")
    else:
        recipe = Recipe.of(original := RunFolder.open(path))
    configs = [_config(each, recipe, original, typed(overrides)) for each in recipe.stretches]
    if not original:
        watcher.say(_warning(configs, recipe))
        if not yes:
            confirm()
        if lock != (assets.DOCKER_DIR / packs.LOCK).read_bytes():
            watcher.say(OTHER_LOCK)
    for config in configs:
        gathering.data_folders(config)
    data_changes = _data_changes(recipe, configs)
    for words in data_checksums.describe(data_changes):
        watcher.say(words)
    command, folder = ["python", "-m", "harness", "reproduce", str(place), *typed(overrides)], None
    for stretch, config in zip(recipe.stretches, configs, strict=True):
        given = {name: recipe.files[sha256] for name, sha256 in stretch.inputs_sha256.items()}
        if folder and not original:  # A pack's forks never fall back to local processes either.
            config = config.but(runtime={"kind": record.read(folder).plan["runtime"]})
        fork = folder and forking.plan(folder, config, None, given.get(folder.code.name), watcher.say)
        if fork:
            planned = fork.planned
        elif original and len(configs) == 1:
            planned = _plan_in_own_image(config, given, original, watcher)
        else:
            where = location.choose(config)
            runtime = choose.choose(config, watcher.say, needs_container=not original)
            planned = planner.plan_with(config, where, runtime, given, watcher.say)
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
    changes |= {f"env.data {folder}": change for folder, change in data_changes.items()}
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


def _warning(configs: list[Config], recipe: Recipe) -> str:
    """Returns all that the user should know before a pack runs."""
    envs = [config.env for config in configs]
    packages = [line for env in envs for line in (*env.pip, *(env.requirements or ()), *env.apt)]
    images = {config.runtime.base_image for config in configs} - {compose.compose([]).runtime.base_image}
    images |= {str(env.own_server.image) for env in envs if env.own_server}
    secrets = [*(name for env in envs for name in env.secrets), *requirements.variables_in(packages)]
    lists = {
        "It installs": packages,
        "It uses the images": images,
        "It is given these variables of your environment": secrets,
        "It can read the folders": [folder for env in envs for folder in env.data],
        "Its author kept back, as secret, what the run may need": recipe.withheld,
    }
    lines = ["This runs the code of the pack's author, so go on only if you trust them."]
    if configs[-1].runtime.kind == "local":
        lines.append("With runtime=local that code can do all that you can.")
    else:
        lines.append("It runs in a container, which is no sure defence against hostile code.")
    lines += [f"{words}: {', '.join(sorted(set(names)))}." for words, names in lists.items() if names]
    if any(env.opens_network for env in envs):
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
    config: Config, given: dict[str, bytes], original: RunFolder, watcher: Watcher
) -> Planned:
    """Plans the run in the original's own image, if that is at hand."""
    planned = planner.plan_again(config, original, record.read(original), watcher.say, in_place=False)
    return replace(planned, inputs=given)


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

"""run.json: what a run is and how far it has come. Only the run's owner writes it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from harness.config import files, frozen, schema, secret_settings
from harness.config.schema import Config
from harness.errors import Corrupt, Refused
from harness.storage import configs, data_checksums
from harness.storage.configs import StoredConfig
from harness.storage.data_checksums import DataChecksum
from harness.storage.folder import CODE, FORMAT, RunFolder, require_format
from harness.util import durable
from harness.util.secret_values import Hider
from harness.util.units import MIB

MAX_BYTES = 8 * MIB

RunState = Literal["running", "done", "stopped", "failed"]


class CodeUpdate(BaseModel):
    """A code update: from this step on the run has other code. The checksums are of the archives."""

    step: int
    before: str
    after: str


class Stretch(BaseModel):
    """All that it takes to train a run again, as far as `step`. A fork's begins where its parent's ends."""

    step: int
    weights_sha256: str | None
    config: StoredConfig
    inputs_sha256: dict[str, str]  # at its first start
    mended: list[CodeUpdate]
    data: list[DataChecksum] = []  # of each folder of env.data

    @property
    def code_checksums(self) -> list[str]:
        """The checksum of each version of its code, the oldest first."""
        first = [sha256 for name, sha256 in self.inputs_sha256.items() if name == CODE]
        return first + [each.after for each in self.mended]


class Parent(Stretch):
    path: str


class Provenance(BaseModel):
    command: list[str]
    created: str
    inputs_sha256: dict[str, str]
    data: list[DataChecksum] = []  # of each folder of env.data, at the latest start
    # Package versions, the image's id, the hardware and the thread count, at the first start.
    setting: dict[str, str] = {}
    # The same at the latest start, where it differs.
    changed: dict[str, str] = {}
    # The config before it was planned, which run.if_exists=resume compares a later command with.
    asked: StoredConfig | None = None
    parents: list[Parent] = []  # of a fork: its parent last, after that one's own
    begun_anew: str | None = None  # the time of the last --from-start
    rewinds: int = 0  # how often a script without harness.job has begun its steps anew
    script_sha256: str | None = None  # of a script under plain python, whose run has no archive

    @property
    def latest(self) -> dict[str, str]:
        return self.setting | self.changed


class Skip(BaseModel):
    step: int
    seed: int  # the episode's
    reason: str


class Record(BaseModel):
    format: int = FORMAT
    state: RunState = "running"
    message: str | None = None
    end_reason: str | None = None  # why it is done, where that is not train.steps
    steps: int = 0
    checkpoint_step: int = 0
    weights_sha256: str | None = None
    recent_return: float | None = None
    starts: int = 0
    sim_restarts: int = 0
    inexact_reasons: list[str] = []
    errors: int = 0  # exceptions that ended a process
    last_error: str | None = None
    skipped: list[Skip] = []
    mended: list[CodeUpdate] = []
    peaks: dict[str, int] = {}
    plan: dict[str, Any]
    provenance: Provenance
    config: StoredConfig

    @computed_field  # type: ignore[prop-decorator]
    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exact(self) -> bool:
        return not self.inexact_reasons

    @computed_field  # type: ignore[prop-decorator]
    @property
    def peak_bytes(self) -> int:
        return sum(self.peaks.values())

    @property
    def counts_steps(self) -> bool:
        """Says whether the harness counts its steps. A script without harness.job has only those it logs."""
        return self.config["agent"].get("uses_job") is not False

    @property
    def total_envs(self) -> int:
        return self.config["train"]["envs"] * max(1, self.config["train"]["runners"])

    @property
    def has_new_code(self) -> bool:
        """Says whether its code or, as a fork, its settings are newer than its checkpoint."""
        changed_at = [each.step for each in self.mended] + [each.step for each in self.provenance.parents]
        return any(step >= self.checkpoint_step for step in changed_at)

    def stretch(self, step: int, weights_sha256: str | None) -> Stretch:
        """Returns what it takes to train this run again, as far as that step."""
        env = dict(self.config["env"])
        if self.skipped:
            env["skip_failing_episodes"] = True
        first_inputs = dict(self.provenance.inputs_sha256)
        if self.mended:
            first_inputs[CODE] = self.mended[0].before
        return Stretch(
            step=step,
            weights_sha256=weights_sha256,
            config=self.config | {"env": env},
            inputs_sha256=first_inputs,
            mended=[each for each in self.mended if each.step < step],
            data=self.provenance.data,
        )

    def data_changes(self) -> dict[str, tuple[str, str]]:
        """Returns both checksums of each folder of env.data that differs from what the run trained on."""
        if not self.provenance.data:
            return {}
        folders = self.config["env"]["data"]
        return data_checksums.changes(folders, self.provenance.data, data_checksums.of_folders(folders))

    def without_secrets(self) -> "Record":
        """Returns a copy to show or to send. A run from an earlier release may have a secret in a setting."""
        all_configs = [self.config, *(parent.config for parent in self.provenance.parents)]
        hiders = [secret_settings.hider(each) for each in all_configs]
        # The command may have a URL with a token in a key that no config has any longer.
        hiders.append(
            Hider([each for word in self.provenance.command for each in secret_settings.in_urls(word)])
        )
        shown = self.model_copy(deep=True)
        shown.config = secret_settings.hidden(self.config)
        shown.provenance.asked = self.provenance.asked and secret_settings.hidden(self.provenance.asked)
        for parent in shown.provenance.parents:
            parent.config = secret_settings.hidden(parent.config)
        for hider in filter(None, hiders):
            shown.provenance.command = hider.hide_in_tree(shown.provenance.command)
            shown.plan["warnings"] = hider.hide_in_tree(shown.plan.get("warnings", []))
            shown.inexact_reasons = hider.hide_in_tree(shown.inexact_reasons)
            shown.message = hider.hide_in_tree(shown.message)
            shown.last_error = hider.hide_in_tree(shown.last_error)
            shown.end_reason = hider.hide_in_tree(shown.end_reason)
            for skip in shown.skipped:
                skip.reason = hider.hide(skip.reason)
        return shown

    def dump(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    def write(self, folder: RunFolder, *, with_spare: bool = True) -> None:
        content = self.dump()
        if with_spare:
            durable.replace(folder.spare_of(folder.record), content)
        durable.replace(folder.record, content)


def read(folder: RunFolder) -> Record:
    """Returns the run's record, from its second copy if the first is damaged."""
    try:
        return parse(folder.record)
    except Corrupt as damage:
        try:
            return parse(folder.spare_of(folder.record))
        except Corrupt:
            raise damage from None


def parse(path: Path) -> Record:
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(MAX_BYTES))
        require_format(values["format"], path)
        return Record.model_validate(values)
    except (FileNotFoundError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise Corrupt(f"{path} is damaged: {str(error).splitlines()[0]}.") from error


def read_config(folder: RunFolder, record: Record) -> Config:
    """Returns the config in config.yaml, which may be edited only in ways that leave the result alone."""
    recorded = schema.validate(record.config)
    try:
        config = configs.parse(files.read_bytes(folder.config))
        frozen.require_same_result(recorded, config, "It")
    except FileNotFoundError:
        return recorded
    except Refused as error:
        remedy = "Fix the file, or delete it to go back to the run's own config."
        raise Refused(f"{folder.config} cannot be used. {error} {remedy}") from error
    return config


def write_config(folder: RunFolder, record: Record, config: Config) -> None:
    record.config = config.plain()
    edit_config(folder, config)
    record.write(folder)


def edit_config(folder: RunFolder, config: Config) -> None:
    """Changes config.yaml alone, as a user would. The run's next start takes the change up."""
    durable.replace(folder.config, frozen.dump(config))

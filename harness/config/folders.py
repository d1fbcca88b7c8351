"""The config folders: the harness's own, and the user's behind it."""

import filecmp
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.errors import Refused
from harness.util import assets, paths

GROUPS = ("agent", "env", "budget", "runtime", "launcher", "experiment")


@dataclass(frozen=True)
class Folders:
    users: Path | None = None

    @staticmethod
    def find(given: str | Path | None = None) -> "Folders":
        """Takes the folder that is given, or else HARNESS_CONFIG_DIR, or else ./conf if there is one."""
        named = given or os.environ.get("HARNESS_CONFIG_DIR")
        path = paths.absolute(named or "conf")
        if named and not path.is_dir():
            raise Refused(f"The config folder {path} does not exist.")
        return Folders(path if path.is_dir() and path != assets.CONF_DIR else None)

    def choices(self, group: str) -> list[str]:
        ours = {path.stem for path in (assets.CONF_DIR / group).glob("*.yaml")}
        return sorted(ours.union(name.removesuffix(".yaml") for name in self._users_files(group)))

    def shadow_warnings(self) -> Iterator[str]:
        """Names each file that has the name of one of ours. A config that would use it is refused."""
        for name in self.shadowed():
            yield f"Warning: {self.users}{os.sep}{name} is not used: the harness's own {name} shadows it."

    def shadowed(self) -> list[str]:
        """Returns the names of the user's files that differ from one of ours of the same name."""
        if not self.users:
            return []
        found = []
        for ours in sorted(assets.CONF_DIR.rglob("*.yaml")):
            name = ours.relative_to(assets.CONF_DIR).as_posix()
            if (self.users / name).is_file() and not filecmp.cmp(self.users / name, ours, shallow=False):
                found.append(name)
        return found

    def _users_files(self, group: str) -> list[str]:
        if not self.users:
            return []
        found = (self.users / group).rglob("*.yaml")
        return sorted(path.relative_to(self.users / group).as_posix() for path in found)

"""Opens an FMU's file: checks it, unpacks it, and reads its description."""

import shutil
import weakref
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness.envs.simulators import arguments
from harness.errors import CannotMakeEnv
from harness.util import temporary
from harness.util.units import GIB, MIB, show_bytes

DESCRIPTION = "modelDescription.xml"
MAX_UNPACKED_BYTES = GIB
MAX_DESCRIPTION_BYTES = 128 * MIB
MAX_FILES = 20_000
UNZIP_IT = "Unzip it yourself, and name that folder in env.kwargs.fmu."

_opened: "weakref.WeakValueDictionary[object, Model]" = weakref.WeakValueDictionary()


class Model:
    """An unpacked FMU, which the envs of a process share. Its temporary folder goes when the last lets go."""

    def __init__(self, name: str, find: Callable[[Path], Path]) -> None:
        """Unpacks the FMU that `find` returns. That is given the temporary folder, and may build it there."""
        self.name = name
        self.is_taken = False  # by an env, if the FMU allows a process only one instance
        self._fmpy = arguments.package("fmpy", "fmu")
        own_folder = temporary.folder("fmu-")
        with ExitStack() as at_failure:
            at_failure.callback(weakref.finalize(self, shutil.rmtree, own_folder, ignore_errors=True))
            self._open(find(own_folder), own_folder / "unpacked")
            at_failure.pop_all()

    @staticmethod
    def shared(key: object, name: str, find: Callable[[Path], Path]) -> "Model":
        """Returns the model that this process has open under `key`, or else opens it."""
        model = _opened.get(key)
        if model is None:
            model = Model(name, find)
            _opened[key] = model
        return model

    @staticmethod
    def of_file(path: Path) -> "Model":
        status = path.stat()
        return Model.shared((path.resolve(), status.st_mtime_ns, status.st_size), path.name, lambda _: path)

    @property
    def is_fmi2(self) -> bool:
        return self.description.fmiVersion == "2.0"

    @property
    def can_save(self) -> bool:
        abilities = self.description.coSimulation
        return bool(abilities.canGetAndSetFMUstate and abilities.canSerializeFMUstate)

    @property
    def wears_out(self) -> bool:
        """Says whether the FMU's exporter is known to leak at each instantiation.

        OpenModelica's FMUs crash at about the thousandth in a process, and PythonFMU's grow by kilobytes.
        """
        return (self.description.generationTool or "").startswith(("OpenModelica", "PythonFMU"))

    def _open(self, source: Path, folder: Path) -> None:
        if source.is_dir():
            self.folder = source
            names = [path.relative_to(source).as_posix() for path in source.glob("binaries/*/*")]
        else:
            self.folder = folder
            names = self._unpack(source)
        self.description = self._read_description()
        self._require_co_simulation()
        self._require_binary(names)

    def _unpack(self, source: Path) -> list[str]:
        """Unpacks what this platform needs. Returns the names of all files in the archive."""
        needed = (DESCRIPTION, "resources/")
        needed_here = (*needed, f"binaries/{self._fmpy.platform}/", f"binaries/{self._fmpy.platform_tuple}/")
        try:
            with zipfile.ZipFile(source) as archive:
                names = archive.namelist()
                members = [each for each in archive.infolist() if each.filename.startswith(needed_here)]
            self._require_small(members)
            self._fmpy.extract(source, self.folder, lambda name: name.startswith(needed_here))
        except (CannotMakeEnv, MemoryError):
            raise
        except OSError as error:
            raise CannotMakeEnv(f"The FMU {self.name} cannot be unpacked: {error}. {UNZIP_IT}") from error
        except Exception as error:  # Each compression has an error of its own, and FMPy raises plain ones.
            raise CannotMakeEnv(
                f"The FMU {self.name} is damaged, or no zip file: {error!s:.300}. Export or copy it again."
            ) from error
        return names

    def _require_small(self, members: list[zipfile.ZipInfo]) -> None:
        size_bytes = sum(member.file_size for member in members)
        if size_bytes > MAX_UNPACKED_BYTES or len(members) > MAX_FILES:
            raise CannotMakeEnv(
                f"The FMU {self.name} unpacks to {show_bytes(size_bytes)} in {len(members):,} files, and the "
                f"limits are {show_bytes(MAX_UNPACKED_BYTES)} and {MAX_FILES:,}. {UNZIP_IT}"
            )

    def _read_description(self) -> Any:
        path = self.folder / DESCRIPTION
        if not path.is_file():
            raise CannotMakeEnv(f"{self.name} is no FMU: it has no {DESCRIPTION} at its top level.")
        if path.stat().st_size > MAX_DESCRIPTION_BYTES:
            raise CannotMakeEnv(
                f"The {DESCRIPTION} of {self.name} is larger than {show_bytes(MAX_DESCRIPTION_BYTES)}. "
                "Export the model without its internal variables."
            )
        try:
            # Many tools break the schema in ways that do no harm.
            return self._fmpy.read_model_description(self.folder, validate=False)
        except MemoryError:
            raise
        except Exception as error:
            message = f"The {DESCRIPTION} of {self.name} cannot be read: {error!s:.300}"
            raise CannotMakeEnv(message) from error

    def _require_co_simulation(self) -> None:
        if self.description.fmiVersion == "1.0":
            raise CannotMakeEnv(f"The FMU {self.name} is of FMI 1. Export it for FMI 2 or 3.")
        if self.description.coSimulation is None:
            kind = "model exchange" if self.description.modelExchange else "scheduled execution"
            raise CannotMakeEnv(
                f"The FMU {self.name} is only for {kind}. Export it for co-simulation, so that it brings its "
                "own solver."
            )

    def _require_binary(self, names: list[str]) -> None:
        platform = self._fmpy.platform if self.is_fmi2 else self._fmpy.platform_tuple
        library = f"{self.description.coSimulation.modelIdentifier}{self._fmpy.sharedLibraryExtension}"
        if f"binaries/{platform}/{library}" in names:
            return
        libraries = [Path(name) for name in names if name.endswith((".dll", ".so", ".dylib"))]
        others = {path.parts[1] for path in libraries if path.parts[0] == "binaries"} - {platform}
        if others:
            remedy = (
                f"It has binaries for {', '.join(sorted(others))}. A container is always Linux, so train on "
                f"such a system with runtime=local, or export the FMU for {platform} too."
            )
        else:
            remedy = f"Export it with a binary for {platform}."
        raise CannotMakeEnv(f"The FMU {self.name} has no binaries/{platform}/{library}. {remedy}")

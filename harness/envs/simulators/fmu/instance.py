"""One running copy of an FMU, with the same methods for FMI 2 and FMI 3."""

import ctypes
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.envs.simulators import arguments
from harness.envs.simulators.fmu.model import Model
from harness.envs.simulators.fmu.variables import Variable
from harness.errors import CannotMakeEnv

WARNING = 1
DISCARD = 2
FATAL = 4
TERMINATED = 3  # the question that FMI 2 has for a step that was discarded

_complaints: deque[str] = deque(maxlen=5)  # the latest warnings and errors that an FMU has logged


class FmuFailed(RuntimeError):
    """The FMU has answered a call with discard, error or fatal."""


class Batch:
    """Variables of one type, which one call reads or writes."""

    def __init__(self, variables: list[Variable]) -> None:
        self.type = variables[0].type
        self.references = [reference for each in variables for reference in each.references]
        self.size = sum(each.size for each in variables)
        self._variables = variables
        self._names = [each.name for each in variables]
        # FMPy's own lists then need no conversion. FMI 2 gives a boolean as an integer.
        self._is_plain = self.type != "Boolean" and not any(each.shape for each in variables)

    @staticmethod
    def each_type(variables: Sequence[Variable]) -> list["Batch"]:
        types = dict.fromkeys(variable.type for variable in variables)
        return [Batch([each for each in variables if each.type == name]) for name in types]

    def flat(self, values: Mapping[str, Any]) -> list[Any]:
        if self._is_plain:
            return [values[name] for name in self._names]
        return [entry for name in self._names for entry in np.ravel(values[name]).tolist()]

    def named(self, entries: list[Any]) -> dict[str, Any]:
        if self._is_plain:
            return dict(zip(self._names, entries, strict=True))
        values = {}
        start = 0
        for variable in self._variables:
            values[variable.name] = variable.shaped(entries[start : start + variable.size])
            start += variable.size
        return values


class Instance:
    def __init__(self, model: Model) -> None:
        """Loads the FMU's library, and instantiates it."""
        self._model = model
        self._is_fmi2 = model.is_fmi2
        self._failed_call = arguments.package("fmpy.fmi1", "fmu").FMICallException
        self.has_failed = False
        self._is_lost = False  # After a fatal error, no function of the FMU may be called.
        self._is_running = False
        _complaints.clear()
        try:
            with chdir(Path.cwd()):  # FMPy stays in the library's folder if that fails to load.
                self._fmu = _instantiate(model)
        except MemoryError:
            raise
        except Exception as error:  # FMPy raises plain ones.
            raise CannotMakeEnv(f"The FMU {model.name} cannot be started: {error}{_logged()}") from error

    def start(
        self, values: Mapping[Variable, Any], start_s: float, stop_s: float | None, tolerance: float | None
    ) -> None:
        """Sets the parameters and start values, and initializes the simulation."""
        structural = {
            each: value for each, value in values.items() if each.causality == "structuralParameter"
        }
        inputs = {each: value for each, value in values.items() if each.causality == "input"}
        others = {each: value for each, value in values.items() if each not in structural | inputs}
        with self._calling("in its initialization"):
            if structural:
                self._fmu.enterConfigurationMode()
                self._set(structural)
                self._fmu.exitConfigurationMode()
            self._set(others)
            if self._is_fmi2:
                self._fmu.setupExperiment(tolerance, start_s, stop_s)
                self._fmu.enterInitializationMode()
            else:
                self._fmu.enterInitializationMode(tolerance, start_s, stop_s)
            self._set(inputs)
            self._fmu.exitInitializationMode()
        self._is_running = True

    def step(self, batches: list[Batch], inputs: Mapping[str, Any], time_s: float, step_s: float) -> bool:
        """Sets the inputs, and simulates one step. Says whether the FMU has ended the simulation."""
        try:
            self._write(batches, inputs)
            flags = self._fmu.doStep(time_s, step_s)
        except self._failed_call as error:
            if error.function == "fmi2DoStep" and error.status == DISCARD and self._has_terminated():
                return True
            raise self._failure(error, f"in the step from {time_s:g} s") from error
        if self._is_fmi2:
            return False
        _, has_terminated, _, _ = flags
        return bool(has_terminated)

    def read(self, batches: list[Batch]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        try:
            for batch in batches:
                get = getattr(self._fmu, f"get{batch.type}")
                entries = get(batch.references) if self._is_fmi2 else get(batch.references, batch.size)
                values |= batch.named(entries)
        except self._failed_call as error:
            raise self._failure(error, "when it was read") from error
        return values

    def save(self) -> bytes:
        with self._calling("when its state was saved"):
            state = self._fmu.getFMUState()
            saved = self._fmu.serializeFMUState(state)
            self._fmu.freeFMUState(state)
        return saved

    def load(self, saved: bytes) -> None:
        with self._calling("when its state was loaded"):
            state = self._fmu.deserializeFMUState(saved)
            self._fmu.setFMUState(state)
            self._fmu.freeFMUState(state)

    def reset(self) -> None:
        """Takes the instance back to where it was before `start`."""
        self._terminate()
        with self._calling("in its reset, which env.kwargs.reuse_instance=false would avoid"):
            self._fmu.reset()

    def close(self) -> None:
        self._terminate()
        if not self._is_lost:
            self._fmu.freeInstance()

    def _terminate(self) -> None:
        if self._is_running and not self.has_failed:
            with suppress(FmuFailed), self._calling("at its end"):  # It may have terminated itself.
                self._fmu.terminate()
        self._is_running = False

    def _set(self, values: Mapping[Variable, Any]) -> None:
        self._write(Batch.each_type(list(values)), {each.name: value for each, value in values.items()})

    def _write(self, batches: list[Batch], values: Mapping[str, Any]) -> None:
        for batch in batches:
            getattr(self._fmu, f"set{batch.type}")(batch.references, batch.flat(values))

    def _has_terminated(self) -> bool:
        try:
            return bool(self._fmu.getBooleanStatus(TERMINATED))
        except self._failed_call:
            return False

    @contextmanager
    def _calling(self, when: str) -> Iterator[None]:
        try:
            yield
        except self._failed_call as error:
            raise self._failure(error, when) from error

    def _failure(self, error: Any, when: str) -> FmuFailed:
        self.has_failed = True
        self._is_lost = error.status >= FATAL
        return FmuFailed(f"The FMU {self._model.name} failed {when}: {error}{_logged()}")


def _instantiate(model: Model) -> Any:
    description = model.description
    names = {
        "guid": description.guid,
        "modelIdentifier": description.coSimulation.modelIdentifier,
        "unzipDirectory": str(model.folder),
    }
    if model.is_fmi2:
        fmu = arguments.package("fmpy.fmi2", "fmu").FMU2Slave(**names)
        fmu.instantiate(callbacks=_fmi2_callbacks())
    else:
        fmu = arguments.package("fmpy.fmi3", "fmu").FMU3Slave(**names)
        fmu.instantiate(logMessage=lambda _, status, _category, message: _log(status, message))
    return fmu


@cache
def _fmi2_callbacks() -> Any:
    """Returns callbacks that live as long as the process, since FMPy has one logger for all FMUs in it."""
    fmi2 = arguments.package("fmpy.fmi2", "fmu")
    logger = fmi2.fmi2CallbackLoggerTYPE(lambda _, _name, status, _category, message: _log(status, message))
    callbacks = fmi2.fmi2CallbackFunctions(
        logger, fmi2.defaultCallbacks.allocateMemory, fmi2.defaultCallbacks.freeMemory
    )
    arguments.package("fmpy.logging", "fmu").addLoggerProxy(ctypes.byref(callbacks))  # It fills in `%s`.
    return callbacks


def _log(status: int, message: bytes | None) -> None:
    text = (message or b"").decode(errors="replace").strip()
    print(f"FMU: {text}")
    if status >= WARNING:
        _complaints.append(text[:300])


def _logged() -> str:
    """Returns what the FMU has complained of lately, as the end of an error's message."""
    text = " ".join(_complaints)
    _complaints.clear()
    return f" It logged: {text}" if text else ""

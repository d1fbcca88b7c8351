"""The parameters and start values with which each episode begins."""

from typing import Any

import numpy as np

from harness.envs.simulators.fmu.variables import Variable, Variables, by_name, require_distinct

STRUCTURAL = "structuralParameter"


class Starts:
    """Holds the fixed values, and the ranges of those that each episode draws."""

    def __init__(self, variables: Variables, parameters: Any, random_parameters: Any) -> None:
        fixed = []
        for name, value in by_name("parameters", parameters).items():
            what = "parameter, input or start value that the FMU lets be set"
            variable = variables.find("parameters", name, what, lambda each: each.has_start)
            fixed.append((variable, variable.checked("parameters", value)))
        drawn = []
        for name, limits in by_name("random_parameters", random_parameters).items():
            what = "numeric parameter, input or start value that the FMU lets be set"
            variable = variables.find("random_parameters", name, what, _can_be_drawn)
            drawn.append((variable, variable.checked_range("random_parameters", limits)))
        named = [variable for variable, _ in [*fixed, *drawn]]
        require_distinct("env.kwargs.parameters and random_parameters", named)
        self._fixed = dict(fixed)
        self._ranges = dict(drawn)

    def draw(self, rng: np.random.Generator) -> dict[Variable, Any]:
        values = dict(self._fixed)
        for variable, (low, high) in self._ranges.items():
            if variable.is_real:
                values[variable] = variable.shaped(rng.uniform(low, high))
            else:
                values[variable] = variable.shaped(rng.integers(low, high, endpoint=True))
        return values


def sizes_in(description: Any, parameters: Any) -> dict[str, Any]:
    """Returns the checked values of the structural parameters, which give FMI 3's arrays their shapes."""
    if not any(each.causality == STRUCTURAL for each in description.modelVariables):
        return {}
    variables = Variables(description, {})
    sizes = {}
    for name, value in by_name("parameters", parameters).items():
        variable = variables.find("parameters", name, "variable of the FMU", lambda _: True)
        if variable.causality == STRUCTURAL:
            sizes[variable.name] = variable.checked("parameters", value)
    return sizes


def _can_be_drawn(variable: Variable) -> bool:
    return variable.has_start and variable.is_number and variable.causality != STRUCTURAL

"""No module of the package imports itself by way of others, under TYPE_CHECKING or inside a function."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("harness", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # It raises CycleError, and names the cycle.
    assert "harness.job.core" in order

"""The compiled agent, which also writes the name of each function that it traces into the run's log."""

from compiled_agents import Counting

from harness.compiler.tracing import Trace

__all__ = ["Counting"]
build = Trace.build


def counted(self, function, *rest):
    print("tracing", function.__name__, flush=True)
    return build(self, function, *rest)


Trace.build = counted

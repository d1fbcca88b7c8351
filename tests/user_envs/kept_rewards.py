"""Reward functions for the presets, most of which keep a count."""

calls = 0


def plain(_):
    return 1.0


def counting(_):
    global calls
    calls += 1
    return float(calls > 100_000)


def with_attribute(_):
    with_attribute.calls += 1
    return float(with_attribute.calls > 100_000)


with_attribute.calls = 0


def with_default(_, seen=[]):  # noqa: B006
    seen.append(1)
    return float(len(seen) > 100_000)


def _counter():
    count = 0

    def reward(_):
        nonlocal count
        count += 1
        return float(count > 100_000)

    return reward


with_closure = _counter()

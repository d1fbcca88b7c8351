"""The steps a second that the live view shows, and from which it works out the time left."""

from collections import deque

LEAST_WINDOW_S = 20.0
MOST_WINDOW_S = 3600.0
# Some agents play many steps at once, and then learn for long. The rate is taken over so many such pauses.
PAUSES = 20


class Pace:
    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()  # the time and the step
        self._moved_at = 0.0
        self._window_s = LEAST_WINDOW_S

    def forget(self) -> None:
        """Leaves out all time so far, as after a restart."""
        self._marks.clear()

    def rate(self, now: float, step: int) -> float | None:
        """Returns the steps a second of late, or None until a second has been seen."""
        if not self._marks or step != self._marks[-1][1]:
            self._moved_at = now
        self._window_s = min(max(self._window_s, PAUSES * (now - self._moved_at)), MOST_WINDOW_S)
        self._marks.append((now, step))
        while now - self._marks[0][0] > self._window_s:
            self._marks.popleft()
        then, step_then = self._marks[0]
        return (step - step_then) / (now - then) if now - then >= 1 else None

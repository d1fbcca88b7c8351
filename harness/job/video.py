"""Writes frames to an MP4 file, one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from harness.envs.spec import DEFAULT_FPS, Part, Spec
from harness.replay.observations import Observation
from harness.util import durable

MIN_SIDE = 256


class Video:
    def __init__(self, container: Any, fps: int) -> None:
        self._container = container
        self._fps = fps
        self._stream: Any = None

    def add(self, frame: np.ndarray) -> None:
        """Adds a frame of (height, width, 3) bytes. A small one is enlarged, since players blur it."""
        import av

        if not self._stream:
            self._stream = self._container.add_stream("libx264", self._fps, {"preset": "veryfast"})
            height, width = frame.shape[:2]
            zoom = max(1, MIN_SIDE // max(height, width))
            codec = self._stream.codec_context
            codec.height = _even(height * zoom)
            codec.width = _even(width * zoom)
            codec.thread_count = 1
        codec = self._stream.codec_context
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
        sized = picture.reformat(codec.width, codec.height, "yuv420p", interpolation="POINT")
        self._container.mux(self._stream.encode(sized))

    def finish(self) -> None:
        if self._stream:
            self._container.mux(self._stream.encode())


def _even(side: int) -> int:
    """Rounds up to an even number, which the codec needs."""
    return side + side % 2


@contextmanager
def writing(path: Path, fps: int = DEFAULT_FPS) -> Iterator[Video]:
    import av  # A run that makes no video is spared its libraries.

    with durable.writing(path), av.open(str(path), "w", format="mp4") as container:
        video = Video(container, fps)
        yield video
        video.finish()


def camera(spec: Spec) -> tuple[str, Part] | None:
    """Returns the first part of an observation that is an image, with its name."""
    for name, part in spec.observation.items():
        if part.image:
            return name, part
    return None


def picture(observation: Observation, name: str, part: Part) -> np.ndarray:
    """Returns a part as RGB bytes: in colour if it has three channels or planes, or else its last in grey."""
    assert part.image
    planes = observation[name].reshape(part.image)
    colours = planes[-1]
    if planes.shape[-1] == 1:  # Each plane is one channel.
        colours = np.moveaxis(planes[..., 0], 0, -1)
    if colours.shape[-1] != 3:
        colours = colours[..., -1:].repeat(3, axis=-1)
    scale = min(part.scale, 1 / max(float(colours.max()), 1e-30))  # Its space may have no bounds.
    return np.clip(colours * np.float32(255 * scale), 0, 255).astype(np.uint8)

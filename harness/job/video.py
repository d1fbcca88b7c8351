"""Frames to an MP4 file, one at a time."""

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
        self._container, self._fps = container, fps
        self._stream: Any = None

    def add(self, frame: np.ndarray) -> None:
        """Takes (height, width, 3) bytes. A small frame is enlarged, since players blur it."""
        import av

        if not self._stream:
            self._stream = self._container.add_stream("libx264", self._fps, {"preset": "veryfast"})
            zoom = max(1, MIN_SIDE // max(frame.shape[:2]))
            codec = self._stream.codec_context
            codec.height, codec.width = (-(-side * zoom // 2) * 2 for side in frame.shape[:2])
            codec.thread_count = 1
        codec = self._stream.codec_context
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
        sized = picture.reformat(codec.width, codec.height, "yuv420p", interpolation="POINT")
        self._container.mux(self._stream.encode(sized))

    def finish(self) -> None:
        if self._stream:
            self._container.mux(self._stream.encode())


@contextmanager
def writing(path: Path, fps: int = DEFAULT_FPS) -> Iterator[Video]:
    import av  # A run that makes no video is spared its libraries.

    with durable.writing(path), av.open(str(path), "w", format="mp4") as container:
        yield (video := Video(container, fps))
        video.finish()


def camera(spec: Spec) -> tuple[str, Part] | None:
    """The first part of an observation that is an image."""
    return next(((name, part) for name, part in spec.observation.items() if part.image), None)


def picture(observation: Observation, name: str, part: Part) -> np.ndarray:
    """In colour if it has three channels or planes, and else its last one in grey."""
    assert part.image
    planes = observation[name].reshape(part.image)
    channels = planes[-1] if planes.shape[-1] > 1 else np.moveaxis(planes[..., 0], 0, -1)
    colours = channels if channels.shape[-1] == 3 else channels[..., -1:].repeat(3, axis=-1)
    scale = min(part.scale, 1 / max(float(colours.max()), 1e-30))  # Its space may have no bounds.
    return np.clip(colours * np.float32(255 * scale), 0, 255).astype(np.uint8)

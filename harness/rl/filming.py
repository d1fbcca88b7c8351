"""An evaluation that leaves a video of each episode: the env's own drawing, or else what the agent sees."""

from pathlib import Path
from typing import Any

from harness.envs.clients import Lost
from harness.envs.spec import DEFAULT_FPS
from harness.errors import HarnessError, Refused
from harness.job import video
from harness.replay.observations import Observation
from harness.rl.evaluation import Evaluator, Played


class Filming(Evaluator):
    def __init__(self, folder: Path, *parts: Any) -> None:
        super().__init__(*parts)
        self._folder, self._camera = folder, video.camera(self._pool.spec)
        self._fps: int | None = None

    def make_env(self) -> None:
        if not self._is_made:
            self._fps = self._call("open_camera")
        if not (self._fps or self._camera):
            raise Refused(
                "There is nothing to film: the env's observations are not pictures, and it does not take "
                'render_mode="rgb_array" and list that in metadata["render_modes"].'
            )
        super().make_env()

    def play_episode(self, episode: int, seed: int) -> Played:
        self.make_env()
        draft = self._folder / "draft"
        with video.writing(draft, self._fps or DEFAULT_FPS) as film:
            played = self.play(seed, self._config.eval.max_steps, lambda seen: film.add(self._frame(seen)))
        draft.replace(self._folder / f"{episode}.mp4")
        return played

    def _frame(self, observation: Observation) -> Any:
        if self._camera and not self._fps:
            return video.picture(observation, *self._camera)
        try:
            return self._pool.call_spare("render")
        except (Lost, Refused):
            raise
        except Exception as error:
            problem = error if isinstance(error, HarnessError) else f"Its render() failed: {error!r:.300}"
            raise Refused(f"The env cannot be filmed. {problem}") from error

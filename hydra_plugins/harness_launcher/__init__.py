"""The harness's Hydra launcher. Hydra imports every plugin at each start, so this one stays small."""

from collections.abc import Sequence

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class CappedLauncher(Launcher):
    """Hands the task all jobs at once, since each must be planned before the first may start.

    The task returns one result for each job. A job's failure is such a result, and no error of Hydra's.
    """

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._sweep = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        jobs = [list(filter_overrides(overrides)) for overrides in job_overrides]
        return [
            JobReturn(overrides=job, status=JobStatus.COMPLETED, _return_value=result)
            for job, result in zip(jobs, self._sweep(jobs), strict=True)
        ]

"""The columns of metrics.csv that evaluations go into. Scores that cannot be compared never share one."""

from harness.config.schema import Config
from harness.storage.scoring import Score

WHOLE = "eval_return"
# A run from before env.score has returns in WHOLE that may be wrapped, cut or partial, so its scores go here.
WHOLE_IN_AN_OLD_RUN = "eval_score"
CUT_PREFIX = "eval_return_cut_at_"
FAILED = "eval_failed_episodes"


def whole(config: Config) -> str:
    """Names this run's column for the scores of whole episodes."""
    return WHOLE if config.env.score else WHOLE_IN_AN_OLD_RUN


def cut(steps: int) -> str:
    return f"{CUT_PREFIX}{steps}"


def cut_at(column: str) -> int | None:
    """Says at which step this column's scores are cut, or None if it is any other column."""
    steps = column.removeprefix(CUT_PREFIX)
    return int(steps) if column.startswith(CUT_PREFIX) and steps.isdecimal() else None


def cells(config: Config, score: Score) -> dict[str, float]:
    """Returns what an evaluation adds to its row."""
    if score.mean_return is None:
        return {FAILED: score.failed_episodes}
    if score.cut_at:
        return {cut(score.cut_at): score.mean_return}
    return {whole(config): score.mean_return}

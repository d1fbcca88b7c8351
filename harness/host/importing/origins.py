"""Words the problems of an imported experiment under the names that its source has."""

import re
from collections.abc import Collection, Iterator

from harness.config.problems import BadConfig
from harness.errors import Refused
from harness.host.importing.translation import Translation
from harness.host.importing.values import printable, shown


def reworded(refusal: Refused, translation: Translation, typed: Collection[str]) -> Iterator[str]:
    """Yields each problem. The keys in `typed` have their values from the command, and keep our names."""
    parts = refusal.parts if isinstance(refusal, BadConfig) else ()
    for problem in map(str, parts or [refusal]):
        ours = [key for key in translation.origins if key not in typed and _is_in(problem, key)]
        theirs = [each for key in ours for each in translation.origins[key] if each in translation.given]
        about_one = re.fullmatch(r"([\w.]+)=(.*?): (.*)", problem)
        is_stand_in = not about_one or about_one[2] == "None"
        if is_stand_in and translation.refused.intersection(theirs):
            continue
        given = ", ".join(
            f"{printable(key)}={shown(translation.given[key])}" for key in dict.fromkeys(theirs)
        )
        if not theirs:
            yield problem
        elif not about_one:
            yield f"{problem} It comes from {given}."
        elif len(theirs) == 1 and str(translation.given[theirs[0]]) == about_one[2]:
            yield f"{given}: {about_one[3]}"
        else:
            yield f"{given}: gives {about_one[1]}={about_one[2]}, which {about_one[3]}"


def _is_in(problem: str, key: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(key)}(?!\w)", problem))

"""The settings that conf/agent/ gives one of our agents, read without Hydra."""

from typing import Any

import yaml

from harness.util import assets


def of_agent(name: str) -> dict[str, Any]:
    own = yaml.safe_load((assets.CONF_DIR / "agent" / f"{name}.yaml").read_bytes())
    shared = [of_agent(each.partition("@")[0]) for each in own.pop("defaults", ()) if each != "_self_"]
    return {key: value for part in (*shared, own) for key, value in part.items()}

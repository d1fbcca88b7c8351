"""The settings that name a file or a folder."""

from harness.config.schema import Config
from harness.util import paths


def refuse_urls(config: Config) -> None:
    """Raises Refused if a setting that takes a path has a URL."""
    given = [
        ("run.root", config.run.root),
        ("env.code", config.env.code),
        ("train.init_from", config.train.init_from),
        ("runtime.image", config.runtime.image),
        ("agent.path", getattr(config.agent, "path", None)),
    ]
    given += [("env.data", folder) for folder in config.env.data]
    for key, path in given:
        if path:
            paths.refuse_url(path, key)

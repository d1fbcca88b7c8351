"""One module for each agent, over RLlib's modules and losses. Every reach into RLlib lives here."""

import os

# Ray reads these at import. They keep it from contacting anything or starting a cluster by accident.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

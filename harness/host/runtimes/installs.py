"""What uv needs to reach the packages that pip would. The set-up script uses this before any package."""

import ast
import os
import re
import subprocess
import sys

PROXIES = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"]
PROXIES += [name.upper() for name in PROXIES]
_FROM_PIP = {"index-url": "PIP_INDEX_URL", "cert": "PIP_CERT", "proxy": "HTTPS_PROXY"}


def network_settings(python: str = sys.executable) -> dict[str, str]:
    """Returns the mirror, certificates and proxies of pip.conf and of the environment, as variables."""
    listed = subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    settings = {}
    for section in ("global", "install"):
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listed, re.M):
            if key in _FROM_PIP:
                settings[_FROM_PIP[key]] = ast.literal_eval(value)
    for name in (*_FROM_PIP.values(), *PROXIES):
        if os.environ.get(name):
            settings[name] = os.environ[name]
    return settings


def for_uv(settings: dict[str, str]) -> dict[str, str]:
    """Returns the settings under uv's names, since it reads neither pip.conf nor pip's variables."""
    names = {"PIP_INDEX_URL": "UV_DEFAULT_INDEX", "PIP_CERT": "SSL_CERT_FILE"}
    return {names.get(name, name): value for name, value in settings.items()}

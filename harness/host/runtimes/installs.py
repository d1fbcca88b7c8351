"""What uv needs to reach the packages that pip would, and how far it has come. It needs no package itself."""

import ast
import os
import re
import subprocess
import sys

PROXIES = [
    case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)
]
_FROM_PIP = {"index-url": "PIP_INDEX_URL", "cert": "PIP_CERT", "proxy": "HTTPS_PROXY"}
_DOWNLOAD = re.compile(r" *Download(?:ing|ed) (\S+)(?: \(([\d.]+)([KMG])iB\))?")


def network_settings(python: str = sys.executable) -> dict[str, str]:
    """The mirror, certificates and proxies of pip.conf and of the environment, as variables."""
    listed = subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    found = {
        _FROM_PIP[key]: ast.literal_eval(value)
        for section in ("global", "install")
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listed, re.M)
        if key in _FROM_PIP
    }
    return found | {
        name: os.environ[name] for name in (*_FROM_PIP.values(), *PROXIES) if os.environ.get(name)
    }


def for_uv(settings: dict[str, str]) -> dict[str, str]:
    """uv reads neither pip.conf nor pip's variables."""
    names = {"PIP_INDEX_URL": "UV_DEFAULT_INDEX", "PIP_CERT": "SSL_CERT_FILE"}
    return {names.get(name, name): value for name, value in settings.items()}


class Downloads:
    """Follows uv's output, which has a line where each large download begins, and one where it ends."""

    def __init__(self) -> None:
        self.total_bytes = self.done_bytes = 0
        self._sizes: dict[str, int] = {}

    def read(self, line: str) -> None:
        if found := _DOWNLOAD.fullmatch(line.rstrip()):
            name, number, unit = found.groups()
            if number:
                self._sizes[name] = int(float(number) * 1024 ** ("KMG".index(unit) + 1))
                self.total_bytes += self._sizes[name]
            else:
                self.done_bytes += self._sizes.pop(name, 0)

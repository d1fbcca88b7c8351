"""Tells a file that holds a secret by its name, its content or its permissions."""

import os
import re
import stat
import sys
from fnmatch import fnmatchcase
from pathlib import PurePath

from harness.config import secret_settings

FOLDERS = (".ssh", ".aws", ".azure", ".gcloud", ".gnupg", ".kube", ".docker", ".kaggle", ".secrets")
NAMES = (
    *(".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "ssh_host_*_key"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx", "*.keytab", "*.ovpn"),
    *(".netrc", "_netrc", ".pypirc", ".npmrc", "pip.conf", "pip.ini", ".git-credentials", ".dockercfg"),
    *(".pgpass", ".my.cnf", ".htpasswd", ".s3cfg", ".boto", "rclone.conf", "kubeconfig", ".vault-token"),
    *("kaggle.json", "client_secret*.json", "service*account*.json", ".databrickscfg", ".comet.config"),
    *("*.tfstate", "*.tfvars", ".*_history", "*.token", "*.secret", "*.secrets"),
)
# Such as `secrets.yaml`, `credentials`, `hf_token.txt` and `.wandb_api_key`.
_NAMED_FOR_A_SECRET = re.compile(
    r"(.*[._-])?(secrets?|credentials?|passwords?|token|api[_-]?keys?)(\.(txt|json|ya?ml|toml|ini|cfg|conf))?"
)
PUBLIC_ENDINGS = (".pub", ".example", ".sample", ".template", ".py")
# A password in one of these is an index's. In a manual or in source code it is most often an example.
PACKAGE_LISTS = (
    *("*requirements*", "*constraints*", "pyproject.toml", "uv.toml", "pipfile", "*.lock"),
    *("environment*.y*ml", ".condarc", ".gitmodules"),
)
MAX_SEARCHED_BYTES = 2**20
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----")
_READABLE_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH


def has_secret_name(path: PurePath, *, is_folder: bool = False) -> bool:
    """Says whether the last part of the path is one of the usual names of secrets."""
    name = path.name.lower()
    if is_folder:
        return name in FOLDERS
    if name.endswith(PUBLIC_ENDINGS):
        return False
    is_in_a_folder_of_secrets = path.parent.name.lower() == "secrets"
    return is_in_a_folder_of_secrets or bool(_NAMED_FOR_A_SECRET.fullmatch(name)) or _matches(name, NAMES)


def has_secret_content(path: PurePath, content: bytes) -> bool:
    """Says whether a file holds a private key, or is a list of packages with a password in a URL."""
    name = path.name.lower()
    if len(content) > MAX_SEARCHED_BYTES or name.endswith(".py"):
        return False
    if _PRIVATE_KEY.search(content):
        return True
    return _matches(name, PACKAGE_LISTS) and bool(secret_settings.in_urls(content.decode(errors="replace")))


def is_owner_only(mode: int) -> bool:
    """Says whether only its owner may read a file with these permissions."""
    return not mode & _READABLE_BY_OTHERS


def are_all_owner_only(modules_modes: list[int]) -> bool:
    """Says whether a project was written under umask 077, so that its permissions single out no file."""
    return bool(modules_modes) and all(map(is_owner_only, modules_modes))


def umask_closes_every_file() -> bool:
    """Says whether each new file is readable only by its owner, or the system has no such permissions."""
    umask = os.umask(0o077)
    os.umask(umask)
    return sys.platform == "win32" or is_owner_only(~umask)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

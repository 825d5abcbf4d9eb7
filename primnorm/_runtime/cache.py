"""The disk cache: one checksummed file per key, replaced atomically. Any failure is a miss.

Loading a file runs its code, so nothing is read that another user could have written.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import stat
import sys
import tempfile
import time
from pathlib import Path

import platformdirs

SUFFIX = ".primnorm-kernel"
UNUSED_SECONDS = 30 * 86400  # after which a file is pruned
_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path | None:
    if chosen := os.environ.get("PRIMNORM_CACHE_DIR"):
        return Path(chosen)
    home = platformdirs.user_cache_path("primnorm", appauthor=False, opinion=False)
    return home if home.is_absolute() else None  # a user without a home has "~"


def trusted_folder() -> Path | None:
    """`folder`, which need not exist yet, unless another user could write to it."""
    if (home := folder()) is None:
        return None
    with contextlib.suppress(OSError):
        if not _is_trusted(home.stat()):
            _report_distrust(home)
            return None
    return home


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user and root can change a file or folder."""
    if sys.platform == "win32":  # where the status tells nothing of owners and access lists
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and not is_shared


@functools.cache  # once per process is enough
def _report_distrust(home: Path) -> None:
    logging.getLogger("primnorm").warning(
        "primnorm caches no kernels in %s, since another user can write there. Set"
        " PRIMNORM_CACHE_DIR to a folder that you or root own, and nobody else may write to.",
        home,
    )


def load(key: str) -> bytes | None:
    if (home := trusted_folder()) is None:
        return None
    path = home / (key + SUFFIX)
    try:
        with path.open("rb") as file:
            # Of the open file, since whoever can write above the folder can swap it for another.
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            content = file.read()
    except OSError:
        return None
    digest, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    if digest != _digest(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # in use, so not to be pruned
    return payload


def save(key: str, payload: bytes) -> None:
    if (home := trusted_folder()) is None:
        return
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(SUFFIX, "draft-", home)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, payload) + payload)
            os.replace(draft, home / (key + SUFFIX))
        except OSError:
            os.unlink(draft)
        _prune(home)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@functools.cache  # once per process is enough
def _prune(home: Path) -> None:
    oldest = time.time() - UNUSED_SECONDS
    for path in home.glob("*" + SUFFIX):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < oldest:
                path.unlink()

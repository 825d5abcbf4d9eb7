"""The disk cache: one checksummed file per key, replaced atomically. Any failure is a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import time
from pathlib import Path

SUFFIX = ".primnorm-kernel"
UNUSED_SECONDS = 30 * 86400  # after which a file is pruned
_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path | None:
    if chosen := os.environ.get("PRIMNORM_CACHE_DIR"):
        return Path(chosen)
    if base := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(base) / "primnorm"
    try:
        return (
            Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "primnorm"
        )
    except RuntimeError:  # a user without a home
        return None


def load(key: str) -> bytes | None:
    if (home := folder()) is None:
        return None
    path = home / (key + SUFFIX)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    if digest != _digest(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # in use, so not to be pruned
    return payload


def save(key: str, payload: bytes) -> None:
    if (home := folder()) is None:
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

"""Hashes of all that shapes a function's code. One names its cache file, and its symbol too.

So code from different processes never collides.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.resources
import sys
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from typing import Any, TypeVar

import llvmlite
import numba

from primnorm._runtime import abi, cpu
from primnorm._version import VERSION

F = TypeVar("F", bound=Callable[..., Any])


def key_for(*traits: Any) -> str:
    """Of a function that these tell from all others of this package."""
    return _digest(_environment(), *traits)


def with_own_symbol(function: F, *traits: Any) -> F:
    """For a function that Numba compiles into users' code, and so into their caches.

    Numba makes its symbol from its name, which closures and releases would otherwise share.
    `traits` are whatever else shapes its code.
    """
    function.__qualname__ = f"{function.__name__}_{_digest(SOURCE_HASH, *traits)}"
    return function


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _sources(folder: Traversable) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield hashlib.sha256(entry.name.encode() + entry.read_bytes()).digest()
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)


def _source_hash() -> str | None:
    """Of the whole package, in a folder or a zip. Without files, no cache can be trusted."""
    try:
        sources = b"".join(_sources(importlib.resources.files("primnorm")))
    except OSError:
        return None
    return hashlib.sha256(VERSION.encode() + sources).hexdigest() if sources else None


# Read at import: an upgrade under a running process must not file old code under the new hash.
SOURCE_HASH = _source_hash()


@functools.cache
def _environment() -> tuple[Any, ...]:
    settings = [getattr(numba.config, name) for name in ("OPT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")]
    versions = sys.version, numba.__version__, llvmlite.__version__
    return SOURCE_HASH, versions, cpu.compile_target(), settings, abi.offsets()

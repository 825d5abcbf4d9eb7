"""Threads, memory and the configuration."""

from __future__ import annotations

import importlib.metadata
import platform
from typing import Any

from primnorm import dispatch
from primnorm._args.coerce import as_int, brief
from primnorm._call.execution import free_idle_memory
from primnorm._runtime import cache, cpu, recycling
from primnorm._runtime.threads import MAX_THREADS, launcher
from primnorm._version import VERSION


def set_num_threads(n: int) -> None:
    """Set how many threads large calls use, for the whole process. Results do not depend on it.

    Parameters
    ----------
    n : int
        At least 1.

    Examples
    --------
    >>> before = pn.get_num_threads()
    >>> pn.set_num_threads(1)
    >>> pn.get_num_threads()
    1
    >>> pn.set_num_threads(before)
    """
    if not 1 <= (n := as_int(n, "n")) <= MAX_THREADS:
        raise ValueError(f"n must be from 1 to {MAX_THREADS} threads; got {n}")
    launcher.set_threads(n)


def get_num_threads() -> int:
    """How many threads large calls use.

    By default, the cores that the process may use, capped by ``NUMBA_NUM_THREADS`` and
    ``OMP_NUM_THREADS``; in a forked child, 1.

    Examples
    --------
    >>> pn.get_num_threads() >= 1
    True
    """
    return launcher.threads


def show_config(mode: str = "stdout") -> dict[str, Any] | None:
    """Show the versions, CPU features, variant, caches and threads.

    Parameters
    ----------
    mode : {"stdout", "dicts"}, default "stdout"
        Print them, or return them.

    Examples
    --------
    >>> pn.show_config("dicts")["isa"] in ("generic", "sse41", "avx2", "avx512", "neon")
    True
    """
    if not isinstance(mode, str) or mode not in ("stdout", "dicts"):
        raise ValueError(f"mode must be 'stdout' or 'dicts'; got {brief(mode)}")
    target, libraries = dispatch.target(), ("numpy", "numba", "llvmlite", "ml_dtypes")
    versions = {"primnorm": VERSION, "python": platform.python_version()}
    config = {
        "versions": versions | {name: importlib.metadata.version(name) for name in libraries},
        "cpu": cpu.compile_target()[1],
        "features": dispatch.notable_features(),
        "isa": target.isa,
        "vector_bytes": target.register,
        "cache_bytes": {"l1": target.l1, "l2": target.l2, "l3": target.l3},
        "threads": launcher.threads,
        "threading_layer": launcher.layer,
        "keep_bytes": recycling.keep_bytes(),
        "kernel_cache": str(cache.trusted_folder()),
    }
    if mode == "dicts":
        return config
    for name, value in config.items():
        parts = [f"{k} {v}" for k, v in value.items()] if isinstance(value, dict) else value
        print(f"{name:16}", ", ".join(parts) if isinstance(parts, list) else parts)
    return None


def free_memory() -> None:
    """Hand back the idle memory of earlier results and of threads, which is kept for later calls.

    Examples
    --------
    >>> pn.free_memory()
    """
    free_idle_memory()

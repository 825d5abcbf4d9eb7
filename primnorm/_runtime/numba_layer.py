"""Numba's threading layer, which we share with the user's own `prange` loops."""

from __future__ import annotations

import ctypes
import functools
import importlib
import multiprocessing
import os
from types import ModuleType
from typing import Any

import numba

_MODULES = {"tbb": "tbbpool", "omp": "omppool", "workqueue": "workqueue"}
_OMP_PAUSE_HARD = 2


def start_openmp() -> bool:
    """Start the layer, but only if it will be OpenMP, and of a kind that does the host no harm.

    In any other layer, workers would hog the only team.
    """
    if (_started() or _first_choice()) != "omp" or not _is_harmless(_module("omp")):
        return False
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        numba.get_num_threads()
    except ValueError:  # Numba's settings are invalid
        return False
    finally:
        multiprocessing.set_start_method(start_method, force=True)  # which starting has fixed
    return _started() == "omp"


def set_team_size(count: int) -> None:
    """For this thread. `numba.set_num_threads` takes a lock, which a fork could leave held."""
    _function("set_num_threads")(count)


def survive_forks() -> None:
    """If the layer is GNU OpenMP, let a forked child run a `prange`, which Numba would not.

    Not for a process that was itself forked without this: it may have a team of dead threads.
    """
    if _started() == "omp" and _pause(_module("omp")):
        _register_fork_handlers()


@functools.cache
def _register_fork_handlers() -> None:
    # A child would wait for ever for the team of the thread that forks, so that team ends first.
    # Numba kills a child of the process that launched the layer, so the child launches it again.
    os.register_at_fork(
        before=functools.partial(_pause(_module("omp")), _OMP_PAUSE_HARD),
        after_in_child=functools.partial(
            _function("launch_threads"), numba.config.NUMBA_NUM_THREADS
        ),
    )


def _started() -> str | None:
    try:
        return str(numba.threading_layer())
    except ValueError:
        return None


def _first_choice() -> str | None:
    """The layer that Numba would start."""
    chosen = str(numba.config.THREADING_LAYER).lower()
    lists = {"default": numba.config.THREADING_LAYER_PRIORITY, "threadsafe": ["tbb", "omp"]}
    return next((name for name in lists.get(chosen, [chosen]) if _module(name)), None)


def _module(layer: str) -> Any:
    """None if there is no such layer, or its library is not installed."""
    try:
        return importlib.import_module(f"numba.np.ufunc.{_MODULES[layer]}")
    except (KeyError, ImportError):
        return None


def _is_harmless(omppool: ModuleType) -> bool:
    """Microsoft's runtime meets no fork. LLVM's would end the process if a second copy started."""
    return omppool.openmp_vendor == "MS" or _pause(omppool) is not None


def _pause(omppool: ModuleType) -> Any:
    """GNU's function that ends the calling thread's team. None before GCC 9, or for others."""
    if omppool.openmp_vendor != "GNU":
        return None
    # A symbol is looked up in all that a library links to.
    return getattr(ctypes.CDLL(omppool.__file__), "omp_pause_resource_all", None)


@functools.cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_int)(getattr(_module("omp"), name))

"""What the process's OpenMP runtimes and their variables mean for our threads."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

from primnorm._runtime import threadpools

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
# With one of these, a team may get fewer threads than it asks for, or too small a stack.
_LIMITING_VARIABLES = (
    *("OMP_DYNAMIC", "OMP_THREAD_LIMIT", "OMP_MAX_ACTIVE_LEVELS"),
    *("OMP_STACKSIZE", "GOMP_STACKSIZE", "KMP_STACKSIZE"),
)
_PASSIVE_SETTINGS = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "0", "KMP_BLOCKTIME": "0"}

# In a line of /proc/self/maps: the path of GNU's, Intel's or LLVM's runtime, or of a wheel's copy.
_MAPPED_RUNTIME = re.compile(rb" (/.*/lib[gi]?omp5?[-.][^/\n]*)$", re.MULTILINE)


def _loaded_runtimes() -> set[str]:
    """Their paths. Raises `OSError` if the system does not tell."""
    if sys.platform != "linux":
        return threadpools.openmp_paths()
    # There threadpoolctl fails on a path that is not UTF-8, and before 3.7 it can deadlock with
    # another thread's import.
    return set(map(os.fsdecode, _MAPPED_RUNTIME.findall(Path("/proc/self/maps").read_bytes())))


def has_another_user() -> bool:
    """Whether a runtime may be loaded, or has been configured for someone else's work."""
    is_configured = any(map(os.environ.get, _BINDING_VARIABLES + _LIMITING_VARIABLES))
    try:
        return is_configured or bool(_loaded_runtimes())
    except OSError:
        return True


def forbids_polling() -> bool:
    settings = _PASSIVE_SETTINGS.items()
    return any(os.environ.get(name, "").strip().lower() == value for name, value in settings)


def cores_in_places() -> set[int]:
    """A runtime that binds threads pins the one that loads it. These are the cores that it had."""
    cores: set[int] = set()
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return cores
    with contextlib.suppress(OSError, AttributeError):  # its file is gone, or it knows no places
        for runtime in map(ctypes.CDLL, _loaded_runtimes()):
            for place in range(runtime.omp_get_num_places()):
                numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, numbers)
                cores.update(numbers)
    return cores

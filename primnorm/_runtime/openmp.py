"""What the process's OpenMP runtimes and their variables mean for our threads."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
from typing import Any

import numba
import threadpoolctl

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
# With one of these, a team may get fewer threads than it asks for, or too small a stack.
_LIMITING_VARIABLES = (
    *("OMP_DYNAMIC", "OMP_THREAD_LIMIT", "OMP_MAX_ACTIVE_LEVELS"),
    *("OMP_STACKSIZE", "GOMP_STACKSIZE", "KMP_STACKSIZE"),
)
_PASSIVE_SETTINGS = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "0", "KMP_BLOCKTIME": "0"}


def _loaded_runtimes() -> list[Any]:
    found = threadpoolctl.ThreadpoolController().select(user_api="openmp")
    return [controller.dynlib for controller in found.lib_controllers]


def has_another_user() -> bool:
    """Whether a runtime is loaded, or has been configured for someone else's work."""
    is_configured = any(map(os.environ.get, _BINDING_VARIABLES + _LIMITING_VARIABLES))
    return is_configured or bool(_loaded_runtimes())


def forbids_polling() -> bool:
    settings = _PASSIVE_SETTINGS.items()
    return any(os.environ.get(name, "").strip().lower() == value for name, value in settings)


def cores_in_places() -> set[int]:
    """A runtime that binds threads pins the one that loads it. These are the cores that it had."""
    cores: set[int] = set()
    for runtime in _loaded_runtimes() if any(map(os.environ.get, _BINDING_VARIABLES)) else ():
        for place in range(runtime.omp_get_num_places()):
            numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, numbers)
            cores.update(numbers)
    return cores


def start_numbas_layer() -> bool:
    """Whether it is OpenMP. In any other layer, workers would hog the only team."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        numba.get_num_threads()
    except ValueError:  # no layer loads
        return False
    finally:
        multiprocessing.set_start_method(start_method, force=True)  # which starting has fixed
    return bool(numba.threading_layer() == "omp")

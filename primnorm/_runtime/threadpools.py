"""All our dealings with threadpoolctl, through which a host limits its libraries' threads."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from primnorm._version import VERSION


def _import_threadpoolctl() -> Any:
    """Its import sets a variable that turns off a check in OpenMP, also in child processes."""
    was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
    try:
        return importlib.import_module("threadpoolctl")
    finally:
        if not was_set:
            os.environ.pop("KMP_DUPLICATE_LIB_OK", None)


_threadpoolctl = _import_threadpoolctl()


def register(get_threads: Callable[[], int], set_threads: Callable[[int], None]) -> None:
    """Make `threadpool_limits` apply to our threads too."""

    class Controller(_threadpoolctl.LibController):  # type: ignore[misc,name-defined]
        user_api = internal_api = "primnorm"
        # It knows a library by a loaded file. We have none, so the one with our code stands in.
        filename_prefixes = "libllvmlite", "llvmlite"

        def get_num_threads(self) -> int:
            return get_threads()

        def set_num_threads(self, threads: int) -> None:
            set_threads(int(threads))

        def get_version(self) -> str:
            return VERSION

    _threadpoolctl.register(Controller)


def openmp_paths() -> set[str]:
    """Of the runtimes that are loaded."""
    found = _threadpoolctl.ThreadpoolController().select(user_api="openmp")
    return {controller.filepath for controller in found.lib_controllers}

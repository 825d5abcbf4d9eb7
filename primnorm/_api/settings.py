"""Threads, the configuration, and `explain`."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any, Literal, overload

from primnorm import dispatch
from primnorm._api.call import Planned, explaining
from primnorm._api.explanation import Explanation
from primnorm._runtime import cache, cpu
from primnorm._runtime.threads import MAX_THREADS, launcher
from primnorm._values.coerce import as_int, brief
from primnorm._version import VERSION

_FEATURES_THAT_MATTER = "sse4", "avx", "fma", "f16c", "neon"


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
    ``OMP_NUM_THREADS``.

    Examples
    --------
    >>> pn.get_num_threads() >= 1
    True
    """
    return launcher.threads


@overload
def show_config(mode: Literal["stdout"] = ...) -> None: ...
@overload
def show_config(mode: Literal["dicts"]) -> dict[str, Any]: ...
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
        "features": sorted(f for f in cpu.features() if f.startswith(_FEATURES_THAT_MATTER)),
        "isa": target.isa,
        "vector_bytes": target.register,
        "cache_bytes": {"l1": target.l1, "l2": target.l2, "l3": target.l3},
        "threads": launcher.threads,
        "threading_layer": launcher.layer,
        "kernel_cache": str(cache.folder()),
    }
    if mode == "dicts":
        return config
    for name, value in config.items():
        parts = [f"{k} {v}" for k, v in value.items()] if isinstance(value, dict) else value
        print(f"{name:16}", ", ".join(parts) if isinstance(parts, list) else parts)
    return None


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The plan of a call, which is checked but neither compiled nor run.

    Parameters
    ----------
    function : callable
        One of the norms, pools or reorders.
    *args, **kwargs
        Its arguments.

    Returns
    -------
    object
        Prints as the kernels, variant, loops, threads and copies of the call.

    Examples
    --------
    >>> "normalize" in str(pn.explain(pn.layer_norm, np.ones((4, 64), np.float32)))
    True
    """
    module = getattr(getattr(function, "func", function), "__module__", None)
    if callable(function) and str(module).startswith("primnorm._api.") and module != __name__:
        token = explaining.set(True)
        try:
            function(*args, **kwargs)
        except Planned as planned:
            return Explanation(getattr(function, "func", function).__name__, planned.args[0])
        finally:
            explaining.reset(token)
    raise TypeError(
        f"function must be one of primnorm's norms, pools or reorders; got {brief(function)}"
    )

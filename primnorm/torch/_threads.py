"""Kernels run on PyTorch's own threads, and on no more of them than it would use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from primnorm._runtime.threads import PYTHON_THREADS, launcher, lent_team, threading_choice


def _openmp() -> ctypes.CDLL | None:
    """A symbol is looked up in all that a library links to, so this finds PyTorch's runtime."""
    if "backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


@functools.cache
def _team(threads: int, is_forked: bool) -> Any:
    may_borrow = threads > 1 and not is_forked and threading_choice() != PYTHON_THREADS
    return launcher.lend(threads, _openmp() if may_borrow else None)


def pytorchs_team() -> Any:
    """A value for `lent_team`."""
    return _team(torch.get_num_threads(), launcher.is_forked)


@contextlib.contextmanager
def on_pytorchs_threads() -> Iterator[None]:
    token = lent_team.set(pytorchs_team())
    try:
        yield
    finally:
        lent_team.reset(token)

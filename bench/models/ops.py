"""The operations that the models are made of, from either library, with stopwatches."""

from __future__ import annotations

import importlib
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

LIBRARIES = {"primnorm": "primnorm", "numpy": "bench.formulas"}
NORMS_AND_POOLS, LAYOUTS, MATMULS = "norms and pools", "layout changes", "matmuls"


class Ops:
    """`seconds` adds up the time spent in each kind of operation. Matmuls are always NumPy's."""

    def __init__(self, library: str) -> None:
        self.library = module = importlib.import_module(LIBRARIES[library])
        self.seconds: dict[str, float] = defaultdict(float)
        self.fuse: Callable[[Any], Any] = getattr(module, "fuse", lambda function: function)
        self.max_pool = self._timed(module.max_pool, NORMS_AND_POOLS)
        self.adaptive_avg_pool = self._timed(module.adaptive_avg_pool, NORMS_AND_POOLS)
        self.reorder = self._timed(module.reorder, LAYOUTS)
        self.transpose = self._timed(module.transpose, LAYOUTS)
        self.matmul = self._timed(np.matmul, MATMULS)

    def fuse_norm(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`fuse`, for a function around a norm."""
        return self._timed(self.fuse(function), NORMS_AND_POOLS)

    def _timed(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[kind] += time.perf_counter() - start
            return result

        return timed

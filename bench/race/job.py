"""A call that is ready to be timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.race.onednn import Array

SAMPLE_SIZE = 2**16


class Job(NamedTuple):
    """`run` is timed. It returns the main result, alone or first in a tuple, or None."""

    run: Callable[[], Any]
    as_array: Callable[[Any], Array] = np.asarray  # that result, in the workload's layout
    impl: str = ""  # the kernel's name, if the library tells

    def sample(self) -> Array | None:
        """Run once, and return the same elements of the result for every contender."""
        result = self.run()
        if result is None:
            return None
        flat = self.as_array(result[0] if isinstance(result, tuple) else result).reshape(-1)
        if flat.size > SAMPLE_SIZE:
            flat = flat[np.random.default_rng(0).integers(flat.size, size=SAMPLE_SIZE)]
        return flat.astype(np.float64)

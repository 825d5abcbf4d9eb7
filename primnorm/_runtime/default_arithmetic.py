"""Shields our work on floats in Python and NumPy from the host's floating-point modes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from primnorm._runtime import float_modes, jit

_LEAST_NORMAL, _HALF_A_STEP = sys.float_info.min, sys.float_info.epsilon / 4


def has_default_modes() -> bool:
    """Whether this thread rounds floats to the nearest, and keeps subnormals."""
    return 1 + _HALF_A_STEP == 1 - _HALF_A_STEP and _LEAST_NORMAL / 2 > 0


class DefaultArithmetic:
    """A context for our own work on floats in Python and NumPy.

    Within it, neither the host's floating-point modes nor its `np.errstate` have a say.
    """

    def __enter__(self) -> None:
        self._errors, self._hosts_modes = np.errstate(all="ignore"), None
        if not has_default_modes():
            self._hosts_modes = self._switch(False, 0)
        self._errors.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._errors.__exit__(*exception)
        if self._hosts_modes is not None:
            self._switch(True, self._hosts_modes)

    @staticmethod
    def _switch(restores: bool, hosts_modes: int) -> Any:
        switch = float_modes.switch_modes
        return jit.runtime_code(switch).without_gil(switch)(restores, hosts_modes)

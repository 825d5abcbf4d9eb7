"""Regression tracking passes an unchanged kernel and catches a deliberately slowed one."""

import pytest

from bench import regression

LINE = "layer_norm 1024x1024 ab float32"


def test_slowed_kernel_is_caught(workers, timed):
    ours, slowed, copy = map(workers, ("primnorm", "primnorm_slowed", "copy"))
    for worker in ours, slowed, copy:
        worker.enter(LINE)
    baseline = regression.Baseline({LINE: regression.measure(ours, copy)})
    unchanged, doubled = regression.measure(ours, copy), regression.measure(slowed, copy)
    if timed:
        baseline.check(LINE, unchanged, ours, copy)
        with pytest.raises(AssertionError, match="regression"):
            baseline.check(LINE, doubled, slowed, copy)

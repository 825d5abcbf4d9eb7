"""Regression tracking passes an unchanged kernel and catches a deliberately slowed one."""

import subprocess
import sys
from pathlib import Path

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


def test_a_baseline_is_refused_where_it_would_compare_nothing():
    command = [sys.executable, "-m", "pytest", "bench/test_scaling.py", "--baseline=baseline.json"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert run.returncode and "--benchmark-compare-fail" in run.stderr

"""Regression tracking passes an unchanged kernel and catches a deliberately slowed one."""

import os
import re
import subprocess
import sys
from functools import partial

import pytest

from bench import regression
from bench.markdown import ROOT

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
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode and "--benchmark-compare-fail" in run.stderr


def test_the_guide_to_tracking_catches_a_slower_function(tmp_path):
    guide = (ROOT / "docs/guides/tracking.md").read_text(encoding="utf-8")
    source, commands = re.findall(r"```\w+\n(.*?)```", guide, flags=re.DOTALL)
    save, compare = ([sys.executable, "-m", *line.split()] for line in commands.splitlines())
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = partial(subprocess.run, capture_output=True, text=True, cwd=tmp_path, env=environment)
    (tmp_path / "test_speed.py").write_text(source)
    run(save, check=True)
    (tmp_path / "test_speed.py").write_text(source.replace("volume, 1,", "volume, 9,"))
    slower = run(compare)
    assert slower.returncode and "Performance has regressed" in slower.stdout + slower.stderr

"""Where primnorm promises a margin over PyTorch. Both sides allocate their result."""

import pytest

from bench.race import contenders, scoreboard

pytestmark = pytest.mark.skipif(not contenders.installed(["torch"]), reason="needs PyTorch")


@pytest.fixture
def assert_speedup(workers, target):
    def check(line, bound):
        field = {name: workers(name) for name in ("torch", "primnorm_new")}
        row = scoreboard.race(line, field, target.turns(15))
        assert not row["faults"]
        target.at_least(bound, row["speedup"], f"speedup over PyTorch, {line}")

    return check


@pytest.mark.parametrize(
    "line",
    [
        "group_norm 2x320x64x64 nchw float32 g=32 post=silu",
        "group_norm 2x320x64x64 nhwc float32 g=32 post=silu",
        "layer_norm 1024x1024 ab float32 post=gelu",
    ],
)
def test_fused_activation_beats_two_calls(line, assert_speedup):
    assert_speedup(line, 1.3)


@pytest.mark.parametrize("line", ["layer_norm 1x768 ab float32", "rms_norm 1x4096 ab float32"])
def test_single_row_with_checks_and_allocation(line, assert_speedup):
    assert_speedup(line, 1)

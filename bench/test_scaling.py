"""Time follows the amount of data, and shrinks with a second thread."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from bench.machine import usable_cores
from bench.race.worker import Worker

# One unit of batch is 0.8 MB of input.
KERNELS = [
    "layer_norm {rows}x1024 ab float32",
    "batch_norm {batch}x64x56x56 nhwc float32",
    "batch_norm_train {batch}x64x56x56 nchw float32",
    "max_pool {batch}x64x56x56 nhwc float32 k=3 s=2 p=1",
    "reorder {batch}x64x56x56 nchw float32 to=nhwc",
]


def sized(kernel: str, batch: int) -> str:
    return kernel.format(batch=batch, rows=batch * 196)


def set_threads(count: int) -> None:
    import primnorm as pn

    pn.set_num_threads(count)


@pytest.fixture(scope="class")
def pair() -> Iterator[tuple[Worker, Worker]]:
    with Worker() as first, Worker() as second:
        yield first, second


class TestSize:
    @pytest.mark.parametrize("kernel", KERNELS)
    def test_ten_times_the_data_beyond_the_cache(self, kernel, pair, target):
        small, large = pair
        small.enter(sized(kernel, 128))
        large.enter(sized(kernel, 1280))
        seconds = target.interleave({"small": small.turn, "large": large.turn})
        label = f"time for 10x the data, {sized(kernel, 128)}"
        target.at_most(11, seconds["large"] / seconds["small"], label)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
class TestThreads:
    @pytest.mark.parametrize("kernel", KERNELS)
    def test_two_threads_in_the_cache(self, kernel, pair, target):
        line = sized(kernel, 4)
        for threads, worker in enumerate(pair, 1):
            worker.call(set_threads, threads)
            worker.enter(line)
        seconds = target.interleave({"one": pair[0].turn, "two": pair[1].turn}, 15)
        target.at_least(1.6, seconds["one"] / seconds["two"], f"speedup from 2 threads, {line}")

"""What a call costs beside its kernel: parsing, planning, prefetching and page faults."""

import mmap
import resource
import statistics
import timeit

import numpy as np
import pytest

import primnorm as pn

TINY_CALLS = [
    "layer_norm(rows, w, b, eps=1e-6)",
    "layer_norm(rows, w, b, return_stats=True)",
    "rms_norm(rows, w, eps=1e-6, post_ops='relu')",
    "add_rms_norm(rows, rows, w, eps=1e-6)",
    "batch_norm(image, weight=w, bias=b, mean=b, var=w, layout='nhwc', post_ops='relu')",
    "batch_norm(image, weight=w, bias=b, layout='nhwc')",
    "group_norm(image, 2, w, b, layout='nhwc', post_ops=steps)",
    "softmax(rows, axis=-1, scale=0.5)",
    "apply(rows, steps, dtype='float16')",
    "max_pool(image, 3, stride=2, padding=1, layout='nhwc')",
    "avg_pool(image, (2, 2), layout='nhwc')",
    "adaptive_avg_pool(image, 1, layout='nhwc')",
    "reorder(image, 'nhwc', 'nchw', dtype=np.float16)",
    "cast(rows, np.float16, saturate=True)",
    "quantize(rows, 0.05, dtype='int8')",
    "dynamic_quantize(rows, axis=0)",
]


def test_tiny_calls(target):
    rng = np.random.default_rng(0)
    names = {"np": np, "pn": pn, "w": np.ones(8, "f4"), "b": np.zeros(8, "f4")}
    names["rows"], names["image"] = (rng.random(s, "f4") for s in [(2, 8), (1, 2, 2, 8)])
    names["steps"] = [pn.post.add(names["b"]), pn.post.relu(0.1)]
    statements = ["np.add(w, b)", *(f"pn.{call}" for call in TINY_CALLS)]
    timers = {code: timeit.Timer(code, globals=names) for code in statements}
    for timer in timers.values():
        timer.timeit(2)
    turns = {code: lambda timer=timer: timer.timeit(2000) for code, timer in timers.items()}
    seconds = target.interleave(turns, 21)
    ratios = {code: seconds[code] / seconds[statements[0]] for code in statements[1:]}
    with target.together():
        target.at_most(3, statistics.median(ratios.values()), "tiny calls over np.add, median")
        for code, ratio in ratios.items():
            target.at_most(4.5, ratio, f"{code} over np.add")


def before_other_memory(shape, is_touched):
    """An array that ends where a megabyte of other memory starts."""
    size = 4 * int(np.prod(shape))
    room = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + (1 << 20)), np.uint8)
    if is_touched:
        memory[room:] = 1
    x = memory[room - size : room].view("f4").reshape(shape)
    x[...] = np.random.default_rng(0).random(shape)
    return x


@pytest.mark.parametrize(
    ("function", "shape", "options"),
    [
        (pn.layer_norm, (8, 768), {}),
        (pn.softmax, (8, 768), {}),
        (pn.batch_norm, (1, 7, 7, 256), {"layout": "nhwc"}),
        (pn.max_pool, (40, 160), {"kernel": 15, "stride": 1, "layout": "hw"}),
        (pn.transpose, (64, 96), {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_untouched_memory_after_the_input(function, shape, options, target):
    def turn(x, out):
        return lambda: timeit.timeit(lambda: function(x, out=out, **options), number=300)

    arrays = {is_touched: before_other_memory(shape, is_touched) for is_touched in (False, True)}
    out = function(arrays[True], **options)
    seconds = target.interleave({key: turn(x, out) for key, x in arrays.items()}, 31)
    label = f"{function.__name__} before untouched memory over touched"
    target.at_most(1.1, seconds[False] / seconds[True], label)


@pytest.mark.parametrize(
    ("function", "shape", "options"),
    [
        (pn.softmax, (4, 151_936), {}),
        (pn.group_norm, (8, 32, 32, 320), {"groups": 32, "layout": "nhwc"}),
        (pn.avg_pool, (720, 1280, 3), {"kernel": 15, "stride": 1, "layout": "hwc"}),
        (pn.transpose, (1024, 1024), {"dtype": "float16"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_warm_call_causes_no_page_fault(function, shape, options, target):
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        function(x, out=out, **options)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    x = np.random.default_rng(0).random(shape, "f4")
    out = function(x, **options)
    warm = [faults() for _ in range(target.turns(200) * 2)][target.turns(200) :]
    target.at_most(0, sum(warm), f"page faults in 200 warm calls of {function.__name__}")

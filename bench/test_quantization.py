"""Computed scales and GGUF, beside given scales, NumPy and the `gguf` package."""

import sys
from functools import partial

import numpy as np
import pytest

import primnorm as pn
import primnorm.gguf
from bench import machine
from bench.race.worker import Worker
from bench.test_memory import peak_mb
from primnorm._gguf.formats import BLOCK_FORMATS

gguf, llama_cpp = (pytest.importorskip(name) for name in ("gguf", "bench.llama_cpp"))

WRITTEN = [name for name, each in BLOCK_FORMATS.items() if each.rule]
SEARCHED = [name for name, each in BLOCK_FORMATS.items() if each.search]

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.is_installed(), reason="needs GGML_LIB")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def matrix(timed):
    return normal(4096 if timed else 64, 4096)


@pytest.mark.parametrize("name", WRITTEN)
def test_writing_gguf(name, matrix, target):
    qtype = gguf.GGMLQuantizationType[name]
    ours, theirs = (partial(module.quantize, matrix, qtype) for module in (primnorm.gguf, gguf))
    assert np.array_equal(ours(), theirs())
    target.at_least(10, target.speedup(ours, theirs, 3), f"writing {name}, speedup over gguf")


@pytest.fixture(scope="module")
def gpt2(timed):
    """Matrices with a row for each output. Rows are sampled, since llama.cpp takes long."""
    hub = pytest.importorskip("bench.models.hub")
    weights = {k: w for k, w in hub.read_weights("openai-community/gpt2").items() if w.ndim == 2}
    matrices = [w if name in ("wte.weight", "wpe.weight") else w.T for name, w in weights.items()]
    return [np.ascontiguousarray(w[:: len(w) // 128]) for w in matrices[:: 1 if timed else 12]]


def importance_for(x):
    """Mean squares of activations span decades."""
    return np.exp(2 * normal(x.shape[1]))


@needs_llama_cpp
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("name", SEARCHED)
def test_searching_loses_no_more_than_llama_cpp(name, is_weighted, gpt2, target):
    ratios = []
    for x in gpt2:
        importance = importance_for(x) if is_weighted else None
        both = (
            quantize(x, name, importance=importance)
            for quantize in (primnorm.gguf.quantize, llama_cpp.quantize)
        )
        ours, theirs = (llama_cpp.squared_error(x, data, name, importance) for data in both)
        ratios.append(ours / theirs)
    assert max(ratios) <= 1.005
    label = f"{name}{' with importance' * is_weighted}, median {np.median(ratios):.2f}"
    target.at_most(1.005, max(ratios), f"squared error over llama.cpp's, {label}, worst")


@needs_llama_cpp
@pytest.mark.parametrize("name", SEARCHED)
def test_searching_beats_llama_cpp(name, matrix, target):
    x, threads = matrix[:512], pn.get_num_threads()

    def ours(importance, count):
        pn.set_num_threads(count)
        primnorm.gguf.quantize(x, name, importance=importance)

    with target.together():
        for importance in None, importance_for(x):
            label = name + " with importance" * (importance is not None)
            ratio = target.speedup(
                partial(ours, importance, 1), partial(llama_cpp.quantize, x, name, importance), 3
            )
            target.at_least(
                2 if name == "Q3_K" else 4,
                ratio,
                f"writing {label}, one core, speedup over llama.cpp",
            )
        if machine.usable_cores() > 1:
            ratio = target.speedup(partial(ours, None, 1), partial(ours, None, 2), 9)
            target.at_most(0.6, ratio, f"writing {name}, two threads' time over one's")
    pn.set_num_threads(threads)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_reading_gguf(name, matrix, target):
    qtype = gguf.GGMLQuantizationType[name]
    shape = gguf.quant_shape_to_byte_shape(matrix.shape, qtype)
    # Bytes under 64 make finite scales, and those from 16 keep the products normal.
    data = np.random.default_rng(0).integers(16, 64, shape, np.uint8)
    ours, theirs = (partial(module.dequantize, data, qtype) for module in (primnorm.gguf, gguf))
    assert np.array_equal(ours(), theirs())
    target.at_least(8, target.speedup(ours, theirs, 3), f"reading {name}, speedup over gguf")


@pytest.mark.parametrize("cells", [{"axis": 0}, {"block_size": 32}], ids=str)
def test_finding_scales_costs_little(cells, matrix, target):
    dynamic = partial(pn.dynamic_quantize, matrix, **cells)
    given = partial(pn.quantize, matrix, pn.calibrate(matrix, **cells))
    assert np.array_equal(dynamic()[0], given())
    target.at_most(1.5, target.speedup(given, dynamic), f"dynamic_quantize over quantize, {cells}")


def test_one_row_beats_numpy(target):
    x = normal(1, 576)

    def formula():
        scale = np.abs(x).max(-1, keepdims=True) / 127
        return np.rint(x / scale).astype(np.int8), scale

    ours = partial(pn.dynamic_quantize, x, axis=0)
    assert np.array_equal(ours()[0], formula()[0])
    target.at_least(1, target.speedup(ours, formula), "dynamic_quantize 1x576, speedup over NumPy")


def test_a_dynamic_norm_beats_its_two_calls(target):
    x, weight = normal(8192 if target.timed else 64, 4096), normal(4096)
    fused = partial(pn.rms_norm, x, weight, dst_quant="dynamic", dtype=np.int8)

    def two_calls():
        return pn.dynamic_quantize(pn.rms_norm(x, weight), axis=0)

    assert np.array_equal(fused()[0], two_calls()[0])
    target.at_least(1.2, target.speedup(fused, two_calls), "rms_norm to int8, over two calls")


# Each has the dtype and width of `out` for 4096 columns, and the bytes of scales for a row.
CALLS = {
    "dynamic_quantize, one scale": (pn.dynamic_quantize, np.int8, 4096, 0),
    "dynamic_quantize, rows": (partial(pn.dynamic_quantize, axis=0), np.int8, 4096, 4),
    "dynamic_quantize, columns": (partial(pn.dynamic_quantize, axis=1), np.int8, 4096, 0),
    "dynamic_quantize, blocks": (partial(pn.dynamic_quantize, block_size=32), np.int8, 4096, 512),
    "fake_quantize": (partial(pn.fake_quantize, quant=pn.Quant(0.1)), np.float32, 4096, 0),
    "rms_norm": (partial(pn.rms_norm, dst_quant="dynamic"), np.int8, 4096, 4),
    "gguf.quantize, Q4_K": (partial(primnorm.gguf.quantize, qtype="Q4_K"), np.uint8, 2304, 0),
    "gguf.quantize": (partial(primnorm.gguf.quantize, qtype="Q4_0"), np.uint8, 2304, 0),
}


def extra_mb(name, rows):
    function, dtype, width, scale_bytes = CALLS[name]
    x, out = np.ones((rows, 4096), np.float32), np.ones((rows, width), dtype)
    function(x[: rows // 2], out=out[: rows // 2])
    pn.free_memory()
    return peak_mb(partial(function, x, out=out)) - rows * scale_bytes / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
@pytest.mark.parametrize("name", CALLS)
def test_extra_memory(name, target):
    with Worker() as worker:
        extra = worker.call(extra_mb, name, 25_000 if target.timed else 100)
    target.at_most(32, extra, f"extra MB besides the scales, {name} of 400 MB")

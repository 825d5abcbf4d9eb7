"""`primnorm.dask`, beside the same calls on arrays in memory."""

import inspect
import pickle

import numpy as np
import pytest

import primnorm as pn
from primnorm._runtime.threads import serial
from tests.safety.isolation import python
from tests.support import F32, F64, I8, assert_same, need, random_pool, sample, slow_but_for

dask, da, pnd = need("dask"), need("dask.array"), need("primnorm.dask")
SHAPE = 3, 6, 5, 7
CHUNKINGS = {
    "whole": -1,
    "samples": (1, -1, -1, -1),
    "groups": (2, (2, 4), -1, -1),
    "ragged": ((2, 1), (1, 0, 4, 1), (2, 3), (1, 6)),
}
NORMS = {
    "layer_norm": ({"axis": (3, 1)}, (6, 7)),
    "rms_norm": ({}, (7,)),
    "batch_norm": ({}, (6,)),
    "instance_norm": ({}, (6,)),
    "group_norm": ({"groups": 3}, (6,)),
}


def random_chunks(rng, shape, most=3):
    cuts = (np.unique([0, size, *rng.integers(0, size, most - 1)]) for size in shape)
    return tuple(tuple(np.diff(each).tolist()) for each in cuts)


def assert_matches(lazy, expected, tolerance):
    """Also checks what the array claims of itself, for every chunk."""
    if isinstance(expected, pn.Stats):
        for stats in (lazy, computed := lazy.compute()):
            assert (stats.count, stats.fixed) == (expected.count, expected.fixed)
            assert (stats.mean is None) == (expected.mean is None)
        assert type(computed) is pn.Stats
        np.testing.assert_allclose(computed.var, expected.var, 1e-5, strict=True)
        if expected.mean is not None:
            assert_matches(lazy.mean, expected.mean, 1e-5)
        return
    if isinstance(expected, pn.Quant):
        computed = pickle.loads(pickle.dumps(lazy)).compute()
        assert (computed.axis, computed.block_size) == (expected.axis, expected.block_size)
        np.testing.assert_array_equal(computed.zero_point, expected.zero_point, strict=True)
        return assert_matches(lazy.scale, expected.scale, tolerance)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    got, keys = lazy.compute(), list(dask.core.flatten(lazy.__dask_keys__()))
    chunks = dask.get(dict(lazy.__dask_graph__()), keys)
    for chunk, place in zip(chunks, da.core.slices_from_chunks(lazy.chunks), strict=True):
        assert (chunk.shape, chunk.dtype) == (expected[place].shape, expected.dtype)
    if tolerance:
        np.testing.assert_allclose(got, expected, tolerance, tolerance)
    else:
        assert_same(np.asarray(got), expected)


def check(name, x, chunks, *args, tolerance=1e-5, **options):
    expected = getattr(pn, name)(x, *args, **options)
    lazy = getattr(pnd, name)(da.from_array(x, chunks), *args, **options)
    pairs = zip(lazy, expected, strict=True) if type(expected) is tuple else [(lazy, expected)]
    for pair in pairs:
        assert_matches(*pair, tolerance)


def never_computed(shape=SHAPE, chunks=2):
    def fail(chunk):
        raise AssertionError("computed")

    return da.empty(shape, chunks=chunks).map_blocks(fail, meta=np.empty((0,) * len(shape), F32))


@pytest.mark.parametrize("name", pnd.__all__)
def test_same_arguments_but_out(name):
    ours, core = (inspect.signature(getattr(m, name)).parameters.values() for m in (pnd, pn))
    described = [(p.name, p.kind, p.default) for p in core if p.name != "out"]
    assert [(p.name, p.kind, p.default) for p in ours] == described


@pytest.mark.parametrize("name", NORMS)
def test_norms(rng, name):
    options, shape = NORMS[name]
    x, options = sample(rng, SHAPE), options | {n: sample(rng, shape) for n in ("weight", "bias")}
    for chunks in CHUNKINGS.values():
        check(name, x, chunks, **options)
    check(name, x, CHUNKINGS["ragged"], return_stats=True, **options)
    stats = getattr(pn, name)(x, return_stats=True, **options)[1]
    given = {"var": 2 * stats.var} | ({} if stats.mean is None else {"mean": stats.mean + 1})
    check(name, x, CHUNKINGS["ragged"], return_stats=True, **given, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "shape"), [("cwn", (6, 5, 3)), ("hwc", (4, 5, 6)), ("hw", (4, 5))]
)
@pytest.mark.parametrize("name", ["batch_norm", "group_norm"])
def test_layouts(rng, name, layout, shape):
    channels = 6 if "c" in layout else 1
    options = {"groups": max(channels // 3, 1)} if name == "group_norm" else {}
    weight = sample(rng, channels)
    check(name, sample(rng, shape), 2, weight=weight, layout=layout, return_stats=True, **options)


@pytest.mark.slow
def test_quantized_norm_with_operands(rng):
    steps = [pn.post.add(sample(rng, (6, 1, 7))), "relu", pn.post.where(rng.random(SHAPE) < 0.8, 2)]
    src = pn.Quant(rng.uniform(1, 2, (7, 6)), rng.integers(-5, 5, (7, 6)), axis="wc")
    dst = pn.Quant(rng.uniform(1, 2, 3), axis=0)
    options = {"post_ops": steps, "src_quant": src, "dst_quant": dst, "dtype": F32}
    check("batch_norm", sample(rng, SHAPE, I8), CHUNKINGS["ragged"], **options)


def test_large_mean_and_constant_data(rng):
    check("batch_norm", sample(rng, SHAPE) + np.float32(1e6), CHUNKINGS["ragged"])
    x, bias = da.full(SHAPE, 0.1, dtype=F32, chunks=(2, 5, 3, 4)), sample(rng, 6)
    y = pnd.group_norm(x, 2, bias + 1, bias).compute()
    assert_same(y, np.broadcast_to(bias[:, None, None], SHAPE))


@pytest.mark.slow
def test_float64_result_has_float64_statistics(rng):
    check("layer_norm", sample(rng, (4, 50)), 20, dtype=F64, tolerance=1e-10)


@pytest.mark.parametrize("axis", [None, (0, 2, 3)])
def test_moments(rng, axis):
    check("moments", sample(rng, SHAPE), (2, 4, 1, 1), axis)


def test_lazy_statistics_as_constants(rng):
    x = da.from_array(sample(rng, SHAPE), CHUNKINGS["ragged"])
    stats = pickle.loads(pickle.dumps(pnd.moments(x, (0, 2, 3))))
    y = pnd.batch_norm(x, mean=stats.mean, var=stats.var, weight=da.ones(6, chunks=4, dtype=F32))
    assert_matches(y, pn.batch_norm(x.compute()), 1e-5)
    with pytest.raises(TypeError, match="compute"):
        stats.update_running(np.zeros(6), np.ones(6))


@pytest.mark.parametrize("shape", [(0, 6, 4), (2, 0, 4), (2, 6, 0)])
def test_empty(shape):
    x = np.empty(shape, F32)
    check("moments", x, 2, (0, 2))
    check("batch_norm", x, 2, return_stats=True)
    check("group_norm", x, 2, 3, return_stats=True)
    check("group_norm", x, -1, 3)


def test_chunks_smaller_than_a_window(rng):
    x = sample(rng, (1, 2, 7, 8))
    check("max_pool", x, (1, 2, 1, 2), 3, 2, 1, ceil_mode=True, return_indices=True, tolerance=0)
    check("avg_pool", x, (1, 2, 1, 2), 3, 2, 1, ceil_mode=True)
    check("avg_pool", x, (1, 2, 1, 2), 3, 2, "same")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("layout", ["nhwc", "ncw"])
def test_random_pools(rng, kind, layout):
    for number in range(12):
        case = random_pool(rng, kind, layout, stride=2)
        x = case.place(sample(rng, case.shape).round())  # with ties
        options = {("return_indices", "return_taps")[number % 2]: True} if kind == "max" else {}
        chunks = random_chunks(rng, x.shape)
        check(case.name, x, chunks, layout=layout, **case.geometry, **options)


@pytest.mark.slow
def test_quantized_pool_with_operands(rng):
    options = {
        "src_quant": pn.Quant(rng.uniform(1, 2, 6), 3, axis="c"),
        "dst_quant": pn.Quant(rng.uniform(1, 2, 5), axis="h"),
        "post_ops": pn.post.mul(sample(rng, (5, 4))),
    }
    x = sample(rng, SHAPE, I8)
    check("max_pool", x, 2, 3, (1, 2), "same", dtype=I8, tolerance=0, **options)


def test_conversions(rng):
    x, chunks = sample(rng, SHAPE), CHUNKINGS["ragged"]
    scale, zero_point = rng.uniform(0.01, 0.1, (7, 6)), rng.integers(99, 150, (7, 6), np.uint8)
    check("cast", x, chunks, "bfloat16", tolerance=0)
    check("cast", np.array(2.5, F32), (), "bfloat16", tolerance=0)
    check("quantize", x, chunks, scale, zero_point, axis=(-1, 1), tolerance=0)
    check("dequantize", sample(rng, SHAPE, I8), chunks, [0.5], 3, tolerance=0)
    lazy = da.from_array(x, 4)
    y = pnd.quantize(lazy, abs(lazy).max() / 127)
    assert_matches(y, pn.quantize(x, abs(x).max() / 127), 0)


@pytest.mark.slow
def test_other_pools_over_axes_with_missing_values(rng):
    x = sample(rng, (2, 9, 3, 2, 8, 3))
    window = {"kernel": (3, 2), "stride": 2, "padding": (1, 0), "axes": (4, 1)}
    check("min_pool", x, 2, **window, return_indices=True, tolerance=0)
    check("lp_pool", x, 2, 2, **window)
    x[rng.random(x.shape) < 0.5] = np.nan
    check("avg_pool", x, 2, **window, skip_nan=True)
    stats = pnd.moments(da.from_array(x, 2), (1, 4), skip_nan=True).compute()
    assert_same(stats.count, (x == x).sum((1, 4)))
    np.testing.assert_allclose(stats.var, np.nanvar(x.astype(F64), (1, 4)), 1e-9)


@pytest.mark.parametrize("mode", slow_but_for(["wrap"], ["edge", "reflect", "symmetric", "wrap"]))
def test_padding_modes_and_variance(rng, mode):
    x = np.where(rng.random((9, 14)) < 0.2, np.nan, sample(rng, (9, 14)))
    for padding in 1, "same", [(20, 0), (3, 4)]:
        window = {"stride": (1, 2), "padding": padding, "padding_mode": mode, "layout": "hw"}
        gaps = {"skip_nan": True, "min_count": 7}
        check("var_pool", x, random_chunks(rng, x.shape), 3, **window, **gaps, return_mean=True)
        check("max_pool", x, -1, 3, **window, **gaps, tolerance=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"method": "nearest"},
                {"method": "lanczos"},
                {"method": "cubic", "antialias": False},
                {"method": "cubic", "antialias": False, "align_corners": True},
            )
        ),
    ],
    ids=str,
)
def test_resize(rng, options):
    x = sample(rng, (12, 25, 3))
    for size in (5, 60), (12, 1), (31, 25), (6, 7):
        for chunks in random_chunks(rng, x.shape), (1, 25, 3), (12, 2, 3):
            check("resize", x, chunks, size, layout="hwc", **options)
    step = pn.post.mul(sample(rng, (40, 3)))
    check(
        "resize",
        sample(rng, x.shape, I8),
        4,
        (40, 7),
        axes=(1, 0),
        post_ops=step,
        **options,
        tolerance=1e-4,
    )


@pytest.mark.slow
def test_softmax_and_apply(rng):
    x, chunks = sample(rng, SHAPE), CHUNKINGS["ragged"]
    check("softmax", x, chunks, 1, scale=0.5, mask=rng.random((6, 1, 7)) < 0.8)
    check("softmax", x, CHUNKINGS["groups"], mask=sample(rng, (3, 1, 1, 7)))
    step = pn.post.custom(lambda t, v: t * t + v, sample(rng, (5, 7)))
    check("apply", x, chunks, ["relu", step])
    quant = pn.Quant(rng.uniform(1, 2, (1, 6, 1, 1)))
    check("apply", sample(rng, SHAPE, I8), chunks, "relu", src_quant=quant)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": (3, 1)},
        {"axis": 0, "symmetric": False, "dtype": "uint8"},
        {"block_size": 3, "dtype": "int4"},
        {"axis": (1, 3), "block_size": (4, 2), "symmetric": False, "scale_dtype": "float16"},
    ],
)
def test_dynamic_quantize_and_back(rng, options):
    x, chunks = sample(rng, SHAPE), CHUNKINGS["ragged"]
    x[0, 0, 0, :2] = np.nan, np.inf
    check("dynamic_quantize", x, chunks, **options, tolerance=0)
    q, quant = pn.dynamic_quantize(x, **options)
    check("dequantize", q, chunks, quant, tolerance=0)
    lazy = pnd.dequantize(*pnd.dynamic_quantize(da.from_array(x, chunks), **options))
    assert_matches(lazy, pn.dequantize(q, quant), 0)


@pytest.mark.slow
def test_full_range_and_a_quant_with_a_type(rng):
    x = rng.integers(-3, 4, (6, 5, 7)).astype(F32)
    for axis in None, 1:
        q, quant = pnd.dynamic_quantize(da.from_array(x, 2), "int4", axis=axis, full_range=True)
        expected, known = pn.dynamic_quantize(x, "int4", axis=axis, full_range=True)
        assert quant.compute() == known and quant.compute().dtype == "int4"
        assert_same(q.compute(), expected)
        assert_same(
            pnd.quantize(da.from_array(2 * x, 2), quant).compute(), pn.quantize(2 * x, known)
        )


@pytest.mark.slow
def test_a_norm_that_finds_its_scales(rng):
    x, options = sample(rng, SHAPE), {"dst_quant": "dynamic", "dtype": I8, "return_stats": True}
    q, stats, quant = pnd.rms_norm(da.from_array(x, 4), **options)
    expected = pn.rms_norm(x, **options)
    assert abs(q.compute().astype(int) - expected[0]).max() <= 1
    assert_matches(stats, expected[1], 1e-5)
    assert_matches(quant, expected[2], 1e-5)


def test_graphs_are_lazy_and_named_by_their_arguments():
    x = never_computed((4096, 64, 512, 512), (1024, 64, 256, 512))

    def name(eps=0.1, operand=1.0, padding=1):
        y, _ = pnd.group_norm(x, 8, eps=eps, post_ops=pn.post.add(operand), return_stats=True)
        return pnd.quantize(pnd.max_pool(y, 3, 2, padding), x.max()).name

    assert len({name(), name(), name(eps=0.2), name(operand=2.0), name(padding=0)}) == 4


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: pnd.layer_norm(x, np.ones(3)), "weight"),
        (lambda x: pnd.layer_norm(x, axis=4), "axis"),
        (lambda x: pnd.layer_norm(x, out=x), "out"),
        (lambda x: pnd.batch_norm(x, layout="nCw7c"), "no blocks"),
        (lambda x: pnd.batch_norm(x, mean=np.ones(6), var=-np.ones(6)), "var"),
        (lambda x: pnd.batch_norm(x, bias=x[0, 0, 0]), "bias"),
        (lambda x: pnd.group_norm(x, 4), "groups"),
        (lambda x: pnd.moments(x[x > 0]), "compute_chunk_sizes"),
        (lambda x: pnd.moments(da.ma.masked_less(x, 0)), "masked"),
        (lambda x: pnd.max_pool(x, 6), "no window"),
        (lambda x: pnd.avg_pool(x, 2, post_ops=pn.post.add(np.ones(7))), "broadcast"),
        (lambda x: pnd.cast(x, "complex64"), "dtype"),
        (lambda x: pnd.quantize(x, np.ones(4), axis=1), "scale"),
    ],
)
def test_errors_come_when_the_graph_is_built(call, named):
    with pytest.raises((TypeError, ValueError), match=named):
        call(never_computed())


def test_tasks_are_serial_and_the_process_is_not():
    from primnorm.dask._chunks import map_chunks

    def report(chunk):
        return np.full(chunk.shape, serial.get())

    assert map_chunks(report, da.ones(4, chunks=2), {}, bool).compute(scheduler="sync").all()
    assert not serial.get()


@pytest.mark.slow
def test_cluster_of_two_processes(rng):
    distributed = need("distributed")
    x, weight = sample(rng, (4, 6, 256, 256)), sample(rng, 6)

    def pipeline(module, x):
        y, stats = module.batch_norm(x, weight=weight, post_ops="relu", return_stats=True)
        return module.cast(module.max_pool(y, 3, 2, 1), "bfloat16"), stats

    expected, expected_stats = pipeline(pn, x)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(pn.set_num_threads, 2)
        y, stats = dask.compute(*pipeline(pnd, da.from_array(x, (2, 6, 129, 256))))
        layers = client.run(lambda: pn.show_config("dicts")["threading_layer"])
    assert list(layers.values()) == ["not started"] * 2
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(y.astype(F32), expected.astype(F32), 2**-7, 1e-5)
    np.testing.assert_allclose(stats.var, expected_stats.var, 1e-5)


def test_persisted_scales_and_statistics(rng):
    lazy = da.from_array(x := sample(rng, SHAPE), CHUNKINGS["groups"])
    q, quant = dask.persist(*pnd.dynamic_quantize(lazy, axis=1, symmetric=False))
    expected = pn.dequantize(*pn.dynamic_quantize(x, axis=1, symmetric=False))
    assert_matches(pnd.dequantize(q, quant), expected, 0)
    stats = pnd.moments(lazy, (0, 2, 3)).persist()
    assert_matches(stats, pn.moments(x, (0, 2, 3)), 1e-5)
    assert_matches(pnd.batch_norm(lazy, mean=stats.mean, var=stats.var), pn.batch_norm(x), 1e-5)


@pytest.mark.slow
def test_the_same_with_query_planning():
    """Dask reads the setting on import. Its arrays then lack masks and boolean indices."""
    chosen = "not (query_planning or cluster or errors_come or hold_up)"
    options = "-q", "-p", "no:cacheprovider", "-k", chosen
    files = __file__, __file__.replace("_module.py", "_graphs.py")
    printed = python("-m", "pytest", *files, *options, DASK_ARRAY__QUERY_PLANNING=True)
    assert "skipped" not in printed

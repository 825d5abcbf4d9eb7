"""What a graph promises besides values: its chunks, laziness, and few chunks in memory at once."""

import itertools
import weakref

import numpy as np
import pytest

import primnorm as pn
from tests.support import F32, I8, assert_same, need, sample
from tests.test_dask_module import assert_matches, check, never_computed, random_chunks

dask, da, pnd = need("dask"), need("dask.array"), need("primnorm.dask")


class Source:
    """Counts the reads of its chunks, and the most of them that were in memory at once."""

    def __init__(self, values, chunks):
        self.values, self.reads, self.most_held, self._given = values, 0, 0, []
        self.array = da.from_array(self, chunks, name=False, meta=np.empty(0, values.dtype))

    shape = property(lambda self: self.values.shape)
    dtype = property(lambda self: self.values.dtype)
    ndim = property(lambda self: self.values.ndim)

    def __getitem__(self, slices):
        self._given.append(weakref.ref(chunk := self.values[slices].copy()))
        self.reads += 1
        self.most_held = max(self.most_held, sum(each() is not None for each in self._given))
        return chunk


def is_regular(chunks):
    return all(len(set(sizes[:-1])) <= 1 and sizes[-1] <= sizes[0] for sizes in chunks)


SCALES = np.linspace(1, 2, 32)
OF_THE_SAME_SHAPE = {
    "avg_pool": lambda m, x: m.avg_pool(x, 31, 1, "same", axes=0),
    "wrapped": lambda m, x: m.max_pool(x, 31, 1, "same", padding_mode="wrap", axes=0),
    "trailing": lambda m, x: m.var_pool(x, 31, 1, [(30, 0)], return_mean=True, axes=0)[1],
    "scale for each cell": lambda m, x: m.max_pool(
        x, 3, 1, 1, axes=0, dst_quant=pn.Quant(np.linspace(1, 2, 1000), axis=0), dtype=I8
    ),
    "resize": lambda m, x: m.resize(x, 1000, axes=0),
    "softmax": lambda m, x: m.softmax(x),
    "quantize": lambda m, x: m.quantize(x, SCALES, block_size=32),
    "dynamic_quantize": lambda m, x: m.dynamic_quantize(x, block_size=32)[0],
}


@pytest.mark.parametrize("name", OF_THE_SAME_SHAPE)
def test_a_result_of_the_inputs_shape_has_its_chunks(rng, name):
    call, x = OF_THE_SAME_SHAPE[name], sample(rng, 1000)
    for sizes in (250,) * 4, (7, 600, 393):
        y = call(pnd, da.from_array(x, (sizes,)))
        assert y.chunks == (sizes,)
        assert_matches(y, call(pn, x), 1e-5)


def test_equal_chunks_give_equal_chunks(rng):
    x = sample(rng, 100)
    for size, stride, padding in itertools.product((1, 7, 25, 99), (1, 3), (0, 2, [(4, 4)])):
        window = {"kernel": 5, "stride": stride, "padding": padding, "ceil_mode": True, "axes": 0}
        y = pnd.avg_pool(da.from_array(x, size), **window)
        assert is_regular(y.chunks)
        assert_matches(y, pn.avg_pool(x, **window), 1e-5)
    for size, outputs in itertools.product((1, 7, 25, 99), (3, 37, 251)):
        y = pnd.resize(da.from_array(x, size), outputs, axes=0)
        assert is_regular(y.chunks)
        assert_matches(y, pn.resize(x, outputs, axes=0), 1e-5)
    assert is_regular(pnd.dynamic_quantize(da.from_array(x, 10), block_size=4)[1].scale.chunks)


@pytest.mark.parametrize("scale", [1, -10, 0])
def test_softmax_of_split_sets_with_extreme_values(scale):
    inf, nan = np.inf, np.nan
    rows = [inf, 1, 2], [-inf] * 3, [nan, 1, -inf], [-inf, -inf, 5], [1e7, 1e7 + 1, 0], [1, 2, 3]
    for mask in None, np.array([False, True, True]), np.zeros(3, bool), np.float32([-inf, 0, 1]):
        check("softmax", np.float32(rows), (4, 1), scale=scale, mask=mask)
    check("softmax", np.array([1e308, -1e308, 9e307]), 1, scale=scale)


def test_full_range_takes_the_first_largest_across_chunks(rng):
    for axis in (None, 1) * 5:
        x = rng.integers(-9, 10, (4, 5, 6)).astype(F32)
        chunks = random_chunks(rng, x.shape)
        check("dynamic_quantize", x, chunks, "int4", axis=axis, full_range=True, tolerance=0)


def by_halves(m, x):
    return m.moments(x[:3], 0).merge(m.moments(x[3:], 0))


WITH_STATISTICS = {
    "operators": lambda m, x, s: (x - s.mean) / s.std,
    "post-ops": lambda m, x, s: m.apply(x, [pn.post.sub(s.mean), pn.post.div(s.std)]),
    "custom": lambda m, x, s: m.max_pool(
        x, 3, 1, 1, axes=0, post_ops=pn.post.custom(np.minimum, s.std.max())
    ),
    "residual": lambda m, x, s: m.batch_norm(x, post_ops=pn.post.where(x > s.mean, x)),
    "merged": lambda m, x, s: (x - by_halves(m, x).mean) / by_halves(m, x).std,
    "parameters": lambda m, x, s: m.layer_norm(x, s.std, s.mean),
    "constants": lambda m, x, s: m.batch_norm(x, mean=s.mean, var=s.var),
    "eps": lambda m, x, s: m.rms_norm(x, eps=s.var.min()),
    "scales": lambda m, x, s: m.dequantize(m.quantize(x, s.std, axis=1), s.std, axis=1),
    "mask": lambda m, x, s: m.softmax(x, mask=x > s.mean, scale=1 / s.std.max()),
    "dst_quant": lambda m, x, s: m.apply(x, "relu", dst_quant=m.dynamic_quantize(x)[1]),
    "src_quant": lambda m, x, s: m.batch_norm(
        (pair := m.dynamic_quantize(x, axis=1))[0], src_quant=pair[1]
    ),
    "pool": lambda m, x, s: m.max_pool(x, 2, axes=0, dst_quant=m.dynamic_quantize(x, axis=1)[1]),
}


@pytest.mark.parametrize("name", WITH_STATISTICS)
def test_statistics_stay_lazy(rng, name):
    call, source = WITH_STATISTICS[name], Source(x := sample(rng, (8, 6)), (3, 4))
    y = call(pnd, source.array, pnd.moments(source.array, 0))
    assert not source.reads
    assert_matches(y, call(pn, x, pn.moments(x, 0)), 1e-5)


def test_merging_lazy_statistics_checks_them_at_once():
    x = never_computed()
    with pytest.raises(ValueError, match="same shape"):
        pnd.moments(x, 0).merge(pnd.moments(x, 1))


def given_its_statistics(m, x):
    stats = m.moments(x, (0, 2))
    return m.batch_norm(x, mean=stats.mean, var=stats.var)


IN_TWO_PASSES = {
    "batch_norm": lambda m, x: m.batch_norm(x),
    "instance_norm": lambda m, x: m.instance_norm(x),
    "group_norm": lambda m, x: m.group_norm(x, 2),
    "layer_norm": lambda m, x: m.layer_norm(x),
    "rms_norm": lambda m, x: m.rms_norm(x),
    "softmax": lambda m, x: m.softmax(x),
    "dynamic_quantize": lambda m, x: m.dynamic_quantize(x)[0],
    "full_range": lambda m, x: m.dynamic_quantize(x, full_range=True)[0],
    "given statistics": given_its_statistics,
    "post-ops": lambda m, x: m.apply(x, pn.post.div(m.moments(x).std)),
    "given a scale": lambda m, x: m.quantize(x, abs(x).max() / 127),
    "sliced": lambda m, x: m.batch_norm(x[:, :, 1:]),
    "pooled": lambda m, x: m.batch_norm(m.max_pool(x, 2, axes=2)),
}


@pytest.mark.parametrize("name", IN_TWO_PASSES)
def test_two_passes_read_twice_and_hold_few_chunks(rng, name):
    call, source = IN_TWO_PASSES[name], Source(x := sample(rng, (2, 4, 256)), (2, 4, 4))
    y = call(pnd, source.array).compute(scheduler="sync")
    np.testing.assert_allclose(y, call(pn, x), 1e-5, 1e-5)
    assert source.reads == 2 * 64
    assert source.most_held <= 4


def test_other_lazy_arguments_hold_up_no_chunk(rng):
    source, mask = (Source(sample(rng, (2, 256)), (2, size)) for size in (4, 8))
    y = pnd.softmax(source.array, mask=mask.array).compute(scheduler="sync")
    np.testing.assert_allclose(y, pn.softmax(source.values, mask=mask.values), 1e-5)
    assert max(source.most_held, mask.most_held) <= 4


def test_whole_sets_are_read_once(rng):
    source = Source(sample(rng, (16, 8)), (2, 8))
    dask.compute(
        pnd.layer_norm(source.array, da.ones(8), return_stats=True),
        pnd.dynamic_quantize(source.array, block_size=4),
        scheduler="sync",
    )
    assert source.reads == 8


def test_a_slice_of_the_result_reads_only_its_sets(rng):
    source = Source(sample(rng, (16, 8)), (2, 4))
    pnd.layer_norm(source.array)[:2].compute(scheduler="sync")
    assert source.reads == 2 * 2


def test_each_norm_of_a_chain_adds_one_read(rng):
    source = Source(x := sample(rng, (64, 3)), (4, 3))
    y = source.array
    for _ in range(4):
        y, x = pnd.batch_norm(y, post_ops="tanh"), pn.batch_norm(x, post_ops="tanh")
    np.testing.assert_allclose(y.compute(scheduler="sync"), x, 1e-5, 1e-5)
    assert source.reads == 5 * 16
    assert source.most_held <= 4


def test_a_source_that_changes_between_the_passes_is_refused(rng):
    noise = da.zeros((8, 3), chunks=(2, 3)).map_blocks(lambda a: rng.random(a.shape), dtype=float)
    with pytest.raises(ValueError, match="persist"):
        pnd.batch_norm(noise).compute(scheduler="sync")
    kept = noise.persist(scheduler="sync")
    assert_matches(pnd.batch_norm(kept), pn.batch_norm(kept.compute()), 1e-9)


@pytest.mark.slow
def test_second_pass_over_what_a_cluster_holds_or_shuffles(rng):
    distributed, x = need("distributed"), sample(rng, (16, 16))
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, processes=False, **options) as cluster,
        distributed.Client(cluster),
    ):
        columns = da.from_array(x, (16, 2))
        for rows in columns.rechunk((2, 16)).persist(), columns.rechunk((2, 16), method="p2p"):
            np.testing.assert_allclose(pnd.batch_norm(rows).compute(), pn.batch_norm(x), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [(lambda a: np.ma.masked_equal(a, 5), "masked"), (lambda a: a / 2, "declares dtype int16")],
)
def test_chunks_that_are_not_as_declared_are_refused(chunk, message):
    plain = da.arange(8, chunks=4, dtype=np.int16)
    x = plain.map_blocks(chunk, meta=plain._meta)
    for y in pnd.max_pool(x, 3, 1, 1, axes=0), pnd.moments(x), pnd.layer_norm(plain, x):
        with pytest.raises(TypeError, match=message):
            y.compute()


def test_narrower_chunks_get_the_declared_dtype():
    x = da.arange(8, chunks=4, dtype=np.int16).map_blocks(np.asarray, dtype=F32)
    assert_same(pnd.max_pool(x, 2, axes=0).compute(), np.float32([1, 3, 5, 7]))

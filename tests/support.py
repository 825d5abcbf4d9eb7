"""What the tests share: data, assertions, and cases that run primnorm beside the reference.

Cases take and return logical arrays, and move them to and from the layout under test.
"""

import contextlib
import ctypes
import importlib
import os
import re
from typing import NamedTuple

import numpy as np
import pytest

import primnorm as pn
from primnorm._call import host
from primnorm._runtime.threads import launcher
from tests.reference import layouts, norm, pool, post, resize
from tests.reference.narrowing import along, dequantize, is_integer, limits, narrow, quantize, widen

FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
INTEGERS = ("int32", "int16", "uint16", "int8", "uint8")
SMALL_INTEGERS = ("int4", "uint4", "int2", "uint2")
SMALL_FLOATS = (
    "float4_e2m1fn",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
)
F64, F32, F16, BF16, E4M3, E5M2 = FLOATS
I32, I16, U16, I8, U8 = INTEGERS

# Stand-ins for a step's operand: one value per element, along axis 1, or along the last axis.
FULL, CHANNEL, LAST = "full", "channel", "last"


def slow_but_for(quick, values):
    """Test parameters, of which only the `quick` ones compile their kernels in a quick run."""
    return [pytest.param(v, marks=[] if v in quick else pytest.mark.slow) for v in values]


def missing_peer(reason):
    """Skip the test, or fail it where PRIMNORM_REQUIRE_PEERS=1 says that every peer is there."""
    if os.environ.get("PRIMNORM_REQUIRE_PEERS") == "1":
        pytest.fail(f"{reason}, and PRIMNORM_REQUIRE_PEERS=1", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need(module):
    """Import an optional peer."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return missing_peer(f"cannot import {module}: {error}")


def sample(rng, shape, dtype=F32):
    """Floats of order 1, off centre, or integers over their whole range."""
    if is_integer(dtype):
        if np.dtype(dtype).name in SMALL_INTEGERS:
            return rng.integers(*limits(dtype), shape, np.int8, endpoint=True).astype(dtype)
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape, np.float32) * 2 + rng.random(shape)).astype(dtype)


def random_bits(rng, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def with_operands(rng, steps, shape):
    """`steps`, with FULL, CHANNEL and LAST replaced by float32 arrays for a result of `shape`."""
    kept = {FULL: range(len(shape)), CHANNEL: [1], LAST: [len(shape) - 1]}

    def fill(argument):
        if not isinstance(argument, str) or argument not in kept:
            return argument
        return sample(rng, [n if a in kept[argument] else 1 for a, n in enumerate(shape)])

    return [(name, *map(fill, arguments)) for name, *arguments in steps]


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(np.frombuffer(a.tobytes(), np.uint8) for a in (got, expected)))


def assert_same(got, expected):
    """Equal in dtype, shape and value. Any NaN will do for a NaN, and either zero for a zero."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    convert = np.asarray if got.dtype.kind in "iub" else widen
    np.testing.assert_array_equal(convert(got), convert(expected))


@np.errstate(all="ignore")
def assert_close(got, exact, bound=0, store=narrow):
    """`got` is within `bound` of `exact`; a type narrower than float32 adds its one rounding."""
    exact = widen(exact)
    assert np.shape(got) == exact.shape
    bound = np.where(np.isfinite(exact), bound, 0)
    if store is narrow and got.dtype in (F32, F64):
        nearest = got.dtype.type(exact)
        low, high = np.minimum(exact - bound, nearest), np.maximum(exact + bound, nearest)
    else:
        low, high = (widen(store(end, got.dtype)) for end in (exact - bound, exact + bound))
    got = widen(got)
    wrong = ~((low <= got) & (got <= high) | np.isnan(got) & np.isnan(low + high))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} values are off in shape {wrong.shape}; "
            f"at {at}, {got[at]} is not in [{low[at]}, {high[at]}]"
        )


def assert_stats(stats, mean, var, count):
    """Computed statistics, within 1e-5 of the spread."""
    assert (stats.count, stats.fixed, stats.var.dtype) == (count, False, np.float64)
    spread = np.sqrt(var)
    assert_close(np.sqrt(stats.var), spread, 1e-5 * spread)
    if mean is None:
        assert stats.mean is None
    else:
        assert stats.mean.dtype == np.float64
        assert_close(stats.mean, mean, 1e-5 * spread)


def assert_refused(function, named, *args, out=None, **options):
    """The call raises an error that matches the pattern `named`, and leaves `out` alone.

    Returns its message.
    """
    if out is not None:
        options["out"], before = out, out.copy()
    with pytest.raises((ValueError, TypeError), match=re.compile(named, re.IGNORECASE)) as raised:
        function(*args, **options)
    if out is not None:
        assert_same_bits(out, before)
    return str(raised.value)


@contextlib.contextmanager
def every_worker():
    """Each worker does its own share, however late it is, and at least one has to."""
    before = launcher.shares_by_workers
    with launcher.waiting_for_all():
        yield
    assert launcher.shares_by_workers > before, "no call was shared among threads"


def assert_same_for_any_thread_count(call):
    """`call` returns a sequence of arrays."""
    default, results = pn.get_num_threads(), []
    try:
        for count in sorted({1, 2, 3, default}):
            pn.set_num_threads(count)
            with every_worker() if count > 1 else contextlib.nullcontext():
                results.append(call())
    finally:
        pn.set_num_threads(default)
    for result in results[1:]:
        for got, expected in zip(result, results[0], strict=True):
            assert_same_bits(got, expected)


class Scaling(NamedTuple):
    """The arguments of a `Quant`."""

    scale: object
    zero_point: object = 0
    axis: object = None

    def broadcast(self, letters):
        """The scale and zero point, shaped for a logical array with these letters."""
        by_letter = isinstance(self.axis, str)
        axes = [letters.index(a) for a in self.axis] if by_letter else np.atleast_1d(self.axis)
        return [along(values, axes, len(letters)) for values in self[:2]]


class Case:
    """A logical (N, C, spatial...) shape in a layout, or any shape when `tag` is None."""

    def __init__(self, shape, tag):
        self.shape, self.tag, self.layout = tuple(shape), tag, tag
        self.letters = "abcdefghijkl"[: len(shape)]
        if tag:
            self.letters = "nc" + re.sub("[nc]", "", layouts.letters_of(tag))
            if shape[1] % layouts.block_size(tag, "c"):
                self.layout = pn.Layout(tag, c=shape[1])

    def place(self, logical):
        """Lay an array out, with padding that would spoil any result that read it."""
        if self.tag is None or not isinstance(logical, np.ndarray):
            return logical
        fill = 127 if is_integer(logical.dtype) else np.nan
        return layouts.to_layout(logical, self.letters, self.tag, fill)

    def read(self, physical, shape):
        """The logical form of a result, whose padding has to be 0."""
        assert type(physical) is np.ndarray
        if self.tag is None:
            return physical
        logical = layouts.from_layout(physical, self.letters, self.tag, shape)
        assert_same_bits(physical, layouts.to_layout(logical, self.letters, self.tag))
        return logical

    def keywords(self, steps=(), src=None, dst=None, **options):
        """primnorm's arguments for reference steps and `Scaling`s."""
        if steps:
            options["post_ops"] = [getattr(pn.post, s[0])(*map(self.place, s[1:])) for s in steps]
        quants = {"src_quant": src, "dst_quant": dst}
        options |= {name: pn.Quant(*scaling) for name, scaling in quants.items() if scaling}
        return options | ({"layout": self.layout} if self.tag else {})

    def real(self, x, src=None):
        return dequantize(x, *src.broadcast(self.letters)) if src else widen(x)

    def assert_stored(self, y, exact, bound, steps=(), dst=None):
        exact, bound = post.apply(steps, exact, bound)
        if dst is None:
            return assert_close(y, exact, bound)
        scale, zero_point = dst.broadcast(self.letters)
        bound = bound + 2.0**-22 * np.abs(exact)  # multiplying by a reciprocal is allowed
        return assert_close(y, exact, bound, lambda t, dtype: quantize(t, dtype, scale, zero_point))


class NormCase(Case):
    def __init__(self, kind, shape, tag=None, **sets):
        """`sets` is the norm's `axis` or `groups`."""
        super().__init__(shape, tag)
        self.kind, self.sets, self.reference = kind, sets, norm.Norm(kind, shape, **sets)
        no_batch_axis = kind != "batch" and tag is not None and "n" not in tag.lower()
        self.stats_shape = self.reference.stats_shape[no_batch_axis:]

    def __repr__(self):
        sets = [f"{name}={value}" for name, value in self.sets.items()]
        return "-".join([self.kind, "x".join(map(str, self.shape)), self.tag or "plain", *sets])

    def parameters(self, rng, dtype=F32):
        return [sample(rng, self.reference.parameter_shape, dtype) for _ in ("weight", "bias")]

    def statistics(self, rng, spread=1):
        """Keywords that give the statistics as constants."""
        mean, var = rng.normal(size=self.stats_shape), rng.uniform(1, 9, self.stats_shape)
        given = {"var": np.asarray(var * spread**2, F32)}
        return given if self.kind == "rms" else given | {"mean": np.asarray(mean * spread, F32)}

    def forward(self, x, weight=None, bias=None, **options):
        """y and its statistics, which are None unless `return_stats` is set."""
        function, keywords = getattr(pn, f"{self.kind}_norm"), self.keywords(**self.sets, **options)
        result = function(self.place(x), weight=weight, bias=bias, **keywords)
        y, stats = result if options.get("return_stats") else (result, None)
        return self.read(y, self.shape), stats

    def backward(self, dy, x, weight, bias, **options):
        """primnorm's own result, still in the layout."""
        function = getattr(pn, f"{self.kind}_norm_backward")
        keywords = self.keywords(**self.sets, **options)
        return function(self.place(dy), self.place(x), weight=weight, bias=bias, **keywords)

    def check(self, x, weight=None, bias=None, *, steps=(), src=None, dst=None, **options):
        """Hold a forward call to the promised accuracy, and return what `forward` does."""
        y, stats = self.forward(x, weight, bias, steps=steps, src=src, dst=dst, **options)
        constants = {name: options[name] for name in ("eps", "mean", "var") if name in options}
        exact = self.reference.forward(self.real(x, src), weight, bias, **constants)
        assert y.dtype == options.get("dtype", y.dtype if is_integer(x.dtype) else x.dtype)
        self.assert_stored(y, exact.y, (1e-10 if y.dtype == F64 else 4e-6) * exact.size, steps, dst)
        if stats is not None and "var" not in options:
            mean = None if exact.mean is None else exact.mean.reshape(self.stats_shape)
            assert_stats(stats, mean, exact.var.reshape(self.stats_shape), self.reference.count)
        return y, stats


class PoolCase(Case):
    def __init__(self, kind, shape, tag=None, **geometry):
        """`kind` is "max" or "avg"; an `output_size` in `geometry` makes the pool adaptive."""
        super().__init__(shape, tag)
        self.kind, self.geometry, self.adaptive = kind, geometry, "output_size" in geometry
        self.name = f"adaptive_{kind}_pool" if self.adaptive else f"{kind}_pool"
        window = dict(geometry)
        counted = window.pop("count_include_pad", None)
        counted = window.get("padding") != "same" if counted is None else counted
        self.divide = {"count_include_pad": counted, "divisor": window.pop("divisor", None)}
        self.table = (pool.adaptive_windows if self.adaptive else pool.windows)(shape[2:], **window)
        self.result_shape = (*shape[:2], *self.table.shape[:-1])

    def __repr__(self):
        return f"{self.name}-{self.shape}-{self.tag}-{self.geometry}".replace(" ", "")

    def forward(self, x, **options):
        """A list: y, then the indices or taps if they were asked for."""
        result = getattr(pn, self.name)(self.place(x), **self.keywords(**self.geometry, **options))
        results = result if isinstance(result, tuple) else [result]
        return [self.read(array, self.result_shape) for array in results]

    def backward(self, dy, x, **options):
        """dx. `x` is a logical array or a physical shape."""
        keywords = self.keywords(**({} if self.adaptive else self.geometry), **options)
        dx = getattr(pn, f"{self.name}_backward")(self.place(dy), self.place(x), **keywords)
        return self.read(dx, self.shape)

    def check(self, x, *, steps=(), src=None, dst=None, **options):
        """Hold a forward call to the promised accuracy, and return what `forward` does."""
        results = self.forward(x, steps=steps, src=src, dst=dst, **options)
        y, real = results[0], self.real(x, src)
        if self.kind == "max":
            exact = pool.max_pool(real, self.table).y
            bound = 2.0**-23 * np.abs(exact) if src else 0  # dequantizing rounds
        else:
            exact, size = (pool.avg_pool(a, self.table, **self.divide) for a in (real, abs(real)))
            whole = is_integer(x.dtype) and is_integer(y.dtype) and not (src or dst or steps)
            bound = 0 if whole else (1e-10 if y.dtype == F64 else 4e-6) * size
        assert y.dtype == options.get("dtype", y.dtype if is_integer(x.dtype) else x.dtype)
        self.assert_stored(y, exact, bound, steps, dst)
        return results


class ResizeCase(Case):
    def __init__(self, shape, size, tag=None, **sampling):
        super().__init__(shape, tag)
        self.size, self.sampling = tuple(size), sampling
        self.result_shape = (*shape[:2], *size)

    def __repr__(self):
        return f"{self.shape}-{self.size}-{self.tag}-{self.sampling}".replace(" ", "")

    def forward(self, x, **options):
        y = pn.resize(self.place(x), self.size, **self.keywords(**self.sampling, **options))
        return self.read(y, self.result_shape)

    def backward(self, dy, **options):
        shape = self.place(np.zeros(self.shape, U8)).shape
        dx = pn.resize_backward(self.place(dy), shape, **self.keywords(**self.sampling, **options))
        return self.read(dx, self.shape)

    def assert_resized(self, y, x, steps=(), src=None, dst=None):
        exact, size = resize.resize(self.real(x, src), self.size, **self.sampling)
        self.assert_stored(y, exact, (1e-11 if y.dtype == F64 else 4e-6) * size, steps, dst)

    def assert_gradient(self, dx, dy):
        exact, size = resize.resize_backward(dy, self.shape, **self.sampling)
        assert_close(dx, exact, (1e-9 if dx.dtype == F64 else 1e-5) * size)

    def check(self, x, *, steps=(), src=None, dst=None, **options):
        y = self.forward(x, steps=steps, src=src, dst=dst, **options)
        self.assert_resized(y, x, steps, src, dst)
        return y


def random_pool(rng, kind, tag, stride=None):
    """A valid sliding pool with this stride on its last axis, or an adaptive one without."""
    letters = layouts.letters_of(tag)
    rank = len(set(letters) & set("dhw"))
    while True:
        batch = rng.integers(1, 4) if "n" in letters else 1
        channels = rng.choice([1, 2, 3, 4, 8, 16, 19, 35, 70]) if "c" in letters else 1
        spatial = [*rng.integers(1, 10, rank - 1), rng.integers(1, rng.choice([10, 80]))]
        shape = tuple(int(n) for n in (batch, channels, *spatial))
        if stride is None:
            sizes = tuple(int(rng.integers(1, n + 3)) for n in spatial)
            return PoolCase(kind, shape, tag, output_size=sizes)
        pairs = rng.integers(0, 4, (rank, 2)).tolist()
        paddings = [0, 1, tuple(p[0] for p in pairs), tuple(map(tuple, pairs)), "same", "valid"]
        geometry = {
            "kernel": tuple(rng.integers(1, 6, rank).tolist()),
            "stride": (*rng.integers(1, 4, rank - 1).tolist(), stride),
            "padding": paddings[rng.integers(len(paddings))],
            "dilation": tuple(rng.choice([1, 1, 1, 2, 3], rank).tolist()),
        }
        extras = {"ceil_mode": not isinstance(geometry["padding"], str) and rng.random() < 0.5}
        if kind == "avg":
            extras["count_include_pad"] = [None, True, False][rng.integers(3)]
            extras["divisor"] = [None, None, None, 1, 6][rng.integers(5)]
        try:
            pool.windows(shape[2:], **geometry)
            return PoolCase(kind, shape, tag, **geometry, **extras)
        except ValueError:
            continue


def fill_workspaces_with_nan():
    """No result may depend on what an earlier call has left in working memory."""
    for block in filter(None, host._workspace_slots().block.tolist()):
        ctypes.memset(block + 8, 0xFF, ctypes.c_int64.from_address(block).value)

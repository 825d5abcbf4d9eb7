"""A catalogue of calls. Each recipe makes one with `n` elements along its vectors."""

import inspect
import operator
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np

import primnorm as pn
import primnorm.gguf
from primnorm._plan.sizes import value_of
from primnorm._simd.spec import Kernel
from tests.reference import pool
from tests.safety import oracle
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    INTEGERS,
    SMALL_FLOATS,
    SMALL_INTEGERS,
    U8,
    Case,
    NormCase,
    PoolCase,
    ResizeCase,
    assert_same_bits,
    sample,
)

OVERLAPPING = {"kernel": 3, "stride": 2, "padding": 1}
BOX_FILTER = {"stride": 1, "padding": "same", "dtype": U8}


def subclasses(kind):
    return [each for sub in kind.__subclasses__() for each in (sub, *subclasses(sub))]


# The names of all kernels: the classes that no other derives from, and two that are both.
KERNELS = {
    kind.__name__
    for kind in subclasses(Kernel)
    if not kind.__subclasses__() and kind.__module__.startswith("primnorm")
} | {"PoolAcross", "PoolSliding"}
KERNELS -= {"FindFrame"}  # which only a careful plan has
KERNELS -= {"Evaluate"}  # which `tests/test_fuse_kernels.py` sweeps


def kernels_of(plans):
    return {stage.spec.name for plan in plans for phase in plan.phases for stage in phase.stages}


class Call(NamedTuple):
    name: str
    arguments: dict

    @property
    def function(self):
        return operator.attrgetter(self.name)(pn)

    @property
    def parameters(self):
        return list(inspect.signature(self.function).parameters)

    @property
    def arrays(self):
        return {k: v for k, v in self.arguments.items() if isinstance(v, np.ndarray)}

    def but(self, **changes):
        return Call(self.name, self.arguments | changes)

    def placed(self, place):
        """The same call on `place(array)` for each of its arrays."""
        return self.but(**{key: place(array) for key, array in self.arrays.items()})

    def with_out(self):
        """The same call into an array of nines, if the function takes one."""
        if "out" not in self.parameters:
            return self
        return self.but(out=np.full_like(self.results()[0], 9))

    def keywords(self):
        keywords = dict(self.arguments)
        if "operand" in keywords:
            keywords.setdefault("post_ops", pn.post.mul(keywords.pop("operand")))
        return keywords

    def run(self):
        return self.function(**self.keywords())

    def results(self):
        return oracle.arrays_of(self.run())

    def plan(self):
        return pn.explain(self.function, **self.keywords())._plan

    def specs(self):
        return [stage.spec for phase in self.plan().phases for stage in phase.stages]

    def verify(self, result):
        oracle.verify(self.name, self.arguments, result)

    def check(self):
        """Run it, hold it to the reference, and return the result's arrays."""
        self.verify(result := self.run())
        return oracle.arrays_of(result)

    def assert_gives(self, expected):
        for got, wanted in zip(self.results(), expected, strict=True):
            assert_same_bits(got, wanted)


def _laid_out(name, case, arrays, **options):
    placed = {key: case.place(array) for key, array in arrays.items()}
    return Call(name, placed | case.keywords() | options)


def norm_call(rng, name, shape, tag=None, types=F32, extra=(), fixed=False, **options):
    """`extra` names more arrays like `x`."""
    kind = name.removeprefix("add_").partition("_")[0]
    case = NormCase(kind, shape, tag, **{k: options[k] for k in {"axis", "groups"} & set(options)})
    keys = ["x", *["dy"] * name.endswith("backward"), *extra]
    options |= zip(("weight", "bias"), case.parameters(rng), strict=True)
    options |= case.statistics(rng, spread=30) if fixed else {}
    if fixed and "dy" in keys:
        options["stats"] = pn.Stats(options.pop("mean"), options.pop("var"), 0, fixed=True)
    return _laid_out(name, case, {key: sample(rng, shape, types) for key in keys}, **options)


def pool_call(rng, name, shape, tag=None, types=F32, extra=(), **options):
    """`extra` names more arrays like the forward's result."""
    geometry = {key: options[key] for key in oracle.WINDOW if key in options}
    case = PoolCase("max" if "max" in name else "avg", shape, tag, **geometry)
    keys = [*["dy"] * name.endswith("backward"), *extra]
    arrays = {key: sample(rng, case.result_shape, types) for key in keys}
    arrays["x"] = sample(rng, shape, types)
    if "indices" in extra:
        arrays["indices"] = pool.max_pool(arrays["x"], case.table).indices
    if "taps" in extra:
        arrays["taps"] = pool.max_pool(arrays["x"], case.table).taps.astype(U8)
    if "dy" in keys:
        options.pop("output_size", None)
    return _laid_out(name, case, arrays, **options)


def filter_call(rng, name, shape, tag=None, types=F32, **options):
    return _laid_out(name, Case(shape, tag), {"x": sample(rng, shape, types)}, **options)


def resize_call(rng, name, shape, size, tag=None, types=F32, **options):
    case, x = ResizeCase(shape, size, tag), sample(rng, shape, types)
    if name == "resize":
        return _laid_out(name, case, {"x": x}, size=size, **options)
    return _laid_out(name, case, {"dy": sample(rng, case.result_shape, types), "x": x}, **options)


def _moved(rng, name, shape, types=F32, key="x", **options):
    return Call(name, {key: sample(rng, shape, types), **options})


def _per_column(rng, name, m, n, types, key):
    scaling = {"scale": rng.uniform(0.01, 0.1, n).astype(F32), "zero_point": sample(rng, n, I8)}
    return _moved(rng, name, (m, n), types, key, axis=1, **scaling)


def _unblocked(rng, m, n):
    src = pn.Layout("nCw8c", c=n)
    return _moved(rng, "reorder", (1, -(-n // 8), m, 8), src=src, dst="nwc")


def _with_stats(call):
    stats = pn.rms_norm(call.arguments["x"], return_stats=True)[1]
    return call.but(stats=stats)


def _rows(name, r, m, n, **options):
    return norm_call(r, name, (m, n), **options)


def _channels(name, tag, r, m, n, **options):
    return norm_call(r, name, (2, n, m), tag, **options)


def _planes(name, r, m, n, **options):
    return pool_call(r, name, (1, 2, m, n), **options)


def _pixels(name, r, m, n, **options):
    return pool_call(r, name, (1, n, m, 4), "nhwc", **options)


def _matrix(name, r, m, n, **options):
    return _moved(r, name, (m, n), **options)


def _softmax(name, r, m, n, types=F32, mask=None, **options):
    keys = ("y", "dy") if name.endswith("backward") else ("x",)
    arrays = {key: sample(r, (m, n), types) for key in keys}
    if mask:
        arrays["mask"] = r.random((m, n)) < 0.7 if mask is bool else sample(r, n, mask)
    return Call(name, arrays | options)


def _applied(name, r, m, n, types=F32, **options):
    keys = ("x", "dy") if name.endswith("backward") else ("x",)
    arrays = {key: sample(r, (m, n), types) for key in keys}
    return Call(name, arrays | {"operand": sample(r, n, types)} | options)


# Each takes a generator, an outer size and the size along the vectors.
FAMILIES = {
    "layer_norm": partial(_rows, "layer_norm", extra=["operand"]),
    "layer_norm_backward": partial(_rows, "layer_norm_backward"),
    "batch_norm": partial(_channels, "batch_norm", "nwc"),
    "batch_norm_backward": partial(_channels, "batch_norm_backward", "nwc"),
    "max_pool": partial(_planes, "max_pool", **OVERLAPPING),
    "max_pool_backward": partial(_pixels, "max_pool_backward", extra=["indices"], **OVERLAPPING),
    "avg_pool": partial(_pixels, "avg_pool", extra=["operand"], **OVERLAPPING),
    "avg_pool_backward": partial(_planes, "avg_pool_backward", **OVERLAPPING),
    "reorder": lambda r, m, n: _moved(r, "reorder", (2, m, n), src="ncw", dst="nCw8c"),
}
STORAGE = FLOATS + INTEGERS
OTHER_KERNELS = {
    "add_rms_norm": partial(_rows, "add_rms_norm", types=BF16, extra=["residual"]),
    "blocked_int8_batch_norm": partial(
        _channels, "batch_norm", "nCw8c", types=I8, fixed=True, dtype=I8
    ),
    "planar_batch_norm": lambda r, m, n: norm_call(r, "batch_norm", (m + 1, 2, n)),
    "indexed_max_pool": partial(_pixels, "max_pool", return_indices=True, **OVERLAPPING),
    "photo_avg_pool": lambda r, m, n: pool_call(
        r, "avg_pool", (1, 3, m, n + 1), "hwc", U8, kernel=2, dtype=U8
    ),
    "adaptive_avg_pool": lambda r, m, n: _planes(
        "adaptive_avg_pool", r, m, n, output_size=(2, 2 * n // 3 + 1)
    ),
    "block_max_pool": lambda r, m, n: pool_call(
        r, "max_pool", (1, 110 // m + 1, 2 * m, 300 + n), kernel=2
    ),
    "instance_norm_backward": lambda r, m, n: norm_call(r, "instance_norm_backward", (2, m, n)),
    "taps_max_pool_backward": lambda r, m, n: pool_call(
        r, "max_pool_backward", (1, n + 16, m, 4), "nhwc", kernel=5, stride=2, padding=2
    ),
    "few_channels_max_pool_backward": lambda r, m, n: pool_call(
        r, "max_pool_backward", (1, 12, m, n), "nhwc", extra=["taps"], **OVERLAPPING
    ),
    "signal_max_pool": lambda r, m, n: pool_call(
        r, "max_pool", (1, m, n + 2), kernel=(3,), stride=1
    ),
    "global_max_pool": partial(_planes, "adaptive_max_pool", types=F16, output_size=1),
    "long_avg_pool": lambda r, m, n: pool_call(
        r, "avg_pool", (1, 1, m, 2, n), "dhw", U8, kernel=(7, 1, 13), **BOX_FILTER
    ),
    "box_avg_pool": lambda r, m, n: pool_call(
        r, "avg_pool", (1, 3, m, n), "hwc", U8, kernel=(17, 19), **BOX_FILTER
    ),
    "rolling_avg_pool": lambda r, m, n: pool_call(
        r, "avg_pool", (1, m, n), kernel=(40,), stride=1, padding=((39, 0),), skip_nan=True
    ),
    "planar_max_pool_backward": lambda r, m, n: pool_call(
        r, "max_pool_backward", (1, 2, m, n + 31), extra=["taps"], **OVERLAPPING
    ),
    "small_planes_max_pool_backward": lambda r, m, n: pool_call(
        r, "max_pool_backward", (1, n + 7, m, 6), extra=["taps"], **OVERLAPPING
    ),
    "picture_resize": lambda r, m, n: resize_call(
        r, "resize", (1, 3, m, n), (m // 2 + 1, n // 3 + 2), "hwc", method="cubic", antialias=False
    ),
    "unblock_colours": lambda r, m, n: _moved(
        r, "reorder", (m, 1, n, 8), U8, src=pn.Layout("nCw8c", c=3), dst="nwc"
    ),
    "photo_resize": lambda r, m, n: resize_call(
        r, "resize", (1, 3, m, n), (m // 2 + 1, 3 * n // 2), "hwc", U8, method="cubic"
    ),
    "resize_backward": lambda r, m, n: resize_call(
        r, "resize_backward", (1, 2, m, n), (2 * m, n // 3 + 1), antialias=False
    ),
    "long_resize": lambda r, m, n: resize_call(r, "resize", (1, 1, m + 300, n), (2, n + 3)),
    "nearest_resize": lambda r, m, n: resize_call(
        r, "resize", (1, n + 7, m, 4), (m + 2, 3), "nhwc", F16, method="nearest"
    ),
    "reflected_var_pool": partial(_planes, "var_pool", padding_mode="reflect", **OVERLAPPING),
    "wrapped_box_avg_pool": lambda r, m, n: pool_call(
        r, "avg_pool", (1, 1, m, n), "hw", U8, kernel=(5, 9), padding_mode="wrap", **BOX_FILTER
    ),
    "gaussian_filter": lambda r, m, n: filter_call(r, "gaussian_filter", (1, 2, m, n), sigma=1.5),
    "median_pool": partial(_planes, "median_pool", padding_mode="edge", **OVERLAPPING),
    "mode_pool": partial(_planes, "mode_pool", types=U8, kernel=(3, 5), stride=1, padding="same"),
    "moments_skipping_nan": partial(_matrix, "moments", axis=1, skip_nan=True),
    "float64_norm_backward": lambda r, m, n: _with_stats(
        _rows("rms_norm_backward", r, m, n, types=F64)
    ),
    "softmax": partial(_softmax, "softmax", mask=bool, scale=0.5),
    "softmax_backward": partial(_softmax, "softmax_backward"),
    "column_log_softmax": partial(_softmax, "log_softmax", axis=0, mask=F16),
    "column_log_softmax_backward": partial(_softmax, "log_softmax_backward", axis=0),
    "apply_backward": partial(_applied, "apply_backward"),
    "apply_backward_with_sums": partial(_applied, "apply_backward", return_operand_grads=True),
    "unblock": _unblocked,
    "interleave": lambda r, m, n: _moved(r, "reorder", (3, n), U8, src="cw", dst="wc"),
    "quantize": lambda r, m, n: _per_column(r, "quantize", m, n, F32, "x"),
    **{
        f"transpose_{types}": lambda r, m, n, types=types: _moved(r, "transpose", (n + m, n), types)
        for types in (U8, BF16, F32, F64)
    },
    "dynamic_quantize": partial(
        _matrix, "dynamic_quantize", block_size=16, dtype="int4", symmetric=False
    ),
    "calibrate_columns": lambda r, m, n: _moved(r, "calibrate", (m, n + 32), axis=1),
    "extrema": partial(_matrix, "extrema", types=I8, axis=1),
    "pack_bits": partial(_matrix, "pack_bits", types="int4", key="q"),
    "unpack_bits": lambda r, m, n: _moved(
        r, "unpack_bits", (m * n + 1) // 2, U8, "data", dtype="uint4"
    ).but(shape=(m, n)),
    "gguf_quantize": lambda r, m, n: _moved(
        r, "gguf.quantize", (m, 32 * (n // 8 + 1)), qtype="Q5_0"
    ),
    "gguf_mxfp4": lambda r, m, n: _moved(
        r, "gguf.quantize", (m, 32 * (n // 8 + 1)), qtype="MXFP4"
    ).with_out(),
    "gguf_search": lambda r, m, n: _moved(
        r, "gguf.quantize", (m, 256 * (n // 64 + 1)), qtype="Q2_K"
    ).but(importance=r.uniform(1, 2, 256 * (n // 64 + 1)).astype(F32)),
    "full_range_quantize": partial(
        _matrix, "dynamic_quantize", types=BF16, axis=0, full_range=True
    ),
    "pack_rows": partial(_matrix, "pack_bits", types="uint4", key="q", axis=-1),
    "gguf_dequantize": lambda r, m, n: _moved(
        r, "gguf.dequantize", (m, 84 * (n // 64 + 1)), U8, "data", qtype="Q2_K"
    ),
    # Rings, in which each type is loaded once and stored once.
    **{
        f"cast_{src}_to_{dst}": partial(_matrix, "cast", types=src, dtype=dst)
        for ring in (STORAGE, SMALL_FLOATS + SMALL_INTEGERS)
        for src, dst in zip(ring, ring[3:] + ring[:3], strict=True)
    },
}
EVERY_KERNEL = FAMILIES | OTHER_KERNELS
OTHER_FUNCTIONS = {
    "rms_norm": partial(_rows, "rms_norm"),
    "rms_norm_backward": partial(_rows, "rms_norm_backward", extra=["add_to_dx", "operand"]),
    "add_layer_norm": partial(_rows, "add_layer_norm", extra=["residual"]),
    "moments": partial(_matrix, "moments", axis=0),
    "group_norm": lambda r, m, n: norm_call(r, "group_norm", (2, 6, m, n), groups=2),
    "group_norm_backward": lambda r, m, n: norm_call(
        r, "group_norm_backward", (2, 2 * n, m), "nCw8c", groups=2
    ),
    "instance_norm": lambda r, m, n: norm_call(r, "instance_norm", (2, m, n)),
    **{
        name: partial(_planes, name, output_size=(2, 3))
        for name in ("adaptive_max_pool_backward", "adaptive_avg_pool_backward")
    },
    "min_pool": partial(_pixels, "min_pool", **OVERLAPPING),
    "lp_pool": partial(_planes, "lp_pool", p=2, **OVERLAPPING),
    "separable_filter": lambda r, m, n: filter_call(
        r, "separable_filter", (1, 3, m, n), "hwc", U8, weights=[(1, 2, 1), (-1, 1)]
    ),
    "log_softmax": partial(_softmax, "log_softmax", types=BF16, mask=F32),
    "apply": partial(_applied, "apply", types=F16),
    "small_planes_max_pool": lambda r, m, n: pool_call(r, "max_pool", (1, n, m, 6), kernel=2),
    "dequantize": lambda r, m, n: _per_column(r, "dequantize", m, n, I8, "q"),
    "fake_quantize": partial(_matrix, "fake_quantize", quant=pn.Quant(-0.1, 3)),
    "dynamic_rms_norm": partial(_rows, "rms_norm", dst_quant="dynamic", dtype=I8),
    "pack_weights": partial(_matrix, "pack_weights", key="w", src="oi", dst="OI4i16o4i"),
}
RECIPES = EVERY_KERNEL | OTHER_FUNCTIONS


def make(recipe, m=5, n=37):
    """The same arguments always give the same data."""
    return RECIPES[recipe](np.random.default_rng([zlib.crc32(recipe.encode()), m, n]), m, n)


def threaded(recipe):
    """A call that is large enough to be shared among threads."""
    call = make(recipe, 150, 1000)
    assert max(value_of(phase.threads) for phase in call.plan().phases) > 1
    return call


# The recipes in which a model fixes one of the two sizes: as channels, a normalized length or the
# size of a result. In all others an input may vary both.
_MODEL_FIXES = {
    "m": """instance_norm instance_norm_backward signal_max_pool block_max_pool reorder pack_weights
        rolling_avg_pool""",
    "n": """layer_norm layer_norm_backward add_layer_norm rms_norm rms_norm_backward add_rms_norm
        dynamic_rms_norm float64_norm_backward
        batch_norm batch_norm_backward blocked_int8_batch_norm group_norm_backward
        avg_pool min_pool indexed_max_pool max_pool_backward taps_max_pool_backward unblock
        small_planes_max_pool small_planes_max_pool_backward
        adaptive_avg_pool pack_weights nearest_resize""",
}


def input_sizes(recipe):
    return [size for size, recipes in _MODEL_FIXES.items() if recipe not in recipes.split()]

"""Checks a result against the reference, given only the function's name and its arguments.

An argument named `operand` stands for `post_ops=pn.post.mul(operand)`.
"""

import numpy as np

import primnorm as pn
from tests.reference import blocks, calibration, filters, layouts, narrowing, pool, post, softmax
from tests.reference.narrowing import along, is_integer, narrow, widen
from tests.support import (
    F32,
    F64,
    I8,
    Case,
    NormCase,
    PoolCase,
    ResizeCase,
    assert_close,
    assert_same,
)

WINDOW = "kernel", "stride", "padding", "dilation", "ceil_mode", "output_size"
FORWARD = "x", "weight", "bias", "axis", "groups", "layout"


def arrays_of(result):
    """Every array in a result, the main one first."""
    if isinstance(result, pn.Stats):
        result = result.mean, result.var
    elif isinstance(result, pn.PackedWeights):
        result = result.data, result.s8s8_compensation, result.zero_point_compensation
    elif isinstance(result, pn.Quant):
        result = result.scale, result.zero_point
    if isinstance(result, tuple | list):
        return [array for part in result if part is not None for array in arrays_of(part)]
    array = np.asarray(result)
    return [array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())]


def verify(name, arguments, result):
    """`arguments` hold what the arrays held before the call."""
    given = {key: value for key, value in arguments.items() if value is not None}
    if "post_ops" in arguments:  # which take the operand's place
        given.pop("operand", None)
    results = arrays_of(result)
    if name in QUANTIZATION:
        if "dtype" in given or name == "dynamic_quantize":
            given["dtype"] = np.dtype(given.get("dtype", results[0].dtype))
        if "axis" in given and not np.size(given["axis"]):
            given["axis"] = ()
        return QUANTIZATION[name](given, *results)
    if "dtype" in given:
        assert results[0].dtype == np.dtype(given["dtype"])
    if name == "moments":
        _moments(given, result)
    elif "softmax" in name:
        _softmax(name, given, *results)
    elif name.startswith("resize"):
        _resize(name, given, *results)
    elif name.endswith("filter"):
        _filter(given, arguments.get("padding_mode", "symmetric"), *results)
    elif name.startswith("apply"):
        _apply(name, given, *results)
    else:
        (_norm if "norm" in name else _pool if "pool" in name else _reorder)(name, given, *results)


def _tag(layout):
    return getattr(layout, "tag", layout)


def _logical(array, layout, letters=None):
    array, tag = np.asarray(array), _tag(layout)
    if tag is None:
        return array
    own = layouts.letters_of(tag)
    sizes = {c: n * layouts.block_size(tag, c) for c, n in zip(own, array.shape, strict=False)}
    sizes |= getattr(layout, "sizes", {})
    letters = letters or "nc" + own.replace("n", "").replace("c", "")
    return layouts.from_layout(array, letters, tag, [sizes.get(c, 1) for c in letters])


def _some(given, *names):
    return {name: given[name] for name in names if name in given}


def _steps(given):
    if isinstance(given.get("post_ops"), str):
        return [(given["post_ops"],)]
    has_operand = "operand" in given
    return [("mul", _logical(given["operand"], given.get("layout")))] if has_operand else []


@np.errstate(all="ignore")
def _moments(given, stats):
    x = widen(given["x"])
    axes = tuple(np.atleast_1d(given.get("axis", range(x.ndim))).astype(int))
    present = {"where": ~np.isnan(x) | (not given.get("skip_nan")), "keepdims": True}
    count = present["where"].sum(axes, keepdims=True)
    pivot = np.nan_to_num(x.max(axes, initial=-np.inf, **present), posinf=0, neginf=0)
    shift = (x - pivot).sum(axes, **present) / count
    var = np.square(x - pivot - shift).sum(axes, **present) / count
    mean, var, count = (each.squeeze(axes) for each in (pivot + shift, var, count))
    np.testing.assert_array_equal(stats.count, count)
    assert not stats.fixed
    assert_close(stats.var, var, 2e-5 * var + _underflow(stats.var))
    # The mean of data with an infinity may be NaN.
    known = np.where(np.isinf(mean) & np.isnan(stats.mean), np.nan, mean)
    assert_close(stats.mean, known, np.nan_to_num(1e-5 * np.sqrt(var)))


def _norm(name, given, first, *others):
    layout, weight = given.get("layout"), given.get("weight")
    x, constants = _logical(given["x"], layout), _some(given, "eps", "mean", "var")
    kind = name.removeprefix("add_").partition("_")[0]
    case = NormCase(kind, x.shape, _tag(layout), **_some(given, "axis", "groups"))
    if "stats" in given and given["stats"].fixed:
        constants |= {"mean": given["stats"].mean, "var": given["stats"].var}
    first = case.read(first, x.shape)
    if given.get("dst_quant") == "dynamic":
        exact, scale = case.reference.forward(x, weight, given.get("bias")), others[-2][..., None]
        largest = abs(exact.y).max(-1, keepdims=True)
        error = 4e-6 * exact.size.max(-1, keepdims=True)
        is_zero = (scale == 1) & (largest <= error)
        assert_close(np.where(is_zero, 0, scale * 127), largest, error)
        assert_close(widen(first) * scale, exact.y + 0 * largest, 0.501 * scale + error)
        return
    if name.startswith("add_"):
        # float64's own sum is rounded once; a wider one would be rounded twice.
        wide = (lambda a: np.asarray(a, "f8")) if others[0].dtype == "f8" else widen
        x = narrow(wide(x) + wide(given["residual"]), others[0].dtype)
        assert_same(others[0], x)
    if not name.endswith("backward"):
        exact = case.reference.forward(x, weight, given.get("bias"), **constants)
        case.assert_stored(first, exact.y, 4e-6 * exact.size, _steps(given))
        return
    dy = widen(_logical(given["dy"], layout)) * given.get("operand", 1)
    if given.get("post_ops") == "relu":  # the mask is promised to be the forward's own
        forward = {key: value for key, value in given.items() if key in FORWARD}
        forward["dtype"] = F64 if x.dtype == F64 else F32
        y = getattr(pn, name.removesuffix("_backward"))(**forward, **constants)
        dy = dy * (_logical(y, layout) > 0)
    exact, size = case.reference.backward(dy, x, weight, **constants)
    added = widen(given.get("add_to_dx", 0))
    assert_close(first, exact.dx + added, 1e-5 * (size.dx + abs(added)) + _underflow(first))
    wanted = [i for i, key in enumerate(("weight", "bias"), 1) if key in given]
    for number, i in enumerate(wanted if given.get("param_grads", True) else []):
        assert_close(others[number], exact[i], 1e-5 * size[i])


def _softmax(name, given, first):
    options = _some(given, "axis", "scale", "mask") | {"is_log": name.startswith("log")}
    if name.endswith("backward"):
        exact, size = softmax.backward(given["dy"], given["y"], **options)
        assert_close(first, exact, 1e-5 * size)
    else:
        assert_close(first, *post.apply(_steps(given), *softmax.forward(given["x"], **options)))


def _apply(name, given, first, *operand_gradients):
    if name == "apply":
        assert_close(first, *post.apply(_steps(given), given["x"]))
        return
    exact, size, operands = post.backward(_steps(given), given["x"], given["dy"])
    assert_close(first, exact, 1e-5 * size)
    for got, terms in zip(operand_gradients, operands, strict=False):
        exact, size = (post.summed_to(each, got.shape) for each in terms)
        fits = size < narrowing.limits(F32)[1]  # the terms of a parameter's gradient have to
        assert_close(got[fits], exact[fits], 1e-5 * size[fits])


def _resize(name, given, first):
    layout, sampling = given.get("layout"), _some(given, "method", "antialias", "align_corners")
    x = _logical(np.zeros(given["x"]) if isinstance(given["x"], tuple) else given["x"], layout)
    if name == "resize":
        case = ResizeCase(
            x.shape, np.broadcast_to(given["size"], x.ndim - 2), _tag(layout), **sampling
        )
        case.assert_resized(case.read(first, case.result_shape), x, _steps(given))
    else:
        dy = _logical(given["dy"], layout)
        case = ResizeCase(x.shape, dy.shape[2:], _tag(layout), **sampling)
        case.assert_gradient(case.read(first, x.shape), dy)


def _underflow(result):
    """No relative accuracy is promised for a result that is subnormal in the arithmetic."""
    return float(np.finfo(F64 if result.dtype == F64 else F32).smallest_normal) / 1024


def _pool(name, given, first, second=None):
    if "axes" in given:
        return _pool_over_axes(name, given, first, second)
    layout, is_backward = given.get("layout"), name.endswith("backward")
    skips_nan = bool(given.get("skip_nan"))
    x = _logical(np.zeros(given["x"]) if isinstance(given["x"], tuple) else given["x"], layout)
    geometry = _some(given, *WINDOW, "count_include_pad", "divisor")
    if mode := given.get("padding_mode"):
        geometry.setdefault("count_include_pad", given.get("padding") != "same")
        x, geometry["padding"] = pool.padded(x, mode, **_some(given, *WINDOW))
    dy = _logical(given["dy"], layout) if is_backward else None
    if is_backward and "adaptive" in name:
        geometry["output_size"] = dy.shape[2:]
    case = PoolCase("max" if "max" in name else "avg", x.shape, _tag(layout), **geometry)
    first = case.read(first, x.shape if is_backward else case.result_shape)
    maxima = pool.max_pool(x, case.table)
    if is_backward:
        terms = widen(dy), abs(widen(dy))
        if case.kind == "max":
            won = _logical(given["indices"], layout) if "indices" in given else maxima.indices
            if "taps" in given:
                taps = _logical(given["taps"], layout)[..., None]
                won = np.take_along_axis(case.table[None, None], taps, -1)[..., 0]
            exact, size = (pool.max_pool_backward(t, x.shape, won) for t in terms)
        else:
            exact, size = (
                pool.avg_pool_backward(t, x.shape, case.table, **case.divide) for t in terms
            )
        assert_close(first, exact, 1e-5 * size)
    elif name == "var_pool":
        var, mean, largest = pool.var_pool(x, case.table, given.get("ddof", 0), skips_nan)
        case.assert_stored(first, var, 2e-5 * var + _underflow(first), _steps(given))
        if second is not None:
            assert_close(case.read(second, case.result_shape), mean, 4e-7 * largest)
    elif name in ("median_pool", "mode_pool"):
        exact = pool.rank(name.removesuffix("_pool"), x, case.table, skips_nan)
        case.assert_stored(first, exact, 2.0**-52 * abs(exact), _steps(given))
    elif name in ("min_pool", "lp_pool") or skips_nan:
        kind, divisor = name.split("_")[-2], given.get("divisor")
        exact, size = (
            pool.reduce_present(
                "sum" if divisor else kind, a, case.table, skips_nan, given.get("p")
            )
            / (divisor or 1)
            for a in (x, abs(widen(x)))
        )
        case.assert_stored(first, exact, 4e-6 * size if kind in ("lp", "avg") else 0, _steps(given))
    elif case.kind == "avg":
        exact, size = (pool.avg_pool(a, case.table, **case.divide) for a in (x, abs(widen(x))))
        case.assert_stored(first, exact, 4e-6 * size, _steps(given))
    else:
        case.assert_stored(first, maxima.y, 0, _steps(given))
        if given.get("return_indices") or given.get("return_taps"):
            expected = maxima.taps if given.get("return_taps") else maxima.indices
            np.testing.assert_array_equal(case.read(second, case.result_shape), expected)


def _filter(given, mode, first):
    x = widen(_logical(given["x"], given.get("layout")))
    case = Case(x.shape, _tag(given.get("layout")))
    axes = np.atleast_1d(given.get("axes", range(2, x.ndim))).tolist()
    if "sigma" in given:
        sigma = np.asarray(given["sigma"]).tolist()
        options = sigma, axes, mode, given.get("skip_nan"), given.get("truncate", 4)
        exact, size = (filters.gaussian(a, *options) for a in (x, abs(x)))
    else:
        weights = given["weights"]
        weights = [weights] * len(axes) if np.isscalar(weights[0]) else weights
        exact = filters.correlate(x, weights, axes, mode)
        size = filters.correlate(abs(x), list(map(np.abs, weights)), axes, mode)
    case.assert_stored(case.read(first, x.shape), exact, 4e-6 * size, _steps(given))


def _pool_over_axes(name, given, *results):
    """As the same call on planes."""
    axes = np.atleast_1d(given.pop("axes"))

    def planes(value):
        if not isinstance(value, np.ndarray) or value.ndim != results[0].ndim:
            return value
        moved = np.moveaxis(value, axes, range(-len(axes), 0))
        return moved.reshape(1, -1, *moved.shape[-len(axes) :])

    return _pool(name, {key: planes(value) for key, value in given.items()}, *map(planes, results))


def _conversion_arithmetic(*dtypes):
    return F64 if any(np.dtype(each).itemsize == 8 for each in dtypes) else F32


def _reorder(name, given, first, *compensations):
    x = np.asarray(next(given[key] for key in ("x", "q", "w") if key in given))
    arithmetic = _conversion_arithmetic(x.dtype, first.dtype)
    if name in ("quantize", "dequantize"):
        axes, sides = np.atleast_1d(given.get("axis", 0)), ("scale", "zero_point")
        scaling = [given.get(side, 0) for side in sides]
        scaling = [
            a if np.ndim(a) == x.ndim > len(axes) else along(a, axes, x.ndim) for a in scaling
        ]
        if name == "quantize":
            expected = narrowing.quantize(x, first.dtype, *scaling, arithmetic)
        else:
            expected = narrow(narrowing.dequantize(x, *scaling, arithmetic), first.dtype)
        assert_same(first, expected)
        return
    is_data = 1  # as against padding
    if name == "transpose":
        x = x.transpose(given.get("axes"))
    elif "src" in given:
        letters = layouts.letters_of(_tag(given["src"]))
        logical = _logical(x, given["src"], letters)
        dst = _tag(given.get("dst", given["src"]))
        x, is_data = (layouts.to_layout(a, letters, dst) for a in (logical, np.ones(logical.shape)))
    if name == "pack_weights":
        adjust = np.float32(given.get("scale_adjust", 1))
        assert_same(first, narrow(x * adjust, I8))
        totals = _logical(first, dst, letters).sum(axis=tuple(range(1, len(letters))))
        np.testing.assert_array_equal(compensations, [-128 * totals, -totals])
    elif given.get("beta"):
        old = given["beta"] * widen(given["out"]) * is_data
        assert_close(first, widen(x) + old, 1e-6 * (abs(widen(x)) + abs(old)))
    elif x.dtype == first.dtype and is_integer(x.dtype):
        assert_same(first, x)
    else:
        assert_same(first, narrow(x, first.dtype, bool(given.get("saturate"))))


def _calibrated(given, scale, zero_point):
    options = _some(
        given, "dtype", "axis", "block_size", "symmetric", "scale_dtype", "full_range", "skip_nan"
    )
    expected = calibration.calibrate(arrays_of(given["x"])[0], **options)
    assert_same(scale, expected[0])
    np.testing.assert_array_equal(zero_point, expected[1])


def _dynamic(given, q, *scaling):
    _calibrated(given, *scaling)
    cells = _some(given, "axis", "block_size")
    expanded = [calibration.expand(values, q.shape, **cells) for values in scaling]
    arithmetic = _conversion_arithmetic(np.asarray(given["x"]).dtype, q.dtype)
    assert_same(q, narrowing.quantize(given["x"], given.get("dtype", I8), *expanded, arithmetic))


def _fake(given, y):
    quant, dtype = given["quant"], given.get("dtype", I8)
    scaling = quant.scale, quant.zero_point
    scaling = [calibration.expand(a, y.shape, quant.axis, quant.block_size) for a in scaling]
    arithmetic = _conversion_arithmetic(np.asarray(given["x"]).dtype, dtype, y.dtype)
    q = narrowing.quantize(given["x"], dtype, *scaling, arithmetic)
    assert_same(y, narrow(narrowing.dequantize(q, *scaling, arithmetic), y.dtype, saturate=True))


def _extrema(given, low, high):
    x, axis = widen(given["x"]), given.get("axis")
    np.testing.assert_array_equal(widen([low, high]), [x.min(axis), x.max(axis)])


def _packed(given, data):
    q = np.asarray(given["q"])
    rows = (
        [calibration.pack_bits(row, 4) for row in q]
        if "axis" in given
        else calibration.pack_bits(q, 4)
    )
    assert_same(data, np.array(rows, np.uint8).reshape(data.shape))


def _gguf_written(given, data):
    if given["qtype"] == "Q5_0":
        assert_same(data, blocks.quantize_q5_0(given["x"]))
    elif given["qtype"] == "MXFP4":
        x, y = widen(given["x"]).reshape(-1, 32), blocks.dequantize_mxfp4(data).reshape(-1, 32)
        assert_close(y, x, abs(x).max(1, keepdims=True) / 4)
    else:  # four levels lose about a tenth of a normal distribution's variance
        x = widen(given["x"])
        assert np.square(blocks.dequantize_q2_k(data) - x).sum() <= 0.11 * np.square(x).sum()


def _unpacked(given, q):
    assert q.shape == given["shape"]
    data = calibration.pack_bits(q, 4)
    assert_same(data[:-1], np.ravel(given["data"])[:-1])
    assert (data[-1] ^ np.ravel(given["data"])[-1]) & (0x0F if q.size % 2 else 0xFF) == 0


QUANTIZATION = {
    "calibrate": _calibrated,
    "dynamic_quantize": _dynamic,
    "fake_quantize": _fake,
    "extrema": _extrema,
    "pack_bits": _packed,
    "unpack_bits": _unpacked,
    "gguf.quantize": _gguf_written,
    "gguf.dequantize": lambda given, y: assert_same(y, blocks.dequantize_q2_k(given["data"])),
}

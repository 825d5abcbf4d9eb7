"""The node test cases that come with the `onnx` package, wherever primnorm can express them."""

import functools
import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest

import primnorm as pn
from tests.reference.narrowing import is_integer, limits, widen
from tests.support import need

pytestmark = pytest.mark.slow

MODULES = re.compile(
    r"(global)?(average|max|lp)pool|(layer|rms|batch|instance|group)_?norm(alization)?"
    r"|(de)?quantizelinear|transpose|cast|(log)?softmax|resize"
)
# It counts the overhang of `ceil_mode` in its divisor, unlike PyTorch and ONNX Runtime.
LEFT_OUT = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def _window(x, kernel_shape, strides=None, dilations=None, pads=None, auto_pad=b"", ceil_mode=0):
    ones = [1] * len(kernel_shape)
    strides, dilations = strides or ones, dilations or ones
    pairs = np.reshape(pads or [0, 0] * len(ones), (2, -1)).T
    if auto_pad == b"SAME_LOWER":
        sizes, spans = np.array(x.shape[2:]), (np.array(kernel_shape) - 1) * dilations + 1
        total = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        pairs = np.stack([total - total // 2, total // 2], axis=1)
    return {
        "kernel": kernel_shape,
        "stride": strides,
        "padding": "same" if auto_pad == b"SAME_UPPER" else pairs.tolist(),
        "dilation": dilations,
        "ceil_mode": bool(ceil_mode),
    }


def max_pool(x, *, like, storage_order=0, **window):
    if len(like) == 1:
        return [pn.max_pool(x, **_window(x, **window))]
    y, indices = pn.max_pool(x, **_window(x, **window), return_indices=True)
    # ONNX counts positions through the whole array, with the spatial axes in either order.
    position = np.unravel_index(indices, x.shape[2:])
    indices = np.ravel_multi_index(position, x.shape[2:], order="CF"[storage_order])
    return y, indices + x[0, 0].size * np.arange(x[..., 0, 0].size).reshape(*x.shape[:2], 1, 1)


def average_pool(x, *, like, count_include_pad=0, **window):
    return [pn.avg_pool(x, count_include_pad=bool(count_include_pad), **_window(x, **window))]


def over_last_axes(function, x, *parameters, like, axis=-1, epsilon=1e-5):
    axes = tuple(range(axis % x.ndim, x.ndim))
    y, stats = function(x, *parameters, axis=axes, eps=epsilon, return_stats=True)
    extras = zip((stats.mean, 1 / np.sqrt(stats.var + epsilon)), like[1:], strict=False)
    return y, *(np.reshape(values, each.shape).astype(each.dtype) for values, each in extras)


def batch_norm(x, weight, bias, mean, var, *, like, epsilon=1e-5, training_mode=0, momentum=0.9):
    norm = functools.partial(pn.batch_norm, x, weight=weight, bias=bias, eps=epsilon)
    if not training_mode:
        return [norm(mean=mean, var=var)]
    (y, stats), running = norm(return_stats=True), (mean.copy(), var.copy())
    stats.update_running(*running, momentum=1 - momentum, unbiased=False)
    return y, *running


def instance_norm(x, weight, bias, *, like, epsilon=1e-5):
    return [pn.instance_norm(x, weight=weight, bias=bias, eps=epsilon)]


def group_norm(x, weight, bias, *, like, num_groups, epsilon=1e-5):
    return [pn.group_norm(x, num_groups, weight, bias, eps=epsilon)]


def scaled(function, x, *scaling, like, axis=1, block_size=0, output_dtype=None):
    axis = axis if scaling[0].size > 1 or block_size else None
    return [function(x, *scaling, axis=axis, block_size=block_size or None, dtype=like[0].dtype)]


def cast(x, *, like, to, saturate=1):
    dtype = like[0].dtype
    return [pn.cast(x, dtype, saturate=bool(saturate) and dtype.name.startswith("float8"))]


def resize(x, *others, like, mode=b"nearest", antialias=0, axes=None, **attributes):
    """None if primnorm has no arguments for it. docs/reference/porting.md lists these."""
    size = like[0].shape[2:]
    mapping = attributes.get("coordinate_transformation_mode", b"half_pixel").decode()
    if mapping not in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        return None
    if mapping == "pytorch_half_pixel" and 1 in size:
        return None
    scales = [each[-2:] for each in others if each.dtype.kind == "f"]
    scales = [each[::-1] if axes == [3, 2] else each for each in scales]
    if scales and not np.allclose(scales[0] * x.shape[2:], size):
        return None
    if "keep_aspect_ratio_policy" in attributes and size[0] * x.shape[3] != size[1] * x.shape[2]:
        return None
    # Pillow's filters cut their windows at a border, and have a = -0.5.
    cuts = bool(attributes.get("exclude_outside"))
    if antialias > cuts or (cuts and not antialias and np.less(size, x.shape[2:]).any()):
        return None
    if mode == b"cubic" and attributes.get("cubic_coeff_a", -0.75) != (-0.5 if cuts else -0.75):
        return None
    if mode == b"nearest" and attributes.get("nearest_mode") != b"round_prefer_ceil":
        centres = (np.arange(m) + 0.5 for m in size)
        has_ties = any(
            (c * n % len(c) == 0).any() for c, n in zip(centres, x.shape[2:], strict=True)
        )
        if has_ties or "nearest_mode" in attributes:
            return None
    aligns = mapping == "align_corners"
    return [pn.resize(x, size, method=mode.decode(), antialias=cuts, align_corners=aligns)]


OPERATORS = {
    "Resize": resize,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "LpPool": lambda x, like, p=2, **window: [pn.lp_pool(x, p, **_window(x, **window))],
    "GlobalMaxPool": lambda x, like: [pn.adaptive_max_pool(x, (1,) * (x.ndim - 2))],
    "GlobalAveragePool": lambda x, like: [pn.adaptive_avg_pool(x, (1,) * (x.ndim - 2))],
    "LayerNormalization": functools.partial(over_last_axes, pn.layer_norm),
    "RMSNormalization": functools.partial(over_last_axes, pn.rms_norm),
    "BatchNormalization": batch_norm,
    "InstanceNormalization": instance_norm,
    "GroupNormalization": group_norm,
    "QuantizeLinear": functools.partial(scaled, pn.quantize),
    "DequantizeLinear": functools.partial(scaled, pn.dequantize),
    "Transpose": lambda x, like, perm=None: [pn.transpose(x, perm)],
    "Cast": cast,
    "Softmax": lambda x, like, axis=-1: [pn.softmax(x, axis)],
    "LogSoftmax": lambda x, like, axis=-1: [pn.log_softmax(x, axis)],
}


@pytest.fixture(scope="module")
def cases():
    """Importing an operator's module makes its cases, with NumPy's global generator."""
    nodes, state = need("onnx.backend.test.case.node"), np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(nodes.__path__):
            if MODULES.fullmatch(module.name):
                importlib.import_module(f"{nodes.__name__}.{module.name}")
    np.random.set_state(state)
    return [c for c in nodes._NodeTestCases if "expanded" not in c.name and c.name != LEFT_OUT]


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(cases, operator):
    onnx, checked = need("onnx"), 0
    for case in cases:
        node = case.model.graph.node[0]
        inputs, expected = (
            [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in side]
            for side in case.data_sets[0]
        )
        if node.op_type != operator or expected[0].dtype.name == "float8_e8m0fnu":  # only read
            continue
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        results = OPERATORS[operator](*inputs, like=expected, **attributes)
        if results is None:
            continue
        for got, wanted in zip(results, expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
            if operator == "Cast" and is_integer(got.dtype):  # out of range, ONNX defines nothing
                low, high = limits(got.dtype)
                is_defined = (widen(inputs[0]) >= low) & (widen(inputs[0]) <= high)
                got, wanted = got[is_defined], wanted[is_defined]
            is_exact = is_integer(got.dtype) or operator in ("Cast", "Transpose", "MaxPool")
            rtol, atol = (0, 0) if is_exact else (case.rtol, max(case.atol, 1e-6))
            np.testing.assert_allclose(widen(got), widen(wanted), rtol, atol, err_msg=case.name)
        checked += 1
    assert checked >= (11 if operator == "Resize" else 1)

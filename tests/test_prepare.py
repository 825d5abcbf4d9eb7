"""`prepare`, and that an input's sizes neither compile kernels nor need many plans."""

import contextlib
import functools
import inspect
import math
import pickle
from unittest import mock

import numpy as np
import pytest

import primnorm as pn
from primnorm._call import execution as calls
from primnorm._call.operation import Operation
from primnorm._call.program_cache import program_cache
from primnorm._call.public import described
from primnorm._runtime import jit
from tests.safety import pages
from tests.safety.calls import FAMILIES, OVERLAPPING, RECIPES, Call, input_sizes, make
from tests.safety.isolation import isolated
from tests.safety.test_threads import in_threads
from tests.support import BF16, F32, I8, U8, assert_refused, assert_same_bits, sample, slow_but_for

# Shapes have None for what an input varies. Each call gets arrays that nothing reads.
SIZES = [1, 1, 2, 3, 5, 7, 8, 14, 31, 33, 64, 100, 256, 700, 3000, 70_000, 5_000_000]


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def pooled(x, spatial, kernel, stride, padding=0):
    sizes = [
        (n + 2 * padding - kernel) // stride + 1 if a in spatial else n
        for a, n in enumerate(x.shape)
    ]
    return np.empty(sizes, x.dtype)


def max_backward(x, spatial, given=None, **options):
    dy = pooled(x, spatial, **OVERLAPPING)
    argmax = {given: np.zeros(dy.shape, U8 if given == "taps" else "i8")} if given else {}
    return pn.max_pool_backward, (dy, x), OVERLAPPING | argmax | options


N = None
MODELS = {
    "long windows": ((N, N, 3), lambda x: (pn.avg_pool, (x, 15, 1, 7), {"axes": (0, 1)})),
    "skip_nan": ((N, N), lambda x: (pn.avg_pool, (x, 3, 2, 1), {"layout": "hw", "skip_nan": True})),
    "layer_norm": ((N, N, 96), lambda x: (pn.layer_norm, (x, ones(96), ones(96)), {})),
    "layer_norm with operands": (
        (N, N, 40),
        lambda x: (
            pn.layer_norm,
            (x,),
            {"post_ops": [pn.post.add(x), pn.post.mul(ones(40))], "return_stats": True},
        ),
    ),
    "layer_norm over channels": (
        (N, 24, N, N),
        lambda x: (pn.layer_norm, (x, ones(24)), {"axis": 1}),
    ),
    "add_rms_norm": ((N, 2100), lambda x: (pn.add_rms_norm, (x, x), {"dtype": BF16})),
    "layer_norm_backward": (
        (N, N, 50),
        lambda x: (pn.layer_norm_backward, (x, x, ones(50), ones(50)), {}),
    ),
    "long layer_norm_backward": (
        (N, 20_000),
        lambda x: (pn.layer_norm_backward, (x, x, ones(20_000), None), {}),
    ),
    "batch_norm": (
        (N, 16, N, N),
        lambda x: (pn.batch_norm, (x,), {"mean": ones(16), "var": ones(16), "post_ops": "relu"}),
    ),
    "batch_norm nhwc": ((N, N, N, 3), lambda x: (pn.batch_norm, (x,), {"layout": "nhwc"})),
    "wide batch_norm": ((N, 1536), lambda x: (pn.batch_norm, (x,), {})),
    "batch_norm_backward": (
        (N, 2, N, N, 8),
        lambda x: (pn.batch_norm_backward, (x, x, ones(13), None), {"layout": "nChw8c"}),
    ),
    "instance_norm": ((N, 5, N), lambda x: (pn.instance_norm, (x,), {})),
    "group_norm": ((N, 32, N, N), lambda x: (pn.group_norm, (x, 4, ones(32)), {})),
    "group_norm_backward nhwc": (
        (N, N, N, 32),
        lambda x: (pn.group_norm_backward, (x, x, 4, ones(32), None), {"layout": "nhwc"}),
    ),
    "moments": ((N, N), lambda x: (pn.moments, (x, 1), {})),
    "max_pool": ((N, 8, N, N), lambda x: (pn.max_pool, (x,), OVERLAPPING)),
    "max_pool with indices": (
        (N, 8, N, N),
        lambda x: (pn.max_pool, (x,), OVERLAPPING | {"return_indices": True}),
    ),
    "max_pool nhwc": (
        (N, N, N, 64),
        lambda x: (pn.max_pool, (x, 3, 2, "same"), {"layout": "nhwc"}),
    ),
    "avg_pool of a photo": (
        (N, N, 3),
        lambda x: (
            pn.avg_pool,
            (x.view(U8)[..., :3].copy(), 2),
            {"layout": "hwc", "ceil_mode": True, "dtype": U8},
        ),
    ),
    "adaptive_avg_pool": ((N, 16, N, N), lambda x: (pn.adaptive_avg_pool, (x, 7), {})),
    "global max pool": (
        (N, N, N, 48),
        lambda x: (pn.adaptive_max_pool, (x, 1), {"layout": "nhwc"}),
    ),
    "max_pool_backward": ((N, 8, N, N), lambda x: max_backward(x, (2, 3))),
    "max_pool_backward with indices": ((N, 8, N, N), lambda x: max_backward(x, (2, 3), "indices")),
    "max_pool_backward nhwc": (
        (N, N, N, 32),
        lambda x: max_backward(x, (1, 2), "taps", layout="nhwc"),
    ),
    "avg_pool_backward": (
        (N, 8, N, N),
        lambda x: (pn.avg_pool_backward, (pooled(x, (2, 3), **OVERLAPPING), x.shape), OVERLAPPING),
    ),
    "reorder": ((N, 19, N, N), lambda x: (pn.reorder, (x, "nchw", "nChw8c"), {"dtype": BF16})),
    "quantize": ((N, N, 3), lambda x: (pn.quantize, (x, ones(3)), {"axis": 2})),
    "transpose": ((N, N, N), lambda x: (pn.transpose, (x, (2, 0, 1)), {"dtype": I8})),
}


def operation_of(name, shape):
    function, args, kwargs = MODELS[name][1](np.empty(shape, F32))
    operation, arrays = described(function, *args, **kwargs)
    return operation, operation.usable(arrays)


def specs_of(plan):
    return {stage.spec for stage in (*plan.companions, *(s for p in plan.phases for s in p.stages))}


def random_shapes(rng, pattern, count):
    while count:
        shape = [int(rng.choice(SIZES)) if size is None else size for size in pattern]
        if math.prod(shape) <= 1 << 26:
            count -= 1
            yield shape


@pytest.mark.parametrize("name", MODELS)
def test_no_size_needs_a_kernel_beyond_those_prepared(rng, name):
    pattern = MODELS[name][0]
    for size in (1, 30):
        operation, arrays = operation_of(name, [size if n is None else n for n in pattern])
        prepared = set().union(*map(specs_of, operation.plans_for_any_size(arrays)))
        for shape in random_shapes(rng, pattern, 60):
            operation, arrays = operation_of(name, shape)
            assert specs_of(operation.plan(arrays)) <= prepared, (size, shape)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "moments"])
def test_every_size_class_can_be_planned_with_an_out(name):
    operation, arrays = operation_of(name, [30 if n is None else n for n in MODELS[name][0]])
    result, slot = operation.plan(arrays).outputs[0], operation.names.index("out")
    out = np.empty([getattr(size, "value", size) for size in result.shape], result.source)
    arrays = (*arrays[:slot], out, *arrays[slot + 1 :])
    prepared = set().union(*map(specs_of, operation.plans_for_any_size(arrays)))
    assert specs_of(operation.plan(arrays)) <= prepared


def test_every_size_class_can_be_planned_with_an_operand():
    x = ones(2, 16, 5, 7)
    operation, arrays = described(pn.batch_norm, x, post_ops=pn.post.add(x))
    prepared = set().union(*map(specs_of, operation.plans_for_any_size(arrays)))
    assert specs_of(operation.plan(arrays)) <= prepared


def compiles_after_prepare():
    rng = np.random.default_rng(0)
    op = pn.prepare(pn.max_pool, ones(1, 16, 20, 20), **OVERLAPPING)
    with mock.patch.object(jit, "_save", wraps=jit._save) as compiles:
        for shape in [(1, 16, 1, 1), (9, 16, 7, 7), (2, 16, 500, 333)]:
            x = sample(rng, shape)
            assert_same_bits(op(x), pn.max_pool(x, **OVERLAPPING))
    return compiles.call_count


@pytest.mark.slow
def test_nothing_compiles_afterwards(tmp_path):
    assert isolated(compiles_after_prepare, PRIMNORM_CACHE_DIR=tmp_path) == 0


def planned(call):
    operation, arrays = described(call.function, **call.keywords())
    return operation, operation.usable(arrays)


@pytest.mark.parametrize("machine", [None, "64 cores"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_input_size_of_any_call_compiles_after_prepare(rng, recipe, machine):
    with pages.planning_for(machine) if machine else contextlib.nullcontext():
        operation, arrays = planned(make(recipe))
        prepared = set().union(*map(specs_of, operation.plans_for_any_size(arrays)))
        for _ in range(25):
            sizes = {name: int(rng.choice(SIZES[:-4])) for name in input_sizes(recipe)}
            if sizes.get("m") == 1 and recipe in ("photo_avg_pool", "small_planes_max_pool"):
                continue  # no window fits
            operation, arrays = planned(make(recipe, **sizes))
            assert specs_of(operation.plan(arrays)) <= prepared, sizes


SHORT_LAST_AXIS = {
    "dynamic_quantize": lambda x: Call("dynamic_quantize", {"x": x, "axis": (0, 2)}),
    "max_pool": lambda x: Call("max_pool", {"x": x, "kernel": 2, "axes": 0}),
    "apply": lambda x: Call("apply", {"x": x, "operand": x[0, 0]}),
    "moments": lambda x: Call("moments", {"x": x, "axis": (0, 1)}),
}


@pytest.mark.parametrize("name", SHORT_LAST_AXIS)
def test_a_short_last_axis_is_an_input_size_too(name):
    for example in (50, 3):
        operation, arrays = planned(SHORT_LAST_AXIS[name](ones(4, 64, example)))
        prepared = set().union(*map(specs_of, operation.plans_for_any_size(arrays)))
        for last in (1, 2, 3, 4, 7, 8, 16, 20, 32, 50):
            assert set(SHORT_LAST_AXIS[name](ones(4, 64, last)).specs()) <= prepared, last


def test_unusual_normalized_lengths_share_few_kernels():
    lengths = [n for n in range(2, 1000) if n % 16]
    assert len({spec for n in lengths for spec in make("rms_norm", 3, n).specs()}) <= 2


@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, filter(input_sizes, RECIPES)))
def test_a_hundred_sizes_need_few_plans(recipe):
    program_cache.shrink_to(0)
    with mock.patch.object(Operation, "plan", autospec=True, side_effect=Operation.plan) as plan:
        for size in range(40, 140):
            make(recipe, **{"m": 8, "n": 40, input_sizes(recipe)[0]: size}).run()
    assert 0 < plan.call_count <= 8


@pytest.mark.parametrize("recipe", ["layer_norm_backward", "batch_norm", "reorder"])
def test_a_prepared_call_has_the_functions_bits(recipe):
    example, call = make(recipe, 5, 24), make(recipe, 9, 24)
    leading = [name for name in inspect.signature(call.function).parameters if name in ("dy", "x")]
    call = example.but(**{name: call.arguments[name] for name in leading})
    op = pn.prepare(example.function, **example.keywords())
    expected, arrays = call.check()[0], [call.arguments[name] for name in leading]
    out = np.empty_like(expected)
    for result in (op(*arrays), op(*arrays, out=out), *in_threads(lambda _: op(*arrays))):
        assert_same_bits(result[0] if isinstance(result, tuple) else result, expected)
    assert_same_bits(out, expected)
    assert repr(op) == repr(pn.explain(example.function, **example.keywords()))


def test_other_arrays_are_held_by_reference_and_checked_anew():
    x, weight, var = ones(2, 3), ones(3), ones(3)
    op = pn.prepare(
        functools.partial(pn.batch_norm, eps=0), x, weight=weight, mean=0 * var, var=var
    )
    weight[:] = 5
    assert op(x.tolist()).tolist() == [[5] * 3] * 2
    var[1] = -1
    assert_refused(op, "var", x, out=np.zeros_like(x))


def test_an_out_only_shows_what_to_expect():
    x, out = ones(2, 8), np.full((2, 8), 9, F32)
    y = pn.prepare(pn.layer_norm, x, out=out)(ones(5, 8))
    assert (out == 9).all()
    assert_same_bits(y, np.zeros((5, 8), F32))


def test_bad_calls_are_refused():
    assert_refused(pn.prepare, "function", np.sum, ones(3))
    assert_refused(pn.prepare, "weight", pn.layer_norm, ones(2, 3), ones(4))
    assert_refused(pn.prepare, "not empty", pn.layer_norm, ones(0, 3))
    op = pn.prepare(pn.layer_norm, ones(2, 8), ones(8))
    assert_refused(op, "weight", ones(2, 4))
    assert_refused(op, "at most 3 arrays", *[ones(8)] * 4)


@pytest.mark.parametrize("dtype", [F32, BF16, ">f4", "S4", "M8[s]"])
def test_an_unpickled_array_takes_the_native_step(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    pn.transpose(x)
    with mock.patch.object(calls, "execute_with_help", side_effect=AssertionError):
        y = pn.transpose(pickle.loads(pickle.dumps(x, protocol=4)))
    np.testing.assert_array_equal(y, x.T)


def test_similar_dtypes_are_told_apart():
    tagged = np.dtype("i8", metadata={"enum": {"red": 0}})
    for dtype in map(np.dtype, ["i8", tagged, "i8", ">i8", "M8[s]", "M8[ms]", "S4", "S8"]):
        x = np.arange(6).reshape(2, 3).astype(dtype)
        y = pn.transpose(x)
        np.testing.assert_array_equal(y, x.T)
        assert y.dtype == dtype.newbyteorder("=")
        assert y.dtype.metadata in (None, dtype.metadata)


def test_a_sum_out_is_written(rng):
    x, residual, other = sample(rng, (3, 4, 40))
    start = residual.copy()
    op = pn.prepare(pn.add_rms_norm, x, residual, sum_out=residual)
    assert_same_bits(residual, start)
    op(x)
    assert_same_bits(residual, total := start + x)
    op(x, sum_out=other)
    assert_same_bits(other, total + x)
    op(x[:2], start[:2])  # a new residual takes the old one's place in both roles
    assert_same_bits(start[:2], total[:2])


def test_scales_are_held_by_reference_too():
    q, scale, zero_point = ones(2, 40, dtype=I8), ones(2), np.zeros(2, I8)
    op = pn.prepare(pn.dequantize, q, scale, zero_point, axis=0)
    scale[:] = 5
    assert (op(q) == 5).all()
    zero_point[:] = -1
    assert (op(q) == 10).all()


def test_a_converted_input_is_listed_among_the_copies():
    assert "copies: x, converted to float32" in str(
        pn.explain(pn.layer_norm, ones(4, 9, dtype="int4"))
    )
    assert "copies: none" in str(pn.explain(pn.layer_norm, ones(4, 9)))

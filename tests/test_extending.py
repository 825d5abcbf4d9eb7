"""The recipes of architecture.md work, and a kernel's record is held to its declaration."""

import math
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import primnorm as pn
from primnorm._args import scales
from primnorm._args.coerce import as_float, dtype_key
from primnorm._call.execution import execute
from primnorm._call.operation import Operation, shared
from primnorm._call.public import public
from primnorm._family.checked import CheckedCall
from primnorm._fusion.arguments import Fusion, gather
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue
from primnorm._fusion.formulas import FORMULAS, Formula
from primnorm._pool import calls as pool_calls
from primnorm._pool.kinds.base import Kind
from primnorm._simd import formats
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import either_is_nan, maximum, minimum, where
from tests.reference.narrowing import quantize
from tests.safety import pages
from tests.support import F32, assert_refused, assert_same, need, sample

pytestmark = pytest.mark.slow


def test_a_new_post_op(rng, monkeypatch):
    formula = Formula(lambda t: t / (1 + abs(t)), lambda g, t: g / ((1 + abs(t)) * (1 + abs(t))))
    monkeypatch.setitem(FORMULAS, "softsign", formula)
    softsign, (x, dy) = pn.post.Step("softsign", {}), sample(rng, (2, 3, 40))
    x[0, 0] = np.nan
    t = pn.layer_norm(x)
    np.testing.assert_allclose(pn.layer_norm(x, post_ops=softsign), t / (1 + abs(t)), atol=1e-6)
    np.testing.assert_allclose(
        pn.apply(y := t.copy(), softsign, out=y), t / (1 + abs(t)), atol=1e-6
    )
    fused = pn.layer_norm_backward(dy, x, None, None, post_ops=softsign).dx
    np.testing.assert_allclose(
        fused, pn.layer_norm_backward(dy / (1 + abs(t)) ** 2, x, None, None).dx, atol=1e-5
    )


class Range(Kind):
    @property
    def identity(self):
        return math.inf, -math.inf

    def of_element(self, x, load):
        return load(x), load(x)

    def combine(self, left, right):
        low = where(either_is_nan(left[0], right[0]), math.nan, minimum(left[0], right[0]))
        return low, maximum(left[1], right[1])

    def finish(self, at, partial):
        return (partial[1] - partial[0],)


@public
def range_pool(x, kernel, stride=None, padding=0, *, dilation=1, ceil_mode=False, **options):
    window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return pool_calls.forward(Range(), x, **window, ceil_mode=ceil_mode, **options)


def check_range(x, *window, **options):
    got = range_pool(x, *window, **options)
    extremes = (f(x, *window, **options, dtype="f8") for f in (pn.max_pool, pn.min_pool))
    assert_same(got, pn.cast(np.subtract(*extremes), got.dtype))


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (15, 1, 7), ((20, 35), (20, 30))], ids=str)
def test_a_new_kind_of_window_has_every_layout(rng, layout, window):
    for channels in (3, 24):
        x = sample(rng, (2, channels, 41, 70))
        x[0, 1, 6, 7] = np.nan
        check_range(pn.reorder(x, "nchw", layout), *window, layout=layout)


@pytest.mark.parametrize("dtype", formats.FORMATS)
def test_a_new_kind_of_window_has_every_dtype(rng, dtype):
    x = rng.integers(1, 100, (30, 37)).astype(formats.named_dtype(dtype))
    check_range(x, 3, 2, 1, layout="hw")


def test_a_new_kind_of_window_has_borders_long_windows_and_fusion(rng):
    x = sample(rng, (40, 50))
    check_range(x, 5, 1, 2, layout="hw", padding_mode="wrap")
    check_range(sample(rng, 300_000), 100_000, axes=0)
    q, expected = (
        pn.quantize(x, 0.125),
        range_pool(pn.fake_quantize(x, pn.Quant(0.125)), 2, layout="hw"),
    )
    got = range_pool(q, 2, layout="hw", src_quant=pn.Quant(0.125), post_ops=pn.post.mul(2))
    assert_same(got, 2 * expected)
    expected = range_pool(x, 3, 1, 1, layout="hw")
    assert_same(range_pool(x, 3, 1, 1, layout="hw", out=x), expected)


@pytest.mark.parametrize(
    "row",
    [
        formats.Format("float8_e3m4", "float", 8, 4),
        formats.Format("float8_e4m3b11fnuz", "float", 8, 3, "fnuz", extra_bias=3),
    ],
    ids=repr,
)
def test_a_new_dtype(monkeypatch, row):
    monkeypatch.setitem(formats.FORMATS, row.name, row)
    formats.format_of.cache_clear()
    try:
        check_against_ml_dtypes(row)
        codes, x = np.arange(256, dtype="u1").view(row.name), np.linspace(-40, 40, 4001, dtype=F32)
        x[7] = np.nan
        assert_same(pn.cast(x, row.name), x.astype(row.name))
        assert_same(pn.cast(codes, F32), codes.astype(F32))
    finally:
        formats.format_of.cache_clear()


def check_against_ml_dtypes(row):
    if row.is_float:
        theirs = ml_dtypes.finfo(row.dtype)
        assert (row.code_bits, row.mantissa) == (theirs.bits, theirs.nmant)
        assert row.least_positive == float(theirs.smallest_subnormal)
        assert row.limits == (float(theirs.min), float(theirs.max))
    elif row.is_integer:
        assert row.limits == (ml_dtypes.iinfo(row.dtype).min, ml_dtypes.iinfo(row.dtype).max)
    assert row.size == row.dtype.itemsize


@pytest.mark.parametrize("row", formats.FORMATS.values(), ids=repr)
def test_every_format_agrees_with_ml_dtypes(row):
    check_against_ml_dtypes(row)


# ---- A whole family, as in the manual


class Difference(Elementwise):
    left: Operand
    right: Operand
    factor: Operand
    epilogue: Epilogue

    def compute(self, at):
        self.epilogue.finish(at, (self.right[at] - self.left[at]) * self.factor[at])


@dataclass(eq=False)
class Differencing(Operation):
    factor: float
    fusion: Fusion
    dtype: object

    names = "x", "out", *scales.NAMES

    def build(self, builder):
        call = CheckedCall(builder, ["x"], self.fusion)
        *outer, length = call.x.shape
        call.make_result(self.dtype, [*outer, length - 1 if length > 1 else 0])
        if not call.y.is_empty:
            x, epilogue = call.data("x"), call.epilogue()
            kernel = Difference(
                left=x,
                right=x.at({call.axes.names[-1]: 1}),
                factor=builder.constant(self.factor, call.arithmetic),
                epilogue=epilogue,
            )
            call.add_pass(kernel, epilogue)
        call.finish()


differencing = shared(Differencing)


@public
def diff(x, factor=1.0, *, post_ops=(), dst_quant=None, dtype=None, out=None):
    fusion, operands = gather(post_ops, None, dst_quant)
    operation = differencing(as_float(factor, "factor"), fusion, dtype_key(dtype))
    return operation.on(x, out, *operands)


def test_the_manual_shows_this_code():
    def words(text):
        return re.sub(r"\s+", "", text)

    manual = (Path(__file__).parents[1] / "docs/how-it-works/architecture.md").read_text(
        encoding="utf-8"
    )
    blocks = re.findall(r"```python\n(.*?)```", manual.partition("## Adding to it")[2], re.DOTALL)
    assert len(blocks) == 4
    assert all(
        words(block) in words(Path(__file__).read_text(encoding="utf-8")) for block in blocks
    )


def test_a_new_family(rng):
    for shape in [(3, 1), (0, 5), (2,), (5, 38), (700, 601)]:
        x = sample(rng, shape)
        x.flat[7:8] = np.nan
        for each in (x, x[..., ::-1], x.tolist() if x.size else x):
            assert_same(diff(each, 2, dtype=F32), (2 * np.diff(each)).astype(F32))
    assert_refused(diff, "out has shape", x, out=np.zeros_like(x))


@pytest.mark.parametrize("shift", [-40, -1, 0, 1, 40])
def test_a_new_family_takes_an_out_with_any_overlap(rng, shift):
    memory = sample(rng, 400)
    x, out = memory[50:240].reshape(5, 38), memory[50 + shift :][:185].reshape(5, 37)
    for _ in range(2):  # the second is a repeated call
        expected = np.diff(x)
        assert_same(diff(x, out=out), expected)


def test_a_new_family_has_post_ops_and_quantization(rng):
    x, bias = sample(rng, (5, 38)), sample(rng, 37)
    steps, exact = [pn.post.add(bias), "relu"], np.maximum(np.diff(x) + bias, 0)
    assert_same(diff(x, post_ops=steps), exact)
    got = diff(x, post_ops=steps, dst_quant=pn.Quant(0.125), dtype="int8")
    assert_same(got, quantize(exact, "int8", 0.125, 0))


def test_a_new_family_can_be_prepared_and_explained(rng):
    x = sample(rng, (5, 38))
    assert "Difference" in str(pn.explain(diff, x))
    op = pn.prepare(diff, x)
    with pages.threads(1), pages.no_compiling():
        for shape in [(1, 2), (9, 3), (300, 2000)]:
            assert_same(op(x := sample(rng, shape)), np.diff(x))


# ---- A kernel


class Divide(Elementwise):
    x: Operand
    divisor: Parameter
    negates: bool = False
    epilogue: Epilogue

    def compute(self, at):
        self.epilogue.finish(at, (-self.x[at] if self.negates else self.x[at]) / self.divisor)


@dataclass(eq=False)
class Dividing(Operation):
    fields: object

    names = "x", "out"

    def build(self, builder):
        call = CheckedCall(builder)
        call.make_result(None, in_place=True)
        kernel = Divide(x=call.data("x"), divisor=call.x.size, epilogue=call.epilogue())
        call.add_pass(replace(kernel, **self.fields(call.x)), kernel.epilogue)
        call.finish()


def test_a_new_kernel(rng):
    operation = Dividing(lambda x: {})
    for size in (1, 37, 300_001):
        x = sample(rng, size)
        x[1:2] = np.nan
        assert_same(y := execute(operation, (x, None)), x / np.float32(size))
        assert_same(execute(operation, (x, x)), y)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda x: {"negate": True}, "unexpected keyword argument 'negate'"),
        (lambda x: {"x": 3}, "Divide.x must be a View"),
        (lambda x: {"divisor": x.view("i")}, "Divide.divisor must not be a View"),
        (lambda x: {"negates": x.size > 3}, "cannot depend on an input's size"),
    ],
)
def test_a_record_that_breaks_its_declaration_fails_in_the_plan(fields, message):
    with pytest.raises(TypeError, match=message):
        Dividing(fields).plan((np.ones(5, "f4"),))


MISSPELT = """
import numpy as np
import primnorm as pn
from primnorm._pool.kernels.along import PoolSliding

def taps(p: PoolSliding) -> object:
    return p.unroled_taps, p.delivery.epilog

reveal_type(pn.layer_norm(np.ones(3), return_stats=True)[1])
"""


def test_mypy_finds_a_misspelt_field_and_reads_the_overloads(tmp_path):
    need("mypy")
    (tmp_path / "kernel.py").write_text(MISSPELT)
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", str(tmp_path / "kernel.py")]
    printed = subprocess.run(
        command, cwd=Path(pn.__file__).parents[1], capture_output=True, text=True
    ).stdout
    for expected in (
        'no attribute "unroled_taps"',
        'no attribute "epilog"',
        'stats.Stats"',
        "Found 2 errors",
    ):
        assert expected in printed

"""The recipes of docs/architecture.md work, and a kernel's record is held to its declaration."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import primnorm as pn
from primnorm._args.results import required, result_array
from primnorm._call.execution import execute
from primnorm._call.operation import Operation
from primnorm._family.geometry import sliding
from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.formulas import FORMULAS, Formula
from primnorm._plan.stage import elementwise_stage
from primnorm._plan.tiles import Loops
from primnorm._pool import calls as pool_calls
from primnorm._pool.reducers import Reducer
from primnorm._simd import formats
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import maximum
from tests.support import need, sample

pytestmark = pytest.mark.slow


def test_a_new_post_op(rng, monkeypatch):
    formula = Formula(lambda t: t / (1 + abs(t)), lambda g, t: g / ((1 + abs(t)) * (1 + abs(t))))
    monkeypatch.setitem(FORMULAS, "softsign", formula)
    softsign, (x, dy) = pn.post.Step("softsign", {}), sample(rng, (2, 3, 40))
    t = pn.layer_norm(x)
    np.testing.assert_allclose(pn.layer_norm(x, post_ops=softsign), t / (1 + abs(t)), atol=1e-6)
    fused = pn.layer_norm_backward(dy, x, None, None, post_ops=softsign).dx
    np.testing.assert_allclose(
        fused, pn.layer_norm_backward(dy / (1 + abs(t)) ** 2, x, None, None).dx, atol=1e-5
    )


PEAK = Reducer("PEAK", lambda _: 0, maximum, prologue=abs)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_new_reducer(rng, layout):
    x, geometry = sample(rng, (2, 40, 41, 40)), sliding(3, 2, 1, 1, False)
    options = False, None, layout, (), None, None, None, None
    peaks = execute(*pool_calls.forward(PEAK, x, geometry, None, None, *options))
    np.testing.assert_array_equal(peaks, pn.max_pool(abs(x), 3, 2, 1, layout=layout))


def test_a_new_dtype(monkeypatch):
    monkeypatch.setitem(
        formats.FORMATS, "float8_e3m4", formats.Format("float8_e3m4", "float", 8, 4)
    )
    formats.format_of.cache_clear()
    try:
        dtype, x = (
            np.dtype(need("ml_dtypes").float8_e3m4),
            np.linspace(-20, 20, 4001, dtype=np.float32),
        )
        assert pn.cast(x, dtype).tobytes() == x.astype(dtype).tobytes()
        np.testing.assert_array_equal(
            pn.cast(x.astype(dtype), "float32"), x.astype(dtype).astype("f4")
        )
        assert "float8_e3m4 → float32" in str(pn.explain(pn.cast, x.astype(dtype), "float32"))
    finally:
        formats.format_of.cache_clear()


class Divide(Elementwise):
    x: Operand
    y: Operand
    divisor: Parameter
    negates: bool = False

    def compute(self, at):
        self.y[at] = (-self.x[at] if self.negates else self.x[at]) / self.divisor


@dataclass(eq=False)
class Dividing(Operation):
    fields: object

    names = ("x",)

    def build(self, builder):
        x, tiles = required(builder, "x"), Loops.over_tiles()
        y = result_array(builder, x.shape, x.dtype, None)
        kernel = Divide(
            **{"x": x.view("i"), "y": y.view("i"), "divisor": x.size, "may_repeat": True}
            | self.fields(x)
        )
        stage = elementwise_stage(builder.target, kernel, {"i": x.size}, 4, tiles=tiles)
        builder.add_phase([stage], 2 * x.nbytes, tiles.total)
        builder.finish(y)


def test_a_new_kernel(rng):
    operation = Dividing(lambda x: {})
    for size in (1, 37, 300_001):
        x = sample(rng, size)
        np.testing.assert_array_equal(execute(operation, (x,)), x / np.float32(size))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda x: {"negate": True}, "unexpected keyword argument 'negate'"),
        (lambda x: {"y": 3}, "Divide.y must be a View"),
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

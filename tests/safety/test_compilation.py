"""What must not compile: an import, an empty call, `explain`, and a reorder of a new shape."""

import json

import numpy as np
import pytest

import primnorm as pn
from primnorm._runtime import jit
from tests.safety.calls import Call, make
from tests.safety.isolation import python
from tests.support import BF16, F16, F32, F64, I8, U8

IMPORT = """
import json, os, sys, threading
from numba.core import event
before = dict(os.environ)
with event.install_recorder("numba:compile") as recorder:
    import numpy, primnorm
    imported = sorted(sys.modules)
    primnorm.cast(numpy.ones(0), "float32")
    primnorm.explain(primnorm.layer_norm, numpy.ones((2000, 2000)))
print(json.dumps([imported, len(recorder.buffer), threading.active_count(), os.environ == before]))
"""

REORDERS = [
    ("reorder", F32, {"src": "nchw", "dst": "nhwc"}),
    ("reorder", U8, {"src": "nhwc", "dst": "nchw", "dtype": F32}),
    ("reorder", F32, {"src": "nchw", "dst": "nChw16c", "dtype": BF16}),
    ("reorder", F32, {"src": "oihw", "dst": "OIhw4i16o4i", "dst_quant": pn.Quant(2), "dtype": I8}),
    ("transpose", F64, {}),
    ("transpose", BF16, {"dtype": F16}),
    ("cast", F32, {"dtype": F16}),
    ("quantize", F32, {"scale": 0.5}),
    ("quantize", F32, {"axis": 1}),
    ("quantize", F32, {"axis": 3}),
]


def test_an_import_is_light_and_leaves_the_process_alone(tmp_path):
    modules, compiles, threads, same_environment = json.loads(
        python("-c", IMPORT, PRIMNORM_CACHE_DIR=tmp_path / "cache")
    )
    assert not {"torch", "dask", "matplotlib", "primnorm.torch", "primnorm.dask"} & set(modules)
    assert (compiles, threads, same_environment) == (0, 1, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "dtype", "options"), REORDERS, ids=str)
def test_every_shape_of_a_reorder_has_the_same_kernels(rng, name, dtype, options):
    def kernels(shape):
        call = Call(name, {"x": np.empty(shape, dtype), **options})
        if "axis" in options:
            call = call.but(scale=np.ones(shape[options["axis"]], F32))
        return {*call.specs(), *(stage.spec for stage in call.plan().companions)}

    first = kernels((2, 19, 5, 7))
    drawn = rng.choice([1, 2, 3, 4, 8, 16, 17, 33, 64], (60, 4)).tolist()
    shapes = [(1, 1, 1, 1), (4, 64, 256, 256), *drawn]
    assert [shape for shape in shapes if not kernels(shape) <= first] == []


def test_new_shapes_of_a_reorder_compile_nothing():
    make("reorder").check()
    before = set(jit._compiled)
    for m, n in [(1, 1), (3, 64), (8, 8), (16, 1), (65, 33)]:
        make("reorder", m, n).check()
    assert set(jit._compiled) == before

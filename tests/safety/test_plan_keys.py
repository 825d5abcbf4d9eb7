"""Arrays that differ in anything that a plan depends on never share one."""

import pickle

import numpy as np
import pytest

import primnorm as pn
from primnorm._api.call import programs
from primnorm._runtime.signature import signer
from tests.support import BF16, E4M3, E5M2


def signature(*arrays):
    return signer()(arrays, np.ndarray)


def test_different_arrays_have_different_signatures():
    square, frozen = np.zeros((4, 4), "f4"), np.zeros((4, 4), "f4")
    frozen.flags.writeable = False
    dtypes = ["i4", "u4", ">f4", "S4", "U1", "V4", "M8[s]", "M8[ms]", "f2", BF16, E4M3, E5M2]
    arrays = [square, frozen, square.T, square[:2], square[None], square[0, 0, ...], None, [1]]
    arrays += [square.view(np.recarray), *(np.zeros((4, 4), dtype) for dtype in dtypes)]
    pairs = [signature(first, second) for first in arrays for second in arrays]
    assert len(set(pairs)) == len(pairs)


@pytest.mark.parametrize("dtype", ["f4", ">f8", BF16])
def test_an_unpickled_array_finds_its_plan(dtype):
    x = np.ones((3, 5), dtype)
    pn.transpose(x)
    before = set(programs)
    pn.transpose(pickle.loads(pickle.dumps(x)).view(pickle.loads(pickle.dumps(x.dtype))))
    assert set(programs) == before


def test_an_out_that_has_become_read_only_is_refused():
    x, out = np.ones((2, 3, 5), "f4")
    pn.layer_norm(x, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        pn.layer_norm(x, out=out)

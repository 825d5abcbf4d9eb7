"""What format version 1 stored still works. `stored/write_version_1.py` made the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
from tests.support import assert_same_bits

STORED = Path(__file__).with_name("stored")


@pytest.fixture(scope="module")
def old():
    return pickle.loads((STORED / "values_1.pickle").read_bytes())


def test_a_layout_and_a_quant(old):
    assert old["layout"] == pn.Layout("nCw8c", c=3)
    got = pn.reorder(old["x"], "ncw", old["layout"], dst_quant=old["quant"], dtype="int8")
    assert_same_bits(got, old["quantized"])


def test_stats_and_grads(old):
    x, grads = old["x"], old["grads"]
    assert (type(old["stats"]), type(grads), old["stats"].count) == (pn.Stats, pn.Grads, 4)
    got = pn.layer_norm_backward(x[::-1], x, old["weight"], None, stats=old["stats"])
    assert_allclose(got.dx, grads.dx, atol=1e-4)
    assert_allclose(got.dweight, grads.dweight, atol=1e-4)
    assert grads.dbias is None


def test_post_ops(old):
    assert_allclose(pn.layer_norm(old["x"], post_ops=old["post_ops"]), old["fused"], atol=1e-5)


def test_taps(old):
    assert_same_bits(pn.max_pool(-abs(old["x"]), (3,), 1, 1, return_taps=True)[1], old["taps"])


def test_packed_weights(old):
    new = pn.pack_weights(old["x"], "oiw", "OIw2i4o", dst_quant=pn.Quant(0.1))
    assert new.layout == old["packed"].layout
    assert (
        new.tobytes(zero_point=True)
        == old["packed"].tobytes(zero_point=True)
        == old["packed_bytes"]
    )


def test_a_converted_model(torch):
    model, images, expected = torch.load(STORED / "model_1.pt", weights_only=False)
    assert repr(model).count("primnorm.") == len(model)
    y = model(images.requires_grad_())
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)
    assert np.isfinite(torch.autograd.grad(y[..., 0].sum(), images)[0].numpy()).all()

"""Inputs that once gave a wrong result without a word, or a message that misled."""

import pickle

import numpy as np
import pytest

import primnorm as pn
from tests.support import F32, F64, I8, NormCase, assert_refused, assert_same, need, sample


@pytest.mark.parametrize(
    ("dtype", "scale"), [(F32, 2.0**-130), (F32, 2.0**-149), (F64, 2.0**-1060), (F64, 2.0**1016)]
)
def test_a_scale_without_a_reciprocal(dtype, scale):
    expected = np.int8([0, 3, -5, 100])
    x, options = (expected * scale).astype(dtype), {"dst_quant": pn.Quant(scale), "dtype": I8}
    assert_same(pn.max_pool(x.repeat(2), 2, layout="w", **options), expected)
    assert_same(pn.layer_norm(np.ones(4, dtype), bias=x, **options), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: pn.layer_norm(x, out=x),
        lambda x: pn.add_rms_norm(x, x, sum_out=x),
        lambda x: pn.cast(np.ones((1, 2)), F32, out=x),
        lambda x: pn.max_pool(np.ones((1, 2)), 1, layout="hw", out=x),
        lambda x: pn.moments(np.eye(2), 0).update_running(x[0], np.ones(2)),
    ],
)
def test_autograd_learns_that_a_tensor_was_written(torch, write):
    x, w = torch.tensor([[2.0, 6.0]]), torch.ones(2, requires_grad=True)
    loss = (w * x).sum()
    pn.explain(pn.layer_norm, x, out=x)
    assert torch.autograd.grad(loss, w, retain_graph=True)[0].tolist() == [2, 6]
    write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_can_be_written(torch):
    with torch.inference_mode():
        x = torch.tensor([[2.0, 6.0]])
        assert pn.layer_norm(x, eps=0, out=x).tolist() == [[-1, 1]]


class Variable:
    """As netCDF's variables are."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_equal([10.0, -999, 20, 30], -999)


@pytest.mark.parametrize("x", [Variable(), [Variable()], [[Variable().__array__()]]])
def test_a_mask_is_refused_wherever_it_hides(x):
    with pytest.raises(TypeError, match="x is a masked array"):
        pn.moments(x)


class Exporter:
    def __init__(self, array, copies):
        self._array, self._copies = array, copies

    def __array__(self, dtype=None, copy=None):
        return self._array.copy() if self._copies else self._array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("copies", [False, True])
def test_an_out_is_filled_even_if_its_array_method_copies(copies):
    array = np.zeros(2)
    if copies and not np.from_dlpack(array).flags.writeable:  # in an old NumPy
        assert_refused(lambda: pn.layer_norm([2.0, 6.0], out=Exporter(array, copies)), "out")
    else:
        pn.layer_norm([2.0, 6.0], eps=0, out=Exporter(array, copies))
        assert_same(array, np.float64([-1, 1]))


def test_metadata_does_not_pass_from_one_call_to_the_next():
    for metadata in ({"unit": "m"}, None, {"unit": "s"}, None):
        dtype = np.dtype(I8, metadata=metadata) if metadata else np.dtype(I8)
        assert pn.transpose(np.ones((3, 5), dtype)).dtype.metadata == metadata
        assert pn.cast(np.ones((3, 5)), dtype).dtype.metadata is None


def test_the_sign_of_a_constant_does_not_pass_from_one_call_to_the_next():
    for zero in (-0.0, 0.0, -0.0):
        y = pn.max_pool(np.float32([-1]), 1, layout="w", post_ops=pn.post.clip(zero, 6))
        assert np.signbit(y[0]) == np.signbit(zero)


def test_instances_of_a_parametric_dtype_do_not_share_a_plan():
    scaled = np._core._multiarray_umath._get_sfloat_dtype()
    for dtype in (scaled(1.0), scaled(2.0), np.dtype("M8[s]"), np.dtype("M8[ms]")):
        x = np.arange(6.0).reshape(2, 3).view(dtype)
        y = pn.transpose(x)
        assert (y.dtype, y.tobytes()) == (dtype, x.T.tobytes())


def test_a_given_variance_may_lie_below_0_by_up_to_eps(rng):
    case, given = NormCase("batch", (4, 2, 9)), {"mean": [0.5, 0], "var": np.float32([-6e-6, 1])}
    x, dy = sample(rng, (2, *case.shape))
    _, stats = case.check(x, **given, return_stats=True)
    dx = case.backward(dy, x, None, None, stats=pickle.loads(pickle.dumps(stats))).dx
    np.testing.assert_allclose(dx, dy / np.sqrt(stats.var + 1e-5)[:, None], rtol=1e-6)
    assert_refused(pn.batch_norm, r"var \+ eps", x, **given, eps=1e-6)
    stats = pn.Stats(stats.mean, stats.var, stats.count, fixed=True)
    assert_refused(pn.batch_norm_backward, r"var \+ eps", dy, x, None, None, stats=stats, eps=1e-6)
    assert_refused(pn.Stats, "var", [0], [-6e-6], 3)


def test_a_layout_takes_its_tag_by_name():
    assert pn.Layout(tag="nChw8c", c=3) == pn.Layout("nChw8c", c=3)


X = np.ones((40, 50), F32)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: pn.quantize(X, [1, 2], axis=0), r"the scale, of shape \(2,\)"),
        (lambda: pn.quantize(X, 1, 300), "for int8, the zero_point must be"),
        (lambda: pn.quantize(X, np.inf), "^scale"),
        (lambda: pn.quantize(X, [1, 2], axis=5), "^axis"),
        (lambda: pn.dequantize(X.astype(I8), [1, 2], axis=0), "but q of shape"),
        (lambda: pn.pack_weights(X, pn.Layout("oi", o=3), "io"), "w of shape"),
        (lambda: pn.post.relu(X), "take no data.*post_ops="),
        (lambda: pn.post.gelu(X), "take no data.*post_ops="),
        (lambda: pn.post.clip(X, 1), "take no data.*post_ops="),
        (lambda: pn.layer_norm(X, post_ops=X), r"an array of shape \(40, 50\)"),
        (lambda: pn.avg_pool(np.ones((1, 1, 4, 4, 4)), (1, 1, 2, 2, 2)), "kernel.*1 to 3 spatial"),
    ],
)
def test_a_message_is_short_and_names_what_the_caller_passed(call, expected):
    with pytest.raises((TypeError, ValueError), match=expected) as caught:
        call()
    assert "_quant" not in str(caught.value)
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_manuals_mapping_to_maximum_filter(rng, size):
    image, padding = sample(rng, (9, 11)), ((size // 2, (size - 1) // 2),) * 2
    expected = need("scipy.ndimage").maximum_filter(image, size)
    assert_same(pn.max_pool(image, size, 1, padding, layout="hw"), expected)


def test_an_old_pytorch_is_refused_by_name(torch, monkeypatch):
    import importlib

    import primnorm.torch

    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    with pytest.raises(ImportError, match=r"PyTorch 2\.7 or later; found 2\.6"):
        importlib.reload(primnorm.torch)

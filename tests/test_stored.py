"""What each format version stored still works. The scripts in `stored/` made the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primnorm as pn
import primnorm.gguf
from tests.safety.oracle import arrays_of
from tests.support import assert_same_bits, need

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


@pytest.mark.parametrize("file", ["model_1.pt", "model_2.pt"])
def test_a_converted_model(torch, file):
    model, images, expected = torch.load(STORED / file, weights_only=False)
    assert repr(model).count("primnorm.") == len(model)
    y = model(images.requires_grad_())
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)
    assert np.isfinite(torch.autograd.grad(y[..., 0].sum(), images)[0].numpy()).all()


@pytest.fixture(scope="module")
def second():
    return pickle.loads((STORED / "values_2.pickle").read_bytes())


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [
        ("uint4", ("packed_bits", "blocks", "dequantized")),
        ("float4_e2m1fn", ("packed_mx", "mx_blocks", "dequantized_mx")),
    ],
)
def test_packed_bits_and_block_scales(second, dtype, keys):
    data, quant, expected = map(second.get, keys)
    assert quant.dtype is None and pn.quantize(second["x"], quant).dtype == np.int8
    assert_same_bits(pn.dequantize(pn.unpack_bits(data, dtype, expected.shape), quant), expected)
    assert_same_bits(pn.pack_bits(pn.quantize(second["x"], quant, dtype=dtype)), data)


@pytest.mark.slow
def test_gguf_blocks(second):
    for qtype, (data, expected) in second["gguf"].items():
        assert_same_bits(pn.gguf.dequantize(data, qtype), expected)
        assert_same_bits(pn.gguf.quantize(second["x"], qtype), data)


def test_custom_steps_and_comparisons(second):
    for step, expected in second["steps"]:
        assert_allclose(pn.apply(second["x"], step), expected, 1e-5)


def test_stats_with_a_count_for_each_set(second):
    assert second["counted_stats"].count.tolist() == (second["x"] <= 1).sum(1).tolist()


@pytest.mark.slow
def test_another_librarys_converted_layer(torch):
    need("transformers")
    layer, tokens, expected = torch.load(STORED / "foreign_2.pt", weights_only=False)
    assert list(need("primnorm.torch").converted(layer)) == [""]
    torch.testing.assert_close(layer(tokens), expected)


@pytest.fixture(scope="module")
def third():
    return pickle.loads((STORED / "values_3.pickle").read_bytes())


def test_quants_that_name_their_dtype_and_int4_codes_held_in_int8(third):
    for name, (quant, codes, expected) in third["quantized"].items():
        assert quant.dtype == name
        assert_same_bits(pn.dequantize(codes, quant), expected)
        assert pn.quantize(third["x"], quant).tolist() == codes.tolist()


def test_packed_rows(third):
    for name, (codes, data) in third["packed_rows"].items():
        assert_same_bits(pn.unpack_bits(data, name, codes.shape, axis=-1), codes)
        assert_same_bits(pn.pack_bits(codes, axis=-1), data)


@pytest.mark.slow
def test_further_gguf_formats(third):
    for qtype, (data, expected) in third["gguf"].items():
        assert_same_bits(pn.gguf.dequantize(data, qtype), expected)


def test_every_operation_of_a_formula(third):
    x = third["x"]
    for step, y, dx in third["steps"]:
        assert_allclose(pn.apply(x, step), y, rtol=1e-5, atol=1e-5)
        assert_allclose(pn.apply_backward(x[::-1], x, step), dx, rtol=1e-5, atol=1e-5)


def test_prepared_calls(third):
    for name, (op, arrays, expected) in third["prepared"].items():
        assert repr(op).startswith(name.removeprefix("gguf."))
        for got, wanted in zip(arrays_of(op(*arrays)), arrays_of(expected), strict=True):
            assert got.dtype == wanted.dtype
            assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_prepared_calls_keep_their_meaning():
    for op, x, expected in pickle.loads((STORED / "calls_3.pickle").read_bytes()):
        for each in op, pickle.loads(pickle.dumps(op)):
            got, wanted = (arrays_of(result)[0] for result in (each(x), expected))
            assert got.dtype == wanted.dtype
            assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.slow
def test_an_exported_program(torch):
    need("primnorm.torch")
    functional = torch.nn.functional

    def plain(x, weight):
        x = functional.group_norm(x, 2, weight).relu()
        x = functional.batch_norm(x, weight.detach(), weight.detach() ** 2)
        x = functional.avg_pool2d(functional.max_pool2d(x, 3, 1, 1), 2)
        x = functional.batch_norm(x, None, None, training=True)
        x, indices = functional.max_pool2d(x, 2, return_indices=True)
        return functional.rms_norm(functional.layer_norm(x, (2, 4)), (4,), weight), indices

    program = torch.export.load(STORED / "exported_3.pt2")
    x, weight = program.example_inputs[0]
    results = [function(x.requires_grad_(), weight) for function in (program.module(), plain)]
    gradients = [torch.autograd.grad(y[..., 0].sum(), x) for y, _ in results]
    torch.testing.assert_close(*zip(results, gradients, strict=True), atol=1e-4, rtol=1e-4)

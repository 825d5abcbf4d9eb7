"""`primnorm.gguf` has the bytes and values of the `gguf` package."""

import numpy as np
import pytest

import primnorm as pn
import primnorm.gguf as png
from tests.safety.isolation import python
from tests.support import assert_refused, assert_same, assert_same_bits, need, random_bits, sample

WRITTEN = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"
READ = *WRITTEN, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"


@pytest.fixture
def gguf():
    with np.errstate(all="ignore"):
        yield need("gguf")


def hard_blocks(rng):
    """Every magnitude, ties of rounding and of the largest value, and zeros."""
    magnitudes = np.float32(2) ** rng.integers(-120, 120, (400, 1), np.int8).astype(np.float32)
    ties = np.float32(rng.integers(-16, 17, (400, 32)) / 4)
    halves = np.float32(np.c_[np.full(200, 127), rng.integers(-254, 255, (200, 31)) / 2])
    powers = np.float32(2) ** np.arange(-100, 100, dtype=np.float32)[:, None]
    under_powers = np.nextafter(powers, 0, dtype=np.float32) * np.linspace(-1, 1, 32, dtype="f")
    plain = sample(rng, (400, 32))
    flat = np.float32([[0], [1.5], [-1e-42]]).repeat(32, 1)
    return np.vstack(
        [plain, plain * magnitudes, ties, halves, np.nextafter(halves, 0), under_powers, flat]
    )


@pytest.mark.parametrize("name", WRITTEN)
def test_the_bytes_of_the_package(rng, gguf, name):
    x, qtype = hard_blocks(rng), gguf.GGMLQuantizationType[name]
    assert_same_bits(png.quantize(x, qtype), gguf.quantize(x, qtype))


@pytest.mark.parametrize("name", READ)
def test_the_values_of_the_package_on_random_bytes(rng, gguf, name):
    qtype = gguf.GGMLQuantizationType[name]
    data = random_bits(rng, (3, 50, 7 * gguf.GGML_QUANT_SIZES[qtype][1]), np.uint8)
    got, expected = png.dequantize(data, name.lower()), gguf.dequantize(data, qtype)
    assert_same(got, expected)
    assert_same_bits(got[got == got], expected[got == got])


@pytest.mark.slow
def test_every_matrix_of_a_model(gguf):
    path = need("huggingface_hub").hf_hub_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"
    )
    matrices = [w for w in need("safetensors.numpy").load_file(path).values() if w.ndim == 2]
    assert len(matrices) == 211
    for name in WRITTEN:
        qtype = gguf.GGMLQuantizationType[name]
        for w in matrices:
            data = png.quantize(w, name)
            assert np.array_equal(data, gguf.quantize(w.astype(np.float32), qtype))
            assert np.array_equal(png.dequantize(data, name), gguf.dequantize(data, qtype))


@pytest.mark.slow
def test_other_dtypes_strides_and_out(rng):
    x = sample(rng, (64, 96), np.float16)
    data = png.quantize(x.astype(np.float32), "Q4_1")
    assert_same_bits(png.quantize(np.asfortranarray(x), "Q4_1"), data)
    out = np.zeros((64, 120), np.uint8)
    assert_same_bits(png.quantize(x[::-1], "Q4_1", out=out[::-1, ::2]), data[::-1])
    values = png.dequantize(data, "Q4_1")
    assert_same_bits(
        png.dequantize(out[:, ::2], "Q4_1", dtype="bfloat16"), pn.cast(values, "bfloat16")
    )
    assert_same_bits(png.dequantize(data.tobytes(), "Q4_1"), values.ravel())
    memory = np.zeros((64, 96), np.float32)
    memory.view(np.uint8)[:, :60] = data
    assert_same_bits(png.dequantize(memory.view(np.uint8)[:, :60], "Q4_1", out=memory), values)


@pytest.mark.parametrize("name", WRITTEN[:-1])
def test_a_nan_spoils_only_its_block(name):
    x = np.ones((2, 32), np.float32)
    x[0, 7] = np.nan
    assert np.isnan(png.dequantize(png.quantize(x, name), name)).sum(1).tolist() == [32, 0]


def test_empty_arrays():
    assert png.quantize(np.ones((0, 64)), "Q4_0").shape == (0, 36)
    assert png.dequantize(np.ones((3, 0), np.uint8), "Q6_K").shape == (3, 0)


def test_bad_input():
    x, data = np.ones((2, 32), np.float32), np.ones((2, 18), np.uint8)
    assert_refused(png.quantize, r"x has shape \(2, 31\).*32 values", x[:, 1:], "Q4_0", out=data)
    assert_refused(png.quantize, r"x has shape \(\)", 1.0, "Q4_0")
    assert_refused(
        png.quantize, "qtype must be one of .* to write; got 'Q4_K'", x, "Q4_K", out=data
    )
    assert_refused(png.quantize, "qtype must be a name", x, 2, out=data)
    assert_refused(png.quantize, "out must have dtype uint8", x, "Q4_0", out=data.view(np.int8))
    assert_refused(png.quantize, "out has shape", x, "Q8_0", out=data)
    assert_refused(png.dequantize, "data has shape .*34 bytes", data, "Q8_0", out=x)
    assert_refused(png.dequantize, "qtype must be one of .* to read", data, "IQ1_S", out=x)
    assert_refused(png.dequantize, "data must be bytes or an array of uint8", x, "Q4_0")
    assert_refused(png.dequantize, "dtype must be of a float type", data, "Q4_0", dtype="int8")


@pytest.mark.slow
def test_neither_module_is_imported_unasked():
    code = """if True:
        import sys, primnorm
        assert "primnorm.gguf" not in sys.modules
        import primnorm.gguf
        print("gguf" in sys.modules)
    """
    assert python("-c", code).strip() == "False"

"""`Layout`, `reorder` and `transpose`: where each element goes."""

import contextlib
import itertools

import numpy as np
import pytest

import primnorm as pn
from tests.reference.layouts import letters_of, padded_shape, to_layout
from tests.reference.narrowing import narrow, quantize
from tests.safety import pages
from tests.safety.pages import planning_for
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    U8,
    U16,
    assert_same,
    assert_same_bits,
    random_bits,
    sample,
)

ONE_OF_EACH_SIZE = [U8, BF16, F32, F64]


def random_tag(rng, letters):
    blocked = rng.choice(list(letters), rng.integers(0, 4))
    blocks = [f"{rng.choice([1, 2, 3, 4, 4, 8, 16])}{letter}" for letter in blocked]
    outer = [c.upper() if c in blocked else c for c in rng.permutation(list(letters))]
    return "".join(outer + blocks)


def random_problem(rng):
    """Letters, a logical shape and two tags, of at most some 100,000 elements."""
    while True:
        letters = "".join(rng.choice(list("abcdghinowxz"), rng.integers(1, 6), replace=False))
        shape = rng.choice([1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 70], len(letters)).tolist()
        tags = random_tag(rng, letters), random_tag(rng, letters)
        if all(np.prod(padded_shape(shape, letters, tag)) < 100_000 for tag in tags):
            return letters, shape, *tags


def scattered(rng, array):
    """The same values, with the axes in another memory order, some reversed or spaced out."""
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, 1, 1, -1, 2], array.ndim)
    storage = np.zeros(np.take(array.shape * abs(steps), order), array.dtype)
    view = storage.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]
    view[...] = array
    return view


def sized(tag, letters, shape):
    return pn.Layout(tag, **dict(zip(letters, shape, strict=True)))


def check_round_trip(logical, letters, src, dst):
    """Bits move exactly, the padding of the input is not read and that of the result is 0."""
    there = pn.reorder(to_layout(logical, letters, src, 7), sized(src, letters, logical.shape), dst)
    assert there.flags.c_contiguous
    assert_same_bits(there, to_layout(logical, letters, dst))
    back = pn.reorder(there, dst, sized(src, letters, logical.shape))
    assert_same_bits(back, to_layout(logical, letters, src))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_random_layouts_round_trip(rng, dtype, seed):
    for _ in range(40):
        letters, shape, src, dst = random_problem(rng)
        print(shape, letters, src, dst)
        check_round_trip(random_bits(rng, shape, dtype), letters, src, dst)


@pytest.mark.parametrize(
    ("src_dtype", "dst_dtype"), [(F32, F32), (F32, BF16), (U8, F32), (F64, F16), (E5M2, I16)]
)
def test_random_strides_and_conversions(rng, src_dtype, dst_dtype):
    for _ in range(60):
        letters, shape, src, dst = random_problem(rng)
        print(shape, letters, src, dst)
        logical = sample(rng, shape, src_dtype)
        x = scattered(rng, to_layout(logical, letters, src, 7))
        expected = to_layout(narrow(logical, dst_dtype), letters, dst)
        assert_same(pn.reorder(x, sized(src, letters, shape), dst, dtype=dst_dtype), expected)
        out = scattered(rng, np.full_like(expected, 5))
        assert pn.reorder(x, src, sized(dst, letters, shape), out=out) is out
        assert_same(out, expected)


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize(
    ("shape", "src", "dst"),
    [
        ((2, 19, 5, 7), "nchw", "nChw8c"),
        ((2, 3, 5, 7), "nhwc", "nChw16c"),
        ((2, 35, 5, 7), "nChw8c", "nChw16c"),
        ((2, 100, 3, 5), "nChw48c", "nChw32c"),
        ((2, 96, 3, 5), "nChw48c", "nChw32c"),
        ((2, 23, 3, 5), "nChw5c", "nChw7c"),
        ((18, 19, 3, 2), "nchw", "NChw16n16c"),
        ((3, 3, 10, 20), "hwio", "OIhw4i16o4i"),
        ((2, 20, 10, 3, 3), "goihw", "gOIhw4i16o4i"),
        ((20, 10, 3, 3), "OIhw4i16o4i", "OIhw8o8i"),
        ((19, 1, 1, 3, 3), "goihw", "Goihw16g"),
        ((70, 130), "ab", "BA16a64b4a"),
        ((2, 3, 4, 5), "abcd", "acbd"),
        ((2, 1, 2, 3, 2, 2, 1, 2, 2, 3, 2, 2), "abcdefghijkl", "lbjDhfgeickA2a2d"),
    ],
)
def test_named_layouts(rng, shape, src, dst, dtype):
    check_round_trip(random_bits(rng, shape, dtype), letters_of(src), src, dst)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize(
    ("shape", "src", "dst"),
    [
        ((1024, 1024), "ab", "ba"),
        ((1, 67, 113, 111), "nchw", "nhwc"),
        ((601, 577, 3), "hwc", "chw"),
        ((4, 70, 56, 57), "nchw", "nChw16c"),
        ((300, 330, 3, 3), "oihw", "OIhw4i16o4i"),
    ],
)
def test_sizes_that_are_tiled_and_threaded(rng, shape, src, dst, dtype):
    check_round_trip(random_bits(rng, shape, dtype), src, src, dst)


def test_a_twice_blocked_element_is_at_its_documented_offset():
    weights = np.zeros((20, 10, 3, 3), F32)
    weights[17, 6, 1, 2] = 1
    blocked = pn.reorder(weights, "oihw", "OIhw4i16o4i")
    assert blocked.shape == (2, 1, 3, 3, 4, 16, 4)
    assert np.flatnonzero(blocked).tolist() == [3654]


@pytest.mark.parametrize("tag", ["nChw16c", "NCHW16c", "nchw16c", "NCHW16C"])
def test_case_carries_no_meaning(rng, tag):
    x = sample(rng, (2, 3, 4, 19))
    assert_same(pn.reorder(x, "NHWC", tag), to_layout(x, "nhwc", "nChw16c"))


def test_where_a_true_size_comes_from(rng):
    logical = sample(rng, (2, 19, 5))
    blocked = to_layout(logical, "ncw", "nCw8c")
    assert_same(pn.reorder(blocked, pn.Layout("nCw8c", c=19), "ncw"), logical)
    assert_same(pn.reorder(blocked, "nCw8c", pn.Layout("ncw", c=19)), logical)
    assert_same(pn.reorder(blocked, "nCw8c", "ncw", out=np.empty_like(logical)), logical)
    per_channel = pn.Quant(np.ones(19, F32), axis="c")
    assert_same(pn.reorder(blocked, "nCw8c", "ncw", src_quant=per_channel), logical)
    assert_same(pn.reorder(blocked, "nCw8c", "ncw"), np.pad(logical, [(0, 0), (0, 5), (0, 0)]))


def test_dst_defaults_to_src_and_padding_is_cleaned(rng):
    logical = sample(rng, (2, 19, 5))
    dirty, layout = to_layout(logical, "ncw", "nCw8c", np.nan), pn.Layout("nCw8c", c=19)
    assert_same(pn.reorder(dirty, layout), to_layout(logical, "ncw", "nCw8c"))
    assert_same(pn.reorder(dirty, layout, out=dirty), to_layout(logical, "ncw", "nCw8c"))


def test_without_layouts_the_axes_stay_and_the_result_is_a_c_contiguous_copy(rng):
    for x in (sample(rng, (9, 20)), sample(rng, (9, 20)).T):
        y = pn.reorder(x)
        assert y.flags.c_contiguous
        assert not np.shares_memory(x, y)
        assert_same(y, x)


@pytest.mark.parametrize("dtype", [F16, E4M3, E5M2, I32, U16, "int64", "bool"])
def test_transpose_moves_bits(rng, dtype):
    for _ in range(20):
        shape = rng.choice([1, 2, 3, 8, 17, 33], rng.integers(1, 5))
        x = rng.random(shape) < 0.5 if dtype == "bool" else random_bits(rng, shape, dtype)
        axes = tuple((rng.permutation(x.ndim) - x.ndim * rng.integers(0, 2, x.ndim)).tolist())
        y = pn.transpose(x, axes)
        assert y.flags.c_contiguous
        assert not np.shares_memory(x, y)
        assert_same_bits(y, x.transpose(axes))


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "S3", "U5", "M8[s]", "i2,f4"])
def test_any_dtype_without_objects_can_be_moved(rng, dtype):
    x = rng.integers(0, 999, (5, 18, 7)).astype(dtype)
    assert_same_bits(pn.transpose(x), x.T)
    assert_same_bits(pn.reorder(x, "abc", "acb"), x.transpose(0, 2, 1))


def test_transpose_at_every_size_around_the_tiles(rng):
    for rows in range(1, 36):
        for columns in (*range(1, 10), 15, 16, 17, 31, 32, 33, 65):
            x = sample(rng, (rows, columns))
            assert_same(pn.transpose(x), x.T)


def test_transpose_converts_and_works_in_place(rng):
    x = sample(rng, (67, 67))
    expected = x.T.copy()
    assert_same(pn.transpose(x, dtype=BF16), narrow(expected, BF16))
    assert pn.transpose(x, out=x) is x
    assert_same(x, expected)


def test_saturate_applies_to_a_pure_layout_change():
    largest = np.finfo(F16).max
    x = np.array([[np.inf, 1], [np.nan, -np.inf]], F16)
    expected = np.array([[largest, np.nan], [1, -largest]], F16)
    assert_same(pn.reorder(x, "ab", "ba", saturate=True), expected)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_every_way_of_transposing_stays_within_its_arrays(rng, dtype):
    sides = [2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 48, 49, 64, 65]
    for rows, columns in itertools.product(sides, sides):
        x, fence = random_bits(rng, (2, rows, columns), dtype), pages.Fence(rng.integers(2))
        expected = x.transpose(0, 2, 1)
        out = fence(np.zeros_like(expected))
        assert_same_bits(pn.transpose(fence(x), (0, 2, 1), out=out), expected)
        assert fence.is_intact()


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("block", [4, 8, 16, 64])
def test_padding_is_zero_in_every_way_of_transposing(rng, block, dtype):
    for channels, pixels in itertools.product([1, 3, block + 2], [3, 7, 16, 20, 49, 200]):
        logical = random_bits(rng, (2, channels, pixels), dtype)
        check_round_trip(logical, "ncw", "ncw", f"nCw{block}c")


@pytest.mark.parametrize("src", ["oiw", "wio"])
def test_weights_are_quantized_and_packed_for_any_number_of_taps(rng, src):
    for outputs, taps in itertools.product([16, 32, 48, 80], [1, 4, 5, 9, 15, 16, 17]):
        w = sample(rng, (outputs, 32, taps))
        x = pages.Fence(at_end=True)(to_layout(w, "oiw", src))
        got = pn.reorder(x, src, "OIw4i16o4i", dst_quant=pn.Quant(0.05), dtype=I8)
        assert_same(got, to_layout(quantize(w, I8, 0.05, 0, F32), "oiw", "OIw4i16o4i"))


def channels_reversed(array, tag, is_reversed):
    """The same values between protected pages, perhaps with the channels backwards in memory."""
    axes = (tag.index("c"),) if is_reversed else ()
    return np.flip(pages.Fence(at_end=True)(np.flip(array, axes)), axes)


@pytest.mark.parametrize("machine", [None, "64 larger cores"])
@pytest.mark.parametrize(
    ("src_dtype", "dst_dtype", "has_post_op"), [(U8, U8, False), (U8, F32, True), (F32, U8, True)]
)
def test_reversed_channels(rng, src_dtype, dst_dtype, has_post_op, machine):
    layouts = [("hwc", "chw"), ("chw", "hwc"), ("hwc", "hwc"), ("hwc", "whc")]
    shapes = [(2, 5, 3), (37, 61, 2), (67, 71, 3), (40, 33, 4), (9, 11, 5)]
    with pages.planning_for(machine) if machine else contextlib.nullcontext():
        for (src, dst), shape in itertools.product(layouts, shapes):
            image, factors = sample(rng, shape, src_dtype), sample(rng, (1, 1, shape[-1]))
            steps = [pn.post.mul(to_layout(factors, "hwc", dst))] if has_post_op else []
            expected = to_layout(narrow(image * factors if steps else image, dst_dtype), "hwc", dst)
            for reverses_x, reverses_out in [(True, False), (False, True), (True, True)]:
                print(src, dst, shape, reverses_x, reverses_out)
                x = channels_reversed(to_layout(image, "hwc", src), src, reverses_x)
                out = channels_reversed(np.full_like(expected, 5), dst, reverses_out)
                assert_same(pn.reorder(x, src, dst, post_ops=steps, out=out), expected)


def test_channels_are_reversed_in_place(rng):
    photo = sample(rng, (40, 50, 3), U8)
    expected = photo[..., ::-1].copy()
    assert_same(pn.reorder(photo[..., ::-1], out=photo), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("start", [1, 2, 4, 7, 15])
def test_a_streamed_transposition_into_rows_that_start_within_a_cache_line(rng, start, dtype):
    x = rng.standard_normal((3, 1040, 24)).astype(dtype)
    memory = np.zeros(x.size + 32, dtype)
    start += -memory.ctypes.data % 64 // x.itemsize
    out = memory[start:][: x.size].reshape(3, 24, 1040)
    with planning_for("64 larger cores"):
        assert "streaming" in str(pn.explain(pn.transpose, x, (0, 2, 1), out=out))
        assert_same(pn.transpose(x, (0, 2, 1), out=out), x.transpose(0, 2, 1))
    assert np.count_nonzero(memory) == x.size

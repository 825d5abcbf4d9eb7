"""Pictures whose pixels are flipped, reversed or have gaps, and pixels that move as a whole."""

import numpy as np
import pytest

import primnorm as pn
from tests.safety.pages import Fence, planning_for
from tests.support import F32, F64, U8, U16, assert_same_bits, sample

VIEWS = {
    "flipped": lambda x: x[:, ::-1],
    "reversed colours": lambda x: x[..., ::-1],
    "turned half way": lambda x: x[::-1, ::-1, ::-1],
    "without the last colour": lambda x: x[..., :-1],
    "flipped without the first": lambda x: x[:, ::-1, 1:],
    "one colour": lambda x: x[..., -1],
    "every other colour": lambda x: x[..., ::2],
    "every third pixel": lambda x: x[:, ::3],
    "turned left": np.rot90,
    "turned right": lambda x: np.rot90(x, -1),
    "transposed": lambda x: x.swapaxes(0, 1),
}


def pictures(rng, dtype):
    """Each touches a protected page at one end."""
    for channels in (2, 3, 4, 5):
        for width in (1, 2, 5, 16, 17, 22, 43, 64, *rng.integers(65, 300, 2)):
            x = sample(rng, (int(rng.integers(1, 40)), width, channels), dtype)
            yield Fence(at_end=bool(rng.integers(2)))(x)


@pytest.mark.parametrize("dtype", [U8, U16, F32, F64])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_copied_and_converted_exactly(rng, view, dtype):
    for x in map(VIEWS[view], pictures(rng, dtype)):
        fence, axes = Fence(at_end=True), tuple(range(x.ndim))
        assert_same_bits(pn.transpose(x, axes, out=fence(np.zeros(x.shape, dtype))), x.copy())
        assert fence.is_intact()
        assert_same_bits(pn.transpose(x, axes, dtype=F64), x.astype(F64))


@pytest.mark.parametrize("view", VIEWS)
def test_and_written_to_in_many_tiles(rng, view):
    with planning_for("64 cores"):
        for x in pictures(rng, U8):
            expected, values = x.copy(), sample(rng, VIEWS[view](x).shape, U8)
            VIEWS[view](expected)[...] = values
            pn.cast(values, U8, out=VIEWS[view](x))
            assert_same_bits(x, expected)


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("dtype", [U8, F32, F64])
def test_a_view_is_resized_as_its_copy_is(rng, method, dtype):
    for picture in pictures(rng, dtype):
        x = VIEWS[rng.choice(list(VIEWS)[:7])](picture)
        size = tuple(rng.integers(1, 2 * np.array(x.shape[:2]) + 2).tolist())
        options = {"method": method, "antialias": False, "layout": "hwc"[: x.ndim]}
        expected = pn.resize(x.astype(F64, order="C"), size, **options)
        bound = 0.501 if dtype == U8 else 4e-6 * abs(x).max()
        expected = expected.clip(0, 255) if dtype == U8 else expected
        assert abs(pn.resize(x, size, **options) - expected).max() <= bound

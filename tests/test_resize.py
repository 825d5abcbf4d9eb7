"""`resize` and its backward pass, against the float64 reference, PyTorch and Pillow."""

import numpy as np
import pytest

import primnorm as pn
from primnorm._plan import tuning
from tests.reference import layouts
from tests.reference import resize as reference
from tests.support import (
    BF16,
    CHANNEL,
    F16,
    F32,
    F64,
    FLOATS,
    FULL,
    I8,
    INTEGERS,
    U8,
    ResizeCase,
    Scaling,
    assert_close,
    assert_refused,
    assert_same,
    assert_same_bits,
    assert_same_for_any_thread_count,
    need,
    random_bits,
    sample,
    slow_but_for,
    with_operands,
)

SAMPLINGS = {
    "nearest": {"method": "nearest"},
    "linear": {"method": "linear"},
    "cubic": {"method": "cubic"},
    "lanczos": {"method": "lanczos"},
    "plain linear": {"method": "linear", "antialias": False},
    "plain cubic": {"method": "cubic", "antialias": False},
    "aligned linear": {"method": "linear", "antialias": False, "align_corners": True},
    "aligned cubic": {"method": "cubic", "antialias": False, "align_corners": True},
}
WEIGHTED = [name for name in SAMPLINGS if name != "nearest"]
TAGS = "nchw", "nhwc", "ncw", "nwc", "ncdhw", "ndhwc", "nChw8c", "nChw16c", "hwc", "chwn", "nhcw"


def random_case(rng, tag, sampling, channels=(1, 3, 4, 19)):
    letters = layouts.letters_of(tag)
    rank = len(set(letters) & set("dhw"))
    limits = [12, 40, 90][-rank:]
    spatial, size = ([int(rng.integers(1, rng.choice([4, n, n]))) for n in limits] for _ in "xy")
    size = [n if rng.random() < 0.15 else m for n, m in zip(spatial, size, strict=True)]
    shape = int(rng.integers(1, 4)) if "n" in letters else 1, int(rng.choice(channels)), *spatial
    return ResizeCase(shape, size, tag, **SAMPLINGS[sampling])


def check_both_passes(rng, case, dtype=F32):
    case.check(sample(rng, case.shape, dtype))
    dy = sample(rng, case.result_shape, dtype)
    case.assert_gradient(case.backward(dy), dy)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_random_sizes(rng, sampling):
    for _ in range(25):
        check_both_passes(rng, random_case(rng, str(rng.choice(["nchw", "nhwc"])), sampling))


@pytest.mark.parametrize("tag", slow_but_for(["ncw", "ndhwc", "nChw16c"], TAGS))
def test_layouts(rng, tag):
    for _ in range(20):
        check_both_passes(rng, random_case(rng, tag, str(rng.choice(["cubic", "nearest"]))))


@pytest.mark.parametrize("dtype", slow_but_for([U8, F64], [*FLOATS, *INTEGERS]))
def test_dtypes_stay(rng, dtype):
    for _ in range(8):
        case = random_case(rng, "nhwc", "cubic", channels=[3, 19])
        assert case.check(sample(rng, case.shape, dtype)).dtype == dtype


@pytest.mark.parametrize(
    ("shape", "size", "tag"),
    [
        ((1, 3, 300, 1700), (131, 950), "nhwc"),
        ((1, 3, 70, 900), (333, 2100), "nhwc"),
        ((2, 1, 90, 5000), (200, 700), "nchw"),
        ((3, 70, 23, 19), (50, 41), "nchw"),
        ((1, 1, 30, 100, 400), (13, 210, 170), "ncdhw"),
        ((1, 1, 12, 100, 400), (31, 33, 470), "ncdhw"),
        ((1, 2500, 9, 30), (20, 11), "nhwc"),
        ((1, 19, 70, 400), (150, 900), "nhwc"),
    ],
)
@pytest.mark.parametrize("sampling", ["cubic", "nearest"])
def test_many_tiles(rng, shape, size, tag, sampling):
    check_both_passes(rng, ResizeCase(shape, size, tag, **SAMPLINGS[sampling]))


@pytest.mark.parametrize(
    ("shape", "size", "tag"),
    [
        ((1, 3, 30000), (19,), "ncw"),
        ((1, 1, 200_000), (1,), "ncw"),
        ((1, 3, 1500, 1100), (8, 5), "nhwc"),
        ((1, 1, 3000, 40), (20, 90), "nchw"),
        ((2, 1, 3, 4), (900, 1300), "nchw"),
        ((1, 19, 5000), (3,), "nwc"),
    ],
)
@pytest.mark.parametrize("sampling", slow_but_for(["cubic"], ["cubic", "nearest", "plain linear"]))
def test_windows_longer_than_a_table(rng, shape, size, tag, sampling):
    case = ResizeCase(shape, size, tag, **SAMPLINGS[sampling])
    check_both_passes(rng, case)
    case.check(np.full(shape, 0.1, F32))


@pytest.mark.parametrize("tag", ["nhwc", "nchw"])
@pytest.mark.parametrize("dtype", [U8, F32])
def test_halving_without_antialiasing_is_a_pool(rng, tag, dtype):
    case = ResizeCase((2, 3, 18, 74), (9, 37), tag, antialias=False)
    case.check(x := sample(rng, case.shape, dtype))
    plan = pn.explain(pn.resize, case.place(x), case.size, antialias=False, layout=tag)
    assert "PoolBlocks" in str(plan)


def test_a_long_axis_keeps_its_positions():
    """A ramp stays one, with more outputs than a thread keeps the sums of weights for."""
    n, m = 1_000_003, 7 * tuning.MOST_WEIGHT_TOTALS
    ramp, centres = np.arange(n, dtype=F64), (np.arange(m) + 0.5) * n / m - 0.5
    assert_close(pn.resize(ramp, m, axes=0, antialias=False), centres, 1e-9)
    assert_close(pn.resize(ramp, m, axes=0)[1:-1], centres[1:-1], 0.05)
    assert_same(pn.resize(ramp, m, axes=0, method="nearest"), np.floor(centres + 0.5))
    assert pn.resize_backward(np.ones(m), (n,), axes=0).sum() == pytest.approx(m, rel=1e-12)


@pytest.mark.parametrize("sampling", [name for name in SAMPLINGS if name != "lanczos"])
def test_pytorch_has_the_same_values_and_gradients(rng, torch, sampling):
    options = SAMPLINGS[sampling]
    for _ in range(15):
        is_smoothed = options["method"] != "nearest" and options.get("antialias", True)
        is_flat = is_smoothed or options["method"] == "cubic"
        tag = str(rng.choice(["nchw", "nhwc"] + ([] if is_flat else ["ncw", "ncdhw"])))
        case = random_case(rng, tag, sampling, channels=[3])
        if options["method"] == "nearest" or is_smoothed:
            # PyTorch breaks ties in float32, and mistakes a result of one column for a row.
            case = ResizeCase(case.shape, [n + 1 | 1 for n in case.size], tag, **options)
        x, dy = sample(rng, case.shape, F64), sample(rng, case.result_shape, F64)
        linear = ["linear", "bilinear", "trilinear"][len(case.size) - 1]
        mode = {"nearest": "nearest-exact", "linear": linear, "cubic": "bicubic"}[options["method"]]
        if mode == "nearest-exact" and not any(n % 2 for n in case.shape[2:]):
            continue
        tensor = torch.tensor(x, requires_grad=True)
        y = torch.nn.functional.interpolate(
            tensor, case.size, None, mode, options.get("align_corners"), antialias=is_smoothed
        )
        y.backward(torch.tensor(dy))
        assert_close(case.forward(x), y.detach().numpy(), 1e-11)
        assert_close(case.backward(dy), tensor.grad.numpy(), 1e-10)


@pytest.mark.parametrize("method", ["linear", "cubic", "lanczos"])
def test_pillow_has_the_same_values(rng, method):
    image = need("PIL.Image")
    theirs = image.Resampling[{"linear": "BILINEAR", "cubic": "BICUBIC"}.get(method, "LANCZOS")]
    for _ in range(25):
        x, size = sample(rng, rng.integers(1, 200, 2)), rng.integers(1, 200, 2).tolist()
        expected = np.asarray(image.fromarray(x).resize(size[::-1], theirs))
        assert_close(pn.resize(x, size, method=method, layout="hw"), expected, 4e-6 * abs(x).max())


@pytest.mark.parametrize("sampling", slow_but_for(["cubic", "plain cubic"], WEIGHTED))
@pytest.mark.parametrize("channels", [3, 19])
def test_nan_reaches_only_results_that_give_it_a_weight(rng, sampling, channels):
    """Whole ratios put zeros within the windows."""
    for shape, size in [((27, 45), (9, 15)), ((9, 15), (27, 45)), ((9, 45), (9, 17))]:
        case = ResizeCase((1, channels, *shape), size, "nhwc", **SAMPLINGS[sampling])
        x = np.where(rng.random(case.shape) < 0.005, np.nan, sample(rng, case.shape))
        x[0, 0, 4, 4] = np.nan
        assert 0 < np.isnan(case.check(x)).mean() < 0.9


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, F64, BF16, "int64", "uint64"]))
def test_the_same_size_touches_nothing(rng, dtype):
    x = random_bits(rng, (2, 3, 9, 21), dtype)
    if x.dtype.kind not in "iu":
        x[x != x] = np.inf
        x[0, 0, 0, :2] = -0.0, np.ones(1, f"u{x.itemsize}").view(dtype)[0]
    assert_same_bits(pn.resize(x, (9, 21), method="cubic"), x)
    assert_same_bits(pn.resize(x, (3, 9), method="cubic", layout="nhwc"), x)


def test_sums_near_the_largest_float_stay_finite():
    for dtype, value in [(F32, 3.3e38), (F64, 1.7e308)]:
        y = pn.resize(np.full((1, 3, 9, 21), value, dtype), (20, 13), method="cubic")
        np.testing.assert_allclose(y, value, rtol=4e-6)


def test_constant_bytes_stay_constant_and_nothing_is_clipped_between_axes(rng):
    levels = np.broadcast_to(np.arange(256, dtype=U8)[:, None, None, None], (256, 30, 50, 3)).copy()
    for size in (7, 11), (41, 77):
        y = pn.resize(levels, size, method="cubic", layout="nhwc")
        assert (y == levels[:, :1, :1]).all()
    case = ResizeCase((1, 3, 20, 20), (47, 47), "nhwc", method="cubic")
    case.check(rng.choice(np.array([0, 255], U8), case.shape))


@pytest.mark.parametrize(
    "dtype", slow_but_for([U8, "complex128"], [U8, F16, "int64", "?", "complex128", "S3", "M8[s]"])
)
def test_nearest_moves_bits(rng, dtype):
    for channels, size in (3, (30, 11)), (20, (5, 50)):
        x = random_bits(rng, (13, 29, channels), dtype)
        rows, columns = (
            (2 * np.arange(m) + 1) * n // (2 * m) for n, m in zip(x.shape, size, strict=False)
        )
        y = pn.resize(x, size, method="nearest", layout="hwc")
        assert_same_bits(y, x[rows][:, columns])


@pytest.mark.parametrize("sampling", ["cubic", "nearest"])
@pytest.mark.parametrize("tag", slow_but_for(["nhwc"], ["nhwc", "nchw", "nChw8c"]))
def test_post_ops_and_quantization(rng, sampling, tag):
    case = ResizeCase((2, 3, 17, 33), (9, 50), tag, **SAMPLINGS[sampling])
    x = sample(rng, case.shape, U8)
    steps = with_operands(rng, [("mul", CHANNEL), ("add", FULL), ("relu",)], case.result_shape)
    assert case.check(x, steps=steps).dtype == F32
    src = Scaling(rng.uniform(0.01, 0.02, 3).astype(F32), sample(rng, 3, U8), "c")
    case.check(x, src=src, dst=Scaling(0.03, 5), dtype=I8)


@pytest.mark.parametrize("step", [(1, 1, -1), (1, -1, 1), (-1, -1, -1), (2, 3, 1), (1, 1, 2)])
def test_crops_and_reversed_axes(rng, step):
    photo = sample(rng, (150, 1900, 3), U8)[5:-7, 11:-2][tuple(slice(None, None, n) for n in step)]
    for size in (40, 700), (170, photo.shape[1]), (30, 2500):
        expected = pn.resize(photo.copy(), size, method="cubic", layout="hwc")
        assert_same(pn.resize(photo, size, method="cubic", layout="hwc"), expected)


def test_a_photo_goes_to_its_place_in_a_batch_without_a_copy(rng):
    mean, std = np.float32([124, 116, 104]), np.float32([58, 57, 57])
    steps, batch = [pn.post.sub(mean), pn.post.div(std)], np.zeros((4, 3, 96, 80), F32)
    for slot, shape in zip(batch, [(300, 411), (50, 61), (99, 84), (4000, 50)], strict=True):
        crop = sample(rng, (*shape, 3), U8)[1:-2, 3:-1, ::-1]
        options = {"layout": "hwc", "post_ops": steps, "out": slot.transpose(1, 2, 0)}
        pn.resize(crop, (96, 80), **options)
        exact, _ = reference.resize(crop.transpose(2, 0, 1)[None], (96, 80))
        assert_close(slot.transpose(1, 2, 0), (exact[0].transpose(1, 2, 0) - mean) / std, 2e-5)
        assert "copies: none" in str(pn.explain(pn.resize, crop, (96, 80), **options))


@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize("shape", [(60, 90), (3000, 7)])
def test_out_in_another_order(rng, channels, shape):
    x = sample(rng, (2, channels, *shape))
    for source, out_order in (
        (x, (0, 2, 3, 1)),
        (x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2), range(4)),
    ):
        for size in (11, 400), (130, 31):
            expected = pn.resize(source, size)
            out = np.zeros_like(expected.transpose(out_order), order="C").transpose(
                np.argsort(out_order)
            )
            assert_close(pn.resize(source, size, out=out), expected, 1e-5)


def test_axes_name_any_order(rng):
    x = sample(rng, (5, 20, 6, 30))
    expected = pn.resize(x.transpose(0, 2, 3, 1).copy(), (11, 45))
    assert_close(pn.resize(x, (11, 45), axes=(3, 1)).transpose(0, 2, 3, 1), expected, 1e-5)
    assert pn.resize(x, 7, axes=1).shape == (5, 7, 6, 30)
    assert pn.resize(x[:0], 7).shape == (0, 20, 7, 7)
    assert pn.resize(np.asfortranarray(x), 7).flags.f_contiguous


def test_new_sizes_need_few_plans_and_no_kernels(rng, monkeypatch):
    from primnorm._call import execution

    def photo():
        return sample(rng, (*rng.integers(20, 900, 2), 3), U8)

    pn.resize(photo(), (100, 100), layout="hwc")
    plans, link = [], execution.link
    monkeypatch.setattr(execution, "link", lambda plan: plans.append(plan) or link(plan))
    for _ in range(60):
        pn.resize(photo(), rng.integers(100, 300, 2).tolist(), layout="hwc")
    assert len(plans) <= 4
    kernels = {stage.spec for plan in plans for phase in plan.phases for stage in phase.stages}
    assert len(kernels) <= 6


def test_any_thread_count_gives_the_same_bits(rng):
    x = sample(rng, (1, 3, 700, 900))
    calls = [
        (pn.resize, x, (333, 1200)),
        (pn.resize, x, (2, 3)),
        (pn.resize_backward, x, (1, 3, 99, 2000)),
    ]
    assert_same_for_any_thread_count(lambda: [function(*rest) for function, *rest in calls])


@pytest.mark.parametrize(
    ("named", "size", "options"),
    [
        ("size", 0, {}),
        ("size", (4, -1), {}),
        ("size", 4.0, {}),
        ("size", (4, 2.5), {}),
        ("size", True, {}),
        ("size", None, {}),
        ("size", (), {}),
        ("size", (4, 4, 4), {}),
        ("size", (4, 4, 4), {"layout": "nchw"}),
        ("size", 2**70, {}),
        ("method.*'lanczos'", 4, {"method": "bilinear"}),
        ("method", 4, {"method": 1}),
        ("antialias", 4, {"method": "lanczos", "antialias": False}),
        ("antialias", 4, {"antialias": "yes"}),
        ("align_corners", 4, {"align_corners": True}),
        ("align_corners", 4, {"align_corners": True, "antialias": False, "method": "nearest"}),
        ("axes or layout", 4, {"axes": 1, "layout": "nchw"}),
        ("src_quant", 4, {"src_quant": pn.Quant(np.ones(6, F32), axis=2)}),
        ("out has shape", 5, {}),
    ],
)
def test_bad_arguments(named, size, options):
    x, out = np.ones((1, 2, 6, 6), F32), np.zeros((1, 2, 4, 4), F32)
    assert_refused(pn.resize, named, x, size, out=out, **options)


def test_bad_shapes():
    x = np.ones((1, 2, 6, 6), F32)
    assert_refused(pn.resize, "absurdly large", x, 2**30)
    assert_refused(pn.resize, "empty spatial", x[:, :, :0], 4)
    assert_refused(pn.resize, "layout='dhw' or 'hwc'", x[0], (4, 4))
    assert_refused(pn.resize, "real numbers", x.astype(complex), 4)
    assert_refused(pn.resize_backward, "as many axes", x, (2, 6, 6))
    assert_refused(pn.resize_backward, "dy has shape", x, (1, 3, 4, 4))
    assert_refused(pn.resize_backward, "cannot be empty", x[:, :, :0], (1, 2, 4, 4))


@pytest.mark.parametrize("tag", slow_but_for(["hw"], ["hw", "hwc", "nchw"]))
def test_long_windows_beside_an_axis_that_grows(rng, tag):
    """They are gone through once, in a phase of their own."""
    channels = 1 if tag == "hw" else 9
    for shape, size in ((3, 1500), (70, 4)), ((1500, 3), (4, 70)):
        case = ResizeCase((1, channels, *shape), size, tag, method="cubic")
        x = sample(rng, case.shape)
        case.check(x)
        case.assert_gradient(case.backward(dy := sample(rng, case.result_shape)), dy)
        assert "phase 2" in str(pn.explain(pn.resize, case.place(x), size, layout=tag))

"""Bad arguments raise an error that names them, before anything is written.

Each table gives a valid call, then changes to it, each with a pattern for its message.
"""

import numpy as np
import pytest

import primnorm as pn
from tests.support import F32, I8, U8, assert_refused


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def refuse(function, valid, result, named, changes):
    """A change may be a lambda, where building its value could be what raises."""

    def call(**out):
        built = {name: value() if callable(value) else value for name, value in changes.items()}
        return function(**(valid | built), **out)

    assert_refused(call, named)
    assert_refused(call, f"{named}|out", out=np.full(result, 99, changes.get("dtype", F32)))


def table(*rows):
    ids = [f"{index}-{'+'.join(changes)}" for index, (_, changes) in enumerate(rows)]
    return pytest.mark.parametrize(("named", "changes"), rows, ids=ids)


X = ones(2, 6, 4, 8)
BLOCKED = ones(2, 3, 4, 8, 8)


@table(
    ("weight", {"weight": ones(7)}),
    ("weight", {"weight": ones(1)}),
    ("weight", {"weight": ones(1, 8)}),
    ("weight", {"weight": ones(8, 4), "axis": (3, 2)}),
    ("weight", {"weight": ones(8, dtype=np.complex64)}),
    ("bias", {"bias": 1.0}),
    ("axis", {"axis": 4}),
    ("axis", {"axis": (1, -3)}),
    ("axis", {"axis": 1.5}),
    ("eps", {"eps": -1e-5}),
    ("eps", {"eps": np.nan}),
    ("var", {"mean": ones(2, 6, 4)}),
    ("mean", {"var": ones(2, 6, 4)}),
    ("var", {"mean": ones(2, 6, 4), "var": -ones(2, 6, 4)}),
    ("mean", {"mean": ones(2, 6, 4, 1), "var": ones(2, 6, 4)}),
    ("post_ops", {"post_ops": "swoosh"}),
    ("post_ops|clip", {"post_ops": "clip"}),
    ("post_ops", {"post_ops": [3]}),
    ("post_ops", {"post_ops": ["relu"] * 33}),
    ("post_ops|add", {"post_ops": lambda: pn.post.add(ones(7))}),
    ("post_ops|add", {"post_ops": lambda: pn.post.add(ones(3, 2, 6, 4, 8))}),
    ("approximate", {"post_ops": lambda: pn.post.gelu("fast")}),
)
def test_layer_norm(named, changes):
    refuse(pn.layer_norm, {"x": X}, X.shape, named, changes)


@table(
    ("groups", {"groups": 4}),
    ("groups", {"groups": 0}),
    ("groups", {"groups": 2.5}),
    ("weight", {"weight": ones(2)}),
    ("mean|var", {"mean": ones(2), "var": ones(2)}),
    ("x|layout", {"x": ones(6)}),
    ("layout", {"layout": "ncw"}),
    ("layout", {"layout": "oihw"}),
    ("layout", {"layout": "ncH8h"}),
    ("layout", {"layout": "nC4c8c"}),
    ("layout", {"layout": "nCw16c"}),
    ("layout", {"layout": lambda: pn.Layout("nchw", c=4)}),
    ("layout|weight", {"x": BLOCKED, "layout": "nChw8c", "weight": ones(16)}),
    (
        "layout|weight",
        {"x": BLOCKED, "layout": lambda: pn.Layout("nChw8c", c=18), "weight": ones(20)},
    ),
)
def test_group_norm(named, changes):
    refuse(pn.group_norm, {"x": X, "groups": 2}, changes.get("x", X).shape, named, changes)


def test_arguments_that_a_norm_does_not_have():
    assert_refused(pn.rms_norm, "mean", X, mean=ones(2, 6, 4), var=ones(2, 6, 4))
    assert_refused(pn.batch_norm, "positional", X, ones(6), ones(6))
    assert_refused(pn.instance_norm, "positional", X, ones(6), ones(6))


def test_an_axis_out_of_range_is_an_axis_error():
    for function in (pn.layer_norm, pn.moments):
        with pytest.raises(np.exceptions.AxisError):
            function(X, axis=-5)


def test_a_message_says_what_it_got_and_what_would_fit():
    assert_refused(pn.batch_norm, r"(?s)(?=.*weight)(?=.*\b13\b)(?=.*\b6\b)", X, weight=ones(13))


@table(
    ("residual", {"residual": ones(8)}),
    ("residual", {"residual": X.astype(I8)}),
    (r"\bx\b", {"x": X.astype(I8)}),
    ("sum_out", {"sum_out": ones(2, 6, 4, 7)}),
    ("sum_out", {"sum_out": X.astype(I8)}),
)
def test_add_norm(named, changes):
    refuse(pn.add_rms_norm, {"x": X, "residual": X}, X.shape, named, changes)


def test_add_norm_leaves_sum_out_alone_when_it_raises():
    sum_out = np.full_like(X, 99)
    assert_refused(pn.add_layer_norm, "sum_out", X, X, sum_out=sum_out[::-1], out=sum_out)
    assert_refused(pn.add_layer_norm, "weight", X, X, ones(7), sum_out=sum_out)
    assert (sum_out == 99).all()


@table(
    ("dy", {"dy": ones(2, 6, 4, 1)}),
    ("dy", {"dy": X.astype(I8)}),
    (r"\bx\b", {"x": X.astype(I8)}),
    ("dtype", {"dtype": I8}),
    ("weight", {"weight": ones(8)}),
    ("stats", {"stats": lambda: pn.Stats(ones(5), ones(5), 64)}),
    ("stats", {"stats": lambda: pn.Stats(None, ones(6), 64)}),
    ("stats", {"stats": (ones(6), ones(6))}),
    ("add_to_dx", {"add_to_dx": ones(7)}),
    ("post_ops|div", {"post_ops": lambda: pn.post.div(X)}),
    ("post_ops|maximum", {"post_ops": lambda: pn.post.maximum(X)}),
    ("post_ops|where", {"post_ops": lambda: pn.post.where(X > 0, X)}),
    ("operand", {"post_ops": lambda: pn.post.add(ones(8)), "return_operand_grads": True}),
)
def test_norm_backward(named, changes):
    valid = {"dy": X, "x": X, "weight": None, "bias": None}
    refuse(pn.batch_norm_backward, valid, X.shape, named, changes)


@pytest.mark.parametrize("function", [pn.max_pool, pn.avg_pool])
@table(
    ("kernel", {"kernel": 0}),
    ("kernel", {"kernel": True}),
    ("kernel", {"kernel": (2, True)}),
    ("kernel", {"kernel": 2.5}),
    ("kernel", {"kernel": (2, 2, 2), "layout": "nchw"}),
    ("kernel|window", {"kernel": 5}),
    ("layout=", {"kernel": (2, 2, 2)}),
    ("layout=", {"x": ones(8, 8, 3)}),
    ("layout=", {"x": ones(8, 8), "kernel": (2, 2)}),
    ("layout", {"x": ones(8, 8), "layout": "nc"}),
    ("stride", {"stride": 0}),
    ("stride", {"stride": (2, 2, 2)}),
    ("dilation", {"dilation": -1}),
    ("padding", {"padding": -1}),
    ("padding", {"padding": "full"}),
    ("padding", {"padding": (1, 1, 1, 1)}),
    ("padding|window", {"padding": 2}),
    ("padding|window", {"padding": ((0, 0), (0, 2))}),
    ("padding|window", {"padding": 1, "dilation": (5, 1), "stride": 1}),
    ("ceil_mode", {"padding": "same", "ceil_mode": True}),
    ("ceil_mode", {"padding": "valid", "ceil_mode": True}),
    (r"\bx\b|empty", {"x": ones(2, 6, 0, 8), "padding": "same"}),
    ("src_quant", {"src_quant": lambda: pn.Quant(ones(4), axis=2)}),
)
def test_sliding_pools(function, named, changes):
    refuse(function, {"x": X, "kernel": 2}, (2, 6, 2, 4), named, changes)


def test_options_of_one_pool():
    out = ones(2, 6, 2, 4)
    assert_refused(pn.avg_pool, "divisor", X, 2, divisor=0, out=out)
    assert_refused(pn.max_pool, "taps", X, 2, return_indices=True, return_taps=True, out=out)


@pytest.mark.parametrize("function", [pn.adaptive_max_pool, pn.adaptive_avg_pool])
@table(
    ("output_size", {"output_size": 0}),
    ("output_size", {"output_size": True}),
    ("output_size", {"output_size": (2, 2, 2), "layout": "nchw"}),
    ("layout=", {"x": ones(8, 8, 3)}),
    (r"\bx\b|empty", {"x": ones(2, 6, 0, 8)}),
)
def test_adaptive_pools(function, named, changes):
    refuse(function, {"x": X, "output_size": 2}, (2, 6, 2, 2), named, changes)


POSITIONS = np.zeros((2, 6, 2, 4), np.int64)


@table(
    ("dy", {"dy": ones(2, 6, 2, 3)}),
    (r"\bx\b", {"x": X.shape}),
    ("indices", {"indices": POSITIONS[:1]}),
    ("indices", {"indices": POSITIONS.astype(F32)}),
    ("taps", {"taps": POSITIONS[:1].astype(U8)}),
    ("taps", {"indices": POSITIONS, "taps": POSITIONS.astype(U8)}),
)
def test_max_pool_backward(named, changes):
    valid = {"dy": ones(2, 6, 2, 4), "x": X, "kernel": 2}
    refuse(pn.max_pool_backward, valid, X.shape, named, changes)


@pytest.mark.parametrize(
    ("name", "value"), [("indices", 32), ("indices", -1), ("indices", 2**32), ("taps", 4)]
)
def test_a_position_out_of_range(name, value):
    dy = ones(2, 6, 2, 4)
    if name == "taps":
        positions = POSITIONS.astype(U8)
    else:
        _, positions = pn.max_pool(X, 2, return_indices=True)
    positions[-1, -1, -1, -1] = value
    with pytest.raises(ValueError, match=name):
        pn.max_pool_backward(dy, X.shape, 2, **{name: positions})
    if name == "indices":
        with pytest.raises(ValueError, match=name):
            pn.adaptive_max_pool_backward(dy, X.shape, indices=positions)


@pytest.mark.parametrize(
    "tag", ["nchh", "nchw8", "nchw8x", "nChw0c", "n8chw", "nc-hw", 4, "abcdefghijklm"]
)
def test_a_malformed_tag(tag):
    assert_refused(pn.Layout, "tag|layout", tag)


@pytest.mark.parametrize("sizes", [{"x": 3}, {"c": -1}, {"c": 2.5}], ids=str)
def test_malformed_sizes(sizes):
    assert_refused(pn.Layout, rf"size|\b{next(iter(sizes))}\b", "nChw8c", **sizes)


@table(
    ("src", {"src": None}),
    ("dst", {"dst": "oihw"}),
    ("dst", {"dst": "nwc"}),
    ("src|layout", {"src": "ncw", "dst": "nwc"}),
    ("src|layout", {"x": BLOCKED, "src": "nChw16c"}),
    ("src|layout", {"x": BLOCKED, "src": lambda: pn.Layout("nChw8c", c=25)}),
    ("dst|layout", {"dst": lambda: pn.Layout("nhwc", c=5)}),
    ("scale", {"src_quant": lambda: pn.Quant(np.inf)}),
    ("scale", {"src_quant": lambda: pn.Quant([1, 1, 1, np.nan], axis="h")}),
    ("scale|src_quant", {"src_quant": lambda: pn.Quant(ones(5), axis="c")}),
    ("scale|src_quant", {"src_quant": lambda: pn.Quant(ones(2, 6), axis="cn")}),
    ("axis", {"src_quant": lambda: pn.Quant(ones(6))}),
    ("axis", {"src_quant": lambda: pn.Quant(ones(6), axis="o")}),
    ("axis", {"src_quant": lambda: pn.Quant(ones(6), axis=4)}),
    ("axis", {"x": BLOCKED, "src": "nChw8c", "src_quant": lambda: pn.Quant(ones(2), axis=0)}),
    ("zero.point", {"src_quant": lambda: pn.Quant(1.0, 3)}),
    ("zero.point", {"dst_quant": lambda: pn.Quant(1.0, 3), "dtype": F32}),
    ("zero.point", {"dst_quant": lambda: pn.Quant(1.0, 128), "dtype": I8}),
    ("zero.point", {"dst_quant": lambda: pn.Quant(1.0, -1), "dtype": U8}),
    ("zero.point", {"dst_quant": lambda: pn.Quant(1.0, 0.5), "dtype": U8}),
    ("dtype", {"dtype": "complex64"}),
    (r"\bx\b", {"x": X.astype(np.complex64), "dtype": F32}),
)
def test_reorder(named, changes):
    refuse(pn.reorder, {"x": X, "src": "nchw", "dst": "nhwc"}, (2, 4, 8, 6), named, changes)


def test_other_conversions():
    assert_refused(pn.reorder, "beta", X, beta=1.0)
    assert_refused(pn.cast, "dtype", X, "float7")
    assert_refused(pn.quantize, "zero.point", X, 0.5, 200)
    for axes in [(0, 1, 2), (0, 1, 2, 2), (0, 1, 2, 4)]:
        assert_refused(pn.transpose, "ax[ei]s", X, axes)


def test_pack_weights():
    assert_refused(pn.pack_weights, r"src|dst|\bo\b", X, "nchw", "nhwc")
    assert_refused(pn.pack_weights, "zero.point", X, "oihw", "hwio", dst_quant=pn.Quant(1.0, 3))
    assert_refused(pn.pack_weights, "scale_adjust", X, "oihw", "hwio", scale_adjust=np.nan)


def test_a_newcomer_is_shown_the_way():
    volume = ones(4, 6, 8)
    assert_refused(pn.max_pool, "did you mean 'dhw'", volume, 2, layout="zyx")
    assert_refused(pn.resize, "space..? .*axes=", volume, 2, layout="hyx")
    assert_refused(pn.gaussian_filter, "get_axis_num", volume, 2, axes=("y", "x"))
    softmax = pn.prepare(pn.softmax, volume, mask=volume > 0)
    assert_refused(softmax, r"primnorm.softmax\(..., mask=", volume, mask=volume > 0)

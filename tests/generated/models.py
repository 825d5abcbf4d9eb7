"""Calls of the catalogue's functions, with drawn options and sizes.

A function that takes a layout gets drawn windows, layouts and options, as its signature allows.
Every function also gets its recipes from the catalogue.
"""

import contextlib
import functools
import math
from collections import defaultdict

import numpy as np
from hypothesis import strategies as st

from tests.safety.calls import RECIPES, filter_call, make, norm_call, pool_call, resize_call
from tests.support import BF16, F16, F32, F64, I32, U8

LARGEST_INPUT = 30_000  # elements
FLOATS = [F32] * 5 + [F64, F64, F16, BF16]
ANY_TYPE = [*FLOATS, U8, I32, "int64", "bool"]
# A recipe's data is of any type, but for these, whose `x` has a type or a range of its own.
KEEP_THEIR_DATA = "gguf.quantize", "cast"
PADDING_MODES = "edge", "reflect", "symmetric", "wrap"

channel_counts = st.sampled_from([*range(1, 10), *range(1, 10), 12, 16, 17, 33, 70])
lengths = st.sampled_from([1, 1, 1, 2, 2, 3]) | st.integers(1, 16) | st.integers(1, 70)
flags = st.booleans()


@functools.cache
def recipes_by_function():
    recipes = defaultdict(list)
    for recipe in RECIPES:
        recipes[make(recipe).name].append(recipe)
    return dict(recipes)


def takes_only_floats(name):
    return name.endswith("backward") or name.startswith("add_")


def layouts(draw, rank):
    spatial = "dhw"[3 - rank :]
    forms = ["nc{}", "n{}c", "n{}c", "nC{}8c", "c{}", "{}c", "c{}n"]
    return draw(st.sampled_from(forms)).format(spatial)


def shapes(draw, tag, channels, rank):
    """A logical shape."""
    shape = [draw(st.integers(1, 3)) if "n" in tag else 1, channels]
    shape += [draw(lengths) for _ in range(rank)]
    while math.prod(shape) > LARGEST_INPUT:
        shape[2 + np.argmax(shape[2:])] //= 2
    return tuple(shape)


def padding_modes(rank):
    return st.sampled_from(PADDING_MODES) | st.tuples(
        *[st.sampled_from([None, *PADDING_MODES])] * rank
    )


def window_options(draw, parameters, rank):
    def each_axis(values):
        return draw(st.tuples(*[st.sampled_from(values)] * rank) | st.sampled_from(values))

    kernel = each_axis([1, 2, 2, 3, 3, 3, 4, 5, 7, 13, 35] if rank < 3 else [1, 2, 3, 3, 5])
    options = {"kernel": kernel, "stride": each_axis([1, 1, 2, 2, 3, 5])}
    options["padding"] = draw(st.sampled_from([0, 1, "same", ((1, 0),) * rank]))
    extras = {
        "dilation": st.just(2),
        "ceil_mode": st.just(options["padding"] != "same"),
        "padding_mode": padding_modes(rank),
        "return_indices": flags,
        "count_include_pad": flags,
        "divisor": st.integers(1, 6),
        "skip_nan": flags,
        "ddof": st.integers(0, 2),
        "return_mean": flags,
    }
    # One at a time, since some exclude each other.
    extra = draw(st.sampled_from([None, None, *(name for name in extras if name in parameters)]))
    return options | ({extra: draw(extras[extra])} if extra else {})


def filter_options(draw, parameters, rank):
    options = {"padding_mode": draw(padding_modes(rank))}
    if "sigma" in parameters:
        sigma = st.tuples(*[st.sampled_from([0, 0.2, 0.5, 1, 3, 10])] * rank)
        return options | {"sigma": draw(sigma), "skip_nan": draw(flags)}
    weights = st.lists(st.sampled_from([-2, -0.3, 0, 0.7, 1]), min_size=1, max_size=9).map(tuple)
    return options | {"weights": [draw(weights) for _ in range(rank)]}


def _laid_out_model(draw, example):
    """For a function like that of the `example`."""
    name, parameters = example.name, example.parameters
    rank, channels = draw(st.integers(1, 3)), draw(channel_counts)
    tag, options = (
        layouts(draw, rank),
        {key: example.arguments[key] for key in {"p"} & set(parameters)},
    )
    if "kernel" in parameters:
        options |= window_options(draw, parameters, rank)
    if name.endswith("filter"):
        options |= filter_options(draw, parameters, rank)
    if name == "mode_pool":
        options["types"] = U8
    if name in ("median_pool", "mode_pool"):  # whose windows have a limit
        options["kernel"] = tuple(np.minimum(np.broadcast_to(options["kernel"], rank), 27).tolist())
    if "groups" in parameters:
        options["groups"] = draw(st.sampled_from([n for n in range(1, 71) if channels % n == 0]))
    if "stats" in parameters and draw(flags):
        options["stats"] = None  # for the forward's, once the data is known
    if "method" in parameters:
        options["method"] = draw(st.sampled_from(["linear", "cubic", "nearest", "lanczos"]))
        options["antialias"] = options["method"] == "lanczos" or draw(flags)
    if "indices" in parameters and draw(flags):
        options["extra"] = [draw(st.sampled_from(sorted({"indices", "taps"} & set(parameters))))]

    def sized(draw):
        shape, sizes = shapes(draw, tag, channels, rank), shapes(draw, tag, channels, rank)[2:]
        if "method" in parameters:
            return lambda rng: resize_call(rng, name, shape, sizes, tag, **options)
        if name.endswith("filter"):
            return lambda rng: filter_call(rng, name, shape, tag, **options)
        if "eps" in parameters:
            return lambda rng: norm_call(rng, name, shape, tag, **options)
        adapted = {} if "kernel" in parameters else {"output_size": tuple(min(n, 9) for n in sizes)}
        return lambda rng: pool_call(rng, name, shape, tag, **options, **adapted)

    return sized


def _recipe_model(draw, recipe):
    def sized(draw):
        m, n = draw(lengths), draw(lengths)
        return lambda rng: RECIPES[recipe](rng, m, n)

    return sized


def draw_model(draw, name):
    """A function that draws sizes, and returns one that makes a call from a generator."""
    recipes = recipes_by_function()[name]
    example = make(recipes[0])
    if "layout" in example.parameters and draw(st.integers(0, 4)) < 4:
        return _laid_out_model(draw, example)
    return _recipe_model(draw, draw(st.sampled_from(recipes)))


def draw_dtype(draw, name):
    """That of `x`, or None for the model's own."""
    if name in KEEP_THEIR_DATA:
        return None
    if name == "mode_pool":
        return draw(st.sampled_from([None, *ANY_TYPE[len(FLOATS) :]]))
    return draw(st.sampled_from([None] * 3 + (FLOATS if takes_only_floats(name) else ANY_TYPE)))


def made(maker, seed):
    """The call, or None if its windows do not fit its sizes."""
    with contextlib.suppress(ValueError):
        return maker(np.random.default_rng(seed))
    return None

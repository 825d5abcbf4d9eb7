"""Holds drawn calls to the reference."""

import contextlib
import itertools

import hypothesis
import numpy as np
from hypothesis import strategies as st

from tests.generated import data, models, views
from tests.reference.narrowing import extended_precision
from tests.safety import pages
from tests.safety.calls import Call
from tests.safety.oracle import FORWARD, arrays_of
from tests.support import fill_workspaces_with_nan

# Arguments whose values are free, so that one array may fill several of them.
FREE = "x", "dy", "residual", "add_to_dx", "operand", "weight", "bias", "scale", "out"


def with_data(call, rng, kind, dtype):
    if "x" not in call.arrays or call.name in models.KEEP_THEIR_DATA:
        return call
    x = call.arguments["x"]
    finds_maxima = "max" in call.name and (
        call.name.endswith("backward") or call.arguments.get("return_indices")
    )
    if finds_maxima and kind == "gaps":  # which of several NaNs wins is left open
        kind = "infinities"
    with np.errstate(all="ignore"):
        x = data.KINDS[kind](rng, x.shape, np.dtype(dtype or x.dtype))
    is_refused = "softmax" in call.name and x.dtype == np.int64  # beyond 2**53
    return call.but(x=np.asarray(x >> 11) if is_refused else x)


def sharable(call, kind):
    """Pairs of arguments that one array may fill."""
    arrays = {key: array for key, array in call.arrays.items() if key in FREE}
    return [
        (first, second)
        for (first, a), (second, b) in itertools.combinations(arrays.items(), 2)
        if (a.shape, a.dtype) == (b.shape, b.dtype) and (kind == "ordinary" or second == "out")
    ]


def forward_statistics(backward):
    options = {key: value for key, value in backward.arguments.items() if key in FORWARD}
    return Call(backward.name.removesuffix("_backward"), options).but(return_stats=True).run()[1]


def check(call, chains, shared):
    """Make the call on views. It must be right, and change no byte but those of `out`."""
    placed = {key: chains[key].place(array, key == "out") for key, array in call.arrays.items()}
    if shared:
        first, second = shared
        if second == "out":
            placed[first] = chains[first].place(call.arguments[first], is_written=True)
        placed[second] = placed[first]
    arrays = {key: view for key, (view, _) in placed.items()}
    before = {key: (view.copy(), memory.copy()) for key, (view, memory) in placed.items()}
    tensors = {key: views.as_tensor(arrays[key]) for key in arrays if chains[key].is_tensor}
    values = {key: arrays_of(copy)[0] for key, (copy, _) in before.items()}
    if "stats" in call.arguments:
        call = call.but(stats=forward_statistics(call.but(**values)))
    fill_workspaces_with_nan()
    result = call.but(**arrays | tensors).run()
    with extended_precision():
        call.but(**values).verify(result)
    if "out" in arrays:
        assert arrays_of(result)[0].tobytes() == arrays_of(arrays["out"])[0].tobytes()
        arrays["out"][...] = before["out"][0]
    for key, (_, memory) in placed.items():
        assert np.array_equal(memory, before[key][1]), f"the memory of {key} has changed"


def check_input(draw, sized, dtype, keeps_dtype):
    """Twice, since a repeated call takes a path of its own."""
    maker, seed, has_out = sized(draw), draw(st.integers(0, 2**32)), draw(st.booleans())
    chains, shared = {}, None
    kinds = [draw(st.sampled_from(["ordinary", "ordinary", *data.KINDS])) for _ in range(2)]
    for turn, kind in enumerate(kinds):
        if (call := models.made(maker, [seed, turn])) is None:
            return
        call = with_data(call, np.random.default_rng([seed, turn, 0]), kind, dtype)
        if keeps_dtype and "layout" in call.parameters and "dst_quant" not in call.arguments:
            call = call.but(dtype=call.arguments["x"].dtype)
        call = call.with_out() if has_out else call
        if not chains:
            is_plain = draw(st.booleans())
            chains = {key: views.Chain() if is_plain else draw(views.chains) for key in call.arrays}
            pairs = sharable(call, "ordinary" if set(kinds) == {"ordinary"} else None)
            shared = draw(st.sampled_from([None, None, *pairs]))
        hypothesis.note(f"{kind} {call.placed(lambda a: f'{a.dtype}{list(a.shape)}')} {shared}")
        check(call, chains, shared)


def run(name, seed, examples, inputs, shrinks=False):
    """So many examples of one function, each with so many inputs."""
    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrinks]

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        phases=phases,
        database=None,
        deadline=None,  # a call may compile
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(st.data())
    def differential(drawn):
        draw = drawn.draw
        sized, dtype = models.draw_model(draw, name), models.draw_dtype(draw, name)
        keeps_dtype = dtype != "bool" and draw(st.booleans())  # so integers give integers
        machine = draw(st.sampled_from([None, None, None, "one core", "64 larger cores"]))
        with pages.planning_for(machine) if machine else contextlib.nullcontext():
            for _ in range(inputs):
                check_input(draw, sized, dtype, keeps_dtype)

    differential()

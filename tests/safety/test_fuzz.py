"""Any arguments give either the reference's result, or a clear error with `out` untouched."""

import re

import numpy as np
import pytest

import primnorm as pn
from tests.reference.layouts import physical_shape, to_layout
from tests.safety.calls import RECIPES, make
from tests.support import F32, assert_same_bits

ERRORS = ValueError, TypeError, np.exceptions.AxisError
JUNK = [
    *(None, True, -1, 0, 1, 2, 10**9, -(2**63), 10**400, np.int64(2**62)),
    *(1.5, -0.5, np.nan, np.inf, 1j, "", "!", "same", "nchw", "nChw0c", b"\xff"),
    *((), (0, 0), (1, -1), (1, None), ((1, 2), 3), (2,) * 70, [[1], [2, 3]], {}, {1}),
    *(object(), len, slice(2), np.empty(0, F32), np.ones((2, 3), F32), np.array(["a", "b"])),
    *(np.ma.ones(2), np.zeros(2, "M8[s]"), pn.Layout("ab")),
]
ONE_PER_FUNCTION = {make(recipe).name: recipe for recipe in reversed(RECIPES)}


def misshapen(array):
    return [array[1:], array[..., :-1], array[None], array.ravel(), array.astype(np.complex64)]


def fault_of(call):
    """What is wrong with the outcome of a call, if anything."""
    own = call.placed(lambda array: array.copy())
    try:
        result = own.run()
    except Exception as error:
        names = "|".join([*call.parameters, "operand"])
        if type(error) not in ERRORS or not re.search(rf"\b({names})\b", str(error)):
            return f"raised {error!r}"
        if any(own.arguments[k].tobytes() != a.tobytes() for k, a in call.arrays.items()):
            return "wrote before it raised"
        return None
    try:
        call.verify(result)
    except Exception as error:
        return f"returned, but the reference says {error!r}"
    return None


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_PER_FUNCTION)
def test_each_argument_and_random_pairs_replaced(rng, name):
    call = make(ONE_PER_FUNCTION[name]).with_out()
    singles = [{key: value} for key in call.parameters for value in JUNK]
    singles += [{key: bad} for key, array in call.arrays.items() for bad in misshapen(array)]
    pairs = [singles[i] | singles[j] for i, j in rng.integers(len(singles), size=(150, 2))]
    outcomes = ((changes, fault_of(call.but(**changes))) for changes in singles + pairs)
    faults = [f"{changes!r:.100}: {fault:.200}" for changes, fault in outcomes if fault]
    assert not faults, "\n".join(faults)


def is_tag(text):
    """The grammar, read apart from the package's parser."""
    tokens = re.findall(r"([0-9]*)([a-zA-Z])", text)
    outer = [letter.lower() for size, letter in tokens if not size]
    blocks = tokens[len(outer) :]
    return (
        "".join(size + letter for size, letter in tokens) == text
        and len(set(outer)) == len(outer) > 0
        and all(size[:1] not in ("", "0") and letter.lower() in outer for size, letter in blocks)
    )


def test_random_tags(rng):
    pieces = [*"abcABC", "2a", "3b", "4c", "1a", "0b", "02c", "7", " ", "-", "\n", "é", "٢a", "\0"]
    accepted = 0
    for _ in range(1500):
        start = list(rng.permutation(list("abc"))[: rng.integers(4)])
        tag = "".join(start + [pieces[i] for i in rng.integers(len(pieces), size=rng.integers(4))])
        if not is_tag(tag):
            with pytest.raises(ValueError, match="layout"):
                pn.Layout(tag)
            continue
        letters = "".join(sorted(set(tag.lower()) & set("abc")))
        x = rng.random(rng.integers(1, 7, len(letters)), F32)
        y = pn.reorder(x, letters, tag)
        assert y.shape == physical_shape(x.shape, letters, tag)
        assert_same_bits(y, to_layout(x, letters, tag))
        accepted += 1
    assert accepted > 100

"""The values that describe a call can be sent to other processes."""

import copy
import gc
import inspect
import pickle

import numpy as np
import pytest

import primnorm as pn
from primnorm._call.program_cache import program_cache
from tests.reference.post import FORMULAS
from tests.safety.calls import make
from tests.safety.isolation import isolated
from tests.safety.test_processes import in_child
from tests.support import I8, assert_same_bits


@pytest.fixture(params=[2, pickle.HIGHEST_PROTOCOL, "deepcopy"])
def sent(request):
    if request.param == "deepcopy":
        return copy.deepcopy
    return lambda value: pickle.loads(pickle.dumps(value, request.param))


def test_layouts(sent):
    for layout in (pn.Layout("nhwc"), pn.Layout("OIhw4i16o4i", o=20, i=10)):
        assert {layout: True}[sent(layout)]
        assert sent(layout).sizes == layout.sizes


def test_quants(sent):
    arguments = make("quantize").arguments
    for quant in (pn.Quant(0.5, 3), pn.Quant(arguments["scale"], arguments["zero_point"], 1)):
        assert repr(sent(quant)) == repr(quant)
    got, expected = (
        pn.reorder(arguments["x"], dst_quant=q, dtype=I8) for q in (sent(quant), quant)
    )
    assert_same_bits(got, expected)


@pytest.mark.parametrize("mean", [None, np.arange(3.0)])
def test_statistics(sent, mean):
    stats = sent(pn.Stats(mean, np.ones(3), 7, fixed=True))
    np.testing.assert_equal(
        (stats.mean, stats.var, stats.count, stats.fixed), (mean, np.ones(3), 7, True)
    )


def test_every_post_op(sent):
    for name in FORMULAS:
        make_step = getattr(pn.post, name)
        parameters = inspect.signature(make_step).parameters.values()
        step = make_step(*(1 for each in parameters if each.default is each.empty))
        assert (type(sent(step)), repr(sent(step))) == (type(step), repr(step))


def test_a_whole_call_with_an_operand(sent):
    call = make("layer_norm")
    assert_same_bits(sent(call.function)(**sent(call.keywords())), call.check()[0])


@pytest.mark.parametrize("recipe", ["layer_norm", "max_pool", "quantize"])
def test_a_prepared_call_outlives_its_plans(sent, recipe):
    call = make(recipe)
    op = pn.prepare(call.function, **call.keywords())
    twin = sent(op)
    program_cache.shrink_to(0)
    assert repr(twin) == repr(op)
    del op
    gc.collect()
    assert_same_bits(twin(), call.check()[0])


def prepared_call_in_a_spawned_child():
    call = make("layer_norm")
    op = pn.prepare(call.function, **call.keywords())
    call.verify(y := in_child("spawn", op, call.arguments["x"]))
    return y.shape


@pytest.mark.slow
def test_a_prepared_call_works_in_another_process():
    assert isolated(prepared_call_in_a_spawned_child) == [5, 37]


def test_an_explanation_keeps_its_words(sent):
    explanation = pn.explain(pn.softmax, np.ones((3, 40)))
    assert repr(sent(explanation)) == repr(explanation)


def test_nothing_that_holds_an_address_can_be_sent(sent):
    make("layer_norm").run()
    with pytest.raises(TypeError):
        sent(program_cache.programs()[0])

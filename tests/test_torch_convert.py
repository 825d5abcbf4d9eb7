"""`primnorm.torch.convert`: a converted model behaves as its original does."""

import copy
import functools
import itertools
import pickle
from unittest import mock

import pytest

from tests.safety.isolation import isolated
from tests.support import need

torch = need("torch")
pnt = need("primnorm.torch")
nn = torch.nn

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        nn.MaxPool2d(3, 2, 1),
        nn.GroupNorm(3, 6),
        nn.AvgPool2d(3, 2, 1),
        nn.Flatten(),
        nn.LayerNorm(36),
        nn.RMSNorm(36),
    )


def history(model, batches, run=None):
    """Outputs over some steps of training and one evaluation, and the final state."""
    run, outputs = run or model, []
    for x in batches:
        outputs.append(y := run(x))
        model.zero_grad()
        y.sin().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    model.eval()
    with torch.no_grad():
        return outputs, run(batches[0]), model.state_dict()


def assert_same_history(model, wrap=None):
    batches = torch.randn(3, 2, 6, 7, 9) + 1
    converted = pnt.convert(copy.deepcopy(model))
    with kernel_calls() as calls:
        got = history(converted, batches, wrap and wrap(converted))
    torch.testing.assert_close(got, history(model, batches), rtol=1e-4, atol=1e-4)
    assert wrap or calls.call_count == 4 * len(pnt.converted(converted))


def kernel_calls():
    """Counts the forward passes that reach a kernel."""
    from primnorm.torch import _eager

    return mock.patch.object(_eager, "_forward", wraps=_eager._forward)


def is_converted(layer):
    return "" in pnt.converted(layer)


def test_training_and_evaluation():
    assert_same_history(network())


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
def test_running_statistics(options):
    assert_same_history(nn.BatchNorm2d(6, **options))


def test_tracking_switched_off_later():
    layer = nn.BatchNorm2d(6)
    layer.track_running_stats = False
    assert_same_history(layer)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["BatchNorm", "MaxPool", "AvgPool"])
def test_every_rank(kind, rank):
    layer, x = getattr(nn, f"{kind}{rank}d")(2).eval(), torch.randn(2, 2, *[4] * rank)
    expected = layer(x)
    assert is_converted(pnt.convert(layer))
    torch.testing.assert_close(layer(x), expected)


def test_layers_keep_their_identity_state_and_hooks():
    model, seen = network().eval(), []
    model[2].register_forward_hook(lambda layer, *_: seen.append(layer))
    layers, state = list(model.modules()), model.state_dict(keep_vars=True)
    assert pnt.convert(pnt.convert(model)) is model
    assert list(model.modules()) == layers
    assert sum(map(is_converted, layers)) == 6
    assert not any(layer.training for layer in layers)
    after = model.state_dict(keep_vars=True)
    assert [(k, id(v)) for k, v in after.items()] == [(k, id(v)) for k, v in state.items()]
    model(torch.randn(2, 6, 7, 9))
    assert seen == [model[2]]
    assert type(model[2]) is nn.GroupNorm


def test_subclasses_are_left_alone():
    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = Doubled(4), nn.SyncBatchNorm(4), nn.LazyBatchNorm2d()
    with pytest.warns(UserWarning, match="no layer"):
        assert not pnt.converted(pnt.convert(nn.Sequential(*layers)))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_converted_and_its_own(clone):
    layer, x = pnt.convert(nn.BatchNorm2d(6)), torch.randn(2, 6, 7, 9)
    twin = clone(layer).eval()
    assert is_converted(twin)
    with kernel_calls() as calls:
        torch.testing.assert_close(twin(x), x, rtol=1e-4, atol=1e-4)
    assert calls.call_count == 1
    assert layer.training


def test_revert_leaves_no_trace():
    model = network()
    before = pickle.dumps(list(map(sorted, map(vars, model.modules())))), repr(model)
    assert pnt.converted(pnt.convert(model)) == ["0.1", "1", "2", "3", "5", "6"]
    assert pnt.revert(model) is model
    assert (pickle.dumps(list(map(sorted, map(vars, model.modules())))), repr(model)) == before
    assert b"primnorm" not in pickle.dumps(model)


def hook_like_accelerate(layer):
    layer._old_forward = layer.forward
    layer.forward = functools.partial(lambda own, x: 2 * own._old_forward(x), layer)
    return layer


@pytest.mark.parametrize("steps", list(itertools.permutations([hook_like_accelerate, pnt.convert])))
def test_a_forward_that_accelerate_wraps(steps):
    layer, x = nn.LayerNorm(9), torch.randn(3, 9)
    expected = 2 * layer(x)
    for step in steps:
        step(layer)
    for count in (1, 0):
        with kernel_calls() as calls:
            torch.testing.assert_close(copy.deepcopy(layer)(x), expected)
        assert calls.call_count == is_converted(layer) == count
        pnt.revert(layer)


def test_a_replaced_forward_is_left_alone_and_not_listed():
    model = nn.Sequential(nn.LayerNorm(9), nn.LayerNorm(9), nn.LayerNorm(9))
    model[0].forward = torch.neg
    pnt.convert(model)[1].forward = torch.neg
    assert (pnt.converted(model), repr(model).count("primnorm.")) == (["2"], 1)


def test_a_result_of_a_transposed_input_can_be_viewed():
    x = torch.randn(2, 3, 4, 5).transpose(1, 3)
    assert pnt.convert(nn.BatchNorm2d(5))(x).view(2, -1).shape == (2, 60)


def test_softmax_of_nothing_stays_nan():
    x = torch.tensor([[-torch.inf] * 3, [0.0, 1.0, -torch.inf]])
    for dim, data in ((1, x), (0, x.T.contiguous())):
        got = pnt.convert(nn.Softmax(dim))(data)
        torch.testing.assert_close(got, data.softmax(dim), equal_nan=True)


def test_a_repeated_call_notices_what_has_changed():
    from torch.utils.flop_counter import FlopCounterMode

    layer, x = pnt.convert(nn.LayerNorm(9)), torch.randn(9, 9)
    for other in (x, x, x.T, x[:4], x._neg_view(), x.clone().requires_grad_(), x):
        torch.testing.assert_close(layer(other), nn.functional.layer_norm(other, (9,)))
    for watcher in (FlopCounterMode(display=False), torch.device("cpu")):
        with watcher, kernel_calls() as calls:
            layer(x)
        assert not calls.called


def test_a_negative_running_variance_gives_nan_as_before():
    layer, x = nn.BatchNorm2d(6).eval(), torch.randn(2, 6, 7, 9)
    layer.running_var[2] = -1
    expected = layer(x)
    torch.testing.assert_close(pnt.convert(layer)(x), expected, equal_nan=True)


def test_storages_stay_resizable():
    layer, x = pnt.convert(nn.LayerNorm(9)), torch.randn(3, 9, requires_grad=True)
    (y := layer(x)).sum().backward()
    for tensor in (x, y, x.grad, layer.weight, layer.weight.grad):
        tensor.untyped_storage().resize_(0)
        assert tensor.untyped_storage().size() == 0


@pytest.mark.slow
def test_new_sizes_compile_nothing_after_the_first_step():
    from primnorm._runtime import jit

    layers = nn.BatchNorm2d(24), nn.MaxPool2d(3, 2, 1), nn.GroupNorm(3, 24), nn.AdaptiveAvgPool2d(1)
    model = pnt.convert(nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(24), nn.Linear(24, 2)))
    for form in (torch.contiguous_format, torch.channels_last):
        kernels = None
        for n, h, w in [(2, 33, 40), (1, 64, 64), (9, 6, 5), (3, 300, 411), (40, 14, 14)]:
            x = torch.randn(n, 24, h, w).contiguous(memory_format=form).requires_grad_()
            model(x).square().sum().backward()
            kernels = kernels or set(jit._compiled)
            assert set(jit._compiled) == kernels


def threads_and_workers():
    import threading

    import primnorm as pn
    from primnorm._runtime.threads import launcher

    pn.set_num_threads(2)
    layer, x, shares = pnt.convert(nn.LayerNorm(1024)), torch.randn(2048, 1024), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        torch.testing.assert_close(layer(x), nn.functional.layer_norm(x, (1024,)))
        shares.append(launcher.shares_by_workers)
    return shares, launcher.layer, threading.active_count()


@pytest.mark.slow
def test_kernels_run_on_pytorchs_threads_and_on_no_more():
    assert isolated(threads_and_workers) == [[0, 1], "not started", 1]


def test_needs_a_module():
    with pytest.raises(TypeError, match="model must be"):
        pnt.convert(network().state_dict())


@pytest.mark.slow
def test_compiled_with_inductor():
    assert_same_history(network(), lambda model: torch.compile(model, fullgraph=True))


@pytest.mark.slow
def test_exported():
    model, x = pnt.convert(network().eval()), torch.randn(2, 6, 7, 9)
    program = torch.export.export(model, (x,))
    assert "primnorm" not in str(program.graph)
    torch.testing.assert_close(program.module()(x), model(x))


def test_kinds_choose_the_layers():
    model = network().extend([nn.InstanceNorm1d(2), nn.Softmax(-1), nn.AdaptiveMaxPool1d(1)])
    names = {
        "batch_norm": ["0.1"],
        "max_pool": ["1", "9"],
        "group_norm": ["2"],
        "avg_pool": ["3"],
        "layer_norm": ["5"],
        "rms_norm": ["6"],
        "instance_norm": ["7"],
        "softmax": ["8"],
    }
    for kind, expected in names.items():
        assert pnt.converted(pnt.convert(copy.deepcopy(model), kinds=kind)) == expected
    pnt.convert(model, kinds=iter(["softmax", "avg_pool"]))
    assert pnt.converted(pnt.convert(model, kinds={"batch_norm"})) == ["0.1", "3", "8"]


@pytest.mark.parametrize("kinds", ["LayerNorm", ["rms_norm", "norm"], [nn.LayerNorm]])
def test_an_unknown_kind_converts_nothing(kinds):
    model = network()
    with pytest.raises(ValueError, match="kinds must be among layer_norm, rms_norm"):
        pnt.convert(model, kinds=kinds)
    assert pnt.converted(model) == []

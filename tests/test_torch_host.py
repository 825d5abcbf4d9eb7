"""Converted layers among hooks, freed storages, and a PyTorch whose private API has changed."""

import copy
import warnings
from unittest import mock

import pytest

import primnorm as pn
from tests.support import assert_refused, need
from tests.test_torch_convert import kernel_calls
from tests.test_torch_foreign import Candidate, rstd

torch, pnt = need("torch"), need("primnorm.torch")
nn, every_module = torch.nn, torch.nn.modules.module

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")


def doubled(values):
    """What a hook returns to replace what it has been given."""
    return tuple(None if each is None else 2 * each for each in values)


HOOKS = {
    "forward_pre_hook": lambda _, inputs: (inputs[0].square(),),
    "forward_hook": lambda _, inputs, y: y * inputs[0].mean(),
    "full_backward_pre_hook": lambda _, dy: doubled(dy),
    "full_backward_hook": lambda _, dx, dy: doubled(dx),
    "backward_hook": lambda _, dx, dy: doubled(dx),
}
LAYERS = {
    "layer": lambda: nn.LayerNorm(6),
    "batch": lambda: nn.BatchNorm2d(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "pool": lambda: nn.MaxPool2d(2),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_global", [False, True], ids=["own", "global"])
@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_hook(monkeypatch, name, kind, is_global):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)
    torch.manual_seed(0)
    original, x, outcomes = LAYERS[name](), torch.randn(2, 4, 6, 6, requires_grad=True), []
    for layer in (pnt.convert(copy.deepcopy(original)), original):
        layer(x)  # a repeated call takes a quicker way
        owner, prefix = (every_module, "register_module_") if is_global else (layer, "register_")
        hook = mock.Mock(side_effect=HOOKS[kind])
        with getattr(owner, prefix + kind)(lambda *given, hook=hook: hook(*given)):
            gradients = torch.autograd.grad((y := layer(x)).sin().sum(), [x, *layer.parameters()])
        outcomes.append((y, gradients, [call.args[1:] for call in hook.call_args_list]))
        assert hook.call_count == 1
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_hooks_with_keywords_and_on_the_state():
    layer, x, events = pnt.convert(nn.LayerNorm(6)), torch.randn(2, 6), []
    layer.register_forward_pre_hook(lambda _, a, k: ((), {"input": -a[0]}), with_kwargs=True)
    layer.register_forward_hook(lambda _, a, k, y: events.extend(k), with_kwargs=True)
    for kind in ("state_dict", "load_state_dict"):
        getattr(layer, f"register_{kind}_pre_hook")(lambda *_: events.append("before"))
        getattr(layer, f"register_{kind}_post_hook")(lambda *_: events.append("after"))
    torch.testing.assert_close(layer(x), nn.LayerNorm(6)(-x))
    layer.load_state_dict(layer.state_dict())
    assert events == ["input", "before", "after", "before", "after"]


def view_at_an_offset(*shape):
    return torch.ones(2, *shape)[1]


@pytest.mark.parametrize("is_repeated", [False, True], ids=["first call", "repeated call"])
@pytest.mark.parametrize("freed", ["input", "weight"])
def test_a_view_of_a_freed_storage_raises(freed, is_repeated):
    layer, x = pnt.convert(nn.LayerNorm(40)), view_at_an_offset(3, 40)
    layer.weight = nn.Parameter(view_at_an_offset(40))
    if is_repeated:
        layer(x)
    (x if freed == "input" else layer.weight).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        layer(x)
    with pytest.raises(RuntimeError):
        pnt.layer_norm(x, (40,), layer.weight)
    assert_refused(pn.layer_norm, "storage", x, layer.weight)


def test_a_storage_that_is_freed_before_the_backward_pass_raises():
    layer, x = pnt.convert(nn.LayerNorm(40)), view_at_an_offset(3, 40).requires_grad_()
    layer(x).sum().backward()
    y = layer(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        y.sum().backward()


X = torch.arange(16.0).view(2, 8)
WRITES = {
    "out": lambda t: pn.layer_norm(X, out=t),
    "in place": lambda t: pn.layer_norm(t, out=t),
    "view": lambda t: pn.softmax(X[0], out=t[0]),
    "sum_out": lambda t: pn.add_rms_norm(X, X, sum_out=t),
    "reorder": lambda t: pn.transpose(X.T, out=t),
    "dequantize": lambda t: pn.dequantize(X.to(torch.int8), 0.5, out=t),
    "backward": lambda t: pn.layer_norm_backward(X, X, None, None, out=t),
    "prepared": lambda t: pn.prepare(pn.layer_norm, X)(X, out=t),
    "held sum_out": lambda t: pn.prepare(pn.add_rms_norm, X, X, sum_out=t)(X, X),
    "running": lambda t: pn.moments(X, 0).update_running(t[0], t[1]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_never_gives_a_wrong_gradient(write):
    leaf = torch.ones(2, 8, requires_grad=True)
    for _ in ("first call", "repeated call"):
        loss = (h := leaf * 2).square().sum()
        for tensor in (h, leaf):
            assert_refused(write, "requires a gradient", tensor)
        loss.backward(retain_graph=True)
        assert (h == 2).all()
        with torch.no_grad():
            write(h)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_with_a_tangent_is_not_written():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(X.clone(), X)
        assert_refused(WRITES["out"], "requires a gradient", dual)


@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_that_require_a_gradient_raise_as_before(training):
    layer, x = pnt.convert(nn.BatchNorm2d(4).train(training)), torch.randn(2, 4, 6, 6)
    layer(x)
    layer.running_mean.requires_grad_()
    with pytest.raises(RuntimeError, match="running_mean"):
        layer(x)


@pytest.fixture
def caught():
    from primnorm.torch import _failures

    with (
        mock.patch.object(_failures, "_reported", set()),
        warnings.catch_warnings(record=True, action="ignore") as caught,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        yield caught


def assert_one_warning(caught, words):
    (warning,) = caught
    assert words in str(warning.message)
    assert "a later PyTorch" in str(warning.message)


def broken(owner, name):
    return mock.patch.object(owner, name, side_effect=TypeError("a later PyTorch"))


def test_without_dynamos_guards_kernels_still_run(caught):
    original = nn.LayerNorm(12, eps=0.0123)
    layer, inputs = pnt.convert(copy.deepcopy(original)), [torch.randn(n, 12) for n in (2, 2, 3, 2)]
    with broken(torch._C._dynamo.guards, "TensorGuards"), kernel_calls() as calls:
        for x in (*inputs, torch.randn(12, 2).T):
            torch.testing.assert_close(layer(x), original(x))
    assert calls.call_count == 5
    assert_one_warning(caught, "slower way")


def test_any_other_failure_is_told_once(caught):
    from primnorm.torch import _eager

    layer, x = pnt.convert(nn.LayerNorm(12)), torch.randn(2, 12)
    with broken(_eager, "_has_function_mode"):
        for _ in range(2):
            torch.testing.assert_close(layer(x), nn.LayerNorm(12)(x))
    assert_one_warning(caught, "layer's own code")


def test_a_failure_to_try_foreign_layers_is_told(caught):
    from primnorm.torch import _foreign

    layer = Candidate(lambda self, x: x * rstd(x, self.eps) * self.weight)
    with broken(_foreign._OnlyTheFormula, "__enter__"):
        assert not pnt.converted(pnt.convert(layer))
    assert_one_warning(caught, "RMS norms")


def test_the_callers_own_fault_is_no_such_failure(caught):
    with pytest.raises(RuntimeError):
        pnt.convert(nn.LayerNorm(12))(torch.ones(2, 5))
    assert not caught

"""The functions of `primnorm.torch`, beside those of `torch.nn.functional`."""

import inspect
import itertools

import numpy as np
import pytest

import primnorm as pn
from tests.support import need, slow_but_for

torch = need("torch")
pnt = need("primnorm.torch")
F = torch.nn.functional
IMAGE = 2, 6, 7, 9

# A function's name, the input's shape, and its arguments; a list is the shape of a tensor.
MAIN = {
    "layer": ("layer_norm", IMAGE, [(9,), [9], [9]]),
    "rms": ("rms_norm", IMAGE, [(7, 9), [7, 9]]),
    "group": ("group_norm", IMAGE, [3, [6], [6]]),
    "batch": ("batch_norm", IMAGE, [None, None, [6], [6], True]),
    "max": ("max_pool2d", IMAGE, [3, 2, 1]),
    "avg": ("avg_pool2d", IMAGE, [3, 2, 1]),
}
CASES = MAIN | {
    "no parameters": ("layer_norm", (9,), [(9,)]),
    "bias only": ("layer_norm", (4, 9), [(9,), None, [9], 0.1]),
    "six axes": ("group_norm", (2, 6, 1, 2, 3, 4), [2, [6], [6]]),
    "indices": ("max_pool2d", IMAGE[1:], [(3, 2), (2,), 1, (1, 2), True, True]),
    "many taps": ("max_pool1d", (1, 2, 700), [300, ()]),
    "max 3d": ("max_pool3d", (1, 2, 4, 5, 6), [2]),
    "instance": ("instance_norm", IMAGE, [None, None, [6], [6]]),
    "adaptive": ("adaptive_avg_pool2d", IMAGE, [(None, 4)]),
    "softmax": ("softmax", IMAGE, [1]),
    "avg 1d": ("avg_pool1d", (2, 11), [3, 2, 1, True, False]),
    "divisor": ("avg_pool3d", (1, 2, 4, 5, 6), [2, None, 0, True, True, 3]),
}


def tensor(rng, shape, dtype=torch.float32):
    return torch.from_numpy(rng.standard_normal(shape)).to(dtype)


def arguments_of(rng, case, dtype=torch.float32, memory_format=torch.contiguous_format):
    name, shape, rest = CASES[case]
    x = tensor(rng, shape, dtype).contiguous(memory_format=memory_format).requires_grad_()
    rest = [tensor(rng, a, dtype).requires_grad_() if type(a) is list else a for a in rest]
    return name, [x, *rest]


def results_and_gradients(function, arguments):
    results = function(*arguments)
    y, *others = results if isinstance(results, tuple) else [results]
    dy = (torch.arange(y.numel()) % 7 - 3).view(y.shape).to(y.dtype)
    leaves = [a for a in arguments if torch.is_tensor(a) and a.requires_grad]
    return [y, *others, *torch.autograd.grad(y, leaves, dy)]


def assert_like_pytorch(name, arguments, function=None, tolerance=2e-5):
    """Compare with PyTorch in float64, and return y, any indices, and the gradients."""
    got = results_and_gradients(function or getattr(pnt, name), arguments)
    wide = [a.double() if torch.is_tensor(a) else a for a in arguments]
    exact = results_and_gradients(getattr(F, name), wide)
    torch.testing.assert_close(got, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert got[0].dtype == arguments[0].dtype
    return got


@pytest.mark.parametrize(
    "name", ["layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"]
)
def test_norms_have_pytorchs_signatures(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (pnt, F))
    assert [(p.name, p.default) for p in ours if p.name != "post_ops"] == [
        (p.name, p.default) for p in theirs
    ]


@pytest.mark.parametrize("case", slow_but_for(MAIN, CASES))
def test_values_and_gradients(rng, case):
    assert assert_like_pytorch(*arguments_of(rng, case))[0].is_contiguous()


@pytest.mark.slow
@pytest.mark.parametrize("case", MAIN)
def test_bfloat16_in_channels_last(rng, case):
    name, arguments = arguments_of(rng, case, torch.bfloat16, torch.channels_last)
    y, dx, *_ = assert_like_pytorch(name, arguments, tolerance=2**-8)
    assert y.stride() == getattr(F, name)(*arguments).stride()
    assert dx.is_contiguous() == y.is_contiguous()


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", slow_but_for(["group"], ["group", "rms", "batch", "instance"]))
def test_post_ops(rng, case, is_compiled):
    (name, arguments), steps = arguments_of(rng, case), ["silu", pn.post.clip(-0.2, 1)]

    def fused(*arguments):
        return getattr(pnt, name)(*arguments, post_ops=steps)

    def unfused(*arguments):
        return F.silu(getattr(F, name)(*arguments)).clamp(-0.2, 1)

    ours = torch.compile(fused, fullgraph=True, backend="aot_eager") if is_compiled else fused
    got, expected = (results_and_gradients(f, arguments) for f in (ours, unfused))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_result_of_a_transposed_input_can_be_viewed_and_changed(rng):
    x = tensor(rng, (2, 9, 5)).requires_grad_().transpose(1, 2)
    got, expected = (m.layer_norm(x, (9,)).relu_().view(10, 9) for m in (pnt, F))
    torch.testing.assert_close(got, expected)


def test_kernels_get_the_tensors_own_memory(rng):
    from primnorm.torch._tensors import shared

    for dtype in (torch.float32, torch.bfloat16):
        x = tensor(rng, IMAGE, dtype).requires_grad_()[:, ::2].mT
        assert shared(x).ctypes.data == x.data_ptr()
        assert shared(x).strides == tuple(step * x.element_size() for step in x.stride())


def test_default_eps_of_rms_norm(rng):
    x = tensor(rng, (3, 8), torch.bfloat16) * 1e-4
    torch.testing.assert_close(pnt.rms_norm(x, (8,)), F.rms_norm(x, (8,)))


def test_running_statistics_may_move_before_a_backward_pass(rng):
    x, outcomes = tensor(rng, IMAGE).requires_grad_(), []
    mean, var = torch.zeros(6), torch.full([6], 4.0)
    frozen = pnt.batch_norm(x, mean, var, eps=0.0)
    for module, running in ((F, (mean.clone(), var.clone())), (pnt, (mean, var))):
        outcomes.append([module.batch_norm(x, *running, training=True, momentum=0.3), *running])
    torch.testing.assert_close(*outcomes)
    frozen.backward(torch.ones(IMAGE))
    torch.testing.assert_close(x.grad, torch.full(IMAGE, 0.5))


def test_empty_batch():
    x, mean, var = torch.empty(0, 6, 4, 4, requires_grad=True), torch.zeros(6), torch.ones(6)
    weight = torch.ones(6, requires_grad=True)
    pnt.max_pool2d(pnt.batch_norm(x, mean, var, weight, training=True), 2).sum().backward()
    assert x.grad.shape == x.shape
    assert (mean.tolist(), var.tolist(), weight.grad.tolist()) == ([0] * 6, [1] * 6, [0] * 6)


def test_pooled_sizes():
    for size, kernel, stride, ceil_mode in itertools.product(
        (4, 5, 6), (1, 2, 3), (1, 2, 4), (0, 1)
    ):
        for padding in range(kernel // 2 + 1):
            arguments = torch.empty(0, 1, size), np.int64(kernel), stride, padding, bool(ceil_mode)
            assert pnt.avg_pool1d(*arguments).shape == F.avg_pool1d(*arguments).shape


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: pnt.layer_norm(x.numpy(), (9,)), "input must be a tensor"),
        (lambda x: pnt.layer_norm(x.to("meta"), (9,)), "on the CPU"),
        (lambda x: pnt.layer_norm(x.to_sparse(), (9,)), "dense"),
        (lambda x: pnt.layer_norm(x, (7,)), "normalized_shape"),
        (lambda x: pnt.layer_norm(x, 9), "normalized_shape"),
        (lambda x: pnt.rms_norm(x, (9,), torch.ones(8)), "weight"),
        (lambda x: pnt.group_norm(x, 4), "groups"),
        (lambda x: pnt.group_norm(x, 3, post_ops=pn.post.add(1.0)), "unary"),
        (lambda x: pnt.group_norm(x[0, 0, 0], 1), r"\(N, C"),
        (lambda x: pnt.batch_norm(x, None, None), "running_mean"),
        (lambda x: pnt.batch_norm(x, torch.ones(6), torch.ones(5), training=True), "running_var"),
        (lambda x: pnt.batch_norm(x[:1, :, 0, 0], None, None, training=True), "more than 1"),
        (lambda x: pnt.avg_pool2d(x.long(), 2), "int64"),
        (lambda x: pnt.avg_pool2d(x, 2, 0), "stride"),
        (lambda x: pnt.avg_pool2d(x, 2, divisor_override=0), "divisor"),
        (lambda x: pnt.max_pool1d(x, 2), "2 or 3 axes"),
        (lambda x: pnt.max_pool2d(x, 2.0), "kernel_size"),
        (lambda x: pnt.max_pool2d(x, (2, 2, 2)), "kernel_size"),
        (lambda x: pnt.max_pool2d(x, 8), "no window"),
    ],
)
def test_bad_arguments(call, named):
    with pytest.raises((TypeError, ValueError), match=named):
        call(torch.ones(IMAGE))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from within PyTorch
def test_unsupported_derivatives_raise(rng):
    name, (x, *rest) = arguments_of(rng, "layer")

    def loss(x):
        return getattr(pnt, name)(x, *rest).square().sum()

    (dx,) = torch.autograd.grad(
        pnt.layer_norm(x, *rest, post_ops="silu").sum(), x, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivatives"):
        dx.sum().backward()
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(loss)(x)
    dual = torch.autograd.forward_ad
    with dual.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loss(dual.make_dual(x.detach(), torch.ones(IMAGE)))


@pytest.mark.slow
@pytest.mark.parametrize("case", MAIN)
def test_gradcheck(rng, case):
    name, arguments = arguments_of(rng, case, torch.float64)
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(getattr(pnt, name), arguments, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*MAIN, "indices"])
def test_opcheck_of_every_operator_that_a_step_calls(rng, case):
    calls = []

    class Recorder(need("torch.utils._python_dispatch").TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "primnorm":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    form = (torch.bfloat16, torch.channels_last) if case in ("batch", "max", "avg") else ()
    name, arguments = arguments_of(rng, case, *form)
    with Recorder():
        results_and_gradients(getattr(pnt, name), arguments)
    for (operator, args), is_forward in zip(calls, (True, False), strict=True):
        leaves = [a.detach().requires_grad_(is_forward) if torch.is_tensor(a) else a for a in args]
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("case", MAIN)
def test_one_graph_with_dynamic_shapes(rng, case):
    name, (x, *rest) = arguments_of(rng, case)
    compiled = torch.compile(getattr(pnt, name), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_pytorch(name, [x, *rest], compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_pytorch(name, [tensor(rng, (5, *IMAGE[1:])).requires_grad_(), *rest], compiled)


@pytest.mark.slow
@pytest.mark.parametrize("case", MAIN)
def test_a_graph_that_was_exported_without_gradients_has_them(rng, case):
    name, (x, *rest) = arguments_of(rng, case)
    rest = [each.detach() if torch.is_tensor(each) else each for each in rest]

    class Model(torch.nn.Module):
        def forward(self, x):
            return getattr(pnt, name)(x, *rest)

    exported = torch.export.export(Model(), (x.detach(),), strict=False).module()
    assert_like_pytorch(name, [x, *rest], lambda x, *_: exported(x))


@pytest.mark.slow
def test_running_statistics_under_the_compiler(rng):
    def step(batch_norm):
        x, running = image.clone().requires_grad_(), (torch.zeros(6), torch.ones(6))
        y = batch_norm(x, *running, training=True, momentum=0.3) + batch_norm(x, *running)
        return y, running, torch.autograd.grad(y.sin().sum(), x)

    image = tensor(rng, IMAGE)
    compiled = torch.compile(pnt.batch_norm, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled), step(F.batch_norm), rtol=1e-4, atol=1e-4)

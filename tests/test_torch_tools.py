"""What people do to a model gives the same after `convert`."""

import copy
import io

import pytest

from tests.support import need
from tests.test_torch_convert import kernel_calls, network

torch, pnt = need("torch"), need("primnorm.torch")
nn = torch.nn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("kernels_at_any_size"),
]


def gradients(model, y):
    y.float().sin().sum().backward()
    return y, [parameter.grad for parameter in model.parameters()], model.state_dict()


def gradient_penalty(model, x):
    (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return gradients(model, dx.square())


def checkpointed(reentrant):
    def use(model, x):
        from torch.utils.checkpoint import checkpoint

        return gradients(model, checkpoint(model, x, use_reentrant=reentrant))

    return use


def hooked(model, x):
    seen = []
    model[0][2].inplace = False
    for layer in model[1:]:
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 1,))
        layer.register_full_backward_hook(lambda _, dx, dy: seen.append((dx, dy)))
    return gradients(model, model(x)), seen


def pruned_and_parametrized(model, x):
    from torch.nn.utils import parametrize, prune

    prune.custom_from_mask(model[2], "weight", torch.arange(6) % 2)
    parametrize.register_parametrization(model[5], "weight", nn.Softplus())
    twin = copy.deepcopy(model[5])
    nn.init.zeros_(twin.parametrizations.weight.original)
    return gradients(model, twin(model(x)))


def fused(model, x):
    model = torch.ao.quantization.fuse_modules(model.eval(), [["0.0", "0.1", "0.2"]])
    return model(x)


def quantized(model, x):
    q = torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.qint8)
    return model[3](model[1](q)).dequantize()


def on_meta(model, x):
    y = model.to("meta")(x.to("meta"))
    return y.shape, y.stride()


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).sin().sum()

    model.eval()
    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def tangent(model, x):
    dual = torch.autograd.forward_ad
    with dual.dual_level():
        return dual.unpack_dual(model.eval()(dual.make_dual(x.detach(), x.detach()))).tangent


def vectorized_jacobian(model, x):
    return torch.autograd.functional.jacobian(model.eval(), x, vectorize=True)


def saved_and_loaded(export):
    def use(model, x):
        torch.jit.save(export(model.eval(), x), file := io.BytesIO())
        assert b"primnorm::" not in file.getvalue()
        return torch.jit.load(io.BytesIO(file.getvalue()))(x)

    return use


def onnx(model, x):
    torch.onnx.export(model[:6].eval(), (x,), file := io.BytesIO(), dynamo=False)
    session = need("onnxruntime").InferenceSession(file.getvalue())
    return session.run(None, {session.get_inputs()[0].name: x.detach().numpy()})


def counted(model, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        y = model(x)
    return y, counter.get_total_flops()


def in_inference_mode(model, x):
    with torch.inference_mode():
        return model(x * 2), model.state_dict()


def nested(model, x):
    rows = torch.nested.nested_tensor([torch.ones(2, 36).cumsum(1), torch.ones(3, 36).cumsum(1)])
    return model[5](rows).unbind()


def with_a_tensor_subclass(model, x):
    class Tagged(torch.Tensor):
        pass

    y = model(x.as_subclass(Tagged))
    assert type(y) is Tagged
    return y.as_subclass(torch.Tensor)


def sharded(model, x):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        for part in (model[5], model):
            fully_shard(part, mesh=mesh)
        for _ in range(2):
            (y := model(x)).sin().sum().backward()
        return y, [parameter.grad.full_tensor() for parameter in model.parameters()]
    finally:
        distributed.destroy_process_group()


ON_KERNELS = {
    "gradient penalty": gradient_penalty,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "hooks": hooked,
    "pruning": pruned_and_parametrized,
    "fusing": fused,
    "jacobian": vectorized_jacobian,
    "inference mode": in_inference_mode,
    "sharding": sharded,
    "keyword": lambda model, x: model[2].forward(input=x),
}
USES = ON_KERNELS | {
    "quantized": quantized,
    "meta": on_meta,
    "torch.func": per_sample_gradients,
    "forward mode": tangent,
    "script": saved_and_loaded(lambda model, x: torch.jit.script(model)),
    "trace": saved_and_loaded(torch.jit.trace),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "onnx": onnx,
    "flops": counted,
    "nested": nested,
    "subclass": with_a_tensor_subclass,
    "replica": lambda model, x: "forward" in vars(model[2]._replicate_for_data_parallel()),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module()(x),
}


@pytest.mark.parametrize("use", USES)
def test_the_same_as_before(use):
    torch.manual_seed(0)
    model, x = network(), torch.randn(2, 6, 7, 9)
    converted = pnt.convert(copy.deepcopy(model))
    with kernel_calls() as calls:
        got = USES[use](converted, x.clone().requires_grad_())
    expected = USES[use](model, x.clone().requires_grad_())
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert calls.called or use not in ON_KERNELS


OTHER_TENSORS = {
    "nested": lambda x: torch.nested.as_nested_tensor(list(x)),
    "jagged": lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "bsc": lambda x: x.to_sparse_bsc((1, 1)),
    "mkldnn": torch.Tensor.to_mkldnn,
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "meta": lambda x: x.to("meta"),
    "negated": torch._neg_view,
    "array": torch.Tensor.numpy,
    "zero": lambda x: torch._efficientzerotensor(x.shape),
}


def outcome(function, *arguments):
    try:
        return repr(function(*arguments).unbind())
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize("kind", OTHER_TENSORS)
def test_another_kind_of_tensor_after_a_plain_one(kind):
    x = torch.arange(1.0, 25).reshape(2, 3, 4).square()
    for layer in (nn.LayerNorm(4), nn.Softmax(-1), nn.MaxPool2d(2)):
        converted = pnt.convert(copy.deepcopy(layer))
        converted(x)
        other = OTHER_TENSORS[kind](x)
        assert outcome(converted, other) == outcome(layer, other)


def test_a_sparse_gradient_after_a_dense_one():
    def gradient(layer, sparse):
        x = torch.arange(12.0).reshape(3, 4).square().requires_grad_()
        rows = nn.functional.embedding(torch.tensor([2]), layer(x), sparse=sparse)
        return torch.autograd.grad(rows[0, 0], x)[0].round(decimals=3)

    converted = pnt.convert(nn.LayerNorm(4))
    for sparse in (False, True):
        assert outcome(gradient, converted, sparse) == outcome(gradient, nn.LayerNorm(4), sparse)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(dtype):
    layers = nn.LayerNorm(4), nn.RMSNorm(4), nn.BatchNorm3d(4), nn.AvgPool3d(2), nn.Softmax(-1)
    x = torch.randn(2, 4, 4, 4, 4).to(dtype)
    with torch.autocast("cpu"):
        for layer in layers:
            expected = layer(x)
            torch.testing.assert_close(pnt.convert(layer)(x), expected, rtol=1e-2, atol=1e-2)


def test_an_input_may_change_after_an_average():
    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    y = pnt.convert(nn.AdaptiveAvgPool2d(1))(inner := x + 0)
    inner += 1
    y.sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 1 / 16))

"""`convert` takes another library's RMS norm only if it computes just that."""

import copy
import importlib
import pickle

import pytest

from tests.support import need
from tests.test_torch_convert import kernel_calls

torch, pnt = need("torch"), need("primnorm.torch")
nn = torch.nn


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["LlamaRMSNorm", "Qwen2RMSNorm", "MistralRMSNorm", "T5LayerNorm", "GemmaRMSNorm"]
)
def test_hugging_face(name, dtype):
    need("transformers")
    family = name.removesuffix("RMSNorm").removesuffix("LayerNorm").lower()
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    layer = getattr(module, name)(40, eps=0.01).to(dtype)
    nn.init.normal_(layer.weight)
    converted = pickle.loads(pickle.dumps(pnt.convert(copy.deepcopy(layer))))
    x, outcomes = torch.randn(3, 5, 40, dtype=dtype).transpose(0, 1).requires_grad_(), []
    with kernel_calls() as calls:
        for each in (converted, layer):
            y = each(x)
            outcomes.append((y, y.stride(), torch.autograd.grad(y, (x, each.weight), x.detach())))
    assert calls.call_count == 1
    tolerance = 1e-5 if dtype == torch.float32 else 0.1
    torch.testing.assert_close(*outcomes, rtol=tolerance, atol=tolerance)


class Candidate(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(8)), 1e-6, formula

    def forward(self, x):
        return self.formula(self, x.float()).to(x.dtype)


def rstd(x, eps, axis=-1):
    return torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + eps)


def counting(layer, x):
    layer.calls = getattr(layer, "calls", 0) + 1
    return x * rstd(x, layer.eps) * layer.weight


NEAR_MISSES = {
    "centered": lambda m, x: (x - x.mean(-1, keepdim=True)) * rstd(x, m.eps) * m.weight,
    "eps outside": lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.eps) * m.weight,
    "other eps": lambda m, x: x * rstd(x, 1e-6) * m.weight,
    "other axis": lambda m, x: x * rstd(x, m.eps, 0) * m.weight,
    "scaled": lambda m, x: x * rstd(x, m.eps) * m.weight * 1.001,
    "clamped": lambda m, x: (x * rstd(x, m.eps) * m.weight).clamp(-1e3, 1e3),
    "detached": lambda m, x: x * rstd(x, m.eps).detach() * m.weight,
    "branching": lambda m, x: x * rstd(x, m.eps) * m.weight if x.max() < 1e30 else x,
    "dropout": lambda m, x: nn.functional.dropout(x * rstd(x, m.eps) * m.weight, 1e-9, m.training),
    "counting": counting,
}


@pytest.mark.parametrize("formula", NEAR_MISSES)
def test_near_misses_are_left_alone(formula):
    layer, state = Candidate(NEAR_MISSES[formula]).eval(), torch.get_rng_state()
    with pytest.warns(UserWarning, match="no layer"):
        pnt.convert(layer)
    assert torch.equal(torch.get_rng_state(), state)
    assert not hasattr(layer, "calls")


def test_any_spelling_under_any_name_on_any_device():
    layer = Candidate(lambda m, x: m.weight * x / (x.square().sum(-1, True) / 8 + m.eps).sqrt())
    with torch.inference_mode():
        assert pnt.converted(pnt.convert(layer.to("meta"))) == [""]


class Kernelized(Candidate):
    kernel_layer_name = "RMSNorm"


def scaled(layer, x):
    return x * rstd(x, layer.eps) * layer.weight


def test_it_stays_converted_when_the_kernels_package_resets_it():
    layer, x = pnt.convert(Kernelized(scaled)), torch.randn(3, 8)
    for clone in (lambda same: same, copy.deepcopy):
        del vars(layer)["forward"]
        with kernel_calls() as calls:
            torch.testing.assert_close(clone(layer)(x), scaled(layer, x))
        assert calls.call_count == 1
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), scaled(layer, x))
    assert not vars(pnt.revert(layer)).keys() & {"forward", "_call_impl"}


def test_it_is_of_the_kind_rms_norm():
    model = nn.Sequential(Candidate(scaled), nn.LayerNorm(8))
    assert pnt.converted(pnt.convert(copy.deepcopy(model), kinds="rms_norm")) == ["0"]
    assert pnt.converted(pnt.convert(model, kinds="layer_norm")) == ["1"]

"""A converted layer runs PyTorch's code wherever ours does not pay."""

import copy
import warnings

import pytest

from tests.support import need
from tests.test_torch_convert import kernel_calls

torch, pnt = need("torch"), need("primnorm.torch")
nn = torch.nn


def uses_a_kernel(original, x):
    layer = pnt.convert(copy.deepcopy(original))
    with kernel_calls() as calls:
        torch.testing.assert_close(layer(x), original(x), rtol=1e-4, atol=1e-4)
    return calls.called


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        *(nn.LayerNorm(64), nn.Softmax(-1), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)),
        *(nn.MaxPool1d(2), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool1d(1)),
    ],
    ids=repr,
)
def test_a_small_input_runs_pytorchs_code(layer, is_recorded):
    with torch.set_grad_enabled(is_recorded):
        assert not uses_a_kernel(layer, torch.randn(8, 4, 64, requires_grad=True))


def test_training_needs_more_elements_than_inference():
    layer, x = nn.LayerNorm(1024), torch.randn(1024, 1024)
    assert not uses_a_kernel(layer, x)
    assert uses_a_kernel(layer, x.repeat(2, 1))
    assert uses_a_kernel(layer.requires_grad_(False), x)


def test_the_memory_format_and_the_planes_count():
    x = torch.randn(8, 64, 32, 32)
    assert uses_a_kernel(nn.MaxPool2d(2), x)
    assert not uses_a_kernel(nn.MaxPool2d(2), x.contiguous(memory_format=torch.channels_last))
    assert uses_a_kernel(nn.GroupNorm(8, 64, affine=False), x)
    assert not uses_a_kernel(nn.GroupNorm(8, 64, affine=False), x.view(-1, 64, 8, 8))


def test_an_rms_norm_always_pays():
    assert uses_a_kernel(nn.RMSNorm(64), torch.randn(1, 64))


def test_a_batch_norm_may_meet_both_sizes_before_its_backward_pass():
    original, outcomes = nn.BatchNorm2d(4), []
    inputs = [torch.randn(n, 4, 64, 64) for n in (1, 64, 1)]
    for layer in (pnt.convert(copy.deepcopy(original)), original):
        sum(layer(x).sin().mean() for x in inputs).backward()
        outcomes.append((layer.weight.grad, layer.state_dict()))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_a_trace_does_not_see_the_size_being_asked():
    layer = pnt.convert(nn.LayerNorm(4))
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", torch.jit.TracerWarning)
        assert "numel" not in str(torch.jit.trace(layer, torch.randn(2, 4)).graph)


@pytest.mark.filterwarnings("ignore")
def test_a_large_nested_tensor_runs_pytorchs_code():
    x = torch.nested.nested_tensor([torch.randn(n, 1024) for n in (600, 700)])
    with torch.no_grad():
        got, expected = pnt.convert(nn.LayerNorm(1024))(x), nn.LayerNorm(1024)(x)
    torch.testing.assert_close(got.unbind(), expected.unbind())

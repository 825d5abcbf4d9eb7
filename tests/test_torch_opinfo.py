"""PyTorch's own samples give PyTorch's values, gradients, strides and errors after `convert`."""

import copy
import functools
import itertools
from unittest import mock

import pytest

from tests.support import need
from tests.test_torch_convert import kernel_calls

torch, pnt = need("torch"), need("primnorm.torch")
nn = torch.nn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("kernels_at_any_size"),
]

MOST_SAMPLES = 40  # of the thousands that some pools have


def holding(layer, **tensors):
    for name, tensor in tensors.items():
        is_parameter = tensor is not None and name in ("weight", "bias")
        setattr(layer, name, nn.Parameter(tensor.detach()) if is_parameter else tensor)
    return layer


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    return holding(nn.LayerNorm(normalized_shape, eps), weight=weight, bias=bias)


def rms_norm(x, normalized_shape, weight=None, eps=None):
    return holding(nn.RMSNorm(normalized_shape, eps), weight=weight)


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    layer = holding(nn.GroupNorm(1, 1, eps), weight=weight, bias=bias)
    layer.num_groups = num_groups
    return layer


def with_running(kind, x, running_mean=None, running_var=None, weight=None, bias=None, **options):
    training = options.pop("training", options.pop("use_input_stats", kind == "InstanceNorm"))
    kind = getattr(nn, f"{kind}{min(max(x.dim() - 2, 1), 3)}d")
    channels = x.shape[1] if x.dim() > 1 else 1
    layer = kind(channels, track_running_stats=running_mean is not None, **options)
    tensors = {"running_mean": running_mean, "running_var": running_var}
    return holding(layer, weight=weight, bias=bias, **tensors).train(training)


def pool(name, x, *args, **kwargs):
    return getattr(nn, name)(*args, **kwargs)


LAYERS = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "batch_norm": functools.partial(with_running, "BatchNorm"),
    "instance_norm": functools.partial(with_running, "InstanceNorm"),
    "softmax": lambda x, dim: nn.Softmax(dim),
    **{
        f"{kind}_pool{rank}d": functools.partial(
            pool, f"{kind.title().replace('_', '')}Pool{rank}d"
        )
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
        for rank in (1, 2, 3)
    },
}


@pytest.fixture(scope="module")
def infos():
    need("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    from primnorm.torch import _eager

    plain = (info for info in op_db if not info.variant_test_name)
    with mock.patch.object(_eager, "compile_for_any_size"):  # each sample is a model of its own
        yield {info.name.removeprefix("nn.functional."): info for info in plain}


def memory_orders(x):
    yield x
    if x.dim() > 2:
        yield x.movedim(1, -1).contiguous().movedim(-1, 1)
        yield x.transpose(1, -1).contiguous().transpose(1, -1)


def outcome(layer, x, is_recorded):
    x = x.detach().requires_grad_(is_recorded)
    try:
        with torch.set_grad_enabled(is_recorded):
            results = layer(x)
        y, *_ = results = results if isinstance(results, tuple) else (results,)
        dy = (torch.arange(y.numel()) % 7 - 3.0).view(y.shape).to(y.dtype)
        grads = torch.autograd.grad(y, [x, *layer.parameters()], dy) if is_recorded else ()
    except Exception as error:
        return repr(error)
    return results, [each.stride() for each in results], grads, layer.state_dict()


@pytest.mark.parametrize("name", LAYERS)
def test_samples(rng, infos, name):
    info = infos[name]
    samples = list(info.sample_inputs("cpu", torch.float32))
    samples = [samples[i] for i in rng.permutation(len(samples))[:MOST_SAMPLES]]
    if info.error_inputs_func:
        samples += [each.sample_input for each in info.error_inputs("cpu")]
    with kernel_calls() as calls:
        for sample in samples:
            try:
                layer = LAYERS[name](sample.input, *sample.args, **sample.kwargs)
            except TypeError:  # a layer cannot be given these arguments
                continue
            for x, is_recorded in itertools.product(memory_orders(sample.input), (True, False)):
                is_recorded &= x.is_floating_point()
                got = outcome(pnt.convert(copy.deepcopy(layer)), x, is_recorded)
                expected = outcome(copy.deepcopy(layer), x, is_recorded)
                print(layer, x.shape, x.stride())
                if isinstance(expected, str):
                    assert got == expected
                else:
                    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    assert calls.call_count > len(samples) / 2

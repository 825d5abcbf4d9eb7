"""Pooled values, indices and gradients equal PyTorch's, wherever it accepts the case."""

import numpy as np
import pytest

from tests.support import assert_close, assert_same, random_pool, sample


def torch_arguments(case):
    """The case in the words of `torch.nn.functional`, or None if it has none for it."""
    arguments, rank = dict(case.geometry), len(case.shape) - 2
    if case.adaptive:
        return arguments
    kernel, padding = arguments.pop("kernel"), arguments["padding"]
    if isinstance(padding, str) or np.ndim(padding) == 2:
        return None
    if (2 * np.array(padding) > kernel).any():
        return None
    if case.kind == "avg":
        dilation, divisor = arguments.pop("dilation"), arguments.pop("divisor")
        too_small = rank == 3 and (np.array(case.shape[2:]) < kernel).any()
        if max(dilation) > 1 or too_small or (divisor and rank == 1):
            return None
        arguments["count_include_pad"] = case.divide["count_include_pad"]
        arguments |= {"divisor_override": divisor} if divisor else {}
    return arguments | {"kernel_size": kernel}


@pytest.mark.parametrize("stride", [1, 2, None], ids="stride={}".format)
@pytest.mark.parametrize("tag", ["ncw", "nchw", "nhwc", "ncdhw"])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_random_geometry(rng, torch, kind, tag, stride):
    compared = 0
    while compared < 15:
        case = random_pool(rng, kind, tag, stride)
        if (arguments := torch_arguments(case)) is None:
            continue
        print(case)
        compared += 1
        peer = getattr(torch.nn.functional, f"{case.name}{len(case.shape) - 2}d")
        x, dy = np.round(sample(rng, case.shape)), sample(rng, case.result_shape)
        leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        if kind == "max":
            y, indices = peer(leaf, return_indices=True, **arguments)
            assert_same(case.forward(x, return_indices=True)[1], indices.numpy())
            bound = 0
        else:
            y, bound = (
                peer(leaf, **arguments),
                4e-6 * peer(leaf.detach().abs(), **arguments).numpy(),
            )
        assert_close(case.forward(x)[0], y.detach().numpy(), bound)
        dx, size = (
            torch.autograd.grad(y, leaf, torch.tensor(terms).double(), retain_graph=True)[0].numpy()
            for terms in (dy, abs(dy))
        )
        assert_close(case.backward(dy, x), dx, 1e-5 * size)

"""Each contender runs a chain's own source, with its own norms and pools, and allocates."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import primnorm as pn
from bench.race.job import Job

LISTS = "first", "second", "third"
PEERS = "torch", "inductor", "xla"
# `rewritten` is the chain in primnorm's other functions; `numpy` is it without the decorator.
NAMES = "numpy", *PEERS, "rewritten", "primnorm"


@cache
def table(*lists: str) -> dict[str, tuple[Any, Any]]:
    """By a line's name: its chain, and the shapes of its arguments."""
    modules = (importlib.import_module(f"bench.chains.{name}") for name in lists or LISTS)
    chains = (line for module in modules for line in module.CHAINS)
    return {f"{f.__name__} {'x'.join(map(str, shapes[0]))}": (f, shapes) for f, shapes in chains}


def arguments(shapes: Any) -> list[Any]:
    """Where NumPy places them."""
    arrays = [np.empty(shape, np.float32) for shape in shapes]
    for seed, array in enumerate(arrays):
        values = np.random.default_rng(seed).uniform(0.25, 2, min(array.size, 1_000_003))
        array[...] = np.resize(values.astype(np.float32), array.shape)
    return arrays


def as_written(chain: Any) -> Callable[..., Any]:
    return lambda *arrays: chain(np, pn, *arrays)


def job(name: str, line: str) -> Job:
    chain, shapes = table()[line]
    arrays = arguments(shapes)
    if name == "xla":
        import jax

        compiled, held = jax.jit(partial(chain, *_of_jax())), jax.device_put(arrays)
        return Job(lambda: jax.block_until_ready(compiled(*held)))
    if name in PEERS:
        import torch

        torch.compiler.reset()
        torch.set_grad_enabled(False)
        if name == "inductor":
            chain = torch.compile(chain, dynamic=False, fullgraph=True)
        return Job(partial(chain, *_of_torch(), *map(torch.from_numpy, arrays)))
    if name != "rewritten":
        return Job(
            partial(
                pn.fuse(as_written(chain)) if name == "primnorm" else as_written(chain), *arrays
            )
        )
    if not (
        function := vars(importlib.import_module("bench.chains.rewritten")).get(chain.__name__)
    ):
        raise NotImplementedError
    return Job(partial(function, *arrays))


def _namespace(**functions: Any) -> Any:
    """A class, whose attributes `torch.compile` can trace."""
    return type("Functions", (), {name: staticmethod(each) for name, each in functions.items()})


def _of_torch() -> tuple[Any, Any]:
    import torch
    from torch.nn import functional as F

    def planar(function: Any) -> Any:
        def call(x: Any, *args: Any, layout: str, **options: Any) -> Any:
            if layout == "nchw":
                return function(x, *args, **options)
            return function(x.permute(0, 3, 1, 2), *args, **options).permute(0, 2, 3, 1)

        return call

    same = "exp log log1p sqrt tanh abs sin cos where sum mean stack argmax arctan2"
    arrays = _namespace(
        **{name: getattr(torch, name) for name in same.split()},
        var=partial(torch.var, correction=0),
        max=torch.amax,
        min=torch.amin,
        maximum=torch.clamp_min,
        minimum=torch.clamp_max,
        clip=torch.clamp,
        concatenate=torch.cat,
    )
    return arrays, _namespace(
        batch_norm=planar(
            lambda x, weight, bias, mean, var: F.batch_norm(x, mean, var, weight, bias)
        ),
        group_norm=planar(F.group_norm),
        max_pool=planar(F.max_pool2d),
        avg_pool=planar(F.avg_pool2d),
        min_pool=planar(lambda x, *window: -F.max_pool2d(-x, *window)),
        layer_norm=lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine),
        rms_norm=lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-5),
        softmax=lambda x: x.softmax(-1),
        log_softmax=lambda x: x.log_softmax(-1),
        quantize=lambda x, scale: (x / scale).round().clamp(-128, 127).to(torch.int8),
    )


def _of_jax() -> tuple[Any, Any]:
    import jax
    import jax.numpy as jnp

    def pool(
        start: float, combine: Any, x: Any, k: int, s: int = 0, p: int = 0, *, layout: str
    ) -> Any:
        sides = (k, 1), (s or k, 1), ((p, p), (0, 0))
        window: Any = [[a if letter in "hw" else b for letter in layout] for a, b in sides]
        return jax.lax.reduce_window(x, start, combine, *window)

    def standard(x: Any) -> Any:
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    def batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, layout: str) -> Any:
        shape = [-1 if letter == "c" else 1 for letter in layout]
        weight, bias, mean, var = (each.reshape(shape) for each in (weight, bias, mean, var))
        return (x - mean) * (jax.lax.rsqrt(var + 1e-5) * weight) + bias

    def group_norm(x: Any, groups: int, weight: Any, bias: Any, layout: str) -> Any:
        assert layout == "nchw"
        y = standard(x.reshape(len(x), groups, -1)).reshape(x.shape)
        return y * weight[:, None, None] + bias[:, None, None]

    def avg_pool(x: Any, k: int, *rest: int, layout: str) -> Any:
        return pool(0.0, jax.lax.add, x, k, *rest, layout=layout) / k**2

    return jnp, SimpleNamespace(
        batch_norm=batch_norm,
        group_norm=group_norm,
        max_pool=partial(pool, -np.inf, jax.lax.max),
        min_pool=partial(pool, np.inf, jax.lax.min),
        avg_pool=avg_pool,
        layer_norm=lambda x, weight=1, bias=0: standard(x) * weight + bias,
        rms_norm=lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
        softmax=jax.nn.softmax,
        log_softmax=jax.nn.log_softmax,
        quantize=lambda x, scale: jnp.round(x / scale).clip(-128, 127).astype("int8"),
    )

"""A small GPT with its backward pass and Adam, in plain NumPy. `decorate` is all that differs."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

HEADS = 4


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    inverse_std = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    normalized = (x - x.mean(-1, keepdims=True)) * inverse_std
    return normalized * weight + bias, (normalized, inverse_std)


def layer_norm_backward(dy: Any, saved: Any, weight: Any, through_residual: Any) -> Any:
    (normalized, inverse_std), g = saved, dy * weight
    along = normalized * (g * normalized).mean(-1, keepdims=True)
    dx = (g - g.mean(-1, keepdims=True) - along) * inverse_std
    return dx + through_residual, (dy * normalized).sum(0), dy.sum(0)


def add_residual(x: Any, branch: Any, bias: Any) -> Any:
    return x + branch + bias


def gelu(u: Any, bias: Any) -> Any:
    u = u + bias
    return 0.5 * u * (1 + np.tanh(0.7978845608 * (u + 0.044715 * u * u * u)))


def gelu_backward(dy: Any, u: Any, bias: Any) -> Any:
    u = u + bias
    t = np.tanh(0.7978845608 * (u + 0.044715 * u * u * u))
    du = dy * (0.5 * (1 + t) + 0.5 * u * (1 - t * t) * 0.7978845608 * (1 + 0.134145 * u * u))
    return du, du.sum(0)


def attention_weights(scores: Any, is_past: Any, scale: float) -> Any:
    scores = np.where(is_past, scores * scale, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention_backward(dweights: Any, weights: Any, scale: float) -> Any:
    return weights * (dweights - (dweights * weights).sum(-1, keepdims=True)) * scale


def merge_heads(*parts: Any) -> Any:
    batch, _, length, _ = parts[0].shape
    merged = np.concatenate([part.transpose(0, 2, 1, 3).copy() for part in parts], axis=2)
    return merged.reshape(batch * length, -1)


def column_sums(dy: Any) -> Any:
    return dy.sum(0)


def cross_entropy(logits: Any, targets: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    is_target = targets[:, None] == np.arange(logits.shape[1], dtype=targets.dtype)
    return -np.where(is_target, log_p, 0).sum(-1).mean(), (np.exp(log_p) - is_target) / len(logits)


def adam(p: Any, g: Any, m: Any, v: Any, step: int) -> None:
    m *= 0.9
    m += 0.1 * g
    v *= 0.999
    v += 0.001 * g * g
    p -= 1e-3 * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)


PARTS = (
    *(layer_norm, layer_norm_backward, add_residual, gelu, gelu_backward, attention_weights),
    *(attention_backward, merge_heads, column_sums, cross_entropy, adam),
)


class TinyGPT:
    def __init__(
        self,
        decorate: Callable[[Any], Any],
        layers: int = 4,
        width: int = 256,
        vocabulary: int = 2048,
    ) -> None:
        self.f: Any = type("Parts", (), {p.__name__: staticmethod(decorate(p)) for p in PARTS})
        self.layers, self.steps, self.matmul_seconds = layers, 0, 0.0
        shapes: dict[Any, Any] = {"embedding": (vocabulary, width), "head": (width, vocabulary)}
        for i in range(layers):
            shapes |= {(i, "qkv"): (width, 3 * width), (i, "out"): (width, width)}
            shapes |= {(i, "up"): (width, 4 * width), (i, "down"): (4 * width, width)}
            shapes |= {(i, name): (width,) for name in ("w1", "b1", "w2", "b2", "b_out", "b_down")}
            shapes[i, "b_up"] = (4 * width,)
        rng = np.random.default_rng(0)
        self.p = {name: 0.05 * rng.standard_normal(n, np.float32) for name, n in shapes.items()}
        self.m, self.v = ({k: np.zeros_like(p) for k, p in self.p.items()} for _ in range(2))

    def matmul(self, a: Any, b: Any) -> Any:
        start = time.perf_counter()
        product = a @ b
        self.matmul_seconds += time.perf_counter() - start
        return product

    def train(self, tokens: Any) -> float:
        """One step on a batch of texts. Returns the loss."""
        f, p, mm, saved = self.f, self.p, self.matmul, []
        inputs, targets = tokens[:, :-1], tokens[:, 1:].ravel()
        x, is_past = p["embedding"][inputs.ravel()], np.tri(inputs.shape[1], dtype=bool)
        head_width = x.shape[1] // HEADS
        scale = head_width**-0.5

        def heads(array: Any) -> Any:
            return array.reshape(*inputs.shape, -1, head_width).transpose(0, 2, 1, 3)

        for i in range(self.layers):
            a, norm1 = f.layer_norm(x, p[i, "w1"], p[i, "b1"])
            q, k, v = np.split(heads(mm(a, p[i, "qkv"])), 3, axis=1)
            weights = f.attention_weights(mm(q, k.mT), is_past, scale)
            mixed = f.merge_heads(mm(weights, v))
            x = f.add_residual(x, mm(mixed, p[i, "out"]), p[i, "b_out"])
            b, norm2 = f.layer_norm(x, p[i, "w2"], p[i, "b2"])
            hidden = f.gelu(u := mm(b, p[i, "up"]), p[i, "b_up"])
            x = f.add_residual(x, mm(hidden, p[i, "down"]), p[i, "b_down"])
            saved.append((a, norm1, q, k, v, weights, mixed, b, norm2, u, hidden))
        loss, dlogits = f.cross_entropy(mm(x, p["head"]), targets)
        g: dict[Any, Any] = {"head": mm(x.T, dlogits)}
        dx = mm(dlogits, p["head"].T)
        for i in reversed(range(self.layers)):
            a, norm1, q, k, v, weights, mixed, b, norm2, u, hidden = saved.pop()
            g[i, "down"], g[i, "b_down"] = mm(hidden.T, dx), f.column_sums(dx)
            du, g[i, "b_up"] = f.gelu_backward(mm(dx, p[i, "down"].T), u, p[i, "b_up"])
            g[i, "up"], db = mm(b.T, du), mm(du, p[i, "up"].T)
            dx, g[i, "w2"], g[i, "b2"] = f.layer_norm_backward(db, norm2, p[i, "w2"], dx)
            g[i, "out"], g[i, "b_out"] = mm(mixed.T, dx), f.column_sums(dx)
            dmixed = heads(mm(dx, p[i, "out"].T))
            dscores = f.attention_backward(mm(dmixed, v.mT), weights, scale)
            dqkv = f.merge_heads(mm(dscores, k), mm(dscores.mT, q), mm(weights.mT, dmixed))
            g[i, "qkv"], da = mm(a.T, dqkv), mm(dqkv, p[i, "qkv"].T)
            dx, g[i, "w1"], g[i, "b1"] = f.layer_norm_backward(da, norm1, p[i, "w1"], dx)
        self.steps += 1
        for name, gradient in g.items():  # the embedding stays as it is
            f.adam(p[name], gradient, self.m[name], self.v[name], self.steps)
        return float(loss)

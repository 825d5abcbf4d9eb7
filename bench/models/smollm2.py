"""SmolLM2, a Llama-style model, with a cache of keys and values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bench.formulas import Array
from bench.models import hub
from bench.models.ops import Ops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_TEXT = 1024  # tokens


class _Layer(NamedTuple):
    """Matrices are (inputs, outputs). Those that share an input are joined."""

    query_key_value: Array
    output: Array
    mlp_norm: Array
    gate_up: Array
    down: Array
    next_norm: Array
    # The cache, as matmuls read it; and the same memory by position, as it is written.
    keys: Array
    values: Array
    new_keys: Array
    new_values: Array


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _swiglu(both: Array) -> Array:
    gate, up = np.split(both, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


class SmolLM2:
    def __init__(self, ops: Ops) -> None:
        self.ops, self.config = ops, hub.read_json(NAME, "config.json")
        self.tokenizer = Tokenizer.from_str(hub.read_text(NAME, "tokenizer.json"))
        self.length = 0  # of the cached text
        config, stored = self.config, hub.read_weights(NAME)
        self._heads, self._groups = config["num_attention_heads"], config["num_key_value_heads"]
        self._width = config["hidden_size"] // self._heads

        def read(*names: str) -> Array:
            return np.concatenate([stored[f"model.{n}.weight"] for n in names]).astype(np.float32)

        layers = [f"layers.{i}" for i in range(config["num_hidden_layers"])]
        norms = [*(f"{layer}.input_layernorm" for layer in layers), "norm"]
        self._embedding, self._first_norm = read("embed_tokens"), read(norms[0])
        self._layers = [
            _Layer(
                read(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")).T,
                read(f"{layer}.self_attn.o_proj").T,
                read(f"{layer}.post_attention_layernorm"),
                read(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj").T,
                read(f"{layer}.mlp.down_proj").T,
                read(following),
                *self._new_cache(),
            )
            for layer, following in zip(layers, norms[1:], strict=True)
        ]
        frequencies = config["rope_theta"] ** -(np.arange(0, self._width, 2) / self._width)
        angles = np.outer(np.arange(LONGEST_TEXT), frequencies)[:, None]
        self._cos, self._sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        library, eps = ops.library, config["rms_norm_eps"]

        def block_end(stream: Array, branch: Array, weight: Array) -> Any:
            stream = stream + branch
            return library.rms_norm(stream, weight, eps=eps), stream

        self._block_end = ops.fuse_norm(block_end)
        self._rotated, self._swiglu = ops.fuse(_rotated), ops.fuse(_swiglu)

    def _new_cache(self) -> tuple[Array, ...]:
        keys, values = both = np.ones((2, self._groups, 1, LONGEST_TEXT, self._width), np.float32)
        by_position = both[:, :, 0].swapaxes(1, 2)
        return keys.swapaxes(2, 3), values, *by_position

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)

    def complete(self, text: str, count: int = 8) -> str:
        """The likeliest next token, `count` times over."""
        self.length = 0
        tokens = [int(self.logits(self.encode(text))[-1].argmax())]
        while len(tokens) < count:
            tokens.append(int(self.logits(tokens[-1:])[-1].argmax()))
        return str(self.tokenizer.decode(tokens))

    def logits(self, tokens: list[int]) -> Array:
        """Add these to the cached text. For each, the scores of the token after it."""
        ops, new = self.ops, slice(self.length, self.length + len(tokens))
        if new.stop > LONGEST_TEXT:
            raise ValueError(f"the cache holds {LONGEST_TEXT} tokens; this text has {new.stop}")
        is_past = np.tri(len(tokens), new.stop, new.start, bool) if len(tokens) > 1 else None
        angles = self._cos[new], self._sin[new]
        x, stream = self._block_end(self._embedding[tokens], 0, self._first_norm)
        for layer in self._layers:
            x = self._attention(x, layer, new, angles, is_past)
            x, stream = self._block_end(stream, x, layer.mlp_norm)
            x = ops.matmul(self._swiglu(ops.matmul(x, layer.gate_up)), layer.down)
            x, stream = self._block_end(stream, x, layer.next_norm)
        self.length = new.stop
        return ops.matmul(x, self._embedding.T)

    def _attention(
        self,
        x: Array,
        layer: _Layer,
        new: slice,
        angles: tuple[Array, Array],
        is_past: Array | None,
    ) -> Array:
        ops, heads, groups, width, count = self.ops, self._heads, self._groups, self._width, len(x)
        packed = ops.matmul(x, layer.query_key_value).reshape(count, -1, width)
        turned = self._rotated(packed[:, : heads + groups], *angles)
        layer.new_keys[new], layer.new_values[new] = turned[:, heads:], packed[:, heads + groups :]
        query = turned[:, :heads].reshape(count, groups, -1, width).transpose(1, 2, 0, 3)
        scores = ops.matmul(query, layer.keys[..., : new.stop])
        weights = ops.library.softmax(scores, scale=width**-0.5, mask=is_past)
        mixed = np.empty((count, groups, heads // groups, width), np.float32)
        ops.matmul(weights, layer.values[:, :, : new.stop], out=mixed.transpose(1, 2, 0, 3))
        return ops.matmul(mixed.reshape(x.shape), layer.output)

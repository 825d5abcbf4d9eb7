"""GPT-2, with what lies between two matmuls as a fused function."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bench.formulas import Array
from bench.models import hub
from bench.models.ops import Ops

NAME = "openai-community/gpt2"
SENTENCE = "Alan Turing theorized that computers would one day become"


def _gelu(x: Array, bias: Array) -> Array:
    x = x + bias
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


class GPT2:
    def __init__(self, ops: Ops) -> None:
        self.ops, self.weights = ops, hub.read_weights(NAME)
        self.config = hub.read_json(NAME, "config.json")
        self.tokenizer = Tokenizer.from_str(hub.read_text(NAME, "tokenizer.json"))
        library, eps = ops.library, self.config["layer_norm_epsilon"]

        def block_end(stream: Array, branch: Array, bias: Array, *affine: Array) -> Any:
            stream = stream + branch + bias
            return library.layer_norm(stream, *affine, eps=eps), stream

        self._block_end, self._gelu = ops.fuse_norm(block_end), ops.fuse(_gelu)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)

    def complete(self, text: str, count: int = 8) -> str:
        """The likeliest next token, `count` times over."""
        tokens = self.encode(text)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return str(self.tokenizer.decode(tokens[-count:]))

    def logits(self, tokens: list[int]) -> Array:
        """For each position, the scores of the token after it."""
        layers, embedding = self.config["n_layer"], self.weights["wte.weight"]
        positions = self.weights["wpe.weight"][: len(tokens)]
        x, stream = self._block_end(embedding[tokens], positions, 0, *self._params("h.0.ln_1"))
        for i in range(layers):
            branch = self._product(self._attention(x, f"h.{i}.attn"), f"h.{i}.attn.c_proj")
            x, stream = self._block_end(stream, *branch, *self._params(f"h.{i}.ln_2"))
            hidden = self._gelu(*self._product(x, f"h.{i}.mlp.c_fc"))
            branch = self._product(hidden, f"h.{i}.mlp.c_proj")
            following = f"h.{i + 1}.ln_1" if i + 1 < layers else "ln_f"
            x, stream = self._block_end(stream, *branch, *self._params(following))
        return self.ops.matmul(x, embedding.T)

    def _attention(self, x: Array, name: str) -> Array:
        ops, length = self.ops, len(x)
        packed = np.add(*self._product(x, f"{name}.c_attn"))
        packed = packed.reshape(length, 3, self.config["n_head"], -1)
        query, key, value = ops.transpose(packed, (1, 2, 0, 3))
        scores, is_past = ops.matmul(query, key.swapaxes(1, 2)), np.tri(length, dtype=bool)
        weights = ops.library.softmax(scores, scale=query.shape[-1] ** -0.5, mask=is_past)
        return ops.transpose(ops.matmul(weights, value), (1, 0, 2)).reshape(x.shape)

    def _product(self, x: Array, name: str) -> tuple[Array, Array]:
        """Of a linear layer; and its bias, for whatever follows to add."""
        weight, bias = self._params(name)
        return self.ops.matmul(x, weight), bias

    def _params(self, name: str) -> tuple[Array, Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

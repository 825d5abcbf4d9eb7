"""GPT-2, with each residual sum fused into the layer norm that follows it."""

from __future__ import annotations

import numpy as np
from tokenizers import Tokenizer

from bench.formulas import Array
from bench.models import hub
from bench.models.ops import Ops

NAME = "openai-community/gpt2"
SENTENCE = "Alan Turing theorized that computers would one day become"


class GPT2:
    def __init__(self, ops: Ops) -> None:
        self.ops, self.weights = ops, hub.read_weights(NAME)
        self.config = hub.read_json(NAME, "config.json")
        self.tokenizer = Tokenizer.from_str(hub.read_text(NAME, "tokenizer.json"))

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
        ops, eps, layers = self.ops, self.config["layer_norm_epsilon"], self.config["n_layer"]
        embedding = self.weights["wte.weight"]
        stream = embedding[tokens] + self.weights["wpe.weight"][: len(tokens)]
        x = ops.layer_norm(stream, *self._params("h.0.ln_1"), eps=eps)
        for i in range(layers):
            x = self._attention(x, f"h.{i}.attn")
            x, stream = ops.add_layer_norm(x, stream, *self._params(f"h.{i}.ln_2"), eps=eps)
            weight, bias = self._params(f"h.{i}.mlp.c_fc")
            x = ops.apply(ops.matmul(x, weight), [ops.post.add(bias), ops.post.gelu("tanh")])
            x = self._linear(x, f"h.{i}.mlp.c_proj")
            following = f"h.{i + 1}.ln_1" if i + 1 < layers else "ln_f"
            x, stream = ops.add_layer_norm(x, stream, *self._params(following), eps=eps)
        return ops.matmul(x, embedding.T)

    def _attention(self, x: Array, name: str) -> Array:
        ops, length = self.ops, len(x)
        packed = self._linear(x, f"{name}.c_attn").reshape(length, 3, self.config["n_head"], -1)
        query, key, value = ops.transpose(packed, (1, 2, 0, 3))
        scores, is_past = ops.matmul(query, key.swapaxes(1, 2)), np.tri(length, dtype=bool)
        heads = ops.matmul(ops.softmax(scores, scale=query.shape[-1] ** -0.5, mask=is_past), value)
        return self._linear(ops.transpose(heads, (1, 0, 2)).reshape(x.shape), f"{name}.c_proj")

    def _linear(self, x: Array, name: str) -> Array:
        weight, bias = self._params(name)
        return self.ops.matmul(x, weight) + bias

    def _params(self, name: str) -> tuple[Array, Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

"""Files of a model on the Hugging Face hub, downloaded once and then cached."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from bench.formulas import Array


def read_text(model: str, file: str) -> str:
    return Path(hf_hub_download(model, file)).read_text(encoding="utf-8")


def read_json(model: str, file: str) -> Any:
    return json.loads(read_text(model, file))


def read_weights(model: str) -> dict[str, Array]:
    return load_file(hf_hub_download(model, "model.safetensors"))

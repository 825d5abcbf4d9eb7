"""llama.cpp's own quantizers, through ctypes. GGML_LIB names its libggml-base.so."""

from __future__ import annotations

import ctypes
import functools
import os

import gguf
import numpy as np

from bench.formulas import Array


def is_installed() -> bool:
    return bool(os.environ.get("GGML_LIB"))


@functools.cache
def _library() -> ctypes.CDLL:
    library, address, size = ctypes.CDLL(os.environ["GGML_LIB"]), ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        address,
        address,
        size,
        size,
        size,
        address,
    ]
    library.ggml_validate_row_data.argtypes = [ctypes.c_int, address, ctypes.c_size_t]
    library.ggml_validate_row_data.restype = ctypes.c_bool
    return library


def quantize(x: Array, name: str, importance: Array | None = None) -> Array:
    """On one thread. The arrays are contiguous float32."""
    qtype = gguf.GGMLQuantizationType[name]
    data = np.empty(gguf.quant_shape_to_byte_shape(x.shape, qtype), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    _library().ggml_quantize_chunk(qtype, x.ctypes.data, data.ctypes.data, 0, *x.shape, weights)
    return data


def is_valid(data: Array, name: str) -> bool:
    """Whether `--check-tensors` accepts these contiguous bytes."""
    qtype = gguf.GGMLQuantizationType[name]
    return bool(_library().ggml_validate_row_data(qtype, data.ctypes.data, data.nbytes))


def squared_error(x: Array, data: Array, name: str, importance: Array | None = None) -> float:
    """After the `gguf` package has read the data."""
    back = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    by_column = np.square(back - x, dtype=np.float64).sum(0)
    return float(by_column.sum() if importance is None else by_column @ importance)

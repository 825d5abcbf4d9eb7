"""Three of llama.cpp's block formats from their definitions, for where `gguf` is not installed."""

import numpy as np

from tests.reference.narrowing import widen


def quantize_q5_0(x):
    blocks = widen(x).astype(np.float32).reshape(-1, 32)
    d = blocks[np.arange(len(blocks)), abs(blocks).argmax(1), None] / np.float32(-16)
    inverse = np.divide(1, d, out=np.zeros_like(d), where=d != 0)
    codes = np.minimum(blocks * inverse + np.float32(16.5), 31).astype(np.uint8)
    fifth_bits = np.packbits(codes >> 4, axis=1, bitorder="little")
    nibbles = codes[:, :16] & 15 | codes[:, 16:] << 4
    data = np.hstack([d.astype("<f2").view(np.uint8), fifth_bits, nibbles])
    return data.reshape(*x.shape[:-1], x.shape[-1] // 32 * 22)


@np.errstate(all="ignore")
def dequantize_q2_k(data):
    blocks, number = np.ascontiguousarray(data).reshape(-1, 84), np.arange(256)
    d, dmin = blocks[:, 80:].copy().view("<f2").astype(np.float32).T[:, :, None]
    codes = blocks[:, 16 + number // 128 * 32 + number % 32] >> (number // 32 % 4 * 2) & 3
    pairs = blocks[:, number // 16]
    values = d * (pairs & 15) * codes.astype(np.float32) - dmin * (pairs >> 4)
    return values.reshape(*data.shape[:-1], data.shape[-1] // 84 * 256)


def dequantize_mxfp4(data):
    blocks = np.ascontiguousarray(data).reshape(-1, 17)
    codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    return np.float32(np.ldexp(values, blocks[:, :1].astype(int) - 127))

"""Format tags as pad, split, transpose.

A logical array has one axis for each of `letters`, in that order and at its true size. A letter
that the tag lacks must have size 1.
"""

import math
import re

import numpy as np


def _tokens(tag):
    return re.findall(r"(\d*)([a-z])", tag.lower())


def letters_of(tag):
    """The tag's dimensions, slowest first: 'nChw16c' gives 'nchw'."""
    return "".join(letter for block, letter in _tokens(tag) if not block)


def block_size(tag, letter):
    """The product of the blocks of one dimension; 1 when it has none."""
    return math.prod(int(block) for block, name in _tokens(tag) if block and name == letter)


def physical_shape(shape, letters, tag):
    sizes = dict(zip(letters, shape, strict=True))
    return tuple(
        int(block) if block else -(-sizes[letter] // block_size(tag, letter))
        for block, letter in _tokens(tag)
    )


def padded_shape(shape, letters, tag):
    """The logical shape, with each dimension rounded up to whole blocks."""
    blocks = [block_size(tag, letter) for letter in letters]
    return tuple(size + -size % block for size, block in zip(shape, blocks, strict=True))


def _logical_order(letters, tag):
    """The physical axes, grouped by dimension with the most significant first."""
    return np.argsort([letters.index(letter) for _, letter in _tokens(tag)], kind="stable")


def to_layout(logical, letters, tag, fill=0):
    """The C-contiguous array that stores `logical` in `tag`, with `fill` in its padding."""
    padded = np.full(padded_shape(logical.shape, letters, tag), fill, logical.dtype)
    padded[tuple(map(slice, logical.shape))] = logical
    order = _logical_order(letters, tag)
    split = padded.reshape(np.take(physical_shape(logical.shape, letters, tag), order))
    return split.transpose(np.argsort(order)).copy()


def from_layout(physical, letters, tag, shape):
    """The logical array of `shape` that `physical` stores."""
    split = physical.transpose(_logical_order(letters, tag))
    return split.reshape(padded_shape(shape, letters, tag))[tuple(map(slice, shape))]

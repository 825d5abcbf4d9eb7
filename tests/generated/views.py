"""Arrays as NumPy's and PyTorch's own functions make them: chains of views of some memory."""

import importlib.util
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

HAS_TORCH = importlib.util.find_spec("torch") is not None
FILLER = 0x5B  # of the memory around a view
LARGEST_PARENT = 1 << 20  # elements
MOST_AXES = 9


class Step(NamedTuple):
    """One view. Its `choices` stand for axes and margins, and so fit any shape."""

    name: str
    choices: tuple

    def pick(self, number, count):
        return self.choices[number % len(self.choices)] % count


# Each takes the shape that is wanted. It returns that of a parent, and the way from there.


def sliced(step, shape):
    sizes, slices = [], []
    for axis, size in enumerate(shape):
        stride = [1, 1, 1, -1, 2, -2, 3][step.pick(axis, 7)]
        before, after = step.pick(axis + 1, 3), step.pick(axis + 2, 2)
        span = (size - 1) * abs(stride) + 1
        sizes.append(before + span + after)
        slices.append((slice(before, before + span), slice(None, None, stride)))
    crop, steps = (tuple(each[i] for each in slices) for i in range(2))
    return sizes, lambda parent: parent[(*crop, ...)][(*steps, ...)]


def indexed(step, shape):
    axis = step.pick(0, len(shape) + 1)
    index = *[slice(None)] * axis, step.pick(1, 2), ...
    return [*shape[:axis], 2, *shape[axis:]], lambda parent: parent[index]


def squeezed(step, shape):
    axis = step.pick(0, len(shape) + 1)
    named = axis if 1 in shape or step.pick(1, 2) else None
    return [*shape[:axis], 1, *shape[axis:]], lambda parent: parent.squeeze(named)


def expanded(step, shape):
    if 1 not in shape:
        return shape, np.asarray
    axis = [a for a, size in enumerate(shape) if size == 1][step.pick(0, shape.count(1))]
    return shape[:axis] + shape[axis + 1 :], lambda parent: np.expand_dims(parent, axis)


def diagonal(step, shape):
    def take(parent):
        view = np.diagonal(parent, 0, -2, -1)
        view.flags.writeable = True
        return view

    return ([*shape, shape[-1]], take) if shape else (shape, np.asarray)


def moved(step, shape):
    if not shape:
        return shape, np.asarray
    source, target = (step.pick(i, len(shape)) for i in range(2))
    parent = np.moveaxis(np.empty(shape, []), target, source).shape
    return parent, lambda array: np.moveaxis(array, source, target)


def by_torch(step, shape):
    """A tensor's `narrow` and `squeeze`."""
    axis = step.pick(0, len(shape) + 1)

    def take(parent):
        if (tensor := as_tensor(parent)) is parent:
            return parent[(slice(None),) * axis + (1, ...)]
        return tensor.narrow(axis, 1, 1).squeeze(axis).numpy()

    return [*shape[:axis], 2, *shape[axis:]], take


STEPS = {
    each.__name__: each for each in (sliced, indexed, squeezed, expanded, diagonal, moved, by_torch)
}


def as_tensor(array):
    """A tensor on the same memory, or the array itself if there can be none."""
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    is_known = array.dtype.isnative and array.dtype.char in "fdeBbhil?"
    if not (
        HAS_TORCH and is_regular and is_known and array.flags.aligned and array.flags.writeable
    ):
        return array
    return importlib.import_module("torch").from_numpy(array)


def _new(shape, dtype, origin):
    """An array, and all the bytes of the memory that it is a part of."""
    whole, field = dtype, None
    if origin == "field":
        whole, field = np.dtype([("flag", "u1"), ("value", dtype), ("next", "u2")]), "value"
    elif origin == "imag" and dtype in (np.float32, np.float64):
        whole = np.result_type(dtype, np.complex64)
    elif origin == "swapped" and dtype.kind in "fiu" and dtype.isbuiltin == 1:
        whole = dtype.newbyteorder()
    memory = np.full(np.prod(shape, dtype=int) * whole.itemsize + 16, FILLER, np.uint8)
    array = np.ndarray(shape, whole, memory, 8, order="F" if origin == "fortran" else "C")
    return array[field] if field else array.imag if whole.kind == "c" else array, memory


class Chain(NamedTuple):
    origin: str = "c"
    steps: tuple = ()  # the last one first
    broadcast: int | None = None  # stands for an axis, along which an input repeats
    is_tensor: bool = False

    def place(self, values, is_written=False):
        """A view with these values, unless it is broadcast; and the bytes of its memory."""
        shape = values.shape
        repeats = self.broadcast is not None and values.ndim and not is_written
        if repeats:
            values = values.take([0], self.broadcast % values.ndim)
        parent, ways = values.shape, []
        for step in self.steps:
            larger, way = STEPS[step.name](step, tuple(parent))
            if np.prod(larger) <= LARGEST_PARENT and len(larger) <= MOST_AXES:
                parent = larger
                ways.append(way)
        view, memory = _new(tuple(parent), values.dtype, self.origin)
        for way in reversed(ways):
            view = way(view)
        view[...] = values
        return np.broadcast_to(view, shape) if repeats else view, memory


steps = st.builds(Step, st.sampled_from(list(STEPS)), st.tuples(*[st.integers(0, 41)] * 4))
chains = st.builds(
    Chain,
    st.sampled_from(["c"] * 8 + ["fortran", "fortran", "field", "imag", "swapped"]),
    st.lists(steps, max_size=4).map(tuple),
    st.sampled_from([None] * 20 + [0, 1, 2, 3]),
    st.sampled_from([False] * 7 + [True]),
)

"""Every kernel and storage type is right, and stays in its arrays, in every variant."""

import itertools

import numpy as np
import pytest

import primnorm as pn
from primnorm import dispatch
from tests.safety import pages
from tests.safety.calls import EVERY_KERNEL, KERNELS, RECIPES, STORAGE, kernels_of, make
from tests.safety.isolation import isolated
from tests.support import F32, F64, SMALL_FLOATS, SMALL_INTEGERS, U8, U16, sample


def test_the_catalogue_reaches_every_kernel_and_storage_type():
    calls = [make(recipe, 3, n) for recipe in EVERY_KERNEL for n in (9, 257)]
    assert {spec.name for call in calls for spec in call.specs()} == KERNELS
    every_type = {*STORAGE, *SMALL_FLOATS, *SMALL_INTEGERS}
    casts = [call.arguments for call in calls if call.name == "cast"]
    assert {cast["x"].dtype.name for cast in casts} == every_type
    assert {cast["dtype"] for cast in casts} == every_type


def test_the_catalogue_reaches_every_function():
    settings = {
        "explain",
        "free_memory",
        "fuse",  # which has generated programs instead
        "prepare",
        "get_num_threads",
        "set_num_threads",
        "show_config",
        "post",
    }
    functions = {name for name in pn.__all__ if name.islower()} - settings
    functions |= {"gguf.quantize", "gguf.dequantize"}
    assert {make(recipe).name for recipe in RECIPES} == functions


def sweep_every_kernel():
    plans, wrong = [], []
    for recipe in EVERY_KERNEL:
        try:
            plans += pages.sweep(recipe)
            plans += pages.sweep(recipe, pages.LARGER_SHAPES[:1])
            with pages.planning_for("64 cores"):
                plans += pages.sweep(recipe, pages.TILED_SHAPES[2:5])
        except AssertionError as error:
            wrong.append(f"{recipe}: {error}")
    assert not wrong, "\n".join(wrong)
    kernels = kernels_of(plans)
    return pn.show_config("dicts"), sorted(kernels)


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa for isa in dispatch.VARIANTS if isa != dispatch.target().isa])
def test_each_other_variant(isa):
    """`test_memory.py` sweeps this machine's own."""
    config, kernels = isolated(sweep_every_kernel, PRIMNORM_ISA=isa)
    assert (config["isa"], kernels) == (isa, sorted(KERNELS))


def sweep_small_transpositions():
    """Which way a kernel takes depends on how each size compares with the variant's registers."""
    rng, wrong = np.random.default_rng(0), []
    shapes = itertools.product((1, 2, 3, 4, 5, 8, 17), (1, 2, 3, 4, 5, 6, 11, 21), (1, 2, 3, 4, 5))
    for dtype, shape in itertools.product((U8, U16, F32, F64), shapes):
        x = sample(rng, shape, dtype)
        for flips, axes in itertools.product(((), 0, 1, 2), itertools.permutations(range(3))):
            view, room = np.flip(x, flips), np.zeros(x.size + 128, dtype)
            expected = np.pad(view.transpose(axes).ravel(), 64)
            pn.transpose(view, axes, out=room[64:-64].reshape(view.transpose(axes).shape))
            if room.tobytes() != expected.tobytes():
                wrong.append((dtype, shape, flips, axes))
    assert not wrong


@pytest.mark.slow
@pytest.mark.parametrize("isa", dispatch.VARIANTS)
def test_small_transpositions_in_each_variant(isa):
    isolated(sweep_small_transpositions, PRIMNORM_ISA=isa)


@pytest.mark.slow
def test_a_processor_without_extensions():
    config, kernels = isolated(
        sweep_every_kernel, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=None, PRIMNORM_ISA=None
    )
    assert set(config["features"]) <= {"neon"}
    assert (config["cpu"], kernels) == ("generic", sorted(KERNELS))

"""One recipe of every kernel and storage type, against the reference and between protected pages.

`python -m tests.platforms.sweep [ISA]` also insists on that variant.
"""

import sys

import primnorm as pn
from tests.safety import pages
from tests.safety.calls import EVERY_KERNEL, KERNELS, kernels_of

# Rows that are shorter than a vector, end in a partial one, and take the unrolled loop.
SHAPES = (3, 9), (5, 37), (3, 257)
THREADED = "layer_norm", "max_pool", "reorder"


def main(isa=None, threaded=THREADED):
    pn.show_config()
    assert isa in (None, pn.show_config("dicts")["isa"])
    plans = [plan for recipe in EVERY_KERNEL for plan in pages.sweep(recipe, SHAPES)]
    assert kernels_of(plans) == KERNELS
    for recipe in threaded:
        with pages.planning_for("64 cores"), pages.threads(3), pages.every_worker():
            pages.sweep(recipe, [(64, 128)])
    print(f"{len(plans) + len(threaded)} passed, 0 failed")


if __name__ == "__main__":
    main(*sys.argv[1:])

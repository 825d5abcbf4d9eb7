"""Pillow's resize of one picture, which always antialiases, and allocates its result."""

from __future__ import annotations

from functools import partial

from PIL import Image

from bench.race.job import Job
from bench.race.workload import Workload

METHODS = {"linear": Image.Resampling.BILINEAR, "cubic": Image.Resampling.BICUBIC}


def job(w: Workload) -> Job:
    is_colour = (w.dims[1], w.layout, w.dtype.name) == (3, "nhwc", "uint8")
    if not w.antialias or w.dims[0] != 1 or not (is_colour or w.dims[1] == 1):
        raise NotImplementedError
    return Job(
        partial(Image.fromarray(w.x.squeeze()).resize, (w.size[1], w.size[0]), METHODS[w.method])
    )

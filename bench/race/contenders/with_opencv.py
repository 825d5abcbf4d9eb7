"""OpenCV on one matrix or one picture, as its users call it."""

from __future__ import annotations

from functools import partial

import cv2
import numpy as np

from bench.machine import usable_cores
from bench.race.job import Job
from bench.race.workload import Workload

DTYPES = {"float64", "float32", "uint16", "uint8"}
METHODS = {"nearest": cv2.INTER_NEAREST_EXACT, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
MOST_CHANNELS = {"nhwc": 4, "nchw": 1}


def job(w: Workload) -> Job:
    if w.blocked or w.post or w.dtype != w.out_dtype or w.dtype.name not in DTYPES:
        raise NotImplementedError
    cv2.setNumThreads(usable_cores())
    if w.op == "reorder" and w.to == "ba":
        return Job(partial(cv2.transpose, w.x, w.new_out()))
    is_picture = w.dims[0] == 1 and w.dims[1] <= MOST_CHANNELS.get(w.layout, 0)
    if not is_picture or w.op not in ("max_pool", "avg_pool", "resize") or w.antialias:
        raise NotImplementedError
    x, y = w.x.squeeze(), w.new_out().squeeze()
    if w.op == "resize":
        return Job(partial(cv2.resize, x, w.size[::-1], y, interpolation=METHODS[w.method]))
    if w.s == 1 and w.k == 2 * w.p + 1:
        if w.op == "max_pool":
            return Job(partial(cv2.dilate, x, np.ones((w.k, w.k), np.uint8), y))
        return Job(partial(cv2.blur, x, (w.k, w.k), y, borderType=cv2.BORDER_CONSTANT))
    if w.op == "avg_pool" and w.s == w.k and not w.p and not any(n % w.k for n in w.dims[2:]):
        return Job(partial(cv2.resize, x, y.shape[1::-1], y, interpolation=cv2.INTER_AREA))
    raise NotImplementedError

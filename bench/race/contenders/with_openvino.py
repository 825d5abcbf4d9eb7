"""An OpenVINO request for a workload, with its input and output bound in advance."""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from bench.formulas import EPS
from bench.machine import usable_cores
from bench.race.job import Job
from bench.race.workload import Workload

LAYOUTS = {"ab", "ncw", "nchw", "ncdhw"}


def job(w: Workload) -> Job:
    is_native = not w.blocked and (w.layout in LAYOUTS or w.op == "reorder")
    if not (is_native and w.dtype == w.out_dtype == np.float32 and w.post in (None, "relu")):
        raise NotImplementedError
    x = ops.parameter(w.x.shape, np.float32)
    y = _node(w, x)
    model = ov.Model([ops.result(ops.relu(y) if w.post else y)], [x])
    settings = {"INFERENCE_NUM_THREADS": usable_cores(), "INFERENCE_PRECISION_HINT": "f32"}
    request, out = (
        ov.Core().compile_model(model, "CPU", settings).create_infer_request(),
        w.new_out(),
    )
    request.set_input_tensor(ov.Tensor(w.x, shared_memory=True))
    request.set_output_tensor(ov.Tensor(out, shared_memory=True))
    return Job(lambda: (out, request.infer(share_outputs=True), w))  # `w` keeps the input alive


def _node(w: Workload, x: Any) -> Any:
    strides, pads, kernel = ([size] * w.rank for size in (w.s, w.p, w.k))
    match w.op:
        case "layer_norm":
            normalized = ops.mvn(x, [-1], True, EPS, "inside_sqrt")
            return ops.add(ops.multiply(normalized, w.weight), w.bias)
        case "group_norm":
            return ops.group_normalization(x, w.weight, w.bias, w.groups, EPS)
        case "batch_norm":
            return ops.batch_norm_inference(x, w.weight, w.bias, w.mean, w.var, EPS)
        case "softmax":
            return ops.softmax(x, 1)
        case "max_pool":
            return ops.max_pool(x, strides, [1] * w.rank, pads, pads, kernel).output(0)
        case "avg_pool":
            return ops.avg_pool(x, strides, pads, pads, kernel, False)
        case "reorder":
            return ops.transpose(x, np.array(w.permutation))
    raise NotImplementedError

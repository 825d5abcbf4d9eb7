"""An ONNX Runtime session for a workload, with its input and output bound in advance."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

from bench.machine import usable_cores
from bench.race.job import Job
from bench.race.workload import SCALE, Workload

LAYOUTS = {"ab", "nc", "ncw", "nchw", "ncdhw"}
DTYPES = {"float64", "float32", "float16", "int32", "int16", "uint16", "int8", "uint8"}

Step = tuple[str, list[Any], dict[str, Any]]  # operator, constant inputs, attributes


def job(w: Workload) -> Job:
    native = w.op == "reorder" or (w.layout in LAYOUTS and w.dtype.kind == "f")
    if w.blocked or not native or not {w.dtype.name, w.out_dtype.name} <= DTYPES:
        raise NotImplementedError
    steps, out = _steps(w), w.new_out()
    nodes, constants = [], []
    for i, (op, params, attributes) in enumerate(steps):
        named = {f"p{i}_{j}": np.asarray(param) for j, param in enumerate(params)}
        constants += [numpy_helper.from_array(param, name) for name, param in named.items()]
        nodes.append(helper.make_node(op, [f"t{i}", *named], [f"t{i + 1}"], **attributes))
    first, last = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in (("t0", w.x), (f"t{len(steps)}", out))
    )
    graph = helper.make_graph(nodes, "workload", [first], [last], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 3
    runner = ort.InferenceSession(model.SerializeToString(), options)
    binding = runner.io_binding()
    binding.bind_cpu_input("t0", w.x)
    binding.bind_output(last.name, "cpu", 0, w.out_dtype.type, out.shape, out.ctypes.data)
    return Job(lambda: runner.run_with_iobinding(binding) or out)


def _steps(w: Workload) -> list[Step]:
    affine = [w.weight.astype(w.dtype), w.bias.astype(w.dtype)] if "norm" in w.op else []
    window = {"kernel_shape": [w.k] * w.rank, "strides": [w.s] * w.rank, "pads": [w.p] * 2 * w.rank}
    operators: dict[str, list[Step]] = {
        "layer_norm": [("LayerNormalization", affine, {})],
        "rms_norm": [("RMSNormalization", affine[:1], {})],
        "group_norm": [("GroupNormalization", affine, {"num_groups": w.groups})],
        "batch_norm": [("BatchNormalization", [*affine, w.mean, w.var], {})],
        "max_pool": [("MaxPool", [], window)],
        "avg_pool": [("AveragePool", [], {**window, "count_include_pad": 1})],
        "softmax": [("Softmax", [], {})],
        "reorder": [],
    }
    if w.op not in operators or w.post not in (None, "relu"):
        raise NotImplementedError
    steps = operators[w.op]
    if w.to != w.layout:
        steps.append(("Transpose", [], {"perm": [w.layout.index(c) for c in w.to]}))
    if w.post:
        steps.append(("Relu", [], {}))
    if w.quantizes:
        steps.append(("QuantizeLinear", [np.float32(SCALE), np.int8(0)], {}))
    elif w.out_dtype != w.dtype:
        steps.append(("Cast", [], {"to": helper.np_dtype_to_tensor_dtype(w.out_dtype)}))
    return steps

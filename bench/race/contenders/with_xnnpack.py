"""XNNPACK, through LiteRT, on a model of one operator whose input is set once."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from bench.machine import usable_cores
from bench.race.job import Job
from bench.race.onednn import Array
from bench.race.workload import SCALE, Workload

DTYPES = {"float32", "int8", "uint8"}
INPUT, OUTPUT, CONSTANT = range(3)  # the numbers of the model's tensors


def job(w: Workload) -> Job:
    if w.blocked or w.backward or w.post or not {w.dtype.name, w.out_dtype.name} <= DTYPES:
        raise NotImplementedError
    runner = Interpreter(model_content=_model(w), num_threads=usable_cores())
    runner.allocate_tensors()
    runner.set_tensor(INPUT, w.x)
    return Job(lambda: runner.invoke() or runner, lambda _: runner.get_tensor(OUTPUT))


def _operator(w: Workload) -> tuple[int, Any, list[Array]]:
    """Its code, its record, and its constant input if it has one."""
    codes, operator = schema.BuiltinOperator, schema.OperatorT()
    operator.inputs, operator.outputs = [INPUT], [OUTPUT]
    if w.op == "reorder" and w.to != w.layout and w.dtype == w.out_dtype:
        operator.inputs = [INPUT, CONSTANT]
        return codes.TRANSPOSE, operator, [np.array(w.permutation, np.int32)]
    if w.op == "reorder" and w.to == w.layout and w.quantizes:
        return codes.QUANTIZE, operator, []
    if w.op == "softmax":
        operator.builtinOptionsType = schema.BuiltinOptions.SoftmaxOptions
        operator.builtinOptions = schema.SoftmaxOptionsT()
        operator.builtinOptions.beta = 1.0
        return codes.SOFTMAX, operator, []
    # Its only padding is "same", which an average leaves out of its count.
    is_same = w.k == 2 * w.p + 1 and all((n - 1) % max(w.s, 1) == 0 for n in w.dims[2:])
    if "pool" not in w.op or w.layout != "nhwc" or (w.p and not (is_same and "max" in w.op)):
        raise NotImplementedError
    operator.builtinOptionsType = schema.BuiltinOptions.Pool2DOptions
    operator.builtinOptions = options = schema.Pool2DOptionsT()
    options.padding = schema.Padding.SAME if w.p else schema.Padding.VALID
    options.strideH = options.strideW = w.s
    options.filterHeight = options.filterWidth = w.k
    return codes.MAX_POOL_2D if "max" in w.op else codes.AVERAGE_POOL_2D, operator, []


def _tensor(array: Array) -> Any:
    tensor = schema.TensorT()
    tensor.shape = list(array.shape)
    tensor.type = getattr(schema.TensorType, array.dtype.name.upper())
    if array.itemsize == 1:
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.zeroPoint = [SCALE], [0]
    return tensor


def _model(w: Workload) -> bytes:
    code, operator, constants = _operator(w)
    model, graph, opcode = schema.ModelT(), schema.SubGraphT(), schema.OperatorCodeT()
    model.version, model.buffers = 3, [schema.BufferT(), schema.BufferT()]
    graph.tensors = [_tensor(array) for array in (w.x, w.new_out(), *constants)]
    if constants:
        graph.tensors[CONSTANT].buffer, model.buffers[1].data = 1, constants[0].view(np.uint8)
    opcode.builtinCode = opcode.deprecatedBuiltinCode = code
    graph.inputs, graph.outputs, graph.operators = [INPUT], [OUTPUT], [operator]
    model.operatorCodes, model.subgraphs = [opcode], [graph]
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())

"""One product as a GGML graph, on any backend, with seeded inputs."""

import ctypes
import hashlib
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np

import tiletwin as tw
from tiletwin.ggml._library import TensorStruct

_HALVES_AT = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q3_K": (108,), "Q6_K": (208,)}
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_I32, _WEIGHTS, _BF16_RANGE = 26, 1, 15


class Case(NamedTuple):
    kind: str
    rows: int
    depth: int
    tokens: int
    form: str = ""
    """Any of: experts, heads, precise, gate, bias, extreme."""


class _Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def _bytes(shape, seed):
    return np.frombuffer(hashlib.shake_128(bytes([seed])).digest(int(np.prod(shape))), np.uint8).reshape(shape).copy()


def _random(shape, seed):
    return np.asarray(tw.testing.random(shape, seed=seed), np.float32)


def weights(kind, shape, seed=0):
    """Every code and sub-scale occurs, which a quantiser would not give."""
    if kind in _FLOATS:
        return _random(shape, seed).astype(_FLOATS[kind])
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    raw = _bytes((*shape[:-1], shape[-1] // block, size), seed)
    if kind == "MXFP4":
        raw[..., 0] = 120 + raw[..., 0] % 8
    else:
        for at in _HALVES_AT.get(kind, (0,)):
            raw[..., at : at + 2] = (_random((*raw.shape[:-1], 1), seed + at) / 64).astype(np.float16).view(np.uint8)
    return raw.reshape(*shape[:-1], -1)


def dequantised(kind, raw):
    return (raw if kind in _FLOATS else gguf.dequantize(raw, gguf.GGMLQuantizationType[kind])).astype(np.float64)


def inputs(case):
    """The weights, those of the gate, the tokens, and the experts' numbers. Two heads or experts share each matrix."""
    matrices = 5 if "experts" in case.form else 2 if "heads" in case.form else 1
    shape = {5: (case.tokens, 1), 2: (4, case.tokens), 1: (1, case.tokens)}[matrices]
    x = _random((*shape, case.depth), 7) * np.float32(64 if "gate" in case.form else 1)
    if "extreme" in case.form:
        x[..., :32] = 0
        for token, factor in enumerate((1e-38, 3e-37, 1e-6, 3e4, 1e7)[: case.tokens]):
            x[0, token] *= np.float32(factor)
        x[0, -1, 40], x[0, -2, 50] = np.nan, np.inf
    ids = np.argsort(_bytes((case.tokens, 5), 3), kind="stable")[:, :2].astype(np.int32) if matrices == 5 else None
    if "skipping" in case.form:
        ids[::2, 1] = -1
    return *(weights(case.kind, (matrices, case.rows, case.depth), seed) for seed in (0, 1)), x, ids


def reference(case, which=0):
    *raws, x, ids = inputs(case)
    w = dequantised(case.kind, raws[which])
    return x @ np.repeat(w, len(x) // len(w), 0).mT if ids is None else np.einsum("tk,tsnk->tsn", x[:, 0], w[ids])


def _call(library, name, *arguments, kinds=None):
    return library.function(f"ggml_{name}", c_void_p, *(kinds or [c_void_p] * len(arguments)))(*arguments)


def permuted_copy(library, backend, case):
    """The bytes of the case's weights, and of a copy in which matrices and rows change places."""
    call, raw = partial(_call, library), np.ascontiguousarray(inputs(case)[0])
    context, kind = call("init", _Settings(2**20, None, True), kinds=[_Settings]), gguf.GGMLQuantizationType[case.kind]
    w = call("new_tensor_3d", context, kind, case.depth, case.rows, len(raw), kinds=[c_void_p, c_int, *[c_int64] * 3])
    last = call("cont", context, call("permute", context, w, 0, 2, 1, 3, kinds=[c_void_p] * 2 + [c_int] * 4))
    graph = call("new_graph", context)
    call("build_forward_expand", graph, last)
    buffer, copied = call("backend_alloc_ctx_tensors", context, backend), np.empty_like(raw)
    call("backend_tensor_set", w, raw.ctypes.data, 0, raw.nbytes)
    assert library.function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(backend, graph) == 0
    call("backend_tensor_get", last, copied.ctypes.data, 0, copied.nbytes)
    call("backend_buffer_free", buffer)
    call("free", context)
    return raw.reshape(len(raw), case.rows, -1), copied.reshape(case.rows, len(raw), -1)


def compute(library, backend, case):
    """With a gate, only outputs whose gate is so large that SiLU leaves it alone are kept."""
    call = partial(_call, library)
    held, graph_context = (call("init", _Settings(2**20, None, True), kinds=[_Settings]) for _ in range(2))
    contents = {}

    def tensor(context, number, shape, data):
        made = call("new_tensor_3d", context, number, *shape[::-1], kinds=[c_void_p, c_int, *[c_int64] * 3])
        contents[made] = np.ascontiguousarray(data)
        return made

    *raws, x, ids = inputs(case)
    kind = gguf.GGMLQuantizationType[case.kind]
    up, gate = (tensor(held, kind, (len(raw), case.rows, case.depth), raw) for raw in raws)
    tokens = tensor(graph_context, 0, x.shape, x)
    numbers = [] if ids is None else [tensor(graph_context, _I32, (1, *ids.shape), ids)]

    def product(w):
        made = call("mul_mat_id" if numbers else "mul_mat", graph_context, w, tokens, *numbers)
        TensorStruct.from_address(made).op_params[0] = _BF16_RANGE * ("precise" in case.form)
        if "bias" not in case.form:
            return made
        shape = 1, 5 if numbers else 1, case.rows
        bias = tensor(graph_context, 0, shape, _random(shape, 9))
        return call("add_id" if numbers else "add", graph_context, made, bias, *numbers)

    last = call("swiglu_split", graph_context, product(gate), product(up)) if "gate" in case.form else product(up)
    graph = call("new_graph", graph_context)
    call("build_forward_expand", graph, last)
    buffers = [call("backend_alloc_ctx_tensors", context, backend) for context in (held, graph_context)]
    call("backend_buffer_set_usage", buffers[0], _WEIGHTS)
    for made, data in contents.items():
        call("backend_tensor_set", made, data.ctypes.data, 0, data.nbytes)
    assert library.function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(backend, graph) == 0
    result = np.empty(TensorStruct.from_address(last).ne[2::-1], np.float32)
    call("backend_tensor_get", last, result.ctypes.data, 0, result.nbytes)
    for buffer, context in zip(buffers, (held, graph_context), strict=True):
        call("backend_buffer_free", buffer)
        call("free", context)
    return result[reference(case, 1) > 200] if "gate" in case.form else result


def on_device(device, case, graph=compute, **options):
    """The result and the report."""
    with tw.ggml.register(device, **options) as backend:
        library = backend._library
        handle = library.function("ggml_backend_dev_init", c_void_p, c_void_p, c_void_p)(backend._device, None)
        return graph(library, handle, case), backend.report()


def digest(result):
    return hashlib.sha256(result.tobytes()).hexdigest()[:16]

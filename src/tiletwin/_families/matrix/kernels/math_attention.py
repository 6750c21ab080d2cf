"""PyTorch's attention without a fused kernel: its own ops one after another, in float32."""

import math
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._families.matrix.kernels.aten_elementwise import SOURCE
from tiletwin._families.matrix.kernels.steps import CudaSteps
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.definitions.attention import for_each_head, query_bands, scale_of
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import LibraryKernel

_OF_THIS_CALL = ("kernel", "instruction", "accumulate", "input_rounding", "dtype", "out_dtype")


def _attend(
    execution: Execution, q: Array, k: Array, v: Array, causal: bool, mask: Array | None = None, scale: Any = None
) -> Array:
    steps = CudaSteps(execution)
    device = steps.device.replace(**dict.fromkeys(_OF_THIS_CALL) | {"preset": "pytorch"})

    def run(name: str, *operands: Array | float, row_numbers: Array | None = None) -> Array:
        op = find_op(name)
        arguments = op.defaults | dict(zip(op.operands, operands, strict=False))
        return op.run(device, arguments, execution.threads, row_numbers=row_numbers)

    q, k, v = (steps.load(f"input.{name}", x) for name, x in zip("qkv", (q, k, v), strict=True))
    root = math.sqrt(abs(factor := scale_of(q, scale)))
    q, keys, values = run("mul", q, math.copysign(root, factor)), run("mul", k, root), for_each_head(v, q)
    numbers, bands = np.arange(math.prod(q.shape[:-1])).reshape(q.shape[:-1]), []
    for rows, added, hidden in query_bands(q, k, mask, causal):
        scores = run("matmul", q[..., rows, :], for_each_head(keys, q).mT)
        scores = np.where(hidden, -np.inf, scores if added is None else run("add", scores, added))
        weights = run("softmax", scores, row_numbers=numbers[..., rows].ravel())
        bands.append(run("matmul", np.where((scores == -np.inf).all(-1, keepdims=True), 0, weights), values))
    return steps.output(np.concatenate(bands, -2))


KERNELS = [LibraryKernel("math", "attention", _attend, SOURCE)]

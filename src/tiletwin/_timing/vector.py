"""The vector ops as kernels that memory limits: each reads its operands once and writes its result."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tiletwin._ops.catalogue import every_op
from tiletwin._ops.op import Op
from tiletwin._timing.keywords import Keywords, extent
from tiletwin._timing.model import CostModel, Parameters, Parts, formula, overlapped_pair

ALIASES = {"layernorm": "layer_norm", "rmsnorm": "rms_norm"}


class StreamShape(NamedTuple):
    moved: float
    dram_per_cycle: float


class VectorCall(NamedTuple):
    op: str
    model: CostModel
    extents: dict[str, int]
    operands: int
    result: tuple[int, int]

    def moved(self, in_bytes: float, out_bytes: float) -> float:
        return self.operands * math.prod(self.extents.values()) * in_bytes + math.prod(self.result) * out_bytes


def _price(s: StreamShape, p: Parameters) -> Parts:
    dram, launch = overlapped_pair(s.moved / s.dram_per_cycle * (1 + p["dram_loss"]), p["launch"], p["overlap"])
    return {"launch": launch, "dram": dram}


_START = {"launch": 30000, "dram_loss": 0.2, "overlap": 1.2}
POINTWISE, NORM, SOFTMAX = (
    formula(f"vector_{name}", _price, StreamShape, _START) for name in ("pointwise", "norm", "softmax")
)


@functools.cache
def vector_ops() -> dict[str, Op]:
    """Those with no matrix product, whose shapes follow from their operands alone."""
    ops = every_op()
    found = {name: op for name, op in ops.items() if "product" not in op.steps and {*op.required} <= {*op.operands}}
    return found | {alias: ops[name] for alias, name in ALIASES.items()}


@functools.cache
def _kind(op: Op) -> tuple[CostModel, tuple[bool, bool]]:
    """The op's model, and whether its result keeps the rows and the columns, as a small call shows."""
    geometry = op.geometry(op.defaults | dict.fromkeys(op.required, np.zeros((2, 3))))
    model = SOFTMAX if "softmax" in op.name else NORM if geometry.along else POINTWISE
    return model, (2 in geometry.result_shape, 3 in geometry.result_shape)


def read_call(keywords: Keywords) -> VectorCall:
    op = vector_ops()[keywords.kernel]
    rows, cols = keywords.take(extent, "rows") or 1, keywords.need("cols")
    model, kept = _kind(op)
    result = rows if kept[0] else 1, cols if kept[1] else 1
    return VectorCall(op.name, model, {"rows": rows, "cols": cols}, len(op.required), result)

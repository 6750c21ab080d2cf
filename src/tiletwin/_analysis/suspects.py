"""The settings that a card may really have run with, when its user believes in other ones."""

from typing import NamedTuple

import numpy as np

from tiletwin._analysis.problem import Problem
from tiletwin._analysis.variants import Change, crossed, each
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._families.matrix.device import MatrixDevice, fitting_modes
from tiletwin._families.tensix.defaults import ACCUMULATED, FUNCTIONS, POOLS
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice
from tiletwin._formats.catalogue import BF16, E4M3, E5M2, FP16, FP32
from tiletwin._formats.tile_formats import BFP4_B, BFP8_B, TILE, SharedExponent, TileFormat
from tiletwin._parallel import ceil_div
from tiletwin._scoring.compare import differing
from tiletwin._units.tensix.convert import from_host

_EITHER = (False, True)
_NEW_FORMAT = dict.fromkeys(("accumulate", "instruction", "input_rounding"))


class Suspects(NamedTuple):
    inputs: list[Change]
    units: list[Change]
    schedules: list[Change]
    """The first is the plain one. One of each of the three lists may go together."""


def _share_held(values: Array, fmt: TileFormat) -> float:
    """Zeros and non-finite values fit any format, so they have no say."""
    with np.errstate(all="ignore"):
        held = from_host(values, fmt) if isinstance(fmt, SharedExponent) else values.astype(fmt.storage)
        telling = np.isfinite(values) & (values != 0)
        return 1 - float((differing(values, held.astype(values.dtype)) & telling).sum() / max(telling.sum(), 1))


def formats_holding(values: Array, device: Device) -> list[TileFormat]:
    """The formats that a dump could be in, narrowest first. A fault may have spoilt some of its values."""
    narrow = (BFP4_B, BFP8_B) if isinstance(device, TensixDevice) else (E5M2, E4M3)
    return [fmt for fmt in (*narrow, BF16, FP16, FP32) if _share_held(values, fmt) >= (0.98 if fmt in narrow else 0.75)]


def _block_lengths(tiles: int) -> list[int]:
    lengths = {length for length in range(1, min(tiles, 256)) if tiles % length == 0 or length in (2, 4, 8, 16)}
    return sorted(lengths)[:16]


def _tensix(problem: Problem, device: TensixDevice) -> Suspects:
    name, first = problem.op.name, str(device.dtype).partition("/")[0]
    formats = ["bf16", "fp32", "bfp8_b", "bfp4_b"]
    if name == "matmul":
        formats += [f"{first}/{second}" for second in formats]
    inputs = [*each("input_rounding", ("nearest", "truncate")), *each("dtype", formats)]
    axes = [each("fp32_dest_acc_en", _EITHER)]
    if name not in (*FUNCTIONS, "add", "sub", "row_max", "column_max"):
        axes.append(each("math_fidelity", FIDELITIES))
    if name in ("matmul", "mul"):
        axes.append(each("swap_operands", (None, True)))
    if name not in (*ACCUMULATED, *POOLS):
        axes += [each("math_approx_mode", _EITHER), each("reciprocal", (None, "herrera"))]
    if name in FUNCTIONS:
        axes.append(each("unpack_to_dest", (None, True)))
    if problem.kind == "program" or name == "silu_mul":
        axes.append(each("buffer_dtype", ("bf16", "fp32")))
    schedules: list[Change] = [{}]
    extras: list[Change] = [{"bfp8_pack_precise": True}, {"renormalisation_fault": device.architecture != "wormhole"}]
    if problem.kind == "program" or name == "row_sum":
        extras += each("row_sum", ("gapool", None))
    if name == "matmul":
        plain = dict.fromkeys(("preset", "in0_block_w", "packer_l1_acc", "partial_dtype", "unpack_to_dest"))
        spills: list[Change] = [
            {},
            {"packer_l1_acc": True},
            {"unpack_to_dest": False},
            *each("partial_dtype", ("bf16", "bfp8_b")),
        ]
        spills.append({"packer_l1_acc": True, "partial_dtype": "bf16"})
        blocks = each("in0_block_w", _block_lengths(ceil_div(problem.depth, TILE)))
        schedules = [plain, *crossed([plain], blocks, spills)]
    return Suspects(inputs, [*extras, *crossed(*axes)], schedules)


def _gpu(problem: Problem, device: MatrixDevice) -> Suspects:
    inputs = [*each("input_rounding", ("nearest", "truncate", "nearest_away")), {"saturate": not device.saturate}]
    if device.scale_dtype is None:
        formats = each("dtype", ("tf32", "tf32x3", "bf16", "fp16", "fp32"))
        inputs += [*crossed([_NEW_FORMAT], formats), _NEW_FORMAT | {"dtype": "tf32", "input_rounding": "nearest"}]
    if problem.kind != "matmul":
        return Suspects(inputs, [{}], [{}])
    modes = fitting_modes(device.replace(accumulate=None, instruction=None))
    distinct = {
        (mode.rule, min(mode.k, mode.rule.block), mode.accumulate, mode.scale): mode for mode in reversed(modes)
    }
    units = [
        {"instruction": f"{x.instruction}.k{x.k}", "accumulate": x.accumulate.name}
        for x in distinct.values()
        if x.c_format == x.accumulate and (x.scale is None) == (device.scale_dtype is None)
    ]
    steps = ceil_div(problem.depth, min(mode.k for mode in modes))
    splits = [count for count in (*range(2, 17), 24, 32, 64, 128) if count <= steps]
    promotions = each("promote_every", (every for every in (16, 32, 64, 128, 256, 512, 1024) if every < problem.depth))
    schedules = [
        {},
        *promotions,
        *crossed(each("split_k", splits), each("partial_dtype", (None, "fp32", "bf16", "fp16"))),
    ]
    schedules += crossed(each("split_k", (count for count in splits if count in (2, 3, 4, 8))), promotions)
    return Suspects(inputs, units, crossed([dict.fromkeys(("split_k", "partial_dtype", "promote_every"))], schedules))


def suspects(problem: Problem, device: Device) -> Suspects:
    assert isinstance(device, TensixDevice | MatrixDevice)
    return _tensix(problem, device) if isinstance(device, TensixDevice) else _gpu(problem, device)

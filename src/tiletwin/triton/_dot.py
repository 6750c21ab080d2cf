"""`tl.dot` and `tl.dot_scaled`, with the instruction that the compiler picks for the tile."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.settings import Setting
from tiletwin._errors import NotModelledError
from tiletwin._formats.blocks import spread
from tiletwin._formats.cast import cast, widen
from tiletwin._formats.catalogue import BF16, E2M1, FP16, TF32, UE8M0, Format, find_format
from tiletwin._models.overrides import Site
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.composer import Composer
from tiletwin.triton._contraction import UNREAD, product_behind
from tiletwin.triton._ir import FLOATS, Operation, types_in
from tiletwin.triton._maths import rounded
from tiletwin.triton._steps import KernelState, Translation, Translator

_DOTS = re.compile(r"\b(tt\.dot(?:_scaled)?|ttng\.warp_group_dot|ttng\.tc_gen5_mma(?:_scaled)?) ")
_SMALL_TERMS = {
    "tf32x3": ((1, 0), (0, 1)),
    "bf16x3": ((1, 0), (0, 1)),
    "bf16x6": ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1)),
}
"""Which pieces of a and b are multiplied, in order, before the two largest are."""
_OLD_CARD = "tl.dot uses the tensor cores, as Triton did while it supported this card (instruction=fma is today's)"


class _Lowered(NamedTuple):
    settings: dict[str, Setting]
    order: Array | slice = slice(None)
    """Of K."""
    doubt: str = ""


def _interleaved(depth: int, k: int, holders: int, width: int) -> Array:
    """Each of an instruction's `holders` loads `width` neighbours along K, and gives it only its share of them."""
    holders = max(1, min(holders, depth // width))
    share = k // holders
    if width <= share or depth % (holders * width):
        return np.arange(depth)
    return np.arange(depth).reshape(-1, holders, width // share, share).swapaxes(1, 2).ravel()


def _on_amd(line: str, settings: dict[str, Setting], depth: int, width: int) -> _Lowered:
    if "amd_wmma" in line:
        doubt = "the order of K within RDNA4's instruction was not read" * ("version = 1" not in line)
        return _Lowered(settings | {"instruction": "wmma"}, doubt=doubt)
    rows, _, k = map(int, re.findall(r"instrShape = \[(\d+), (\d+), (\d+)", line)[0])
    family = "mfma_1k" if settings["dtype"] == "bf16" and "version = 2" in line else "mfma"
    return _Lowered(settings | {"instruction": f"{family}.k{k}"}, _interleaved(depth, k, 64 // rows, width))


def _lowered(operation: Operation, state: KernelState, depth: int) -> _Lowered:
    code = state.code
    lines = code.on_gpu(operation)
    if operation.attribute("inputPrecision").startswith("bf16") and (first := operation.sources[0]):
        lines = lines + [line for line in code.on_gpu(first) if "xbf16" in line]  # its pieces go by their operand
    line = next((line for line in lines if _DOTS.search(line)), None)
    if line is None:
        raise NotModelledError("The compiler's choice of instruction for tl.dot could not be read")
    name, types = _DOTS.findall(line)[0], re.findall(r"(?:tensor|memdesc)<[\dx]+x(\w+)", line)
    if name.endswith("scaled"):
        return _Lowered({"instruction": "mma.sync" if name.startswith("tt.") else "tcgen05"})
    a, b, total = FLOATS[types[0]], FLOATS[types[1]], FLOATS[operation.element]
    settings: dict[str, Setting] = {"dtype": a.name if a == b else f"{a}/{b}", "accumulate": total.name}
    if name == "tt.dot" and "#ttg.blocked" in line:
        if code.is_nvidia and code.target.arch < 80 and types_in(operation.text.partition(" : ")[2])[0][1] == "f16":
            state.ledger.assumed.add(_OLD_CARD)
            return _Lowered(settings | {"dtype": "fp16"})
        is_chain = code.is_nvidia or a == total
        return _Lowered(
            settings | {"instruction": "fma"}, doubt="AMD's dot instructions were not read" * (not is_chain)
        )
    is_cut = code.is_nvidia or ("inputPrecision = tf32" in line and code.target.arch == "gfx942")
    if a.name == "fp32" and is_cut:
        settings |= {"dtype": "tf32", "input_rounding": "truncate"}
    width, k = int([*re.findall(r"kWidth = (\d+)", line), 1][0]), 32 // a.storage.itemsize
    if not code.is_nvidia:
        return _on_amd(line, settings, depth, width)
    if name == "tt.dot":
        return _Lowered(settings | {"instruction": f"mma.sync.k{k}"}, _interleaved(depth, k, min(8, k), width))
    if "gen5" in name:
        return _Lowered(settings | {"instruction": "tcgen05"})
    every = int(operation.attribute("maxNumImpreciseAcc", "0"))
    if a.storage.itemsize == 1 and total.name == "fp32" and 0 < every <= depth:
        settings["promote_every"] = -(-every // k) * k
    return _Lowered(settings | {"instruction": "wgmma"})


class _TileUnit(Composer):
    """The user's settings stand. With a `dtype` among them the device is a what-if, and is taken as it is."""

    def __init__(self, state: KernelState, lowered: _Lowered, total: Format) -> None:
        self._state, self._site, self._total = state, Site("tl.dot", state.code.name, "dot"), total
        if (device := state.ledger.device_at(self._site)) is None:
            raise NotModelledError("An override cannot leave tl.dot to the CPU")
        device = device.replace(preset=None)  # a script's device names PyTorch's, which would choose as cuBLAS does
        own = device.settings
        self._order = slice(None) if own.keys() & {"dtype", "instruction"} else lowered.order
        chosen = device if "dtype" in own else device.replace(**lowered.settings | own)
        super().__init__(chosen, state.ledger.threads)
        self._is_new = True

    def ran(self, name: str, device: Device, arguments: dict[str, Any]) -> None:
        ledger, evidence = self._state.ledger, device.evidence
        if evidence.approximate:
            self._state.ran.add(("dot", f"the unit of {device} is only partly known"))
        if self._is_new and ledger.wants_inputs(self._site):
            ledger.save(self._site, find_op(name), arguments, device)
        self._is_new = False

    def __call__(self, a: Array, b: Array, c: Array, **scales: Array) -> Array:
        result = self.run("matmul", a[..., self._order], b[..., self._order, :], c, **scales)
        return result.astype(self._total.storage, copy=False)


def _pieces(x: Array, precision: str) -> list[Array]:
    if precision == "tf32x3":
        return [big := cast(x, TF32, "nearest_away"), x - big]
    return [high := cast(x, BF16), middle := cast(x - high, BF16), cast(x - high - middle, BF16)]


def _in_pieces(unit: _TileUnit, precision: str, a: Array, b: Array, c: Array) -> Array:
    left, right, total = _pieces(a, precision), _pieces(b, precision), np.zeros_like(c)
    for i, j in _SMALL_TERMS[precision]:
        total = unit(left[i], right[j], total)
    return unit(left[0], right[0], np.where(np.isnan(total), 0, total)) + c


def _dot(operation: Operation, state: KernelState) -> Translation:
    shape, element = types_in(operation.text.rpartition(" : ")[2])[0]
    if element not in FLOATS:  # float64 holds a tile's sums exactly
        return Translation(lambda a, b, c: (a.astype(np.float64) @ b).astype(np.int64).astype(c.dtype) + c, "dot")
    lowered, precision = _lowered(operation, state, shape[-1]), operation.attribute("inputPrecision")
    unit = _TileUnit(state, lowered, FLOATS[operation.element])
    is_split = precision in _SMALL_TERMS and element == "f32" and lowered.settings.get("instruction") != "fma"
    adds_c = is_split or "promote_every" in lowered.settings
    doubt = lowered.doubt or UNREAD * bool(adds_c and product_behind(operation.sources[2], state))
    return Translation(functools.partial(_in_pieces, unit, precision) if is_split else unit, "dot", doubt)


def _unpacked(x: Array, fmt: Format, axis: int) -> Array:
    if fmt != E2M1:
        return x.view(fmt.storage)
    codes = np.moveaxis(x.view(np.uint8), axis, -1)
    pairs = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return np.moveaxis(pairs.view(fmt.storage), -1, axis)


def _dot_scaled(operation: Operation, state: KernelState) -> Translation:
    """Blackwell's units take the scales. Elsewhere the operands are scaled in 16 bits, and an ordinary dot follows."""
    formats = [find_format(operation.attribute(side)) for side in ("lhs", "rhs")]
    packs_k = [operation.attribute(f"{side}_k_pack", "true") == "true" for side in ("lhs", "rhs")]
    has_scales = [" scale " in part for part in operation.text.split(",")[:2]]
    depth = types_in(operation.text.rpartition(" : ")[2])[0][0][-1] * (2 if formats[0] == E2M1 and packs_k[0] else 1)
    lowered = _lowered(operation, state, depth)
    is_native, wide = "dtype" not in lowered.settings, FP16 if FP16 in formats else BF16
    if is_native:
        lowered.settings["dtype"] = "/".join(map(str, formats))
    unit = _TileUnit(state, lowered, FLOATS[operation.element])

    def multiply(*operands: Array) -> Array:
        given, values, scales = iter(operands), [], {}
        for side, name in enumerate(("scale_a", "scale_b")):
            along_k = -1 - side
            x = _unpacked(next(given), formats[side], along_k if packs_k[side] else -3 - along_k)
            if has_scales[side]:
                codes = next(given).swapaxes(-1, along_k)
                scales[name] = codes.view(UE8M0.storage) if codes.dtype.kind == "i" else codes
                if not is_native:
                    factors = rounded(widen(scales.pop(name)), wide)
                    x = widen(x) * widen(spread(factors, depth // codes.shape[along_k], depth, along_k))
            values.append(x if is_native else rounded(x, wide))
        return unit(values[0], values[1], next(given), **scales)

    return Translation(multiply, "dot_scaled", lowered.doubt)


TRANSLATORS: dict[str, Translator] = {"tt.dot": _dot, "tt.dot_scaled": _dot_scaled}

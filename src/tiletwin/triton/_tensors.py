"""The operations that do not round: constants, shapes, integers and comparisons."""

import functools
import re
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin.triton._ir import FLOATS, Operation
from tiletwin.triton._steps import Function, KernelState, Translation, Translator, plainly

_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_RELATIONS |= {"gt": np.greater, "ge": np.greater_equal}


def unsigned(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def signed(x: Array) -> Array:
    return -x.astype(np.int8) if x.dtype == bool else x


def _constant(operation: Operation, state: KernelState) -> Translation:
    text = operation.keyword.removeprefix("dense<").removesuffix(">")
    if text in ("true", "false"):
        value = np.array(text == "true")
    elif text.startswith("0x"):
        value = np.array(int(text, 16), f"u{operation.dtype.itemsize}").view(operation.dtype)
    else:
        value = np.array(float(text) if operation.element in FLOATS else int(text)).astype(operation.dtype)
    result = np.broadcast_to(value, operation.shape) if ":" in operation.text else value
    return Translation(lambda: result)


def _shaped(function: Function) -> Translator:
    def translate(operation: Operation, state: KernelState) -> Translation:
        shape = operation.shape
        return Translation(lambda x: function(x, shape))

    return translate


def _transposed(operation: Operation, state: KernelState) -> Translation:
    order = [int(axis) for axis in operation.attribute("order").split(",")]
    return Translation(lambda x: x.transpose(order))


def _integer(function: Function, view: Function = np.asarray) -> Translator:
    """One bit wraps like any other width."""

    def compute(*operands: Array) -> Any:
        result = function(*(view(x.view(np.int8) if x.dtype == bool else x) for x in operands))
        return result & 1 != 0 if operands[0].dtype == bool else result.view(operands[0].dtype)

    return plainly(compute)


def _high_product(a: Array, b: Array) -> Array:
    wide = object if a.itemsize == 8 else np.uint64
    return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _converted(view: Function) -> Translator:
    def translate(operation: Operation, state: KernelState) -> Translation:
        dtype = operation.dtype
        return Translation(lambda x: x & 1 != 0 if dtype.kind == "b" else view(x).astype(dtype))

    return translate


def _reinterpreted(operation: Operation, state: KernelState) -> Translation:
    dtype = operation.dtype
    return Translation(lambda x: x.view(dtype))


def _compared_integers(operation: Operation, state: KernelState) -> Translation:
    relation, view = _RELATIONS[operation.keyword[-2:]], unsigned if operation.keyword[0] == "u" else signed
    return Translation(lambda a, b: relation(view(a), view(b)))


def _compared_floats(operation: Operation, state: KernelState) -> Translation:
    """`olt` is false for a NaN, and `ult` is true."""
    predicate = operation.keyword
    relation = _RELATIONS.get(predicate[1:], lambda a, b: predicate == "ord")
    return Translation(lambda a, b: np.where(np.isnan(a) | np.isnan(b), predicate[0] == "u", relation(a, b)))


def _extreme(function: Function, of_zeros: Function) -> Function:
    """The card ranks -0 below +0, and NumPy leaves that open."""
    return lambda a, b: np.where(a == b, of_zeros(unsigned(a), unsigned(b)).view(a.dtype), function(a, b))


EXTREMES = {
    "arith.maxnumf": _extreme(np.fmax, np.bitwise_and),
    "arith.minnumf": _extreme(np.fmin, np.bitwise_or),
    "arith.maximumf": _extreme(np.maximum, np.bitwise_and),
    "arith.minimumf": _extreme(np.minimum, np.bitwise_or),
}


def _clamped(operation: Operation, state: KernelState) -> Translation:
    kind = "num" if operation.attribute("propagateNan") == "none" else "imum"
    larger, smaller = EXTREMES[f"arith.max{kind}f"], EXTREMES[f"arith.min{kind}f"]
    return Translation(lambda x, low, high: smaller(larger(x, low), high))


def _histogram(operation: Operation, state: KernelState) -> Translation:
    (bins,) = operation.shape
    return Translation(lambda x, mask=True: np.bincount(x[(x >= 0) & (x < bins) & mask], None, bins).astype(np.int32))


def _of_program(attribute: str) -> Translator:
    def translate(operation: Operation, state: KernelState) -> Translation:
        axis = "xyz".index(operation.keyword)
        return Translation(lambda: np.int32(getattr(state, attribute)[axis]))

    return translate


def _range(operation: Operation, state: KernelState) -> Translation:
    values = np.arange(int(operation.attribute("start")), int(operation.attribute("end")), dtype=np.int32)
    return Translation(lambda: values)


def _printed(operation: Operation, state: KernelState) -> Translation:
    prefix, is_hex = re.findall(r'"(.*)"', operation.text)[0], operation.attribute("hex") == "true"

    def show(*operands: Array) -> None:
        shown = (np.array2string(unsigned(x), formatter={"int": hex}) if is_hex else x for x in operands)
        print(f"pid {tuple(state.index)}{prefix}", *shown, sep="")

    return Translation(show)


VIEWS: dict[str, Translator] = {
    **dict.fromkeys(("tt.splat", "tt.broadcast"), _shaped(np.broadcast_to)),
    **dict.fromkeys(("tt.expand_dims", "tt.reshape"), _shaped(np.reshape)),
    "tt.trans": _transposed,
}
TRANSLATORS: dict[str, Translator] = {
    **VIEWS,
    "arith.constant": _constant,
    "ub.poison": lambda op, state: Translation(functools.partial(np.zeros, op.shape, op.dtype)),
    "tt.make_range": _range,
    "tt.get_program_id": _of_program("index"),
    "tt.get_num_programs": _of_program("grid"),
    "tt.unsplat": plainly(lambda x: x.reshape(())),
    "tt.cat": plainly(lambda *parts: np.concatenate(parts)),
    "tt.join": plainly(lambda *parts: np.stack(parts, -1)),
    "tt.split": plainly(lambda x: (x[..., 0], x[..., 1])),
    "tt.gather": lambda op, state: Translation(functools.partial(np.take_along_axis, axis=int(op.attribute("axis")))),
    "tt.histogram": _histogram,
    "arith.select": plainly(np.where),
    "arith.cmpi": _compared_integers,
    "arith.cmpf": _compared_floats,
    "arith.addi": _integer(np.add),
    "arith.subi": _integer(np.subtract),
    "arith.muli": _integer(np.multiply),
    "arith.divsi": _integer(lambda a, b: (a - np.fmod(a, b)) // b),
    "arith.divui": _integer(np.floor_divide, unsigned),
    "arith.ceildivsi": _integer(lambda a, b: -(-a // b)),
    "arith.remsi": _integer(np.fmod),
    "arith.remui": _integer(np.fmod, unsigned),
    "arith.andi": plainly(np.bitwise_and),
    "arith.ori": plainly(np.bitwise_or),
    "arith.xori": plainly(np.bitwise_xor),
    "arith.shli": _integer(np.left_shift),
    "arith.shrsi": _integer(np.right_shift),
    "arith.shrui": _integer(np.right_shift, unsigned),
    "arith.minsi": _integer(np.minimum),
    "arith.maxsi": _integer(np.maximum),
    "arith.minui": _integer(np.minimum, unsigned),
    "arith.maxui": _integer(np.maximum, unsigned),
    "tt.mulhiui": _integer(_high_product, unsigned),
    "arith.extsi": _converted(signed),
    "arith.extui": _converted(unsigned),
    "arith.trunci": _converted(np.asarray),
    **dict.fromkeys(("tt.bitcast", "arith.bitcast", "tt.int_to_ptr", "tt.ptr_to_int"), _reinterpreted),
    **dict.fromkeys(("math.absi", "math.absf"), plainly(np.abs)),
    "arith.negf": plainly(np.negative),
    "math.floor": plainly(np.floor),
    "math.ceil": plainly(np.ceil),
    **{name: plainly(function) for name, function in EXTREMES.items()},
    "tt.clampf": _clamped,
    "tt.print": _printed,
    **dict.fromkeys(("gpu.barrier", "ttg.barrier", "llvm.intr.assume"), plainly(lambda *_: None)),
}

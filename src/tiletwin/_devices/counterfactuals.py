"""The names of the rounding stages that `exact=` switches off, and of the changes that `what_if=` makes."""

import functools
from typing import NamedTuple

from tiletwin._devices.settings import word
from tiletwin._errors import DeviceError, unknown

STAGES = {
    "input.a": "the cast of a",
    "input.b": "the cast of b",
    "input.c": "the cast of c",
    "input.x": "the cast of x",
    "input.map_read": "the map's read of x",
    "input.pool_read": "the pool's read of x",
    "input.chain_read": "the chain's second read of x",
    "input.gamma": "the cast and read of gamma",
    "input.beta": "the cast and read of beta",
    "input.constants": "the rounding of the scaler and eps",
    "multiply.products": "the bits that the multiplier loses",
    "multiply.square": "the multiplier's lost bits in x * x",
    "multiply.sum": "the multiplier's lost bits in the sum's scaling",
    "multiply.gamma": "the multiplier's lost bits in the product with gamma",
    "multiply.scale": "the multiplier's lost bits in the product with the column",
    "accumulate.align": "the alignment of terms to the largest one",
    "accumulate.round": "the accumulator's rounding",
    "accumulate.square": "the accumulator's rounding of x * x",
    "accumulate.subtract": "the rounding in the map's subtraction",
    "accumulate.sum": "the rounding in the sum",
    "accumulate.max": "the truncation of the maximum",
    "accumulate.centre": "the rounding in the centring",
    "accumulate.gamma": "the accumulator's rounding of the product with gamma",
    "accumulate.scale": "the accumulator's rounding of the product with the column",
    "accumulate.beta": "the rounding in the addition of beta",
    "spill.partial": "the storing and adding of partial sums",
    "spill.map": "the map's buffer, as the sum reads it",
    "spill.column.max": "the maximum's column",
    "spill.column.sum": "the sum's column",
    "spill.column.reciprocal": "the reciprocal's column",
    "spill.column.rsqrt": "the rsqrt column",
    "spill.chain": "the chain's scratch round trip",
    "spill.silu": "the buffer that holds silu(a)",
    **{f"function.{name}": f"the {name}" for name in ("exp", "reciprocal", "rsqrt", "sigmoid", "silu", "square")},
    "output": "the rounding of the result",
}


class Counterfactual(NamedTuple):
    meaning: str
    on_card: bool


WHAT_IFS = {
    "round_before_pack": Counterfactual("Round Dst to nearest Tf32 before packing to a Float32 buffer", True),
    "gamma_times_column": Counterfactual("Multiply gamma by the column first", True),
    "fold_gamma": Counterfactual("Fold gamma away, into the next layer's weights", True),
    "fp32_unpack": Counterfactual("An unpacker that keeps all of Float32", False),
    "wrong_rsqrt": Counterfactual("An rsqrt that is wrong by 1e-3 on purpose", False),
    "srca_10_bits": Counterfactual("A multiplier that sees ten fraction bits of SrcA instead of nine", False),
    "srcb_9_bits": Counterfactual("A multiplier that sees nine fraction bits of SrcB instead of ten", False),
}
_GROUPS = {name.rsplit(".", cut)[0] for name in STAGES for cut in range(3)}


def _names(value: object, kind: str, choices: list[str]) -> str:
    names = {word(name) for name in (value if isinstance(value, tuple | list | set) else str(value).split("+"))}
    for name in names - set(choices) or ([] if names else [value]):
        raise DeviceError(unknown(kind, name, choices))
    return "+".join(sorted(names))


def read_stages(value: object) -> str:
    return "all" if word(value) == "true" else _names(value, "stage", ["all", *sorted(_GROUPS)])


def read_what_ifs(value: object) -> str:
    return _names(value, "change", list(WHAT_IFS))


@functools.cache
def covers(exact: str | None, stage: str) -> bool:
    """Whether a value of `exact=` names this stage, or a group that it is in."""
    assert stage in STAGES, stage
    return exact is not None and any(f"{stage}.".startswith(f"{name}.") or name == "all" for name in exact.split("+"))

"""The number formats and their names."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np

from tiletwin._errors import DeviceError, unknown

Rounding = Literal["nearest", "nearest_away", "truncate", "down", "up", "odd"]
ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)


@dataclass(frozen=True, repr=False, eq=False)
class Format:
    """A binary number format. There is one object for each, so they compare by identity.

    An integer format is described as floats whose values are all subnormal, with a last place of 1.
    """

    name: str
    storage: np.dtype[Any]
    """The NumPy or ml_dtypes type that holds every value."""
    fraction_bits: int
    emin: int
    """Exponent of the least normal number."""
    largest: float
    has_infinity: bool
    has_nan: bool
    has_negative_zero: bool
    least: float
    """The most negative value."""
    is_integer: bool = False

    @property
    def emax(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @functools.cached_property
    def carrier(self) -> np.dtype[Any]:
        """The type in which tiletwin computes with these values and returns them."""
        return np.dtype(np.float64 if self.fraction_bits > 23 else np.float32)

    def holds(self, other: Format) -> bool:
        """Whether every finite value of `other` is a value of this format."""
        return (
            self.fraction_bits >= other.fraction_bits
            and self.emin - self.fraction_bits <= other.emin - other.fraction_bits
            and self.largest >= other.largest
        )

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()  # the constant below, so that a copy is the same object


def _stored_as(name: str, storage: Any, *, fraction_bits: int | None = None) -> Format:
    limits = ml_dtypes.finfo(storage)
    kept = limits.nmant if fraction_bits is None else fraction_bits
    infinity, nan, negative_zero = np.array([np.inf, np.nan, -0.0]).astype(storage).astype(np.float64)
    largest = float(limits.max)
    largest -= largest % 2.0 ** (limits.maxexp - 1 - kept)
    return Format(
        name=name,
        storage=np.dtype(storage),
        fraction_bits=kept,
        emin=int(limits.minexp),
        largest=largest,
        has_infinity=math.isinf(infinity),
        has_nan=math.isnan(nan),
        has_negative_zero=bool(negative_zero == 0 and np.signbit(negative_zero)),
        least=-largest,
    )


def _integers(storage: Any) -> Format:
    limits, dtype = ml_dtypes.iinfo(storage), np.dtype(storage)
    bits = int(limits.max).bit_length()
    return Format(dtype.name, dtype, bits, bits, int(limits.max), False, False, False, int(limits.min), is_integer=True)


FP64 = _stored_as("fp64", np.float64)
FP32 = _stored_as("fp32", np.float32)
TF32 = _stored_as("tf32", np.float32, fraction_bits=10)
BF16 = _stored_as("bf16", ml_dtypes.bfloat16)
FP16 = _stored_as("fp16", np.float16)
E5M2 = _stored_as("e5m2", ml_dtypes.float8_e5m2)
E4M3 = _stored_as("e4m3", ml_dtypes.float8_e4m3fn)
E5M2FNUZ = _stored_as("e5m2fnuz", ml_dtypes.float8_e5m2fnuz)
E4M3FNUZ = _stored_as("e4m3fnuz", ml_dtypes.float8_e4m3fnuz)
E3M2 = _stored_as("e3m2", ml_dtypes.float6_e3m2fn)
E2M3 = _stored_as("e2m3", ml_dtypes.float6_e2m3fn)
E2M1 = _stored_as("e2m1", ml_dtypes.float4_e2m1fn)
UE8M0 = _stored_as("ue8m0", ml_dtypes.float8_e8m0fnu)
UE4M3 = _stored_as("ue4m3", ml_dtypes.float8_e4m3fn)
INT32, INT8, UINT8, INT4, UINT4 = map(_integers, (np.int32, np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4))

ELEMENT_FORMATS = (FP64, FP32, TF32, BF16, FP16, E5M2, E4M3, E5M2FNUZ, E4M3FNUZ, E3M2, E2M3, E2M1)
SCALE_FORMATS = (UE8M0, UE4M3)
ALL_FORMATS = ELEMENT_FORMATS + SCALE_FORMATS
INTEGER_FORMATS = (INT8, UINT8, INT4, UINT4, INT32)
UNIT_FORMATS = ELEMENT_FORMATS + INTEGER_FORMATS
"""Those of matrix units. Nothing is rounded to an integer format, so no cast takes one."""

_OTHER_SPELLINGS = {
    FP64: "f64 double",
    FP32: "f32 float single",
    TF32: "xf32 tfloat32 tensorfloat32",
    BF16: "float16_b",
    FP16: "f16 half",
    E5M2: "fp8_e5m2 fp8e5m2 f8e5m2 float8e5 fp8e5",
    E4M3: "e4m3fn fp8_e4m3 fp8e4m3 f8e4m3fn float8e4nv fp8e4nv",
    E5M2FNUZ: "bf8 fp8_e5m2fnuz float8e5b16 fp8e5b16",
    E4M3FNUZ: "fp8_e4m3fnuz float8e4b8 fp8e4b8",
    E3M2: "fp6_e3m2",
    E2M3: "fp6_e2m3",
    E2M1: "fp4 fp4_e2m1",
    UE8M0: "e8m0",
    INT8: "s8 i8",
    UINT8: "u8",
    INT4: "s4 i4",
    UINT4: "u4",
    INT32: "s32 i32",
}
# Where two formats share a storage type, the first one listed owns it.
_BY_STORAGE: dict[np.dtype[Any], Format] = {fmt.storage: fmt for fmt in reversed(ALL_FORMATS)}
_BY_NAME = (
    {storage.name: fmt for storage, fmt in _BY_STORAGE.items()}
    | {fmt.name: fmt for fmt in ALL_FORMATS + INTEGER_FORMATS}
    | {name: fmt for fmt, names in _OTHER_SPELLINGS.items() for name in names.split()}
)
_ROUNDING_SPELLINGS: dict[str, Rounding] = {
    **{rounding: rounding for rounding in ROUNDINGS},
    **{"nearest_even": "nearest", "rne": "nearest", "rn": "nearest", "rna": "nearest_away"},
    **{"toward_zero": "truncate", "rz": "truncate"},
}


def spelling(name: object) -> str:
    """A format's name in lower case, without its library: `torch.bfloat16` gives `bfloat16`."""
    text = name.__name__ if isinstance(name, type) else str(name)
    return text.strip().lower().rpartition(".")[2]


def is_format(name: object, among: tuple[Format, ...] = ALL_FORMATS) -> bool:
    return _BY_NAME.get(spelling(name)) in among


def find_format(name: object, among: tuple[Format, ...] = ELEMENT_FORMATS) -> Format:
    """Look a format up by any community's name for it, or by a NumPy, ml_dtypes or torch type."""
    found = _BY_NAME.get(spelling(name))
    if found == E4M3 and among == SCALE_FORMATS:
        return UE4M3
    if found is None:
        raise DeviceError(unknown("format", name, [fmt.name for fmt in among]))
    if found not in among:
        raise DeviceError(f"{found} cannot be used here. Choices: {', '.join(map(str, among))}.")
    return found


def find_rounding(name: object) -> Rounding:
    found = _ROUNDING_SPELLINGS.get(str(name).strip().lower().replace("-", "_"))
    if found is None:
        raise DeviceError(unknown("rounding", name, ROUNDINGS))
    return found


@functools.cache
def format_of(dtype: np.dtype[Any]) -> Format:
    """An array's own format. Integers and other types count as the narrowest IEEE format that holds them."""
    found = _BY_STORAGE.get(dtype)
    if found and found in ELEMENT_FORMATS:
        return found
    return next((fmt for fmt in (FP16, FP32) if np.can_cast(dtype, fmt.storage)), FP64)

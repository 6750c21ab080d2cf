"""The formats in which a Tensix core keeps tiles in memory."""

from dataclasses import dataclass

from tiletwin._errors import DeviceError, NotModelledError, unknown
from tiletwin._formats.catalogue import BF16, FP16, FP32, TF32, Format, find_format, is_format, spelling

TILE = 32
FACE = 16


@dataclass(frozen=True, repr=False)
class SharedExponent:
    """Block floating point: the 16 values of a face's row share an exponent byte."""

    name: str
    magnitude_bits: int

    def __repr__(self) -> str:
        return self.name


BFP8_B = SharedExponent("bfp8_b", 7)
BFP4_B = SharedExponent("bfp4_b", 3)

TileFormat = Format | SharedExponent
TILE_FORMATS: tuple[TileFormat, ...] = (BF16, FP32, TF32, FP16, BFP8_B, BFP4_B)
SHARED_EXPONENTS = {
    **dict.fromkeys(("bfp8_b", "bfloat8_b", "bfp8b", "bf8_b", "bfp8"), BFP8_B),
    **dict.fromkeys(("bfp4_b", "bfloat4_b", "bfp4b", "bf4_b", "bfp4"), BFP4_B),
}


def find_tile_format(name: object, among: tuple[TileFormat, ...] = TILE_FORMATS) -> TileFormat:
    found = find_format(name) if is_format(name) else SHARED_EXPONENTS.get(spelling(name))
    if found is None:
        raise DeviceError(unknown("format", name, map(str, among)))
    if found not in among:
        raise NotModelledError(f"Tensix has no {found} here. Choices: {', '.join(map(str, among))}.")
    return found


def tile_bytes(fmt: TileFormat) -> int:
    if isinstance(fmt, SharedExponent):
        return TILE * TILE // FACE + TILE * TILE * (fmt.magnitude_bits + 1) // 8
    return TILE * TILE * fmt.storage.itemsize

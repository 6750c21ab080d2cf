"""A tensor's number format, layout, shape and tile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Self

from tiletwin._formats.tile_formats import FACE, TILE

__all__ = [
    *("ROW_MAJOR_LAYOUT", "TILE_LAYOUT", "TILE_SIZE", "DataType", "Layout", "Shape", "StorageType", "Tile"),
    *("bfloat4_b", "bfloat8_b", "bfloat16", "float32", "int32", "uint8", "uint16", "uint32"),
]


class DataType(Enum):
    """The values are tiletwin's names for the floats, and NumPy's for the integers."""

    BFLOAT16 = "bf16"
    FLOAT32 = "fp32"
    BFLOAT8_B = "bfp8_b"
    BFLOAT4_B = "bfp4_b"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    INT32 = "int32"


bfloat16, float32, bfloat8_b, bfloat4_b, uint8, uint16, uint32, int32 = DataType
BLOCK_FORMATS = (bfloat8_b, bfloat4_b)
INTEGERS = (uint8, uint16, uint32, int32)

Layout = Enum("Layout", "ROW_MAJOR TILE")
StorageType = Enum("StorageType", "HOST DEVICE")
ROW_MAJOR_LAYOUT, TILE_LAYOUT = Layout
TILE_SIZE = TILE


def shares_with_padding(dtype: DataType, shape: Sequence[int]) -> bool:
    """Whether the last values of a row have one exponent with the padding after them."""
    return dtype in BLOCK_FORMATS and bool((1, *shape)[-1] % FACE)


class Shape(tuple[int, ...]):
    """The lengths of a tensor's axes. It equals any sequence of the same numbers."""

    def __new__(cls, lengths: Iterable[int] = ()) -> Self:
        return super().__new__(cls, map(int, lengths))

    @property
    def rank(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return f"Shape({list(self)})"


@dataclass
class Tile:
    """Arithmetic is modelled for 32 by 32. On any other tile it is labelled approximate."""

    tile_shape: Sequence[int] = (TILE, TILE)
    transpose_tile: bool = False

    def __post_init__(self) -> None:
        self.tile_shape = Shape(self.tile_shape)


FULL_TILE = Tile()

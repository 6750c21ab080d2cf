"""How a whole model's ops are laid on Tensix."""

import functools

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.settings import split_pair
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._formats.catalogue import Format
from tiletwin._formats.tile_formats import find_tile_format
from tiletwin._units.tensix.convert import from_host

HAS_TILED_MEMORY = True


def usual_preset(device: TensixDevice) -> str:
    return "ttnn"


def takes_vector_ops(device: TensixDevice) -> bool:
    return True


@functools.lru_cache(maxsize=1024)
def between_matmuls(device: TensixDevice) -> TensixDevice:
    if device.dtype is None:
        return device
    is_wide = split_pair(device.dtype)[0] in ("fp32", "tf32", "fp16")
    out_dtype = device.out_dtype if device.out_dtype in ("bf16", "fp32") else None
    return device.replace(dtype="fp32" if is_wide else "bf16", out_dtype=out_dtype)


def after_product(device: TensixDevice, product: Format) -> TensixDevice:
    return between_matmuls(device)


def inner_product(device: TensixDevice) -> TensixDevice:
    """Every result goes through a buffer."""
    return device


def for_operands(device: TensixDevice, a: Format, b: Format) -> TensixDevice:
    """The formats that calls name are not Tensix's, so the device's own hold the values."""
    return device


def for_gradient(device: TensixDevice, side: int, meets_weight: bool) -> TensixDevice:
    return device


def for_stored(device: TensixDevice, own: Format, tiles: str, is_weight: bool) -> TensixDevice:
    first, second = split_pair(device.dtype or f"bf16/{tiles}")
    out_dtype = device.out_dtype or {"fp32": "fp32", "tf32": "fp32", "fp16": None}.get(first, "bf16")
    return device.replace(dtype=(first, second if is_weight else first), out_dtype=out_dtype)


def as_stored(device: TensixDevice, rows: Array) -> Array:
    """Exponents are shared within a row, so these are the rows of the converted table."""
    if covers(device.exact, "input.b"):
        return rows
    return from_host(rows, find_tile_format(split_pair(str(device.dtype))[1]))

"""How a whole model's ops are laid on these chips."""

import functools

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.scaling import outside_scaling
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.scaling_settings import fp8_formats
from tiletwin._families.matrix.shader_cores import core_modes
from tiletwin._formats.catalogue import FP32, Format
from tiletwin._formats.scaling import BLOCK, BY_BLOCKS
from tiletwin._ops.catalogue import resolve

HAS_TILED_MEMORY = False


def usual_preset(device: MatrixDevice) -> str | None:
    return "pytorch" if core_modes(device._chip) else None


def takes_vector_ops(device: MatrixDevice) -> bool:
    """Plain IEEE steps would be no nearer to a vendor's kernel than the framework's own are."""
    return False


def between_matmuls(device: MatrixDevice) -> MatrixDevice:
    """PyTorch's kernels go by each tensor's own format."""
    plain = after_product(device, FP32)
    return plain.replace(preset=device.preset, dtype=None) if device.preset == "pytorch" else plain


@functools.lru_cache(maxsize=1024)
def after_product(device: MatrixDevice, product: Format) -> MatrixDevice:
    return device.replace(**dict.fromkeys(device.settings.keys() - {"exact", "sum_lanes"}) | {"dtype": product})


def inner_product(device: MatrixDevice) -> MatrixDevice:
    """The result stays in registers, where a library's own matmul would store it."""
    return device.replace(out_dtype=None, preset=None)


def for_operands(device: MatrixDevice, a: Format, b: Format) -> MatrixDevice:
    return device.replace(dtype=(a, b))


def for_gradient(device: MatrixDevice, side: int, meets_weight: bool) -> MatrixDevice:
    """What torchao's and Transformer Engine's recipes change in the backward pass. The user's settings stand."""
    if device.scaling in BY_BLOCKS:  # only a weight is scaled in squares
        return device if meets_weight else device.replace(scaling="block_1d")
    if device.scaling == "tensor" and not device.dtype:
        formats = fp8_formats(device._chip)
        device = device.replace(dtype=(formats[0], formats[-1]) if side else (formats[-1], formats[0]))
    is_promoted = device.scaling and device.architecture in ("ada", "hopper") and not device.use_fast_accum
    return device.replace(promote_every=device.promote_every or BLOCK) if is_promoted else device


def for_stored(device: MatrixDevice, own: Format, tiles: str, is_weight: bool) -> Device:
    operand = np.zeros((1, 1), own.storage)
    return resolve("matmul", operand, operand, device=device if is_weight else outside_scaling(device))


def as_stored(device: MatrixDevice, rows: Array) -> Array:
    return rows

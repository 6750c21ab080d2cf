"""Works out block scales' length and format from the arrays that hold them."""

import numpy as np

from tiletwin._arrays import Array, as_array
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.device import MatrixDevice, fitting_modes
from tiletwin._formats.blocks import holds_scales
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._parallel import ceil_div
from tiletwin._units.panels import Side


def as_operand(side: Side, values: Array, scales: object) -> Matrices:
    """The operand as matrices, with its scales broadcast over all but the k axis."""
    if scales is None and values.ndim > 1:
        return Matrices(values)
    name = f"scale_{'ab'[side]}"
    operand = Matrices(values, None if scales is None else as_array(scales, name))
    if values.ndim == 1:
        operand = operand.map(lambda x: np.expand_dims(x, side) if x.ndim == 1 else x)
    if operand.scales is None:
        return operand
    given, shape = operand.scales.shape, list(operand.values.shape)
    try:
        shape[-1 - side] = given[-1 - side]
        return Matrices(operand.values, np.broadcast_to(operand.scales, shape))
    except (ValueError, IndexError):
        expected = "(k / block, n)" if side else "(m, k / block)"
        raise InputError(f"{name} has shape {given}, but {values.shape} needs {expected}.") from None


def with_scale_settings(device: MatrixDevice, operands: dict[Side, Matrices]) -> MatrixDevice:
    """The device with the `scale_block` and `scale_dtype` that these operands' scales have."""
    scaled = {side: (x.values, x.scales) for side, x in operands.items() if x.scales is not None}
    if not scaled:
        return device
    modes = [mode for mode in fitting_modes(device) if mode.scale]
    if not modes:
        raise NotModelledError(
            f"{device} has no block-scaled instruction. Blackwell and RTX Blackwell have them, for "
            "e4m3, e5m2, e3m2, e2m3 and e2m1."
        )
    for side, (values, scales) in scaled.items():
        depth, count = values.shape[-1 - side], scales.shape[-1 - side]
        needed = {mode.scale_block: ceil_div(depth, mode.scale_block or 1) for mode in modes}
        modes = [mode for mode in modes if needed[mode.scale_block] == count]
        if not modes:
            choices = " or ".join(f"{number} (blocks of {block})" for block, number in needed.items())
            raise InputError(f"scale_{'ab'[side]} has {count} scales along k = {depth}, but needs {choices}.")
    arrays = [scales for _, scales in scaled.values()]
    if len({mode.scale for mode in modes}) > 1:
        # Powers of two may fit either format. The arrays' own type decides then, or else the chip's order.
        own = [mode for mode in modes if mode.scale and all(x.dtype == mode.scale.storage for x in arrays)]
        holding = [mode for mode in modes if mode.scale and all(holds_scales(mode.scale, x) for x in arrays)]
        modes = own or holding or modes
    return device.replace(scale_dtype=modes[0].scale, scale_block=modes[0].scale_block)

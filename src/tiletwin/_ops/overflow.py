"""Notices operands that do not fit an fp8 format with no scale."""

import numpy as np

from tiletwin._devices.base import Device
from tiletwin._devices.scaling import bare_fp8
from tiletwin._formats.cast import widen
from tiletwin._ops.geometry import Geometry


def misfit(geometry: Geometry, device: Device) -> str | None:
    """How a product's operand lies beyond the range of a resolved device's format, if it does."""
    for name, fmt in zip(geometry.factors, bare_fp8(device), strict=False):
        x = geometry.arguments[name]
        if isinstance(x, np.ndarray) and x.itemsize > 1:
            sizes = np.abs(widen(x))
            peak = float(sizes.max(initial=0, where=np.isfinite(sizes)))
            if peak > fmt.largest:
                return f"an operand reaches {peak:.4g}, and {fmt} overflows beyond {fmt.largest:g}"
            if 0 < peak < 2.0**fmt.emin:
                return f"an operand reaches only {peak:.2g}, and {fmt} underflows below {2.0**fmt.emin:.2g}"
    return None

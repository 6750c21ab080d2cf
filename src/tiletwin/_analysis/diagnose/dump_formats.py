"""The formats that a dump could be in."""

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.catalogue import BF16, FP16, FP32
from tiletwin._formats.tile_formats import SharedExponent, TileFormat
from tiletwin._ops.family import family_of
from tiletwin._scoring.compare import differing
from tiletwin._units.tensix.convert import from_host


def _share_held(values: Array, fmt: TileFormat) -> float:
    """Zeros and non-finite values fit any format, so they have no say."""
    with np.errstate(all="ignore"):
        held = from_host(values, fmt) if isinstance(fmt, SharedExponent) else values.astype(fmt.storage)
        telling = np.isfinite(values) & (values != 0)
        return 1 - float((differing(values, held.astype(values.dtype)) & telling).sum() / max(telling.sum(), 1))


def formats_holding(values: Array, device: Device) -> list[TileFormat]:
    """Narrowest first. A fault may have spoilt some of its values."""
    narrow = family_of(device).diagnosing.NARROW_OUTPUTS
    return [fmt for fmt in (*narrow, BF16, FP16, FP32) if _share_held(values, fmt) >= (0.98 if fmt in narrow else 0.75)]

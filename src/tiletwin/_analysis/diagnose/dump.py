"""A card's output as it was given: the formats that it could be in, and the digits if it was pasted as printed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.catalogue import BF16, FP16, FP32
from tiletwin._formats.tile_formats import SharedExponent, TileFormat
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import Window
from tiletwin._scoring.compare import differing, last_place
from tiletwin._units.tensix.convert import from_host

_MOST_DIGITS = 13
_FLOAT32_DIGITS = 9
_SHORT_SIGNIFICAND = 16
_BITS_OF_EVIDENCE = 6


def telling(values: Array) -> Array:
    """Zeros and non-finite values fit any format, so they have no say."""
    return np.asarray(np.isfinite(values) & (values != 0))


def significant_bits(values: Array) -> Array:
    """Of each telling value, from its first one to its last."""
    words = np.ldexp(np.frexp(np.abs(values[telling(values)], dtype=np.float64))[0], 53).astype(np.int64)
    return np.asarray(53 - np.log2(words & -words))


@dataclass(frozen=True)
class Printing:
    """A fixed count of digits and a fixed count of decimals look alike, so the coarser holds for each value."""

    digits: int
    decimals: int

    def step(self, values: Array) -> Array:
        decades = np.floor(np.log10(np.where(telling(values), np.abs(values, dtype=np.float64), 1e-300)) + 1e-7)
        step = np.maximum(10.0 ** (decades + 1 - self.digits), 10.0**-self.decimals)
        # The shortest text that reads back as a float32 has fewer digits for some values than for others.
        is_shortest = _FLOAT32_DIGITS - 2 < self.digits <= _FLOAT32_DIGITS and values.dtype == np.float64
        return np.asarray(np.maximum(step, last_place(values, FP32)) if is_shortest else step)


def printing_of(values: Array) -> Printing | None:
    """None unless the values are short decimals, and not merely short binary numbers."""
    some = values.flat[np.linspace(0, values.size - 1, min(values.size, 1024)).astype(int)]
    some = np.unique(np.abs(some[telling(some)]))
    if not some.size or significant_bits(some).max() <= _SHORT_SIGNIFICAND:
        return None
    some = some.astype(np.float32) if np.array_equal(some.astype(np.float32), some) else some
    texts = [np.format_float_scientific(x, trim="-").partition("e") for x in some]
    lengths = np.array([len(digits.replace(".", "")) for digits, _, _ in texts])
    found = Printing(int(lengths.max()), int((lengths - 1 - [int(decade) for _, _, decade in texts]).max()))
    evidence = np.log2(np.maximum(found.step(some) / np.spacing(some), 1)).sum()
    is_plausible = found.digits <= (_MOST_DIGITS if some.dtype == np.float64 else _FLOAT32_DIGITS)
    is_mostly_coarser = np.median(found.step(some) / np.spacing(some)) > 2
    return found if is_plausible and is_mostly_coarser and evidence >= _BITS_OF_EVIDENCE else None


@dataclass(frozen=True, eq=False)
class Dump:
    values: Array
    printing: Printing | None

    def part(self, window: Window) -> Dump:
        return Dump(window.of(self.values), self.printing)

    def differs(self, result: Array) -> Array:
        """In its bits, or in the digits that were printed."""
        found = differing(self.values, result)
        if self.printing:
            reach = self.printing.step(self.values) * (0.5 + 1e-6)
            if np.array_equal(self.values.astype(np.float32), self.values):  # the text was rounded as it was read
                reach += last_place(self.values, FP32) / 2
            found &= ~(np.abs(self.values - result.astype(np.float64)) <= reach)
        return found

    def _share_held(self, fmt: TileFormat) -> float:
        values, counted = self.values, telling(self.values)
        held = from_host(values, fmt) if isinstance(fmt, SharedExponent) else values.astype(fmt.storage)
        return 1 - float((self.differs(held.astype(values.dtype)) & counted).sum() / max(counted.sum(), 1))

    def formats(self, device: Device) -> list[TileFormat]:
        """Narrowest first. A fault may have spoilt some of its values."""
        narrow = family_of(device).diagnosing.NARROW_OUTPUTS
        shares = {fmt: self._share_held(fmt) for fmt in (*narrow, BF16, FP16, FP32)}
        return [fmt for fmt, share in shares.items() if share >= (0.98 if fmt in narrow or self.printing else 0.75)]

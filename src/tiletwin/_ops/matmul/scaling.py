"""The setting `scaling`: a product whose fp8 operands are scaled to fit first, and whose sums are scaled back."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.scaling import is_scaling
from tiletwin._devices.settings import split_pair
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import FP32, find_format
from tiletwin._formats.scaling import BLOCK, BY_BLOCKS, SCALE_RULES, peaks_of
from tiletwin._ops.execution import Execution
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._ops.stages import note, rounding, starting_at
from tiletwin._parallel import spans
from tiletwin._units.ieee.lanes import fused_multiply_add
from tiletwin._units.panels import Packed, Side

Sums = Callable[[Execution, Matrices, Matrices | Packed], Array]
"""The unit's own product, before its last rounding."""


@dataclass(frozen=True)
class ScalingRecipe:
    scaling: str
    rule: str
    largest: tuple[float, ...]
    """Of each operand's format."""
    exact: str | None

    def fitted(self, side: Side, x: Array, outside: Array | None = None) -> Matrices:
        """Matrices that fit the format and await its cast, with the scales for their sums.

        `outside` are the peaks of the operand that `x` was cut from.
        """
        largest, is_exact = self.largest[side], covers(self.exact, f"input.{'ab'[side]}")
        with np.errstate(all="ignore"):
            # Columns that are neighbours in a part need not share a square in the whole.
            peaks = peaks_of(x, side, "block_1d" if outside is not None and self.scaling == "block" else self.scaling)
            before, after = SCALE_RULES[self.rule](peaks if outside is None else np.maximum(peaks, outside), largest)
            values: Array = x.astype(np.float64 if is_exact else np.float32)
            lines, factors = (values.mT, before.mT) if side else (values, before)
            for number, block in enumerate(self._blocks(lines.shape[-1]) if lines.size else ()):
                lines[..., block] *= factors[..., number, None]
            if is_exact:
                return Matrices(values, 1 / before.astype(np.float64))
            return Matrices(np.clip(values, -largest, largest, out=values), after)

    def _blocks(self, depth: int) -> list[slice]:
        return spans(depth, BLOCK) if self.scaling in BY_BLOCKS else [slice(0, depth)]

    def product(
        self, execution: Execution, sums_of: Sums, a: Matrices, b: Matrices | Packed, scale_b: Array, c: Array | None
    ) -> Array:
        """For fitted operands with one batch axis. As in the libraries' epilogues, c follows the scales."""
        assert a.scales is not None
        kind = np.dtype(np.float64 if covers(self.exact, "rescale") else np.float32)
        scale_a, scale_b = a.scales.astype(kind), scale_b.astype(kind)
        with np.errstate(all="ignore"):
            if self.scaling in BY_BLOCKS:
                total = self._by_blocks(execution, sums_of, a.values, b, scale_a, scale_b)
            else:
                total = sums_of(execution, Matrices(a.values), b).astype(kind, copy=False)
                for factor in (scale_a, scale_b) if self.scaling == "row" else (scale_a[:, :1] * scale_b[..., :1],):
                    total *= factor
                note("rescale", total)
            if c is not None:
                addend = rounding(self.exact, "input.c", c, lambda x: cast(x, FP32))
                total = note("rescale", (total + addend).astype(kind, copy=False))
        return total

    def _by_blocks(
        self, execution: Execution, sums_of: Sums, a: Array, b: Matrices | Packed, scale_a: Array, scale_b: Array
    ) -> Array:
        """Each block has a fresh accumulator, whose sum is scaled as it joins the total."""
        total = np.zeros((*a.shape[:2], scale_b.shape[2]), scale_a.dtype)
        blocks, silent = self._blocks(a.shape[2]) if total.size else [], replace(execution, progress=None)
        for number, block in enumerate(blocks):
            # Packing pads the last block to whole instructions.
            whole = slice(block.start, block.start + BLOCK)
            right = b.along_k(whole) if isinstance(b, Packed) else b.part(slice(None), block)
            with starting_at(block.start):
                sums = sums_of(silent, Matrices(a[..., block]), right)
            scales = scale_a[:, :, number, None] * scale_b[:, None, number]
            total = note("rescale", fused_multiply_add(sums, scales, total, total.dtype))
            if execution.progress:
                execution.progress((number + 1) / len(blocks))
        return total


@functools.lru_cache(maxsize=1024)
def _recipe(scaling: str, rule: str, dtype: str, exact: str | None) -> ScalingRecipe:
    return ScalingRecipe(scaling, rule, tuple(find_format(name).largest for name in split_pair(dtype)), exact)


def recipe_of(device: Device) -> ScalingRecipe | None:
    """Of a resolved device. None if it does not scale."""
    if not is_scaling(device):
        return None
    return _recipe(*(getattr(device, key) for key in ("scaling", "scale_rule", "dtype", "exact")))

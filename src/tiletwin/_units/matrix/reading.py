"""What a unit reads of an operand, and how that is taken from a weight's codes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tiletwin._formats.catalogue import BF16, FP16, Format
from tiletwin._simd import Buffer, CompiledKernel, Emitter, Index, Pointer, Value, maximum, minimum, where
from tiletwin._units.layout.codes import HALVES, as_half, code_type, decoded, decoded_scale, largest_code
from tiletwin._units.layout.in_place import panel_rows
from tiletwin._units.matrix.unit import Unit
from tiletwin._units.panels import NON_FINITE_EXPONENT, PANEL, ZERO_EXPONENT, Packed, Side, allocate

_ROWS_AHEAD = 128


def _short_exponent(code: Value, fields: Format, lowest: int, emin: int) -> Value:
    """In int16 lanes, from 16 bits that are laid out as in `fields`. An exponent field of 1 stands for `lowest`."""
    size = code.bits & 0x7FFF
    exponent = maximum((size >> fields.fraction_bits) + (lowest - 1), emin)
    return where(size.equals(0), ZERO_EXPONENT, where(size > largest_code(fields), NON_FINITE_EXPONENT, exponent))


def exponent_of(x: Value, emin: int) -> Value:
    """From each float32's top half, with a sticky bit so that only a zero looks like one."""
    word = x.view(np.uint32)
    return _short_exponent(((word >> 16) | minimum(word & 0xFFFF, 1)).astype(np.uint16), BF16, BF16.emin, emin)


def _code_exponent(code: Value, fmt: Format, emin: int) -> Value:
    if fmt == BF16:
        return _short_exponent(code, BF16, fmt.emin, emin)
    if fmt in HALVES and emin == fmt.emin:
        return _short_exponent(as_half(code, fmt), FP16, fmt.emin, emin)
    return exponent_of(decoded(code, fmt), emin)


def scaled_exponent(own: Value, added: Value, takes_own: bool) -> Value:
    is_ordinary = (own > ZERO_EXPONENT) & (own < NON_FINITE_EXPONENT)
    exponent = where(is_ordinary, own + added if takes_own else added, own)
    return where(added.equals(NON_FINITE_EXPONENT), NON_FINITE_EXPONENT, exponent)


class Reading(NamedTuple):
    """How a unit reads one operand."""

    fmt: Format
    flushes: bool
    flush_is_signed: bool
    emin: int | None
    """The least exponent, or None if the unit reads none."""
    scale: Format | None
    """With block scales, a code has two bytes: its block's scale above its element."""
    takes_elements_exponents: bool

    @classmethod
    def of(cls, unit: Unit, side: Side) -> Self:
        emin = unit.exponent_format(side).emin if unit.rule.reads_exponents(unit) else None
        flush_is_signed = unit.flushes_inputs and unit.rule.flush_is_signed
        takes_exponents = unit.scale is None or unit.rule.takes_elements_exponents
        return cls(unit.inputs[side], unit.flushes_inputs, flush_is_signed, emin, unit.scale, takes_exponents)

    def unpack(self, program: Emitter, codes: Pointer, length: Index, values: Pointer, exponents: Pointer) -> None:
        """Rows of a panel."""
        with program.loop(0, length * PANEL, PANEL) as at:
            (codes + _ROWS_AHEAD * PANEL + at).prefetch(PANEL)
            for target, x in zip((values, exponents), self._unpacked((codes + at).load(PANEL)), strict=False):
                (target + at).store(x)

    def _unpacked(self, code: Value) -> list[Value]:
        own = code.astype(code_type(self.fmt))
        x = decoded(own, self.fmt)
        if self.emin is None:
            return [x]
        exponent = _code_exponent(own, self.fmt, self.emin)
        if self.scale is None:
            return [x, exponent]
        scale = decoded_scale((code >> 8).astype(np.uint8), self.scale)
        return [
            x * scale,
            scaled_exponent(exponent, exponent_of(scale, self.scale.emin), self.takes_elements_exponents),
        ]


@dataclass(frozen=True)
class _UnpackPanels(CompiledKernel):
    reading: Reading

    def emit(self, program: Emitter, codes: Buffer, values: Buffer, exponents: Buffer) -> None:
        batches, panels, depth, _ = codes.shape
        with (
            program.loop(0, batches) as batch,
            program.loop(0, panels) as panel,
            program.loop(0, depth, _ROWS_AHEAD) as k,
        ):
            count = minimum(depth - k, _ROWS_AHEAD)
            source = panel_rows(program, codes, batch, panel, k, count, _ROWS_AHEAD)
            self.reading.unpack(program, source, count, values.at(batch, panel, k), exponents.at(batch, panel, k))


def widened(unit: Unit, b: Packed) -> Packed:
    """Panels of codes as values and exponents."""
    batches, panels, depth, _ = b.values.shape
    wide = allocate(1, batches, panels * PANEL, depth, np.float32)
    _UnpackPanels.of(Reading.of(unit, 1))(b.values, *wide)
    return wide

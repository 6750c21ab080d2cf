"""A guess at a unit, which the plain model can run at once and which becomes a device if it survives."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tiletwin._devices import lookup
from tiletwin._families.matrix import catalogue
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._formats.catalogue import FP32, Format
from tiletwin._parallel import ceil_div
from tiletwin._probing.dots import BlackBox, Dot, Formats
from tiletwin._probing.targets.base import emulation
from tiletwin._units.matrix.plain import Product, fused_multiply_add
from tiletwin._units.matrix.rule import BlockRule, Rule
from tiletwin._units.matrix.unit import Unit

ALL_OF_K = 2**30
"""A span longer than any real product."""


@dataclass(frozen=True)
class Hypothesis:
    unit: Unit
    output: Format
    """The format of c and of the result. The unit's accumulator may be wider."""
    promote_every: int | None = None
    pads: bool = True
    """Whether a short last block is filled with zeros, as it is on every device."""

    @staticmethod
    def build(
        formats: Formats,
        kind: type[Rule],
        accumulate: Format,
        span: int,
        c_last: bool = False,
        pads: bool = True,
        **parameters: Any,
    ) -> "Hypothesis":
        """`span` products make an instruction. With `c_last` they start from zero, and c follows them."""
        block = parameters.get("block", 1)
        k, promote_every = block if span == ALL_OF_K else span, None
        if c_last and issubclass(kind, BlockRule) and span != ALL_OF_K:
            parameters["add_c"] = "last"
        elif c_last:
            k, promote_every = block, span - span % block
        unit = Unit(
            kind(**parameters), k, (formats.a, formats.b), accumulate, accumulate, formats.scale, formats.scale_block
        )
        return Hypothesis(unit, formats.accumulate, promote_every, pads)

    @property
    def formats(self) -> Formats:
        return Formats(*self.unit.inputs, self.output, self.unit.scale, self.unit.scale_block)

    def predict(self, dot: Dot) -> float:
        products = list(map(Product, dot.a, dot.b))
        if dot.scale_a:
            products = [Product(x.a, x.b, *pair) for x, pair in zip(products, self.formats.scales(dot), strict=True)]
        if self.promote_every is None:
            total = self._chain(products, dot.c)
        else:
            total = dot.c
            for start in range(0, len(products), self.promote_every):
                total = fused_multiply_add(
                    self._chain(products[start : start + self.promote_every], 0.0), 1, total, FP32
                )
        stays = self.output == (FP32 if self.promote_every else self.unit.accumulate)
        return total if stays else fused_multiply_add(total, 1, -0.0, self.output)

    def _chain(self, products: list[Product], c: float) -> float:
        unit = self.unit
        if not unit.rule.skips_zeros:
            products = products + [Product(unit.rule.padding, 0.0)] * (-len(products) % unit.k * self.pads)
        elif len(products) + 3 * unit.block < unit.k and not unit.scale:
            blocks = ceil_div(len(products), getattr(unit.rule, "interleave", None) or unit.block)
            unit = dataclasses.replace(unit, k=min((blocks + 1) * unit.block, unit.k))
        for start in range(0, len(products), unit.k):
            c = unit.plain(products[start : start + unit.k], c)
        return c

    def with_rule(self, **parameters: Any) -> "Hypothesis":
        rule = dataclasses.replace(self.unit.rule, **parameters)
        return dataclasses.replace(self, unit=dataclasses.replace(self.unit, rule=rule))

    def compiled(self) -> BlackBox:
        return BlackBox(emulation(self.device()), self.formats)

    def device(self) -> MatrixDevice:
        unit = self.unit
        if unit.flushes_inputs and unit.flushes_c and unit.flushes_results:
            unit = self.with_rule(flush_subnormals=True, flush_inputs=False, flush_c=False, flush_results=False).unit
        settings: dict[str, object] = {
            "dtype": unit.inputs,
            "scale_dtype": unit.scale,
            "scale_block": unit.scale_block,
            "accumulate": unit.accumulate,
            "k": None if unit.k == unit.rule.block else unit.k,
            "promote_every": self.promote_every,
            "out_dtype": None if self.output == (FP32 if self.promote_every else unit.accumulate) else self.output,
        }
        return catalogue.custom(lookup.CUSTOM, settings | unit.rule.keys)

"""Each card's rated figures: from sheets.toml, or from the `[sheet]` of a user's device file."""

import functools
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from tiletwin._devices import lookup
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.sheet import DataSheet

TIMED = ("h100", "a100", "b200", "l40s", "v100")
"""In the order in which they stand in for a card whose usual one has no timings of a kernel."""


class RatedCard(NamedTuple):
    name: str
    like: str
    """The timed card that is most like it."""
    sms: int
    hertz: float
    """The clock behind the rated peak."""
    fma_per_sm: dict[str, float]
    """A cycle, by format, for dense operands and an fp32 sum."""
    dram_bytes_per_second: float
    memory_bytes: float
    l2_bytes: float
    watts: float
    notes: tuple[str, ...] = ()

    @property
    def dram_per_cycle(self) -> float:
        return self.dram_bytes_per_second / self.hertz

    def rate(self, kind: str) -> float:
        if kind not in self.fma_per_sm:
            raise NotModelledError(
                f"No rate of {self.name} is known for {kind}. Choices: {', '.join(self.fma_per_sm)}."
            )
        return self.fma_per_sm[kind]

    def peak(self, kind: str) -> float:
        """Products a second."""
        return self.sms * self.hertz * self.rate(kind)

    def power_beside(self, other: "RatedCard", kind: str) -> float:
        """A product is taken to cost the same energy on both. The CUDA cores never reach the power limit."""
        if other is self or kind in ("fp32", "fp64") or kind not in other.fma_per_sm or not self.watts:
            return 1.0
        ratio = self.watts / self.peak(kind) / (other.watts / other.peak(kind))
        return ratio if other.name == self.like else min(ratio, 1.0)  # an unlike card's energy promises no gain


@functools.cache
def _listed() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("sheets.toml").read_text("utf-8"))


@functools.cache
def product_card(name: str) -> RatedCard | None:
    for series in _listed()["series"]:
        if name in series["products"]:
            gigahertz, bandwidth, memory, l2, watts, *sms = series["products"][name]
            chip: Any = lookup.device(name)._chip
            figures = (bandwidth * 1e9, memory * 2**30, l2 * 2**20, watts, tuple(series.get("notes", ())))
            count = sms[0] if sms else chip.product(name).sms
            return RatedCard(name, series["like"], count, gigahertz * 1e9, series["fma_per_sm"], *figures)
    return None


def _from_sheet(name: str, sheet: DataSheet, base: RatedCard | None) -> RatedCard:
    if base is None:
        missing = [key for key in ("sms", "clock_ghz", "dram_gb_per_s", "tflops") if not getattr(sheet, key)]
        if missing:
            raise DeviceError(f"{name} extends no card with a data sheet, so its [sheet] needs {', '.join(missing)}.")
        base = RatedCard(name, "a100", 0, 0, {}, 0, 0, 0, 0)
    if sheet.like and sheet.like not in TIMED:
        raise DeviceError(f"{name}: like is {sheet.like}, which has no timings. Choices: {', '.join(TIMED)}.")
    sms, hertz = sheet.sms or base.sms, sheet.clock_ghz * 1e9 or base.hertz
    rates = {kind: tflops * 1e12 / (2 * sms * hertz) for kind, tflops in sheet.tflops}
    if both := rates.get("bf16") or rates.get("fp16"):
        rates = {"bf16": both, "fp16": both} | rates
    card = RatedCard(
        *(name, sheet.like or base.like, sms, hertz, base.fma_per_sm | rates),
        dram_bytes_per_second=sheet.dram_gb_per_s * 1e9 or base.dram_bytes_per_second,
        memory_bytes=sheet.memory_gb * 2**30 or base.memory_bytes,
        l2_bytes=sheet.l2_mb * 2**20 or base.l2_bytes,
        watts=sheet.watts,
    )
    # A sheet that gives no power keeps its parent's for each product, so that a higher rate counts in full.
    return (
        card
        if sheet.watts or not base.watts
        else card._replace(watts=base.watts * card.peak("fp16") / base.peak("fp16"))
    )


@functools.lru_cache(maxsize=1024)
def card_of(device: MatrixDevice) -> RatedCard:
    product = device._chip.product(device.name)
    name = product.stands_for or product.name
    card = product_card(_listed()["assumed"].get(name, name))
    if device._chip.sheet:
        return _from_sheet(Path(device.name).name, device._chip.sheet, card)
    if card is None:
        raise NotModelledError(
            f"No timings or data sheet of {device.name} are known. A device file can give its figures under [sheet]."
        )
    return (
        card
        if card.name == device.name
        else card._replace(notes=(f"{device.name} is priced as {card.name}.", *card.notes))
    )

"""The matrix instructions that there are kernels for."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tiletwin._errors import NotModelledError
from tiletwin._formats.catalogue import BF16, E4M3, E5M2, FP16, FP32, FP64, TF32, Format
from tiletwin._probing.dots import Formats

_HOPPER = 90


def ptx_type(fmt: Format) -> str:
    return fmt.name.replace("fp", "f")


@dataclass(frozen=True)
class PtxInstruction:
    family: str
    m: int
    n: int
    k: int
    formats: Formats

    @property
    def threads(self) -> int:
        return 128 if self.family == "wgmma" else 32

    @property
    def shape(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"

    @property
    def is_quad_pair(self) -> bool:
        """Volta's form, in which each eight threads of a warp make a product of their own."""
        return (self.family, self.k, self.formats.a) == ("mma.sync", 4, FP16)

    @property
    def mnemonic(self) -> str:
        a, b, d = map(ptx_type, (self.formats.a, self.formats.b, self.formats.accumulate))
        if self.family == "wgmma":
            return f"wgmma.mma_async.sync.aligned.{self.shape}.{d}.{a}.{b}"
        if self.family == "mma.sync":
            return f"mma.sync.aligned.{self.shape}.row.col.{d}.{a}.{b}.{d}"
        return f"wmma.mma.sync.aligned.row.col.{self.shape}.{d}." + (d if a == "f16" else f"{a}.{b}.{d}")

    def architecture(self, capability: int) -> str:
        return f"sm_{capability}{'a' if self.family == 'wgmma' else ''}"


def instructions(capability: int) -> Iterator[PtxInstruction]:
    """Those that a card has, the preferred ones first. A capability of 8.9 is written 89."""
    fp16 = [Formats(FP16, FP16, result) for result in (FP32, FP16)]
    fp8 = [Formats(*formats) for formats in product((E4M3, E5M2), (E4M3, E5M2), (FP32, FP16))]
    bf16, tf32, fp64 = [Formats(BF16, BF16, FP32)], [Formats(TF32, TF32, FP32)], [Formats(FP64, FP64, FP64)]
    is_hopper = capability == _HOPPER
    table = (
        ("wgmma", (64, 8, 16), fp16 + bf16, is_hopper),
        ("wgmma", (64, 8, 8), tf32, is_hopper),
        ("wgmma", (64, 8, 32), fp8, is_hopper),
        ("mma.sync", (16, 8, 16), fp16 + bf16, capability >= 80),
        ("mma.sync", (16, 8, 8), fp16, capability >= 75),
        ("mma.sync", (16, 8, 8), bf16 + tf32, capability >= 80),
        ("mma.sync", (16, 8, 4), tf32, capability >= 80),
        ("mma.sync", (16, 8, 32), fp8, capability >= 89),
        ("mma.sync", (8, 8, 4), fp16, 70 <= capability < 80),  # later chips run it without their tensor cores
        ("mma.sync", (8, 8, 4), fp64, capability >= 80),
        ("wmma", (16, 16, 16), fp16, capability >= 70),
        ("wmma", (16, 16, 16), bf16, capability >= 80),
        ("wmma", (16, 16, 8), tf32, capability >= 80),
        ("wmma", (8, 8, 4), fp64, capability >= 80),
    )
    for family, shape, every_formats, present in table:
        if present:
            yield from (PtxInstruction(family, *shape, formats) for formats in every_formats)


def choose(capability: int, formats: Formats, family: str | None, k: int | None) -> PtxInstruction:
    present = list(instructions(capability))
    fitting = [one for one in present if one.formats == formats]
    for one in fitting:
        if family in (None, one.family) and k in (None, one.k):
            return one
    if not present:
        raise NotModelledError(f"This card (sm_{capability}) has no tensor cores.")
    choices = [f"{one.family}.k{one.k}" for one in fitting] or [str(one.formats) for one in present]
    wanted = f"{family or ''}{f'.k{k}' if k else ''} for {formats}" if fitting else f"for {formats}"
    raise NotModelledError(
        f"There is no kernel {wanted} on sm_{capability}. Choices: {', '.join(dict.fromkeys(choices))}."
    )

"""Lowers the warp-level `mma` to machine instructions, and holds the built-in kernels."""

import dataclasses
from collections.abc import Iterator

from tiletwin._errors import InputError
from tiletwin.sparse_core._config import Config, as_config
from tiletwin.sparse_core._isa import KEPT_BY_MMA, Instruction, Kernel
from tiletwin.sparse_core._parser import parse
from tiletwin.sparse_core._shapes import LANES, STEPS

_COUNTS = KEPT_BY_MMA[0]
_PRODUCT_BITMAPS = KEPT_BY_MMA[1], KEPT_BY_MMA[5]
# A dense 16x16x16 is sets along K, each of several HMMAs that write different rows.
_HMMAS = {"mma.dense.f32": ("hmma.f32", 4, 4), "mma.dense.f16": ("hmma.f16", 4, 2), "mma.sp": ("hmma.sp", 2, 4)}


def _outer_products(a: int, b: int, bitmaps: int, config: Config) -> Iterator[Instruction]:
    """Lane k of `bitmaps` describes A's column k, and lane 16 + k B's row k, so one popc counts them all."""
    steps, height, width = config.bomma_steps, config.omma_rows, config.omma_columns
    grain = min(height, width)
    yield Instruction("popc", (_COUNTS, bitmaps))
    for group in range(LANES // grain):
        yield Instruction("setp.gt", (group, _COUNTS, group * grain))

    def product_bitmap(step: int) -> int:
        return _PRODUCT_BITMAPS[step // steps % 2] + step % steps

    def bomma(step: int) -> Instruction:
        return Instruction(f"bomma.k{steps}", (product_bitmap(step), bitmaps, step))

    yield bomma(0)
    for step in range(STEPS):
        if step % steps == 0 and step + steps < STEPS:
            yield bomma(step + steps)  # one ahead, to hide its latency
        for rows in range(LANES // height):
            for columns in range(LANES // width):
                guards = (rows * height // grain, step), (columns * width // grain, STEPS + step)
                yield Instruction("omma", (a, b, product_bitmap(step), step, rows, columns), guards)


def _require_groups(omma: Instruction, config: Config) -> None:
    for group, side, name in zip(omma.operands[-2:], (config.omma_rows, config.omma_columns), "AB", strict=True):
        if group * side >= LANES:
            raise InputError(
                f"Line {omma.line}: Groups of {side} values of {name} are 0 to {LANES // side - 1}, not {group}."
            )


def _expand(instruction: Instruction, config: Config) -> Iterator[Instruction]:
    if instruction.name == "mma":
        if max(instruction.operands) >= _COUNTS:
            raise InputError(f"Line {instruction.line}: mma keeps %r{_COUNTS} and up for itself.")
        a, b, bitmaps = instruction.operands
        yield from _outer_products(a, b, bitmaps, config)
    elif instruction.name in _HMMAS:
        name, sets, parts = _HMMAS[instruction.name]
        sums, *sources = instruction.operands
        yield from (Instruction(name, (sums + part, *sources)) for _ in range(sets) for part in range(parts))
    else:
        if instruction.name == "omma":
            _require_groups(instruction, config)
        yield instruction


def lower(kernel: Kernel | str, config: Config | str | None = None) -> Kernel:
    """`kernel` with each `mma` replaced by the instructions that the pipeline runs."""
    if not isinstance(kernel, Kernel | str):
        raise InputError(f"A kernel is text or the result of parse, not {type(kernel).__name__}.")
    machine = as_config(config)
    read = parse(kernel) if isinstance(kernel, str) else kernel
    parts = (
        Instruction(part.name, part.operands, part.guards, whole.line)
        for whole in read.instructions
        for part in _expand(whole, machine)
    )
    return dataclasses.replace(read, instructions=tuple(parts))


def _pipelined(find: str, load: str, multiply: str) -> str:
    """A loop over K that loads one tile while it multiplies the one before, in two sets of registers."""
    even, odd = ({name: f"%r{first + i}" for i, name in enumerate(("tile", "bits", "a", "b"))} for first in (0, 4))
    lines = [f"{find} {even['tile']}", load.format(**even), f"{find} {odd['tile']}", "loop"]
    for now, later in ((even, odd), (odd, even)):
        lines += [f"exit {now['tile']}", load.format(**later), f"{find} {now['tile']}", multiply.format(**now)]
    return "\n".join(lines)


def _quadrants(instruction: str, sources: str) -> str:
    return "; ".join(f"{instruction} %r{sums}, {sources}" for sums in (8, 12, 16, 20))


DENSE = _pipelined(
    "next", "ld.shared {a}, [{tile}], 1024; ld.shared {b}, [{tile}], 1024", _quadrants("mma.dense.f32", "{a}, {b}")
)
TWO_FOUR = _pipelined(
    "next",
    "ld.shared {bits}, [{tile}], 64; ld.shared {a}, [{tile}], 512; ld.shared {b}, [{tile}], 1024",
    _quadrants("mma.sp", "{a}, {b}, {bits}"),
)

_LOAD_SPARSE = "ld.shared.bitmaps {bits}, [{tile}]; ld.shared.a {a}, [{tile}]; ld.shared.b {b}, [{tile}]"
# What cutting one window from a row of the feature map costs. `_im2col` has already done the cutting.
_WINDOW = "shr %r8, {bits}, 0; and {bits}, %r8, 0xffffffff; popc %r9, %r8; add %r10, %r9, 0; "


def sparse_kernel(windows: int) -> str:
    """A convolution cuts each column of A from `windows` rows of its feature map. A matmul has none."""
    return _pipelined("next.live", _LOAD_SPARSE, _WINDOW * windows + "mma {a}, {b}, {bits}")

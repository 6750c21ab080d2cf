"""A Triton matmul under tiletwin, against Triton's own interpreter. The first launch includes compiling."""

from functools import partial

import torch
import triton
import triton.language as tl
from harness import arguments, ratio, report, seconds
from triton.runtime.interpreter import InterpretedFunction

import tiletwin as tw

SIZE, TILE = 512, 64


def matmul(a, b, c, SIZE: tl.constexpr, TILE: tl.constexpr):
    span = tl.arange(0, TILE)
    rows, columns = (tl.program_id(0) * TILE + span)[:, None], (tl.program_id(1) * TILE + span)[None, :]
    total = tl.full((TILE, TILE), 0, tl.float32)
    for start in range(0, SIZE, TILE):
        x = tl.load(a + rows * SIZE + start + span[None, :])
        total += tl.dot(x, tl.load(b + (start + span[:, None]) * SIZE + columns))
    tl.store(c + rows * SIZE + columns, total)


def launch(kernel, a, b):
    kernel[SIZE // TILE, SIZE // TILE](a, b, torch.empty(SIZE, SIZE), SIZE, TILE)


def emulated(kernel, a, b):
    with tw.triton.emulate("h100", threads=options.threads):
        launch(kernel, a, b)


options = arguments(__doc__)
for dtype in (torch.float16, torch.float32, torch.float8_e4m3fn):
    name = f"{SIZE} cubed in tiles of {TILE}, {str(dtype).removeprefix('torch.')}"
    if options.only in name:
        operands = torch.randn(2, SIZE, SIZE).to(dtype)
        ours, stock = (
            partial(emulated, triton.jit(matmul), *operands),
            partial(launch, InterpretedFunction(matmul), *operands),
        )
        first = seconds(ours)
        report(name, ratio(ours, stock, options.repeats), 2, f"{seconds(ours):.2f} s, and {first:.2f} s at first")

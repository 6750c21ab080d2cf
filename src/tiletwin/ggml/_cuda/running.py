"""Runs llama.cpp's own kernels on one matrix of weights."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, groupby

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.catalogue import format_of
from tiletwin._parallel import ceil_div, run_all, spans
from tiletwin.ggml._cuda.activations import quantise
from tiletwin.ggml._cuda.blocks import PANEL, decode, in_panels
from tiletwin.ggml._cuda.floats import Halves, Mmvf
from tiletwin.ggml._cuda.launches import TILE_ROWS, Chains, KernelLaunch, ProductCall, StreamK, plain_chains
from tiletwin.ggml._cuda.quantised import Mmq, Mmvq
from tiletwin.ggml._tensors import FLOATS

_LEAST_SHARED_WORK = 2**19
_WITH_SUMS = ("Q4_0", "Q4_1", "Q5_1", "Q4_K", "Q5_K")
"""MMQ keeps the tokens' scales in fp16 for these, to make room for the sums, and otherwise in fp32."""

_Part = tuple[slice, slice, Chains]
"""Tokens and panels whose outputs have the same order."""


def laid_out(kind: str, raw: Array) -> tuple[Array, ...]:
    """From a matrix's bytes, as (row, block, byte)."""
    return (in_panels(raw.view(f"u{raw.shape[-1]}")),) if kind in FLOATS else decode(kind, raw)


@functools.lru_cache(maxsize=1024)
def _listed(chains: Chains) -> tuple[Array, Array]:
    return np.array([*chain(*chains)], np.intp), np.array([0, *accumulate(map(len, chains))], np.intp)


def stream_parts(stream: StreamK, rows: int, columns: Iterable[tuple[slice, int]]) -> Iterator[_Part]:
    panels = TILE_ROWS // PANEL
    for tokens, place in columns:
        for chains, group in groupby(range(ceil_div(rows, TILE_ROWS)), functools.partial(stream.chains, place)):
            tiles = list(group)
            yield tokens, slice(tiles[0] * panels, (tiles[-1] + 1) * panels), chains


def multiply(
    call: ProductCall,
    launch: KernelLaunch,
    weights: tuple[Array, ...],
    x: Array,
    threads: int,
    parts: Iterable[_Part] | None = None,
) -> Array:
    """Without `parts`, every output has the launch's own order."""
    count = len(weights[0])
    result = np.empty((len(x), count * PANEL), np.float32, like=x)
    threads = threads if result.size * call.depth >= _LEAST_SHARED_WORK else 1
    x = np.ascontiguousarray(x, np.float32, like=x)
    if launch.kernel == "mmvf":
        kernel: Callable[..., None] = Mmvf.of(format_of(FLOATS[call.kind]), launch.in_halves)
        activations: tuple[Array, ...] = (Halves.of().apply(np.float32, x) if launch.in_halves else x,)
    else:
        is_mmvq = launch.kernel == "mmvq"
        kernel = Mmvq.of(call.kind, launch.warps) if is_mmvq else Mmq.of(call.kind, launch.kernel == "mmq_few")
        activations = quantise(x, for_mmvq=is_mmvq, in_halves=is_mmvq or call.kind in _WITH_SUMS)

    def task(tokens: slice, panels: slice, chains: Chains) -> None:
        order = {"mmvf": (np.array([launch.warps]),), "mmvq": ()}[launch.kernel] if not chains else _listed(chains)
        target = result[tokens, panels.start * PANEL : panels.stop * PANEL]
        kernel(target, *order, *(each[panels] for each in weights), *(each[tokens] for each in activations))

    if parts is None:
        chains = () if launch.kernel in ("mmvf", "mmvq") else plain_chains(call, launch)
        parts = [(slice(None), panels, chains) for panels in spans(count, ceil_div(count, threads))]
    run_all([functools.partial(task, *part) for part in parts], threads)
    return result[:, : call.rows]

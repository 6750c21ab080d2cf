"""Plans on Tensix: the blocks of each matmul, and which activations stay in L1. Weights are read from DRAM."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from operator import mul
from typing import NamedTuple

from tiletwin._devices.settings import parse_list
from tiletwin._errors import InputError
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._timing.calibration import Calibration
from tiletwin._timing.keywords import Keywords, read_bytes
from tiletwin._timing.model import Parts
from tiletwin._timing.planning.space import PlannedGemm, Rejected, Space
from tiletwin._timing.tensix import layout
from tiletwin._timing.tensix.matmul import MATMUL, Blocks, TensixShape

_PLACES = ("L1", "DRAM")
_ALL_DRAM = ("DRAM", "DRAM", "DRAM")


class Placement(NamedTuple):
    blocks: Blocks
    memory: layout.Memory

    def __str__(self) -> str:
        height, width, depth = self.blocks
        return f"block={height}x{width},in0_block_w={depth},memory={'/'.join(self.memory)}"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


class TensixSpace(Space[Placement]):
    links = _PLACES

    def __init__(
        self, device: TensixDevice, layers: Sequence[PlannedGemm], keywords: Keywords, calibration: Calibration
    ) -> None:
        card, budget = layout.card_of(device), keywords.take(read_bytes, "budget")
        if budget and budget > card.l1_bytes:
            raise InputError(f"A core of {card.name} has {card.l1_bytes:,} bytes of L1.")
        self.layers, self.device = layers, layout.with_grid(device, keywords)
        for index, layer in enumerate(layers):
            whole = self._whole(index, _ALL_DRAM)
            tiles = (whole.m_tiles * whole.k_tiles, whole.k_tiles * whole.n_tiles, whole.m_tiles * whole.n_tiles)
            if sum(map(mul, tiles, whole.tile_bytes)) > card.dram_bytes:
                raise InputError(f"The {layer.name} layer does not fit in {card.name}'s {card.dram_bytes >> 30} GiB.")
        self.budget, self.hertz = budget or card.l1_bytes, card.hertz
        family = calibration.find(card.name, MATMUL, layout.TIMER)
        self.parameters, self.error = family.parameters, family.error
        self.notes = (
            "The timings did not record their blocks, so the effect of a block's size rests on the model's structure.",
            *["GeLU is taken as fused into the first matmul, and is not priced."] * (len(layers) > 1),
        )

    def _whole(self, index: int, memory: layout.Memory) -> TensixShape:
        _, m, k, n = self.layers[index]
        return layout.layout(self.device, m, k, n, memory)

    def floor(self, index: int, choice: Placement) -> float:
        return 0.0  # there are few enough to price them all

    def branches(self, index: int, link: str) -> Iterator[tuple[float, Iterable[Placement]]]:
        last = index == len(self.layers) - 1
        for other in _PLACES:
            memory = (link, "DRAM", other) if last else (other, "DRAM", link)
            shape = self._whole(index, memory)
            depths = [shape.blocks.depth] if self.device.in0_block_w else _divisors(shape.k_tiles)
            sizes = product(_divisors(shape.core_height), _divisors(shape.core_width), depths)
            yield 0.0, [Placement(Blocks(*size), memory) for size in sizes]

    def link(self, last: Placement) -> str:
        return last.memory[0]

    def price(self, index: int, choice: Placement, link: str) -> tuple[Parts, int]:
        shape = self._whole(index, choice.memory)
        whole = (shape.core_height, shape.core_width, shape.k_tiles)
        for size, total, name in zip(choice.blocks, whole, ("rows", "columns", "K"), strict=True):
            if total % size:
                raise Rejected(f"a block of {size} tiles does not divide a core's {total} tiles of {name}")
        if choice.memory[1] != "DRAM":
            raise Rejected("weights are read from DRAM")
        if choice.memory[2] == "L1" and choice.blocks[:2] != whole[:2]:
            raise Rejected(f"an output in L1 is one block of {whole[0]}x{whole[1]}")
        if index < len(self.layers) - 1 and choice.memory[2] != link:
            raise Rejected(f"it writes to {choice.memory[2]}, but the next layer reads from {link}")
        shape = shape._replace(blocks=choice.blocks)
        return {name: cycles for name, cycles in MATMUL.price(shape, self.parameters).items() if cycles}, shape.l1_bytes

    def parse(self, index: int, text: str) -> Placement:
        keywords = Keywords("A layer's plan", parse_list(text))
        memory = keywords.take(layout.read_memory, "memory") or _ALL_DRAM
        height, width = keywords.take(layout.read_pair, "block") or self._whole(index, memory).blocks[:2]
        depth = keywords.need("in0_block_w")
        keywords.refuse_rest()
        return Placement(Blocks(height, width, depth), memory)

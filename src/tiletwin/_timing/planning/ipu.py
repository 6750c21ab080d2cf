"""Plans on IPU21. A layer spreads its operands, multiplies, and gathers and sums the partial results of a K split."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tiletwin._devices.settings import one_of, parse_list
from tiletwin._errors import InputError
from tiletwin._timing.calibration import Calibration
from tiletwin._timing.ipu.arithmetic import GELU, GEMM, PANEL_COLUMNS, PANEL_ROW_BYTES, REDUCE, gemm_bytes
from tiletwin._timing.ipu.exchange import EXCHANGE, Traffic
from tiletwin._timing.ipu.kernels import CARD
from tiletwin._timing.ipu.movement import CAST
from tiletwin._timing.ipu.tile import HERTZ, TENSOR_BYTES, TILES, TileShape
from tiletwin._timing.keywords import Keywords, extent, listed
from tiletwin._timing.model import CostModel, Parts, ceil_div
from tiletwin._timing.planning.space import Layer, Rejected, Space

EXCHANGE_TABLE_BYTES = 32 * 1024
_NO_CAST = "none"
_AMP_LEFT = frozenset(["amp_left"])


class Grid(NamedTuple):
    row_parts: int
    column_parts: int
    k_parts: int
    batch: int
    """Partial results received in one exchange."""
    cast: str
    """Whether an FP8 input is cast before its exchange (early) or after it (late)."""

    def __str__(self) -> str:
        batch, cast = f",batch={self.batch}" * (self.k_parts > 1), f",cast={self.cast}" * (self.cast != _NO_CAST)
        return f"{self.row_parts}x{self.column_parts}x{self.k_parts}{batch}{cast}"


def _fewest(items: int, parts: int) -> int:
    """The fewest parts whose largest is no larger."""
    return ceil_div(items, ceil_div(items, parts))


@functools.cache
def _useful_counts(items: int, most: int) -> list[int]:
    return sorted({_fewest(items, parts) for parts in range(1, min(items, most) + 1)})


class IpuSpace(Space[Grid]):
    hertz = HERTZ

    def __init__(
        self,
        layers: Sequence[Layer],
        calibration: Calibration,
        *,
        fp8: bool = False,
        budget: int = TENSOR_BYTES,
        tiles: int = TILES,
        revision: str | None = None,
        host_spreads: bool = True,
    ) -> None:
        if tiles > TILES or budget > TENSOR_BYTES:
            raise InputError(f"{CARD} has {TILES} tiles, each with {TENSOR_BYTES:,} bytes for tensors.")
        self.layers, self.budget, self.tiles = layers, budget, tiles
        self.item_bytes = 1 if fp8 else 2
        self.links = ("early", "late") if fp8 else (_NO_CAST,)
        exchange = calibration.find(CARD, EXCHANGE)
        self.exchange, self.error = exchange.parameters, exchange.mean_error or 0.0
        self.host_spreads = host_spreads
        self.notes = (
            *["The host puts the first input on every tile that needs it, which is not counted."] * host_spreads,
            *["An early cast of the first input is the host's, and is not counted."] * fp8,
        )
        weights = sum(layer.k * layer.n for layer in layers) * self.item_bytes
        self.resident = EXCHANGE_TABLE_BYTES + ceil_div(weights, tiles)

        @functools.cache
        def kernel(model: CostModel, shape: TileShape) -> float:
            return sum(model.price(shape, calibration.find(CARD, model, revision).parameters).values())

        @functools.cache
        def floor(index: int, row_parts: int, column_parts: int, k_parts: int) -> float:
            relaxed = Grid(row_parts, column_parts, k_parts, k_parts - 1, self.links[0])
            return sum(self.price(index, relaxed, self.links[-1])[0].values())

        self.kernel, self._floor = kernel, floor

    def _units(self, index: int) -> tuple[int, int, int]:
        """What there is to deal out: rows, column panels and K panels."""
        _, m, k, n = self.layers[index]
        return m, ceil_div(n, PANEL_COLUMNS), ceil_div(k * self.item_bytes, PANEL_ROW_BYTES)

    def _block(self, index: int, grid: Grid) -> TileShape:
        rows, columns, depth = map(ceil_div, self._units(index), grid[:3])
        k = depth * PANEL_ROW_BYTES // self.item_bytes
        return TileShape(rows, columns * PANEL_COLUMNS, k, item_bytes=self.item_bytes)

    def floor(self, index: int, choice: Grid) -> float:
        """Every partial in one exchange, the input at its narrowest, and no cast on this side of the link."""
        return self._floor(index, *choice[:3])

    def branches(self, index: int, link: str) -> Iterator[tuple[float, Iterable[Grid]]]:
        rows, columns, depth = self._units(index)
        casts = (link,) if index == len(self.layers) - 1 else self.links

        def completed(grid: Grid) -> Iterator[Grid]:
            for batch in _useful_counts(grid.k_parts - 1, self.tiles) or [0]:
                yield from (grid._replace(batch=batch, cast=cast) for cast in casts)

        for row_parts in _useful_counts(rows, self.tiles):
            for column_parts in _useful_counts(columns, self.tiles // row_parts):
                # Every K split counts: one that leaves the block as it is still has more owners to share the sum.
                for k_parts in range(1, min(depth, self.tiles // (row_parts * column_parts)) + 1):
                    grid = Grid(row_parts, column_parts, k_parts, 0, _NO_CAST)
                    if self.resident + gemm_bytes(self._block(index, grid)) <= self.budget:
                        yield self.floor(index, grid), completed(grid)

    def canonical(self, index: int, choice: Grid) -> Grid:
        rows, columns, _ = self._units(index)
        return choice._replace(
            row_parts=_fewest(rows, choice.row_parts),
            column_parts=_fewest(columns, choice.column_parts),
            batch=choice.batch and _fewest(choice.k_parts - 1, choice.batch),
        )

    def link(self, last: Grid) -> str:
        return last.cast

    def work(self, index: int, grid: Grid, link: str) -> tuple[dict[str, Traffic], int]:
        """Each phase before the exchange is priced, and the peak bytes on a tile."""
        if (used := grid.row_parts * grid.column_parts * grid.k_parts) > self.tiles:
            raise Rejected(f"it needs {used} tiles, and there are {self.tiles}")
        for parts, units, name in zip(grid[:3], self._units(index), ("rows", "column panels", "K panels"), strict=True):
            if parts > units:
                raise Rejected(f"it cuts {units} {name} into {parts} parts")
        block = self._block(index, grid)
        feeds_next = index < len(self.layers) - 1
        if feeds_next and link == "early" and block.cols % PANEL_ROW_BYTES:
            raise Rejected(f"an early cast needs whole 32-column panels, and a tile has {block.cols} columns")

        def computing(cycles: float) -> Traffic:
            return Traffic(0, 0, 0, cycles)

        inputs, weights = block.rows * block.k, block.k * block.cols * self.item_bytes
        arriving = inputs * (1 if grid.cast == "early" else 2)
        exchanged = index > 0 or not self.host_spreads
        received = arriving * exchanged + weights * (grid.row_parts > 1)
        phases = {"redistribute" if index else "spread": Traffic(received, int(received > 0), 0)}
        if grid.cast == "late":
            phases["late cast"] = computing(self.kernel(CAST, TileShape(block.rows, block.k, variant=_AMP_LEFT)))
        phases["gemm"] = computing(self.kernel(GEMM, block))

        share = 8 * ceil_div(block.rows * block.cols, 8 * grid.k_parts)
        if remote := grid.k_parts - 1:
            full, rest = divmod(remote, grid.batch)
            batches = [grid.batch] * full + [rest] * bool(rest)
            phases["gather"] = Traffic(2 * share * remote, len(batches), len(batches))
            phases["reduce"] = computing(sum(self.kernel(REDUCE, TileShape(1, share, parts=n + 1)) for n in batches))
        if feeds_next:
            phases["gelu"] = computing(self.kernel(GELU, TileShape(1, share)))
            if link == "early":
                phases["early cast"] = computing(self.kernel(CAST, TileShape(1, share)))

        _, m, k, _ = self.layers[index]
        source = ceil_div(2 * m * k, self.tiles) * exchanged
        operands = source + arriving + inputs * (grid.cast == "late") + weights
        staging = 2 * share * (grid.batch + 1) * (remote > 0)
        return phases, self.resident + 2 * block.rows * block.cols + max(operands, staging)

    def price(self, index: int, choice: Grid, link: str) -> tuple[Parts, int]:
        phases, peak = self.work(index, choice, link)
        return {name: sum(EXCHANGE.price(work, self.exchange).values()) for name, work in phases.items()}, peak

    def parse(self, index: int, text: str) -> Grid:
        grid, _, rest = text.partition(",")
        keywords = Keywords("plan", {"grid": grid, **parse_list(rest)})
        parts = keywords.take(lambda value: list(map(extent, listed(value))), "grid") or []
        if len(parts) != 3:
            raise InputError(f"A layer's plan looks like 4x24x15,batch=7, not {text!r}.")
        remote = parts[2] - 1
        batch = min(keywords.take(extent, "batch") or remote, remote)
        cast = keywords.take(one_of(*self.links), "cast") or self.links[-1]
        keywords.refuse_rest()
        return Grid(parts[0], parts[1], parts[2], batch, cast)

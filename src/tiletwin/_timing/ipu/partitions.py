"""Plans on IPU21. A layer spreads its operands, multiplies, and gathers and sums the partial results of a K split."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tiletwin._devices.settings import one_of, parse_list
from tiletwin._errors import InputError
from tiletwin._families.ipu.device import IpuDevice
from tiletwin._timing.calibration import Calibration, age, read_revision
from tiletwin._timing.ipu.arithmetic import GELU, GEMM, PANEL_COLUMNS, PANEL_ROW_BYTES, REDUCE, gemm_bytes
from tiletwin._timing.ipu.exchange import EXCHANGE, Traffic
from tiletwin._timing.ipu.kernels import CARD, read_dtype
from tiletwin._timing.ipu.movement import CAST, FILL, PACK, UNPACK
from tiletwin._timing.ipu.tile import HERTZ, TENSOR_BYTES, TILES, TileShape
from tiletwin._timing.keywords import Keywords, extent, listed, read_bytes
from tiletwin._timing.model import CostModel, Job, Parts, ceil_div
from tiletwin._timing.planning.space import PlannedGemm, Rejected, Space

EXCHANGE_TABLE_BYTES = 32 * 1024
AUDIT_REVISION = "0922"
_NO_CAST = "none"
_AMP_LEFT = frozenset(["amp_left"])
_UNPACKED_ROWS = 32  # as in the audit's one timing of unpack
# The revision of the programs that were timed in each format and layout.
_TIMED = {("f16", "panels"): "0906", ("f8", "panels"): "0907", ("f8", "rows"): AUDIT_REVISION}


def _format(value: object) -> str:
    return one_of("f16", "f8")(read_dtype(value))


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
        self, device: IpuDevice, layers: Sequence[PlannedGemm], keywords: Keywords, calibration: Calibration
    ) -> None:
        self.layers = layers
        self.tiles = tiles = keywords.take(extent, "tiles") or TILES
        self.budget = keywords.take(read_bytes, "budget") or TENSOR_BYTES
        if tiles > TILES or self.budget > TENSOR_BYTES:
            raise InputError(f"{CARD} has {TILES} tiles, each with {TENSOR_BYTES:,} bytes for tensors.")
        dtype = keywords.take(_format, "dtype") or _format(device.dtype or "f16")
        fp8, revision = dtype == "f8", keywords.take(read_revision, "revision")
        audited = age(revision) >= age(AUDIT_REVISION) if revision else fp8
        layout = keywords.take(one_of("rows", "panels"), "layout") or ("rows" if audited else "panels")
        self.packs = layout == "rows"
        spreader = keywords.take(one_of("host", "device"), "input") or ("device" if self.packs else "host")
        self.host_spreads = spreader == "host"
        self.item_bytes = 1 if fp8 else 2
        self.links = ("early", "late") if fp8 else (_NO_CAST,)

        self.timed = (dtype, layout) in _TIMED
        self.edition = _TIMED.get((dtype, layout), AUDIT_REVISION)
        exchange = calibration.find(CARD, EXCHANGE, self.edition)
        self.exchange, self.error = exchange.parameters, exchange.error if self.timed else None
        self.notes = (
            f"layout={layout}: "
            + ("each GEMM's input is packed, and its result unpacked." if self.packs else "nothing is packed."),
            *["The host puts the first input on every tile that needs it, which is not counted."] * self.host_spreads,
            *["An early cast of the first input is the host's, and is not counted."] * fp8,
        )
        weights = sum(layer.k * layer.n for layer in layers) * self.item_bytes
        self.resident = EXCHANGE_TABLE_BYTES + ceil_div(weights, tiles)

        @functools.cache
        def kernel(model: CostModel, shape: TileShape) -> float:
            return sum(model.price(shape, calibration.find(CARD, model, revision).parameters).values())

        @functools.cache
        def floor(index: int, row_parts: int, column_parts: int, k_parts: int) -> float:
            casts = self.links if self.packs else self.links[:1]
            relaxed = (Grid(row_parts, column_parts, k_parts, k_parts - 1, cast) for cast in casts)
            return min(sum(self.price(index, grid, self.links[-1])[0].values()) for grid in relaxed)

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
        """Every partial in one exchange, the input in its cheapest form, and no cast on this side of the link."""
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

        def computing(model: CostModel, *shapes: TileShape) -> Traffic:
            return Traffic(0, 0, 0, sum(self.kernel(model, shape) for shape in shapes))

        inputs, weights = block.rows * block.k, block.k * block.cols * self.item_bytes
        arriving_bytes = 1 if grid.cast == "early" else 2
        arriving = inputs * arriving_bytes
        exchanged = index > 0 or not self.host_spreads
        received = arriving * exchanged + weights * (grid.row_parts > 1)
        phases = {"redistribute" if index else "spread": Traffic(received, int(received > 0), 0)}
        _, m, k, _ = self.layers[index]
        if self.packs:
            # The last tile of a K split has less than a whole block, and the rest must be zeros.
            if padding := min(block.k, grid.k_parts * block.k - k):
                phases["fill"] = computing(FILL, TileShape(block.rows, padding, item_bytes=arriving_bytes))
            phases["pack"] = computing(PACK, TileShape(block.rows, block.k, item_bytes=arriving_bytes))
        if grid.cast == "late":
            order = frozenset() if self.packs else _AMP_LEFT
            phases["late cast"] = computing(CAST, TileShape(block.rows, block.k, variant=order))
        phases["gemm"] = computing(GEMM, block)

        share = 8 * ceil_div(block.rows * block.cols, 8 * grid.k_parts)
        if remote := grid.k_parts - 1:
            full, rest = divmod(remote, grid.batch)
            batches = [grid.batch] * full + [rest] * bool(rest)
            phases["gather"] = Traffic(2 * share * remote, len(batches), len(batches))
            phases["reduce"] = computing(REDUCE, *(TileShape(1, share, parts=n + 1) for n in batches))
        if self.packs:
            phases["unpack"] = computing(UNPACK, TileShape(_UNPACKED_ROWS, 2 * ceil_div(share, 2 * _UNPACKED_ROWS)))
        if feeds_next:
            phases["gelu"] = computing(GELU, TileShape(1, share))
            if link == "early":
                phases["early cast"] = computing(CAST, TileShape(1, share))

        source = ceil_div(2 * m * k, self.tiles) * exchanged
        operands = source + arriving * (1 + self.packs) + inputs * (grid.cast == "late") + weights
        staging = 2 * share * (grid.batch + 1) * (remote > 0)
        return phases, self.resident + 2 * block.rows * block.cols + max(operands, staging)

    def price(self, index: int, choice: Grid, link: str) -> tuple[Parts, int]:
        phases, peak = self.work(index, choice, link)
        return {name: sum(EXCHANGE.price(work, self.exchange).values()) for name, work in phases.items()}, peak

    def as_job(self, choices: Sequence[Grid]) -> Job:
        link = self.link(choices[-1])
        phases = [phase for index, grid in enumerate(choices) for phase in self.work(index, grid, link)[0].values()]
        traits = () if self.timed else ("FP16 in rows",)
        return Job(CARD, EXCHANGE, self.edition, Traffic(*map(sum, zip(*phases, strict=True))), HERTZ, {}, traits, {})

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

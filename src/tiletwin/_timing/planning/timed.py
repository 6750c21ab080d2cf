"""Reads a table's row that times a whole plan."""

from collections.abc import Mapping
from typing import Any

from tiletwin._devices.base import Device
from tiletwin._errors import InputError
from tiletwin._timing.calibration import Calibration
from tiletwin._timing.keywords import Keywords, extent
from tiletwin._timing.model import Job, ceil_div
from tiletwin._timing.planning.request import read_space
from tiletwin._timing.planning.search import PlanSearch, parse_plan
from tiletwin._timing.planning.space import PlannedGemm, Rejected, Space

LAYER_COLUMNS = frozenset(
    f"{layer}_{name}" for layer in ("up", "down") for name in ("grid", "batch", "rows", "cols", "k")
)
_KEYWORDS = frozenset(("m", "k", "n", "out", "batch", "dtype", "revision", "layout", "input", "tiles", "budget"))
PLAN_COLUMNS = LAYER_COLUMNS | _KEYWORDS | {"workload", "plan"}


def _largest(value: object) -> int:
    """Tiles may differ by a row, which is written 52-53."""
    return max(map(extent, str(value).split("-")))


def _layer_text(layer: PlannedGemm, cells: Keywords) -> str | None:
    """A layer's plan, from its grid or from the extents on one tile."""
    grid = cells.take(str, f"{layer.name}_grid")
    sizes = [cells.take(_largest, f"{layer.name}_{name}") for name in ("rows", "cols", "k")]
    if not grid and any(sizes):
        if not all(sizes):
            raise InputError(f"{layer.name}_rows, {layer.name}_cols and {layer.name}_k go together.")
        wholes = (layer.m, layer.n, layer.k)
        grid = "x".join(str(ceil_div(whole, size or 1)) for whole, size in zip(wholes, sizes, strict=True))
    batch = cells.take(extent, f"{layer.name}_batch")
    return grid and grid + f",batch={batch}" * bool(batch)


def _choices(space: Space[Any], cells: Mapping[str, str]) -> list[Any]:
    if "plan" in cells:
        return parse_plan(space, cells["plan"])
    texts = [_layer_text(layer, Keywords("plan", cells)) for layer in space.layers]
    return parse_plan(space, "+".join(filter(None, texts))) if any(texts) else PlanSearch(space, 1).choices[0]


def plan_job(workload: str, device: Device, cells: Mapping[str, str], calibration: Calibration) -> Job:
    """A row that gives no plan is held against the planner's best."""
    space = read_space(workload, device, {key: cell for key, cell in cells.items() if key in _KEYWORDS}, calibration)
    choices = _choices(space, cells)
    try:
        job = space.as_job(choices)
    except Rejected as reason:
        raise InputError(f"The plan cannot run: {reason}.") from None
    return job._replace(settings={"m": space.layers[0].m, "plan": "+".join(map(str, choices))})

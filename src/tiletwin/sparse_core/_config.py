"""The machine, as a frozen record that checks itself."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from tiletwin._devices.settings import Reader, flag, integer, one_of, parse_list
from tiletwin._errors import DeviceError, unknown
from tiletwin._records import Record
from tiletwin.sparse_core._shapes import BITMAP_BYTES, BLOCK_SIDE, LANES, MULTIPLIERS, OMMA_SIDES, STEPS, VALUE_BYTES

MOST_SCHEDULERS = MOST_TENSOR_UNITS = 8
MOST_SLOTS = 64
"""The limit on collector units, register banks and the depth of the buffer's queue."""
_STAGE_BYTES = 2 * BLOCK_SIDE * STEPS * (LANES * VALUE_BYTES + BITMAP_BYTES)


def whole(least: int, most: int) -> Reader:
    def read(value: object) -> int:
        number = integer(value)
        if not least <= number <= most:
            raise DeviceError(f"Expected a number from {least} to {most}, not {number}.")
        return number

    return read


def read_named(name: str, read: Reader, value: object) -> Any:
    try:
        return read(value)
    except DeviceError as error:
        raise DeviceError(f"{name}: {error}") from None


def _side(value: object) -> int:
    if (number := integer(value)) not in OMMA_SIDES:
        raise DeviceError(f"Expected one of {', '.join(map(str, OMMA_SIDES))}, not {number}.")
    return number


def _parameter(default: object, read: Reader) -> Any:
    return field(default=default, metadata={"read": read})


def _number(default: int, most: int) -> Any:
    return _parameter(default, whole(1, most))


@dataclass(frozen=True, kw_only=True)
class Config(Record):
    """A Volta-like chip. Times are core cycles, and bandwidths are bytes a cycle for the whole chip.

    The defaults are those of GPGPU-Sim's V100, except where a comment says otherwise.
    """

    sms: int = _number(80, 4096)
    schedulers: int = _number(4, MOST_SCHEDULERS)
    policy: str = _parameter("gto", one_of("gto", "lrr"))
    sub_core: bool = _parameter(True, flag)
    fetch_width: int = _number(4, 64)
    instruction_buffer: int = _number(2, 64)

    collector_units: int = _number(8, MOST_SLOTS)
    collector_in_ports: int = _number(8, 64)
    collector_out_ports: int = _number(8, 64)
    register_banks: int = _number(16, MOST_SLOTS)
    register_ports: int = _number(2, 8)
    writeback_width: int = _number(8, 64)

    int_latency: int = _number(4, 256)
    int_interval: int = _number(2, 256)
    fp32_latency: int = _number(5, 256)
    fp32_interval: int = _number(2, 256)
    # For a dense 16x16x16. These are Accel-Sim's 2 cycles for each of 16 HMMAs, which is the rate of silicon.
    wmma_latency: int = _number(32, 1024)
    wmma_interval: int = _number(32, 1024)

    shared_latency: int = _number(20, 1024)
    shared_banks: int = _number(32, 1024)
    shared_bytes: int = _parameter(96 << 10, whole(_STAGE_BYTES, 1 << 30))
    l2_bytes: int = _number(6 << 20, 1 << 33)
    l2_bandwidth: int = _number(2048, 1 << 30)
    dram_bandwidth: int = _number(769, 1 << 30)

    # The paper's design. Each scheduler has `tensor_units` of 128 multipliers, and an OHMMA multiplies `omma_rows`
    # values of A by `omma_columns` of B.
    tensor_units: int = _number(1, MOST_TENSOR_UNITS)
    omma_rows: int = _parameter(8, _side)
    omma_columns: int = _parameter(16, _side)

    # Fitted to the paper's simulation.
    buffer_banks: int = _number(6, 32)
    buffer_queue: int = _number(32, MOST_SLOTS)

    # No source gives these.
    buffer_map: str = _parameter("interleaved", one_of("interleaved", "blocked"))
    omma_latency: int = _number(4, 256)
    bomma_steps: int = _number(2, 2)
    skipped_issue: bool = _parameter(False, flag)

    def __post_init__(self) -> None:
        for item in dataclasses.fields(self):
            object.__setattr__(self, item.name, read_named(item.name, item.metadata["read"], getattr(self, item.name)))
        for name in ("collector_units", "register_banks"):
            if getattr(self, name) % self.partitions:
                raise DeviceError(
                    f"With sub_core, {name} ({getattr(self, name)}) must be a multiple of schedulers "
                    f"({self.schedulers})."
                )

    @property
    def partitions(self) -> int:
        """Into how many private shares the collector units and the register banks are split."""
        return self.schedulers if self.sub_core else 1

    @property
    def staged_tiles(self) -> int:
        """How many tiles of K fit in shared memory, which limits how far a warp can lead the others of its block."""
        return self.shared_bytes // _STAGE_BYTES

    @property
    def omma_passes(self) -> int:
        """How often an OHMMA uses its unit's multipliers. One that needs fewer leaves the others idle."""
        return max(1, self.omma_rows * self.omma_columns // MULTIPLIERS)

    def changed(self, settings: str) -> "Config":
        """A copy with settings such as `buffer_banks=8,policy=lrr`."""
        changes: dict[str, Any] = parse_list(settings)
        names = self.as_dict()
        for name in changes:
            if name not in names:
                raise DeviceError(unknown("parameter", name, names))
        return dataclasses.replace(self, **changes)


def as_config(config: Config | str | None) -> Config:
    if isinstance(config, Config):
        return config
    if not isinstance(config, str | None):
        raise DeviceError(f"config must be a Config or text such as buffer_banks=8, not {config!r}.")
    return Config().changed(config or "")

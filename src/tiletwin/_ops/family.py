"""The interface of a family of devices. Nothing outside a family's package asks which family a device is of."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import declare_stages
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.request import Request
from tiletwin._devices.settings import Change
from tiletwin._errors import NotModelledError
from tiletwin._formats.catalogue import Format
from tiletwin._formats.tile_formats import TileFormat
from tiletwin._ops.matmul.engine import Engine, Matrices
from tiletwin._plugins import family_part, modules_in
from tiletwin._units.panels import Side

if TYPE_CHECKING:
    from tiletwin._ops.op_call import OpCall
    from tiletwin._ops.vector.core import Core


class Defaults(Protocol):
    def complete(self, device: Any, request: Request, preferred: Mapping[str, object]) -> Device:
        """Fill in every setting for this call: the user's first, then a preset's `preferred`, then the chip's."""

    def with_scales(self, device: Any, operands: dict[Side, Matrices]) -> Device:
        """The device with the settings that these operands' block scales imply."""

    def evidence(self, device: Any, request: Request) -> tuple[Evidence | None, Evidence | None]:
        """Of the unit, and of the op's own stages as a kernel. None where that layer has no say."""


class Suspects(NamedTuple):
    inputs: list[Change]
    units: list[Change]
    schedules: list[Change]
    """The first is the plain one. One of each of the three lists may go together."""


class Diagnosing(Protocol):
    NARROW_OUTPUTS: tuple[TileFormat, ...]
    """The formats below 16 bits that a result may be stored in, narrowest first."""
    HAS_INFINITIES: bool
    TRACEABLE: tuple[str, ...]
    """The settings that leave the same mark on a result in whatever order it is summed."""
    OF_ONE_CHIP: tuple[str, ...]
    """The settings that do not carry over to another chip."""

    def suspects(self, call: OpCall, device: Any) -> Suspects:
        """The settings that a card may really have run with, when its user believes in `device`."""

    def accumulator(self, device: Any) -> Format:
        """The format of the instruction's running sum."""

    def least_noise(self, call: OpCall, device: Any) -> float:
        """The relative change that another order of summation may make, though a sample does not show it."""

    def inseparable(self, device: Any) -> int:
        """How many neighbours along k share a scale or an exponent, and so cannot be reordered."""


class Trial(NamedTuple):
    name: str
    meaning: str
    on_card: bool
    change: Change


HOST_PRE_ROUND = Trial("host_pre_round", "Round to nearest Tf32 on the host", True, {"input_rounding": "nearest"})
EXACT_RSQRT = Trial("exact_rsqrt", "An exact rsqrt", False, {"exact": "function.rsqrt"})


class Explaining(Protocol):
    def remedies(self, device: Any, stage: str) -> list[Change]:
        """The settings that might shrink a stage, mildest first."""

    def finest(self, device: Any) -> list[Change]:
        """Settings among which the chip's most accurate are, short of fp64."""

    def what_ifs(self, device: Any, stages: list[str]) -> list[Trial]:
        """Those that can make a difference to an op with these stages."""


class Tunable(Protocol):
    def choices(self, call: OpCall, device: Any) -> list[Change]:
        """The settings that `tune` chooses among."""

    def layer_formats(self, device: Any) -> list[Change]:
        """Those for a model's linear layers, the finest first. Each undoes any other when it is laid over it."""

    def effort(self, device: Any) -> float:
        """A rough order for settings that have no cost model: bytes for each value, times passes of the unit."""


class Snippets(Protocol):
    def code(self, call: OpCall, device: Any) -> list[str]:
        """The lines that make this call, with these settings, in the family's usual library."""

    def caveat(self, call: OpCall, device: Any) -> str | None:
        """Why those lines may give other bits than `device` does."""


class Hosting(Protocol):
    """How a whole model's ops are laid on a device, whose `dtype` names the operands of its matmuls."""

    HAS_TILED_MEMORY: bool

    def usual_preset(self, device: Any) -> str | None:
        """The library that a framework's model calls on this chip, if it is modelled."""

    def takes_vector_ops(self, device: Any) -> bool:
        """Whether a framework's vector ops are worth taking from its own CPU code."""

    def between_matmuls(self, device: Any) -> Device:
        """The device for the vector ops."""

    def after_product(self, device: Any, product: Format) -> Device:
        """The device for a scale or a bias on a matmul's result, which arrives in this format."""

    def inner_product(self, device: Any) -> Device:
        """The device for a matmul whose result the same op goes on with."""

    def for_operands(self, device: Any, a: Format, b: Format) -> Device:
        """The device for a call that names its operands' formats itself."""

    def for_gradient(self, device: Any, side: int, meets_weight: bool) -> Device:
        """The device for a product of the backward pass, whose operand on this side is a gradient."""

    def for_stored(self, device: Any, own: Format, tiles: str, is_weight: bool) -> Device:
        """Fill in the formats for a right operand that a file holds, whose values fit `own` and `tiles`."""

    def as_stored(self, device: Any, rows: Array) -> Array:
        """Rows of a quantised weight, as the device holds them."""


@dataclass(frozen=True)
class Family:
    """Each is `FAMILY` in its package's `family` module. All but the first two parts are modules of that package."""

    engine: Callable[[Any], Engine]
    core: Callable[[Any], Core]
    defaults: Defaults
    diagnosing: Diagnosing
    explaining: Explaining
    tuning: Tunable
    snippets: Snippets
    hosting: Hosting


@dataclass(frozen=True)
class LibraryKernel:
    """A library's own steps for one op. A module in a family's `kernels` lists them in `KERNELS`."""

    name: str
    """The value of the setting `kernel` that selects it."""
    op: str
    run: Callable[..., Array]
    """Like an op's `compute`: given an `Execution`, and the checked arguments by name."""
    evidence: Evidence
    stages: Mapping[str, str] = field(default_factory=dict)
    """The meanings of the stages that the op does not have."""

    def __post_init__(self) -> None:
        declare_stages(self.stages)

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.run).parameters

    def require_taken(self, arguments: Mapping[str, object]) -> None:
        unknown = arguments.keys() - self._parameters.keys()
        if unknown and all(item.kind != item.VAR_KEYWORD for item in self._parameters.values()):
            raise NotModelledError(f"kernel={self.name} is not modelled for {self.op} with {min(unknown)}.")


@functools.cache
def _family(name: str) -> Family | None:
    found: Family | None = family_part(name, "family").FAMILY
    return found


def family_of(device: Device) -> Family:
    if (found := _family(device._family)) is None:
        raise NotModelledError(f"Only the timing of {device.name} is modelled, not its arithmetic.")
    return found


@functools.cache
def _kernels(family: str) -> dict[tuple[str, str], LibraryKernel]:
    modules = modules_in(f"tiletwin._families.{family}.kernels")
    return {(kernel.op, kernel.name): kernel for module in modules for kernel in getattr(module, "KERNELS", ())}


def kernel_of(device: Device, op: str) -> LibraryKernel | None:
    """None where the op runs its own stages."""
    if (name := getattr(device, "kernel", None)) is None:
        return None
    known = _kernels(device._family)
    if (op, name) not in known:
        choices = ", ".join(other for its_op, other in known if its_op == op) or "none"
        raise NotModelledError(f"kernel={name} is not modelled for {op} on {device.name}. Choices: {choices}.")
    return known[op, name]


@functools.lru_cache(maxsize=1024)
def engine_of(device: Device) -> Engine:
    return family_of(device).engine(device)


@functools.lru_cache(maxsize=1024)
def core_of(device: Device) -> Core:
    return family_of(device).core(device)

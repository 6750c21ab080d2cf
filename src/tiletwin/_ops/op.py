"""An op: its operands, options, geometry, stages and reference, from which everything else is derived."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from tiletwin._arrays import Array, as_array, like_inputs
from tiletwin._cluster import Client
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import declare_stages
from tiletwin._devices.evidence import Evidence, weakest
from tiletwin._devices.lookup import DeviceLike
from tiletwin._devices.presets import Choice
from tiletwin._devices.request import Described, Request, Step, Steps
from tiletwin._errors import InputError
from tiletwin._formats.catalogue import format_of
from tiletwin._ops import catalogue
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import family_of, kernel_of
from tiletwin._ops.geometry import Arguments, Geometry
from tiletwin._ops.mistake import Mistake
from tiletwin._ops.options import OpOption
from tiletwin._ops.peaks import Peaks
from tiletwin._parallel import Progress, thread_count

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
CONTRACT = """

`device` is a name such as "h100:dtype=bf16", or a `Device`, and `settings` override its settings. `threads` defaults to
every core, and `progress` is called with the fraction done.{client}

The result is float32 (float64 for fp64) and holds the device's exact values. It is a torch tensor if an input is.
Inputs are never modified. `tiletwin.resolve` gives the settings that a call runs with, and their evidence."""


@functools.lru_cache(maxsize=4096)
def resolved(device: Device, request: Request) -> Device:
    """The device with every default filled in for this call, and with the evidence for its bits."""
    defaults, preset = family_of(device).defaults, device._preset
    choice = preset.choose(device, request) if preset else Choice({})
    chosen = defaults.complete(device, request, choice.settings)
    unit, stages = defaults.evidence(chosen, request)
    kernel = kernel_of(chosen, request.op)
    layers = weakest(
        unit, kernel.evidence if kernel else stages, (choice.evidence or preset.evidence) if preset else None
    )
    return chosen._resting_on((preset.measured(chosen, request) if preset and preset.measured else None) or layers)


@dataclass(frozen=True, eq=False)
class Op:
    formula: Callable[..., Any]
    """The definition, on float64 arrays. Its positional parameters are the operands, and the rest the options."""
    geometry: Callable[[Arguments], Geometry]
    compute: Callable[..., Array]
    """The stages: given an `Execution`, and the checked arguments by name."""
    steps: Steps
    stages: Mapping[str, str] = field(default_factory=dict)
    """The meanings of its stages, but for those that every op may have."""
    refine: Callable[[Device, Arguments], Device] | None = None
    """Makes the settings that follow from the data itself."""
    takes_numbers: bool = False
    """An operand may be a Python number which, as in NumPy, has no say in the format."""
    spreads: bool = False
    """It has enough work for its bytes to gain from a cluster."""
    approximated: Callable[[Arguments], str | None] | None = None
    """Why, for these arguments, its own stages are no library's kernel."""
    mistakes: Callable[[Arguments], Iterable[Mistake]] | None = None
    """Its own typical faults. Those that follow from its operands and options need no declaring."""
    leeway: Callable[..., Any] | None = None
    """What a sound kernel may lose by a usual form that cancels, given a roundoff and the formula's arguments."""

    def __post_init__(self) -> None:
        declare_stages(self.stages)

    def __reduce__(self) -> tuple[object, ...]:
        return catalogue.find_op, (self.name,)  # a worker has the same catalogue

    @cached_property
    def name(self) -> str:
        return self.formula.__name__

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.formula).parameters

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return tuple(name for name, item in self._parameters.items() if item.kind != _KEYWORD)

    @cached_property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name, item in self._parameters.items() if item.default is item.empty)

    @cached_property
    def options(self) -> dict[str, OpOption]:
        hints = typing.get_type_hints(self.formula, include_extras=True)
        return {name: hints[name].__metadata__[0] for name in self._parameters if name not in self.operands}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: x.default for name, x in self._parameters.items() if x.default not in (None, x.empty)}

    @cached_property
    def _functions(self) -> frozenset[str]:
        return frozenset(name.removeprefix("function.") for name in self.stages if name.startswith("function."))

    def bind(self, operands: Sequence[object], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name. They are taken out of `keywords`, which leaves the settings."""
        given = dict(zip(self.operands, operands, strict=False))
        named = {key: keywords.pop(key) for key in self._parameters if key in keywords}
        repeated = given.keys() & named.keys()
        given = {key: value for key, value in (given | named).items() if value is not None}
        missing = [name for name in self.required if name not in given]
        if repeated or len(operands) > len(self.operands) or (missing and missing[0] in self.operands):
            usage = (name if name in self.required else f"[{name}]" for name in self.operands)
            raise InputError(f"{self.name} takes the operands {' '.join(usage)}, but got {len(operands)}.")
        if missing:
            raise InputError(f"{self.name} needs {missing[0]}. {self.options[missing[0]].meaning}")
        return given

    def read(self, given: Arguments) -> dict[str, Any]:
        """Users' values as arrays and checked options, with the defaults."""
        arguments = dict(self.defaults)
        numbers = [key for key in self.operands if self.takes_numbers and type(given.get(key)) in (int, float, bool)]
        for key, value in given.items():
            if key in self.options:
                arguments[key] = self.options[key].read(value, key)
            else:
                arguments[key] = value if key in numbers and len(numbers) < len(self.operands) else as_array(value, key)
        return arguments

    def resolve(self, device: Device, arguments: Arguments) -> Device:
        """An optional operand has no say in the default `dtype`."""
        data = (arguments[key] for key in self.required)
        own = tuple(format_of(x.dtype) for x in data if hasattr(x, "dtype"))
        told: tuple[tuple[str, Any], ...] = ()
        if device._preset:
            told = tuple(
                (key, Described(format_of(x.dtype), x.shape) if hasattr(x, "dtype") else x)
                for key, x in arguments.items()
            )
        refined = self.refine(device, arguments) if self.refine else device
        chosen = resolved(refined, Request(self.name, self.steps, own, self._functions, told))
        if kernel := kernel_of(chosen, self.name):
            kernel.require_taken(arguments)
        elif self.approximated and (reason := self.approximated(arguments)):
            return chosen._resting_on(weakest(chosen.evidence, Evidence("document", reason, approximate=True)))
        return chosen

    def stages_on(self, device: Device) -> Callable[..., Array]:
        """What computes this op on a resolved device."""
        kernel = kernel_of(device, self.name)
        return kernel.run if kernel else self.compute

    def run(
        self,
        device: Device,
        arguments: Arguments,
        threads: int | None = None,
        progress: Progress | None = None,
        client: Client | None = None,
        row_numbers: Array | None = None,
        peaks: Peaks | None = None,
    ) -> Array:
        """For arguments that have been read, and whose geometry has been checked."""
        chosen = self.resolve(device, arguments)
        return self.stages_on(chosen)(
            Execution(chosen, thread_count(threads), progress, client, row_numbers, peaks), **arguments
        )

    def widened(self, arguments: Arguments) -> dict[str, Any]:
        """Arguments that have been read, as the formula takes them."""

        def is_data(key: str, x: object) -> bool:
            is_mask = key not in self.required and isinstance(x, np.ndarray) and x.dtype == bool
            return (key in self.operands or hasattr(x, "dtype")) and not is_mask

        with np.errstate(all="ignore"):  # a signalling NaN raises even in the widening
            return {key: np.asarray(x, np.float64) if is_data(key, x) else x for key, x in arguments.items()}

    def exact_result(self, arguments: Arguments) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.formula(**self.widened(arguments)))

    @property
    def description(self) -> str:
        meanings = "".join(f"\n- `{name}`: {option.meaning}" for name, option in self.options.items())
        return "\n".join(filter(None, (inspect.getdoc(self.formula), meanings)))

    def _named(self, function: Any, module: str, doc: str, more: Sequence[inspect.Parameter] = ()) -> Any:
        """`help` then shows the op's real parameters."""
        own = [item.replace(annotation=item.empty) for item in self._parameters.values()]
        function.__name__ = function.__qualname__ = self.name
        function.__module__, function.__signature__ = module, inspect.Signature([*own, *more])
        function.__doc__ = self.description + doc
        return function

    @cached_property
    def reference(self) -> Callable[..., Any]:
        """The public function of `tiletwin.reference`."""

        def evaluate(*operands: object, **keywords: object) -> Any:
            given = self.bind(operands, keywords)
            for key in keywords:
                raise TypeError(f"{self.name}() got an unexpected keyword argument {key!r}")
            try:
                return like_inputs(self.exact_result(self.read(given)), *given.values())
            except InputError:
                raise
            except (ValueError, IndexError) as error:
                raise InputError(f"The shapes do not fit: {error}") from None

        function: Callable[..., Any] = self._named(evaluate, "tiletwin.reference", "\n\nIn float64, with no device.")
        return function

    @cached_property
    def function(self) -> OpFunction:
        """The public function of `tiletwin`."""
        how = ("threads", "progress", *["client"] * self.spreads)

        def predict(*operands: object, device: DeviceLike, **keywords: Any) -> Any:
            given, running = self.bind(operands, keywords), {key: keywords.pop(key, None) for key in how}
            arguments = self.read(given)
            self.geometry(arguments)
            return like_inputs(self.run(lookup.device(device, **keywords), arguments, **running), *given.values())

        more = [inspect.Parameter("device", _KEYWORD), *(inspect.Parameter(key, _KEYWORD, default=None) for key in how)]
        more.append(inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD))
        client = " `client` is a Dask client to run on instead." * self.spreads
        function: OpFunction = self._named(predict, "tiletwin", CONTRACT.format(client=client), more)
        return function


class OpFunction(Protocol):
    def __call__(self, *operands: object, device: DeviceLike, **keywords: Any) -> Any: ...


def op(
    geometry: Callable[[Arguments], Geometry], compute: Callable[..., Array], *steps: Step, **more: Any
) -> Callable[[Callable[..., Any]], OpFunction]:
    """Declares an op by its formula, and gives the public function that predicts it. `more` are fields of `Op`."""

    def declare(formula: Callable[..., Any]) -> OpFunction:
        return catalogue.add(Op(formula, geometry, compute, frozenset(steps), **more)).function

    return declare

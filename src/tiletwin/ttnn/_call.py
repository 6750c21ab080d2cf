"""One call of the drop-in: the keywords that all share, the ops that it runs, and its label and count."""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.settings import join_pair, spell
from tiletwin._errors import InputError, NotModelledError
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import Site
from tiletwin._ops.catalogue import find_op
from tiletwin.ttnn._device import MeshDevice, standing_in
from tiletwin.ttnn._golden import GOLDEN
from tiletwin.ttnn._refusals import RefusedCallError, require
from tiletwin.ttnn._tensor import Tensor, stored
from tiletwin.ttnn._types import FULL_TILE, INTEGERS, DataType

__all__ = ["ApproximateWarning"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PACKAGE = os.path.dirname(__file__)
_PLACEMENT = frozenset({"memory_config", "queue_id", "cq_id", "sub_core_grids", "sub_device_id", "use_multicore"})
"""Keywords that change no bits, unless a function names them itself."""
_MOST_UNITS = 4096


class ApproximateWarning(UserWarning):
    """A result may differ from a card's. Within `emulate`, the report says so instead."""


@dataclass
class _Call:
    site: Site
    device: MeshDevice | None
    reasons: dict[str, None] = field(default_factory=dict)
    has_run: bool = False
    is_on_cpu: bool = False


_current: ContextVar[_Call] = ContextVar("call")


def label(reason: str) -> None:
    """The call in progress is approximate."""
    _current.get().reasons[reason] = None


class _Unit(Arithmetic):
    """One op with one call's settings, under those of the chip and the overrides."""

    def __init__(self, ledger: Ledger, site: Site, settings: Mapping[str, object]) -> None:
        chosen = ledger.device_at(site)
        self.is_on_cpu, chosen = chosen is None, chosen or ledger.device.replace(exact="all")
        imposed = {key: value for key, value in chosen.settings.items() if (key, value) != ("preset", "ttnn")}
        super().__init__(ledger, site, chosen.replace(**{**settings, **chosen.settings}))
        self.vectors = self.device  # each tensor has its own format
        imposed.pop("grid", None)
        self.imposed = spell(imposed)

    def ran(self, name: str, device: Device, arguments: dict[str, Any]) -> None:
        super().ran(name, device, arguments)
        if device.evidence.approximate:
            label(device.evidence.source)


def on_device(*operands: object) -> list[Tensor]:
    """The tensors among them, checked for arithmetic."""
    call, tensors = _current.get(), [x for x in operands if isinstance(x, Tensor)]
    require(tensors, f"ttnn.{call.site.op} takes ttnn tensors. Convert its operands with ttnn.from_torch.")
    for x in tensors:
        require(x.device(), f"ttnn.{call.site.op} needs its operands on the device. Use ttnn.to_device.")
        if x.dtype in INTEGERS:
            raise NotModelledError(f"ttnn.{call.site.op} is not modelled for {x.dtype.name}, nor for any integers.")
        if x.tile != FULL_TILE:
            label("only tiles of 32 by 32 are modelled")
    return tensors


def formats(first: Tensor, second: Tensor | None = None, out: DataType | None = None) -> dict[str, object]:
    """The settings for these operands and this result."""
    if out in INTEGERS:
        raise NotModelledError(f"ttnn.{_current.get().site.op} is not modelled for a result in integers.")
    return {
        "dtype": join_pair(first.dtype.value, (second or first).dtype.value),
        "out_dtype": (out or first.dtype).value,
    }


def run(op: str, settings: Mapping[str, object], *operands: Array | float | None, **options: Any) -> Array:
    """One of tiletwin's ops, as part of the call in progress. `settings` hold at least the `formats`."""
    call, definition = _current.get(), find_op(op)
    device, key = cast(MeshDevice, call.device), (op, *settings.items())
    if (unit := device._units.get((call.site, key))) is None:
        if len(device._units) >= _MOST_UNITS:
            device._units.clear()
        unit = device._units[call.site, key] = _Unit(device._ledger, call.site, settings)
    try:
        arguments = definition.read(definition.bind(operands, options))
        shape = definition.geometry(arguments).result_shape
    except InputError as error:
        raise RefusedCallError(f"ttnn.{call.site.op}: {error}") from None
    call.has_run, call.is_on_cpu = True, unit.is_on_cpu
    device._programs.add((key, *(x.shape for x in arguments.values() if isinstance(x, np.ndarray))))
    if 0 in shape:
        return np.zeros(shape, np.float32)
    result = unit.run(op, **arguments)
    if unit.imposed:
        label(f"it was made to run with {unit.imposed}")
        return stored(result, DataType(settings["out_dtype"]))
    return np.ascontiguousarray(result).reshape(shape)


def _caller() -> tuple[str, int]:
    """The module, function and line of the user's that made the call, and how far up the stack that is."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    module = os.path.basename(frame.f_code.co_filename).removesuffix(".py")
    return f"{module}.{frame.f_code.co_qualname.replace('<module>', 'main')}.{frame.f_lineno}", depth


def _count(call: _Call) -> None:
    if call.device is None or not (call.has_run or call.reasons):
        return
    ledger, op = call.device._ledger, call.site.op
    if call.is_on_cpu:
        ledger.on_cpu[op] += 1
        return
    ledger.on_device[op] += 1
    if call.reasons:
        ledger.approximate.add(op)
        ledger.why_approximate[op].update(call.reasons)
    else:
        ledger.exact_calls[op] += 1


def _write(result: Tensor, target: Tensor) -> Tensor:
    require(result._values.size == target._values.size, f"The result is {result.shape}, and its tensor {target.shape}.")
    values = result._values.reshape(target.shape)
    if result.dtype is not target.dtype:
        label("an output tensor of another dtype is not modelled")
        values = stored(values, target.dtype)
    target._values[...] = values
    target._holding = target._with(values, padding=result._holding.padding)._holding
    return target


def operation(function: _Function, name: str | None = None) -> _Function:
    """Makes a function that gives a tensor into a call of ttnn. A call within a call is part of the outer one.

    Each takes `memory_config`, `output_tensor` or `optional_output_tensor`, and the keywords of queues and cores.
    """
    name, own = name or function.__name__, inspect.signature(function).parameters
    takes_any = any(item.kind is item.VAR_KEYWORD for item in own.values())

    def finished(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        target = keywords.pop("output_tensor", None) or keywords.pop("optional_output_tensor", None)
        memory = keywords.get("memory_config")
        for key in keywords.keys() - own.keys():
            if key in _PLACEMENT or keywords[key] is None:
                del keywords[key]
            elif not takes_any:
                raise NotModelledError(f"{key} is not modelled for ttnn.{name}. Its arguments: {', '.join(own)}.")
        if target and "dtype" in own and own["dtype"].kind is inspect.Parameter.KEYWORD_ONLY:
            keywords["dtype"] = keywords.get("dtype") or target.dtype
        if target and "memory_config" in own:
            keywords["memory_config"] = target.memory_config()
        result: Tensor = function(*arguments, **keywords)
        if target:
            return _write(result, target)
        return result._with(result._values, memory=memory) if memory else result

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        if _current.get(None):
            return finished(arguments, keywords)
        given = [x for key, x in (*enumerate(arguments), *keywords.items()) if "output_tensor" not in str(key)]
        tensors = [x for item in given for x in (item if type(item) in (list, tuple) else [item]) if type(x) is Tensor]
        place, depth = _caller()
        made = _Call(Site(name, place), next(filter(None, map(Tensor.device, tensors)), None))
        token = _current.set(made)
        try:
            result = finished(arguments, keywords)
        finally:
            _current.reset(token)
        reasons = [f"{name}: {reason}" for reason in made.reasons]
        result.approximate = tuple(dict.fromkeys([*(reason for x in tensors for reason in x.approximate), *reasons]))
        _count(made)
        if reasons and not (made.device and made.device._ledger in standing_in):
            warnings.warn(f"ttnn.{'; '.join(reasons)}", ApproximateWarning, stacklevel=depth)
        return result

    call.__name__ = call.__qualname__ = name
    if name in GOLDEN:
        call.golden_function = GOLDEN[name]  # type: ignore[attr-defined]
    return cast(_Function, call)

"""`tiletwin.jax.emulate`: replaces the CPU's lowering of `dot_general`, which comes after every transformation."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src.interpreters.mlir import _platform_specific_lowerings
from jax.interpreters import mlir

from tiletwin._arrays import Array
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import NotModelledError
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import OverridesLike, Site
from tiletwin._models.report import RunReport
from tiletwin._models.run import FrontendRun
from tiletwin._ops.catalogue import resolve
from tiletwin.jax._dot import Contraction, operand_types, with_library
from tiletwin.jax._float_mode import FloatMode

_Lowering = Callable[..., Any]
_current = jax.make_user_context(None)
"""Part of the key of each of JAX's caches, so that code compiled outside a block is not reused inside it."""


class JaxRun(FrontendRun):
    """The products that ran within a `with` block. Make one with `tiletwin.jax.emulate`."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._mode = FloatMode()
        self._one_at_a_time = threading.Lock()  # XLA may run independent products on several threads

    def _take_over(self, stack: ExitStack) -> None:
        stack.enter_context(_current(self))

    @property
    def ops(self) -> dict[str, dict[str, int]]:
        """Counts by op name: under `device` each time that one ran, and under `cpu` each time that one was compiled."""
        return self.report().ops

    def report(self) -> RunReport:
        """The counts, the products that were left to the CPU and why, what was assumed, and the predicted time."""
        jax.block_until_ready(jax.live_arrays())
        return self._ledger.report()

    def _leave(self, op: str, reason: object) -> None:
        self._ledger.rejected[op].add(str(reason))
        self._ledger.on_cpu[op] += 1

    def _product(self, context: Any, dimension_numbers: Any, precision: Any) -> Callable[..., tuple[Array]]:
        """What XLA is to call. Whatever cannot be modelled is found now, while the CPU can still take it."""
        site, (result,) = Site("dot_general", str(context.name_stack).replace("/", ".")), context.avals_out
        types = operand_types(*(x.dtype for x in (*context.avals_in, result)))
        if (chip := self._ledger.device_at(site)) is None:
            raise NotModelledError("an override leaves it to the CPU")
        device = with_library(chip, precision)
        if types[0] == np.int8:
            device = device.replace(dtype="int8")
        resolve("matmul", *(np.zeros((1, 1), dtype) for dtype in types), device=device)
        unit, contraction = Arithmetic(self._ledger, site, device), Contraction(*dimension_numbers)

        def multiply(*operands: Array) -> tuple[Array]:
            with self._one_at_a_time, self._mode.applied(), np.errstate(all="ignore"):
                a, b = (
                    contraction.matrices(side, x).astype(types[side], copy=False) for side, x in enumerate(operands)
                )
                self._ledger.on_device[site.op] += 1
                return (unit.matmul(a, b).astype(result.dtype, order="C").reshape(result.shape),)

        return multiply

    def _dot_general(self, on_cpu: _Lowering, context: Any, *operands: Any, **options: Any) -> Any:
        if all(x.size for x in context.avals_in):
            try:
                multiply = self._product(context, options["dimension_numbers"], options["precision"])
            except NotModelledError as reason:
                self._leave("dot_general", reason)
            else:
                types = context.avals_in, context.avals_out
                how = {"has_side_effect": False, "returns_token": False}
                return mlir.emit_python_callback(context, multiply, None, operands, *types, **how)[0]
        return on_cpu(context, *operands, **options)

    def _convolution(self, on_cpu: _Lowering, *arguments: Any, **options: Any) -> Any:
        self._leave("conv_general_dilated", "convolutions are not modelled under JAX")
        return on_cpu(*arguments, **options)


def _intercept(primitive: Any, within_a_block: _Lowering) -> None:
    on_cpu = _platform_specific_lowerings["cpu"][primitive].rule

    def lower(*arguments: Any, **options: Any) -> Any:
        run = _current.value
        return within_a_block(run, on_cpu, *arguments, **options) if run else on_cpu(*arguments, **options)

    mlir.register_lowering(primitive, lower, platform="cpu", cacheable=False)  # each use has its own name


_intercept(lax.dot_general_p, JaxRun._dot_general)
_intercept(lax.conv_general_dilated_p, JaxRun._convolution)


def emulate(
    device: DeviceLike,
    *,
    overrides: OverridesLike = None,
    save: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    threads: int | None = None,
) -> JaxRun:
    """Within `with emulate(device) as run:`, each `dot_general` that this thread sends to JAX's CPU runs on the device.

    With a chip alone, `precision` and `preferred_element_type` decide as they do on that chip. With a `dtype`, every
    product takes that format. Convolutions, and products that are not modelled, stay on the CPU and are reported.

    `overrides` maps selectors, such as a `jax.named_scope`, to settings or to "cpu". The inputs of the products that
    `save` selects go to `save_to`. `threads` defaults to every core.
    """
    return JaxRun(Ledger(device, overrides, save, save_to, threads))

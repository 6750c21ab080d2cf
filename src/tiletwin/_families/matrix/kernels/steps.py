"""What a CUDA core computes, as stages that can each be made exact."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.counterfactuals import covers
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.ieee import OPERATIONS, arithmetic
from tiletwin._families.matrix.nans import with_nan
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP16, FP32, Format, find_format
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.execution import Execution
from tiletwin._ops.stages import is_observed, note, rounding
from tiletwin._recording import traced
from tiletwin._units.cuda import folds, maths
from tiletwin._units.cuda.chains import fits_chain, nan_word, run_chain, widened
from tiletwin._units.cuda.orders import Order

FORMATS = (FP32.name, BF16.name, FP16.name)
Link = tuple[str, str, Sequence[Array]]
"""A stage, its function, and the operands after the first."""


def _true_function(name: str) -> Callable[..., Array]:
    if name == "gelu_tanh":
        return partial(find_op("gelu").formula, approximate="tanh")
    return find_op({"mufu.ex2": "exp2", "mufu.rcp": "reciprocal"}.get(name, name)).formula


class CudaSteps:
    """A stage gives float32, or float64 if it is exact. Callers silence NumPy's warnings."""

    def __init__(self, execution: Execution) -> None:
        assert isinstance(execution.device, MatrixDevice)
        self.device, self.exact = execution.device, execution.device.exact
        if self.device.dtype not in FORMATS:
            raise NotModelledError(
                f"kernel={self.device.kernel} takes {', '.join(FORMATS)}, not dtype={self.device.dtype}."
            )
        self.format, self.out_format = find_format(self.device.dtype), find_format(self.device.out_dtype)

    def needed(self, setting: str) -> Any:
        if (value := getattr(self.device, setting)) is None:
            raise DeviceError(f"kernel={self.device.kernel} needs {setting}. Give it, or a preset that chooses it.")
        return value

    def is_exact(self, stage: str) -> bool:
        return self.exact is not None and covers(self.exact, stage)

    def precision(self, stage: str) -> type[np.floating]:
        return np.float64 if self.is_exact(stage) else np.float32

    def round(self, stage: str, x: Array, fmt: Format | None = None) -> Array:
        """To the tensors' format, unless another is given."""
        return rounding(self.exact, stage, x, partial(cast, fmt=fmt or self.format))

    def load(self, stage: str, x: Array) -> Array:
        """The result may be x itself."""
        if self.exact is None and x.dtype == self.format.storage:
            return note(stage, widened(x, self.format))
        mode, saturate = self.device.input_rounding or "nearest", bool(self.device.saturate)
        return rounding(self.exact, stage, x, lambda x: cast(x, self.format, mode, saturate))

    def constant(self, value: float) -> Array:
        return np.array([value], self.precision("input.constants"))

    def apply(self, stage: str, function: str, *operands: Array) -> Array:
        """One of `maths.FUNCTIONS`. Arithmetic rounds only its result, and the other functions take float32."""
        precision = self.precision(stage)
        if function in OPERATIONS:
            result = arithmetic(function, *operands, least=precision)
        elif precision is np.float64:
            result = _true_function(function)(*(x.astype(np.float64) for x in operands))
        else:
            result = maths.evaluate(function, *(x.astype(np.float32, copy=False) for x in operands))
        return note(stage, result.astype(precision, copy=False))

    @property
    def may_fuse(self) -> bool:
        """Whether stages may run in one pass: all round as usual, and nobody looks in between."""
        is_usual = not (self.device.saturate or self.device.output_rounding) and self.out_format.name in FORMATS
        return is_usual and self.exact is None and not is_observed()

    def chain(self, x: Array, *links: Link, ends: bool = False) -> Array:
        """Apply each in turn, and then `output` if the kernel ends here."""
        if self.may_fuse and fits_chain(x.shape):
            result = np.empty(x.shape, np.float32, like=traced(x))
            run_chain(result, x, [link[1:] for link in links], self.out_format if ends else None)
            return result
        for stage, function, operands in links:
            x = self.apply(stage, function, x, *operands)
        return self.output(x) if ends else x

    def fold(self, statistic: folds.Statistic, x: Array, order: Order, kept: int = 1) -> Array:
        return folds.fold(statistic, x.astype(self.precision("accumulate.sum"), copy=False), order, kept)

    def output(self, x: Array) -> Array:
        """x may be overwritten."""
        if self.is_exact("output"):
            return note("output", x.astype(np.float64))
        if self.out_format != FP32 or x.dtype != np.float32 or self.device.saturate:
            x = cast(x, self.out_format, self.device.output_rounding or "nearest", bool(self.device.saturate))
        return note("output", with_nan(x, nan_word(self.out_format)) if x.dtype == np.float32 else x)

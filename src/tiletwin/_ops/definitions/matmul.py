"""`tiletwin.matmul` and `tiletwin.prepare`."""

from typing import Annotated, Any

import numpy as np

from tiletwin._arrays import Array, as_array, like_inputs, require_size
from tiletwin._cluster import Client
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import DeviceError, InputError
from tiletwin._formats.blocks import spread
from tiletwin._ops import catalogue
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import family_of
from tiletwin._ops.geometry import Arguments, Dependence, Geometry
from tiletwin._ops.matmul.prepared import Prepared
from tiletwin._ops.matmul.product import multiply
from tiletwin._ops.matmul.scales import as_operand, scale_block
from tiletwin._ops.matmul.shapes import matmul_shapes
from tiletwin._ops.op import Op
from tiletwin._ops.options import array
from tiletwin._parallel import Progress, thread_count
from tiletwin._units.panels import SIDES

_ROWS_AT_ONCE = 512
"""Of the reference, because Ctrl-C cannot interrupt one long BLAS call."""


class MatmulGeometry(Geometry):
    """Each output depends on a row of a, a column of b and an element of c."""

    factors, scales = ("a", "b"), ("scale_a", "scale_b")

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self.shapes = shapes = matmul_shapes(arguments["a"].shape, arguments["b"].shape)
        self.result_shape, self.batch, self.rows, self.columns = shapes.result, shapes.batch, shapes.m, shapes.n
        self.depth = self.cost = shapes.k

    def inputs(self) -> dict[str, Dependence]:
        given, found = self.arguments, {}
        for side, name, scale_name, axes in zip(SIDES, self.factors, self.scales, ("mk", "kn"), strict=True):
            values, scales = as_operand(side, given[name], given.get(scale_name))
            found[name] = Dependence(values, axes)
            if scales is not None:
                found[scale_name] = Dependence(scales, axes, scale_block(self.depth, scales.shape[-1 - side]))
        if "c" in given:
            found["c"] = Dependence(self.shapes.stretched(given["c"], "c"), "mn")
        return found


def exact_product(a: Array, b: Array) -> Array:
    require_size((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]), "The result")
    if a.ndim < 2 or b.ndim < 2 or a.shape[-2] <= _ROWS_AT_ONCE:
        return np.asarray(a @ b)
    bands = range(0, a.shape[-2], _ROWS_AT_ONCE)
    return np.concatenate([a[..., row : row + _ROWS_AT_ONCE, :] @ b for row in bands], -2)


def _scaled(x: Array, scales: Array | None, axis: int) -> Array:
    if scales is None:
        return x
    axis = max(axis, -x.ndim)
    return np.asarray(x * spread(scales, scale_block(x.shape[axis], scales.shape[axis]), x.shape[axis], axis))


def _formula(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    scale_a: Annotated[Array | None, array("Block scales of a: (m, k / block).")] = None,
    scale_b: Annotated[Array | None, array("Block scales of b: (k / block, n).")] = None,
) -> Any:
    """`a @ b + c`."""
    return exact_product(_scaled(a, scale_a, -1), _scaled(b, scale_b, -2)) + (0 if c is None else c)


def _compute(
    execution: Execution,
    a: Array,
    b: Array | Prepared,
    c: Array | None = None,
    scale_a: Array | None = None,
    scale_b: Array | None = None,
) -> Array:
    return multiply(execution, a, b, c, (scale_a, scale_b))


def _with_scales(device: Device, given: Arguments) -> Device:
    named = zip(SIDES, MatmulGeometry.factors, MatmulGeometry.scales, strict=True)
    scaled = {side: as_operand(side, given[name], given[scales]) for side, name, scales in named if scales in given}
    return family_of(device).defaults.with_scales(device, scaled) if scaled else device


_formula.__name__ = "matmul"  # the public function takes more than an op's: a prepared b, and its device
_MATMUL = catalogue.add(
    Op(_formula, MatmulGeometry, _compute, frozenset({"product"}), refine=_with_scales, spreads=True)
)


def _device(device: DeviceLike | None, settings: dict[str, object]) -> Device:
    if device is None:
        raise DeviceError('Name a device, as in device="h100".')
    return lookup.device(device, **settings)


def prepare(
    b: object, device: DeviceLike, *, scale_b: object = None, threads: int | None = None, **settings: object
) -> Prepared:
    """Cast and lay out a right-hand operand once, to pass as `b` to many matmuls on the same device.

    A device without a `dtype` takes it from `b` alone. Later changes to `b` have no effect. `scale_b`, `threads` and
    `settings` are as for `matmul`.
    """
    given = _MATMUL.read({"b": b} if scale_b is None else {"b": b, "scale_b": scale_b})
    values, asked = given["b"], _device(device, settings)
    if not values.ndim:
        raise InputError("b needs at least one axis.")
    operand = as_operand(1, values, given.get("scale_b"))
    one_row = np.empty((1, operand.values.shape[-2]), values.dtype)
    return Prepared(values, operand, asked, _MATMUL.resolve(asked, given | {"a": one_row}), thread_count(threads))


def matmul(
    a: object,
    b: object,
    c: object = None,
    device: DeviceLike | None = None,
    *,
    scale_a: object = None,
    scale_b: object = None,
    threads: int | None = None,
    client: Client | None = None,
    progress: Progress | None = None,
    **settings: object,
) -> Any:
    """The bits that `device` gives for `a @ b`, accumulated onto `c`.

    Shapes follow `numpy.matmul`, and `c` broadcasts to the result. `b` may come from `prepare`. `scale_a` and `scale_b`
    are block scales, as values of shape (m, k / block) and (k / block, n). `settings` override the device's.
    `threads` defaults to every core, and `client` is a Dask client to run on instead. `progress` is called with the
    fraction done.

    The result is float32 (float64 for fp64, int32 for integers) and holds the device's exact values, with its own
    infinities, NaN and signs of zero. It is a torch tensor if an input is. Inputs are never modified.
    """
    optional = {"c": c, "scale_a": scale_a, "scale_b": scale_b}
    arguments: dict[str, Any] = {"a": as_array(a, "a"), "b": b if isinstance(b, Prepared) else as_array(b, "b")}
    arguments |= {name: as_array(value, name) for name, value in optional.items() if value is not None}
    matmul_shapes(arguments["a"].shape, arguments["b"].shape)
    if not isinstance(b, Prepared):
        chosen = _device(device, settings)
    elif scale_b is not None:
        raise InputError("A prepared b holds its scales already. Give scale_b to tiletwin.prepare.")
    elif (asked := _device(b._asked if device is None else device, settings)) not in (b._asked, b.device):
        raise DeviceError(f"b was prepared for {b.device}, not for {asked}. Prepare it again for that device.")
    else:
        chosen = b.device
    return like_inputs(_MATMUL.run(chosen, arguments, threads, progress, client), a, b, c)

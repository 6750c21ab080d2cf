"""`tiletwin.matmul` and `tiletwin.prepare`."""

import math
from typing import Any

import numpy as np

from tiletwin._arrays import Array, as_array, like_inputs
from tiletwin._cluster import Client
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import DeviceError, InputError, NotModelledError
from tiletwin._families.matrix.device import MatrixDevice, resolved
from tiletwin._families.tensix import defaults as tensix_defaults
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._families.tensix.presets.ttnn import MatmulShape
from tiletwin._formats.catalogue import format_of
from tiletwin._formats.tile_formats import TILE
from tiletwin._ops.matmul.distribute import multiply_on_cluster
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._ops.matmul.engines import engine_of
from tiletwin._ops.matmul.scales import as_operand, with_scale_settings
from tiletwin._ops.matmul.shapes import Shape, Shapes, matmul_shapes
from tiletwin._ops.matmul.tiling import is_small, multiply_all, multiply_small, pack_b
from tiletwin._parallel import Progress, ceil_div, thread_count
from tiletwin._units.panels import Packed, Side


class Prepared:
    """A right-hand operand that has been cast and laid out for one device. Make one with `tiletwin.prepare`."""

    def __init__(self, shape: Shape, device: Device, asked: Device, packed: Packed) -> None:
        self.shape = shape
        self.device = device
        """The device, with the formats that the operand was cast for."""
        self._asked, self._packed = asked, packed
        self._engine = engine_of(device) if len(shape) == 2 and device.settings.get("preset") != "ttnn" else None

    def _after(self, a: Array, threads: int) -> Array:
        """`matmul(a, self)` for a caller that has checked the shapes. A few rows skip the planning."""
        if self._engine and a.ndim == 2 and is_small(a, self.shape[1]):
            left = self._engine.admit(0, Matrices(a[None]))
            return multiply_small(self._engine, left, self._packed, self.shape[1]).reshape(len(a), -1)
        return np.asarray(matmul(a, self, threads=threads))

    def __repr__(self) -> str:
        return f"<tiletwin.Prepared {self.shape} for {self.device}>"


def _resolved(device: Device, operands: dict[Side, Matrices], shapes: Shapes | None) -> Device:
    own = [format_of(operand.values.dtype) for operand in operands.values()]
    if isinstance(device, MatrixDevice):
        return resolved(with_scale_settings(device, operands), (own[0], own[-1]))
    if not isinstance(device, TensixDevice):
        raise NotModelledError(f"Only the timing of {device.name} is modelled, not its arithmetic.")
    if any(operand.scales is not None for operand in operands.values()):
        raise NotModelledError("Tensix takes no block scales. Its block formats are bfp8_b and bfp4_b.")
    in_tiles = None
    if shapes and device.preset == "ttnn":
        only_b_is_batched = shapes.batches > 1 and math.prod(operands[0].values.shape[:-2]) == 1
        m, k, n = (ceil_div(x, TILE) for x in (shapes.m, shapes.k, shapes.n))
        in_tiles = MatmulShape(m, k, n, only_b_is_batched)
    return tensix_defaults.resolved(device, "matmul", (own[0], own[-1]), in_tiles)


def _device(device: DeviceLike | None, settings: dict[str, object]) -> Device:
    if device is None:
        raise DeviceError('Name a device, as in device="h100".')
    return lookup.device(device, **settings)


def _device_for(b: Prepared, a: Matrices, shapes: Shapes, asked: Device) -> Device:
    if asked not in (b._asked, b.device):
        raise DeviceError(f"b was prepared for {b.device}, not for {asked}. Prepare it again for that device.")
    if getattr(asked, "preset", None) == "ttnn":  # its schedule depends on a's shape
        chosen = _resolved(asked.replace(dtype=b.device.settings["dtype"]), {0: a}, shapes)
        if engine_of(chosen).packed_type(1, a) != b._packed.values.dtype:
            raise DeviceError("With preset=ttnn, a prepared Float32 weight needs fp32_dest_acc_en to be set.")
        return chosen
    return b.device if a.scales is None else _resolved(b.device, {0: a}, shapes)


def resolve_matmul(
    a: object, b: object, c: object = None, *, device: Device, scale_a: object = None, scale_b: object = None
) -> Device:
    left, right = as_array(a, "a"), as_array(b, "b")
    shapes = matmul_shapes(left.shape, right.shape)
    return _resolved(device, {0: as_operand(0, left, scale_a), 1: as_operand(1, right, scale_b)}, shapes)


def _one_batch_axis(b: Matrices) -> Matrices:
    return b.map(lambda x: x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]))


def prepare(
    b: object, device: DeviceLike, *, scale_b: object = None, threads: int | None = None, **settings: object
) -> Prepared:
    """Cast and lay out a right-hand operand once, to pass as `b` to many matmuls on the same device.

    A device without a `dtype` takes it from `b` alone. Later changes to `b` have no effect.
    """
    values = as_array(b, "b")
    if not values.ndim:
        raise InputError("b needs at least one axis.")
    operand = as_operand(1, values, scale_b)
    asked = _device(device, settings)
    chosen = _resolved(asked, {1: operand}, None)
    engine = engine_of(chosen)
    packed = pack_b(engine, _one_batch_axis(engine.admit(1, operand)), thread_count(threads))
    return Prepared(values.shape, chosen, asked, packed)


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

    Shapes follow `numpy.matmul`, and `c` broadcasts to the result. `b` may come from `prepare`. Block scales
    are values of shape (m, k / block) and (k / block, n). Other keywords override the device's settings.
    `client` is a Dask client to run on instead of local threads, and `progress` is called with the fraction done.

    The result is float32 (float64 for fp64) and holds the device's exact values, with its own infinities,
    NaN and signs of zero. It is a torch tensor if an input is. Inputs are never modified.
    """
    left = as_array(a, "a")
    right = b if isinstance(b, Prepared) else as_array(b, "b")
    shapes = matmul_shapes(left.shape, right.shape)
    first = as_operand(0, left, scale_a)
    second: Matrices | Packed
    if isinstance(right, Prepared):
        if scale_b is not None:
            raise InputError("A prepared b holds its scales already. Give scale_b to tiletwin.prepare.")
        asked = _device(right._asked if device is None else device, settings)
        chosen, second = _device_for(right, first, shapes, asked), right._packed
    else:
        second = as_operand(1, right, scale_b)
        chosen = _resolved(_device(device, settings), {0: first, 1: second}, shapes)
    engine = engine_of(chosen)
    if isinstance(second, Matrices):
        second = _one_batch_axis(engine.admit(1, second))
    start = None if c is None else shapes.fold_c(as_array(c, "c"))
    first = engine.admit(0, first).map(shapes.fold_rows)
    if client is None:
        result = multiply_all(engine, first, second, start, shapes.n, thread_count(threads), progress)
    else:
        result = multiply_on_cluster(chosen, first, second, start, shapes.n, client, progress)
    return like_inputs(shapes.unfold(result), a, b, c)

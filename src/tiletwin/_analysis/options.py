"""The settings that `tune` chooses among, and what each costs."""

from tiletwin._analysis.problem import Problem
from tiletwin._analysis.variants import Change, crossed, each, variants
from tiletwin._devices.base import Device
from tiletwin._devices.settings import split_pair
from tiletwin._errors import NotModelledError
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, element_format, fitting_modes
from tiletwin._families.tensix.defaults import ACCUMULATED, FUNCTIONS, POOLS
from tiletwin._families.tensix.device import FIDELITIES, TensixDevice
from tiletwin._formats.tile_formats import TILE, find_tile_format, tile_bytes
from tiletwin._timing.estimate import Estimate, estimate

_EITHER = (False, True)
_TENSIX_PAIRS = ("bfp4_b", "bfp8_b/bfp4_b", "bf16/bfp4_b", "bfp8_b", "bf16/bfp8_b", "bf16", "fp32")
_LONG_BLOCK = 8


def _tensix(problem: Problem, device: TensixDevice) -> list[Change]:
    name = problem.op.name
    destinations: list[Change] = [{"fp32_dest_acc_en": wide, "out_dtype": "bf16"} for wide in _EITHER]
    axes = [[*destinations, {"fp32_dest_acc_en": True, "out_dtype": "fp32"}]]
    if name not in (*FUNCTIONS, "add", "sub", "row_max", "column_max"):
        axes.append(each("math_fidelity", FIDELITIES))
    if name not in (*ACCUMULATED, *POOLS):
        axes.append(each("math_approx_mode", _EITHER[::-1]))
    if name != "matmul":
        return crossed(each("dtype", ("bfp8_b", "bf16", "fp32")), *axes)
    # ttnn always cuts K into blocks, so only its own schedules can be written as ttnn code.
    schedules = each("packer_l1_acc", _EITHER[::-1])
    if problem.depth > _LONG_BLOCK * TILE and -(-problem.depth // TILE) % _LONG_BLOCK == 0:
        schedules.append({"packer_l1_acc": True, "in0_block_w": _LONG_BLOCK})
    return crossed([{"preset": "ttnn"}], each("dtype", _TENSIX_PAIRS), *axes, schedules)


def _gpu(problem: Problem, device: MatrixDevice) -> list[Change]:
    modes = fitting_modes(MatrixDevice(device.name, device._chip))
    plain = [
        fmt.name for mode in modes if not mode.scale for fmt in mode.inputs if fmt.name not in ("e3m2", "e2m3", "e2m1")
    ]
    if problem.kind != "matmul":
        return each("dtype", (name for name in ("bf16", "fp16", "fp32") if name in (*plain, "fp32")))
    scaled = ["mxfp4", "nvfp4", "mxfp8"] * any(mode.scale for mode in modes)
    changes = []
    for name in dict.fromkeys([*scaled, *plain, *[TF32X3] * ("tf32" in plain)]):
        if name in ("bf16", "fp16"):
            extras = [*each("out_dtype", (name, "fp32")), {"accumulate": "fp16"}]
        elif element_format(name).storage.itemsize == 1:
            extras = crossed(
                each("out_dtype", ("bf16", "fp32")), each("promote_every", (None,) if name in scaled else (None, 128))
            )
        else:
            extras = [{}]
        changes += crossed([{"dtype": name}], extras)
    return changes


def candidates(problem: Problem, device: Device) -> list[Device]:
    """The settings that the user has made stay as they are."""
    assert isinstance(device, TensixDevice | MatrixDevice)
    changes = _tensix(problem, device) if isinstance(device, TensixDevice) else _gpu(problem, device)
    fixed = device.settings
    found = list(variants(problem, device, (change | fixed for change in changes)))
    return found or [problem.resolve(device)]


def price(problem: Problem, device: Device) -> Estimate | None:
    """A batch is priced as one product with all its rows."""
    batches, rows, columns = problem.shape
    try:
        return estimate(problem.op.name, m=batches * rows, k=problem.depth, n=columns, device=device)
    except NotModelledError:
        return None


def effort(device: Device) -> float:
    """A rough order for settings that have no cost model: bytes for each value, times passes of the unit."""
    settings = device.settings
    names = (*split_pair(str(settings["dtype"])), str(settings["out_dtype"]))
    if not isinstance(device, TensixDevice):
        sizes = [0.5 if fmt.name == "e2m1" else fmt.storage.itemsize for fmt in map(element_format, names)]
        passes = {TF32X3: 3, "fp32": 4}.get(names[0], 1) * (1.1 if "promote_every" in settings else 1)
    else:
        sizes = [tile_bytes(find_tile_format(name)) / TILE**2 for name in names]
        passes = (FIDELITIES.index(str(device.math_fidelity)) + 1) * (1.2 if device.fp32_dest_acc_en else 1)
        passes *= 0.8 if device.math_approx_mode else 1
    return float((sizes[0] + sizes[1] + sizes[2] / 4) * passes)

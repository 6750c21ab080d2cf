"""What `diagnose` searches on these chips, and how far rounding there can go."""

from tiletwin._devices.scaling import UNSCALED, fp8_pair
from tiletwin._devices.settings import crossed, each
from tiletwin._families.matrix.device import MatrixDevice, fitting_modes
from tiletwin._families.matrix.kernels.suspects import launches, noise_of_weights
from tiletwin._families.matrix.modes import SWITCHES
from tiletwin._families.matrix.schedule_suspects import schedules
from tiletwin._formats.catalogue import E4M3, E5M2, UNIT_FORMATS, Format, find_format
from tiletwin._formats.scaling import BLOCK, BY_BLOCKS, SCALE_RULES, SCALINGS
from tiletwin._formats.tile_formats import TileFormat
from tiletwin._ops.family import Suspects
from tiletwin._ops.op_call import OpCall

NARROW_OUTPUTS: tuple[TileFormat, ...] = (E5M2, E4M3)
HAS_INFINITIES = True
TRACEABLE: tuple[str, ...] = ("dtype", "input_rounding", "output_rounding", *UNSCALED)
OF_ONE_CHIP = ("instruction", *SWITCHES)

_NEW_FORMAT = dict.fromkeys(("accumulate", "instruction", "input_rounding")) | UNSCALED
_OTHER_CASTS = [
    *crossed([{"dtype": "tf32"}], each("input_rounding", ("nearest", "nearest_away"))),
    {"dtype": "tf32x3", "unstaged": True},
]
_LONGEST_SCALE_BLOCK = 32


def suspects(call: OpCall, device: MatrixDevice) -> Suspects:
    inputs = [*each("input_rounding", ("nearest", "truncate", "nearest_away")), {"saturate": not device.saturate}]
    inputs.append({"output_rounding": None if device.output_rounding else "truncate"})
    if device.scale_dtype is None:
        formats = each("dtype", ("tf32", "tf32x3", "bf16", "fp16", "fp32"))
        inputs += [*crossed([_NEW_FORMAT], formats), *crossed([_NEW_FORMAT], _OTHER_CASTS)]
    if fp8_pair(device.dtype):
        inputs += [UNSCALED, *crossed(each("scaling", SCALINGS), each("scale_rule", SCALE_RULES))]
    if not call.geometry.factors:
        return Suspects(inputs, [{}], launches(call, device))
    modes = fitting_modes(device.replace(accumulate=None, instruction=None, **dict.fromkeys(SWITCHES)))
    distinct = {
        (mode.rule, min(mode.k, mode.rule.block), mode.accumulate, mode.scale): mode for mode in reversed(modes)
    }
    units = [
        {
            "instruction": f"{x.instruction}.k{x.k}",
            "accumulate": x.accumulate.name,
            **dict.fromkeys(SWITCHES),
            **x.switches,
        }
        for x in distinct.values()
        if x.c_format == x.accumulate and (x.scale is None) == (device.scale_dtype is None)
    ]
    return Suspects(inputs, units, schedules(call, device, min(mode.k for mode in modes)))


def accumulator(device: MatrixDevice) -> Format:
    return find_format(device.accumulate or "fp32", UNIT_FORMATS)


def least_noise(call: OpCall, device: MatrixDevice) -> float:
    return noise_of_weights(call, device)


def inseparable(device: MatrixDevice) -> int:
    if device.scaling in BY_BLOCKS:
        return BLOCK
    return _LONGEST_SCALE_BLOCK if device.scale_dtype else 1

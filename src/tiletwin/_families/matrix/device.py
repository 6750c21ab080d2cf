"""The settings of a chip with a list of instructions, and the mode that those select."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tiletwin._devices.card import GpuCard
from tiletwin._devices.counterfactuals import read_stages
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import preset_setting
from tiletwin._devices.settings import Setting, count, flag, join_pair, pair_of, setting, spell, split_pair, word
from tiletwin._errors import DeviceError, NotModelledError, unknown
from tiletwin._families.matrix.kernel_settings import KernelSettings
from tiletwin._families.matrix.mnemonics import parse_instruction
from tiletwin._families.matrix.modes import SWITCHES, MatrixChip, Mode, Pair
from tiletwin._families.matrix.scaling_settings import ScalingSettings
from tiletwin._families.matrix.schedule_settings import SCHEDULE, ScheduleSettings
from tiletwin._families.matrix.shader_cores import FMA, core_modes
from tiletwin._formats.blocks import BLOCK_FORMATS
from tiletwin._formats.catalogue import (
    FP64,
    INT32,
    INTEGER_FORMATS,
    SCALE_FORMATS,
    TF32,
    UNIT_FORMATS,
    Format,
    Rounding,
    find_format,
    find_rounding,
    is_format,
    spelling,
)
from tiletwin._formats.scaling import usual_rule

TF32X3 = "tf32x3"
MOST_LANES = 4096
_FOR_FLOATS = ("input_rounding", "output_rounding", "saturate", "c_after_sum", *SCHEDULE)


def _operand_format(value: object) -> str:
    name = spelling(value).replace("3xtf32", TF32X3)
    if name in BLOCK_FORMATS:
        return next(first for first, fmt in BLOCK_FORMATS.items() if fmt == BLOCK_FORMATS[name])
    if name == "fp8":
        raise DeviceError("fp8 is ambiguous. Choices: e4m3 or e5m2, and on CDNA3 e4m3fnuz or e5m2fnuz.")
    if is_format(name, INTEGER_FORMATS):
        return find_format(name, INTEGER_FORMATS).name
    if not is_format(name) and name != TF32X3:
        choices = [*map(str, UNIT_FORMATS), TF32X3, *BLOCK_FORMATS]
        raise DeviceError(unknown("format", value, choices))
    return name if name == TF32X3 else find_format(name).name


def _format(value: object) -> str:
    return find_format(value).name


def _sum_format(value: object) -> str:
    return INT32.name if is_format(value, (INT32,)) else _format(value)


def _lanes(value: object) -> int:
    if (lanes := count(value)).bit_count() > 1 or lanes > MOST_LANES:
        raise DeviceError(f"Expected a power of two up to {MOST_LANES}, not {lanes}.")
    return lanes


def element_format(operand_format: str) -> Format:
    """The format in which the unit receives an operand."""
    if operand_format in BLOCK_FORMATS:
        return BLOCK_FORMATS[operand_format].element
    return TF32 if operand_format == TF32X3 else find_format(operand_format, UNIT_FORMATS)


@dataclass(frozen=True, repr=False)
class MatrixDevice(ScalingSettings, KernelSettings, ScheduleSettings):
    _family = "matrix"
    _chip: MatrixChip
    preset: str | None = setting(*preset_setting(_family))
    kernel: str | None = setting(word, "A library's own kernel for the op, in place of tiletwin's plain steps.")
    dtype: str | None = setting(pair_of(_operand_format), "The operands' format, or a pair such as e4m3/e5m2.")
    accumulate: str | None = setting(_sum_format, "The accumulator's format.")
    instruction: str | None = setting(str, "A family such as wgmma, a whole mnemonic, or fma for ordinary cores.")
    c_dtype: str | None = setting(_format, "The format of c, where it differs from the accumulator's.")
    scale_dtype: str | None = setting(
        lambda value: find_format(value, SCALE_FORMATS).name, "The block scales' format: ue8m0 or ue4m3."
    )
    scale_block: int | None = setting(count, "Elements that share a scale.")
    input_rounding: Rounding | None = setting(
        find_rounding, "How inputs are cast: nearest, nearest_away, truncate (tf32's default), down, up or odd."
    )
    saturate: bool | None = setting(flag, "Clamp casts to the largest finite value.")
    clamp: bool | None = setting(SWITCHES["clamp"], "Integer sums saturate rather than wrap.")
    ebf16: bool | None = setting(SWITCHES["ebf16"], "Arm's FPCR.EBF: bf16 sums round to nearest rather than to odd.")
    schedule: str | None = setting(SWITCHES["schedule"], "How a TPU v6e's compiler runs 256 products: wide or dual.")
    wave_size: int | None = setting(
        SWITCHES["wave_size"], "32 or 64, which orders K on RDNA4. The default is in order."
    )
    sum_lanes: int | None = setting(
        _lanes, "A vector op's sum: this many lanes take items in turn, and are then halved."
    )
    out_dtype: str | None = setting(_sum_format, "The format that the result is rounded to.")
    output_rounding: Rounding | None = setting(find_rounding, "How it is rounded, if not to nearest.")
    exact: str | None = setting(read_stages, "Rounding stages to switch off, such as function+output, or all.")

    @property
    def _card(self) -> GpuCard | None:
        own = self._chip.product(self.name)
        gfx = next((x.name for x in (own, *self._chip.catalogue) if x.name.startswith("gfx")), None)
        if not own.capability or not (gfx or self._chip.vendor == "NVIDIA"):
            return None
        name = own.also[0] if own.also else (own.stands_for or own.name).upper()
        return GpuCard(f"{self._chip.vendor} {name}", own.capability, gfx, own.sms, own.threads_per_sm)

    @property
    def _cuda_threads(self) -> int | None:
        card = self._chip.product(self.name)
        return (self._chip.vendor == "NVIDIA" and (card.sms or 0) * (card.threads_per_sm or 0)) or None

    def _unit_evidence(self) -> Evidence:
        mode = mode_of(self)
        return mode.evidence_for(_inputs(self) or mode.pairs[0])

    def _schedule_evidence(self) -> Evidence | None:
        if self.scaling:
            return self._scaling_evidence(self.scale_rule or usual_rule(self.scaling))
        schedules = {
            "split_k": self.split_k not in (None, 1),
            **{key: getattr(self, key) for key in ("promote_every", "short_first", "k_lanes", "c_after_sum")},
            TF32X3: self.dtype == TF32X3,
        }
        named = " and ".join(name for name, is_used in schedules.items() if is_used)
        return Evidence("document", f"{named} as libraries describe it") if named else None

    def _check(self) -> None:
        if self.instruction is not None:
            instruction = parse_instruction(self.instruction)
            object.__setattr__(self, "instruction", str(instruction))
            self._adopt(instruction.implied, "the instruction")
        operands = split_pair(self.dtype) if self.dtype else ()
        for block in filter(None, map(BLOCK_FORMATS.get, operands)):
            self._adopt({"scale_dtype": block.scale.name, "scale_block": block.block}, "dtype")
        if operands and self.dtype != TF32X3 and TF32X3 in operands:
            raise NotModelledError(f"{TF32X3} splits both operands, so it cannot be one of a pair.")
        self._check_schedule()
        self._check_scaling(self._chip)
        if self.scale_dtype and (self.k_lanes or self.short_first or (self.split_step or 64) % 64):
            raise NotModelledError("Block scales take no k_lanes or short_first, and a split_step of whole 64s.")
        if self.dtype == "fp32" and not self.promote_every:
            return  # every GPU runs the vector ops in fp32, so only a matmul can object
        modes = fitting_modes(self)
        if is_integer(self):
            for key in (key for key, value in self.settings.items() if value and key in _FOR_FLOATS):
                raise NotModelledError(f"An integer mode takes no {key}. Its sums saturate with clamp=true.")
            if self.out_dtype not in (None, INT32.name):
                raise NotModelledError(f"An integer mode gives int32, not {self.out_dtype}.")
        if self.dtype and self.promote_every:
            if modes[0].accumulate == FP64:
                raise NotModelledError("promote_every moves sums into fp32, so it does not apply to fp64.")
            if all(self.promote_every % mode.k for mode in modes):
                raise DeviceError(
                    f"promote_every must be a multiple of the instruction's k, {modes[0].k}, not {self.promote_every}."
                )

    def _adopt(self, implied: dict[str, Setting], origin: str) -> None:
        for key, value in implied.items():
            given = getattr(self, key)
            if key == "dtype" and given:
                given = join_pair(*map(element_format, split_pair(given)))
            elif key == "accumulate" and given == implied.get("c_dtype"):
                given = None  # where c and d differ, either may be called the accumulator
            if given is None:
                object.__setattr__(self, key, value)
            elif given != value:
                raise DeviceError(f"{key} is {given}, but {origin} has {value}.")


def _inputs(device: MatrixDevice) -> Pair | None:
    if device.dtype is None:
        return None
    a, b = split_pair(device.dtype)
    return element_format(a), element_format(b)


def addend_format(device: MatrixDevice) -> Format:
    """Of what an epilogue adds. PyTorch's bias is a tensor of the operands' type."""
    own = ("fp64", "bf16", "fp16") if device.preset == "pytorch" else ("fp64",)
    return find_format(device.dtype if device.dtype in own else "fp32")


def has_unit_for(device: MatrixDevice, fmt: Format) -> bool:
    return any(fmt in mode.inputs for mode in device._chip.modes)


@functools.lru_cache(maxsize=4096)
def fitting_modes(device: MatrixDevice) -> tuple[Mode, ...]:
    """The chip's modes that agree with every setting made, or an error that names the one that fails."""
    modes, inputs = device._chip.modes, _inputs(device)
    is_wide = device.dtype in ("fp32", "fp64") and not has_unit_for(device, element_format(device.dtype))
    if is_wide or (device.instruction or "").startswith(FMA):
        modes += core_modes(device._chip)
    met: list[str] = []

    def narrow(key: str, wanted: object, offers: Callable[[Mode], Iterable[object]]) -> None:
        nonlocal modes
        if wanted is None:
            return
        fitting = tuple(mode for mode in modes if str(wanted) in map(str, offers(mode)))
        if not fitting:
            offered = dict.fromkeys(str(x) for mode in modes for x in offers(mode) if x is not None)
            plain = [name for name in offered if "/" not in name]
            choices = plain if "/" not in str(wanted) else [name for name in offered if "/" in name][:20] or plain
            context = f" with {', '.join(met)}" if met else ""
            hint = f"Choices: {', '.join(choices)}." if choices else "It takes no block scales." * ("scale" in key)
            raise NotModelledError(f"{device.name}{context} has no {spell({key: wanted})}. {hint}".strip())
        modes = fitting
        met.append(f"{key}={wanted}")

    narrow("dtype", inputs and join_pair(*inputs), lambda mode: (join_pair(*pair) for pair in mode.pairs))
    if device.instruction:
        instruction = parse_instruction(device.instruction)
        narrow("instruction", instruction.family, lambda mode: [mode.instruction])
        narrow("k", instruction.k, lambda mode: [mode.k])
    narrow("accumulate", device.accumulate, lambda mode: [mode.accumulate])
    if device.out_dtype == INT32.name:
        narrow("out_dtype", device.out_dtype, lambda mode: [mode.accumulate])
    for key in SWITCHES:
        narrow(key, getattr(device, key), operator.methodcaller("switch_values", key))
    narrow("c_dtype", device.c_dtype, lambda mode: [mode.c_format])
    narrow("scale_dtype", device.scale_dtype, lambda mode: [mode.scale])
    narrow("scale_block", device.scale_block, lambda mode: [mode.scale_block])
    return modes


def is_integer(device: MatrixDevice) -> bool:
    """Whether its settings leave only integer modes."""
    return device.dtype != "fp32" and all(mode.accumulate.is_integer for mode in fitting_modes(device))


def mode_of(device: MatrixDevice) -> Mode:
    """The preferred mode. An instruction that takes scales is chosen only when it is asked for."""
    return min(
        fitting_modes(device),
        key=lambda mode: (mode.scale is not None, (device.promote_every or 0) % mode.k != 0),
    )

"""Tenstorrent's devices and their settings, in tt-metal's own spelling where it has one."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from tiletwin._devices.base import Chip, Device
from tiletwin._devices.counterfactuals import read_stages
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import preset_setting
from tiletwin._devices.request import Steps
from tiletwin._devices.settings import count, flag, one_of, pair_of, setting, some_of, split_pair, word
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._formats.catalogue import BF16, FP16, FP32
from tiletwin._formats.tile_formats import BFP4_B, BFP8_B, TILE, find_tile_format

FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
NO_BFP_ADDITION = "The packer cannot add in a bfp format. Choices for partial_dtype: bf16, fp32."
_LONGEST_CHUNK = 8192
TTSIM = Evidence("simulator", "ttsim 1.10.0")


@dataclass(frozen=True)
class TensixChip(Chip):
    grid: tuple[int, int]
    """Columns and rows of the cores that compute, on a card as it is sold."""
    largest_grid: tuple[int, int]
    """Of the whole die."""


def _grid(value: object) -> str:
    sides = value if isinstance(value, tuple | list) else word(value).split("x")
    if len(sides) != 2:
        raise DeviceError(f"Expected columns by rows, such as 8x9, not {value!r}.")
    return "x".join(str(count(side)) for side in sides)


class Counterfactual(NamedTuple):
    meaning: str
    on_card: bool


WHAT_IFS = {
    "round_before_pack": Counterfactual("Round Dst to nearest Tf32 before packing to a Float32 buffer", True),
    "gamma_times_column": Counterfactual("Multiply gamma by the column first", True),
    "fold_gamma": Counterfactual("Fold gamma away, into the next layer's weights", True),
    "fp32_unpack": Counterfactual("An unpacker that keeps all of Float32", False),
    "wrong_rsqrt": Counterfactual("An rsqrt that is wrong by 1e-3 on purpose", False),
    "srca_10_bits": Counterfactual("A multiplier that sees ten fraction bits of SrcA instead of nine", False),
    "srcb_9_bits": Counterfactual("A multiplier that sees nine fraction bits of SrcB instead of ten", False),
}


def multiplies(steps: Steps) -> bool:
    """Whether an op uses the multiplier, so that fidelity matters."""
    return bool(steps & {"product", "mul", "row_sum", "column_sum"})


def _what_ifs(value: object) -> str:
    return some_of(value, "change", list(WHAT_IFS))


def grid_sides(grid: str) -> tuple[int, int]:
    columns, rows = map(int, grid.split("x"))
    return columns, rows


def _whole_tiles(value: object) -> int:
    if (size := count(value)) % TILE or size > _LONGEST_CHUNK:
        raise DeviceError(f"Expected a multiple of {TILE} up to {_LONGEST_CHUNK}, not {value!r}.")
    return size


def _format(value: object) -> str:
    return find_tile_format(value).name


def _packed_format(value: object) -> str:
    return find_tile_format(value, (BF16, FP32, FP16, BFP8_B, BFP4_B)).name


def _buffer_format(value: object) -> str:
    return find_tile_format(value, (BF16, FP32)).name


@dataclass(frozen=True, repr=False)
class TensixDevice(Device):
    _family = "tensix"
    _chip: TensixChip
    preset: str | None = setting(*preset_setting(_family))
    kernel: str | None = setting(word, "A library's own kernel for the op, in place of tiletwin's plain steps.")
    grid: str | None = setting(_grid, "The cores that compute, as columns by rows, such as 8x9.")
    core_grid: str | None = setting(_grid, "The cores that a matmul is told to use, which changes ttnn's choices.")
    dtype: str | None = setting(pair_of(_format), "The operands' format, or a pair such as bf16/bfp8_b.")
    math_fidelity: str | None = setting(one_of(*FIDELITIES), "LoFi, HiFi2, HiFi3 or HiFi4 (the default).")
    fp32_dest_acc_en: bool | None = setting(flag, "An fp32 Dst. The default is true only for Float32 inputs.")
    math_approx_mode: bool | None = setting(flag, "Use the SFPU's approximate functions.")
    fast_and_approximate_mode: bool | None = setting(flag, "ttnn's argument to its elementwise ops and reductions.")
    in0_block_w: int | None = setting(count, "Spill matmul's partial sums after this many tiles of K.")
    partial_dtype: str | None = setting(_packed_format, "The format of spilled partial sums.")
    packer_l1_acc: bool | None = setting(flag, "The packer adds partial sums in memory.")
    spill_last_block: bool | None = setting(flag, "With packer_l1_acc, the last block is added in memory too.")
    c_after_sum: bool | None = setting(flag, "matmul's c is added to the stored sum, rather than starting it in Dst.")
    fuse_activation: bool | None = setting(flag, "linear's activation runs on Dst, and not on the stored result.")
    numeric_stable: bool | None = setting(flag, "ttnn's softmax subtracts the maximum. The default is true.")
    reduce_slices: int | None = setting(count, "The slices of a tall matrix that ttnn sums apart.")
    reduce_columns: int | None = setting(count, "The last axis's length, where ttnn sums over the last two.")
    q_chunk_size: int | None = setting(_whole_tiles, "The queries that ttnn's attention takes at a time.")
    k_chunk_size: int | None = setting(_whole_tiles, "The keys that ttnn's attention takes at a time.")
    exp_approx_mode: bool | None = setting(flag, "Which exponentials ttnn's attention uses.")
    mask_padding: str | None = setting(one_of("zero", "hidden"), "What pads the last tile of attention's mask.")
    bfp8_pack_precise: bool | None = setting(flag, "The packer rounds to a bfp format once instead of twice.")
    buffer_dtype: str | None = setting(_buffer_format, "The format of every intermediate buffer: bf16 or fp32.")
    map_dtype: str | None = setting(_buffer_format, "The buffer of a reduce program's map.")
    column_dtype: str | None = setting(_buffer_format, "The buffer of a pass's result.")
    chain_dtype: str | None = setting(_buffer_format, "The buffer between the steps of the chain.")
    constant_dtype: str | None = setting(_buffer_format, "The buffer of the scaler and the eps tile.")
    weight_dtype: str | None = setting(_format, "The format of gamma, beta, a bias or a mask.")
    row_sum: str | None = setting(one_of("mvmul", "gapool"), "The row sum: mvmul (the default) or the older gapool.")
    renormalisation_fault: bool | None = setting(flag, "Wormhole's erratum for a sum of -1 in the last place.")
    reciprocal: str | None = setting(one_of("ttnn", "herrera"), "Whose reciprocal the SFPU runs.")
    unpack_to_dest: bool | None = setting(flag, "Float32 goes straight to Dst for functions and reloads.")
    swap_operands: bool | None = setting(flag, "The kernel computes b.T @ a.T, or b * a, which swaps SrcA and SrcB.")
    input_rounding: str | None = setting(
        one_of("nearest", "truncate"), "The host's cast. With nearest, Float32 is rounded before the unpacker cuts it."
    )
    out_dtype: str | None = setting(_packed_format, "The format that the result is packed to.")
    exact: str | None = setting(read_stages, "Rounding stages to switch off, such as function+output, or all.")
    what_if: str | None = setting(_what_ifs, "Changes to the kernel or the chip, joined by +.")

    @property
    def _cores(self) -> tuple[int, int]:
        """Columns and rows."""
        return self._chip.grid if self.grid is None else grid_sides(self.grid)

    @property
    def _reorders_chain(self) -> bool:
        return "gamma" in (self.what_if or "")

    def _is_counterfactual(self) -> bool:
        has_other_erratum = self.renormalisation_fault not in (None, self.architecture == "wormhole")
        changes = self.what_if.split("+") if self.what_if else ()
        return bool(self.exact) or has_other_erratum or not all(WHAT_IFS[name].on_card for name in changes)

    def _unit_evidence(self) -> Evidence:
        return TTSIM

    def _require_blocks(self) -> None:
        if self.partial_dtype and not self.in0_block_w:
            raise DeviceError("partial_dtype is the format of spilled sums, so it needs in0_block_w.")

    def _check(self) -> None:
        if any(map(operator.gt, self._cores, self._chip.largest_grid)):
            raise DeviceError(f"grid is {self.grid}, but the chip has only {_grid(self._chip.largest_grid)} cores.")
        operands = split_pair(self.dtype) if self.dtype else ()
        if "fp16" in operands and self.dtype != "fp16":
            raise NotModelledError("On Tensix, fp16 pairs only with fp16. The other formats mix freely.")
        if not self.preset:  # which may yet choose the blocks
            self._require_blocks()
        if self.packer_l1_acc and self.partial_dtype in ("bfp8_b", "bfp4_b") and self.preset != "ttnn":
            raise NotModelledError(NO_BFP_ADDITION)

"""The settings that scale fp8 operands to fit, as training and serving libraries do."""

from dataclasses import dataclass

from tiletwin._devices.base import Device
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.scaling import fp8_pair
from tiletwin._devices.settings import one_of, setting, spell
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._families.matrix.modes import MatrixChip
from tiletwin._families.matrix.schedule_settings import SCHEDULE
from tiletwin._formats.catalogue import Format
from tiletwin._formats.scaling import BLOCK, BY_BLOCKS, FP8, SCALE_RULES, SCALINGS

ONLY_LINEAR = "scaling is for matmul and linear, as in the libraries"
_SOURCES = {"torchao": "torchao 0.18", "power_of_two": "torchao 0.18 and Transformer Engine", "deepgemm": "DeepGEMM"}


def fp8_formats(chip: MatrixChip) -> list[Format]:
    """Those that the chip's plain instructions take, the finest first."""
    return [fmt for fmt in FP8 if any(fmt in mode.inputs and not mode.scale for mode in chip.modes)]


@dataclass(frozen=True, repr=False)
class ScalingSettings(Device):
    scaling: str | None = setting(
        one_of(*SCALINGS),
        "fp8 operands are scaled to fit by tensor, row, block (1 x 128 by 128 x 128) or block_1d (1 x 128 by 128 x 1).",
    )
    scale_rule: str | None = setting(
        one_of(*SCALE_RULES), "How scaling finds a scale: torchao, deepgemm (the default for blocks) or power_of_two."
    )

    def _check_scaling(self, chip: MatrixChip) -> None:
        if not self.scaling:
            if self.scale_rule:
                raise DeviceError("scale_rule describes scaling's scales, so it needs scaling.")
            return
        made, offered = self.settings, fp8_formats(chip)
        if not offered:
            raise NotModelledError(f"scaling is for fp8 operands, and {self.name} has no fp8 instruction.")
        if "dtype" in made and not fp8_pair(made["dtype"]):
            choices = ", ".join(map(str, offered))
            raise NotModelledError(f"scaling is for fp8 operands, not {made['dtype']}. Choices: {choices}.")
        # Sums of scaled operands are huge until they are scaled back, so nothing narrower than fp32 may hold them.
        only: dict[str, object] = dict.fromkeys(("scale_dtype", "scale_block", "c_dtype", "split_merge"))
        only |= {"accumulate": "fp32", "partial_dtype": "fp32", "preset": "pytorch"}
        if self.scaling in BY_BLOCKS:
            only |= dict.fromkeys(SCHEDULE) | {"promote_every": BLOCK}
        for key, allowed in only.items():
            if (made.get(key) or allowed) != allowed:
                raise NotModelledError(f"scaling={self.scaling} is not modelled with {spell({key: made[key]})}.")

    def _scaling_evidence(self, rule: str) -> Evidence:
        source = f"scales as in the source of {_SOURCES[rule]}"
        if self.scaling in BY_BLOCKS and self.architecture not in ("ada", "hopper"):
            return Evidence("document", f"{source}, applied as on Hopper; this chip's kernels differ", approximate=True)
        assumed = {
            "tensor": (),
            "row": ("the row's scale is applied before the column's, which a transposed launch would swap",),
        }.get(str(self.scaling), ("each block of 128 joins the total as fma(sum, scale_a * scale_b, total)",))
        return Evidence("document", source, assumed=assumed)

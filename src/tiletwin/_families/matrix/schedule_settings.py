"""The settings that say in which order a matmul takes K, and the flags by which PyTorch restricts that."""

from dataclasses import dataclass

from tiletwin._devices.base import Device
from tiletwin._devices.settings import count, flag, one_of, setting
from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import find_format

SCHEDULE = (
    *("promote_every", "split_k", "partial_dtype", "split_merge", "split_step", "short_first"),
    *("k_lanes", "lane_run", "lane_merge", "unstaged"),
)
"""With none of these, K runs in order through one accumulator."""
_NEEDS = {
    **dict.fromkeys(("partial_dtype", "split_merge", "split_step"), "split_k"),
    **dict.fromkeys(("lane_run", "lane_merge"), "k_lanes"),
}
_LONGEST_STEP = 1024


def _step(value: object) -> int:
    if (number := count(value)) > _LONGEST_STEP:
        raise DeviceError(f"Expected a number from 1 to {_LONGEST_STEP}, not {number}.")
    return number


@dataclass(frozen=True, repr=False)
class ScheduleSettings(Device):
    promote_every: int | None = setting(count, "Move the accumulator into an fp32 sum after this many products.")
    split_k: int | None = setting(count, "Cut K into this many slices, and add their results in order.")
    partial_dtype: str | None = setting(
        lambda value: find_format(value).name, "The format in which split_k's sums are stored."
    )
    split_merge: str | None = setting(
        one_of("partials", "running", "carried"),
        "What split_k stores: each slice's sum (partials), the total so far (running), or one accumulator (carried).",
    )
    split_step: int | None = setting(
        count, "split_k's slices are multiples of this. The default is the instruction's k."
    )
    short_first: int | None = setting(_step, "K goes in steps of this length, and a short step comes first.")
    k_lanes: int | None = setting(_step, "This many accumulators share K, and are added at the end.")
    lane_run: int | None = setting(_step, "k_lanes take runs of this length in turn. The default is one run each.")
    lane_merge: str | None = setting(one_of("order", "halving"), "How k_lanes are added: in order, or by halving.")
    unstaged: bool | None = setting(flag, "tf32x3 keeps one accumulator through K, where CUTLASS sums each tile apart.")
    c_after_sum: bool | None = setting(flag, "c joins the finished sum, as in an epilogue, rather than starting it.")
    allow_tf32: bool | None = setting(flag, "For preset=pytorch: float32 products may use TF32.")
    allow_fp16_accumulation: bool | None = setting(flag, "For preset=pytorch: fp16 products are summed in fp16.")
    allow_bf16_reduced_precision_reduction: bool | None = setting(
        flag, "For preset=pytorch: a split K may be merged in bf16. The default is true."
    )
    allow_fp16_reduced_precision_reduction: bool | None = setting(
        flag, "For preset=pytorch: a split K may be merged in fp16. The default is true."
    )
    use_fast_accum: bool | None = setting(flag, "For preset=pytorch: an fp8 accumulator is never promoted.")
    matmul_precision: str | None = setting(one_of("default", "high", "highest"), "For preset=jax: a dot's precision.")

    def _check_schedule(self) -> None:
        for key, needed in _NEEDS.items():
            if getattr(self, key) and not getattr(self, needed):
                raise DeviceError(f"{key} describes {needed}'s partial sums, so it needs {needed}.")
        if self.lane_merge == "halving" and (self.k_lanes or 1).bit_count() > 1:
            raise DeviceError(f"lane_merge=halving needs a power of two of k_lanes, not {self.k_lanes}.")

"""The NVIDIA cards that have been timed, and how a device's settings bear on a GEMM."""

import functools
from typing import NamedTuple

from tiletwin._devices.settings import flag, one_of, split_pair, word
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.defaults import resolved
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, element_format, mode_of
from tiletwin._formats.catalogue import FP32, find_format, is_format, spelling
from tiletwin._timing.gpu_gemm import GEMM_8, GEMM_16, GEMM_32, GemmShape
from tiletwin._timing.keywords import Keywords
from tiletwin._timing.model import CostModel, Job

TIMERS = ("aiconfigurator", "vidur", "llmcompass", "deepbench", "neusight")
CUDA_CORES = "fp32"


class GpuCard(NamedTuple):
    name: str
    sms: int
    hertz: float
    """The clock behind the rated peak."""
    dram_bytes_per_second: float
    fma_per_sm: dict[str, float]
    """A cycle, by format."""
    timer: str


_V100 = GpuCard("v100", 80, 1.53e9, 900e9, {"16-bit": 512, "fp32": 64}, "deepbench")
_A100 = GpuCard("a100", 108, 1.41e9, 2039e9, {"16-bit": 1024, "tf32": 512, "fp64": 64, "fp32": 64}, "aiconfigurator")
_H100_RATES = {"16-bit": 2048.0, "fp8": 4096, "tf32": 1024, "fp64": 128, "fp32": 128}
_H100 = GpuCard("h100", 132, 1.83e9, 3350e9, _H100_RATES, "aiconfigurator")
_H200 = _H100._replace(name="h200", dram_bytes_per_second=4800e9)
CARDS = {
    **dict.fromkeys(("v100", "volta", "sm70"), _V100),
    **dict.fromkeys(("a100", "ampere", "sm80"), _A100),
    **dict.fromkeys(("h100", "hopper", "sm90"), _H100),
    "h200": _H200,
}


class _Arithmetic(NamedTuple):
    model: CostModel
    dtype: str
    in_bytes: int
    out_bytes: int
    fma_per_sm: float
    traits: tuple[str, ...]
    notes: tuple[str, ...] = ()


@functools.lru_cache(maxsize=4096)
def _tensor_cores(device: MatrixDevice) -> _Arithmetic:
    card, full = CARDS[device.name], resolved(device)
    assert full.dtype
    element = element_format(split_pair(full.dtype)[0])
    size = element.storage.itemsize
    kind = {1: "fp8", 2: "16-bit"}.get(size, element.name)
    out_bytes = find_format(device.out_dtype).storage.itemsize if device.out_dtype else max(size, 2)

    traits = [f"{TF32X3 if full.dtype == TF32X3 else kind} operands"]
    traits += [name for name in ("split_k", "promote_every") if getattr(device, name)]
    notes = ["The time includes quantising a from 16 bits, as the timed library does."] * (kind == "fp8")
    if full.accumulate == "fp16":
        traits.append("an fp16 accumulator")
    if (
        mode_of(full).instruction
        != mode_of(resolved(MatrixDevice(device.name, device._chip, dtype=full.dtype))).instruction
    ):
        traits.append(f"{full.instruction}, which is priced as the native instruction")
    if size <= 2 and out_bytes != 2:
        notes.append(f"The timed GEMMs wrote 16-bit results. {device.out_dtype} is priced by its bytes.")
    rate = card.fma_per_sm[kind] / (3 if full.dtype == TF32X3 else 1)
    model = GEMM_8 if kind == "fp8" else GEMM_16
    return _Arithmetic(model, full.dtype, size, out_bytes, rate, tuple(traits), tuple(notes))


def _transposed(value: object) -> bool:
    """BLAS writes N or T."""
    return word(value) == "t" if word(value) in ("n", "t") else flag(value)


_timer = one_of(*TIMERS)


def job(device: MatrixDevice, keywords: Keywords) -> Job:
    card = CARDS.get(device.name)
    if card is None:
        raise NotModelledError(f"No timings of {device.name} are known. NVIDIA choices: v100, a100, h100, h200.")
    # Two formats of the timed libraries are not settings of a tensor core: plain fp32, and "fp8" of either kind.
    dtype = keywords.left.get("dtype")
    if spelling(dtype) in ("fp8", "f8"):
        keywords.left["dtype"] = "e4m3"
    if is_format(dtype) and find_format(dtype) == FP32:
        del keywords.left["dtype"]
        if any(key != "dtype" for key in device.settings):
            raise InputError(f"dtype=fp32 runs on the CUDA cores, so it cannot go with the settings of {device}.")
        unit = _Arithmetic(GEMM_32, CUDA_CORES, 4, 4, card.fma_per_sm[CUDA_CORES], ())
    else:
        device = keywords.applied_to(device)
        unit = _tensor_cores(device)

    m, k, n = keywords.need("m"), keywords.need("k"), keywords.need("n")
    trans_a, trans_b = keywords.take(_transposed, "trans_a"), keywords.take(_transposed, "trans_b")
    usual = "neusight" if unit.model is GEMM_32 and card is not _V100 else card.timer
    timer = keywords.take(_timer, "timer") or usual

    traits = unit.traits + ("trans_a",) * bool(trans_a) + ("trans_b",) * bool(trans_b)
    if k * unit.in_bytes % 16 or n * unit.out_bytes % 16:
        traits += ("rows that are not a multiple of 16 bytes",)
    promotion = 1 / (card.fma_per_sm[CUDA_CORES] * device.promote_every) if device.promote_every else 0
    numbers = (
        *(m, k, n, unit.in_bytes, unit.out_bytes, card.sms, unit.fma_per_sm, card.dram_bytes_per_second / card.hertz),
        *(device.split_k or 0, promotion, unit.model is GEMM_8, bool(trans_a)),
    )
    settings: dict[str, object] = {"dtype": unit.dtype, "timer": timer}
    shape = GemmShape._make(map(float, numbers))
    return Job(card.name, unit.model, timer, shape, card.hertz, {"m": m, "k": k, "n": n}, traits, settings, unit.notes)

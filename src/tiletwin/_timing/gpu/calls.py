"""Reads a call on a GPU, and the device's settings that bear on it, into a job."""

import functools
from typing import NamedTuple

from tiletwin._devices.settings import flag, one_of, split_pair, word
from tiletwin._errors import InputError, NotModelledError
from tiletwin._families.matrix.defaults import resolved
from tiletwin._families.matrix.device import TF32X3, MatrixDevice, element_format, mode_of
from tiletwin._formats.catalogue import FP32, find_format, is_format, spelling
from tiletwin._formats.scaling import BY_BLOCKS
from tiletwin._timing import vector
from tiletwin._timing.calibration import shipped
from tiletwin._timing.gpu import attention
from tiletwin._timing.gpu.gemm import GEMM_4, GEMM_8, GEMM_16, GEMM_32, GemmShape
from tiletwin._timing.gpu.sheets import TIMED, RatedCard, card_of, product_card
from tiletwin._timing.keywords import Keywords, extent
from tiletwin._timing.model import CostModel, Job

GRAPH_TIMER = "aiconfigurator"
CUDA_CORES = "fp32"
_ORDINARY_CORES = "fma"
FP8_BLOCKS = "fp8 in blocks"
_FP8_NAMES = ("fp8", "f8", "fp8block", "fp8_block")
_timer = one_of(GRAPH_TIMER, "vidur", "llmcompass", "deepbench", "neusight")
_cache = one_of("cold", "warm")


class GemmArithmetic(NamedTuple):
    model: CostModel
    dtype: str
    kind: str
    """The format under which a data sheet gives its rate."""
    in_bytes: float
    out_bytes: int
    traits: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@functools.cache
def _stand_in(like: str, model: CostModel) -> RatedCard:
    found = product_card(next(name for name in (like, *TIMED) if shipped().has(name, model)))
    assert found
    return found


@functools.lru_cache(maxsize=4096)
def _tensor_cores(device: MatrixDevice) -> GemmArithmetic:
    full = resolved(device)
    assert full.dtype
    elements = [element_format(name) for name in split_pair(full.dtype)]
    widest = max(elements, key=lambda element: element.storage.itemsize)
    size: float = widest.storage.itemsize
    out_bytes = element_format(device.out_dtype).storage.itemsize if device.out_dtype else max(int(size), 2)
    model, kind = (GEMM_8, "fp8") if size == 1 and "int" not in widest.name else (GEMM_16, widest.name)
    if full.scale_block and all(element.name == "e2m1" for element in elements):
        model, kind, size = GEMM_4, "fp4", 0.5
    if str(full.instruction).startswith(_ORDINARY_CORES) and kind != "fp64":
        model, kind = GEMM_32, CUDA_CORES
    size += 1 / full.scale_block if full.scale_block else 0

    traits = [f"{TF32X3 if full.dtype == TF32X3 else '16-bit' if size == 2 else kind} operands"]
    traits += [name for name in ("split_k", "promote_every") if getattr(device, name)]
    traits += [f"scales for blocks of {full.scale_block}"] * bool(full.scale_block)
    traits += [FP8_BLOCKS] * (device.scaling in BY_BLOCKS)
    notes = ["The time includes quantising a from 16 bits, as the timed library does."] * (model in (GEMM_8, GEMM_4))
    if full.accumulate == "fp16":
        traits.append("an fp16 accumulator")
    native = resolved(MatrixDevice(device.name, device._chip, dtype=full.dtype))
    if device.instruction and mode_of(full).instruction != mode_of(native).instruction:
        traits.append(f"{full.instruction}, which is priced as the native instruction")
    if size <= 2 and out_bytes != 2:
        notes.append(f"The timed GEMMs wrote 16-bit results. {device.out_dtype} is priced by its bytes.")
    return GemmArithmetic(model, full.dtype, kind, size, out_bytes, tuple(traits), tuple(notes))


def read_arithmetic(device: MatrixDevice, keywords: Keywords) -> tuple[MatrixDevice, GemmArithmetic]:
    """Two formats of the timed libraries are not settings of a tensor core: plain fp32, and "fp8" of either kind."""
    given = keywords.left.get("dtype")
    name = spelling(given) if given else ""
    if (is_format(given) and find_format(given) == FP32) if given else device.dtype == CUDA_CORES:
        keywords.left.pop("dtype", None)
        if device.scale_block or not (device.instruction or _ORDINARY_CORES).startswith(_ORDINARY_CORES):
            raise InputError(f"dtype=fp32 runs on the CUDA cores, so it cannot go with the settings of {device}.")
        return device, GemmArithmetic(GEMM_32, CUDA_CORES, CUDA_CORES, 4, 4, ("split_k",) * bool(device.split_k))
    if name in _FP8_NAMES:
        offered = {fmt.name for mode in device._chip.modes for fmt in mode.inputs}
        keywords.left["dtype"] = "e4m3fnuz" if "e4m3fnuz" in offered else "e4m3"
    device = keywords.applied_to(device)
    unit = _tensor_cores(device)
    return device, unit._replace(traits=(*unit.traits, FP8_BLOCKS)) if "block" in name else unit


def _transposed(value: object) -> bool:
    """BLAS writes N or T."""
    return word(value) == "t" if word(value) in ("n", "t") else flag(value)


def matmul_job(device: MatrixDevice, keywords: Keywords) -> Job:
    card = card_of(device)
    device, unit = read_arithmetic(device, keywords)
    rate, timed = card.rate(unit.kind) / (3 if unit.dtype == TF32X3 else 1), _stand_in(card.like, unit.model)
    m, k, n = keywords.need("m"), keywords.need("k"), keywords.need("n")
    batch, cache = keywords.take(extent, "batch") or 1, keywords.take(_cache, "cache")
    trans_a, trans_b = keywords.take(_transposed, "trans_a"), keywords.take(_transposed, "trans_b")
    usual = "deepbench" if timed.name == "v100" else "neusight" if unit.model is GEMM_32 else GRAPH_TIMER
    timer = keywords.take(_timer, "timer") or usual

    traits = unit.traits + ("trans_a",) * bool(trans_a) + ("trans_b",) * bool(trans_b)
    if unit.model in (GEMM_16, GEMM_32) and (k * unit.in_bytes % 16 or n * unit.out_bytes % 16):
        traits += ("rows that are not a multiple of 16 bytes",)
    promotion = 1 / (card.rate(CUDA_CORES) * device.promote_every) if device.promote_every else 0
    numbers = (
        *(m, k, n, unit.in_bytes, unit.out_bytes, card.sms, rate, card.dram_per_cycle, device.split_k or 0, promotion),
        *(unit.model in (GEMM_8, GEMM_4), bool(trans_a), batch, card.l2_bytes * (cache != "cold"), cache != "warm"),
        card.power_beside(timed, unit.kind),
    )
    extents = {"m": m, "k": k, "n": n, **({"batch": batch} if batch > 1 else {})}
    settings: dict[str, object] = {"dtype": unit.dtype, "timer": timer, **({"cache": cache} if cache else {})}
    shape, notes = GemmShape._make(map(float, numbers)), card.notes + unit.notes
    return Job(card.name, unit.model, timer, shape, card.hertz, extents, traits, settings, notes, stand_in=timed.name)


def vector_job(device: MatrixDevice, keywords: Keywords) -> Job:
    card, call = card_of(device), vector.read_call(keywords)
    device = keywords.applied_to(device)
    if device.scale_block:
        raise NotModelledError(f"Block scales exist only in matmul. Choose a plain format instead of {device.dtype}.")
    dtype = split_pair(device.dtype or "bf16")[0]
    in_bytes, out_bytes = (element_format(name).storage.itemsize for name in (dtype, device.out_dtype or dtype))
    shape = vector.StreamShape(call.moved(in_bytes, out_bytes), card.dram_per_cycle)
    timer, traits = keywords.take(_timer, "timer") or GRAPH_TIMER, (f"{call.op} in {8 * in_bytes} bits",)
    settings: dict[str, object] = {"dtype": dtype, "timer": timer}
    stand_in = _stand_in(card.like, call.model).name
    return Job(
        card.name, call.model, timer, shape, card.hertz, call.extents, traits, settings, card.notes, stand_in=stand_in
    )


def cache_format(value: object) -> str:
    name = "fp8" if spelling(value) in _FP8_NAMES else find_format(value).name
    return one_of("bf16", "fp16", "fp8")("fp8" if name.startswith(("e4m3", "e5m2")) else name)


def attention_job(device: MatrixDevice, keywords: Keywords) -> Job:
    card = card_of(device)
    unit = read_arithmetic(device, keywords)[1]
    if unit.in_bytes != 2:
        raise NotModelledError(f"Attention is priced in bf16 and fp16, not {unit.dtype}. cache_dtype may be fp8.")
    batch, heads = keywords.take(extent, "batch") or 1, keywords.need("heads")
    kv_heads, head_dim = keywords.take(extent, "kv_heads") or heads, keywords.need("head_dim")
    queries = keywords.need("queries")
    keys, window = keywords.take(extent, "keys") or queries, keywords.take(extent, "window")
    causal = keywords.take(flag, "causal") is not False
    cached_as = keywords.take(cache_format, "cache_dtype") or unit.dtype
    if heads % kv_heads:
        raise InputError(f"heads must be a multiple of kv_heads, and {heads} is not one of {kv_heads}.")
    if causal and queries > keys:
        raise InputError(f"Causal attention needs a key for each query, but has {keys} for {queries}.")
    if window and not causal:
        raise NotModelledError("A window is priced only with causal attention.")

    timed, seen = _stand_in(card.like, attention.PREFILL), min(keys, queries - 1 + (window or keys))
    shape = attention.AttentionShape(
        *(batch, heads, kv_heads, head_dim, queries, seen, attention.mean_keys(queries, seen, causal, window)),
        cache_bytes=1 if cached_as == "fp8" else 2,
        sms=card.sms,
        fma_per_sm=card.rate(unit.kind) * min(1, card.power_beside(timed, unit.kind)),
        dram_per_cycle=card.dram_per_cycle,
        l2_bytes=card.l2_bytes,
    )
    model = attention.kernel_for(timed.name, shape)
    traits = (
        *["no causal mask"] * (not causal and queries > 1),
        *["a window"] * (window is not None and window < keys and queries > 1),
        *["several queries over a longer cache"] * (1 < queries < keys),
        *["an fp8 cache"] * (cached_as == "fp8"),
    )
    extents = dict(zip(shape._fields, (batch, heads, kv_heads, head_dim, queries, seen), strict=False))
    settings: dict[str, object] = {"dtype": unit.dtype, "cache_dtype": cached_as, "causal": causal}
    timer = keywords.take(_timer, "timer") or GRAPH_TIMER
    return Job(card.name, model, timer, shape, card.hertz, extents, traits, settings, card.notes, stand_in=timed.name)

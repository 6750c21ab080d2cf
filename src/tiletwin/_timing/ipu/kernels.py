"""The IPU21 kernels by name, and how a call of one is read."""

import functools
import re
from typing import NamedTuple

from tiletwin._devices.settings import one_of, word
from tiletwin._errors import DeviceError, InputError, NotModelledError, unknown
from tiletwin._families.ipu.device import IpuDevice
from tiletwin._formats.catalogue import find_format, is_format
from tiletwin._timing.calibration import read_revision
from tiletwin._timing.ipu import arithmetic, movement
from tiletwin._timing.ipu.tile import HERTZ, TENSOR_BYTES, TileShape
from tiletwin._timing.keywords import Keywords, extent
from tiletwin._timing.model import CostModel, Job

CARD = "ipu21"
_TO_FP8 = "f16_to_f8"
_ITEM_BYTES = {"f8": 1, "f16": 2, _TO_FP8: 2, "f32": 4, "u8": 1, "u16": 2, "u32": 4, "u64": 8}
_OFFSET = re.compile(r"pointers offset by (\d{1,4}) bytes?")
_GAP = (
    "With several rows of varied inputs, softmax has run about 20% over its instruction count, and 9 to 15% over "
    "this model. The cause is not known, so no multiplier is applied."
)


class IpuKernel(NamedTuple):
    models: dict[str, CostModel]
    """By format. The first is the default."""
    variants: tuple[tuple[str, ...], ...] = ()
    """Groups of words, one of each at most. The first of a group is its default."""
    extents: tuple[str, ...] = ()
    """Besides rows and cols."""


def _any_size(model: CostModel) -> dict[str, CostModel]:
    return dict.fromkeys(("u64", "u32", "u16", "u8", "f32", "f16", "f8"), model)


_GEMM = IpuKernel(dict.fromkeys(("f16", "f8"), arithmetic.GEMM), (("interleaved", "standard"),), ("k",))
_FP8_LAYOUTS = (("linear", "packed"),)
_PADDED = ("matrices", "padded_rows", "padded_cols")
KERNELS = {
    "gemm": _GEMM,
    "gemm_packed_out": _GEMM,
    "gelu": IpuKernel({"f16": arithmetic.GELU, _TO_FP8: arithmetic.GELU_TO_FP8}, _FP8_LAYOUTS, ("padded_cols",)),
    "bias_gelu": IpuKernel(
        {"f16": arithmetic.BIAS_GELU, _TO_FP8: arithmetic.BIAS_GELU_TO_FP8}, _FP8_LAYOUTS, ("padded_cols",)
    ),
    "reduce_add": IpuKernel({"f16": arithmetic.REDUCE}, (), ("parts",)),
    "add": IpuKernel({"f16": arithmetic.ADD}, (("dense", "repeated"),)),
    "layernorm": IpuKernel({"f16": arithmetic.LAYERNORM, _TO_FP8: arithmetic.LAYERNORM_TO_FP8}, _FP8_LAYOUTS),
    "add_layernorm": IpuKernel({"f16": arithmetic.ADD_LAYERNORM}),
    "moments": IpuKernel({"f16": arithmetic.MOMENTS}),
    "add_moments": IpuKernel({"f16": arithmetic.ADD_MOMENTS}),
    "apply": IpuKernel({"f16": arithmetic.APPLY}, (), ("parts",)),
    "softmax": IpuKernel({"f16": arithmetic.SOFTMAX}, (("whole", "split"),), ("padded_cols",)),
    "cast": IpuKernel(
        {_TO_FP8: movement.CAST},
        (("linear", "amp_left"), ("disjoint", "shifted", "shared"), ("standard", "interleaved")),
        ("chunks",),
    ),
    "pack": IpuKernel(dict.fromkeys(("f16", "f8"), movement.PACK), (("amp_left", "coefficient"),), _PADDED),
    "unpack": IpuKernel({"f16": movement.UNPACK}, (("transposed",),), _PADDED),
    "fill": IpuKernel(_any_size(movement.FILL), (("zero",),)),
    "copy": IpuKernel(_any_size(movement.COPY), (("dense", "strided"),)),
}
ALIASES = {"matmul": "gemm", "reduce": "reduce_add", "layer_norm": "layernorm"}
_inputs, _alignment = one_of("constant", "varied"), one_of("2", "4", "8")


def read_dtype(value: object) -> str:
    name = word(value)
    if is_format(value):
        fmt = find_format(value)
        name = "f8" if fmt.name.startswith(("e4m3", "e5m2")) else fmt.name
    return name.replace("fp", "f")


@functools.lru_cache(maxsize=256)
def _variant(name: str, text: str) -> tuple[frozenset[str], int]:
    """A word from each of the kernel's groups, and the pointers' alignment."""
    offset = int(match[1]) if (match := _OFFSET.search(text)) else 8
    if offset % 2:
        raise DeviceError(f"Pointers must be aligned to 2 bytes, so they cannot be offset by {offset}.")
    words = set(re.findall(r"[^\s;,/]+", _OFFSET.sub("", text).replace("-", "_")))
    groups = KERNELS[name].variants
    for stray in sorted(words.difference(*groups)):
        choices = [*(choice for group in groups for choice in group), "pointers offset by N bytes"]
        raise DeviceError(unknown(f"{name} variant", stray, choices))
    for group in groups:
        if len(chosen := sorted(words.intersection(group))) > 1:
            raise DeviceError(f"{' and '.join(chosen)} exclude each other.")
        words.update(chosen or group[:1])
    if name == "gemm_packed_out":
        words.add("packed")
    return frozenset(words), min(offset & -offset or 8, 8)


def _paths(model: CostModel, s: TileShape) -> list[str]:
    """The loops that the shape itself selects."""
    if model is arithmetic.ADD:
        return [f"the {arithmetic.add_path(s)[0]} loop"]
    if model is arithmetic.BIAS_GELU:
        return ["the quad loop" if arithmetic.in_quads(s) else "the block loop"]
    if model is movement.UNPACK:
        return ["guards" if movement.guards(s) else "no guards"]
    if model is movement.PACK and s.cols * s.item_bytes % arithmetic.PANEL_ROW_BYTES:
        return ["a tail panel"]
    if model is movement.COPY:
        return [f"{8 * movement.copy_word(s)}-bit words"]
    return []


def _find(name: str, dtype: str | None, device: IpuDevice) -> tuple[str, CostModel]:
    models = KERNELS[name].models
    if dtype is None:
        dtype = read_dtype(device.dtype) if device.dtype else next(iter(models))
        if dtype not in models and _TO_FP8 in models:
            dtype = _TO_FP8
    if dtype not in models:
        raise NotModelledError(f"{name} on {CARD} has no dtype={dtype}. Choices: {', '.join(models)}.")
    return dtype, models[dtype]


def _shape(name: str, dtype: str, keywords: Keywords) -> tuple[TileShape, dict[str, int]]:
    variant, alignment = keywords.take(lambda text: _variant(name, word(text)), "variant") or _variant(name, "")
    alignment = int(keywords.take(lambda value: _alignment(extent(value)), "alignment") or alignment)
    if KERNELS[name] is _GEMM:
        extents = {"rows": keywords.need("rows", "m"), "cols": keywords.need("cols", "n"), "k": keywords.need("k")}
    else:
        rows = keywords.take(extent, *(("rows", "blocks") if name == "reduce_add" else ("rows",)))
        extents = {"rows": rows or 1, "cols": keywords.need("cols")}
        for key in KERNELS[name].extents:
            if value := keywords.need(key) if name == "reduce_add" else keywords.take(extent, key):
                extents[key] = value
    if (keywords.take(extent, "matrices") or 1) > 1:
        raise InputError(f"{name} takes one matrix a call. Only pack and unpack take more.")
    for key in ("rows", "cols"):
        if extents.get(f"padded_{key}", extents[key]) < extents[key]:
            raise InputError(f"padded_{key} is {extents[f'padded_{key}']}, which is less than {key}, {extents[key]}.")
    # The measured overlapping casts took this many launches.
    chunks = (3 if "amp_left" in variant else 2) if "shifted" in variant else 1
    if dtype in ("u32", "u16", "u8"):
        alignment = min(alignment, _ITEM_BYTES[dtype])
    sizes = {"chunks": chunks, **extents}
    return TileShape(**sizes, item_bytes=_ITEM_BYTES[dtype], alignment=alignment, variant=variant), extents


def job(device: IpuDevice, keywords: Keywords) -> Job:
    name = ALIASES.get(keywords.kernel, keywords.kernel)
    dtype, model = _find(name, keywords.take(read_dtype, "dtype"), device)
    shape, extents = _shape(name, dtype, keywords)
    held = shape.matrices * shape.rows * shape.cols * shape.item_bytes
    if model is arithmetic.GEMM:
        held = arithmetic.gemm_bytes(shape)
    if held > TENSOR_BYTES:
        raise NotModelledError(
            f"Extents on {CARD} are those of one tile, which has {TENSOR_BYTES:,} bytes for tensors, not {held:,}. "
            "`tiletwin plan` spreads a GEMM over the chip."
        )

    constant = keywords.take(_inputs, "inputs") == "constant"
    unexplained = model is arithmetic.SOFTMAX and shape.rows > 1 and not constant
    notes = (_GAP,) * unexplained
    words = sorted(shape.variant)
    traits = (dtype, *words, *_paths(model, shape), *[f"{shape.alignment}-byte alignment"] * (shape.alignment < 8))
    settings: dict[str, object] = {"dtype": dtype, **({"variant": "; ".join(words)} if words else {})}
    revision = keywords.take(read_revision, "revision")
    return Job(CARD, model, revision, shape, HERTZ, extents, traits, settings, notes, unexplained)

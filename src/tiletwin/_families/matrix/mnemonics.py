"""Reads instruction names, from a bare family to a whole PTX, MFMA or WMMA mnemonic."""

import re
from typing import NamedTuple

from tiletwin._devices.names import HOW_TO_PROBE
from tiletwin._devices.settings import Setting, join_pair, word
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._formats.catalogue import E4M3FNUZ, SCALE_FORMATS, UNIT_FORMATS, Format, find_format

_FAMILIES = {"mma": "mma.sync", "v_mfma": "mfma", "umma": "tcgen05", "v_wmma": "wmma", "v_dot2": "dot2"}
_TYPED_FAMILIES = {"tdpbf16ps": ("amx", "bf16"), "tdpfp16ps": ("amx", "fp16"), "tdpbssd": ("amx", "int8")}
_SPARSE = re.compile(r"(.*\.)?sp(::\w+)?(\..*)?|(v_)?(swmmac|smfmac).*")
# Qualifiers that choose a layout or a way of issuing, and leave the arithmetic alone.
_IRRELEVANT = re.compile(r"mma|mma_async|sync|aligned|row|col|ws|rn|block_scale|cta_group::[12]")
_KINDS: dict[str, tuple[int, dict[str, Setting]]] = {
    "tf32": (8, {}),
    "f16": (16, {}),
    "i8": (32, {}),
    "f8f6f4": (32, {}),
    "mxf8f6f4": (32, {"scale_dtype": "ue8m0", "scale_block": 32}),
    "mxf4": (64, {"scale_dtype": "ue8m0", "scale_block": 32}),
    "mxf4nvf4": (64, {}),
}
_MFMA = re.compile(
    r"(?:v_)?(?:mfma_)?(?P<d>f32|f64|i32)_\d{1,3}x\d{1,3}x(?P<k>\d{1,3})(?:_\d{1,2}b)?_?"
    r"(?P<a>f16|bf16|f32|xf32|f64|fp8|bf8|i8)(?:_(?P<b>fp8|bf8))?(?P<suffix>_1k)?"
)
_RADEON = re.compile(
    r"(?:v_)?(?P<family>wmma|dot2)_(?P<d>f32|f16|bf16|i32)_(?:16x16x(?P<k>\d\d)_)?"
    r"(?:(?P<a>f16|bf16|fp8|bf8)(?:_(?P<b>fp8|bf8))?|iu[48])"
)
_OCP = {"fp8": "e4m3", "bf8": "e5m2"}


class Mnemonic(NamedTuple):
    family: str
    k: int | None
    implied: dict[str, Setting]
    """The other settings that the mnemonic's types and qualifiers fix."""

    def __str__(self) -> str:
        return self.family if self.k is None else f"{self.family}.k{self.k}"


def parse_instruction(mnemonic: object) -> Mnemonic:
    text = word(mnemonic)
    if _SPARSE.fullmatch(text):
        raise NotModelledError(
            f"{text} is not modelled. No rule for the 2:4 sparse instructions has been checked, and the dense one on "
            f"the kept products would be a guess. {HOW_TO_PROBE}"
        )
    if text in _TYPED_FAMILIES:
        return Mnemonic(_TYPED_FAMILIES[text][0], None, {"dtype": _TYPED_FAMILIES[text][1]})
    if match := _RADEON.fullmatch(text):
        implied: dict[str, Setting] = {"accumulate": _type(match["d"], text).name}
        if match["a"]:  # the integers' signs are not in the mnemonic
            implied["dtype"] = join_pair(*(_type(_OCP.get(x, x), text) for x in (match["a"], match["b"] or match["a"])))
        return Mnemonic(match["family"], int(match["k"]) if match["k"] else None, implied)
    if match := _MFMA.fullmatch(text):
        a, b = (E4M3FNUZ if name == "fp8" else _type(name, text) for name in (match["a"], match["b"] or match["a"]))
        implied = {"dtype": join_pair(a, b), "accumulate": _type(match["d"], text).name}
        return Mnemonic("mfma" + (match["suffix"] or ""), int(match["k"]), implied)

    family, *qualifiers = text.split(".")
    k: int | None = None
    implied = {}
    types = []
    for qualifier in qualifiers:
        if match := re.fullmatch(r"(?:m\d+n\d+)?k(\d{1,4})", qualifier):
            k = int(match[1])
        elif (kind := qualifier.removeprefix("kind::")) in _KINDS and kind != qualifier:
            k = k or _KINDS[kind][0]
            implied = _KINDS[kind][1] | implied
        elif match := re.fullmatch(r"block(\d{1,4})", qualifier):
            implied["scale_block"] = int(match[1])
        elif (match := re.fullmatch(r"scale_vec::([124])x", qualifier)) and k:
            implied["scale_block"] = k // int(match[1])
        elif qualifier == "satfinite":
            implied["clamp"] = True
        elif not _IRRELEVANT.fullmatch(qualifier):
            types.append(_type(qualifier, text))
    return Mnemonic(_FAMILIES.get(family, family), k, implied | _typed_settings(types, text))


def _type(qualifier: str, text: str) -> Format:
    try:
        return find_format(qualifier, UNIT_FORMATS + SCALE_FORMATS)
    except DeviceError:
        raise NotModelledError(
            f".{qualifier} in {text!r} is not modelled. Dense instructions are, "
            "such as wgmma or mma.sync.m16n8k16.f32.bf16.bf16.f32."
        ) from None


def _typed_settings(types: list[Format], text: str) -> dict[str, Setting]:
    """PTX lists the types of d, a, b and perhaps c, and then that of the scales."""
    settings: dict[str, Setting] = {}
    if types and types[-1] in SCALE_FORMATS:
        settings["scale_dtype"] = types.pop().name
    match types:
        case []:
            return settings
        case [d, c]:  # fp16 wmma leaves its operands' type out
            settings["dtype"] = "fp16"
        case [d, a, b, *rest] if len(rest) <= 1:
            settings["dtype"] = join_pair(a, b)
            c = rest[0] if rest else d
        case _:
            raise DeviceError(f"{text!r} must list the types of d, a, b and perhaps c, or none of them.")
    settings["accumulate"] = d.name
    return settings if c == d else settings | {"c_dtype": c.name}

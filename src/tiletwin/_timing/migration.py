"""Carries the parameters of older calibrations over to today's formulas."""

from tiletwin._timing.model import Parameters

_NOTHING = 1e-9
_PANELS_TIMED = 6


def _gemm(model: str, old: dict[str, float]) -> dict[str, float]:
    """Version 1 knew nothing of L2, and gave each format the others' parameters too."""
    foreign = ("transposed_traffic", "unaligned_traffic") if model == "matmul_fp8" else ("quantise_dram_share",)
    return {name: value for name, value in old.items() if name not in foreign} | {"l2_bytes_per_sm": _NOTHING}


def _pack(old: dict[str, float]) -> dict[str, float]:
    """FP8 rows of one panel and of six, which were what version 1 had timings of, keep their prices."""
    one, each = (old[name] + 4 * old["load_bundles"] for name in ("single_panel_bundles", "panel_bundles"))
    word = min(old["load_bundles"], one / 8)
    return {
        **{name: old[name] for name in ("call", "transpose_bundles", "zero_bundles")},
        "row_bundles": max(one - 8 * word, _NOTHING),
        "word_bundles": word,
        "step_bundles": 3.0,
        "fp8_step_bundles": max((_PANELS_TIMED * each - one) / (_PANELS_TIMED - 1) - 8 * word, _NOTHING),
    }


def from_version_1(model: str, parameters: Parameters) -> dict[str, float]:
    old = dict(parameters)
    if model.startswith("matmul_"):
        return _gemm(model, old)
    if model == "unpack":  # one price stood for all four guards
        return old | {"guard_bundles": old["guard_bundles"] / 4, "row_bundles": _NOTHING}
    return _pack(old) if model == "pack" else old

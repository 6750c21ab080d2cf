"""Every array that ttsim produced: through the public ops where they can reach it, and else through the units."""

from collections import defaultdict

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._formats.catalogue import BF16, FP16, FP32, TF32
from tiletwin._formats.tile_formats import BFP4_B, BFP8_B, find_tile_format
from tiletwin._units.tensix import convert, plain, sfpu
from tiletwin._units.tensix.eltwise import eltwise
from tiletwin._units.tensix.matrix_unit import MatrixUnit
from tiletwin._units.tensix.mvmul import Schedule, multiply
from tiletwin._units.tensix.sfpu import instructions

from support import assert_same_words, run_lanes, shared

CHIPS = ("wormhole", "blackhole")


def cases(file):
    """(format, case, arrays) for each case in a file."""
    grouped = defaultdict(dict)
    for key, array in np.load(shared(f"conformance/tensix/{file}.npz")).items():
        prefix, _, name = key.rpartition("/")
        grouped[prefix][name] = array
    return [(*(prefix + "/").split("/")[:2], arrays) for prefix, arrays in grouped.items()]


def values(patterns, fmt="bf16"):
    if patterns.dtype == np.uint32:
        return patterns.view(np.float32)
    return convert.words(patterns.view((FP16 if fmt == "fp16" else BF16).storage))


def operand(arrays, name, fmt):
    """Block formats are decoded here, since a code may be one that no host produces."""
    if name in arrays:
        return values(arrays[name], fmt)
    return convert.decode(arrays[f"{name}_exp"], arrays[f"{name}_code"], find_tile_format(fmt))


def outputs(fmt, arrays):
    """(words of the name, device, expected values) for each output and chip."""
    for name, expected in arrays.items():
        *words, dst = name.split("_")
        if dst in ("dst16", "dst32"):
            for chip, patterns in zip(CHIPS, expected, strict=True):
                fidelity = words[-1] if "fi" in words[-1] else "hifi4"
                dtype = "bf16" if "bfp" in fmt else fmt
                device = tw.device(chip, dtype=dtype, math_fidelity=fidelity, fp32_dest_acc_en=dst == "dst32")
                yield words, device, values(patterns, fmt)


def unit_of(device, phases=range(1)):
    dst = FP32 if device.fp32_dest_acc_en else FP16 if device.dtype == "fp16" else BF16
    return MatrixUnit(dst, phases, device.dtype == "fp16", dst == FP32 and device.architecture == "wormhole")


def starting_dst(arrays, device):
    return values(arrays["dst32_in" if device.fp32_dest_acc_en else "dst16_in"], device.dtype)


def test_matmul():
    for fmt, case, arrays in cases("matmul"):
        a, b = map(operand, (arrays, arrays), ("in0", "in1"), (fmt.split("_x_") * 2)[:2])
        for _, device, expected in outputs(fmt, arrays):
            assert_same_words(tw.matmul(a, b, device=device), expected, (case, device))
            assert_same_words(tw.matmul(a, b[:, 3], device=device), expected[:, 3], (case, device, "one column"))


def test_matmul_converts_block_formats_itself():
    for fmt, case, arrays in cases("matmul"):
        if "bfp" in fmt and case.startswith(("normal", "positive", "wide")):
            pair = (fmt.split("_x_") * 2)[:2]
            a, b = map(operand, (arrays, arrays), ("in0", "in1"), pair)
            for _, device, expected in outputs(fmt, arrays):
                assert_same_words(tw.matmul(a, b, device=device, dtype=pair), expected, (fmt, case, device))


def test_single_phases_of_mvmul():
    for fmt, case, arrays in cases("mvmul"):
        srca, srcb = (convert.unpack(operand(arrays, name, fmt), TF32) for name in ("srca", "srcb"))
        for (name,), device, expected in outputs(fmt, arrays):
            phase = int(name[-1])
            dst, panel = (np.concatenate([x, x], 1) for x in (starting_dst(arrays, device), srca))
            multiply(
                Schedule(unit_of(device, range(phase, phase + 1)), step=16), srcb[None], panel[None, None], dst[None]
            )
            assert_same_words(dst[:, :16], expected, (case, name, device))


def test_eltwise():
    for fmt, case, arrays in cases("eltwise"):
        a, b = operand(arrays, "srca", fmt), operand(arrays, "srcb", fmt)
        for words, device, expected in outputs(fmt, arrays):
            if "acc" in words:
                sources = (convert.unpack(x, TF32) for x in (a, b))
                result = eltwise(unit_of(device), "add", *sources, starting_dst(arrays, device))
            else:
                result = getattr(tw, words[0])(a, b, device=device)
            assert_same_words(result, expected, (case, words, device))


def test_sums_and_maxima():
    everything = cases("reduce")
    scalers = {fmt: values(arrays["scalers"], fmt) for fmt, case, arrays in everything if not case}
    for fmt, case, arrays in everything:
        for (line, pool, *rest), device, expected in outputs(fmt, arrays):
            op = getattr(tw, f"{line.replace('col', 'column')}_{pool}")
            x, device = operand(arrays, "x", fmt), device.replace(out_dtype="fp32")
            if pool == "max":
                result = op(x, device=device)
            else:
                result = np.array([op(x, scaler=scaler, device=device, row_sum=rest[0]) for scaler in scalers[fmt]])
            assert_same_words(result, expected, (case, line, pool, device))


@pytest.mark.parametrize("chip", range(2))
def test_sfpu(chip):
    unit = sfpu.Sfpu(wormhole=chip == 0, fp32_dst=True)
    for name, case, arrays in cases("sfpu"):
        if name == "mad":
            operands, expected = [arrays[key] for key in "abc"], values(arrays["out"][chip])
            assert_same_words(run_lanes(unit.mad, *operands), expected, case)
            slow = [plain.sfpmad(*map(int, words), unit.wormhole) for words in zip(*operands, strict=True)]
            assert_same_words(values(np.array(slow, np.uint32)), expected, case)
        elif name == "arecip":
            assert_same_words(
                run_lanes(instructions.approximate_reciprocal, arrays["in"]), values(arrays["out_blackhole"])
            )
        else:
            assert_same_words(run_lanes(instructions.to_bf16, arrays["in"]), values(arrays["out"][chip]))


def test_conversions():
    for fmt, case, arrays in cases("convert"):
        if case == "all_codes":
            found = {"unpack_bf16": operand(arrays, "in", fmt)}
        else:
            x, dst = values(arrays["in"]), FP32 if fmt == "float32" else BF16
            found = {"unpack_tf32": convert.unpack(x, TF32), "unpack_bf16": convert.unpack(x, BF16)}
            found["pack_bf16"] = convert.pack(x, dst, BF16)
            for block in (BFP8_B, BFP4_B):
                for route, name in (("host", "host_{}"), ("pack", "pack_{}"), ("pack_precise", "pack_{}_precise")):
                    keys = (f"{name.format(block)}_{part}" for part in ("exp", "code"))
                    found |= zip(keys, convert.encode(x, block, route, dst), strict=True)
        for name in arrays.keys() - {"in", "in_exp", "in_code"}:
            for expected in [arrays[name]] if name.startswith("host") else arrays[name]:
                if expected.dtype == np.uint8:
                    assert np.array_equal(found[name], expected), (fmt, case, name)
                else:
                    assert_same_words(found[name], values(expected), (fmt, case, name))


def test_programs():
    for fmt, member, arrays in cases("programs"):
        if fmt != "card":
            op = getattr(tw, member.replace("router", "router_normalize"))
            operands = [values(arrays[name]) for name in ("x", "gamma", "beta") if name in arrays]
            eps = {"eps": arrays["eps"]} if "eps" in arrays else {}
            result = op(*operands, **eps, device=tw.device("blackhole", preset="herrera", dtype=fmt))
            assert_same_words(result, values(arrays["out_blackhole"]), (fmt, member))

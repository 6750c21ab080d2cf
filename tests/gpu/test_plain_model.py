"""The kernels against the plain model, for the built-in units and for ones that no vendor makes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tiletwin as tw
from tiletwin._families.matrix.device import mode_of
from tiletwin._formats.catalogue import UE8M0, find_format
from tiletwin._units.matrix.plain import Product

from support import FLAVOURS, assert_same_bits, awkward

BUILT_IN = [
    "v100:dtype=fp16",
    "v100:dtype=fp16,accumulate=fp16",
    "t4:dtype=fp16",
    "a100:dtype=bf16",
    "a100:dtype=fp16,accumulate=fp16",
    "a100:dtype=tf32",
    "a100:dtype=fp64",
    "ada:dtype=e4m3/e5m2",
    "ada:dtype=e5m2,accumulate=fp16",
    "h100:dtype=bf16",
    "h100:dtype=fp16",
    "h100:dtype=fp16,accumulate=fp16",
    "h100:dtype=tf32",
    "h100:dtype=tf32,instruction=wmma",
    "h100:dtype=e4m3",
    "h100:dtype=e5m2,instruction=mma.sync",
    "h100:dtype=e4m3,instruction=mma.sync,accumulate=fp16",
    "b200:dtype=e5m2",
    "b200:dtype=e3m2/e2m1",
    "b200:dtype=mxfp8_e5m2",
    "b200:dtype=mxfp8/mxfp4",
    "b200:dtype=mxfp4",
    "b200:dtype=nvfp4",
    "mi100:dtype=bf16",
    "mi100:dtype=fp16",
    "mi100:dtype=fp32",
    "mi250:dtype=bf16",
    "mi250:dtype=bf16,instruction=mfma",
    "mi300x:dtype=bf16",
    "mi300x:dtype=tf32",
    "mi300x:dtype=e5m2fnuz",
    "rdna3:dtype=bf16",
    "rdna3:dtype=bf16,accumulate=bf16",
    "rdna3:dtype=fp16,accumulate=fp16",
    "rdna4:dtype=bf16,wave_size=32",
    "rdna4:dtype=bf16,accumulate=bf16",
    "rdna4:dtype=fp16,accumulate=fp16",
    "rdna4:dtype=e4m3/e5m2",
    "trainium3:dtype=bf16",
    "x86:dtype=bf16",
    "x86:dtype=bf16,instruction=vdpbf16ps",
    "arm:dtype=bf16",
    "arm:dtype=bf16,ebf16=true",
    "apple-amx:dtype=bf16,accumulate=bf16",
    "apple-amx:dtype=fp16,accumulate=fp16",
]
CUSTOM = [
    "custom:dtype=bf16,block=12,align_bits=22,rounding=nearest",
    "custom:dtype=bf16,block=64,align_bits=28,floor=-140",
    "custom:dtype=fp16,block=5,align_bits=33,normalise_products=true,rounding=down",
    "custom:dtype=bf16,block=3,k=6,align_bits=24,flush_subnormals=true,add_c=last",
    "custom:dtype=bf16,accumulate=bf16,block=8,align_bits=10,rounding=nearest_away",
    "custom:dtype=fp16,accumulate=fp16,block=7,align_bits=18,rounding=up",
    "custom:dtype=fp32,block=2,align_bits=44,result_bits=20",
    "custom:dtype=bf16,rule=exact,block=16,rounding=truncate",
    "custom:dtype=fp32,rule=exact,block=3",
    "custom:dtype=bf16,rule=pairwise,block=7,flush_subnormals=false",
    "custom:dtype=bf16,rule=late_c,block=6,lanes=3,align_bits=18,sum_bits=26,drop_c_bits=10",
    "custom:dtype=fp16,rule=fma",
    "custom:dtype=bf16,block=6,align_bits=20,align_rounding=down,flush_inputs=true,signed_zero=true",
    "custom:dtype=bf16,block=4,align_bits=26,align_rounding=nearest,add_c=unaligned,ieee_overflow=true",
    "custom:dtype=bf16,block=3,k=6,align_bits=24,flush_c=true",
    "custom:dtype=fp16,accumulate=fp16,block=4,align_bits=14,add_c=last,c_rounding=up,flush_results=true",
    "custom:dtype=bf16,rule=exact,block=2,k=6,add_c=last,c_rounding=down,ieee_overflow=true,signed_zero=false",
    "custom:dtype=bf16,rule=exact,block=3,flush_subnormals=true",
    "custom:dtype=bf16,rule=pairwise,block=5,order=neighbours,rounding=truncate,ieee_overflow=true",
    "custom:dtype=bf16,rule=pairwise,block=6,order=strided,flush_subnormals=false,flush_results=true",
    "custom:dtype=fp16,accumulate=fp16,rule=pairwise,block=3,order=backward,add_c=first,exact_products=true",
    "custom:dtype=fp16,accumulate=fp16,block=4,align_bits=20,rounding=odd,ieee_overflow=true",
    "custom:dtype=bf16,rule=grouped,block=12,group=3",
    "custom:dtype=bf16,rule=runs,block=12,run=4",
    "custom:dtype=bf16,rule=tailed,k=8",
    "custom:dtype=bf16,rule=tailed,k=32,halves=wide",
]


def random_scales(rng, shape, fmt, flavour):
    if fmt == UE8M0:
        reach = 127 if flavour in ("any", "tiny", "huge") else 8
        scales = np.exp2(rng.integers(-reach, reach + 1, shape)).astype(np.float32)
    else:
        scales = np.abs(awkward(rng, shape, find_format("e4m3"), flavour))
    return np.where(rng.random(shape) < (0.05 if flavour == "specials" else 0), np.float32("nan"), scales)


def check_dot_products(text, seed, flavours, steps, cancel, columns):
    device = tw.device(text)
    mode = mode_of(device)
    names = (
        device.dtype.replace("mxfp8_", "").replace("mxfp8", "e4m3").replace("mxfp4", "e2m1").replace("nvfp4", "e2m1")
    )
    unit = mode.unit(tuple(find_format(x) for x in (names.split("/") * 2)[:2]))
    rng, depth = np.random.default_rng(seed), steps * unit.k
    a = awkward(rng, depth, unit.inputs[0], flavours[0])
    b = awkward(rng, (depth, columns), unit.inputs[1], flavours[0])
    c = awkward(rng, columns, unit.c_format, flavours[1])
    if unit.rule.is_partly_known:
        a, b, c = np.nan_to_num(a, posinf=1, neginf=-1), np.nan_to_num(b, posinf=1, neginf=-1), np.zeros_like(c)
    if cancel and depth > 1:
        a[1], b[1] = a[0], 0 - b[0]
    scales, scale_a, scale_b = {}, np.ones(depth), np.ones(b.shape)
    if unit.scale:
        blocks = depth // unit.scale_block
        scales["scale_a"] = random_scales(rng, blocks, unit.scale, flavours[1])
        scales["scale_b"] = random_scales(rng, (blocks, columns), unit.scale, flavours[1])
        scale_a, scale_b = (np.repeat(x, unit.scale_block, 0) for x in scales.values())

    expected = c.tolist()
    for column in range(columns):
        products = [Product(*map(float, x)) for x in zip(a, b[:, column], scale_a, scale_b[:, column], strict=True)]
        for start in range(0, depth, unit.k):
            expected[column] = unit.plain(products[start : start + unit.k], expected[column])
    assert_same_bits(tw.matmul(a, b, c, device, **scales), expected)


@pytest.mark.parametrize("text", BUILT_IN + CUSTOM)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    flavours=st.tuples(*[st.sampled_from(FLAVOURS)] * 2),
    steps=st.sampled_from([1, 2, 5]),
    cancel=st.booleans(),
)
def test_kernel_matches_plain_model(text, seed, flavours, steps, cancel):
    check_dot_products(text, seed, flavours, steps, cancel, 6)


def test_without_avx2():
    """Numba's generic CPU has only SSE2 on x86-64."""
    cases = [f"{__file__}::test_kernel_matches_plain_model[{text}]" for text in BUILT_IN[1::4]]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *cases], env=environment, capture_output=True, text=True
    )
    assert f"{len(cases)} passed" in run.stdout, run.stdout

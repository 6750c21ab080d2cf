"""PTX as NVIDIA's compiler prints it, and as people type it."""

import ctypes
import functools
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw
from tiletwin.sparse_core import parse, simulate

from support import missing

ONES = np.ones((128, 512), np.float32)
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
OPERANDS = "{%f1,%f2,%f3,%f4}, {%r1,%r2,%r3,%r4}, {%r5,%r6}, {%f1,%f2,%f3,%f4};"
# The built-ins that mma.h wraps, so that no header is needed. A warp has SIDE x SIDE fragments of sums.
SOURCE = """
template <int SIDE> __device__ void product(const int *a, const int *b, float *c, int depth) {
  float sums[SIDE * SIDE][8] = {};
  int left[SIDE][8], right[SIDE][8];
  for (int k = 0; k < depth; k += 16) {
    for (int i = 0; i < SIDE; i++) {
      __hmma_m16n16k16_ld_a(left[i], a + (i * 16 * depth + k) / 2, depth, 0);
      __hmma_m16n16k16_ld_b(right[i], b + (i * 16 * depth + k) / 2, depth, 1);
    }
    for (int i = 0; i < SIDE * SIDE; i++)
      __hmma_m16n16k16_mma_f32f32(sums[i], left[i / SIDE], right[i % SIDE], sums[i], 1, 0);
  }
  for (int i = 0; i < SIDE * SIDE; i++) __hmma_m16n16k16_st_c_f32(c + i * 256, sums[i], 16, 0);
}
extern "C" __global__ void Small(const int *a, const int *b, float *c, int depth) { product<1>(a, b, c, depth); }
extern "C" __global__ void Tiled(const int *a, const int *b, float *c, int depth) { product<2>(a, b, c, depth); }
extern "C" __global__ void Other(float *c) { c[0] += 1; }
"""


@functools.cache
def module():
    found = [path for folder in sys.path for path in Path(folder).glob("nvidia/cuda_nvrtc/lib/libnvrtc.so*")]
    if not found:
        missing("NVRTC, from the wheel nvidia-cuda-nvrtc-cu12")
    nvrtc, program, size = ctypes.CDLL(found[0]), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.encode(), b"k.cu", 0, None, None) == 0
    assert nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(b"-arch=compute_80", b"-lineinfo")) == 0
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetPTX(program, text)
    return text.value.decode()


def names(kernel):
    return Counter(instruction.name for instruction in kernel.instructions)


@pytest.mark.parametrize(("entry", "cycles_a_tile"), [("Tiled", 4 * 4 * 32), ("Small", 16 * 8 * 512 // 128)])
def test_a_compiled_kernel_runs_at_the_rate_of_its_busiest_unit(entry, cycles_a_tile):
    kernel = parse(module(), entry=entry)
    counts = names(kernel)
    assert counts["hmma.f32"] == 64 * counts["exit"]
    assert counts["ld.shared"] == {"Tiled": 4, "Small": 8}[entry] * counts["exit"]
    assert "bra" in kernel.left_out
    run = simulate(ONES, ONES.T, kernel=kernel, config="shared_banks=16" if entry == "Small" else "")
    assert run.cycles == pytest.approx(32 * cycles_a_tile * (2 if entry == "Small" else 1), rel=0.03)
    assert (run.correct, run.max_abs_error) == (None, None)
    with pytest.raises(tw.NotModelledError, match="only timed"):
        _ = run.result


def test_the_command_takes_ptx_as_the_kernel_or_as_the_baseline(cli):
    Path("k.ptx").write_text(module())
    np.save("a.npy", ONES[:, :128])
    call = "sparse", "a.npy", "a.npy", "--set", "shared_banks=8"
    assert "Name one as the entry: Small, Tiled" in cli(*call, "--kernel", "k.ptx").err
    timed = cli(*call, "--kernel", "k.ptx", "--entry", "Small", "--json")
    assert (timed.status, timed.json["correct"]) == (0, None)
    compared = cli(*call, "--baseline", "k.ptx", "--entry", "Small")
    assert f"({timed.json['cycles']:,} cycles)" in compared.out
    assert timed.json["cycles"] > 1.5 * timed.json["dense_cycles"]
    assert ", ".join(timed.json["ptx_left_out"]["kernel"]) in compared.out
    assert "only timed" in cli(*call, "--kernel", "k.ptx", "--entry", "Small", "-o", "y.npy").err


@pytest.mark.parametrize(
    ("mnemonic", "counts"),
    [
        ("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32", {"hmma.f32": 16}),
        ("wmma.mma.sync.aligned.row.col.m32n8k16.f16.f16", {"hmma.f16": 8}),
        ("wmma.mma.sync.aligned.m8n32k16.row.col.f32.bf16.bf16.f32", {"hmma.f32": 16}),
        ("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32", {"hmma.f32": 4}),
        ("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16", {"hmma.f16": 2}),
        (MMA, {"hmma.f32": 8}),
        ("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32", {"hmma.sp": 8}),
    ],
)
def test_among_our_own_instructions_each_is_its_hmmas(mnemonic, counts):
    operands = OPERANDS.replace(";", ", %r9, 0x0;") if ".sp" in mnemonic else OPERANDS
    assert names(parse(f"next %r0\n{mnemonic} {operands}")) == {"next": 1} | counts


def test_an_mma_waits_for_the_loads_of_its_own_fragments():
    text = f"""ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r1, %r2,\r
        %r3, %r4}}, [%r20+16]; /* not; this */ ld.shared.v2.u32 {{%r5, %r6}}, [%r21]
        @!%p1 ld.shared.b32 %r7, [%r21]
        {MMA}
            {OPERANDS}"""
    a, b, unused, first = parse(text).instructions[4:8]
    assert [load.operands[2] for load in (a, b, unused)] == [512, 256, 128]
    assert (first.operands[1:], first.line) == ((a.operands[0], b.operands[0]), 4)
    assert len({a.operands[0], b.operands[0], unused.operands[0], first.operands[0]}) == 4


@pytest.mark.parametrize(
    "mnemonic",
    [
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16",
        "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32",
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
        "mma.sync.aligned.m16n8k64.row.col.f32.f16.f16.f32",
        "wmma.load.e.sync.aligned.row.m16n16k16.f16",
    ],
)
@pytest.mark.parametrize("guard", ["", "@!%p3 "])
def test_other_instructions_are_named_in_full(mnemonic, guard):
    with pytest.raises(tw.InputError, match=f"^Line 2: .*{mnemonic}"):
        parse(f"{MMA} {OPERANDS}\n{guard}{mnemonic} {OPERANDS}")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parse(f"{MMA} {{%f1}}, {{%r1}}"), "d, a, b, c"),
        (lambda: parse("ld.shared.b32 %r1, [%r2]"), "no wmma.mma"),
        (lambda: parse(".version 8.0\n.entry k() { ret; }"), "no .entry with"),
        (lambda: parse(f".entry k() {{ {MMA} {OPERANDS} }}", entry="kk"), "Did you mean k"),
        (lambda: simulate([[1]], [[1]], baseline="mma %r1, %r2, %r3"), "A baseline must"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tw.InputError, match=message):
        call()

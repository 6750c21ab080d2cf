"""Kernels under the real Triton. Expected bits come from its compiled PTX, from PyTorch and from `tw.matmul`."""

import ml_dtypes
import numpy as np
import pytest
import torch
from gpu_scripts.ptx_block import run_block

import tiletwin as tw
from tiletwin._units.cuda.plain import special

from support import assert_same_bits

try:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    pytest.skip("needs Triton, which is built only for Linux", allow_module_level=True)

E4M3 = torch.float8_e4m3fn


def randn(*shape, dtype=torch.float32, spread=0):
    generator = torch.Generator().manual_seed(sum(shape) + spread)
    scales = 2.0 ** torch.randint(-spread, spread + 1, shape, generator=generator)
    return (torch.randn(shape, generator=generator) * scales).to(dtype)


def same(actual, expected):
    __tracebackhide__ = True
    assert_same_bits(*(np.asarray(torch.as_tensor(x).float()) for x in (actual, expected)))


@triton.jit
def matmul(a, b, c, M, N, K, TILE: tl.constexpr, STEP: tl.constexpr, HOW: tl.constexpr = None):
    rows, columns = (
        (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None],
        tl.program_id(1) * TILE + tl.arange(0, TILE),
    )
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        x = tl.load(a + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        y = tl.load(b + k[:, None] * N + columns[None, :], (k[:, None] < K) & (columns[None, :] < N), 0.0)
        if HOW == "+=":
            total += tl.dot(x, y)
        elif HOW == "promoted":
            total = tl.dot(x, y, total, max_num_imprecise_acc=32)
        else:
            total = tl.dot(x, y, total, input_precision=HOW)
    tl.store(c + rows * N + columns[None, :], total, (rows < M) & (columns[None, :] < N))


def product(kernel, a, b, **options):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty(m, n)
    kernel[lambda meta: (triton.cdiv(m, meta["TILE"]), triton.cdiv(n, meta["TILE"]))](a, b, c, m, n, k, **options)
    return c


@pytest.mark.parametrize(
    ("chip", "dtype", "tile", "how", "settings"),
    [
        ("v100", torch.float16, 32, None, ""),
        ("a100", torch.bfloat16, 32, "+=", ""),
        ("a100", torch.float32, 32, None, "dtype=tf32"),
        ("a100", torch.float32, 32, "ieee", "dtype=fp32"),
        ("rtx4090", E4M3, 32, None, ""),
        ("h100", torch.bfloat16, 64, "+=", ""),
        ("h100", E4M3, 64, None, ""),
        ("h100", E4M3, 64, "+=", "promote_every=64"),
        ("h100", E4M3, 64, "promoted", "promote_every=32"),
        ("h100", E4M3, 32, None, "dtype=fp16,instruction=mma.sync"),
        ("b200", torch.float16, 64, None, ""),
        ("mi300x", torch.float16, 32, None, "instruction=mfma.k8"),
        ("mi300x", torch.float16, 16, None, "instruction=mfma.k16"),
        ("mi300x", torch.float32, 32, None, "dtype=fp32"),
        ("mi250x", torch.bfloat16, 32, None, "instruction=mfma_1k.k8"),
        ("rdna3", torch.float16, 32, None, ""),
    ],
)
def test_a_dot_takes_the_compilers_instruction(chip, dtype, tile, how, settings):
    a, b = randn(70, 192, dtype=dtype), randn(192, 50, dtype=dtype)
    with tw.triton.emulate(chip) as run:
        c = product(matmul, a, b, TILE=tile, STEP=64, HOW=how)
    same(c, tw.matmul(a, b, device=f"{chip}:{settings}".rstrip(":")))
    assert run.ops["device"]["tl.dot"] == 1
    assert run.report().approximate == []


@pytest.mark.parametrize(("how", "bound"), [("tf32x3", 1e-5), ("bf16x3", 5e-4), ("bf16x6", 1e-5)])
def test_split_precisions_recover_their_bits(how, bound):
    a, b = randn(32, 64), randn(64, 32)
    with tw.triton.emulate("a100"):
        error = (product(matmul, a, b, TILE=32, STEP=32, HOW=how) - a.double() @ b.double()).abs().max()
    assert bound / 100 < error < bound


def test_settings_and_overrides_stand():
    a, b = randn(32, 64, dtype=torch.float16), randn(64, 32, dtype=torch.float16)
    with tw.triton.emulate("v100", overrides={"matmul": "instruction=fma"}):
        same(product(matmul, a, b, TILE=32, STEP=64), tw.matmul(a, b, device="v100:instruction=fma"))
    with tw.triton.emulate("v100:dtype=fp32"):
        same(product(matmul, a, b, TILE=32, STEP=64), tw.matmul(a, b, device="v100:dtype=fp32"))


@triton.jit
def sums(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr, HOW: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    tile = tl.load(x + rows[:, None] * COLUMNS + columns[None, :])
    if HOW == "squares":
        tile = tile * tile
    elif HOW == "dot":
        tile = tl.dot(tile.to(tl.float16), tile.to(tl.float16))
    elif HOW == "fused":
        tile = tile * 0.3 - (tile + 1) * (tile - 3)
    tl.store(out + (rows if AXIS else columns), tl.sum(tile, AXIS))


@pytest.mark.parametrize(
    ("chip", "dtype", "shape", "axis", "warps", "how"),
    [
        ("a100", torch.float32, (1, 2048), 1, 4, ""),
        ("a100", torch.float32, (1, 2048), 1, 8, "squares"),
        ("a100", torch.float32, (64, 16), 0, 4, ""),
        ("v100", torch.float32, (4, 512), 1, 4, "squares"),
        ("a100", torch.float32, (8, 256), 1, 2, "fused"),
        ("a100", torch.float16, (2, 1024), 1, 4, ""),
        ("a100", torch.float16, (32, 32), 1, 4, "dot"),
        ("a100", torch.float16, (64, 64), 0, 4, "dot"),
        ("h100", torch.float16, (2, 1024), 1, 4, ""),
        ("h100", E4M3, (32, 32), 1, 2, "dot"),
        ("b200", torch.float32, (4, 1024), 1, 4, "squares"),
        ("b200", torch.float32, (64, 32), 0, 4, ""),
    ],
)
def test_sums_and_fusion_are_those_of_the_ptx(chip, dtype, shape, axis, warps, how):
    x, out = randn(*shape, dtype=dtype, spread=6 if how == "dot" else 0), torch.zeros(shape[1 - axis])
    x = x.float().nan_to_num().to(dtype)
    with tw.triton.emulate(chip) as run:
        kernel = sums[(1,)](x, out, *shape, axis, how, num_warps=warps)
    arrays = [x.view(torch.uint8).numpy(), np.zeros(len(out), np.float32)]
    same(out, run_block(kernel, arrays, f"{chip}:instruction=mma.sync")[1])
    assert run.report().approximate == []


@triton.jit
def apply(x, y, out, FUNCTION: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(out + at, FUNCTION(tl.load(x + at), tl.load(y + at)))


def applied(function, x, y=None, dtype=torch.float32, chip="h100", **options):
    out = torch.zeros(256).to(dtype)
    with tw.triton.emulate(chip) as run:
        apply[(1,)](x, x if y is None else y, out, function, **options)
    return out, run.report()


def mufu(name, x):
    return np.array([special(name, int(word)) for word in np.asarray(x).view(np.uint32)], np.uint32).view(np.float32)


def test_functions_use_the_special_function_unit():
    @triton.jit
    def functions(x, y):
        return tl.where(x > 1, tl.exp(x), tl.where(x > 0, tl.rsqrt(x), tl.where(y > 0, tl.sqrt(y), x / y)))

    @triton.jit
    def by_a_constant(x, y):
        return x / 33 + y

    x, y = randn(256).numpy(), randn(256, spread=1).numpy()
    choices = mufu("ex2", x * np.float32(np.log2(np.e))), mufu("rsqrt", x), mufu("sqrt", y)
    out, report = applied(functions, torch.tensor(x), torch.tensor(y))
    same(out, np.select([x > 1, x > 0, y > 0], choices, x * mufu("rcp", y)))
    assert report.calls["approximate"] == 0
    same(applied(by_a_constant, torch.tensor(x), torch.tensor(y))[0], x * np.float64(np.float32(1 / 33)) + y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_product_is_fused_unless_that_is_switched_off(dtype):
    @triton.jit
    def residual(x, y):
        return y - x * y

    x, y = randn(256, dtype=dtype), randn(256, dtype=dtype, spread=1)
    same(applied(residual, x, y, dtype)[0], (y.double() - x.double() * y.double()).to(dtype))
    same(applied(residual, x, y, dtype, enable_fp_fusion=False)[0], y - x * y)


@triton.jit
def first(x, y):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, E4M3, torch.float8_e5m2, torch.int32])
def test_casts_round_to_nearest_and_fp8_saturates(dtype):
    x = randn(256, spread=9)
    x[0] = 1.97
    top = torch.finfo(dtype).max if dtype.itemsize == 1 else np.inf
    same(applied(first, x, dtype=dtype)[0], x.clamp(-top, top).to(dtype))


def test_what_is_not_read_is_labelled_or_refused():
    @triton.jit
    def unread(x, y):
        return tl.cumsum(libdevice.atan(x), 0)

    @triton.jit
    def assembly(x, y):
        return tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    out, report = applied(unread, x := randn(256))
    torch.testing.assert_close(out, x.atan().cumsum(0))
    assert report.approximate == ["tl.atan", "tl.scan"]
    assert "apply: the card's order of a scan" in str(report)
    with pytest.raises(tw.NotModelledError, match=r"apply \(.*test_triton.py:\d+\).*brev"):
        applied(assembly, x)


def test_integers_control_flow_and_atomics():
    @triton.jit(noinline=True)
    def steps_to_one(n):
        steps = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return steps

    @triton.jit
    def kernel(x, out, counts, sizes):
        if tl.program_id(0) >= sizes[1]:
            return
        values = tl.load(x + tl.program_id(0) * 64 + tl.arange(0, 64))
        tl.atomic_add(counts + (values & 7), 1)
        base = out + 4 * tl.program_id(0)
        tl.store(base, steps_to_one(tl.program_id(0) + sizes[0]))
        tl.store(base + 1, tl.argmax(values, 0))
        tl.store(base + 2, tl.sum(tl.sort(values) // 7 * tl.arange(0, 64)))
        tl.store(base + 3, tl.max(values.to(tl.uint32) >> 30))

    x = torch.randint(-999, 999, (3, 64), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    out, counts = torch.zeros(3, 4, dtype=torch.int64), torch.zeros(8, dtype=torch.int32)
    with tw.triton.emulate("a100"):
        kernel[(5,)](x, out, counts, (25, 3))
    weighted = (x.sort().values.div(7, rounding_mode="trunc") * torch.arange(64)).sum(1)
    assert out.T.tolist() == [[23, 10, 111], x.argmax(1).tolist(), weighted.tolist(), [3, 3, 3]]
    assert counts.tolist() == (x & 7).flatten().bincount().tolist()


@pytest.mark.parametrize("chip", ["a100", "h100"])
def test_tensor_descriptors(chip):
    @triton.jit
    def kernel(tiles, out):
        tl.make_tensor_descriptor(out, [20, 16], [16, 1], [16, 16]).store([8, 0], tiles.load([4, 16]))

    x, out = randn(12, 32), torch.ones(20, 16)
    with tw.triton.emulate(chip):
        kernel[(1,)](TensorDescriptor.from_tensor(x, [16, 16]), out)
    same(out, torch.cat([torch.ones(8, 16), x[4:, 16:], torch.zeros(4, 16)]))


@pytest.mark.parametrize(("chip", "settings"), [("b200", "dtype=e4m3/e2m1"), ("h100", "dtype=bf16")])
def test_scaled_dots(chip, settings):
    @triton.jit
    def kernel(a, a_scales, b, b_scales, out):
        at, half, four = tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 4)
        square, scales = at[:, None] * 128 + at[None, :], at[:, None] * 4 + four[None, :]
        packed = tl.load(b + half[:, None] * 128 + at[None, :])
        left = tl.load(a + square), tl.load(a_scales + scales)
        tl.store(out + square, tl.dot_scaled(left[0], left[1], "e4m3", packed, tl.load(b_scales + scales), "e2m1"))

    rng = np.random.default_rng(0)
    a, codes, out = randn(128, 128, dtype=E4M3), rng.integers(0, 16, (128, 128), np.uint8), torch.empty(128, 128)
    powers = rng.integers(120, 134, (2, 128, 4), np.uint8)
    with tw.triton.emulate(chip):
        kernel[(1,)](a, *map(torch.tensor, (powers[0], codes[::2] | codes[1::2] << 4, powers[1])), out)
    a, b = a.float().numpy(), codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    scale_a, scale_b = 2 ** (powers.astype(np.float32) - 127)
    if chip == "b200":
        same(out, tw.matmul(a, b, device=f"{chip}:{settings}", scale_a=scale_a, scale_b=scale_b.T))
    else:
        same(out, tw.matmul(a * scale_a.repeat(32, 1), b * scale_b.repeat(32, 1).T, device=f"{chip}:{settings}"))


def tuned():
    configs = [
        triton.Config({"STEP": step}, num_warps=4, num_stages=stages) for step, stages in ((64, 2), (64, 3), (128, 2))
    ]
    return triton.autotune(configs, ["K"])(triton.heuristics({"TILE": lambda given: given["M"]})(matmul))


@pytest.mark.parametrize(("config", "every"), [(0, 64), (-1, 128), ({"STEP": 128}, 128)])
def test_autotune_takes_the_named_config(config, every):
    a, b, kernel = randn(64, 256, dtype=E4M3), randn(256, 64, dtype=E4M3), tuned()
    with tw.triton.emulate("h100", config=config) as run:
        same(product(kernel, a, b, HOW="+="), tw.matmul(a, b, device="h100", promote_every=every))
    assert f"'STEP': {every}" in run.report().assumed[0]
    assert kernel.cache == {}


def test_a_sweep_groups_the_configs_by_their_bits():
    a, b, kernel = randn(64, 256, dtype=E4M3), randn(256, 64, dtype=E4M3), tuned()
    found = tw.triton.sweep(lambda: product(kernel, a, b, HOW="+="), "h100")
    assert [(x.group, x.changed > 0) for x in found.results] == [(0, False), (0, False), (1, True)]
    assert "The config changes the bits." in str(found)
    with pytest.raises(tw.InputError, match="no config"), tw.triton.emulate("h100", config={"STEP": 7}):
        product(kernel, a, b)


def test_bad_accesses_cannot_crash_python():
    short, whole = torch.ones(100), torch.ones(256)
    assert applied(first, short)[1].approximate == ["tl.load"]
    with pytest.raises(tw.InputError, match=r"test_triton.py:\d+\): A store falls outside"), tw.triton.emulate("h100"):
        apply[(1,)](whole, whole, short, first)
    with pytest.raises(tw.InputError, match="CPU tensors"):
        applied(first, whole.to("meta"))


def test_a_wait_for_a_later_program_is_refused():
    @triton.jit
    def kernel(flag):
        while tl.atomic_cas(flag, 1, 1) == 0:
            pass

    with pytest.raises(tw.NotModelledError, match="later program"), tw.triton.emulate("a100"):
        kernel[(2,)](torch.zeros(1, dtype=torch.int32))


def test_refusals_name_what_works(monkeypatch):
    with pytest.raises(tw.NotModelledError, match="NVIDIA or AMD"):
        tw.triton.emulate("wormhole")
    with pytest.raises(triton.CompilationError, match="fp8e4nv"):
        applied(first, randn(256), dtype=E4M3, chip="a100")
    with monkeypatch.context() as changed:
        changed.setenv("TRITON_INTERPRET", "1")
        interpreted = triton.jit(first.fn)
    with pytest.raises(tw.NotModelledError, match="TRITON_INTERPRET"), tw.triton.emulate("a100"):
        interpreted[(1,)](1, 2)
    monkeypatch.setattr(triton, "__version__", "3.2.0")
    with pytest.raises(tw.NotModelledError, match=r"3\.7\.1 and 3\.9\.0"):
        tw.triton.emulate("h100")


def test_triton_is_left_as_it_was():
    before = triton.runtime.JITFunction.run, triton.runtime.driver._active
    with tw.triton.emulate("rtx4090"):
        assert triton.runtime.driver.active.get_current_target().arch == 89
        assert triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"] == 128
    assert (triton.runtime.JITFunction.run, triton.runtime.driver._active) == before

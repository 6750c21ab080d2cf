"""Batches, attention, vector ops and data sheets."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._devices import lookup
from tiletwin._timing.gpu import gemm

# The vendors' dense 16-bit TFLOP/s and GB/s. The p150's are for 110 cores at LoFi.
RATED = {
    "v100": (125.4, 900),
    "a100": (312, 2039),
    "a100-pcie-40gb": (312, 1555),
    "h100": (989.5, 3350),
    "h100-pcie": (757, 2039),
    "h200": (989.5, 4800),
    "b200": (2250.1, 7700),
    "gb200": (2500, 8000),
    "l40s": (362.1, 864),
    "l4": (125.4, 300),
    "rtx4090": (165.2, 1008),
    "rtx-pro-6000": (468, 1792),
    "mi300x": (1307.5, 5300),
    "n150": (262.2, 288),
    "p150": (608.3, 512),
}
GPUS = [name for name in RATED if name not in ("n150", "p150")]
LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128}


def attention(device="h100", **keywords):
    return tw.estimate("attention", device=device, **LLAMA | keywords)


@pytest.mark.parametrize("device", RATED)
def test_no_matmul_beats_dram_or_the_peak(device):
    tflops, bandwidth = RATED[device]
    for batch, m, k, n in itertools.product((1, 64), (1, 48, 4096), (32, 1024, 16384), (32, 1024, 4096)):
        found = tw.estimate("matmul", batch=batch, m=m, k=k, n=n, device=device)
        assert found.seconds * 1.000001 >= 2 * batch * (m * k + k * n + m * n) / (bandwidth * 1e9)
        assert found.seconds >= 2 * batch * m * k * n / (tflops * 1e12)
        assert sum(found.breakdown.values()) == pytest.approx(found.cycles)


@pytest.mark.parametrize("device", GPUS)
def test_no_attention_beats_dram_or_the_peak(device):
    tflops, bandwidth = RATED[device]
    for batch, kv_heads, keys in itertools.product((1, 64), (1, 8, 64), (1, 100, 8192)):
        for queries in {1, min(keys, 7), keys}:
            found = attention(device, batch=batch, heads=64, kv_heads=kv_heads, queries=queries, keys=keys)
            assert found.seconds * 1.000001 >= 4 * batch * 128 * (64 * queries + kv_heads * keys) / (bandwidth * 1e9)
            assert found.seconds >= 4 * batch * 64 * 128 * queries * (keys - queries / 2) / (tflops * 1e12)


def test_a_batch_reads_every_right_operand_but_launches_once():
    batched, one = (tw.estimate("matmul", batch=batch, m=1, k=1024, n=1024, device="h100") for batch in (64, 1))
    assert 40e-6 < batched.seconds < min(60e-6, 64 * one.seconds)
    assert (batched.limit, batched.outside) == ("dram", ("batch is 64, and was not measured",))


def test_tune_prices_a_batch_by_its_right_operands():
    def tuned(b):
        return tw.tune("matmul", np.ones((4, 2, 64)), b, device="h100:dtype=bf16,out_dtype=fp32", gate="pcc>-2")

    own, shared = (
        tw.estimate("matmul", **x, k=64, n=32, device="h100:dtype=bf16,out_dtype=fp32")
        for x in ({"batch": 4, "m": 2}, {"m": 8})
    )
    assert own.seconds != shared.seconds
    assert [tuned(np.ones(shape)).options[0].seconds for shape in ((4, 64, 32), (64, 32))] == [
        own.seconds,
        shared.seconds,
    ]


def test_the_compiled_search_gives_the_interpreted_ones_bits(monkeypatch):
    def prices(searches):
        monkeypatch.setattr(gemm, "_searches", itertools.repeat(searches))
        shapes = itertools.product(("a100", "l40s:dtype=e4m3"), (1, 333, 9000), (48, 7001), (100, 4096))
        return [tw.estimate("matmul", m=m, k=k, n=n, device=device) for device, m, k, n in shapes]

    assert prices(0) == prices(10**9)


def test_only_a_warm_cache_beats_dram():
    cold, usual, warm = (
        tw.estimate("matmul", m=16, k=2048, n=4096, cache=cache, device="l40s").seconds
        for cache in ("cold", None, "warm")
    )
    assert warm < 2 * 2048 * 4096 / 864e9 < usual < cold


def test_masks_and_windows_skip_work():
    causal, full, window = (attention(queries=16384, **more) for more in ({}, {"causal": False}, {"window": 1024}))
    assert 1.7 < full.seconds / causal.seconds < 2
    assert window.seconds < causal.seconds / 3
    assert (causal.outside, full.outside) == ((), ("no row has no causal mask",))
    step = {"batch": 64, "queries": 1}
    assert attention(**step, keys=8192, window=1024).cycles == attention(**step, keys=1024).cycles
    assert attention(**step, keys=8192, cache_dtype="fp8").seconds < 0.6 * attention(**step, keys=8192).seconds


@pytest.mark.parametrize("device", ["h100", "mi300x", "n150"])
def test_vector_ops_cost_their_traffic(device):
    def traffic(op, **keywords):
        found = tw.estimate(op, rows=16384, cols=4096, device=device, **keywords)
        assert (found.limit, found.error) == ("dram", None)
        return found.seconds * found.breakdown["dram"] / found.cycles

    least = 2 * 2 * 16384 * 4096 / (RATED[device][1] * 1e9)
    assert least < traffic("softmax") < 2.5 * least
    assert traffic("add") == pytest.approx(1.5 * traffic("exp"))
    assert traffic("exp", dtype="fp32") == pytest.approx(2 * traffic("exp"))
    assert traffic("row_sum") < 0.7 * traffic("exp")


def test_every_nvidia_and_amd_product_has_a_price_in_each_of_its_formats():
    chips = [device._chip for device in lookup.architectures() if device._chip.vendor in ("NVIDIA", "AMD")]
    assert len(chips) >= 10
    for chip in chips:
        formats = {fmt.name for mode in chip.modes if not mode.scale for fmt in mode.inputs}
        for name in (chip.name, *chip.products):
            for dtype in sorted(formats & {"fp16", "bf16", "tf32", "e4m3", "e4m3fnuz", "fp64"} | {"fp32"}):
                assert 1e-6 < tw.estimate("matmul", m=512, k=512, n=512, dtype=dtype, device=name).seconds < 0.1
            assert attention(name, queries=1, keys=512).seconds > 1e-6


def test_a_data_sheet_claims_only_the_error_of_a_transfer():
    found = tw.estimate("matmul", m=512, k=512, n=512, device="gb200")
    assert (found.error, found.measured_rows, found.family) == (None, 0, "b200/matmul_16bit/aiconfigurator")
    assert f"{found.transfer_error:.1%} mean error where timed cards are left out" in str(found)
    assert tw.estimate("matmul", m=512, k=512, n=512, device="sm86").notes == ("sm86 is priced as rtx3090.",)


def from_file(text, **shape):
    Path("card.toml").write_text(text)
    return tw.estimate("matmul", device="card.toml", **{"m": 1, "k": 16384, "n": 16384} | shape)


@pytest.mark.usefixtures("cli")
def test_a_device_file_gives_its_own_sheet():
    for parent in ("h100-pcie", "l4"):
        same = tw.estimate("matmul", m=4096, k=16384, n=16384, device=parent).seconds
        assert from_file(f'extends = "{parent}"\n[sheet]\nmemory_gb = 1', m=4096).seconds == pytest.approx(same)
    wider = from_file('extends = "h100"\n[sheet]\ndram_gb_per_s = 4800')
    assert wider.seconds == pytest.approx(tw.estimate("matmul", m=1, k=16384, n=16384, device="h200").seconds)
    assert wider.error is None
    unit = '[[mode]]\ninputs = "fp16"\nblock = 8\nalign_bits = 24\n'
    sheet = "[sheet]\nsms = 64\nclock_ghz = 1\ndram_gb_per_s = 1000\ntflops = { fp16 = 100 }"
    assert 70e12 < 2 * 16384**3 / from_file(unit + sheet, m=16384).seconds < 100e12
    with pytest.raises(tw.DeviceError, match="needs clock_ghz, dram_gb_per_s, tflops"):
        from_file(unit + "[sheet]\nsms = 64")


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("clock_ghz = 1830", "from 0.001 to 20"),
        ("dram_gb_per_s = nan", "must be a number"),
        ("dram = 3", "Unknown key 'dram'"),
        ("tflops = 300", "by format"),
        ("tflops = { bf61 = 3 }", "Did you mean bf16"),
        ('like = "t4"', "has no timings"),
    ],
)
def test_a_bad_sheet_is_refused(line, message):
    with pytest.raises(tw.DeviceError, match=message):
        from_file(f'extends = "h100"\n[sheet]\n{line}')


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"queries": 8, "keys": 4}, "a key for each query"),
        ({"queries": 8, "kv_heads": 5}, "multiple of kv_heads"),
        ({"queries": 8, "dtype": "fp8"}, "bf16 and fp16"),
        ({"queries": 8, "device": "n150"}, "Unknown n150 kernel"),
        ({"keys": 8}, "needs queries"),
    ],
)
def test_bad_attention_is_refused(keywords, message):
    with pytest.raises(tw.TiletwinError, match=message):
        attention(**keywords)

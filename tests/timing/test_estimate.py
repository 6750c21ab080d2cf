import itertools
import json

import pytest

import tiletwin as tw
from tiletwin._timing.calibration import shipped
from tiletwin._timing.ipu.kernels import KERNELS


def ipu(kernel, **keywords):
    return tw.estimate(kernel, device="ipu21", **keywords)


def matmul(device, m=4096, k=4096, n=4096, **keywords):
    return tw.estimate("matmul", m=m, k=k, n=n, device=device, **keywords)


@pytest.mark.parametrize(
    ("kernel", "keywords", "cycles"),
    [  # timed on a C600 by the authors of osmarks/ipu-stack, for its audit of 22 September 2026
        ("pack", {"dtype": "f8", "rows": 53, "cols": 192}, 29280),
        ("pack", {"dtype": "f8", "variant": "amp_left", "rows": 73, "cols": 32}, 2706),
        ("cast", {"variant": "linear; disjoint", "matrices": 1, "cols": 17664}, 5130),
        ("unpack", {"matrices": 2, "rows": 31, "cols": 65, "padded_rows": 32, "padded_cols": 66}, 33348),
        ("fill", {"cols": 192}, 426),
        ("gemm", {"dtype": "f8", "variant": "standard", "rows": 73, "k": 32, "cols": 1088}, 34998),
    ],
)
def test_the_audits_figures_are_reproduced(kernel, keywords, cycles):
    found = ipu(kernel, **keywords)
    assert found.cycles == pytest.approx(cycles, rel=0.005)
    assert found.seconds == pytest.approx(cycles / 1.5e9, rel=0.005)
    assert not found.outside
    assert found.thinly_measured == (kernel in ("pack", "unpack", "fill"))


def test_packs_that_the_fit_did_not_see():
    """The same audit's other two figures."""
    assert 20_970 <= ipu("pack", rows=105, cols=256).cycles <= 23_994
    assert ipu("pack", dtype="f8", rows=56, cols=288).cycles == pytest.approx(48_330, rel=0.06)


def test_a_thin_family_claims_no_error():
    found = ipu("fill", cols=192)
    assert found.error is None
    assert "not known" in repr(found)


def test_every_ipu_kernel_format_and_variant_has_a_price():
    for name, kernel in KERNELS.items():
        extra = {"k": 64} if "k" in kernel.extents else {"parts": 3} if "parts" in kernel.extents else {}
        for dtype, words, cols in itertools.product(kernel.models, itertools.product(*kernel.variants), (1, 98, 1152)):
            small, large = (
                ipu(name, dtype=dtype, variant="; ".join(words), rows=r, cols=cols, **extra) for r in (1, 49)
            )
            assert 200 < small.cycles <= large.cycles
            assert sum(large.breakdown.values()) == pytest.approx(large.cycles)


def test_ipu_costs_climb_in_steps_and_a_tail_can_make_less_work_slower():
    assert ipu("gelu", cols=16).cycles == ipu("gelu", cols=96).cycles < ipu("gelu", cols=94).cycles
    assert ipu("softmax", rows=7, cols=768).cycles == ipu("softmax", rows=12, cols=768).cycles
    quad, pair, halfword = (ipu("add", cols=2400, alignment=size).cycles for size in (8, 4, 2))
    assert quad < pair < halfword
    assert ipu("add", cols=2402).outside[0] == "no row has the pair loop"
    one, three = (ipu("reduce_add", blocks=blocks, cols=96, parts=4).cycles for blocks in (1, 3))
    assert 2 * one < three < 3 * one


def test_zero_panels_cost_less_than_full_ones():
    two, padded, four = (
        ipu("pack", variant="coefficient", rows=24, cols=cols, padded_cols=width).cycles
        for cols, width in ((32, 32), (32, 64), (64, 64))
    )
    assert two < padded < four


def test_copy_follows_the_published_counts_and_says_that_it_has_no_timing():
    assert ipu("copy", cols=1200).cycles - ipu("copy", cols=600).cycles == 100 * 2 * 6
    assert ipu("copy", cols=20, dtype="u32").cycles - ipu("copy", cols=10, dtype="u32").cycles == 230
    found = ipu("copy", rows=12, cols=8, variant="strided")
    assert (found.error, found.thinly_measured, len(found.outside)) == (None, True, 1)


def test_the_softmax_gap_is_reported_and_not_multiplied_in():
    one, six = (ipu("softmax", rows=rows, cols=768) for rows in (1, 6))
    assert six.cycles == one.cycles
    assert "20%" in six.notes[0]
    assert not one.notes


def test_a_revision_selects_the_kernel_of_that_date():
    families = [ipu("gelu", cols=96, revision=date).family for date in (None, 913, "0910", "0906b", "20270101")]
    assert [name.split("/")[2] for name in families] == ["0911", "0911", "0906c", "0906b", "0911"]
    assert ipu("gemm", rows=8, k=16, cols=16, revision="0901").family == "ipu21/gemm/pre0913"


def test_table_columns_and_the_short_forms_agree():
    n150 = tw.device("n150", dtype="bfloat8_b", math_fidelity="LoFi")
    short = matmul(n150, 512, 1024, 1024, grid=(8, 8), memory=("L1", "DRAM", "L1"), plan="tuned")
    cells = {"grid_x": "8", "grid_y": 8.0, "in0": "l1", "in1": "DRAM", "out": "L1", "config": "tuned", "row": 7}
    columns = matmul("wormhole", 512, 1024, 1024, dtype="bfloat8_b", fidelity="LoFi", block=float("nan"), **cells)
    assert short.cycles == columns.cycles
    assert not short.outside
    assert matmul("h100", dtype="fp8").cycles == matmul("hopper:dtype=e5m2").cycles


@pytest.mark.parametrize(
    ("device", "peak"),
    [  # the vendors' dense TFLOP/s
        ("v100", 125),
        ("a100", 312),
        ("a100:dtype=tf32", 156),
        ("h100", 989),
        ("h200", 989),
        ("h100:dtype=e4m3", 1979),
        ("h100:dtype=fp64", 67),
        ("n150:math_fidelity=HiFi4", 65.6),
        ("p150:math_fidelity=HiFi4", 152),
        ("p150:math_fidelity=HiFi4,grid=13x10", 180),
        ("b200", 2250),
        ("gb200", 2500),
        ("l40s", 362),
        ("rtx-pro-6000", 468),
        ("rtx4090", 165.2),
        ("mi250x", 191.5),
    ],
)
def test_a_large_matmul_comes_near_the_rated_peak_and_never_past_it(device, peak):
    assert 0.55 * peak < 2 * 8192**3 / matmul(device, 8192, 8192, 8192).seconds / 1e12 < peak


def test_the_h200_gains_only_where_memory_is_the_limit():
    gain = matmul("h100", 1, 16384, 16384).seconds / matmul("h200", 1, 16384, 16384).seconds
    assert 1.3 < gain < 4800 / 3350
    assert matmul("h100").seconds / matmul("h200").seconds < 1.01
    assert matmul("h200", 1, 16384, 16384).limit == "dram"
    assert "h200 has no timing" in matmul("h200").outside[0]


@pytest.mark.parametrize("m", [1, 100, 4096])
def test_dearer_settings_cost_more(m):
    ladders = [
        [f"n150:math_fidelity={fidelity}" for fidelity in ("LoFi", "HiFi2", "HiFi3", "HiFi4")],
        [f"p150:math_fidelity=LoFi,dtype={dtype}" for dtype in ("bfp4_b", "bfp8_b", "bf16/bfp8_b", "bf16", "fp32")],
        ["n150", "n150:fp32_dest_acc_en=true"],
        [f"h100:dtype={dtype}" for dtype in ("bf16", "tf32", "tf32x3")],
        ["h100:dtype=e4m3", "h100:dtype=e4m3,promote_every=128", "h100:dtype=e4m3,promote_every=32"],
    ]
    for ladder in ladders:
        times = [matmul(device, m).seconds for device in ladder]
        assert times == sorted(set(times)), ladder


def test_what_was_not_measured_is_flagged():
    assert not matmul("h100").outside
    assert matmul("h100:split_k=4").outside == ("no row has split_k",)
    assert matmul("h100:split_k=4").settings["split_k"] == 4
    assert matmul("a100", m=10**5).outside == ("m is 100000, and was measured from 1 to 8192",)
    assert "mma.sync" in matmul("h100:dtype=bf16,instruction=mma.sync").outside[0]
    assert "no row has bf16 at HiFi3" in matmul("n150:math_fidelity=HiFi3").outside


def test_the_grid_is_the_cards_unless_it_is_set():
    assert matmul("p150").settings["grid"] == "11x10"
    older = matmul("p150:grid=13x10")
    assert (
        older.cycles == matmul("p150", grid=(13, 10)).cycles == matmul("p150", grid_x=13).cycles < matmul("p150").cycles
    )
    assert matmul("p150:grid=13x10", grid="11x10").cycles == matmul("p150").cycles


def test_a_host_timer_has_a_larger_fixed_cost():
    assert matmul("a100", 64, 64, 64, timer="llmcompass").seconds > 25e-6 > 5e-6 > matmul("a100", 64, 64, 64).seconds


def test_models_have_about_a_dozen_parameters_at_most():
    assert max(len(family.parameters) for family in shipped().families.values()) <= 13


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: matmul("custom:dtype=fp16,block=8,align_bits=24"), tw.NotModelledError, r"under \[sheet\]"),
        (lambda: matmul("n300"), tw.NotModelledError, "n150, p150"),
        (lambda: matmul("a100", dtype="fp8"), tw.NotModelledError, "dtype=e4m3"),
        (lambda: matmul("h100", timer="deepbench"), tw.NotModelledError, "aiconfigurator, vidur"),
        (lambda: matmul("h100", m=0), tw.InputError, "m: Expected a number from 1"),
        (lambda: matmul("h100", m=1.5), tw.InputError, "whole number"),
        (lambda: matmul("h100", grid=(8, 8)), tw.InputError, "Unknown matmul keyword 'grid'"),
        (lambda: matmul("n150", grid=(9, 8)), tw.InputError, "at most 8x8"),
        (lambda: matmul("n150", grid=(8, 8), grid_x=4), tw.InputError, "given twice"),
        (lambda: matmul("n150", 16384, memory="L1"), tw.NotModelledError, "bytes of L1"),
        (lambda: matmul("ipu21"), tw.NotModelledError, "tiletwin plan"),
        (lambda: tw.estimate("fft", cols=8, device="h100"), tw.NotModelledError, "Choices: matmul"),
        (lambda: ipu("gleu", cols=8), tw.NotModelledError, "Did you mean gelu"),
        (lambda: ipu("gelu"), tw.InputError, "needs cols"),
        (lambda: ipu("gelu", cols=8, revision="0101"), tw.NotModelledError, "0906a"),
        (lambda: ipu("softmax", cols=8, variant="whole; split"), tw.InputError, "exclude each other"),
        (lambda: ipu("softmax", cols=8, padded_cols=4), tw.InputError, "less than cols"),
    ],
)
def test_refusals_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_command_prints_what_the_function_returns(cli):
    arguments = ("estimate", "cast", "rows=97", "cols=512", "variant=amp_left; shifted", "--device", "ipu21")
    expected = ipu("cast", rows=97, cols=512, variant="amp_left; shifted")
    assert cli(*arguments, "--json").json == json.loads(json.dumps(expected.as_dict()))
    assert f"{expected.cycles:,.0f} cycles" in cli(*arguments).out
    assert cli("estimate", "gelu", "96", "-d", "ipu21").status == 2

import contextlib
import itertools
import json
from pathlib import Path

import pytest

import tiletwin as tw
from tiletwin._timing.calibration import shipped
from tiletwin._timing.ipu.partitions import Grid
from tiletwin._timing.planning.request import read_space
from tiletwin._timing.planning.search import PlanSearch, price_plan
from tiletwin._timing.planning.space import Rejected
from tiletwin._timing.tensix.matmul import Blocks
from tiletwin._timing.tensix.placements import Placement

SMALL = ("plan", "mlp", "m=60", "k=256", "n=512", "tiles=48", "-d", "ipu21")


def space_of(workload, device, **keywords):
    return read_space(workload, tw.device(device), keywords, shipped())


def every_plan(space, choices):
    """With no bound, no dominance and no use of the layers' independence."""
    plans = []
    for chain in itertools.product(choices, repeat=len(space.layers)):
        with contextlib.suppress(Rejected):
            plans.append((chain, price_plan(space, chain)))
    return sorted((pair for pair in plans if pair[1].peak_bytes <= space.budget), key=lambda pair: pair[1].cycles)


@pytest.mark.parametrize(
    ("workload", "dtype", "keywords"),
    [
        ("gemm", "fp16", {"m": 7, "k": 4000, "n": 40, "tiles": 24}),
        ("gemm", "fp16", {"m": 96, "k": 160, "n": 16, "tiles": 20, "budget": 38_500}),
        ("gemm", "fp8", {"m": 50, "k": 900, "n": 100, "tiles": 24, "input": "device"}),
        ("mlp", "fp16", {"m": 5, "k": 200, "n": 300, "tiles": 8}),
        ("mlp", "fp8", {"m": 30, "k": 100, "n": 200, "tiles": 6, "budget": 58_000, "layout": "panels"}),
        ("mlp", "fp8", {"m": 30, "k": 100, "n": 200, "tiles": 6}),
        ("mlp", "fp16", {"m": 5, "k": 200, "n": 300, "tiles": 8, "layout": "rows"}),
    ],
)
def test_the_ipu_search_equals_exhaustive_enumeration(workload, dtype, keywords):
    space = space_of(workload, f"ipu21:dtype={dtype}", **keywords)
    choices = [
        Grid(*parts, batch, cast)
        for parts in itertools.product(range(1, space.tiles + 1), repeat=3)
        if parts[0] * parts[1] * parts[2] <= space.tiles
        for batch in range(1, parts[2]) or [0]
        for cast in space.links
    ]
    plans, search = every_plan(space, choices), PlanSearch(space, 4)
    assert search.plans[0].cycles == pytest.approx(plans[0][1].cycles)
    distinct = [
        plan.cycles for chain, plan in plans if all(space.canonical(*pair) == pair[1] for pair in enumerate(chain))
    ]
    assert [plan.cycles for plan in search.plans] == pytest.approx(distinct[:4])
    if "budget" in keywords:
        roomy = space_of(workload, f"ipu21:dtype={dtype}", **keywords | {"budget": None})
        assert PlanSearch(roomy, 4).plans != search.plans
    else:
        assert search.counts["branches pruned"]


def test_the_tensix_search_equals_exhaustive_enumeration():
    space = space_of("mlp", "n150", m=128, k=128, n=256, grid="2x2", budget=50_000)
    places = [(in0, "DRAM", out) for in0 in ("L1", "DRAM") for out in ("L1", "DRAM")]
    sizes = itertools.product((1, 2), (1, 2, 3, 4), (1, 2, 4, 8))
    plans = every_plan(space, [Placement(Blocks(*size), memory) for size in sizes for memory in places])
    search = PlanSearch(space, 4)
    assert [plan.cycles for plan in search.plans] == pytest.approx([plan.cycles for _, plan in plans[:4]])
    assert search.counts["over budget"]


def test_a_tensix_plan_costs_what_estimate_says():
    best = PlanSearch(space_of("gemm", "p150", m=4160, k=4160, n=4160), 1).plans[0]
    keywords = dict(item.split("=") for item in best.plan.split(","))
    assert tw.estimate("matmul", m=4160, k=4160, n=4160, device="p150", **keywords).cycles == pytest.approx(best.cycles)


def test_siglip_stays_above_the_matrix_units_floor():
    best = PlanSearch(space_of("siglip", "ipu21", batch=2), 1).plans[0]
    assert 2 * 76_735 < best.phases["up: gemm"] + best.phases["down: gemm"] < best.cycles < 2 * 172_158


# The audit of osmarks/ipu-stack, 22 September 2026: its two plans at batch 2, and the prices that it found stale.
AUDITED = {"28x13x4+18x3x27": 333_738, "26x14x4+14x6x17": 350_886}
STALE = """kernel,dtype,matrices,rows,cols,padded_rows,padded_cols,cycles
pack,f8,1,53,192,,,101771
pack,f8,1,73,32,,,23371
unpack,f16,2,31,65,32,66,18720
fill,u64,1,1,192,,,43
"""


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "cycles"), [(1, 200_514), (4, 571_104)])
def test_fp8_totals_are_those_of_the_audit(batch, cycles):
    assert tw.plan("siglip", batch=batch, device="ipu21:dtype=fp8").plans[0].cycles == pytest.approx(cycles, rel=0.15)


def test_the_audits_two_plans_are_ranked_and_stale_prices_choose_another(cli):
    Path("stale.csv").write_text(STALE)
    tw.audit("stale.csv", device="ipu21", fit="stale.toml")
    found = tw.plan("siglip", batch=2, device="ipu21:dtype=fp8", trace=list(AUDITED), against="stale.toml")
    assert [trace.priced.cycles for trace in found.traces] == pytest.approx(list(AUDITED.values()), rel=0.15)
    assert found.plans[0].cycles == pytest.approx(333_738, rel=0.15)
    assert sum(found.differences.values()) > 0
    assert next(iter(found.differences)) == "down: pack"
    assert {"pack", "unpack", "fill"} <= {name.split(": ")[1] for name in found.plans[0].phases}
    assert found.change.predicted_gain > found.error
    assert "differs by" in str(found)


def test_the_error_is_that_of_the_format():
    def error(**keywords):
        return tw.plan("gemm", m=8, k=64, n=64, tiles=4, device="ipu21", **keywords).error

    assert error() != error(dtype="fp8") > 0
    assert error(dtype="fp8", layout="panels") is error(layout="rows") is None


def test_a_plan_uses_the_devices_grid():
    def best(device, **keywords):
        return tw.plan("gemm", m=640, k=512, n=4576, device=device, **keywords).plans[0]

    assert best("p150") == best("p150", grid="11x10") != best("p150:grid=13x10") == best("p150", grid="13x10")


def test_the_perfetto_trace_lays_the_phases_end_to_end(cli):
    plans = cli(*SMALL, "--top", "2", "--perfetto", "plans.json", "--json").json["plans"]
    events = json.loads(Path("plans.json").read_text())["traceEvents"]
    for thread, plan in enumerate(plans, 1):
        slices = [event for event in events if (event["ph"], event["tid"]) == ("X", thread)]
        assert [event["name"] for event in slices] == list(plan["phases"])
        ends = [event["ts"] + event["dur"] for event in slices]
        assert [event["ts"] for event in slices] == [0, *ends[:-1]]
        assert ends[-1] == round(plan["cycles"])


def test_close_plans_are_ties(cli):
    report = cli(*SMALL, "--top", "60", "--json").json
    best = report["plans"][0]["cycles"]
    assert {plan["tie"] for plan in report["plans"]} == {True, False}
    assert all(plan["tie"] == (plan["cycles"] / best - 1 <= report["error"]) for plan in report["plans"])
    assert "predicted cycles" in cli(*SMALL).out


def test_a_trace_says_what_became_of_a_plan():
    search = PlanSearch(space_of("gemm", "ipu21", m=64, k=2048, n=64, tiles=48, budget=200_000), 3)
    best = search.plans[0].plan
    fates = {
        best: "best",
        search.plans[2].plan: "shown",
        best.split(",")[0] + ",batch=1": "outranked",
        "2x2x2": "pruned",
        "2x3x2": "dominated",
        "1x1x1": "over budget",
        "8x4x2": "invalid",
    }
    assert {text: search.trace(text).fate for text in fates} == fates


def test_two_calibrations_show_the_change_and_its_regressions(cli):
    Path("slow.csv").write_text(
        "kernel,cols,parts,cycles\n" + "".join(f"reduce_add,{48 * n},2,{9000 + 78 * n}\n" for n in (1, 9, 40))
    )
    cli("audit", "slow.csv", "-d", "ipu21", "--fit", "new.toml")
    arguments = (*SMALL, "--calibration", "new.toml", "--against", "shipped")
    change = cli(*arguments, "--json").json["change"]
    assert any("reduce" in name for name in change["old_choice"]["phases"])
    assert not any("reduce" in name for name in change["new_choice"]["phases"])
    assert change["predicted_gain"] > 0
    assert change["loss_if_old_is_right"] > 0
    assert change["slower_phases"]
    assert "regression" in cli(*arguments).out
    assert "the same plan" in cli(*SMALL, "--against", "shipped").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*SMALL, "budget=1KiB"), "No plan fits in 1,024 bytes"),
        ((*SMALL, "budget=lots"), "Expected bytes"),
        ((*SMALL, "--trace", "2x2x2"), "2 layer(s)"),
        ((*SMALL, "--trace", "2x2+2x2x2"), "looks like"),
        (("plan", "gemm", "m=99999", "k=99999", "n=64", "-d", "n150"), "12 GiB"),
        (("plan", "conv", "-d", "ipu21"), "Choices: gemm, mlp, siglip"),
        (("plan", "siglip", "-d", "h100"), "ipu21, n150, p150"),
        (("plan", "siglip", "batch=100000", "-d", "n150"), "extents up to"),
    ],
)
def test_refusals_name_the_cause(cli, arguments, message):
    outcome = cli(*arguments)
    assert outcome.status == 2
    assert message in outcome.err

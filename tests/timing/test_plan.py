import contextlib
import itertools
from pathlib import Path

import pytest

import tiletwin as tw
from tiletwin._timing.calibration import shipped
from tiletwin._timing.planning.ipu import Grid
from tiletwin._timing.planning.request import read_space
from tiletwin._timing.planning.search import PlanSearch, price_plan
from tiletwin._timing.planning.space import Rejected
from tiletwin._timing.planning.tensix import Placement
from tiletwin._timing.tensix_matmul import Blocks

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
        ("mlp", "fp8", {"m": 30, "k": 100, "n": 200, "tiles": 6, "budget": 58_000}),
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

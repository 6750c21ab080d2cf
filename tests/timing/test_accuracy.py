"""The models against timings from silicon."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._timing.calibration import shipped
from tiletwin._timing.cases import read_cases, select
from tiletwin._timing.fitting import fit
from tiletwin._timing.planning.request import read_space
from tiletwin._timing.planning.search import PlanSearch, parse_plan, price_plan
from tiletwin._timing.table import read_table

from support import shared

REFIT = Path(__file__).parents[2] / "scripts" / "refit_timing.py"


def rows_of(name):
    with shared(f"measurements/{name}").open() as stream:
        return list(csv.DictReader(stream))


def test_the_newest_ipu_kernels_meet_their_targets_under_cross_validation():
    script = runpy.run_path(str(REFIT))
    sources = [source for source in script["SOURCES"] if source[0].startswith("ipu21")]
    fitted = list(script["fit_kernels"](shared("measurements"), sources))
    errors = np.abs(np.concatenate(list({family.key.model: errors for family, errors in fitted}.values())))
    assert len(errors) == 60
    assert np.median(errors) < 0.02
    assert errors.mean() < 0.05
    for family, _ in fitted:
        assert shipped().families[family.key].parameters == pytest.approx(family.parameters, rel=0.02), "refit"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "cases", "target"),
    [
        ("tenstorrent_matmul.csv", "n150", "card=n150", 0.07),
        ("tenstorrent_matmul.csv", "p150", "card=p150", 0.04),
        ("aiconfigurator_a100_gemm.csv", "a100", "dtype=bf16", 0.10),
        ("aiconfigurator_h100_gemm.csv", "h100", "dtype=bf16", 0.08),
        ("aiconfigurator_h100_gemm.csv", "h100", "dtype=fp8", 0.08),
        ("aiconfigurator_more_gemm.csv", "b200", "card=b200,dtype=bf16", 0.08),
        ("aiconfigurator_more_gemm.csv", "b200", "card=b200,dtype=fp8", 0.08),
        ("aiconfigurator_more_gemm.csv", "b200", "card=b200,dtype=nvfp4", 0.08),
        ("aiconfigurator_more_gemm.csv", "l40s", "card=l40s,dtype=fp8", 0.12),
        ("deepbench_v100_gemm.csv", "v100", "dtype=fp16", 0.10),
    ],
)
def test_a_fit_on_two_thirds_of_the_rows_meets_the_target_on_the_rest(name, device, cases, target):
    table = select(read_table(shared(f"measurements/{name}")), [cases])
    rows = np.random.default_rng(1).permutation(len(table.rows))[:3000]
    table = table._replace(rows=[table.rows[row] for row in rows])
    found, unpriced = read_cases(table, tw.device(device), shipped())
    assert not unpriced
    job, shapes, cycles = found[0].job, [case.job.shape for case in found], np.array([case.cycles for case in found])
    cut = len(shapes) * 2 // 3
    refitted = fit(job.model, shapes[:cut], cycles[:cut], job.model.start)
    for parameters in (refitted, shipped().find(job.card, job.model, job.edition).parameters):
        assert np.abs(job.model.totals(shapes[cut:])(parameters) / cycles[cut:] - 1).mean() < target


def mean_error(rows, kernel, **more):
    def error(row):
        keywords = {key: cell for key, cell in row.items() if key not in ("card", "time_us")}
        return tw.estimate(kernel, device=row["card"], **keywords, **more).seconds * 1e6 / float(row["time_us"]) - 1

    return np.mean(np.abs([error(row) for row in rows]))


@pytest.mark.parametrize(("card", "target"), [("h100", 0.09), ("b200", 0.09), ("a100", 0.12)])
def test_attention_meets_its_targets(card, target):
    rows = [row for row in rows_of("aiconfigurator_attention.csv") if row["card"] == card]
    assert mean_error([row for row in rows if row["queries"] == "1"], "attention") < target
    assert mean_error([row for row in rows if row["queries"] != "1"][::3], "attention") < target


def test_the_newer_cards_gemms_meet_their_targets():
    rows = rows_of("aiconfigurator_more_gemm.csv")
    for dtype in ("bf16", "fp8", "nvfp4"):
        assert mean_error([row for row in rows if (row["card"], row["dtype"]) == ("b200", dtype)], "matmul") < 0.08
    # Many of these rows are quicker than DRAM could be, which only a warm cache allows.
    assert mean_error([row for row in rows if row["card"] == "l40s"][::3], "matmul", cache="warm") < 0.12


def test_vector_ops_follow_their_timings():
    rows = rows_of("llmcompass_a100_vector.csv")
    for op in ("softmax", "layernorm"):
        own = [{"card": "a100", **{key: x for key, x in row.items() if key != "op"}} for row in rows if row["op"] == op]
        assert mean_error(own, op, timer="llmcompass") < 0.08


def test_served_totals_are_close():
    models = runpy.run_path(str(REFIT))["MODELS"]
    errors = []
    for row in rows_of("served_models.csv"):
        if row["server"] == "trtllm":
            extents = {key: row[key] for key in ("batch", "prompt", "generate", "dtype")}
            found = tw.estimate_model(models[row["model"]], device=row["card"], **extents)
            errors.append(abs(found.served_token_seconds * 1e3 / float(row["token_ms"]) - 1))
    assert np.mean(errors) < 0.07
    assert max(errors) < 0.4


def test_each_ipu_row_can_be_passed_to_estimate_as_it_stands():
    errors = []
    for row in rows_of("ipu21_kernels.csv"):
        cycles = int(row.pop("cycles"))
        found = tw.estimate(row.pop("kernel"), device="ipu21", **row)
        errors += [abs(found.cycles / cycles - 1)] * (not found.notes)
    assert np.mean(errors) < 0.01


def test_the_manuals_table_gives_the_shipped_errors():
    lines = (REFIT.parents[1] / "docs" / "timing.md").read_text().splitlines()
    table = {cells[0].strip("`"): cells[1:4] for line in lines if (cells := line.strip("| ").split(" | "))}
    kernels = {key: key.card == "ipu21" and key.model != "exchange" for key in shipped().families}
    newest = {key[:2] if kernels[key] else key: family for key, family in shipped().families.items()}
    for family in newest.values():
        errors = [family.mean_error, family.median_error] if family.error is not None else []
        assert table[str(family.key)] == [f"{family.rows:,}", *([f"{x:.1%}" for x in errors] or ["not known"] * 2)]


def siglip_cycles(row):
    keywords = {"revision": row["revision"].split()[0], "dtype": row["dtype"]}
    space = read_space("siglip", tw.device("ipu21"), keywords, shipped())
    if not row["up_grid"]:
        return PlanSearch(space, 1).plans[0].cycles
    text = f"{row['up_grid']},batch={row['up_batch'] or 1}+{row['down_grid']},batch={row['down_batch']}"
    return price_plan(space, parse_plan(space, text)).cycles


@pytest.mark.slow
def test_plan_totals_are_close_and_rank_the_reduction_batching():
    rows = rows_of("ipu21_mlp_plans.csv")
    timed = [(row, int(row["cycles"]), siglip_cycles(row)) for row in rows]
    assert np.mean([abs(predicted / measured - 1) for _, measured, predicted in timed]) < 0.15
    alike = {"revision": "0906b", "up_result": "4x1", "down_result": "15x1", "down_weight_input": "standard"}
    batched = [pair for row, *pair in timed if (alike | {"tile_map": "identity"}).items() <= row.items()]
    assert len(batched) == 7
    assert sorted(batched) == sorted(batched, key=lambda pair: pair[1])

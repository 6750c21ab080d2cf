"""Refit the shipped timing parameters, and print their cross-validated errors.

python scripts/refit_timing.py ../shared/measurements
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

import tiletwin as tw
from tiletwin._timing.calibration import SHIPPED, Calibration, FittedModel, Key, age, to_toml
from tiletwin._timing.cases import read_cases, with_overrides
from tiletwin._timing.fitting import cross_validate, fit, fit_family
from tiletwin._timing.ipu.exchange import EXCHANGE, Traffic
from tiletwin._timing.ipu.movement import COPY
from tiletwin._timing.planning.request import read_space
from tiletwin._timing.planning.search import PlanSearch, parse_plan
from tiletwin._timing.table import read_table

AUDIT_REVISION = "0922"
# The file, the cells that it leaves unsaid, and replacements for cells that it spells its own way.
SOURCES = [
    ("ipu21_kernels.csv", {"device": "ipu21"}, {}),
    ("ipu21_audit_kernels.csv", {"device": "ipu21", "revision": AUDIT_REVISION}, {"unstated": "f8"}),
    ("tenstorrent_matmul.csv", {}, {}),
    ("aiconfigurator_a100_gemm.csv", {"device": "a100"}, {}),
    ("aiconfigurator_h100_gemm.csv", {"device": "h100"}, {}),
    ("deepbench_v100_gemm.csv", {"device": "v100"}, {}),
    ("vidur_gemm.csv", {"dtype": "fp16", "timer": "vidur"}, {}),
    ("llmcompass_a100_gemm.csv", {"device": "a100", "timer": "llmcompass"}, {}),
    (
        "neusight_linear_fp32.csv",
        {"kernel": "matmul", "dtype": "fp32", "timer": "neusight"},
        {
            "NVIDIA H100 80GB HBM3": "h100",
            "NVIDIA A100 80GB PCIe": "a100",
            "NVIDIA A100-PCIE-40GB": "a100",
            "Tesla V100-PCIE-32GB": "v100",
        },
    ),
]


def measured_cases(folder, sources):
    for name, cells, respelt in sources:
        table = with_overrides(read_table(folder / name), cells)
        for row in table.rows:
            row.cells.update({column: respelt[cell] for column, cell in row.cells.items() if cell in respelt})
            if row.cells.get("timer") == "neusight":
                del row.cells["grid_x"], row.cells["grid_y"]
            # The audit's GEMM and cast are those of 13 and 12 September, unchanged as far as one timing tells.
            if row.cells.get("revision") == AUDIT_REVISION:
                row.cells["revision"] = {"gemm": "0913", "cast": "0912"}.get(row.cells["family"], AUDIT_REVISION)
        cases, unpriced = read_cases(table, None)
        if unpriced:
            raise SystemExit(f"{name}, line {unpriced[0].line}: {unpriced[0].reason}")
        yield from cases


def fit_kernels(folder, sources=SOURCES):
    """Each family, with the cross-validated error of each of its rows."""
    groups = defaultdict(list)
    for case in measured_cases(folder, sources):
        groups[Key(case.job.card, case.job.model.name, case.job.edition)].append(case)
    earlier = {}
    for key in sorted(groups, key=lambda key: (key[:2], age(key.edition))):
        jobs = [case.job for case in groups[key]]
        model = jobs[0].model
        # A revision or timer starts from the one before it, except that published counts start afresh.
        prior = {**earlier.get(key[:2], model.start), **{name: model.start[name] for name in model.documented}}
        family, errors = fit_family(key, jobs, np.array([case.cycles for case in groups[key]]), prior)
        earlier[key[:2]] = family.parameters
        yield family, errors
    yield FittedModel(Key("ipu21", COPY.name, "0913"), COPY.start), np.array([])


def fit_exchange(folder, kernels):
    """Plans with a grid are fitted. The rest give only a total, which is held against the planner's best."""
    key = Key("ipu21", EXCHANGE.name, "0906")

    def space(row, parameters):
        calibration = kernels.updated([FittedModel(key, parameters)], 0)
        keywords = {"revision": row["revision"].split()[0], "dtype": row["dtype"]}
        return read_space("siglip", tw.device("ipu21"), keywords, calibration)

    def traffic(row):
        plans = space(row, EXCHANGE.start)
        text = "+".join(f"{row[f'{name}_grid']},batch={row[f'{name}_batch'] or 99}" for name in ("up", "down"))
        layers = [plans.work(index, grid, grid.cast)[0] for index, grid in enumerate(parse_plan(plans, text))]
        return Traffic(*np.sum([phase for phases in layers for phase in phases.values()], axis=0).tolist())

    with (folder / "ipu21_mlp_plans.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    gridded = [row for row in rows if row["up_grid"]]
    shapes, cycles = list(map(traffic, gridded)), np.array([float(row["cycles"]) for row in gridded])
    parameters = fit(EXCHANGE, shapes, cycles, EXCHANGE.start)
    totals = [
        PlanSearch(space(row, parameters), 1).plans[0].cycles / float(row["cycles"]) - 1
        for row in rows
        if not row["up_grid"]
    ]
    errors = np.array([*cross_validate(EXCHANGE, shapes, cycles, EXCHANGE.start), *totals])
    print(f"plans with a grid: {np.abs(errors[: len(gridded)]).mean():.1%}; without: {np.round(totals, 3)}")
    return FittedModel(key, parameters, len(rows), np.abs(errors).mean(), np.median(np.abs(errors))), errors


def report(name, errors):
    sizes = np.abs(errors)
    print(f"{name:<40}{len(sizes):>7}" + (f"{sizes.mean():>8.1%}{np.median(sizes):>8.1%}" if len(sizes) else ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    fitted = list(fit_kernels(folder))
    kernels = Calibration({family.key: family for family, _ in fitted})
    newest = {family.key.model: errors for family, errors in fitted if family.key.card == "ipu21"}
    fitted.append(fit_exchange(folder, kernels))
    print(f"{'family':<40}{'rows':>7}{'mean':>8}{'median':>8}")
    for family, errors in fitted:
        report(str(family.key), errors)
    report("ipu21, each kernel's newest revision", np.concatenate(list(newest.values())))
    SHIPPED.write_text(to_toml([family for family, _ in fitted], 0, "scripts/refit_timing.py"))


if __name__ == "__main__":
    main()

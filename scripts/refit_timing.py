"""Refit the shipped timing parameters, and print their cross-validated errors.

python scripts/refit_timing.py ../shared/measurements [kernels] [transfers] [plans] [server]

Each step builds on those before it. With none named, all are run.
"""

import argparse
import csv
import dataclasses
from collections import defaultdict
from pathlib import Path

import numpy as np

import tiletwin as tw
from tiletwin._families.matrix.sheet import DataSheet
from tiletwin._timing import vector
from tiletwin._timing.calibration import SHIPPED, FittedModel, Key, age, shipped, to_toml
from tiletwin._timing.cases import read_cases, with_overrides, with_workload
from tiletwin._timing.fitting import fit, fit_family
from tiletwin._timing.gpu.calls import GRAPH_TIMER
from tiletwin._timing.gpu.sheets import TIMED, product_card
from tiletwin._timing.ipu.exchange import EXCHANGE
from tiletwin._timing.ipu.movement import COPY
from tiletwin._timing.ipu.partitions import AUDIT_REVISION
from tiletwin._timing.language.config import read_decoder
from tiletwin._timing.language.estimate import SERVED, Serving
from tiletwin._timing.language.passes import SERVER, PassShape, kernel_calls
from tiletwin._timing.table import read_table
from tiletwin._timing.tensix import layout

# The file, the cells that it leaves unsaid, and replacements for cells that it spells its own way.
SOURCES = [
    ("ipu21_kernels.csv", {"device": "ipu21"}, {}),
    ("ipu21_audit_kernels.csv", {"device": "ipu21", "revision": AUDIT_REVISION}, {"unstated": "f8"}),
    ("tenstorrent_matmul.csv", {}, {}),
    ("aiconfigurator_a100_gemm.csv", {"device": "a100"}, {}),
    ("aiconfigurator_h100_gemm.csv", {"device": "h100"}, {}),
    ("aiconfigurator_more_gemm.csv", {}, {}),
    ("aiconfigurator_attention.csv", {}, {}),
    ("deepbench_v100_gemm.csv", {"device": "v100"}, {}),
    ("vidur_gemm.csv", {"dtype": "fp16", "timer": "vidur"}, {}),
    ("llmcompass_a100_gemm.csv", {"device": "a100", "timer": "llmcompass"}, {}),
    ("llmcompass_a100_vector.csv", {"device": "a100", "dtype": "fp16", "timer": "llmcompass"}, {}),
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
_LAYERS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
MODELS = {
    name: {**dict(zip(_LAYERS, extents, strict=True)), "num_key_value_heads": 8, "head_dim": 128}
    for name, extents in (("Llama-3.1-8B", (32, 4096, 14336, 32, 128256)), ("Qwen3-32B", (64, 5120, 25600, 64, 151936)))
}


def all_cases(table, device=None, calibration=None):
    cases, unpriced = read_cases(table, device, calibration or shipped())
    if unpriced:
        raise SystemExit(f"Line {unpriced[0].line}: {unpriced[0].reason}")
    return cases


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
        yield from all_cases(table)


def by_family(cases):
    groups = defaultdict(list)
    for case in cases:
        groups[Key(case.job.card, case.job.model.name, case.job.edition)].append(case)
    for key in sorted(groups, key=lambda key: (key[:2], age(key.edition))):
        yield key, [case.job for case in groups[key]], np.array([case.cycles for case in groups[key]])


def fit_kernels(folder, sources=SOURCES):
    """Each family, with the cross-validated error of each of its rows."""
    earlier = {}
    for key, jobs, cycles in by_family(measured_cases(folder, sources)):
        model = jobs[0].model
        # A revision or timer starts from the one before it, except that published counts start afresh.
        prior = {**earlier.get(key[:2], model.start), **{name: model.start[name] for name in model.documented}}
        family, errors = fit_family(key, jobs, cycles, prior)
        earlier[key[:2]] = family.parameters
        yield family, errors
    yield FittedModel(Key("ipu21", COPY.name, "0913"), COPY.start), np.array([])


def untimed_vector_ops(families):
    """A host timed the A100's, so in a graph they get a GEMM's launch. Tensix's get its matmul's launch and rate."""
    for model in (vector.POINTWISE, vector.NORM, vector.SOFTMAX):
        launch = families["a100", "matmul_16bit", GRAPH_TIMER].parameters["launch"]
        timed = families["a100", model.name, "llmcompass"].parameters
        yield FittedModel(Key("a100", model.name, GRAPH_TIMER), {**timed, "launch": launch, "overlap": 1.0})
    for name in ("n150", "p150"):
        card, p = layout.card_of(tw.device(name)), families[name, "matmul", layout.TIMER].parameters
        cycles_a_byte = (1 / p["dram_bytes_per_cycle"] + 1 / p["write_bytes_per_cycle"]) / 2
        loss = cycles_a_byte * card.dram_bytes_per_second / card.hertz - 1
        yield FittedModel(
            Key(name, vector.POINTWISE.name, layout.TIMER), {"launch": p["launch"], "dram_loss": loss, "overlap": 1.0}
        )


def kernels(folder):
    fitted = list(fit_kernels(folder))
    for family, errors in fitted:
        report(family.key, errors)
    newest = {family.key.model: errors for family, errors in fitted if family.key.card == "ipu21"}
    report("ipu21, each kernel's newest revision", np.concatenate(list(newest.values())))
    families = {family.key: family for family, _ in fitted}
    return [*families.values(), *untimed_vector_ops(families)]


def transfers(folder):
    """Each timed card is priced from its data sheet, with the parameters that it would get if it had no timings."""
    errors = defaultdict(list)
    for name, cells, _ in SOURCES:
        if not name.startswith("aiconfigurator"):
            continue
        table, cards = with_overrides(read_table(folder / name), cells), defaultdict(list)
        for row in table.rows[:: 1 + len(table.rows) // 8000]:
            card = row.cells.pop("card", None) or row.cells.pop("device")
            cards[card, row.cells.get("dtype")].append(row)
        for (card, dtype), rows in cards.items():
            if dtype == "nvfp4":  # no other card has timings of it
                continue
            like = "h100" if card != "h100" else "b200" if dtype == "fp8" else "a100"
            own = tw.device(card)
            left_out = dataclasses.replace(own, _chip=dataclasses.replace(own._chip, sheet=DataSheet(like=like)))
            for key, jobs, cycles in by_family(all_cases(table._replace(rows=rows), left_out)):
                parameters = shipped().find(like, jobs[0].model, key.edition).parameters
                missed = jobs[0].model.totals([job.shape for job in jobs])(parameters) / cycles - 1
                errors[key.model.removesuffix("_per_head"), f"{card} from {like}"].extend(missed)
    means = defaultdict(list)
    for (model, pair), missed in sorted(errors.items()):
        report(f"{model}, {pair}", missed)
        means[model].append(np.abs(missed).mean())
    return [
        dataclasses.replace(family, transfer_error=np.mean(means[model]))
        for key, family in shipped().families.items()
        if key.card in TIMED and (model := key.model.removesuffix("_per_head")) in means
    ]


def timed_plans(folder):
    table = with_workload(read_table(folder / "ipu21_mlp_plans.csv"))
    for row in table.rows:
        row.cells["revision"], _, remark = row.cells["revision"].partition(" ")
        row.cells.update({"input": "device"} if "device-side" in remark else {})
    audited = with_overrides(with_workload(read_table(folder / "ipu21_audit_mlp.csv")), {"dtype": "f8"})
    # A plan that stale prices chose says nothing of the best, unless it is known.
    known = [row for row in audited.rows if row.cells["stage"] == "final" or "up_k" in row.cells]
    return table._replace(rows=table.rows + known)


def plans(folder):
    """A total with no plan is held against the planner's best, which follows the parameters, so the fit is repeated."""
    table = timed_plans(folder)
    fitted = [
        FittedModel(Key("ipu21", EXCHANGE.name, edition), EXCHANGE.start)
        for edition in ("0906", "0907", AUDIT_REVISION)
    ]
    for _ in range(3):
        cases, fitted, prior = all_cases(table, tw.device("ipu21"), shipped().updated(fitted, 0)), [], EXCHANGE.start
        for key, jobs, cycles in by_family(cases):
            family, errors = fit_family(key, jobs, cycles, prior)
            prior = fitted[0].parameters if fitted else family.parameters
            fitted.append(family)
            report(key, errors)
    return fitted


def served_rows(folder):
    """Each row, with its mean step and the share of other requests' prompts that falls to it."""
    with (folder / "served_models.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    for row in rows:
        batch, prompt, generate = (int(row[name]) for name in ("batch", "prompt", "generate"))
        model, fp8 = read_decoder(MODELS[row["model"]]), row["dtype"] != "bf16"
        # The fp8 rows' times grow with the context as an fp8 cache would make them.
        linear = tw.device(row["card"], dtype="e4m3" if fp8 else None)
        serving = Serving(linear, tw.device(row["card"]), "fp8" if row["dtype"] == "fp8" else None, shipped())
        step = np.array(serving.shape(kernel_calls(model, batch, 1, prompt + 1, generate), batch))
        prefill = np.array(serving.shape(kernel_calls(model, 1, prompt, prompt), 1))
        cycles = float(row["token_ms"]) / 1e3 * product_card(row["card"]).hertz
        yield row, PassShape(*(step + prefill * (batch - 1) / generate)), cycles


def server(folder):
    """Each model is priced by a fit to the other. Only TensorRT-LLM's rows steer it: see docs/language-models.md."""
    rows, shapes, cycles = zip(*served_rows(folder), strict=True)
    cycles, models = np.array(cycles), np.array([row["model"] for row in rows])
    steers = np.array([row["server"] == "trtllm" for row in rows])

    def fitted_on(chosen):
        return fit(SERVER, [shapes[row] for row in np.flatnonzero(chosen)], cycles[chosen], SERVER.start)

    errors = np.empty(len(rows))
    for model in MODELS:
        left_out = models == model
        errors[left_out] = (SERVER.totals(shapes)(fitted_on(steers & ~left_out)) / cycles - 1)[left_out]
        report(f"{model} left out, TensorRT-LLM", errors[left_out & steers])
    report("other servers", errors[~steers])
    sizes = np.abs(errors[steers])
    key = Key(SERVED[0], SERVER.name, SERVED[1])
    return [FittedModel(key, fitted_on(steers), len(sizes), sizes.mean(), np.median(sizes))]


def report(name, errors):
    sizes = np.abs(errors)
    figures = f"{sizes.mean():>8.1%}{np.median(sizes):>8.1%}{sizes.max():>8.0%}" if len(sizes) else ""
    print(f"{name!s:<48}{len(sizes):>7}{figures}", flush=True)


def main():
    steps = {step.__name__: step for step in (kernels, transfers, plans, server)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*")
    arguments = parser.parse_args()
    print(f"{'family':<48}{'rows':>7}{'mean':>8}{'median':>8}{'worst':>8}")
    for name in arguments.steps or steps:
        families = shipped().updated(steps[name](arguments.folder), 0).families
        ordered = sorted(families.values(), key=lambda family: (family.key[:2], age(family.key.edition)))
        SHIPPED.write_text(to_toml(ordered, 0, "scripts/refit_timing.py"))
        shipped.cache_clear()


if __name__ == "__main__":
    main()

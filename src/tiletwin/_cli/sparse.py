"""`tiletwin sparse`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED, print_fields, print_json, print_table, print_text, showing_progress
from tiletwin._errors import InputError, unknown

if TYPE_CHECKING:
    from tiletwin.sparse_core import Config, Kernel, Point, Report, Simulation
    from tiletwin.sparse_core._simulate import Options

_SPACING = "Of a convolution: one number, or one for each axis, as in 2,1. The default is {}."
_DENSITIES = "Sweep random matrices with these shares of non-zeros in {}, such as 1,0.5,0.1."


def sparse(
    operands: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[A B]",
            help=f"Two matrices, a convolution's input and filters, or a model's inputs. {options.ARRAY_HELP}",
        ),
    ] = None,
    op: Annotated[
        str | None, typer.Option(metavar="matmul|conv", help="The default is conv if B has four axes, or else matmul.")
    ] = None,
    stride: Annotated[str | None, typer.Option(metavar="N", help=_SPACING.format(1))] = None,
    padding: Annotated[str | None, typer.Option(metavar="N", help=_SPACING.format(0))] = None,
    dilation: Annotated[str | None, typer.Option(metavar="N", help=_SPACING.format(1))] = None,
    groups: Annotated[int | None, typer.Option(metavar="N", help="Of a convolution. The default is 1.")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="A PyTorch model, (model, inputs), or a function that returns one."),
    ] = None,
    prune: Annotated[
        list[str] | None,
        typer.Option(metavar="[MODULE=]HOW", help="A model's weights: 2:4, none, or a share to remove, such as 80%."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option("--device", "-d", metavar="DEVICE", help="Round as this device's unit does, such as v100."),
    ] = None,
    a_density: Annotated[str | None, typer.Option(metavar="LIST", help=_DENSITIES.format("A"))] = None,
    b_density: Annotated[str | None, typer.Option(metavar="LIST", help=_DENSITIES.format("B"))] = None,
    size: Annotated[str | None, typer.Option(metavar="MxKxN", help="Of a sweep. The default is 512, a cube.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A gpgpusim.config to read.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change parameters: buffer_banks=8.")
    ] = None,
    kernel: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What each warp runs: our dialect, or PTX.")
    ] = None,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="What the dense core runs, as PTX.")] = None,
    entry: Annotated[str | None, typer.Option(metavar="NAME", help="Which kernel of a PTX module to read.")] = None,
    sample: Annotated[str | None, typer.Option(metavar="N", help="How many thread blocks to step, or all.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the sample and a sweep's matrices.")] = 0,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Save the result.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a sweep's or a model's speedups.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a pipeline trace for Perfetto.")] = None,
    trace_cycles: Annotated[int, typer.Option(metavar="N", help="The length of that trace.")] = 1000,
    resume: options.Resume = None,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Simulate a tensor core that skips zeros in both operands, against dense and 2:4 cores."""
    from tiletwin import sparse_core
    from tiletwin._cluster import connected
    from tiletwin._files.atomic import require_writable
    from tiletwin._files.saving import require_savable, save
    from tiletwin._files.sources import load_all
    from tiletwin._files.spec import parse_spec
    from tiletwin._plots import require_plottable
    from tiletwin.sparse_core._heat_map import draw_heat_map
    from tiletwin.sparse_core._model_file import load_model, split_source, users_code
    from tiletwin.sparse_core._perfetto import trace_length
    from tiletwin.sparse_core._simulate import Options
    from tiletwin.sparse_core._sweep import simulate_point

    operands = operands or []
    if model is None and len(operands) != 2 and (operands or (a_density, b_density) == (None, None)):
        raise InputError(
            "Give two arrays, or densities to sweep, as in --a-density 1,0.5 --b-density 1,0.2, or --model net.py:build"
        )
    machine = sparse_core.read_gpgpusim(config) if config else sparse_core.Config()
    machine = machine.changed(",".join(settings or []))
    destination = None if output is None else parse_spec(output)
    if destination:
        require_savable(destination)
    inputs = [*(parse_spec(operand).path for operand in operands), *filter(None, (config, kernel, baseline))]
    inputs += [] if model is None else [split_source(model)[0]]
    outputs = [path for path in (destination.path if destination else None, trace, plot) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError("--output, --trace and --plot need different files.")
    for path in outputs:
        require_writable(path, inputs)
    trace_length(trace_cycles)
    if plot and (model or not operands):
        require_plottable(plot)
    if model is None:
        _refuse("needs --model", prune=prune or None)
    if not (kernel or baseline):
        _refuse("needs --kernel or --baseline", entry=entry)
    geometry: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    sweeping = {"a_density": a_density, "b_density": b_density, "size": size, "resume": resume, "scheduler": scheduler}
    programs = {name: _read_kernel(path, entry) for name, path in (("kernel", kernel), ("baseline", baseline)) if path}
    untimed = {name: program.left_out for name, program in programs.items() if program.is_ptx}
    how = Options(config=machine, device=device, sample=sample, seed=seed, threads=threads)
    how["kernel"], how["baseline"] = programs.get("kernel"), programs.get("baseline")

    if model is not None:
        _refuse("is for a sweep, not a model", **sweeping)
        _refuse("needs two arrays, not a model", op=op, output=output, trace=trace, **geometry)
        methods = {pattern.strip() or "*": x for pattern, _, x in (item.rpartition("=") for item in prune or [])}
        arrays = load_all(*operands)
        with showing_progress("sparse") as how["progress"], users_code(model):
            layers = sparse_core.simulate_model(*load_model(model, arrays), prune=methods, **how)
        if as_json:
            print_json(layers.as_dict() | _context(untimed))
        else:
            print_text("\n".join([str(layers), *(f"The {name} is {text}." for name, text in _ptx_rows(untimed))]))
        if plot:
            layers.plot(plot)
        correct = all(layer.correct is not False for layer in layers.layers)
    elif operands:
        _refuse("is for a sweep, not two arrays", **sweeping, plot=plot)
        if "kernel" in untimed:
            _refuse("needs a result, and PTX is only timed", output=output)
        a, b = load_all(*operands)
        with showing_progress("sparse") as how["progress"]:
            op, simulation = _simulate(a, b, op, geometry, how)
        if destination:
            save(destination, simulation.result)
        if trace:
            simulation.write_trace(trace, trace_cycles)
        _print_simulation(simulation, op, untimed, as_json)
        correct = simulation.correct is not False
    else:
        _refuse("needs two arrays", op=op, kernel=kernel, baseline=baseline, device=device, output=output, **geometry)
        points = _points("512" if size is None else size, a_density, b_density, seed, machine, sample)
        if len(points) > 1:
            _refuse("needs two arrays, or one pair of densities", trace=trace)
        with connected(scheduler) as client, showing_progress("sparse") as progress:
            reports = sparse_core.sweep(points, threads=threads, client=client, resume=resume, progress=progress)
        _print_sweep(points, reports, as_json)
        if plot:
            draw_heat_map(plot, points, reports)
        if trace:
            simulate_point(points[0]).write_trace(trace, trace_cycles)
        correct = all(report.correct for report in reports)
    if not correct:
        raise typer.Exit(FAILED)


def _refuse(reason: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}.")


def _evidence() -> str:
    from tiletwin.sparse_core._simulate import EVIDENCE

    return EVIDENCE


def _read_kernel(path: Path, entry: str | None) -> Kernel:
    from tiletwin.sparse_core import parse
    from tiletwin.sparse_core._text_files import LARGEST_KERNEL, read_small_text

    text = read_small_text(path, LARGEST_KERNEL)
    try:
        return parse(text, entry=entry)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _simulate(a: Any, b: Any, op: str | None, geometry: dict[str, Any], how: Options) -> tuple[str, Simulation]:
    from tiletwin.sparse_core import simulate, simulate_conv

    if op not in (None, "matmul", "conv"):
        raise InputError(unknown("op", op, ("matmul", "conv")))
    if op == "matmul" or (op is None and b.ndim != 4):
        _refuse("is for a convolution, whose filters have four axes unless --op conv is given", **geometry)
        return "matmul", simulate(a, b, **how)
    given: dict[str, Any] = {
        key: re.split("[x,]", x) if isinstance(x, str) else x for key, x in geometry.items() if x is not None
    }
    try:
        return "conv", simulate_conv(a, b, **given, **how)
    except InputError as error:
        if op or given or a.shape[-1:] != b.shape[-2:-1]:
            raise
        raise InputError(f"{error} For a batched matmul, add --op matmul.") from None


def _densities(text: str | None) -> list[float]:
    if text is None:
        return [1.0]
    try:
        items = re.split(r"[,;\s]+", text.strip())
        return list(dict.fromkeys(float(x[:-1]) / 100 if x.endswith("%") else float(x) for x in items))
    except ValueError:
        raise InputError(f"Densities look like 1,0.5,0.1 or 50%, not {text!r}.") from None


def _points(size: str, a: str | None, b: str | None, seed: int, config: Config, sample: str | None) -> list[Point]:
    from tiletwin.sparse_core import Point

    lengths = [length.strip() for length in re.split("[x*,]", size.lower())]
    if len(lengths) not in (1, 3) or not all(re.fullmatch("[0-9]{1,10}", length) for length in lengths):
        raise InputError(f"A size looks like 512 or 1024x4096x512, not {size!r}.")
    m, k, n = map(int, lengths * (3 // len(lengths)))
    return [Point(m, k, n, x, y, seed, config, sample) for x in _densities(a) for y in _densities(b)]


def _cycles(report: Report) -> str:
    low, high = report.interval
    return f"{report.cycles:,}" + (f" ({low:,} to {high:,})" if low < high else "")


def _limit(report: Report) -> str:
    return max(report.limits, key=report.limits.__getitem__).upper()


def _skipped(report: Report) -> str:
    return f"{report.skipped_ommas / max(1, report.ommas + report.skipped_ommas):.1%}"


def _stalls(report: Report) -> list[str]:
    """Largest first, as shares of all issue slots."""
    slots = report.instructions + sum(report.stalls.values())
    ranked = sorted(report.stalls.items(), key=lambda item: -item[1])
    return [f"{cause.replace('_', ' ')} {count / slots:.1%}" for cause, count in ranked if count] or ["none"]


def _context(untimed: dict[str, tuple[str, ...]]) -> dict[str, object]:
    return {"evidence": _evidence()} | ({"ptx_left_out": untimed} if untimed else {})


def _ptx_rows(untimed: dict[str, tuple[str, ...]]) -> list[tuple[str, str]]:
    return [
        (name, "PTX, whose addresses are not followed" + f"; these take no time: {', '.join(others)}" * bool(others))
        for name, others in untimed.items()
    ]


def _print_simulation(report: Simulation, op: str, untimed: dict[str, tuple[str, ...]], as_json: bool) -> None:
    from tiletwin.sparse_core._model import product_shape

    if as_json:
        print_json(report.as_dict() | {"op": op} | _context(untimed))
        return
    verdict = "matches" if report.correct else "DIFFERS from"
    if report.correct is None:
        results = [("result", "none, since PTX is only timed")]
    elif report.device and report.correct:
        results = [
            ("result", f"rounded as {report.device} (max abs error {report.max_abs_error:.3g})"),
            ("rounding", str(report.device.evidence)),
        ]
    else:
        results = [("result", f"{verdict} a dense product (max abs error {report.max_abs_error:.3g})")]
    sampled = "; the range is a 95% interval" if report.interval[0] < report.interval[1] else ""
    dropped = 100 * report.two_four_dropped
    pruned = f", if {dropped:.2g}% of one operand's non-zeros are pruned" if dropped else ""
    print_fields(
        [
            ("product", product_shape(report) + ", from a convolution" * (op == "conv")),
            ("density", f"A {report.a_density:.1%}, B {report.b_density:.1%}"),
            ("cycles", f"{_cycles(report)}, limited by {_limit(report)}"),
            ("speedup over dense", f"{report.speedup_dense:.2f} ({report.dense_cycles:,} cycles)"),
            ("speedup over 2:4", f"{report.speedup_two_four:.2f} ({report.two_four_cycles:,} cycles{pruned})"),
            ("OHMMAs", f"{report.ommas:,} run, {report.skipped_ommas:,} skipped ({_skipped(report)})"),
            (
                "bank conflicts",
                f"{report.buffer_conflicts:,} in the buffer, {report.register_conflicts:,} in registers",
            ),
            *(("" if place else "stalls", text) for place, text in enumerate(_stalls(report))),
            ("thread blocks", f"{report.stepped_blocks:,} of {report.blocks:,} stepped{sampled}"),
            *_ptx_rows(untimed),
            *results,
            ("evidence", _evidence()),
        ]
    )


def _print_sweep(points: list[Point], reports: list[Report], as_json: bool) -> None:
    pairs = list(zip(points, reports, strict=True))
    if as_json:
        rows = [{"asked": {"a_density": p.a_density, "b_density": p.b_density}} | r.as_dict() for p, r in pairs]
        print_json({"points": rows, "seed": points[0].seed, "config": points[0].config, "evidence": _evidence()})
        return
    print_table(
        ("A", "B", "cycles", "limit", "over dense", "over 2:4", "skipped", "buffer conflicts", "main stall", "result"),
        (
            (
                f"{point.a_density:g}",
                f"{point.b_density:g}",
                _cycles(report),
                _limit(report),
                f"{report.speedup_dense:.2f}",
                f"{report.speedup_two_four:.2f}",
                _skipped(report),
                f"{report.buffer_conflicts:,}",
                _stalls(report)[0],
                "matches" if report.correct else "DIFFERS",
            )
            for point, report in pairs
        ),
    )
    print_text(f"\n{points[0].m} x {points[0].k} x {points[0].n}; {_evidence()}")

"""`tiletwin run`."""

from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.compare import finish_with_score
from tiletwin._cli.output import print_fields, print_json, showing_progress
from tiletwin._errors import InputError


def run(
    op: options.OpName,
    operands: options.Operands,
    device: options.DeviceText,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Save the result.")] = None,
    gate: options.Gate = None,
    score: Annotated[bool, typer.Option(help="Score the result against the float64 reference.")] = True,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    **op_options: str | bool | None,
) -> None:
    """Predict an op's bits on a device, and score them against the float64 reference."""
    from tiletwin._cli.calls import device_data, read_command
    from tiletwin._cluster import connected
    from tiletwin._devices.scaling import ADVICE
    from tiletwin._files.atomic import require_writable
    from tiletwin._files.saving import require_savable, save
    from tiletwin._files.spec import parse_spec
    from tiletwin._formats.catalogue import is_format
    from tiletwin._ops.catalogue import resolve
    from tiletwin._ops.overflow import misfit
    from tiletwin._scoring.compare import compare
    from tiletwin._scoring.gates import parse_gate

    if gate is not None:
        parse_gate(gate)
        if not score:
            raise InputError("--gate needs the score, so it cannot go with --no-score.")
    call = read_command(op, operands, device, op_options)
    destination = None if output is None else parse_spec(output)
    if destination:
        require_savable(destination)
        require_writable(destination.path, call.files)
    resolved = resolve(op, **call.arguments, device=call.device)
    if scheduler and not call.op.spreads:
        raise InputError("Of the ops, only a matrix product has enough work for its bytes to gain from --scheduler.")
    arguments = call.op.read(call.arguments)
    with connected(scheduler) as client, showing_progress(call.op.name) as progress:
        result = call.op.run(call.device, arguments, threads, progress, client)
    if destination:
        save(destination, result)

    saved = destination.name if destination else None
    data = {"op": call.op.name, **device_data(resolved), "shape": result.shape, "output": saved}
    rows = [*resolved._rows(), ("result", f"{result.shape}" + (f", saved in {saved}" if saved else ""))]
    if beyond := misfit(call.op.geometry(arguments), resolved):
        data["warning"] = f"Without a scale, {beyond}. {ADVICE}"
        rows.append(("warning", data["warning"]))
    if score:
        out_dtype = resolved.settings["out_dtype"]
        scored = compare(call.op.reference(**call.arguments), result, dtype=out_dtype if is_format(out_dtype) else None)
        finish_with_score(scored, gate, as_json, data, [*rows, ("scored against", "the float64 reference")])
    elif as_json:
        print_json(data)
    else:
        print_fields(rows)

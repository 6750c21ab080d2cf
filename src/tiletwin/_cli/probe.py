"""`tiletwin probe`."""

from __future__ import annotations

import re
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED, print_json, print_table, print_text
from tiletwin._errors import InputError

if TYPE_CHECKING:
    from tiletwin._probing.fit import Probed

TARGET_HELP = "cuda, torch, torch:cpu, numpy, FILE.py:FUNCTION, a capture's .npz file, or a device to emulate."
Dtype = Annotated[str | None, typer.Option(metavar="FORMAT", help="The format of a and b. The default is fp16.")]
Accumulate = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="The format of c and the result. The default is fp32.")
]
Instruction = Annotated[
    str | None, typer.Option(metavar="NAME", help="For cuda or a device: wmma, mma.sync or wgmma, as in mma.sync.k8.")
]


def probe(
    target: Annotated[
        str | None, typer.Option("--target", "-t", "--device", "-d", metavar="TARGET", help=TARGET_HELP)
    ] = None,
    dtype: Dtype = None,
    accumulate: Accumulate = None,
    instruction: Instruction = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.toml", help="Save the fitted device.")
    ] = None,
    in_hex: Annotated[bool, typer.Option("--hex", help="Show each probe's inputs and outputs as bits.")] = False,
    kit: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write inputs and a script for a card elsewhere, and stop.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find a matrix unit's arithmetic from its results, and fit a device to it."""
    from tiletwin._files.atomic import require_writable
    from tiletwin._probing.fit import probe as run_probe

    if kit is not None:
        if target or instruction or output:
            raise InputError("--kit only writes questions, so it cannot go with --target, --instruction or --output.")
        _write_kit(kit, dtype, accumulate, as_json)
        return
    if target is None:
        raise InputError(f"Name a target with --target: {TARGET_HELP}")
    if output:
        require_writable(output, [Path(target), Path(target.rpartition(":")[0])])
    result = run_probe(target, dtype, accumulate, instruction=instruction)
    saved = output if result.device else None
    if saved:
        result.save(saved)
    if as_json:
        print_json(result.as_dict() | {"output": saved})
    else:
        _print_probes(result, in_hex)
        print_text(f"{result}\n\nThe device is saved in {saved}." if saved else result)
    if result.device is None:
        raise typer.Exit(FAILED)


def _write_kit(folder: Path, dtype: str | None, accumulate: str | None, as_json: bool) -> None:
    from tiletwin._probing.dots import Formats
    from tiletwin._probing.kit import write_kit

    inputs, script = write_kit(folder, Formats.named(dtype or "fp16", accumulate))
    if as_json:
        print_json({"inputs": inputs, "script": script})
    else:
        print_text(f"Wrote {inputs} and {script}. On the machine with the card, run: python {script.name}")
        print_text("Then give the results.npz that it writes to tiletwin probe or tiletwin verify, as --target.")


def _short(x: float) -> str:
    return f"{x:g}" if x.is_integer() and abs(x) < 1000 else re.sub(r"\.?0*p", "p", x.hex())


def _print_probes(result: Probed, in_hex: bool) -> None:
    from tiletwin._probing.suite import GROUPS

    if not result.probes:
        return
    if result.probes_ran_on != "target":
        print_text("Recorded results cannot answer new questions, so these probes ran on the fitted device.\n")
    for group, title in GROUPS.items():
        print_text(f"{group}. {title}")
        findings = [finding for finding in result.probes if finding.probe.startswith(group)]
        rows = [
            (f"  {x.probe}", x.title, x.finding, ", ".join(map(_short, dict.fromkeys(x.results)))) for x in findings
        ]
        if in_hex:
            for row, finding in zip(rows, findings, strict=True):
                print_table(None, [row])
                for example in finding.examples:
                    print_text(indent(str(example), " " * 6))
        else:
            print_table(None, rows)
        print_text()

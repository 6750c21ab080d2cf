"""`tiletwin probe`."""

from __future__ import annotations

from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED, print_json, print_text
from tiletwin._errors import InputError

if TYPE_CHECKING:
    from tiletwin._probing.fit import Probed

TARGET_HELP = "cuda, torch, torch:cpu, numpy, FILE.py:FUNCTION, a capture's .npz file, or a device to emulate."
Dtype = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="The format of a and b, such as bf16 or mxfp4. The default is fp16."),
]
Accumulate = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="The format of c and the result. The default is fp32.")
]
Instruction = Annotated[
    str | None, typer.Option(metavar="NAME", help="For cuda or a device: wmma, mma.sync or wgmma, as in mma.sync.k8.")
]
Shape = Annotated[
    str | None, typer.Option(metavar="MxNxK", help="The one shape that the target's kernel takes, such as 16x16x16.")
]


def probe(
    target: Annotated[str | None, typer.Option("--target", "-t", metavar="TARGET", help=TARGET_HELP)] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device", "-d", metavar="DEVICE", help="The device whose results the probes expect. Alone, the target."
        ),
    ] = None,
    dtype: Dtype = None,
    accumulate: Accumulate = None,
    instruction: Instruction = None,
    shape: Shape = None,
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
        _write_kit(kit, device, dtype, accumulate, shape, as_json)
        return
    if target is None:
        target, device = device, None
    if target is None:
        raise InputError(f"Name a target with --target: {TARGET_HELP}")
    if output:
        require_writable(output, [Path(target), Path(target.rpartition(":")[0])])
    result = run_probe(target, dtype, accumulate, instruction=instruction, shape=shape, device=device)
    saved = output if result._device_file else None
    if saved:
        result.save(saved)
    if as_json:
        print_json(result.as_dict() | {"output": saved})
    else:
        if in_hex:
            _print_bits(result)
        print_text(f"{result}\n\nThe device is saved in {saved}." if saved else result)
        if output and result.device and not saved:
            print_text(f"\nNothing is saved, since a device file cannot describe Tensix. Name it as {result.device}")
    if result.device is None or (device and not result.as_expected):
        raise typer.Exit(FAILED)


def _write_kit(
    folder: Path, device: str | None, dtype: str | None, accumulate: str | None, shape: str | None, as_json: bool
) -> None:
    from tiletwin._probing.dots import Formats
    from tiletwin._probing.kit import write_kit
    from tiletwin._probing.targets.devices import formats_of, is_tensix, unit_device

    model = unit_device(device, dtype, accumulate) if device else None
    formats = formats_of(model) if model else Formats.named(dtype or "fp16", accumulate)
    inputs, script = write_kit(folder, formats, shape)
    if as_json:
        print_json({"inputs": inputs, "script": script})
        return
    argument = " FILE.py:FUNCTION" if shape else " ttnn" if model and is_tensix(model) else ""
    print_text(f"Wrote {inputs} and {script}, for {formats}.")
    print_text(f"On the machine with the card, run: python {script.name}{argument}")
    print_text("Then give the results.npz that it writes to tiletwin probe or tiletwin verify, as --target.")


def _print_bits(result: Probed) -> None:
    for finding in result.probes:
        if finding.examples:
            examples = indent("\n".join(map(str, finding.examples)), "    ")
            print_text(f"{finding.probe}  {finding.title}\n{examples}\n")

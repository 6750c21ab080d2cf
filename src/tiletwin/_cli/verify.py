"""`tiletwin verify`."""

from pathlib import Path
from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import FAILED, print_json, print_text
from tiletwin._cli.probe import TARGET_HELP, Accumulate, Dtype, Instruction, Shape


def verify(
    target: Annotated[str, typer.Option("--target", "-t", metavar="TARGET", help=TARGET_HELP)],
    device: Annotated[
        str | None,
        typer.Option("--device", "-d", metavar="DEVICE", help="The model. For cuda and torch, the card's own."),
    ] = None,
    dtype: Dtype = None,
    accumulate: Accumulate = None,
    instruction: Instruction = None,
    shape: Shape = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the cases' values.")] = 0,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Mismatches to print.")] = 3,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", "--save", metavar="FILE.npz", help="Save the capture.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run edge cases on a target and on its model, and compare the bits. --target torch checks a whole card."""
    from tiletwin._cli.calls import device_data
    from tiletwin._probing.verify import verify as run_cases

    found = run_cases(
        target,
        device,
        dtype=dtype,
        accumulate=accumulate,
        instruction=instruction,
        shape=shape,
        seed=seed,
        show=show,
        output=output,
    )
    if as_json:
        print_json(found.as_dict() | device_data(found.device) | {"output": output})
    else:
        print_text(f"{found}\n\nThe capture is saved in {output}." if output else found)
    if not found.passed:
        raise typer.Exit(FAILED)

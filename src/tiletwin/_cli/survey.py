"""`tiletwin survey`."""

from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_json, showing_progress


def survey(
    op: options.OpName,
    operands: options.Operands,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT", help="The operands' format. The default is bf16, or their own if it is as narrow."
        ),
    ] = None,
    out_dtype: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="The result's format. The default is each chip's own.")
    ] = None,
    device: Annotated[
        list[str] | None,
        typer.Option("--device", "-d", metavar="DEVICE", help="Compare these devices instead. Give it once for each."),
    ] = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    **op_options: str | bool | None,
) -> None:
    """Run an op on every chip that has the format, and show which agree bit for bit."""
    from tiletwin._analysis.survey import survey as survey_op
    from tiletwin._cli.calls import read_arrays
    from tiletwin._ops.catalogue import find_op

    arguments, _ = read_arrays(find_op(op), operands, op_options)
    with showing_progress("survey") as progress:
        found = survey_op(
            op,
            **arguments,
            devices=device or None,
            dtype=dtype,
            out_dtype=out_dtype,
            threads=threads,
            progress=progress,
        )
    if as_json:
        evidence = {str(x): vars(x.evidence) for group in found.groups for x in group.devices}
        print_json(found.as_dict() | {"evidence": evidence})
    else:
        print(found)

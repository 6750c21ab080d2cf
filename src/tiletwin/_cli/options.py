"""The arguments that several commands share, so that each has one spelling."""

from pathlib import Path
from typing import Annotated

import typer

DEVICE_HELP = "A name with settings, such as h100:dtype=bf16, or a device file."
ARRAY_HELP = "A .npy, .npz, .pt, .safetensors or CSV file, file:key, raw binary or a recipe."

OpName = Annotated[str, typer.Argument(metavar="OP", help="The op, such as matmul, softmax, rms_norm or add.")]
Operands = Annotated[list[str], typer.Argument(metavar="ARRAY...", help=f"The op's operands. {ARRAY_HELP}")]
DeviceText = Annotated[str, typer.Option("--device", "-d", metavar="DEVICE", help=DEVICE_HELP)]
Gate = Annotated[
    str | None,
    typer.Option("--gate", metavar="GATE", help='Exit with status 1 unless this holds: "pcc>=0.99,max_abs<0.1".'),
]
Report = Annotated[Path | None, typer.Option("--report", metavar="FILE", help="Write a self-contained HTML page.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")]
Resume = Annotated[Path | None, typer.Option(metavar="FILE", help="Keep finished points here, and go on from them.")]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Threads to use. The default is every core.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

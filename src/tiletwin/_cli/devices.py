"""`tiletwin devices`."""

from textwrap import fill
from typing import Annotated, Any

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_fields, print_json, print_table, print_text

_PRODUCTS_SHOWN = 3


def devices(
    device: Annotated[str | None, typer.Argument(help=f"Show one in full. {options.DEVICE_HELP}")] = None,
    as_json: options.Json = False,
) -> None:
    """List the chips, or show one chip's modes, their evidence and its settings."""
    from tiletwin._devices import lookup
    from tiletwin._devices.listing import describe

    if device is None:
        chips = list(map(describe, lookup.architectures()))
        if as_json:
            print_json({"devices": chips})
        else:
            _print_all(chips)
    elif as_json:
        print_json(describe(lookup.device(device)))
    else:
        _print_one(describe(lookup.device(device)))


def _across_modes(chip: dict[str, Any], key: str) -> list[str]:
    values = (mode[key] for mode in chip["modes"])
    return list(dict.fromkeys(x for value in values for x in (value if isinstance(value, list) else [value])))


def _print_all(chips: list[dict[str, Any]]) -> None:
    print_table(
        ("architecture", "products", "formats", "evidence"),
        [
            (
                chip["architecture"],
                " ".join(chip["products"][:_PRODUCTS_SHOWN]) + " ..." * (len(chip["products"]) > _PRODUCTS_SHOWN),
                " ".join(_across_modes(chip, "inputs")),
                ", ".join(sorted(_across_modes(chip, "evidence"))),
            )
            for chip in chips
        ],
    )
    print_text("\n`tiletwin devices NAME` shows every product, each mode with its own evidence, and the settings.")


def _print_one(chip: dict[str, Any]) -> None:
    print_fields([("device", chip["device"]), ("chip", f"{chip['vendor']} {chip['architecture']}".strip())])
    if chip["products"]:
        print_text(fill(f"Products: {' '.join(chip['products'])}", 120, break_on_hyphens=False))
    print_text()
    columns = ("inputs", "accumulate", "instruction", "evidence", "arithmetic")
    rows = [[" ".join(mode["inputs"]), *(mode[key] for key in columns[1:])] for mode in chip["modes"]]
    print_table(columns, rows)
    print_text(f"\nThe first mode that fits is the default. Sources: {'; '.join(_across_modes(chip, 'source'))}.\n")
    print_table(("setting", "meaning"), chip["settings"].items())

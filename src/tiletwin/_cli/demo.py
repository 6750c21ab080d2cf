"""`tiletwin demo`."""

from typing import Annotated

import typer

from tiletwin._cli import options
from tiletwin._cli.output import print_json, print_text, showing_progress
from tiletwin._tables import as_text

_NEXT = """\
Next: tiletwin demo --devices                                  # that layer on several devices
      tiletwin run matmul a.npy b.npy --device h100 -o y.npy   # your own data"""


def demo(
    devices: Annotated[
        bool, typer.Option("--devices", help="Compare a real layer's errors on several devices instead.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Print a real card's digits, and trace a failing test to its cause."""
    from tiletwin._demo import layer, stories

    with showing_progress("Compiling and running") as progress:
        if as_json:
            _, data = layer.on_many_devices(progress)
            data |= {"digits": stories.a_cards_digits()[1], "failing_test": stories.a_failing_test()[1]}
        elif devices:
            blocks, _ = layer.on_many_devices(progress)
        else:
            blocks, _ = stories.a_cards_digits()
            progress(0.3)
            blocks += [*stories.a_failing_test()[0], _NEXT]
    if as_json:
        print_json(data)
    else:
        print_text(as_text(blocks))

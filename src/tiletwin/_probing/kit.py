"""A folder of questions and a script that answers them, for a card that someone else has."""

from pathlib import Path

from tiletwin._errors import InputError
from tiletwin._files.atomic import replacing
from tiletwin._probing import grouping, questions
from tiletwin._probing.dots import Formats, calls
from tiletwin._probing.targets.base import Call
from tiletwin._probing.targets.captures import write_calls
from tiletwin._probing.verify import edge_cases


def write_kit(folder: Path, formats: Formats) -> list[Path]:
    """Everything that fitting might ask, and the cases of `verify`."""
    inputs, script = folder / "inputs.npz", folder / "run.py"
    for path in filter(Path.exists, (inputs, script)):
        raise InputError(f"{path} exists already. Choose another folder for the kit.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    dots = [
        *grouping.every_question(formats),
        *questions.for_fitting(formats),
        *(dot for number in range(questions.CHECKS) for dot in questions.for_checking(formats, number)),
        *questions.from_zero(formats),
        *questions.overflows(formats),
        *questions.non_finite(formats),
    ]
    asked = [Call("", a, b, c) for _, a, b, c in calls(dots, formats)]
    write_calls(inputs, [*asked, *edge_cases(formats, seed=0, with_c=False)], formats)
    with replacing(script) as stream:
        stream.write((Path(__file__).with_name("targets") / "runner.py").read_bytes())
    return [inputs, script]

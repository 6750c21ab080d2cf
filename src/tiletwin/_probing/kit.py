"""A folder of questions and a script that answers them, for a card that someone else has."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tiletwin._errors import InputError
from tiletwin._families.matrix import catalogue
from tiletwin._files.atomic import replacing
from tiletwin._formats.catalogue import FP16
from tiletwin._probing import grouping, questions, tensix
from tiletwin._probing.dots import BlackBox, Dot, Formats, calls
from tiletwin._probing.suite import run_probes
from tiletwin._probing.targets.base import Call
from tiletwin._probing.targets.captures import write_calls
from tiletwin._probing.targets.shapes import read_shape
from tiletwin._probing.verify import edge_cases

_SOURCES = Path(__file__).with_name("targets")


class _Listener(BlackBox):
    def __init__(self, formats: Formats) -> None:
        self.formats = formats
        self.heard: list[Dot] = []

    def ask(self, dots: Sequence[Dot]) -> list[float]:
        self.heard += dots
        return [0.0] * len(dots)


def _classic(formats: Formats) -> Iterator[Dot]:
    """The 17 probes, as they are put to each built-in unit of these formats."""
    box, pair = _Listener(formats), (formats.a, formats.b)
    modes = (mode for bare in catalogue.devices() for mode in bare._chip.modes if pair in mode.pairs)
    for unit in dict.fromkeys([None, *(mode.unit(pair) for mode in modes)]):
        list(run_probes(box, box if formats.accumulate == FP16 else None, unit))
    return iter(dict.fromkeys(box.heard))


def write_kit(folder: Path, formats: Formats, shape: object = None) -> list[Path]:
    """Everything that fitting might ask, and the cases of `verify`."""
    sides = None if shape is None else read_shape(shape, formats)
    inputs, script = folder / "inputs.npz", folder / "run.py"
    copies = {script: "runner.py"} | ({folder / "tiling.py": "tiling.py"} if sides else {})
    for path in filter(Path.exists, (inputs, *copies)):
        raise InputError(f"{path} exists already. Choose another folder for the kit.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    dots = [
        *(() if formats.scale else grouping.every_question(formats)),
        *questions.for_fitting(formats),
        *questions.to_the_end(formats, sides[2] if sides else 1),
        *(dot for number in range(questions.CHECKS) for dot in questions.for_checking(formats, number)),
        *(() if formats.scale else questions.from_zero(formats)),
        *tensix.erratum_questions(formats),
        *_classic(formats),
        *questions.overflows(formats),
        *questions.non_finite(formats),
    ]
    asked = [Call("", a, b, c, scales=tuple(scales)) for _, (a, b, c, *scales) in calls(dots, formats)]
    write_calls(inputs, [*asked, *edge_cases(formats, seed=0, with_c=False)], formats, shape=sides)
    for path, source in copies.items():
        with replacing(path) as stream:
            stream.write((_SOURCES / source).read_bytes())
    return [inputs, script]

"""The text that names an array: `file`, `file:key` or `file:format=bf16,shape=64x128`."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from tiletwin._arrays import require_size
from tiletwin._devices.settings import flag, one_of, parse_list
from tiletwin._errors import DeviceError, InputError, unknown

ARCHIVES = (".npz", ".pt", ".pth", ".safetensors")

_KEY_AND_OPTIONS = re.compile(r"(?P<key>.*?)(?:(?:^|[:,])\s*(?P<options>[A-Za-z_]+\s*=.*))?", re.DOTALL)
_OTHER_SPELLINGS = {"dtype": "format", "size": "shape"}


@dataclass(frozen=True)
class Spec:
    name: str
    key: str | None = None
    options: dict[str, str] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def extension(self) -> str:
        return self.path.suffix.lower()

    @property
    def shape(self) -> tuple[int, ...] | None:
        if "shape" not in self.options:
            return None
        lengths = re.split(r"\s*[x*]\s*", self.options["shape"].lower())
        if len(lengths) > 32 or not all(re.fullmatch("[0-9]{1,18}", length) for length in lengths):
            raise InputError(f"A shape looks like 64x128, not {self.options['shape']!r}.")
        shape = tuple(map(int, lengths))
        require_size(shape, "The array")
        return shape

    def allow(self, *names: str) -> None:
        for option in self.options.keys() - set(names):
            raise InputError(unknown("option", option, names))

    def choice(self, option: str, *choices: str) -> str:
        """The first choice is the default."""
        return one_of(*choices)(self.options.get(option, choices[0]))

    def says(self, option: str) -> bool | None:
        """A true-or-false option, or None if it is not given."""
        return flag(self.options[option]) if option in self.options else None

    def how_to_say(self, option: str, first: str = "true", second: str = "false") -> str:
        return f"Say which with {self.name}:{option}={first} or {option}={second}."

    def pick(self, keys: Iterable[str]) -> str:
        """The key that was asked for, or the only one."""
        names = list(keys)
        if self.key in names or (self.key is None and len(names) == 1):
            return self.key or names[0]
        if not names:
            raise InputError("It holds no arrays.")
        if self.key is not None:
            raise InputError(unknown("key", self.key, names))
        listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        raise InputError(f"It holds {len(names)} arrays: {listed}. Pick one, as in {self.name}:{names[0]}")


def parse_spec(source: str | os.PathLike[str]) -> Spec:
    text = os.fspath(source)
    if isinstance(source, os.PathLike) or os.path.exists(text):
        return Spec(text)
    # Paths and keys may hold colons too. The name is the longest part that exists, or else ends as an archive's does.
    cuts = [match.start() for match in re.finditer(":", text)]
    cut = next(
        chain(
            (cut for cut in reversed(cuts) if os.path.isfile(text[:cut])),
            (cut for cut in cuts if text[:cut].lower().endswith(ARCHIVES)),
            (cut for cut in cuts if not text.startswith(("/", "\\"), cut + 1)),  # a drive letter is no name
            [len(text)],
        )
    )
    match = _KEY_AND_OPTIONS.fullmatch(text[cut + 1 :])
    assert match
    try:
        options = parse_list(match["options"] or "")
    except DeviceError as error:
        raise InputError(f"{text}: {error} A shape looks like 64x128.") from None
    options = {_OTHER_SPELLINGS.get(name, name): value for name, value in options.items()}
    return Spec(text[:cut], match["key"] or None, options)

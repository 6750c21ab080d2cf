"""A card's answers to the checks, in one small .npz file. The inputs are made again from the seed."""

import json
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._files.atomic import replacing
from tiletwin._probing.targets.captures import LIBRARY_KEY, read_archive

FORMAT_VERSION = 1


class UnansweredError(Exception):
    """The card could not run a check."""


@dataclass
class Answers:
    target: str
    model: str
    seed: int
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By check: a checksum of its inputs, and the error if it has no result."""
    results: dict[str, Array] = field(default_factory=dict)

    def to(self, key: str, inputs: Sequence[Array], ask: Callable[[], Array] | None) -> Array:
        """The recorded answer, or without one the card's, which is then recorded."""
        checksum = zlib.crc32(b"".join(np.ascontiguousarray(x).tobytes() for x in inputs))
        if ask:
            self.notes[key] = {"inputs": checksum}
            try:
                self.results[key] = ask()
            except Exception as error:  # each backend refuses with exceptions of its own choice
                self.notes[key]["error"] = str(error).partition("\n")[0].partition(". ")[0] or repr(error)
        note = self.notes.get(key, {"inputs": checksum, "error": "the capture does not have it"})
        if note["inputs"] != checksum:
            raise UnansweredError("the capture has other inputs, from another version of tiletwin or NumPy")
        if key not in self.results:
            raise UnansweredError(note["error"])
        return self.results[key]

    def save(self, path: Path) -> None:
        contents = {"target": self.target, "model": self.model, "seed": self.seed, "notes": self.notes}
        arrays = {f"result{number}": x for number, x in enumerate(self.results.values())}
        header = {LIBRARY_KEY: json.dumps(contents | {"results": list(self.results)}), "format_version": FORMAT_VERSION}
        data: dict[str, Any] = header | arrays
        with replacing(path) as stream:
            np.savez_compressed(stream, **data)


def read_answers(path: Path) -> Answers:
    try:
        data = read_archive(path, FORMAT_VERSION)
        contents = json.loads(str(data[LIBRARY_KEY]))
        results = {key: data[f"result{number}"].astype(np.float64) for number, key in enumerate(contents["results"])}
        notes = {
            key: {"error": "no result", **note, "inputs": note["inputs"]} for key, note in contents["notes"].items()
        }
        return Answers(f"{contents['target']}, recorded", str(contents["model"]), int(contents["seed"]), notes, results)
    except InputError:
        raise
    except (
        KeyError,
        ValueError,
        TypeError,
        AttributeError,
        EOFError,
        OSError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is a damaged capture of a card ({error!r}).") from None

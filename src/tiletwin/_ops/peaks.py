"""What a part of a product must know of the whole, since a scale follows the largest value that shares it."""

from collections.abc import Callable

from tiletwin._arrays import Array
from tiletwin._formats.scaling import SCALINGS


class Peaks:
    """By the value of `scaling`, `peaks_of` each factor. They are found when a device first asks for them."""

    def __init__(self, find: Callable[[str], list[Array]]) -> None:
        self._find = find
        self._found: dict[str, list[Array]] = {}

    def __getitem__(self, scaling: str) -> list[Array]:
        if scaling not in self._found:
            self._found[scaling] = self._find(scaling)
        return self._found[scaling]

    def __getstate__(self) -> dict[str, object]:
        return {"_found": {scaling: self[scaling] for scaling in SCALINGS}}  # a worker is not sent the whole

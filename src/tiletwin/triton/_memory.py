"""A kernel's pointers are the addresses of CPU tensors. Each access is checked, so none can crash Python."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._errors import InputError


class CardMemory:
    def __init__(self, storages: Iterable[Any] = ()) -> None:
        self._storages = list(storages)  # which keeps them alive
        spans = {(storage.data_ptr(), storage.nbytes()) for storage in self._storages}
        self._bytes = {
            start: np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8)
            for start, size in sorted(spans)
            if start and size
        }
        self.changes = 0
        """How many stores have changed anything."""
        self.has_strayed = False
        """Whether a load fell outside every tensor."""

    def _located(self, addresses: Array, dtype: np.dtype[Any]) -> Iterator[tuple[Array, Array, Any]]:
        """For each tensor that is hit: its elements, the indices into them, and which addresses those are."""
        if not addresses.size:
            return
        lowest, highest, size = int(addresses.min()), int(addresses.max()), dtype.itemsize
        if lowest % size:
            raise InputError(f"An address is not a multiple of {size}, the size of its type")
        for start, data in self._bytes.items():
            last = start + data.size - size
            if lowest <= last and highest >= start:
                is_whole = lowest >= start and highest <= last
                which = slice(None) if is_whole else (addresses >= start) & (addresses <= last)
                elements = data[: data.size // size * size].view(dtype)
                yield elements, (addresses[which] - start) >> size.bit_length() - 1, which
                if is_whole:
                    return

    def load(self, dtype: np.dtype[Any], pointers: Array, mask: Any = True, other: Any = 0) -> Array:
        """Kernels often read past the end of a tensor and drop what they get, so that is no error. They get zeros."""
        is_masked = not np.all(mask)
        addresses = np.asarray(pointers)[mask] if is_masked else np.ravel(pointers)
        values, found = np.zeros(addresses.size, dtype), 0
        for elements, indices, which in self._located(addresses, dtype):
            values[which] = elements.take(indices)
            found += indices.size
        self.has_strayed |= found < addresses.size
        if not is_masked:
            return values.reshape(np.shape(pointers))
        result = np.full(np.shape(pointers), other, dtype)
        result[mask] = values
        return result

    def store(self, pointers: Array, values: Array, mask: Any = True) -> None:
        mask = np.broadcast_to(mask, np.shape(pointers))
        addresses, values = np.asarray(pointers)[mask], np.asarray(values)[mask]
        places = list(self._located(addresses, values.dtype))
        if sum(indices.size for _, indices, _ in places) < addresses.size:
            raise InputError("A store falls outside every tensor. Is a mask missing?")
        for elements, indices, which in places:
            self.changes += elements.take(indices).tobytes() != values[which].tobytes()
            elements[indices] = values[which]

"""Weights that stay in their file. llama.cpp hands them over from a mapping of its own, which it then closes."""

import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tiletwin._arrays import Array

_SHARED_READ_ONLY = re.compile(rb"^(\w+)-(\w+) r--s (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)

_files: WeakValueDictionary[tuple[int, ...], mmap.mmap] = WeakValueDictionary()
"""Each mapping holds a file descriptor, so tensors share one."""


class FileSpan(NamedTuple):
    file: mmap.mmap
    start: int
    size: int

    def as_array(self) -> Array:
        return np.frombuffer(self.file, np.uint8, self.size, self.start)

    def release(self) -> None:
        """Take the pages out of this process's memory. They come back if they are read."""
        spare = self.start % mmap.PAGESIZE
        self.file.madvise(mmap.MADV_DONTNEED, self.start - spare, self.size + spare)


def find_in_file(address: int, size: int) -> FileSpan | None:
    """The same bytes in a mapping of ours, if Linux tells of a file that they are mapped from."""
    try:
        for first, last, offset, inode, path in _SHARED_READ_ONLY.findall(Path("/proc/self/maps").read_bytes()):
            if int(first, 16) <= address and address + size <= int(last, 16):
                return _span(path, int(inode), address - int(first, 16) + int(offset, 16), size)
    except OSError:  # another system, or the file has been removed
        pass
    return None


def _span(path: bytes, inode: int, start: int, size: int) -> FileSpan | None:
    with open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        if status.st_ino != inode or status.st_size < start + size:
            return None
        key = status.st_dev, inode, status.st_size
        if (file := _files.get(key)) is None:
            file = _files[key] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return FileSpan(file, start, size)

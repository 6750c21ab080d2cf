"""Runs tests with every vector kernel compiled for AArch64 and executed under qemu.

    python scripts/run_on_arm.py tests/compatibility tests/test_filter.py

The arguments are pytest's. It needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross. Python, NumPy
and the few scalar Numba functions stay on this processor, and so do the kernels of any process that a test starts.
"""

import ctypes
import functools
import mmap
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir
from numpy.lib.array_utils import byte_bounds

from tiletwin._simd import kernel as kernels
from tiletwin._simd.entry import KernelEntry, define_entry

TRIPLE, COMPILER, QEMU = "aarch64-linux-gnu", "aarch64-linux-gnu-gcc", "qemu-aarch64"
ROOM = 2**31
PAGE = 4096


@functools.cache
def arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(TRIPLE).create_target_machine("neoverse-n1", opt=3, reloc="pic", codemodel="small")


def compiled(kernel, layout):
    """The optimised module, and a bit for each array that the kernel writes."""
    source = ir.Module()
    source.triple, source.data_layout = TRIPLE, str(arm().target_data)
    define_entry(source, "kernel", layout, kernel.emit)
    written = int(re.search(r"ret i64 (\d+)", str(source.get_global("kernel_written")))[1])
    module, passes = llvm.parse_assembly(str(source)), llvm.create_pass_builder(arm(), llvm.PipelineTuningOptions(3))
    passes.getModulePassManager().run(module, passes)
    return module, written


def view(address, dtype, shape, strides):
    """Elements as plain bytes, so that copying them changes no NaN."""
    layout = {"typestr": f"V{dtype.itemsize}", "shape": tuple(shape), "strides": tuple(strides)}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, False), **layout}))


class Emulator:
    def __init__(self, folder):
        self.folder, self.lock, self.compiled, self.calls = folder, threading.Lock(), Counter(), Counter()
        with (folder / "memory").open("w+b") as file:
            file.truncate(ROOM)
            self.memory = np.frombuffer(mmap.mmap(file.fileno(), ROOM), np.uint8)
        subprocess.run([COMPILER, "-O1", Path(__file__).with_name("arm_server.c"), "-o", folder / "server"], check=True)
        command = [QEMU, "-cpu", "neoverse-n1", "-L", f"/usr/{TRIPLE}", folder / "server", folder / "memory"]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.base = int(self.server.stdout.readline())

    def compile(self, kernel, layout):
        """Stands in for the package's own. Replays call the result through its entry."""
        module, written = compiled(kernel, layout)
        name, path = type(kernel).__name__, self.folder / f"{self.compiled.total()}.o"
        path.write_bytes(arm().emit_object(module))
        # Only the C library is linked, for memcpy. A kernel that needed the maths library would fail here.
        link = [COMPILER, "-shared", "-nostdlib", "-Wl,--no-undefined", path, "-lc", "-o", path.with_suffix(".so")]
        subprocess.run(link, check=True)
        self.compiled[name] += 1

        def run_words(words):
            arrays, at = [], 0
            for dtype, ndim in layout:
                arrays.append(
                    view(words[at], dtype, words[at + 1 : at + 1 + ndim], words[at + 1 + ndim : at + 1 + 2 * ndim])
                )
                at += 1 + 2 * ndim
            with self.lock:
                self.calls[name] += 1
                self.call(path.with_suffix(".so"), arrays, written)

        def run(arrays):
            run_words([word for x in arrays for word in (x.ctypes.data, *x.shape, *x.strides)])

        run.callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_ssize_t))(run_words)
        run.entry = KernelEntry(ctypes.cast(run.callback, ctypes.c_void_p).value, written)
        return run

    def call(self, library, arrays, written):
        """Arrays that overlap here overlap there too, and keep their alignment."""
        places, shift, end = {}, 0, 0
        for (low, high), number in sorted((byte_bounds(x), number) for number, x in enumerate(arrays)):
            if low > end:
                shift = (end + shift + 2 * PAGE) // PAGE * PAGE + low % PAGE - low
            end, places[number] = max(end, high), arrays[number].ctypes.data + shift
        assert end + shift < ROOM
        pairs = [
            (x, view(self.memory.ctypes.data + places[i], x.dtype, x.shape, x.strides)) for i, x in enumerate(arrays)
        ]
        for ours, theirs in pairs:
            theirs[...] = ours
        words = [word for i, x in enumerate(arrays) for word in (self.base + places[i], *x.shape, *x.strides)]
        self.memory[: 8 * len(words)].view(np.int64)[:] = words
        print(library, file=self.server.stdin, flush=True)
        assert self.server.stdout.readline() == "done\n", "The kernel crashed."
        for number, (ours, theirs) in enumerate(pairs):
            if written >> number & 1:
                ours[...] = theirs


def main():
    with tempfile.TemporaryDirectory() as folder:
        emulator = Emulator(Path(folder))
        kernels._compile = emulator.compile
        with emulator.server:
            status = pytest.main(sys.argv[1:])
    for name, count in sorted(emulator.compiled.items()):
        print(f"{name:<28}{count:>5} kernels{emulator.calls[name]:>9} calls")
    print(f"{emulator.compiled.total()} kernels ran {emulator.calls.total()} times on AArch64.")
    return status or not emulator.calls


if __name__ == "__main__":
    sys.exit(main())

"""Compiles a kernel for one architecture, with NVRTC or else with nvcc."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tiletwin._errors import TiletwinError
from tiletwin._extras import import_extra


class CompileError(TiletwinError):
    pass


def find_tool(name: str) -> str | None:
    in_wheels = (str(path) for folder in sys.path for path in Path(folder, "nvidia").glob(f"*/bin/{name}"))
    return shutil.which(name) or next(in_wheels, None)


def with_nvrtc(source: str, architecture: str) -> bytes:
    """cuda-bindings loads the NVRTC of its own major release."""
    nvrtc = import_extra("cuda.bindings.nvrtc", "cuda", "The cuda target")
    try:
        _, known = nvrtc.nvrtcGetSupportedArchs()
    except RuntimeError:
        raise CompileError('NVRTC is not installed. Run: pip install "tiletwin[cuda]"') from None
    if int(architecture.removeprefix("sm_").rstrip("a")) < min(known):
        raise CompileError(
            f"NVRTC {nvrtc.nvrtcVersion()[1]} starts at sm_{min(known)}. "
            'For Volta, use CUDA 12. Run: pip install "tiletwin[cuda12]"'
        )
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def read(what: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={architecture}".encode()])[0]:
            raise CompileError("NVRTC: " + read("ProgramLog").decode(errors="replace").strip("\0\n"))
        return read("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def with_nvcc(source: str, architecture: str) -> bytes:
    nvcc = find_tool("nvcc")
    if nvcc is None:
        raise CompileError("nvcc is not on the PATH.")
    with tempfile.TemporaryDirectory() as folder:
        kernel, cubin = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
        kernel.write_text(source)
        command = [nvcc, "-cubin", f"-arch={architecture}", "-o", str(cubin), str(kernel)]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if run.returncode:
            raise CompileError(f"nvcc: {(run.stderr or run.stdout).strip()}")
        return cubin.read_bytes()


def compile_cubin(source: str, architecture: str) -> bytes:
    """Either compiler may be absent, or too old or too new for the card."""
    failures = []
    for compiler in (with_nvrtc, with_nvcc):
        try:
            return compiler(source, architecture)
        except CompileError as error:
            failures.append(str(error))
    raise CompileError("\n".join([f"Cannot compile the kernel for {architecture}.", *failures]))

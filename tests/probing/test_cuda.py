"""The CUDA target, as far as it goes without a card: compilers, disassembly, layouts and the driver's calls."""

import ctypes
import ctypes.util
import importlib.util
import re
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._formats.catalogue import FP16
from tiletwin._probing.dots import Formats
from tiletwin._probing.targets import cuda
from tiletwin._probing.targets.cuda import compiler, driver
from tiletwin._probing.targets.cuda.instructions import choose, instructions
from tiletwin._probing.targets.cuda.layouts import multiply
from tiletwin._probing.targets.cuda.source import source

from support import assert_same_bits, awkward, missing

CAPABILITIES = (70, 75, 80, 86, 89, 90, 100, 120)
EVERY_INSTRUCTION = list(dict.fromkeys(one for capability in CAPABILITIES for one in instructions(capability)))


def tool(name):
    return compiler.find_tool(name) or missing(f"{name}, from the dev extra")


@cache
def nvcc_capabilities():
    nvcc = compiler.find_tool("nvcc")
    listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True) if nvcc else "sm_90"
    return [int(number) for number in re.findall(r"sm_(\d+)", listed)]


def intended(one, capability):
    """A pattern for the machine instruction that does this one's arithmetic."""
    a, b, d = (fmt.name.replace("fp", "f").upper() for fmt in (one.formats.a, one.formats.b, one.formats.accumulate))
    if a == "F64":
        return r"DMMA\.8x?8x?4"
    inputs = {"F16": "", "BF16": r"\.BF16", "TF32": r"\.TF32"}.get(a, rf"\.{a}\.{b}")
    if one.family == "wgmma":
        return rf"{'Q' if a[0] == 'E' else 'H'}GMMA\.64x8x{one.k}\.{d}{inputs} "
    if one.is_quad_pair or capability == 70:
        return rf"HMMA\.884\.{d}\.{d}\.STEP"
    if a[0] == "E":
        # Hopper and the data-centre Blackwells widen fp8 and use the fp16 unit, as the model has it.
        return rf"QMMA\.16832\.{d}{inputs} " if capability in (89, 120, 121) else rf"HMMA\.16816\.{d} "
    k = one.k if one.family == "mma.sync" else 4 if a == "TF32" else 8 if capability == 75 else 16
    return rf"HMMA\.168{k}\.{d}{inputs} "


def all_kernels(capability):
    present = list(instructions(capability))
    text = "".join(source(one, f"kernel{number}") for number, one in enumerate(present))
    return present, text, present[0].architecture(capability)


def assert_intended_instructions(cubin, present, capability, folder):
    (folder / "kernels.cubin").write_bytes(cubin)
    listing = subprocess.check_output([tool("nvdisasm"), "-c", folder / "kernels.cubin"], text=True)
    sections = dict(re.findall(r"^\.text\.kernel(\d+):(.*?)(?=^\.text\.|\Z)", listing, re.DOTALL | re.MULTILINE))
    for number, one in enumerate(present):
        found = re.findall(r"\b[A-Z]+MMA\.\S+ ", sections[str(number)])
        assert found, one.mnemonic
        assert all(re.match(intended(one, capability), name) for name in found), (one.mnemonic, found)


@pytest.mark.parametrize("capability", nvcc_capabilities())
def test_nvcc_emits_the_intended_instructions(capability, tmp_path):
    tool("nvcc")
    present, text, architecture = all_kernels(capability)
    assert_intended_instructions(compiler.with_nvcc(text, architecture), present, capability, tmp_path)


@pytest.fixture(scope="module")
def bindings():
    if importlib.util.find_spec("cuda") is None:
        missing("cuda-bindings, from the dev extra")


@pytest.mark.parametrize("capability", [75, 89, 90, 100, 120])
def test_nvrtc_emits_the_intended_instructions(bindings, capability, tmp_path):
    present, text, architecture = all_kernels(capability)
    assert_intended_instructions(compiler.with_nvrtc(text, architecture), present, capability, tmp_path)


def test_nvrtc_12_compiles_for_volta():
    """CUDA 13 no longer knows Volta, and one environment holds one release of the bindings."""
    paths = [path for folder in sys.path for path in Path(folder).glob("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")]
    nvrtc = ctypes.CDLL(paths[0] if paths else missing("NVRTC 12, from the dev extra"))
    present, text, architecture = all_kernels(70)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
    assert nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(f"-arch={architecture}".encode())) == 0
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value))
    assert all(f".text.kernel{number}".encode() in cubin.raw for number in range(len(present)))


def test_both_compilers_complaints_are_shown(bindings):
    with pytest.raises(tw.TiletwinError, match=r"(?s)sm_11\..*NVRTC.*cuda12.*nvcc"):
        compiler.compile_cubin(source(EVERY_INSTRUCTION[0], "kernel"), "sm_11")
    with pytest.raises(tw.TiletwinError, match=r"(?s)NVRTC: .*nonsense"):
        compiler.compile_cubin("nonsense", "sm_90")


# The layouts of CUTLASS's CuTe (mma_traits_sm70, sm80, sm89 and sm90_gmma), as (size, stride) for a thread's
# number and for a value's, fastest first. They give the place in a column-major tile.
QUADS = [(4, 32), (8, 1)]
SIXTEEN_BY_EIGHT = (QUADS, [(2, 16), (2, 8)])
CUTE_A = {
    (16, 8, 2): SIXTEEN_BY_EIGHT,
    (16, 16, 2): (QUADS, [(2, 16), (2, 8), (2, 128)]),
    (16, 4, 4): ([(4, 16), (8, 1)], [(2, 8)]),
    (16, 8, 4): ([(4, 16), (8, 1)], [(2, 8), (2, 64)]),
    (16, 32, 1): ([(4, 64), (8, 1)], [(4, 16), (2, 8), (2, 256)]),
    (8, 4, 8): ([(4, 8), (8, 1)], []),
    (8, 4, 4): ([(4, 8), (8, 1)], []),
    (8, 8, 2): ([(4, 16), (8, 1)], [(2, 8)]),
    (8, 16, 2): ([(4, 16), (8, 1)], [(2, 8), (2, 64)]),
    (8, 8, 4): ([(4, 8), (8, 1)], [(2, 32)]),
    (8, 32, 1): (QUADS, [(4, 8), (2, 128)]),
    (8, 4, 2): ([(4, 1), (4, 0), (2, 4)], [(4, 8)]),
}
CUTE_C = {
    8: ([(4, 16), (8, 1)], [(2, 8)]),
    16: SIXTEEN_BY_EIGHT,
    64: ([(4, 128), (8, 1), (4, 16)], [(2, 64), (2, 8)]),
    "quad pair fp16": ([(4, 1), (4, 0), (2, 4)], [(8, 8)]),
    "quad pair fp32": ([(2, 1), (2, 16), (4, 0), (2, 4)], [(2, 8), (2, 2), (2, 32)]),
}


def places(layout):
    threads, values = layout
    result = np.zeros(1, int)
    for size, stride in reversed(values + threads):
        result = (result[:, None] + stride * np.arange(size)).ravel()
    return result


def operand_tile(one, memory, rows):
    """The tile that the card would see, by the vendor's description."""
    if one.family == "wmma":
        return memory.reshape(rows, one.k)
    if one.family == "wgmma":  # CuTe's K-major layout without swizzling, through the kernel's own descriptor
        descriptor = int(re.search(r"\| (0x\w+)ull", source(one, "kernel"))[1], 16)
        assert descriptor & ~0x3FFF3FFF0000 == 0
        leading, stride = (descriptor >> shift & 0x3FFF for shift in (16, 32))
        (row, k), per_line = np.indices((rows, one.k)), 16 // memory.itemsize
        return memory[(row % 8 + row // 8 * stride + k // per_line * leading) * per_line + k % per_line]
    tile = np.zeros(rows * one.k, memory.dtype)
    tile[places(CUTE_A[rows, one.k, memory.itemsize])] = memory
    return tile.reshape(one.k, rows).T


def on_paper(one, device, a, b, c):
    """What a launch of the kernel does, with `device` for the instruction's arithmetic."""
    if one.family == "wmma":
        where = np.arange(one.m * one.n).reshape(one.n, one.m).T.ravel()
    else:
        where = places(CUTE_C[f"quad pair {one.formats.accumulate}" if one.is_quad_pair else one.m])
    d = c.copy()
    for i, j in np.ndindex(c.shape[:2]):
        left, right = (np.hstack([operand_tile(one, step, n) for step in x]) for x, n in ((a[i], one.m), (b[j], one.n)))
        start = np.zeros(one.m * one.n, c.dtype)
        start[where] = c[i, j]
        d[i, j] = device(left, right.T, start.reshape(one.n, one.m).T).T.ravel()[where]
    return d


@pytest.mark.parametrize("one", EVERY_INSTRUCTION, ids=lambda one: one.mnemonic)
def test_layouts_agree_with_cutlass(one):
    rng = np.random.default_rng(0)
    m, k, n = one.m + 3, 2 * one.k + 1, one.n + 5
    a, b, c = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((m, k), (k, n), (m, n)))
    launch = partial(on_paper, one, lambda a, b, c: a.astype(float) @ b.astype(float) + c)
    assert np.array_equal(multiply(one, launch, a, b, c), a @ b + c)


# The bindings ask this one function for all the others.
DRIVER_STUB = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **function) { *function = find(name); return 0; }
"""
NO_DEVICE = 100


@pytest.fixture(scope="session")
def paper_driver(tmp_path_factory):
    """A libcuda with the C prototypes of cuda.h, whose card is an emulated H100. The bindings keep it for good."""
    if ctypes.util.find_library("cuda"):
        pytest.skip("a real driver is installed")
    card = SimpleNamespace(memory={}, built=[], is_present=False)
    memory, built = card.memory, card.built
    number, size, address, device_address = ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_uint64

    def put(kind, where, value):
        kind.from_address(where).value = value

    def allocate(where, length):
        pointer = (max(memory, default=2**47) >> 32) + 1 << 32  # past 32 bits, as real ones are
        memory[pointer] = np.zeros(length, np.uint8)
        put(device_address, where, pointer)

    def launch(function, rows, columns, depth, threads, y, z, shared, stream, parameters, extra):
        one = built[function - 2**40]
        assert (depth, threads, y, z, shared, stream, extra) == (1, one.threads, 1, 1, 0, None, None)
        *pointers, steps = (address * 4).from_address(parameters)
        steps = ctypes.c_int.from_address(steps).value
        a, b, c = (
            memory[device_address.from_address(pointer).value].view(fmt.storage)
            for pointer, fmt in zip(pointers, (one.formats.a, one.formats.b, one.formats.accumulate), strict=True)
        )
        h100 = tw.device("h100", instruction=one.mnemonic)
        tiles = a.reshape(rows, steps, -1), b.reshape(columns, steps, -1), c.reshape(rows, columns, -1)
        c[:] = on_paper(one, lambda *operands: tw.matmul(*operands, h100), *tiles).ravel()

    def function(body, *types):
        def call(*arguments):
            body(*arguments)
            return 0 if card.is_present else NO_DEVICE

        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)

    library = SimpleNamespace(
        cuInit=function(int, number),
        cuDeviceGet=function(lambda where, ordinal: put(number, where, ordinal), address, number),
        cuDeviceGetAttribute=function(lambda at, key, _: put(number, at, {75: 9, 76: 0}[key]), address, number, number),
        cuDeviceGetName=function(lambda where, *_: ctypes.memmove(where, b"Paper H100", 11), address, number, number),
        cuDevicePrimaryCtxRetain=function(lambda where, _: put(address, where, 1), address, number),
        cuCtxSetCurrent=function(int, address),
        cuModuleLoadData=function(lambda where, _: put(address, where, 2**40 + len(built) - 1), address, address),
        cuModuleGetFunction=function(lambda where, module, _: put(address, where, module), address, address, address),
        cuMemAlloc=function(allocate, address, size),
        cuMemFree=function(memory.pop, device_address),
        cuMemcpyHtoD=function(
            lambda to, at, n: ctypes.memmove(memory[to].ctypes, at, n), device_address, address, size
        ),
        cuMemcpyDtoH=function(
            lambda to, at, n: ctypes.memmove(to, memory[at].ctypes, n), address, device_address, size
        ),
        cuLaunchKernel=function(launch, address, *[number] * 7, address, address, address),
    )
    card.find = ctypes.CFUNCTYPE(address, ctypes.c_char_p)(
        lambda name: ctypes.cast(getattr(library, name.decode(), None), address).value
    )
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = [shutil.which("cc") or missing("a C compiler"), "-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
    subprocess.run([*command, "-xc", "-", "-o", path], input=DRIVER_STUB, text=True, check=True)
    address.in_dll(ctypes.CDLL(path), "find").value = ctypes.cast(card.find, address).value
    return card


@pytest.fixture
def paper_h100(bindings, paper_driver, monkeypatch):
    monkeypatch.setattr(paper_driver, "is_present", True)
    monkeypatch.setattr(cuda, "source", lambda one, name: paper_driver.built.append(one) or source(one, name))
    monkeypatch.setattr(cuda, "compile_cubin", lambda text, architecture: b"\x7fELF")
    yield
    assert not paper_driver.memory


@pytest.mark.parametrize(("dtype", "instruction"), [("bf16", "wgmma"), ("e4m3", "mma.sync"), ("tf32", "wmma")])
def test_verify_through_the_driver(paper_h100, cli, dtype, instruction):
    outcome = cli("verify", "--target", "cuda", "--dtype", dtype, "--instruction", instruction, "--json")
    assert outcome.status == 0
    assert outcome.json["target"].startswith("Paper H100, ")
    assert outcome.json["settings"]["instruction"] == instruction


def test_fp16_results_use_the_same_instruction(paper_h100):
    target = cuda.cuda_target(Formats.named("fp16"), "mma.sync.k8", "")
    rng = np.random.default_rng(0)
    a, b, c = (awkward(rng, shape, FP16, "normal") for shape in ((3, 40), (40, 5), (3, 5)))
    expected = tw.matmul(a, b, c, "h100:dtype=fp16,accumulate=fp16,instruction=mma.sync.k8")
    assert_same_bits(target.with_fp16_results()(a, b, c), expected)


@pytest.mark.parametrize(
    ("capability", "dtype", "family", "message"),
    [
        (61, "fp16", None, "no tensor cores"),
        (80, "e4m3", None, "Choices: fp16 into fp32"),
        (89, "fp16", "wgmma", "no kernel wgmma for fp16 into fp32 on sm_89. Choices: mma.sync.k16"),
    ],
)
def test_what_a_card_lacks_is_named(capability, dtype, family, message):
    with pytest.raises(tw.NotModelledError, match=message):
        choose(capability, Formats.named(dtype), family, None)


def test_without_a_card(bindings, paper_driver, cli):
    outcome = cli("probe", "--target", "cuda")
    assert outcome.status == 2
    assert "No NVIDIA GPU was found" in outcome.err
    assert "--kit" in outcome.err


def test_a_real_card_matches_its_model(cli):
    try:
        card = driver.CudaCard(0)
    except tw.DeviceError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")
    for one in instructions(card.capability):
        formats = ("--dtype", one.formats.dtype, "--accumulate", one.formats.accumulate)
        outcome = cli("verify", "--target", "cuda", *formats, "--instruction", f"{one.family}.k{one.k}")
        assert outcome.status == 0, outcome.out + outcome.err

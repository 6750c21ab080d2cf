"""Writes each instruction's kernel as CUDA C++ with inline PTX, which needs no headers.

A block of threads takes one tile of c through every step along k, in place. `layouts` has put the operands in order.
"""

from typing import NamedTuple

from tiletwin._formats.catalogue import FP16, FP32, FP64, Format
from tiletwin._probing.targets.cuda.instructions import PtxInstruction, ptx_type
from tiletwin._probing.targets.cuda.layouts import LEADING_BYTES, STRIDE_BYTES, accumulator_layout, operand_layout

KERNEL_NAME = "chain"


class _Fragment(NamedTuple):
    """An operand's registers in one thread."""

    name: str
    type: str
    constraint: str
    registers: int
    tile_words: int
    """Words of `type` in a whole tile in memory."""

    def declare(self) -> str:
        return f"{self.type} {self.name}[{self.registers}];"

    def operands(self, modifier: str = "") -> str:
        return ", ".join(f'"{modifier}{self.constraint}"({self.name}[{i}])' for i in range(self.registers))

    def vector(self, first: int) -> str:
        return "{" + ", ".join(f"%{first + i}" for i in range(self.registers)) + "}"

    def copy(self, *, store: bool = False) -> str:
        register, memory = f"{self.name}[i]", f"{self.name}_tile[threadIdx.x * {self.registers} + i]"
        target, origin = (memory, register) if store else (register, memory)
        return f"for (int i = 0; i < {self.registers}; i++) {target} = {origin};"


def _fragment(instruction: PtxInstruction, name: str, fmt: Format, elements: int) -> _Fragment:
    kind, constraint = {FP64: ("double", "d"), FP32: ("float", "f")}.get(fmt, ("unsigned", "r"))
    words = elements * fmt.storage.itemsize // (8 if fmt == FP64 else 4)
    held_twice = instruction.family == "wmma" and fmt == FP16 and name != "c"
    return _Fragment(name, kind, constraint, words // instruction.threads * (1 + held_twice), words)


def _register_step(instruction: PtxInstruction, a: _Fragment, b: _Fragment, c: _Fragment) -> str:
    vectors = c.vector(0), a.vector(c.registers), b.vector(c.registers + a.registers), c.vector(0)
    text = f"{instruction.mnemonic} {', '.join(vectors)};"
    return f'asm volatile("{text}" : {c.operands("+")} : {a.operands()}, {b.operands()});'


def _wmma_load(instruction: PtxInstruction, x: _Fragment, fmt: Format) -> str:
    order, stride = "col" if x.name == "b" else "row", instruction.n if x.name == "c" else instruction.k
    text = f"wmma.load.{x.name}.sync.aligned.{order}.{instruction.shape}.{ptx_type(fmt)} {x.vector(0)}"
    address = f"[%{x.registers}], %{x.registers + 1}"
    return f'asm volatile("{text}, {address};" : {x.operands("=")} : "l"({x.name}_tile), "r"({stride}) : "memory");'


def _wmma_store(instruction: PtxInstruction, c: _Fragment) -> str:
    text = f"wmma.store.d.sync.aligned.row.{instruction.shape}.{ptx_type(instruction.formats.accumulate)}"
    inputs = f'"l"(c_tile), "r"({instruction.n}), {c.operands()}'
    return f'asm volatile("{text} [%0], {c.vector(2)}, %1;" : : {inputs} : "memory");'


def _wgmma_step(instruction: PtxInstruction, a: _Fragment, b: _Fragment, c: _Fragment) -> list[str]:
    lines = []
    offsets = LEADING_BYTES >> 4 << 16 | STRIDE_BYTES >> 4 << 32
    for x in (a, b):
        lines += [
            f"__shared__ __align__(256) unsigned {x.name}_shared[{x.tile_words}];",
            f"for (int i = threadIdx.x; i < {x.tile_words}; i += blockDim.x) {x.name}_shared[i] = {x.name}_tile[i];",
            f"unsigned long long {x.name}_descriptor =",
            f"    (__cvta_generic_to_shared({x.name}_shared) & 0x3ffff) >> 4 | {offsets:#x}ull;",
        ]
    # Both operands are scaled by +1. Only 16-bit formats have the two further flags, for transposing.
    flags = "1, 1, 0, 0" if instruction.formats.a.storage.itemsize == 2 else "1, 1"
    first = c.registers
    return [
        *lines,
        'asm volatile("fence.proxy.async;" : : : "memory");  // wgmma does not see ordinary stores before this',
        "__syncthreads();",
        f'asm volatile("{{ .reg .pred add_c; setp.ne.b32 add_c, %{first + 2}, 0; wgmma.fence.sync.aligned;"',
        f'    "{instruction.mnemonic} {c.vector(0)}, %{first}, %{first + 1}, add_c, {flags};"',
        '    "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"',
        f'    : {c.operands("+")} : "l"(a_descriptor), "l"(b_descriptor), "r"(1) : "memory");',
        "__syncthreads();",
    ]


def source(instruction: PtxInstruction, name: str) -> str:
    formats = instruction.formats
    a = _fragment(instruction, "a", formats.a, operand_layout(instruction, instruction.m, formats.a)[0].size)
    b = _fragment(instruction, "b", formats.b, operand_layout(instruction, instruction.n, formats.b)[0].size)
    c = _fragment(instruction, "c", formats.accumulate, accumulator_layout(instruction)[0].size)
    load, store = c.copy(), c.copy(store=True)
    if instruction.family == "wgmma":
        step = _wgmma_step(instruction, a, b, c)
    elif instruction.family == "wmma":
        load, store = _wmma_load(instruction, c, formats.accumulate), _wmma_store(instruction, c)
        loads = _wmma_load(instruction, a, formats.a), _wmma_load(instruction, b, formats.b)
        step = [a.declare(), b.declare(), *loads, _register_step(instruction, a, b, c)]
    else:
        step = [a.declare(), b.declare(), a.copy(), b.copy(), _register_step(instruction, a, b, c)]
    body = "\n        ".join(step)
    return f"""\
extern "C" __global__ void {name}(const {a.type}* all_a, const {b.type}* all_b, {c.type}* all_c, int steps) {{
    {c.type}* c_tile = all_c + (blockIdx.x * gridDim.y + blockIdx.y) * {c.tile_words};
    {c.declare()}
    {load}
    #pragma unroll 1
    for (int step = 0; step < steps; step++) {{
        const {a.type}* a_tile = all_a + (blockIdx.x * steps + step) * {a.tile_words};
        const {b.type}* b_tile = all_b + (blockIdx.y * steps + step) * {b.tile_words};
        {body}
    }}
    {store}
}}
"""

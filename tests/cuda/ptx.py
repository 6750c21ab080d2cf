"""The plain model of the maths: the PTX that NVRTC prints for a one-line kernel, run in exact fractions."""

import ctypes
import functools
import math
import operator
import re
import struct
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np

from tiletwin._units.cuda.plain import special

from support import missing

_RELATIONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge, "eq": operator.eq}
_INTEGERS = {"rni": round, "rzi": math.trunc, "rmi": math.floor}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "abs": abs}
_ARITHMETIC |= {"fma": lambda a, b, c: a * b + c, "mad": lambda a, b, c: a * b + c}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": operator.lshift}
_BITWISE |= {"shr": operator.rshift, "bfi": lambda a, b, at, size: b & ~(2**size - 1 << at) | a % 2**size << at}


def _read(word, kind):
    size = 1 if kind == "pred" else int(kind[1:])
    word %= 2**size
    if kind[0] == "f":
        return struct.unpack("<f" if size == 32 else "<d", word.to_bytes(size // 8, "little"))[0]
    return word - (word >> size - 1 << size) if kind[0] == "s" else word


def _word(value, kind):
    if kind[0] != "f":
        return int(value)
    with np.errstate(over="ignore"):
        return int(np.array(value, f"f{int(kind[1:]) // 8}").view(f"u{int(kind[1:]) // 8}"))


def _rounded(function, values, downward):
    rough = function(*values)
    exact = math.isfinite(rough) and function(*map(Fraction, values))
    if not exact:
        return rough
    step = Fraction(2) ** max(math.frexp(exact)[1] - 24, -149)
    return math.copysign((math.floor if downward else round)(exact / step) * step, exact)


def _execute(name, flags, words):
    kind = flags[-1]
    values = [_read(word, kind) for word in words]
    if name == "mov":
        return words[0]
    if name == "selp":
        return words[0] if words[2] else words[1]
    if name == "setp":
        if any(x != x for x in values):
            return len(flags[0]) == 3
        return values[0] != values[1] if flags[0][:2] == "ne" else _RELATIONS[flags[0][:2]](*values)
    if name == "copysign":
        return words[0] & 2**31 | words[1] & 2**31 - 1
    if "approx" in flags:
        assert "ftz" in flags
        return special(name, words[0])
    if name == "cvt":
        value = values[0]
        if flags[0] == "sat":
            value = min(value, 1.0) if value > 0 else 0.0
        elif flags[0] in _INTEGERS and math.isfinite(value):
            value = math.copysign(_INTEGERS[flags[0]](value), value)
        return _word(value if flags[-2][0] == "f" or math.isfinite(value) else 0, flags[-2])
    if name in _BITWISE:
        return _BITWISE[name](*values)
    if kind == "f32":
        return _word(_rounded(_ARITHMETIC[name], values, "rm" in flags), kind)
    return _word(_ARITHMETIC[name](*(values[:2] + words[2:])), kind)


@functools.cache
def _compiled(expression):
    found = [path for folder in sys.path for path in Path(folder).glob("nvidia/cuda_nvrtc/lib/libnvrtc.so*")]
    if not found:
        missing("NVRTC, from the wheel nvidia-cuda-nvrtc-cu12")
    nvrtc, program, size = ctypes.CDLL(found[0]), ctypes.c_void_p(), ctypes.c_size_t()
    source = f'extern "C" __global__ void k(float *p) {{ float x = p[0], y = p[1]; p[0] = {expression}; }}'
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k", 0, None, None) == 0
    assert nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=compute_80")) == 0
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetPTX(program, text)
    head, body = text.value.decode().split(".entry")
    table = re.search(r"= \{(.*)\}", head)
    lines = [re.findall(r"[^\s,;\[\]]+", line) for line in body.splitlines() if re.match(r"\t[a-z@]|\$", line)]
    return lines, np.array(table[1].split(",") if table else [], np.uint8).view(np.uint32).tolist()


def interpret(expression, x, y=0):
    """The fp32 word that a CUDA expression gives for the words x and y."""
    lines, table = _compiled(expression)
    arguments, constants, stack = 1000, 2000, 3000
    memory = {arguments: x, arguments + 4: y} | {constants + 4 * index: word for index, word in enumerate(table)}
    registers = {"k_param_0": arguments, "__cudart_i2opi_f": constants, "__local_depot0": stack}

    def operand(text):
        if text[:2] in ("0f", "0d"):
            return int(text[2:], 16)
        return sum(int(part) if part[0] in "-0123456789" else registers[part] for part in text.split("+"))

    at = 0
    while lines[at] != ["ret"]:
        line, at = lines[at], at + 1
        if line[0][0] == "$" or (line[0][0] == "@" and bool(registers[line[0].lstrip("@!")]) == ("!" in line[0])):
            continue
        instruction, target, *sources = line[line[0][0] == "@" :]
        name, *flags = instruction.split(".")
        if name == "bra":
            at = lines.index([target + ":"])
        elif name == "st":
            memory[operand(target) % 2**64] = operand(sources[0]) % 2**32
        elif name == "cvta" or "param" in flags:
            registers[target] = operand(sources[0])
        elif name == "ld":
            registers[target] = memory[operand(sources[0]) % 2**64]
        else:
            registers[target] = _execute(name, flags, [operand(source) for source in sources])
    return memory[arguments]

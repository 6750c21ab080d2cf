"""Runs the PTX of a kernel without branches, with one block's threads in step. It knows nothing of layouts."""

import operator
import re

import numpy as np

import tiletwin as tw

_PLAIN = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "not": operator.invert}
_PLAIN |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": np.left_shift, "shr": np.right_shift}
_PLAIN |= {"max": np.fmax, "min": np.fmin, "mad": lambda a, b, c: a * b + c, "cvt": lambda x: x}
_PLAIN |= {"bfe": lambda x, at, size: (x << 64 - at - size) >> 64 - size}
_ARGUMENT_BYTES = 1 << 17


def _typed(word, kind):
    size = 8 if kind == "pred" else int(kind[1:]) // 8
    return word.astype(f"u{size}").view(f"{ {'f': 'f', 's': 'i'}.get(kind[0], 'u') }{size}")


def _word(value):
    return value.view(f"u{value.itemsize}").astype(np.uint64)


def _arithmetic(name, flags, words):
    kind = flags[-1]
    if kind.endswith("x2"):
        bits = int(kind[1:3])
        halves = [_arithmetic(name, [kind[:3]], [word >> shift for word in words]) for shift in (0, bits)]
        return halves[0] | halves[1] << bits
    values = [_typed(word, kind) for word in words]
    if name == "setp":
        return getattr(operator, flags[0])(*values).astype(np.uint64)
    if name == "cvt" and flags[-2][0] == "f":
        return _word(values[0].astype(f"f{int(flags[-2][1:]) // 8}"))
    if name == "fma":
        return _word((values[0].astype(np.longdouble) * values[1] + values[2]).astype(values[0].dtype))
    if kind[0] == "f":
        return _word(_PLAIN[name](*values))
    wide = [x.astype(np.int64 if kind[0] == "s" else np.uint64) for x in values]
    if "wide" in flags:
        wide[2:] = [word.view(wide[0].dtype) for word in words[2:]]
    return _word(_PLAIN[name](*wide)) & (1 if kind == "pred" else 2**64 - 1)


def _mma(flags, a, b, c, device):
    """m16n8k16 on fp16, with the fragments of the PTX manual."""
    assert flags[2:] == ["m16n8k16", "row", "col", "f32", "f16", "f16", "f32"]

    left = np.stack(a, -1).astype(np.uint32).view(np.float16).reshape(-1, 8, 4, 2, 2, 2).transpose(0, 4, 1, 3, 2, 5)
    right = np.stack(b, -1).astype(np.uint32).view(np.float16).reshape(-1, 8, 4, 2, 2).transpose(0, 3, 2, 4, 1)
    start = np.stack(c, -1).astype(np.uint32).view(np.float32).reshape(-1, 8, 4, 2, 2).transpose(0, 3, 1, 2, 4)
    d = tw.matmul(left.reshape(-1, 16, 16), right.reshape(-1, 16, 8), start.reshape(-1, 16, 8), device)
    return list(_word(d.reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)))


def run_block(kernel, arrays, device):
    """Gives the arrays as the kernel leaves them."""
    threads = np.arange(32 * kernel.metadata.num_warps, dtype=np.uint64)
    memory = np.zeros(_ARGUMENT_BYTES * (len(arrays) + 2), np.uint8)  # shared memory comes first
    registers = {"%tid.x": threads, "global_smem": threads * 0}
    for index, x in enumerate(arrays, 1):
        memory[index * _ARGUMENT_BYTES :][: x.nbytes] = x.ravel().view(np.uint8)

    def read(text):
        if re.search(r"_param_\d+$", text):
            return threads * 0 + _ARGUMENT_BYTES * (int(text.rpartition("_")[2]) + 1)
        if text[0] == "[":
            return sum(map(read, text[1:-1].split("+"))) & 2**32 - 1
        if text[0] in "-0123456789":
            return threads * 0 + int(text.replace("0f", "0x").rstrip("U"), 0) % 2**64
        return registers.get(text, threads * 0) if text.startswith("%rs") else registers[text]  # some are undefined

    def load(addresses, size):
        return memory[addresses.astype(int)[:, None] + np.arange(size)].view(f"u{size}")[:, 0].astype(np.uint64)

    body = re.sub(
        r"//.*|\.(loc|pragma).*|\$L\w+:|(?m:^\s*[{}]\s*$)",
        "",
        kernel.asm["ptx"].partition("%bb.0:")[2].partition("ret;")[0],
    )
    for statement in filter(None, map(str.strip, body.split(";"))):
        guard, instruction, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
        active = read(guard) != 0 if guard else np.ones(len(threads), bool)
        name, *flags = instruction.split(".")
        if name == "bar":
            continue
        fields = re.findall(r"\{[^}]*\}|[^,]+", re.sub(r"\s", "", rest))
        targets, *groups = (field.strip("{}").split(",") for field in fields)
        words = [read(text) for group in groups for text in group]
        bits = int(re.sub(r"\D|x2", "", flags[-1]) or 1)
        if name == "st":
            for index, word in enumerate(words):
                places = read(targets[0]).astype(int)[active, None] + index * bits // 8 + np.arange(bits // 8)
                memory[places] = word[active, None].view(np.uint8)[:, : bits // 8]
            continue
        if name == "ld" and "param" not in flags:
            results = [load(words[0] * active + index * bits // 8, bits // 8) for index in range(len(targets))]
        elif name == "ldmatrix":
            rows = words[0].reshape(-1, 4, 8).swapaxes(0, 1)[: len(targets), ..., None] + 2 * threads[:8]
            tiles = load(rows.ravel(), 2).astype(np.uint16).reshape(rows.shape)
            results = _word((tiles.swapaxes(2, 3) if "trans" in flags else tiles).ravel().view(np.uint32))
            results = results.reshape(len(targets), -1)
        elif name in ("mov", "ld"):
            whole = sum((x & 2 ** (bits // len(words)) - 1) << i * bits // len(words) for i, x in enumerate(words))
            results = [whole >> i * bits // len(targets) for i in range(len(targets))]
        elif name == "selp":
            results = [np.where(words[2], words[0], words[1])]
        elif name == "shfl":
            results = [words[0][threads ^ words[1] if "bfly" in flags else threads // 32 * 32 + words[1] % 32]]
        elif name == "prmt":
            pool = words[0] & 2**32 - 1 | words[1] << 32
            results = [sum((pool >> 8 * (words[2] >> 4 * i & 7) & 255) << 8 * i for i in range(4))]
        elif name == "mma":
            results = _mma(flags, words[:4], words[4:6], words[6:], device)
        elif flags[-1] == "e4m3x2":
            pairs = words[0].astype(np.uint16).view("float8_e4m3fn").astype(np.float16)
            results = [_word(pairs.view(np.uint32))]
        else:
            results = [_arithmetic(name, flags, words)]
        for target, result in zip(targets, results, strict=True):
            registers[target] = np.where(active, result, registers.get(target, threads * 0))
    return [
        memory[index * _ARGUMENT_BYTES :][: x.nbytes].view(x.dtype).reshape(x.shape)
        for index, x in enumerate(arrays, 1)
    ]

"""The calls and names that every release must keep. It uses the public interface alone, so any release can run it.

`python release.py` prints the record of the installed release. `release-0.1.0.json` is that of commit 06dd602.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
import re
import warnings
from importlib.metadata import entry_points

import ml_dtypes
import numpy as np

import tiletwin as tw

MODULES = ("programs", "reference", "sparse_core", "testing", "tiles", "ggml", "torch")
SHAPES = {"a": (2, 5, 200), "b": (200, 40), "c": (40,), "x": (2, 37, 96), "y": (2, 37, 96), "gamma": 96, "beta": 96}
DATA = {name: tw.testing.random(shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}
DATA["positive"] = abs(DATA["x"])
VECTOR_OPS = {
    **dict.fromkeys(("add", "sub", "mul", "silu_mul"), "x y"),
    **dict.fromkeys(("exp", "reciprocal", "sigmoid", "silu", "softmax", "l2_norm"), "x"),
    **dict.fromkeys(("row_sum", "column_sum", "row_max", "column_max"), "x"),
    **dict.fromkeys(("rsqrt", "router_normalize"), "positive"),
    "rms_norm": "x gamma",
    **dict.fromkeys(("layer_norm", "run_program"), "x gamma beta"),
}
VECTOR_DEVICES = [
    "h100",
    "h100:dtype=bf16",
    "a100:dtype=fp16,out_dtype=fp32",
    "mi300x:dtype=fp64",
    "n150",
    "n150:dtype=bf16",
    "n150:dtype=bfp8_b,math_fidelity=LoFi,math_approx_mode=true",
    "p150:dtype=bf16,fp32_dest_acc_en=true,row_sum=gapool",
    "p150:preset=herrera,dtype=bf16",
    "p150:preset=herrera",
    "p150:unpack_to_dest=true,what_if=round_before_pack",
]
SCHEDULES = [
    "h100",
    "v100",
    "t4",
    "mi300x",
    "h100:dtype=e4m3/e5m2",
    "h100:dtype=e4m3,promote_every=128",
    "a100:dtype=tf32x3",
    "a100:dtype=tf32,input_rounding=nearest",
    "a100:dtype=bf16,split_k=3",
    "a100:dtype=bf16,split_k=2,partial_dtype=bf16,out_dtype=bf16",
    "b200:dtype=mxfp8",
    "b200:dtype=mxfp4",
    "b200:dtype=nvfp4",
    "custom:dtype=fp16,block=8,align_bits=24",
    "n150",
    "p150",
    "n150:dtype=fp16",
    "n150:dtype=bf16,math_fidelity=LoFi",
    "n150:dtype=bf16,math_fidelity=HiFi2,swap_operands=true",
    "p150:dtype=bf16/bfp4_b",
    "p150:dtype=bfp8_b,math_fidelity=HiFi3,out_dtype=bfp8_b",
    "n150:dtype=bf16,in0_block_w=2",
    "p150:preset=herrera,dtype=bf16",
    "n150:dtype=bf16,in0_block_w=1,packer_l1_acc=true",
    "n150:preset=ttnn,dtype=bf16",
    "n150:preset=ttnn",
]
MODEL_DEVICES = [
    "h100:dtype=bf16",
    "a100:dtype=tf32",
    "mi300x:dtype=fp16",
    "n150:dtype=bf16",
    "p150:preset=herrera,dtype=bf16",
]


def command(*words):
    (main,) = entry_points(group="console_scripts", name="tiletwin")
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main.load()(list(words))
    return output.getvalue()


def every_mode():
    for chip in json.loads(command("devices", "--json"))["devices"]:
        for mode in chip["modes"] if chip["vendor"] in ("NVIDIA", "AMD") else ():
            own = re.findall(r"(?:scale_dtype|scale_block|c_dtype)=\w+", mode["arithmetic"])
            for dtype in mode["inputs"]:
                made = [f"dtype={dtype}", *(f"{key}={mode[key]}" for key in ("accumulate", "instruction")), *own]
                yield f"{chip['architecture']}:{','.join(made)}"


def model_output(device):
    import torch

    x, w, bias = (torch.from_numpy(DATA[name]) for name in "abc")
    with tw.torch.emulate(device):
        hidden = torch.nn.functional.linear(x, torch.nn.Parameter(w.T, False), bias)
        scaled = torch.addmm(bias, x[0], w, alpha=0.3, beta=1.7)
        image = torch.nn.functional.conv1d(x, w[:15, :8].reshape(8, 5, 3), bias[:8])
        outputs = [hidden, scaled, image]
        if device.startswith(("n150", "p150")):
            heads = hidden[None]
            outputs += [hidden.softmax(1), torch.nn.functional.gelu(hidden, approximate="tanh"), hidden.mean(-1)]
            outputs.append(torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True))
    return torch.cat([output.flatten() for output in outputs]).numpy()


def result(op, device):
    if op == "cast":
        return tw.cast(DATA["x"] * 5, device)
    if op == "emulate":
        return model_output(device)
    if op == "prepared":
        return tw.matmul(DATA["a"], tw.prepare(DATA["b"], device))
    if op == "matmul":
        scales = {}
        if block := re.search(r"scale_block=(\d+)", device):
            powers = 2.0 ** (np.arange(-(-200 // int(block[1]))) % 3)
            scales = {"scale_a": powers[None], "scale_b": powers[:, None]}
        return tw.matmul(DATA["a"], DATA["b"], DATA["c"], device=device, **scales)
    program = {"program": tw.programs.LAYER_NORM} if op == "run_program" else {}
    return getattr(tw, op)(*(DATA[name] for name in VECTOR_OPS[op].split()), device=device, **program)


def digest(op, device):
    values = result(op, device)
    if values.dtype == np.float64 and op != "matmul":  # the host's own exp decides the last bits
        values = values.astype(ml_dtypes.bfloat16)
    return hashlib.sha256(f"{values.dtype} {values.shape}".encode() + values.tobytes()).hexdigest()[:16]


def calls():
    yield from (("matmul", device) for device in (*every_mode(), *SCHEDULES))
    yield from (("prepared", device) for device in SCHEDULES)
    yield from ((op, device) for op in VECTOR_OPS for device in VECTOR_DEVICES)
    yield from (
        ("cast", name)
        for name in ["tf32", "bf16", "fp16", "e5m2", "e4m3", "e5m2fnuz", "e4m3fnuz", "e3m2", "e2m3", "e2m1"]
    )
    yield from (("emulate", device) for device in MODEL_DEVICES)


def parameters(function):
    """Each as its name, its kind and its default."""
    found = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in found]


def members(kind):
    fields = [item.name for item in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return sorted({name for name in (*dir(kind), *fields) if not name.startswith("_")} - set(dir(Exception)))


def interface():
    """The parameters of each public function, method and class, and None for each other name."""
    found = {}
    for module in (tw, *(getattr(tw, name) for name in MODULES)):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_made_by_users = inspect.isclass(value) and module is not tw and name not in ("Run", "Report")
            found[path] = parameters(value) if inspect.isfunction(value) or is_made_by_users else None
            for member in members(value) if inspect.isclass(value) else ():
                method = getattr(value, member, None)
                found[f"{path}.{member}"] = (
                    parameters(method) if inspect.isfunction(method) or inspect.ismethod(method) else None
                )
    return found


def flags(name):
    return sorted(
        set(
            re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(re.findall(r"(?m)^  (-.*?)(?:  |$)", command(name, "-h"))))
        )
    )


def record():
    names = re.findall(r"(?m)^  (\w+)  ", command("--help").partition("Commands:")[2])
    chips = json.loads(command("devices", "--json"))["devices"]
    return {
        "interface": interface(),
        "flags": {name: flags(name) for name in names},
        "products": {name: chip["architecture"] for chip in chips for name in chip["products"]},
        "settings": {chip["architecture"]: list(chip["settings"]) for chip in chips},
        "hashes": {f"{op} {device}": digest(op, device) for op, device in calls()},
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sections = (
        f'"{title}": {{\n' + ",\n".join(f"{json.dumps(key)}: {json.dumps(x)}" for key, x in entries.items()) + "\n}"
        for title, entries in record().items()
    )
    print("{" + ",\n".join(sections) + "}")

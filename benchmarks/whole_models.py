"""Whole models: SmolLM2-135M against PyTorch's float32 and llama.cpp's Q8_0, and the memory that a run takes.

It needs conda-forge's llama.cpp, whose programs make the Q8_0 file and time it.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import arguments, ratio, report
from transformers import AutoModelForCausalLM

import tiletwin as tw
from tiletwin.ggml._library import find_llama

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from models import random_models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORMHOLE = "wormhole:math_fidelity=HiFi4"
TOKENS = 32


def forward(options, _):
    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    tokens = torch.randint(model.config.vocab_size, (1, 256), generator=torch.Generator().manual_seed(0))
    for device, limit in (("h100:dtype=bf16", 10), ("wormhole:dtype=bf16", None)):

        def emulated(device=device):
            with tw.torch.emulate(device, threads=options.threads):
                model(tokens)

        report(f"256-token forward pass, {device}", ratio(emulated, lambda: model(tokens), options.repeats), limit)


def program(name, *words):
    command = [find_llama().parents[1] / "bin" / name, *map(str, words)]
    return subprocess.run(command, capture_output=True, check=True).stdout


def tokens_a_second(model):
    times = []
    model.generate("The capital of France is", TOKENS + 1, stream=lambda _: times.append(time.perf_counter()))
    return (len(times) - 1) / (times[-1] - times[0])


def decoding(options, folder):
    files = {"F16": tw.ggml.gguf_file(MODEL), "Q8_0": folder / "q8.gguf"}
    program("llama-quantize", files["F16"], files["Q8_0"], "Q8_0")
    bench = "-m", files["Q8_0"], "-p", 0, "-n", TOKENS, "-t", options.threads, "-r", 1, "-o", "json"
    for name, device, limit in (("F16", WORMHOLE, 3), ("Q8_0", WORMHOLE, 3), ("F16", "h100:dtype=bf16", None)):
        ours, theirs = [], []
        with tw.ggml.Model(files[name], device, threads=options.threads) as model:
            for _ in range(options.repeats):
                theirs.append(json.loads(program("llama-bench", *bench))[0]["avg_ts"])
                ours.append(tokens_a_second(model))
        beside = f"{max(ours):.1f} against {max(theirs):.1f} tokens a second"
        report(f"decoding {name}, {device}", max(theirs) / max(ours), limit, beside)


def peak_bytes(*words):
    """Of one command. Linux's VmHWM is used, since a child's ru_maxrss starts from its parent's peak."""
    script = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); import runpy; "
    command = [sys.executable, "-c", script + "runpy.run_module('tiletwin', run_name='__main__')", *map(str, words)]
    status = subprocess.run(command, capture_output=True, check=True).stdout
    return int(re.search(rb"VmHWM:\s*(\d+) kB", status)[1]) * 1024


def memory(options, folder):
    shape = {"blocks": 22, "width": 2048, "hidden": 5632, "heads": 32, "shared_heads": 4, "vocabulary": 32000}
    files = {
        "SmolLM2": tw.ggml.gguf_file(MODEL),
        "TinyLlama's shape": random_models.llama(folder / "big", "F16", **shape),
    }
    for name, path in files.items():
        for device in (WORMHOLE, "h100:dtype=bf16"):
            peak = peak_bytes("generate", path, "--device", device, "-n", 4, "--threads", options.threads)
            report(f"{name}, {device}: peak GB", peak / 1e9, 3.5)


if __name__ == "__main__":
    chosen = arguments(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        for part in (memory, decoding, forward):
            if chosen.only in part.__name__:
                part(chosen, Path(scratch))

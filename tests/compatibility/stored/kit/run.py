"""Runs tiletwin's questions on this machine's accelerator. It needs NumPy and PyTorch, and not tiletwin.

    python run.py [DEVICE]

reads inputs.npz and writes results.npz, both beside this file. DEVICE is one of PyTorch's, such as cuda:1.
To ask a kernel of your own instead, change `multiply`.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

TYPES = {
    **{"fp64": "float64", "fp32": "float32", "tf32": "float32", "bf16": "bfloat16", "fp16": "float16"},
    **{"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e4m3fnuz": "float8_e4m3fnuz", "e5m2fnuz": "float8_e5m2fnuz"},
}
TILE = 64  # libraries leave small or ragged shapes to kernels that do not use the matrix unit


def accelerator() -> Any:
    return torch.accelerator.current_accelerator(check_available=True)


def describe(device: Any) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"PyTorch {torch.__version__} on {card}"


def multiply(a: Any, b: Any, c: Any, formats: list[str], device: Any) -> Any:
    """`a @ b + c` for NumPy arrays. `formats` names those of a, b and the result."""
    rows, columns = c.shape
    left, right, start = (
        torch.from_numpy(np.pad(x, [(0, -length % TILE) for length in x.shape]))
        .to(getattr(torch, TYPES[name]))
        .to(device)
        for x, name in zip((a, b, c), formats, strict=True)
    )
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if formats[0] == "tf32" else "highest")
    try:
        if left.itemsize == 1:
            one = torch.ones((), device=device)
            by_columns = right.t().contiguous().t()
            result = torch._scaled_mm(left, by_columns, one, one, out_dtype=start.dtype, use_fast_accum=True) + start
        elif left.dtype == start.dtype:
            result = torch.addmm(start, left, right)
        else:
            result = torch.mm(left, right, out_dtype=start.dtype) + start
    finally:
        torch.set_float32_matmul_precision(precision)
    return result[:rows, :columns].cpu().double().numpy()


def main() -> None:
    device = torch.device(sys.argv[1]) if sys.argv[1:] else accelerator()
    if device is None:
        sys.exit("PyTorch sees no accelerator. To use the CPU, run: python run.py cpu")
    folder = Path(__file__).parent
    data = dict(np.load(folder / "inputs.npz"))
    m, k, n = data["shapes"].T
    a, b, c = (
        np.split(data[key], np.cumsum(size)[:-1]) for key, size in zip("abc", (m * k, k * n, m * n), strict=True)
    )
    results = [
        multiply(a[i].reshape(m[i], -1), b[i].reshape(k[i], -1), c[i].reshape(m[i], -1), list(data["formats"]), device)
        for i in range(len(m))
    ]
    data |= {"d": np.concatenate(results, axis=None), "target": describe(device), "basis": "silicon"}
    np.savez_compressed(folder / "results.npz", **data)
    print(f"Wrote {folder / 'results.npz'}, from {describe(device)}.")


if __name__ == "__main__":
    main()

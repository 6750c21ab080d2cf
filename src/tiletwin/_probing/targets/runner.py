"""Runs tiletwin's questions on this machine. It needs NumPy, and not tiletwin.

    python run.py [DEVICE]           PyTorch's matmul, on its accelerator or on a device such as cuda:1
    python run.py ttnn               ttnn's matmul, on a Tenstorrent card
    python run.py FILE.py:FUNCTION   your own FUNCTION(a, b, c), which is also given any scale_a and scale_b

It reads inputs.npz and writes results.npz, both beside this file.
"""

import argparse
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

TYPES = {
    **{"fp64": "float64", "fp32": "float32", "tf32": "float32", "bf16": "bfloat16", "fp16": "float16"},
    **{"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e4m3fnuz": "float8_e4m3fnuz", "e5m2fnuz": "float8_e5m2fnuz"},
}
TTNN_TYPES = {"fp32": "float32", "tf32": "float32", "bf16": "bfloat16"}
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
TILE = 64  # libraries leave small or ragged shapes to kernels that do not use the matrix unit


def needed(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        sys.exit(f"This needs {name} ({error}). To ask a kernel of your own: python run.py FILE.py:FUNCTION")


def accelerator() -> Any:
    import torch

    return torch.accelerator.current_accelerator(check_available=True)


def describe(device: Any) -> str:
    import torch

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"PyTorch {torch.__version__} on {card}"


def multiply(a: Any, b: Any, c: Any, formats: list[str], device: Any) -> Any:
    """`a @ b + c` for NumPy arrays. `formats` names those of a, b and the result."""
    import torch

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


def multiply_scaled(a: Any, b: Any, c: Any, scale_a: Any, scale_b: Any, formats: list[str], device: Any) -> Any:
    """Through cuBLAS, whose scales lie in interleaved tiles of 128 by 4. `formats` ends with that of the scales."""
    import torch

    def filled(x: Any, rows: int, columns: int, value: int = 0) -> Any:
        return np.pad(x, [(0, -x.shape[0] % rows), (0, -x.shape[1] % columns)], constant_values=value)

    def elements(x: Any, name: str) -> Any:
        x = filled(x, 128, 128)
        if name != "e2m1":
            return torch.from_numpy(x).to(getattr(torch, TYPES[name])).contiguous().to(device)
        codes = (np.searchsorted(FP4, abs(x)) + 8 * np.signbit(x)).astype(np.uint8, order="C")
        return torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4).to(device).view(torch.float4_e2m1fn_x2)

    def scales(x: Any) -> Any:
        x = filled(x, 128, 128 * len(scale_b) // len(b), 1)
        tiles = x.reshape(-1, 4, 32, x.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).flatten()
        return (
            torch.from_numpy(tiles)
            .to(torch.float8_e8m0fnu if formats[3] == "ue8m0" else torch.float8_e4m3fn)
            .to(device)
        )

    kind = getattr(torch, TYPES[formats[2]])
    left, right = elements(a, formats[0]), elements(b.T, formats[1]).t()
    product = torch._scaled_mm(left, right, scales(scale_a), scales(scale_b.T), out_dtype=kind)
    return (product[: c.shape[0], : c.shape[1]].cpu() + torch.from_numpy(c).to(kind)).double().numpy()


@contextmanager
def on_ttnn(formats: list[str], options: Any) -> Iterator[Callable[..., Any]]:
    """With no options, ttnn chooses the fidelity and Dst as it does for any call."""
    if not set(formats) <= TTNN_TYPES.keys():
        sys.exit(f"ttnn takes bf16 and fp32, not {', '.join(formats)}. Write the kit with --device n150.")
    torch, ttnn = needed("torch"), needed("ttnn")
    kinds = [getattr(ttnn, TTNN_TYPES[name]) for name in formats]
    device, config = ttnn.open_device(device_id=0), None
    if options.math_fidelity or options.fp32_dest_acc_en:
        fidelity = getattr(ttnn.MathFidelity, options.math_fidelity or "HiFi4")
        config = ttnn.init_device_compute_kernel_config(
            device.arch(), math_fidelity=fidelity, fp32_dest_acc_en=options.fp32_dest_acc_en
        )

    def product(a: Any, b: Any, c: Any) -> Any:
        left, right = (
            ttnn.from_torch(torch.from_numpy(x), dtype=kind, layout=ttnn.TILE_LAYOUT, device=device)
            for x, kind in ((a, kinds[0]), (b, kinds[1]))
        )
        result = ttnn.to_torch(ttnn.matmul(left, right, dtype=kinds[2], compute_kernel_config=config))
        return (result + torch.from_numpy(c).to(result.dtype)).double().numpy()

    try:
        yield product
    finally:
        ttnn.close_device(device)


def own_function(target: str) -> Callable[..., Any]:
    path, _, name = target.rpartition(":") if ".py:" in target else (target, "", "")
    if not Path(path).is_file() or not callable(function := runpy.run_path(path).get(name)):
        sys.exit(f"There is no function {name!r} in {path}. Name one as FILE.py:FUNCTION.")

    def checked(*arrays: Any) -> Any:
        result = function(*(x.copy() for x in arrays))
        result = np.asarray(result.cpu().double() if hasattr(result, "cpu") else result, np.float64)
        if result.shape != arrays[2].shape:
            sys.exit(f"{target} must return a @ b + c, of shape {arrays[2].shape}, and gave {result.shape}.")
        return result

    return checked


def answer(function: Callable[..., Any], data: dict[str, Any], **origin: Any) -> None:
    folder = Path(__file__).parent
    if "shape" in data:
        function = runpy.run_path(str(folder / "tiling.py"))["tiled"](function, data["shape"])
    m, k, n = data["shapes"].T
    sides = {"a": (m, k), "b": (k, n), "c": (m, n)}
    if "scale_block" in data:
        sides |= {"scale_a": (m, k // data["scale_block"]), "scale_b": (k // data["scale_block"], n)}
    operands = [
        map(np.reshape, np.split(data[key], np.cumsum(rows * columns)[:-1]), zip(rows, columns, strict=True))
        for key, (rows, columns) in sides.items()
    ]
    with np.errstate(all="ignore"):
        results = np.concatenate(list(map(function, *operands)), axis=None)
    np.savez_compressed(folder / "results.npz", **data, d=results, **origin)
    print(f"Wrote {folder / 'results.npz'}, from {origin['target']}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="")
    parser.add_argument("--math-fidelity", choices=["LoFi", "HiFi2", "HiFi3", "HiFi4"], help="for ttnn")
    parser.add_argument("--fp32-dest-acc-en", action="store_true", help="for ttnn")
    options = parser.parse_args()
    data = dict(np.load(Path(__file__).with_name("inputs.npz")))
    formats, library = list(map(str, data["formats"])), {"basis": "silicon", "takes_c": False}
    if options.target == "ttnn":
        with on_ttnn(formats, options) as product:
            return answer(product, data, target="ttnn", **library)
    if options.math_fidelity or options.fp32_dest_acc_en:
        parser.error("--math-fidelity and --fp32-dest-acc-en go with ttnn")
    if ".py" in options.target:
        return answer(own_function(options.target), data, target=options.target, basis="simulator")
    for name in set(formats) - {*TYPES, *["e2m1"] * ("scale_dtype" in data)}:
        sys.exit(f"PyTorch has no matmul in {name}. Name your own kernel: python run.py FILE.py:FUNCTION")
    torch = needed("torch")
    device = torch.device(options.target) if options.target else accelerator()
    if device is None:
        sys.exit("PyTorch sees no accelerator. To use the CPU, run: python run.py cpu")
    if "scale_dtype" in data:
        scaled = partial(multiply_scaled, formats=[*formats, str(data["scale_dtype"])], device=device)
        return answer(scaled, data, target=describe(device), **library)
    return answer(lambda a, b, c: multiply(a, b, c, formats, device), data, target=describe(device), **library)


if __name__ == "__main__":
    main()

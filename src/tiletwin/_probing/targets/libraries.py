"""NumPy's and PyTorch's matmul as targets."""

from functools import partial

import numpy as np

from tiletwin._arrays import Array, padded
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._extras import import_extra
from tiletwin._formats.catalogue import FP16, FP32, FP64
from tiletwin._probing.dots import Formats
from tiletwin._probing.targets.base import Target, guarded

_TILE = 64  # BLAS has other kernels, with other orders of addition, for vectors and for the edges of a matrix


def numpy_target(formats: Formats) -> Target:
    fmt = formats.accumulate
    if formats.scale or fmt not in (FP16, FP32, FP64) or not (fmt.holds(formats.a) and fmt.holds(formats.b)):
        raise NotModelledError(f"NumPy multiplies in fp16, fp32 or fp64, so it cannot take {formats}.")

    def multiply(a: Array, b: Array, c: Array) -> Array:
        left, right = padded(a, 0, _TILE).astype(fmt.storage), padded(b, 1, _TILE).astype(fmt.storage)
        return np.asarray((left @ right)[: c.shape[0], : c.shape[1]] + c.astype(fmt.storage))

    return Target(f"NumPy {np.__version__}", formats, multiply, "silicon", takes_c=False)


def torch_target(formats: Formats, device_name: str) -> Target:
    torch = import_extra("torch", "torch", "The torch target")
    from tiletwin._probing.targets import runner

    names = [fmt.name for fmt in (formats.a, formats.b, formats.accumulate)]
    if formats.scale:
        raise NotModelledError(f"The torch target takes no block scales. For {formats.dtype}, write a kit (--kit).")
    for name in set(names) - runner.TYPES.keys():
        raise NotModelledError(f"PyTorch has no matmul in {name}. Choices: {', '.join(runner.TYPES)}.")
    if not device_name and runner.accelerator() is None:
        raise DeviceError("PyTorch sees no accelerator (CUDA, ROCm or MPS). For its CPU matmul, use torch:cpu.")
    try:
        device = torch.device(device_name) if device_name else runner.accelerator()
        multiply = partial(runner.multiply, formats=names, device=device)
        multiply(*np.ones((3, 1, 1), formats.accumulate.carrier))
    except Exception as error:  # each backend refuses with exceptions of its own choice
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise NotModelledError(
            f"PyTorch cannot multiply {formats} on {device_name or 'this accelerator'}: {reason}. "
            "Outside CUDA and ROCm, accumulate must be the same as dtype."
        ) from None
    return Target(runner.describe(device), formats, guarded(multiply, "PyTorch"), "silicon", takes_c=False)

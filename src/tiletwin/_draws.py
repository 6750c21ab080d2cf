"""Seeded inputs for tests, which `tiletwin.testing` offers."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tiletwin._arrays import Array, require_size
from tiletwin._devices import lookup
from tiletwin._devices.lookup import DeviceLike
from tiletwin._errors import InputError, NotModelledError
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP16, FP32, TF32, Format, find_format
from tiletwin._units.cuda.philox import PhiloxStream


def random(shape: int | Sequence[int], dtype: object = "fp32", *, seed: int = 0, spread: int = 4) -> Array:
    """Seeded values of a format, as float32 (float64 for fp64), in which every fraction bit is random.

    Signs are random too, and magnitudes lie in the `spread` binades below 2, or in the format's lowest ones.
    Small integers would hide a wrong format or layout, since every format holds them exactly.
    """
    fmt = find_format(dtype)
    size = (shape,) if isinstance(shape, int) else tuple(shape)
    if min(size, default=0) < 0 or spread < 1 or seed < 0:
        raise InputError("shape and seed must not be negative, and spread must be at least 1.")
    require_size(size, "The array")
    # NumPy promises that a bit generator's raw stream, unlike its distributions, never changes.
    words = np.random.PCG64(seed).random_raw((2, *size))
    significands = 1 + (words[0] >> np.uint64(64 - fmt.fraction_bits)) * 2.0**-fmt.fraction_bits
    lowest = max(1 - spread, fmt.emin)
    exponents = lowest + (words[1] >> np.uint64(1)) % np.uint64(min(spread, fmt.emax - lowest + 1)) * 1.0
    values = np.ldexp(np.where(words[1] & np.uint64(1), -significands, significands), exponents.astype(int))
    return cast(np.asarray(values), fmt, saturate=fmt != TF32)


class CudaGenerator:
    """Draws what PyTorch's calls would, one after another, on a card. Make one with `cuda_generator`.

    A shape is given as in PyTorch. Results are float32 arrays that hold values of `dtype`: fp32, bf16 or fp16.
    """

    def __init__(self, stream: PhiloxStream) -> None:
        self._stream = stream

    def __repr__(self) -> str:
        return f"<CUDA's random numbers for seed {self.seed}, at offset {self.offset}>"

    @property
    def seed(self) -> int:
        return self._stream.seed

    @property
    def offset(self) -> int:
        """That of `torch.Generator.get_offset`, a multiple of 4. Set it to go to another place in the stream."""
        return self._stream.offset

    @offset.setter
    def offset(self, offset: int) -> None:
        if not isinstance(offset, numbers.Integral) or offset % 4 or not 0 <= offset < 2**64:
            raise InputError(f"offset must be a multiple of 4 from 0 to below 2^64, not {offset!r}.")
        self._stream.offset = int(offset)

    def rand(self, *shape: int | Sequence[int], dtype: object = "fp32") -> Array:
        """`torch.rand(*shape, dtype=dtype, device="cuda")`."""
        return self._drawn(self._stream.uniform, shape, dtype)

    def randn(self, *shape: int | Sequence[int], dtype: object = "fp32") -> Array:
        """`torch.randn(*shape, dtype=dtype, device="cuda")`."""
        return self._drawn(self._stream.normal, shape, dtype)

    def _drawn(self, draw: Callable[[int, Format], Array], given: Sequence[Any], dtype: object) -> Array:
        shape = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
        if not all(isinstance(length, numbers.Integral) and int(length) >= 0 for length in shape):
            raise InputError(f"A shape is whole numbers that are not negative, not {shape!r}.")
        if (fmt := find_format(dtype)) not in (FP32, BF16, FP16):
            raise NotModelledError(f"CUDA's random numbers are modelled in fp32, bf16 and fp16, not in {fmt}.")
        count = math.prod(map(int, shape))
        if count * fmt.storage.itemsize > 2**31:
            raise NotModelledError("PyTorch cuts a draw of over 2 GiB into several launches, which is not modelled.")
        return draw(count, fmt).reshape(shape)


def cuda_generator(seed: int, device: DeviceLike = "a100") -> CudaGenerator:
    """The random numbers that follow `torch.manual_seed(seed)` on an NVIDIA card.

    A draw of more elements than the card holds threads depends on the card, so name the product.
    """
    card = lookup.device(device)
    if not isinstance(seed, numbers.Integral) or not -(2**63) <= seed < 2**64:
        raise InputError(f"seed must be a whole number of at most 64 bits, not {seed!r}.")
    if not card._cuda_threads:
        raise NotModelledError(f"CUDA's random numbers need an NVIDIA card with a known SM count, not {card.name}.")
    return CudaGenerator(PhiloxStream(int(seed) % 2**64, card._cuda_threads))

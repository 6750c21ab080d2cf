"""Seeded recipes that stand in for a file, since most bug reports are a seed and a shape."""

import math
import re
from typing import Any

import numpy as np

from tiletwin._arrays import Array, as_array
from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.settings import integer, word
from tiletwin._draws import cuda_generator, random
from tiletwin._errors import InputError
from tiletwin._extras import import_extra
from tiletwin._files.spec import Spec
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP16, FP32, FP64, Format, find_format

RECIPES = ("torch.rand", "torch.randn", "numpy.rand", "numpy.randn", "tiletwin.random")
_FEWEST_THREADS = 15360
"""Those of an A2. Up to this many elements, every card gives each one a thread of its own."""


class Recipes:
    """A recipe without a seed continues the one before it, as a script that seeds once does."""

    def __init__(self, device: Device | None = None) -> None:
        self._device = device
        self._generators: dict[str, Any] = {}

    def make(self, spec: Spec) -> Array:
        library, function = spec.name.lower().split(".")
        spec.allow("shape", "seed", "format", "cast", *["device"] * (library == "torch"))
        place = word(spec.options.get("device", "cpu")).strip("'\"")
        library = library if place == "cpu" else "cuda"  # PyTorch's CPU and its card each have their own stream
        shape, fmt = (
            spec.shape,
            find_format(spec.options.get("format", "fp64" if library == "numpy" else "fp32")),
        )
        seed = integer(spec.options["seed"]) if "seed" in spec.options else None
        if shape is None or (seed is None and library not in self._generators) or not 0 <= (seed or 0) < 2**32:
            raise InputError(f"A recipe needs a shape and a seed below 2^32, as in {spec.name}:shape=64x128,seed=0")

        if library == "cuda":
            values = self._on_card(place, seed, function, shape, fmt)
        elif library == "torch":
            if fmt not in (FP64, FP32, BF16, FP16):
                raise InputError(f"torch draws no {fmt}. Draw fp32 and add cast={fmt}.")
            torch = import_extra("torch", "torch", "A torch recipe")
            if seed is not None:
                self._generators[library] = torch.Generator().manual_seed(seed)
            dtype = getattr(torch, fmt.storage.name)
            values = as_array(getattr(torch, function)(shape, dtype=dtype, generator=self._generators[library]), "x")
        elif library == "numpy":
            if seed is not None:
                self._generators[library] = np.random.RandomState(seed)
            values = getattr(self._generators[library], function)(*shape)
        else:
            self._generators[library] = self._generators[library] + 1 if seed is None else seed
            values = random(shape, fmt, seed=self._generators[library])
        fmt = find_format(spec.options.get("cast", fmt))
        return cast(values, fmt).astype(fmt.storage)

    def _on_card(self, place: str, seed: int | None, function: str, shape: tuple[int, ...], fmt: Format) -> Array:
        card = self._device if re.fullmatch(r"cuda(:\d+)?", place) else lookup.device(place)
        if card is None or (card is self._device and not card._cuda_threads):
            if math.prod(shape) > _FEWEST_THREADS:
                raise InputError(
                    f"Past {_FEWEST_THREADS} elements, CUDA's numbers depend on the card. Name it, as in device=a100."
                )
            card = lookup.device("a100")
        generator = cuda_generator(self._generators["cuda"].seed if seed is None else seed, device=card)
        generator.offset = self._generators["cuda"].offset if seed is None else 0
        self._generators["cuda"] = generator
        values: Array = getattr(generator, function)(shape, dtype=fmt)
        return values

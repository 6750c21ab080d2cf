"""The ops that one site of a model runs, on the device that it was given."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import covers
from tiletwin._devices.scaling import bare_fp8
from tiletwin._errors import NotModelledError
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16
from tiletwin._models.ledger import Ledger, SiteProduct
from tiletwin._models.overrides import Site
from tiletwin._models.schedules import ProductKind
from tiletwin._ops.catalogue import every_op
from tiletwin._ops.composer import Composer
from tiletwin._ops.definitions.attention import for_each_head, weighed
from tiletwin._ops.matmul.shapes import shapes_of_any_size
from tiletwin._ops.op import Op
from tiletwin._ops.overflow import misfit
from tiletwin._timing.estimate import product_extents

_Extents = tuple[int, int, int, int]
_MOST_EXTENTS = 4096
_known_extents: dict[Hashable, _Extents] = {}


def is_bf16(device: Device) -> bool:
    """Whether a vector device's results are kept in bf16."""
    settings = device.settings
    return settings.get("out_dtype", settings.get("dtype")) == "bf16" and not covers(settings.get("exact"), "output")


def _extents(op: Op, arguments: dict[str, Any]) -> _Extents | None:
    """Those of a matrix product. Its geometry would take as long to work out as a small product does."""
    key = op, *arguments, *[getattr(x, "shape", x) for x in arguments.values()]
    if (found := _known_extents.get(key)) is None and (geometry := op.geometry(arguments)).factors:
        if len(_known_extents) >= _MOST_EXTENTS:
            _known_extents.clear()
        found = _known_extents[key] = product_extents(geometry)
    return found


class Arithmetic(Composer):
    """It records in the ledger what it runs."""

    def __init__(self, ledger: Ledger, site: Site, device: Device) -> None:
        super().__init__(device, ledger.threads)
        self.ledger, self.site, self.spelling = ledger, site, str(device)
        self.is_bf16 = is_bf16(self.vectors)
        self.takes_vector_ops = self.hosting.takes_vector_ops(device)
        self.saves_inputs = ledger.wants_inputs(site)
        self.is_library = bool(device._preset) and device.settings["preset"] == self.hosting.usual_preset(device)
        """Whether calls go as they are to the chip's usual library."""
        self._may_overflow = bool(bare_fp8(device))
        self._variants: dict[Hashable, Self] = {}

    def given(self, **settings: object) -> Self:
        """With what one call says of its products. The user's settings stand."""
        key = tuple(settings.items())
        if key not in self._variants:
            device = self.device.replace(**{name: x for name, x in key if name not in self.device.settings})
            self._variants[key] = self.on(device)
        return self._variants[key]

    def derived(self, key: Hashable, change: Callable[[Device], Device]) -> Self:
        """With its products on a changed device. `key` names the change."""
        if key not in self._variants:
            self._variants[key] = self.on(change(self.device))
        return self._variants[key]

    def on(self, device: Device, vectors: Device | None = None) -> Self:
        """The same site, with its products on another device, and perhaps its vector ops too."""
        other = copy.copy(self)
        other.device, other.spelling, other.vectors = device, str(device), vectors or self.vectors
        other._plans, other._variants = {}, {}
        return other

    def mark_approximate(self, reason: str | None = None) -> None:
        self.ledger.approximate.add(self.site.op)
        self.ledger.approximations += 1
        if self.ledger.watcher:
            self.ledger.watcher.approximated(self.device)
        if reason:
            self.ledger.why_approximate[self.site.op].add(reason)

    def _scheduled(self, name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Self:
        if not self.ledger.schedules or name not in ("matmul", "linear"):
            return self
        arguments = self._arguments(name, operands, options)
        kind = ProductKind.of(every_op()[name].geometry(arguments), self._plan(name, arguments)[1].device)
        return self.given(**self.ledger.schedules[kind]) if kind in self.ledger.schedules else self

    def run(self, name: str, *operands: Any, **options: Any) -> Array:
        return Composer.run(self._scheduled(name, operands, options), name, *operands, **options)

    def price(self, a: Array, b: Array) -> None:
        """Count the time of a product whose operands have only shapes and types."""
        device = self._plan("matmul", {"a": a, "b": b})[1].device
        shapes = shapes_of_any_size(a.shape, b.shape)
        self.ledger.matmuls[device, shapes.batches, shapes.rows, shapes.k, shapes.n] += 1

    def ran(self, name: str, device: Device, arguments: dict[str, Any]) -> None:
        op, evidence = every_op()[name], device.evidence
        if evidence.approximate:
            self.mark_approximate(evidence.source if self.is_library else None)
        self.ledger.assumed.update(evidence.assumed)
        if self.ledger.watcher:
            self.ledger.watcher.resolved(name, device)
        if self._may_overflow and "product" in op.steps and (beyond := misfit(op.geometry(arguments), device)):
            self.ledger.misfits.setdefault(self.site.name or self.site.op, beyond)
        if self.saves_inputs:
            self.ledger.save(self.site, op, arguments, self.device if "product" in op.steps else self.vectors)
        if "product" in op.steps and (extents := _extents(op, arguments)):
            self.ledger.matmuls[device, *extents] += 1
            if self.ledger.keeps_sites:
                self.ledger.site_products[
                    SiteProduct(self.site, device, arguments[op.operands[0]].dtype, *extents)
                ] += 1

    def follow(self, name: str, product: Array, other: Array | float | None = None) -> Array:
        if not self.takes_vector_ops:  # it is then part of the matmul's kernel, and no op of its own
            return super().follow(name, product, other)
        return self.run(name, product, other if isinstance(other, np.ndarray | None) else np.array([other], np.float32))

    def has_kernel(self, name: str, *operands: Any, **options: Any) -> bool:
        try:
            return super().has_kernel(name, *operands, **options)
        except NotModelledError:
            return False

    def attention_in_steps(
        self, q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float | None, kept: Array | None
    ) -> Array:
        """Two matmuls around a softmax. `kept` is dropout's factor on each weight."""
        self.mark_approximate()  # a flash kernel's bits depend on its blocks
        values, results = for_each_head(v, q), []
        for rows, _, weights in weighed(self, q, k, mask, causal, scale):
            dropped = weights if kept is None else weights * kept[..., rows, :]
            results.append(self.matmul(dropped.astype(v.dtype, copy=False), values))
        return np.concatenate(results, -2)

    def stored(self, x: Array) -> Array:
        """As memory holds it between two ops."""
        return cast(x, BF16) if self.is_bf16 else x

"""The ops that one site of a model runs, on the device that it was given."""

from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._devices.counterfactuals import covers
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16
from tiletwin._models.ledger import Ledger
from tiletwin._models.overrides import Site
from tiletwin._ops.catalogue import every_op
from tiletwin._ops.composer import Composer
from tiletwin._ops.definitions.attention import for_each_head, weighed
from tiletwin._timing.estimate import product_extents


def is_bf16(device: Device) -> bool:
    """Whether a vector device's results are kept in bf16."""
    settings = device.settings
    return settings.get("out_dtype", settings.get("dtype")) == "bf16" and not covers(settings.get("exact"), "output")


class Arithmetic(Composer):
    """It records in the ledger what it runs."""

    def __init__(self, ledger: Ledger, site: Site, device: Device) -> None:
        super().__init__(device, ledger.threads)
        self.ledger, self.site, self.spelling = ledger, site, str(device)
        self.is_bf16 = is_bf16(self.vectors)
        self.takes_vector_ops = self.hosting.takes_vector_ops(device)
        self.saves_inputs = ledger.wants_inputs(site)

    def mark_approximate(self) -> None:
        self.ledger.approximate.add(self.site.op)

    def ran(self, name: str, device: Device, arguments: dict[str, Any]) -> None:
        op, evidence = every_op()[name], device.evidence
        if evidence.approximate:
            self.mark_approximate()
        self.ledger.assumed.update(evidence.assumed)
        if self.saves_inputs:
            self.ledger.save(self.site, op, arguments, self.device if "product" in op.steps else self.vectors)
        if "product" in op.steps and (geometry := op.geometry(arguments)).factors:
            self.ledger.matmuls[device, *product_extents(geometry)] += 1

    def follow(self, name: str, product: Array, other: Array | float | None = None) -> Array:
        if not self.takes_vector_ops:  # it is then part of the matmul's kernel, and no op of its own
            return super().follow(name, product, other)
        return self.run(name, product, other if isinstance(other, np.ndarray | None) else np.array([other], np.float32))

    def attention(
        self, q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float | None
    ) -> tuple[Array, Array | None]:
        """The result, and the log of each row's sum of exponentials unless a library's kernel ran."""
        if self.has_kernel("attention", q, k, v, mask, causal=causal, scale=scale):
            return self.run("attention", q, k, v, mask, causal=causal, scale=scale), None
        self.mark_approximate()  # a flash kernel's bits depend on its blocks
        values, results, totals = for_each_head(v, q), [], []
        for _, scores, weights in weighed(self, q, k, mask, causal, scale):
            results.append(self.matmul(weights.astype(v.dtype, copy=False), values))
            with np.errstate(all="ignore"):  # the largest weight is one over the sum, when the largest score is 0
                totals.append(np.nan_to_num(scores.max(-1) - np.log(weights.max(-1)), nan=0))
        return np.concatenate(results, -2), np.concatenate(totals, -1)

    def stored(self, x: Array) -> Array:
        """As memory holds it between two ops."""
        return cast(x, BF16) if self.is_bf16 else x

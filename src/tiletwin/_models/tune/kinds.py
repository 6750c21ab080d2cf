"""Groups a model's linear layers into kinds, such as every block's `down_proj`, and prices them."""

import glob
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tiletwin._devices.base import Device
from tiletwin._models.ledger import SiteProduct
from tiletwin._models.overrides import Site
from tiletwin._models.report import MatmulKind, predict_time
from tiletwin._ops.catalogue import find_op
from tiletwin._ops.family import family_of

_TORCH_OPS = ("mm", "addmm", "_addmm_activation", "_grouped_mm")
_GGML_OPS = ("MUL_MAT", "MUL_MAT_ID")


def is_linear(site: Site) -> bool:
    """In GGML only a product with a weight has a kind, which is the weight's type."""
    return site.op in _TORCH_OPS or (site.op in _GGML_OPS and bool(site.kind))


def selector_of(site: Site) -> str:
    """A number within a name counts blocks or experts. One at its end tells the layers of a `Sequential` apart."""
    name = re.sub(r"(?<![^.])\d+(?=\.)", "*", re.sub(r"[@:]", "?", glob.escape(site.name)))
    return f"{site.op}@{name}" if name else site.op


@dataclass(frozen=True)
class Price:
    seconds: float | None
    """None where no cost model covers a product."""
    effort: float
    """Multiplications times bytes and passes of the unit, which stands in for the time then."""
    calls_outside: int


@dataclass
class LayerKind:
    selector: str
    products: Counter[SiteProduct] = field(default_factory=Counter)

    @property
    def sites(self) -> set[Site]:
        return {product.site for product in self.products}

    def on(self, device: Device) -> Counter[SiteProduct]:
        """Its products as another device would resolve them."""
        moved: Counter[SiteProduct] = Counter()
        resolved: dict[tuple[object, ...], Device] = {}
        for product, count in self.products.items():
            if (key := product[2:]) not in resolved:
                shapes = {"a": (product.batch, product.m, product.k), "b": (product.batch, product.k, product.n)}
                operands = {name: np.broadcast_to(np.zeros((), product.dtype), x) for name, x in shapes.items()}
                resolved[key] = find_op("matmul").resolve(device, operands)
            moved[product._replace(device=resolved[key])] += count
        return moved


def kinds_in(products: Mapping[SiteProduct, int]) -> list[LayerKind]:
    """A selector that also matches another kind's layers comes before that kind's, since later overrides win."""
    kinds: dict[str, LayerKind] = {}
    for product, count in products.items():
        if is_linear(product.site):
            selector = selector_of(product.site)
            kinds.setdefault(selector, LayerKind(selector)).products[product] += count

    def reach(kind: LayerKind) -> int:
        return sum(any(site.matches(kind.selector) for site in other.sites) for other in kinds.values())

    return sorted(kinds.values(), key=reach, reverse=True)


def price(products: Mapping[SiteProduct, int], stretch: float) -> Price:
    """Of the linear layers among these, with `stretch` times as many rows."""
    calls: Counter[MatmulKind] = Counter()
    for x, count in products.items():
        if is_linear(x.site):
            calls[x.device, x.batch, max(round(x.m * stretch), 1), x.k, x.n] += count
    effort = sum(family_of(x[0]).tuning.effort(x[0]) * math.prod(x[1:]) * count for x, count in calls.items())
    time = predict_time(calls)
    return Price(time.seconds, effort, time.outside)

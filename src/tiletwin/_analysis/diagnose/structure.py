"""Looks for structure in a dump's error: a fault follows something, and rounding does not.

A structure proves a fault in one of three ways. It accounts for most of the error, and is larger than in any sound
result that is as free of noise. Or it is there at just its own size, in a direction that no bias has. Or the believed
device, given the same mistake, has the dump's very bits.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tiletwin._analysis.diagnose.k_slices import LOST, TWICE, k_slices
from tiletwin._analysis.diagnose.sample import result_or_nan
from tiletwin._analysis.diagnose.suspicions import Suspicion, mistakes, reductions
from tiletwin._analysis.diagnose.yardstick import Yardstick
from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._formats.tile_formats import FACE

PROVEN = 0.65
"""The share of the squared error that a structure must account for to prove a fault by its size."""
STANDARD_ERRORS = 6
SCALED = "output scaled"
_RUN_AGAIN = 8
DISTINCT = 8
"""Fewer differing values could match by chance."""
_Axes = tuple[int, ...]
_EVERYWHERE, _EACH_ROW, _EACH_COLUMN = (-3, -2, -1), (-1,), (-2,)


class Match(NamedTuple):
    explained: float
    """The share of the squared error that the pattern accounts for."""
    pattern: str | None
    detail: str | None
    is_proof: bool = False
    is_widespread: bool = False
    """Whether the pattern moves most outputs, though only a few may be beyond rounding each on its own."""
    is_vague: bool = False


NO_MATCH = Match(0, None, None)


def _without(x: Array, basis: Array, axes: _Axes) -> Array:
    """What is left of each line along `axes` once it has been fitted by a multiple of `basis`."""
    size = np.square(basis).sum(axes, keepdims=True)
    return np.asarray(x - basis * ((x * basis).sum(axes, keepdims=True) / np.where(size > 0, size, 1)))


def _without_few_terms(errors: Array, count: int) -> Array:
    """A few wrong products along K leave an error of that rank."""
    left = np.linalg.svd(errors, full_matrices=False).U[..., :count]
    return np.asarray(errors - left @ (left.mT @ errors))


def _left(yardstick: Yardstick, fit: Callable[[Array], Array], freedom: int, errors: Array) -> float:
    """From the centre that suits the fit best."""
    rest = fit(errors)
    return float(np.sqrt(yardstick.mean_square(rest, rest).min() * yardstick.count / max(yardstick.count - freedom, 1)))


def _by_size(yardstick: Yardstick, fit: Callable[[Array], Array], freedom: int, least: float) -> tuple[float, bool]:
    """The share that the fit accounts for, and whether that proves a fault."""
    left_by, excess = partial(_left, yardstick, fit, freedom), yardstick.excess
    if not excess or yardstick.count <= 2 * freedom:
        return 0, False
    left = left_by(yardstick.errors)
    explained, size = 1 - (left / excess) ** 2, np.sqrt(max(excess**2 - left**2, 0))
    is_no_luck = (yardstick.count - freedom) * np.log(np.divide(excess, left)) > 16 + freedom
    is_large = explained >= PROVEN and is_no_luck and size > least
    return explained, bool(is_large and size > 1.5 * yardstick.rivals_reach(left_by, left))


class Structure:
    def __init__(self, yardstick: Yardstick, devices: list[Device], is_local: bool) -> None:
        """Of a few wrong rows or columns, a factor says nothing, and neither does what looks like one."""
        self.is_local = is_local
        self.yardstick, self.devices, self.sample = yardstick, devices, yardstick.sample
        self.result = yardstick.weighted(yardstick.reference)
        self.bias_axes = {"": _EVERYWHERE, "m": _EACH_COLUMN}.get(self.sample.call.geometry.whole, _EACH_ROW)
        self.offset = _without(yardstick.weights, self.result, self.bias_axes)

    def _without_bias(self, x: Array) -> Array:
        """Rounding may scale and shift the whole result, or each line of a norm."""
        return _without(_without(x, self.result, self.bias_axes), self.offset, self.bias_axes)

    def _unbiased(self, errors: Array) -> Array:
        rest = self._without_bias(errors)
        return np.asarray(rest[self.yardstick.mean_square(rest, rest).argmin()])

    @cached_property
    def unbiased(self) -> Array:
        return self._unbiased(self.yardstick.errors)

    @cached_property
    def _sums_stall(self) -> bool:
        """Whether a narrow accumulator loses whole terms, so that sound results lack slices of K too."""
        yardstick, exact = self.yardstick, _without(self.result, self.yardstick.weights, _EVERYWHERE)
        alike = [errors[1] for errors, excess in yardstick.rivals if excess <= 3 * yardstick.excess]
        return any(abs(yardstick.mean_square(x, exact)) > 0.1 * yardstick.mean_square(exact, exact) for x in alike)

    def _bears_the_mark(self, suspicion: Suspicion, change: Array) -> bool:
        yardstick, mark = self.yardstick, self._without_bias(change)
        size, along = np.square(mark).sum(), mark * self.unbiased
        if not size > 0.01 * np.square(change).sum() or not 0.75 < along.sum() / size < 1.3:
            return False
        if along.sum() < STANDARD_ERRORS * np.sqrt(np.square(along).sum()):
            return False
        if suspicion.may_be_absorbed and yardstick.size(suspicion.change) < yardstick.size(yardstick.resolution) / 2:
            return False
        if np.all(np.abs(suspicion.change) <= yardstick.precision.leeway(self.sample.call)):
            return False  # another usual form of the op may have just that bias
        if suspicion.pattern in (LOST, TWICE) and self._sums_stall:
            return False
        return all((mark * self._unbiased(errors)).sum() < 0.4 * size for errors, _ in yardstick.rivals)

    def _gives_the_dump(self, suspicion: Suspicion) -> bool:
        sample = self.sample
        differs = sample.dump.differs(sample.result(self.devices[0]))
        if suspicion.call is None or np.unique(sample.observed[differs]).size < DISTINCT:
            return False
        return any(not sample.dump.differs(result_or_nan(suspicion.call, x)).any() for x in self.devices)

    def _judge(self, suspicion: Suspicion) -> Match:
        yardstick, known = self.yardstick, np.isfinite(suspicion.change)
        if not known[yardstick.counted].all():
            if self.is_local:  # a part of a few lines fits too easily
                return NO_MATCH
            yardstick = yardstick.within(known)
        change = yardstick.weighted(suspicion.change)
        size = float(yardstick.mean_square(change, change))
        is_gain = (
            yardstick.mean_square(change, self.result) ** 2
            > (0.9 if self.is_local else 1 - 1e-9) * size * yardstick.size(yardstick.reference) ** 2
        )
        if not size or (is_gain and (suspicion.may_be_partial or self.is_local)):
            return NO_MATCH
        explained, is_proof = _by_size(yardstick, lambda errors: errors - change, 0, yardstick.least_structure)
        is_proof = is_proof or (yardstick is self.yardstick and self._bears_the_mark(suspicion, change))
        is_widespread = bool(np.mean(np.square(change) > size / 100) > 1 / 3)
        whole = Match(explained, suspicion.pattern, suspicion.detail, is_proof, is_widespread)
        may_be_partial = suspicion.may_be_partial and not self.is_local
        if may_be_partial and 0.1 < (share := self._multiple(change)) < 10 and abs(share - 1) > 0.05:
            explained, is_proof = _by_size(yardstick, lambda x: x - share * change, 1, yardstick.least_structure)
            # The nearer the whole mistake, the better it names the fault.
            explained = 1 - (1 - explained) * (1.15 + 0.05 * abs(np.log(share)))
            if explained > whole.explained:
                detail = "; ".join(filter(None, (suspicion.detail, f"the error is {share:.2g} times what that gives")))
                return Match(explained, suspicion.pattern, detail, is_proof or whole.is_proof, is_widespread)
        return whole

    def _multiple(self, change: Array) -> float:
        """The multiple of a change that fits the dump, from the centre that suits it best."""
        yardstick = self.yardstick
        along, size = yardstick.mean_square(yardstick.errors, change), yardstick.mean_square(change, change)
        return float(
            along[(yardstick.mean_square(yardstick.errors, yardstick.errors) - along**2 / size).argmin()] / size
        )

    def suspected(self) -> list[Match]:
        """Best first."""
        call, suspicions = self.sample.call, [*mistakes(self.sample), *reductions(self.sample)]
        if call.geometry.factors and self.yardstick.count >= FACE:
            suspicions += k_slices(self.yardstick, self.unbiased, self._without_bias)
        judged = sorted(((self._judge(x), x) for x in suspicions), key=lambda pair: -pair[0].explained)
        for match, suspicion in judged[:_RUN_AGAIN]:
            if self._gives_the_dump(suspicion):
                return [Match(1, suspicion.pattern, suspicion.detail, True, match.is_widespread)]
        return [match for match, _ in judged]

    def uniform(self) -> Iterator[Match]:
        """One factor on the whole output, or one offset."""
        yardstick, centres = self.yardstick, self.yardstick.weighted(np.array(self.yardstick.sound.centres))
        for pattern, basis in ((SCALED, centres), ("output shifted", yardstick.weights[None])):
            fit = partial(_without, basis=basis, axes=_EVERYWHERE)
            explained, is_proof = _by_size(yardstick, fit, 1, yardstick.least_structure)
            rest = fit(yardstick.errors)
            amounts = yardstick.mean_square(yardstick.errors, basis) / yardstick.mean_square(basis, basis)
            amount = amounts[yardstick.mean_square(rest, rest).argmin()]
            factor = f"{1 + amount:.4g}" if abs(amount) > 5e-3 else f"1 {'+-'[int(amount < 0)]} {abs(amount):.2g}"
            detail = f"by {factor}" if pattern == SCALED else f"by {amount:.3g}"
            yield Match(1 - 1.05 * (1 - explained), pattern, detail, is_proof, True)

    def shapes(self) -> Iterator[Match]:
        """Structures that say less about their cause. They count only where the error is larger than usual."""
        yardstick, (batches, rows, columns) = self.yardstick, self.result.shape
        fits: list[tuple[str, Callable[[Array], Array], int]] = []
        for line, axes, count in (("row", _EACH_ROW, rows), ("column", _EACH_COLUMN, columns)):
            for verb, basis in (("scaled", self.result), ("shifted", yardstick.weights)):
                fits.append((f"each {line} {verb}", partial(_without, basis=basis, axes=axes), batches * count))
        if self.sample.call.geometry.factors and yardstick.excess > yardstick.usual:
            fits.append(
                ("a few wrong terms along K", partial(_without_few_terms, count=4), 4 * batches * (rows + columns))
            )
        for pattern, fit, freedom in fits:
            explained, is_proof = _by_size(yardstick, fit, freedom, yardstick.usual)
            yield Match(explained, pattern, None, is_proof, is_vague=True)

    def best(self) -> Match:
        """The pattern that fits best. Its `is_proof` speaks for them all."""
        specific = [NO_MATCH, *self.suspected(), *(() if self.is_local else self.uniform())]
        vague = [NO_MATCH, *(() if self.is_local else self.shapes())]
        is_proven = any(match.is_proof for match in (*specific, *vague))
        first, *rest = sorted(specific, key=lambda match: -match.explained)
        shape = max(vague, key=lambda match: match.explained)
        if first.explained < 0.95 and 1 - first.explained > 1.5 * (1 - shape.explained):
            return shape._replace(is_proof=is_proven)
        if first.explained < PROVEN and not first.is_proof:
            first = next((match for match in rest if match.is_proof), first)
        for other in rest:
            is_another = other.pattern != first.pattern and other.explained < first.explained
            if is_another and 1 - other.explained < 1.1 * (1 - first.explained) < 1 - PROVEN:
                also = f"or else {other.pattern}" + (f", {other.detail}" if other.detail else "")
                return first._replace(detail="; ".join(filter(None, (first.detail, also))), is_proof=is_proven)
        return first._replace(is_proof=is_proven)

"""Decides which elements of a dump rounding cannot explain, when no settings give its bits.

Each element's error is measured against its own scale: how far it moves when the inputs are jiggled. An element is
wrong if it lies beyond all that plausible settings give, or far beyond the rest of the dump. One that lies among
exact ones is held to more: it must be what another order of summation could have left. Rows, columns and faces are
weighed as wholes too, which shows smaller errors.
"""

from functools import cached_property

import numpy as np

from tiletwin._analysis.diagnose.dump import Dump
from tiletwin._analysis.diagnose.sensitivity import scales
from tiletwin._analysis.diagnose.settings_search import Findings
from tiletwin._analysis.diagnose.yardstick import Yardstick
from tiletwin._arrays import Array
from tiletwin._formats.catalogue import BF16, FP16, FP32, FP64
from tiletwin._formats.tile_formats import FACE, SharedExponent
from tiletwin._ops.family import family_of
from tiletwin._ops.op_call import OpCall
from tiletwin._scoring.compare import differing

# How far an element may lie beyond the largest error seen in a sample, and beyond the dump's typical error.
BEYOND_SAMPLE = 4
BEYOND_TYPICAL = 25
SPARSE = 0.05
"""The share of differing elements up to which the rest count as exact."""
_EXAMINED = 8
_FEW = 3


def _finite(x: Array) -> Array:
    return np.asarray(x[np.isfinite(x)])


def _largest(x: Array) -> float:
    return float(_finite(x).max(initial=0))


def _median(x: Array) -> float:
    return float(np.median(_finite(x))) if np.isfinite(x).any() else 0.0


def _standing_out(squares: Array, counted: Array, usual: float) -> Array:
    """The rows, columns, faces and matrices whose noise is well beyond both the others' and the usual."""
    found = np.zeros(squares.shape, bool)
    _, rows, columns = squares.shape
    for height, width in ((1, columns), (rows, 1), (FACE, FACE), (rows, columns)):
        tops, lefts = np.arange(0, rows, height), np.arange(0, columns, width)
        sums, counts = (np.add.reduceat(np.add.reduceat(x, lefts, 2, float), tops, 1) for x in (squares, counted))
        sizes = np.sqrt(sums / np.maximum(counts, 1))
        if (is_large := counts >= FACE).sum() > 1:
            limit = max(2.5 * np.quantile(sizes[is_large], 0.4), 1.5 * usual) * (1 + 4 / np.sqrt(counts))
            found |= (is_large & (sizes > limit)).repeat(height, 1).repeat(width, 2)[:, :rows, :columns]
            if found.any():
                break
    return found


class RoundingLimits:
    def __init__(self, call: OpCall, dump: Dump, findings: Findings, yardstick: Yardstick) -> None:
        self.call, self.observed, self.findings, self.yardstick = call, dump.values, findings, yardstick
        self.device, self.sample, self.precision = findings.closest, findings.sample, yardstick.precision
        self.family, self.format = family_of(self.device).diagnosing, findings.format
        self.differs = dump.differs(findings.prediction)
        self.scale = scales(call, findings.prediction)
        # The zeros of a relu or a mask are right in any kernel, and say nothing of its noise.
        is_zero = (self.sample.observed == 0) & (self.sample.call.reference == 0)
        self.sample_scale = np.where(is_zero, np.nan, self.sample.window.of(self.scale))

    def _reorderings(self, call: OpCall) -> list[Array]:
        """The closest device's result before its last rounding, and then the same in other orders."""
        device = self.device.replace(exact="output")
        return [call.run(device), *(call.reordered(device, seed) for seed in range(3))]

    @cached_property
    def order_noise(self) -> float:
        """The largest scaled change that another order, or another fp32 kernel, makes."""
        first, *others = self._reorderings(self.sample.call)
        flipped = self.precision.stored if "buffer" in self.call.op.steps else 0  # a step may round the other way
        least = max(self.precision.summed / 2, flipped / 2)
        return max(least, *(_largest(np.abs(other - first) / self.sample_scale) for other in others))

    def _errors_in_sample(self, result: Array) -> Array:
        return np.asarray(np.abs(result - self.sample.call.reference) / self.sample_scale)

    def wrong(self) -> Array:
        sample, prediction = self.sample, self.findings.prediction
        sound = [*self.yardstick.sound.centres, *self.yardstick.results[1:]]
        loosest = BEYOND_SAMPLE * max(self.order_noise, *(_largest(self._errors_in_sample(x)) for x in sound))

        centre, from_prediction = prediction, np.abs(sample.observed - sample.result(self.device)) / self.sample_scale
        if _median(self._errors_in_sample(sample.observed)) < _median(from_prediction) / 2:
            centre = self.call.reference  # the dump is more accurate than any setting
        gaps = np.abs(self.observed - centre)
        last_place = self.precision.last_place(np.fmax(np.abs(self.observed), np.abs(centre)))
        last_place += self.precision.leeway(self.call)
        local = [sample.window.of(x) for x in (gaps, last_place)]
        # Where most results round to the same value, the median is 0 but the mean still tells the noise.
        within_a_place = _finite(np.minimum(*local) / self.sample_scale)
        typical = max(_median(local[0] / self.sample_scale), float(within_a_place.mean()) if within_a_place.size else 0)
        allowed = min(max(BEYOND_TYPICAL * typical, BEYOND_SAMPLE * self.order_noise), loosest)

        wrong = self.differs & (gaps > allowed * self.scale + last_place + 2.0**FP32.emin) & np.isfinite(gaps)
        truth = self.call.reference
        wrong &= ~(np.abs(self.observed - truth) < np.abs(centre - truth) / 2)  # there the prediction is what is off
        if 0 < np.count_nonzero(wrong) <= SPARSE * wrong.size and not self._beyond_reordering(wrong, centre):
            wrong[...] = False
        if np.count_nonzero(self.differs) > SPARSE * wrong.size:
            wrong = self._with_groups(wrong, gaps / self.yardstick.noise(self.scale, last_place))
        wrong |= self._wrongly_non_finite()
        if not wrong.any():
            return self.differs if self._are_isolated_faults() else wrong
        others = np.count_nonzero(self.differs & ~wrong)
        return self.differs if others <= np.count_nonzero(wrong) and others <= SPARSE * wrong.size else wrong

    def _with_groups(self, wrong: Array, errors: Array) -> Array:
        """A few wrong elements make their rows stand out too, so those count only if they are wrong throughout."""
        counted = np.isfinite(errors) & ~wrong & (self.differs | (self.observed != 0))
        found = _standing_out(np.where(counted, np.square(errors), 0), counted, self.yardstick.usual)
        return np.asarray(wrong | (found & self.differs))

    def _wrongly_non_finite(self) -> Array:
        """Near the top of fp16's range or of the dump's format, the order of a sum decides what overflows."""
        prediction = self.findings.prediction
        odd = self.differs & ~(np.isfinite(self.observed) & np.isfinite(prediction))
        if not odd.any():
            return odd
        narrow = FP16 if self.family.accumulator(self.device) == FP16 else self.format
        largest = (BF16 if isinstance(narrow, SharedExponent) else narrow).largest
        overflowing = np.isfinite(self.call.reference) & ~(self.scale < largest / 4)
        if not self.family.HAS_INFINITIES:  # they are ordinary numbers to it, so they say little
            overflowing |= ~np.isfinite(self.call.reference)
        return np.asarray(odd & ~overflowing & differing(self.observed, self.call.reference))

    def _examine(self, mask: Array) -> list[tuple[tuple[int, ...], float, float]]:
        """For a few elements: the position, the result before its last rounding, and its spread over orders."""
        positions = np.flatnonzero(mask)
        found = []
        for flat in np.unique(positions[np.linspace(0, len(positions) - 1, _EXAMINED).astype(int)]):
            position = tuple(map(int, np.unravel_index(flat, mask.shape)))
            window = self.call.window(*([index] for index in position))
            row, lane = window.rows.tolist().index(position[1]), window.columns.tolist().index(position[2])
            first, *others = (x[0, row, lane] for x in self._reorderings(self.call.part(window)))
            found.append((position, float(first), float(np.max(np.abs(np.array(others) - first)))))
        return found

    def _beyond_reordering(self, wrong: Array, centre: Array) -> bool:
        """A few outputs may be far more sensitive to order than the sample's, such as those that cancel."""
        return any(
            abs(self.observed[position] - centre[position]) > BEYOND_SAMPLE * spread
            for position, _, spread in self._examine(wrong)
        )

    def _is_pinned(self) -> bool:
        """Whether so many bits agree that the card must have summed in this very order."""
        if self.device.evidence.approximate or self.precision.printing:
            return False
        count = int(np.count_nonzero(self.differs))
        if self.call.geometry.whole or not self.call.reduces:
            # Another sum changes much of its row, unless it is a mean that is only subtracted.
            return count <= 2 and self.differs.size >= 512 and "centre" not in self.call.op.steps
        result, part = self.sample.result(self.device), self.sample.call
        changed = min(float(differing(result, part.reordered(self.device, seed)).mean()) for seed in range(2))
        rows, columns = (int(np.count_nonzero(self.differs.any(axes))) for axes in ((0, 2), (0, 1)))
        # Libraries may give some tiles of the output another schedule.
        is_a_block = min(rows, columns) >= FACE and count > changed * rows * columns / 2
        # An order that differs only near the end of K changes a few results, in no particular place.
        is_scattered = count > _FEW and count < rows * columns / 3
        return count < changed * self.differs.size / 20 and not (is_a_block or is_scattered)

    def _are_isolated_faults(self) -> bool:
        if np.count_nonzero(self.differs) > max(SPARSE * self.differs.size, 1):
            return False
        leeway = np.broadcast_to(self.precision.leeway(self.call), self.call.shape)
        is_pinned, beyond = self._is_pinned(), []
        for position, unrounded, spread in self._examine(self.differs):
            noise = BEYOND_SAMPLE * max(spread, self.order_noise * self.scale[position])
            if is_pinned:  # equal bits in a narrow format still leave fp32's own last places open
                noise = 0 if self.format in (FP32, FP64) else self.precision.summed * self.scale[position]
            rounding = self.precision.last_place(self.observed[position[:2]])[position[2]]
            if not isinstance(self.format, SharedExponent):
                rounding *= 0.5
            beyond.append(abs(self.observed[position] - unrounded) > rounding + noise + leeway[position])
        return bool(np.mean(beyond) > 0.5)

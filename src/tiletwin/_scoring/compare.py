"""`tiletwin.compare`."""

import math

import numpy as np

from tiletwin._arrays import Array, as_array
from tiletwin._errors import InputError
from tiletwin._formats.catalogue import BF16, FP16, FP32, FP64, Format, find_format, format_of
from tiletwin._scoring.envelope import envelope
from tiletwin._scoring.score import Element, Score

WORST_LISTED = 5


def differing(expected: Array, actual: Array) -> Array:
    """Where two float arrays' bit patterns would differ in one format, NaN payloads apart."""
    with np.errstate(invalid="ignore"):
        same = (expected == actual) & (np.signbit(expected) == np.signbit(actual))
    return np.asarray(~(same | (np.isnan(expected) & np.isnan(actual))))


def _unit_scale(x: Array) -> float:
    """A power of two that brings the largest value near 1, so that squares neither overflow nor vanish."""
    peak = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return 2.0 ** min(-math.frexp(peak)[1], FP64.emax)


def _dot(x: Array, y: Array) -> float:
    """Not BLAS's, whose order of summation depends on the thread count."""
    return float(np.einsum("i,i", x, y))


def norm(x: Array) -> float:
    scale = _unit_scale(x)
    scaled = x.reshape(-1) * scale
    return math.sqrt(_dot(scaled, scaled)) / scale


def gain(error: Array, expected: Array) -> float | None:
    """The least-squares slope of `error` on `expected`, through the origin. Both must be finite."""
    error_scale, scale = _unit_scale(error), _unit_scale(expected)
    scaled = expected.reshape(-1) * scale
    size = _dot(scaled, scaled)
    return _dot(error.reshape(-1) * error_scale, scaled) / size / error_scale * scale if size else None


def _why_no_pcc(x: Array, name: str) -> str | None:
    if not np.isfinite(x).all():
        return f"{name} is not finite"
    return f"{name} is constant" if x.size == 0 or x.min() == x.max() else None


def _pearson(x: Array, y: Array) -> float:
    x, y = x * _unit_scale(x), y * _unit_scale(y)
    x -= x.mean()
    y -= y.mean()
    return float(np.clip(_dot(x, y) / math.sqrt(_dot(x, x) * _dot(y, y)), -1, 1))


def _tt_metal_pcc(x: Array, y: Array) -> float | None:
    """None for constant tensors, whose figure has changed between tt-metal's releases."""
    all_nan = [bool(np.isnan(side).all()) for side in (x, y)]
    if any(all_nan):
        return float(all(all_nan))
    if x.any() != y.any():
        return 0.0
    x, y = (np.where(np.isfinite(side), side, 0) for side in (x, y))
    if np.array_equal(x, y):
        return 1.0
    return None if _why_no_pcc(x, "") or _why_no_pcc(y, "") else _pearson(x, y)


def _apparent_format(actual: Array) -> Format:
    """Results travel as float32 whatever their format, so see whether a 16-bit one holds them all."""
    own = format_of(actual.dtype)
    if own == FP32 and actual.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            for fmt in (BF16, FP16):
                parts = (actual.flat[:64], actual)
                if not any(differing(x, x.astype(fmt.storage).astype(np.float32)).any() for x in parts):
                    return fmt
    return own


def last_place(x: Array, fmt: Format) -> Array:
    """One unit in `fmt`'s last place, at each of these floats."""
    words = f"i{x.itemsize}"
    binades = (x.view(words) & np.array(np.inf, x.dtype).view(words)).view(x.dtype).astype(np.float64, copy=False)
    np.maximum(binades, 2.0**fmt.emin, out=binades)
    binades *= 2.0**-fmt.fraction_bits
    return np.asarray(binades)


def ulp_errors(error: Array, expected: Array, fmt: Format) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(error / last_place(expected, fmt))


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _position(flat_index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_index, shape)))


def _worst_row(size: Array, expected: Array, shape: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
    errors, peaks = (x.reshape(-1, shape[-1] if shape else 1).max(axis=1) for x in (size, np.abs(expected)))
    ratios = np.where(errors == 0, 0, errors / peaks)
    row = int(ratios.argmax())
    return float(ratios[row]), _position(row, shape[:-1])


def _worst_positions(size: Array, differs: Array, broken: Array) -> list[int]:
    ranking = np.where(differs, size, -1)
    ranking[broken] = np.inf
    worst = []
    for _ in range(min(WORST_LISTED, int(np.count_nonzero(differs)))):
        worst.append(int(ranking.argmax()))
        ranking[worst[-1]] = -1
    return worst


def _ulp_percentiles(size: Array, expected: Array, count: int, fmt: Format) -> list[float | None]:
    """Of `count` errors, each rounded up to one that occurred. Only the non-zero ones need sorting."""
    if not count:
        return [None] * 4
    nonzero = size > 0
    ulps = np.sort(ulp_errors(size[nonzero], expected[nonzero], fmt))
    ranks = (math.ceil(share * (count - 1)) - (count - ulps.size) for share in (0.5, 0.9, 0.99, 1))
    return [float(ulps[rank]) if rank >= 0 else 0.0 for rank in ranks]


def compare(expected: object, actual: object, *, dtype: object = None) -> Score:
    """Score `actual` against `expected`, which must have the same shape.

    `dtype` is the format in which ULPs are counted. It defaults to `actual`'s own, or to bf16 or fp16 if a
    float32 array holds nothing else. Neither side is rounded before the comparison.
    """
    want, got = as_array(expected, "expected"), as_array(actual, "actual")
    shape = got.shape
    if want.shape != shape:
        raise InputError(f"expected has shape {want.shape}, but actual has shape {shape}.")
    fmt = _apparent_format(got) if dtype is None else find_format(dtype)
    with np.errstate(all="ignore"):
        return _score(want.astype(np.float64).reshape(-1), got.astype(np.float64).reshape(-1), shape, fmt)


def _score(x: Array, y: Array, shape: tuple[int, ...], fmt: Format) -> Score:
    def element(index: int) -> Element:
        return Element(_position(index, shape), float(x[index]), float(y[index]))

    differs = differing(x, y)
    x_finite, y_finite = np.isfinite(x), np.isfinite(y)
    finite = x_finite & y_finite
    broken = differs & ~finite
    count = int(np.count_nonzero(finite))
    all_finite = count == x.size
    want, error = (x, y - x) if all_finite else (np.where(finite, x, 0), np.where(finite, y - x, 0))
    size = np.abs(error)
    largest = float(size.max(initial=0))
    row_error, row = _worst_row(size, want, shape) if count else (None, None)
    ulps = _ulp_percentiles(size, want, count, fmt)
    undefined = _why_no_pcc(x, "expected") or _why_no_pcc(y, "actual")
    pcc = None if undefined else _pearson(x, y)
    return Score(
        pcc=pcc,
        max_abs=math.inf if broken.any() else largest,
        max_abs_finite=largest if count else None,
        mean_error=float(error.sum()) / count if count else None,
        relative_l2=_ratio(norm(error), norm(want)) if count else None,
        worst_row_error=row_error,
        worst_row=row,
        ulp_p50=ulps[0],
        ulp_p90=ulps[1],
        ulp_p99=ulps[2],
        ulp_max=ulps[3],
        ulp_format=fmt.name,
        mismatches=int(np.count_nonzero(differs)),
        elements=x.size,
        worst=tuple(map(element, _worst_positions(size, differs, broken))),
        nonfinite_expected=x.size - int(np.count_nonzero(x_finite)),
        nonfinite_actual=y.size - int(np.count_nonzero(y_finite)),
        first_nonfinite=None if all_finite else element(int((broken if broken.any() else ~finite).argmax())),
        pcc_undefined=undefined,
        tt_metal_pcc=_tt_metal_pcc(x, y) if undefined else pcc,
        gain=gain(error, want),
        envelope=envelope(np.abs(want), size),
    )

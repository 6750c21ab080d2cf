"""The few elements that decide which pairs of `atol` and `rtol` a result passes."""

import numpy as np

from tiletwin._arrays import Array

Envelope = tuple[tuple[float, ...], ...]
"""Pairs of an expected value's size and its error: the rising part of the upper convex hull of all such pairs."""
_NEGLIGIBLE = 2.0**-20
"""Errors that lie on a smooth curve would all be corners."""


def _corners(sizes: Array, errors: Array, left: tuple[float, float], right: tuple[float, float]) -> Envelope:
    """Those strictly between two known ones."""
    if not sizes.size or left[0] >= right[0]:
        return ()
    chord = left[1] + (sizes - left[0]) / (right[0] - left[0]) * (right[1] - left[1])
    above = np.flatnonzero((errors > chord * (1 + _NEGLIGIBLE)) & (sizes > left[0]) & (sizes < right[0]))
    if not above.size:
        return ()
    sizes, errors = sizes[above], errors[above]
    top = int((errors - chord[above]).argmax())
    corner = float(sizes[top]), float(errors[top])
    return *_corners(sizes, errors, left, corner), corner, *_corners(sizes, errors, corner, right)


def envelope(sizes: Array, errors: Array) -> Envelope:
    """Both are flat, and neither has a negative value or a NaN."""
    if not errors.any():
        return ()
    top, least = int(errors.argmax()), float(sizes.min())
    left, right = (least, float(errors[sizes == least].max())), (float(sizes[top]), float(errors[top]))
    return tuple(dict.fromkeys((left, *_corners(sizes, errors, left, right), right)))


def atol_needed(corners: Envelope, rtol: float) -> float:
    return max([0.0, *(error - rtol * size for size, error in corners)])

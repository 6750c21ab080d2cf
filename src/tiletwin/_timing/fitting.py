"""Fits a model's parameters to timings, and measures the error on rows that the fit did not see."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._timing.calibration import FittedModel, Key
from tiletwin._timing.model import CostModel, Job, Parameters

FOLDS = 5
_LEAVE_ONE_OUT_UP_TO = 24
_MOST_FITTED_ROWS = 3000
_PRIOR_SPREAD = 0.5
_MOST_STEPS = 100


def _shuffled(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)


def fit(model: CostModel, shapes: Sequence[Any], cycles: Array, prior: Parameters) -> dict[str, float]:
    """Least squares on logarithms, so that parameters stay positive and every row counts alike.

    The loss grows only linearly past the model's noise, so a stray timing does little harm. A weak pull
    toward `prior` settles whatever the rows leave open.
    """
    from scipy.optimize import least_squares  # a third of a second, which estimates need not pay

    if not len(shapes):
        return dict(prior)
    kept = _shuffled(len(shapes))[:_MOST_FITTED_ROWS]
    totals, wanted = model.totals([shapes[row] for row in kept]), np.log(cycles[kept])
    centre = np.log(list(prior.values()))

    def parameters(moves: Array) -> dict[str, float]:
        return dict(zip(prior, np.exp(centre + _PRIOR_SPREAD * moves).tolist(), strict=True))

    def misses(moves: Array) -> Array:
        return np.concatenate([(np.log(totals(parameters(moves))) - wanted) / model.noise, moves])

    def loss(squares: Array) -> Array:
        """SciPy's soft L1 on the rows alone. Its curvature is left out, or a distant start would stall."""
        root = np.sqrt(1 + squares)
        values, slopes = 2 * (root - 1), 1 / root
        values[len(kept) :], slopes[len(kept) :] = squares[len(kept) :], 1
        return np.stack([values, slopes, np.zeros_like(slopes)])

    return parameters(least_squares(misses, np.zeros_like(centre), loss=loss, ftol=2e-5, max_nfev=_MOST_STEPS).x)


def cross_validate(model: CostModel, shapes: Sequence[Any], cycles: Array, prior: Parameters) -> Array:
    """Each row's relative error under a fit that saw no row of the same shape."""
    distinct = list(dict.fromkeys(shapes))
    folds = len(distinct) if len(distinct) <= _LEAVE_ONE_OUT_UP_TO else FOLDS
    fold_of = dict(zip(distinct, _shuffled(len(distinct)) % folds, strict=True))
    row_folds = np.array([fold_of[shape] for shape in shapes])
    errors = np.empty(len(shapes))
    for fold in range(folds):
        seen, unseen = np.flatnonzero(row_folds != fold).tolist(), np.flatnonzero(row_folds == fold).tolist()
        fitted = fit(model, [shapes[row] for row in seen], cycles[seen], prior)
        errors[unseen] = model.totals([shapes[row] for row in unseen])(fitted) / cycles[unseen] - 1
    return errors


def fit_family(key: Key, jobs: Sequence[Job], cycles: Array, prior: Parameters) -> tuple[FittedModel, Array]:
    """The fitted family, and the cross-validated error of every row."""
    model, shapes = jobs[0].model, [job.shape for job in jobs]
    steers = np.array([not job.unexplained for job in jobs])
    steering = [shape for shape, kept in zip(shapes, steers, strict=True) if kept]
    parameters = fit(model, steering, cycles[steers], prior)
    errors = model.totals(shapes)(parameters) / cycles - 1
    errors[steers] = cross_validate(model, steering, cycles[steers], prior)

    values: dict[str, list[int]] = {}
    for job in jobs:
        for name, value in job.extents.items():
            values.setdefault(name, []).append(value)
    family = FittedModel(
        key,
        parameters,
        rows=len(jobs),
        mean_error=float(np.abs(errors).mean()),
        median_error=float(np.median(np.abs(errors))),
        extents={name: (min(seen), max(seen)) for name, seen in values.items()},
        traits=tuple(sorted({trait for job in jobs for trait in job.traits})),
    )
    return family, errors

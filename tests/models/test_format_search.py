"""The search behind a whole model's `tune`, against trying every mixture."""

import itertools
import math

import numpy as np
import pytest

from tiletwin._models.tune.search import FormatSearch, Outcome


def searched(costs, errors, limit):
    """The costs of the mixtures that were run and passed, and the number of runs."""
    runs = {}

    def run(picks):
        assert picks not in runs
        runs[picks] = sum(errors[kind][pick] for kind, pick in enumerate(picks))
        return Outcome(runs[picks], runs[picks] <= limit)

    FormatSearch(costs, run).run()
    return [sum(costs[kind][x] for kind, x in enumerate(picks)) for picks in runs if runs[picks] <= limit], len(runs)


@pytest.mark.parametrize("seed", range(20))
def test_it_comes_near_the_best_mixture_in_few_runs(seed):
    rng, kinds = np.random.default_rng(seed), np.arange(6)
    costs = np.outer(rng.uniform(1, 5, 6), [2, 1, 0.6, 0.4]) * rng.uniform(0.9, 1.1, (6, 4))
    errors = np.outer(rng.lognormal(0, 1.5, 6), [1e-6, 1e-4, 1e-2, 1e-1]) * rng.uniform(0.8, 1.2, (6, 4))
    limit, every = 10 ** rng.uniform(-2.5, -0.5), np.array(list(itertools.product(range(4), repeat=6)))
    least = costs[kinds, every].sum(1)[errors[kinds, every].sum(1) <= limit].min()
    found, runs = searched(costs.tolist(), errors.tolist(), limit)
    assert min(found) <= 1.05 * least
    assert runs <= 26


def test_a_kind_that_overflows_does_not_hold_the_others_back():
    found, _ = searched([[2, 1], [2, 1], [2, math.inf]], [[0, math.nan], [0, 0.1], [0, 0]], 1)
    assert min(found) == 5


def test_one_run_is_enough_if_the_quickest_passes_and_none_may_pass():
    assert searched([[2, 1], [1, 2]], [[0, 1], [0, 1]], 5) == ([2], 1)
    assert searched([[2, 1], [2, 1]], [[1, 2], [1, 2]], 0.5)[0] == []


def test_kinds_that_no_coarse_format_quickens_cost_no_runs():
    """As with a small bf16 model on a large card, where only the output layer gains from fp8."""
    costs, errors = [[4, 1, 2]] * 7 + [[4, 2, 1]], [[1e-4, 1.1e-4, 1e-2]] * 8
    found, runs = searched(costs, errors, 5e-3)
    assert min(found) == 9
    assert runs <= 4


def test_formats_finer_than_one_that_already_does_no_harm_are_not_run():
    found, runs = searched([[8, 4, 2, 1]] * 2, [[1e-8, 1e-7, 1e-6, error] for error in (0.1, 0.001)], 0.01)
    assert min(found) == 3
    assert runs <= 4

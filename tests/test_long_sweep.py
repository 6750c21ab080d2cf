"""One round of `make sweep`, so that it keeps working."""

import long_sweep
import pytest


@pytest.mark.slow
def test_every_kind_runs_and_the_full_counts_reach_100_million():
    assert len(dict(long_sweep.sweep(1e-9))) == len(long_sweep.KINDS)
    assert sum(wanted for name, (*_, wanted) in long_sweep.KINDS.items() if "direct" not in name) >= 10**8

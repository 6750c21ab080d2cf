"""Helpers for test suites that check a kernel against tiletwin."""

from typing import Any

from tiletwin._analysis.diagnose.verdict import Diagnosis, diagnose
from tiletwin._devices.lookup import DeviceLike
from tiletwin._draws import CudaGenerator, cuda_generator, random
from tiletwin._errors import InputError
from tiletwin._scoring.compare import compare
from tiletwin._scoring.wording import gate_outcome, score_rows

__all__ = ["CudaGenerator", "assert_matches", "assert_no_fault", "cuda_generator", "random"]


def assert_matches(expected: object, actual: object, gate: str = "mismatches==0") -> None:
    """Raise `AssertionError`, with the whole score, unless the gate holds. By default every bit must match."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    try:
        score = compare(expected, actual)
    except InputError as error:
        raise AssertionError(str(error)) from None
    if not score.passes(gate):
        lines = (f"{name:>20}  {value}" for name, value in score_rows(score))
        raise AssertionError("\n".join([gate_outcome(score, gate), *lines]))


def assert_no_fault(op: str, *operands: object, observed: object, device: DeviceLike, **keywords: Any) -> Diagnosis:
    """Raise `AssertionError`, with the diagnosis, only if `tiletwin.diagnose` finds a fault. It needs no tolerance.

    The arguments are those of `diagnose`, whose result is returned.
    """
    __tracebackhide__ = True
    found = diagnose(op, *operands, observed=observed, device=device, **keywords)
    if found.verdict == "fault":
        raise AssertionError(f"{found.summary}\n\n{found._tables()[0]}")
    return found

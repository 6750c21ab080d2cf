"""The exchange between IPU21 tiles, which is scheduled ahead of time and runs between barriers."""

from typing import NamedTuple

from tiletwin._timing.model import CostModel, Parameters, Parts


class Traffic(NamedTuple):
    """What one plan asks of the exchange."""

    received: float
    """Bytes into the busiest tile."""
    barriers: int
    gathers: int
    """Phases in which every tile hears from several others, so that sends must take turns."""
    kernels: float = 0.0
    """Cycles between the exchanges. Only whole programs were timed, so a fit needs these too."""


def _price(traffic: Traffic, p: Parameters) -> Parts:
    return {
        "transfer": traffic.received / p["bytes_per_cycle"],
        "barriers": traffic.barriers * p["barrier"],
        "taking turns": traffic.gathers * p["gather"],
        "kernels": traffic.kernels,
    }


EXCHANGE = CostModel("exchange", _price, {"bytes_per_cycle": 4.0, "barrier": 600.0, "gather": 2000.0}, noise=0.01)

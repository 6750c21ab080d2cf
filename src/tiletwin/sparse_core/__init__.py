"""A cycle-level, Volta-like SM with the dual-side sparse tensor core of Wang et al. (ISCA 2021).

No such chip exists. The model is held to the paper's own simulation, and its dense baseline to a TITAN V.
"""

from tiletwin.sparse_core._config import Config
from tiletwin.sparse_core._gpgpusim import read_gpgpusim
from tiletwin.sparse_core._isa import Kernel
from tiletwin.sparse_core._lowering import lower
from tiletwin.sparse_core._model import ModelSimulation, SimulatedLayer, simulate_model
from tiletwin.sparse_core._parser import parse
from tiletwin.sparse_core._simulate import Report, Simulation, simulate, simulate_conv
from tiletwin.sparse_core._sweep import Point, run_point, sweep
from tiletwin.sparse_core._two_four import TwoFour, prune_2_4

__all__ = [
    "Config",
    "Kernel",
    "ModelSimulation",
    "Point",
    "Report",
    "SimulatedLayer",
    "Simulation",
    "TwoFour",
    "lower",
    "parse",
    "prune_2_4",
    "read_gpgpusim",
    "run_point",
    "simulate",
    "simulate_conv",
    "simulate_model",
    "sweep",
]

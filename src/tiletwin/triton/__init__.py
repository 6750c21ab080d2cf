"""Runs unmodified Triton kernels on CPU tensors, with an emulated card's arithmetic."""

from tiletwin._extras import import_extra

import_extra("triton", "triton", "tiletwin.triton")

from tiletwin.triton._run import TritonRun, emulate  # noqa: E402
from tiletwin.triton._sweep import ConfigResult, ConfigSweep, sweep  # noqa: E402

__all__ = ["ConfigResult", "ConfigSweep", "TritonRun", "emulate", "sweep"]

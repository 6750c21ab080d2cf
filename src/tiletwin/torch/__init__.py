"""Runs an unmodified PyTorch model on an emulated device."""

from tiletwin._extras import import_extra

import_extra("torch", "torch", "tiletwin.torch")

from tiletwin.torch._compare import compare  # noqa: E402
from tiletwin.torch._run import Run, emulate  # noqa: E402
from tiletwin.torch._tune import tune  # noqa: E402

__all__ = ["Run", "compare", "emulate", "tune"]

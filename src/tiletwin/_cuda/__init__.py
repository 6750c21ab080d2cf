"""Lets an unmodified program take an emulated GPU for `cuda`."""

from tiletwin._extras import import_extra

import_extra("torch", "torch", "Running a CUDA program")

from tiletwin._cuda.session import stand_in  # noqa: E402

__all__ = ["stand_in"]

PYTEST_PLUGINS = ()

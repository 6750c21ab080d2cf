"""Runs the matrix products of an unmodified JAX program on an emulated device."""

from tiletwin._extras import import_extra

import_extra("jax", "jax", "tiletwin.jax")

from tiletwin.jax._run import JaxRun, emulate  # noqa: E402

__all__ = ["JaxRun", "emulate"]

"""Finds the families, ops, presets and kernels, each of which is added by adding its module."""

import functools
import importlib
import pkgutil
from typing import Any


@functools.cache
def names_in(package: str) -> tuple[str, ...]:
    """The modules and packages directly within `package`, without importing them."""
    return tuple(item.name for item in pkgutil.iter_modules(importlib.import_module(package).__path__))


def modules_in(package: str) -> list[Any]:
    return [importlib.import_module(f"{package}.{name}") for name in names_in(package)]


def family_names() -> tuple[str, ...]:
    return names_in("tiletwin._families")


def family_part(family: str, part: str) -> Any:
    """A module that every family's package has."""
    return importlib.import_module(f"tiletwin._families.{family}.{part}")

"""The fixtures that tests written for tt-metal expect. `pytest --tiletwin` loads them, under a conftest's own."""

import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

from tiletwin._extras import import_extra
from tiletwin.ttnn._device import GetDefaultDevice, MeshDevice, SetDefaultDevice, manage_device

_SEED = 213919
"""tt-metal's, so that a test draws the data that it draws there."""


@pytest.fixture
def device_params(request: pytest.FixtureRequest) -> Any:
    """Keywords for `open_device`, from an indirect parameter."""
    return getattr(request, "param", {})


@pytest.fixture
def device(device_params: dict[str, Any]) -> Iterator[MeshDevice]:
    """The emulated chip."""
    before = GetDefaultDevice()
    with manage_device(**device_params) as opened:
        SetDefaultDevice(opened)
        yield opened
    SetDefaultDevice(before)


@pytest.fixture
def mesh_device(request: pytest.FixtureRequest, device: MeshDevice) -> MeshDevice:
    """The emulated chip. A test whose indirect parameter asks for more chips is skipped."""
    asked = getattr(request, "param", 1)
    if (chips := asked if isinstance(asked, int) else math.prod(asked)) > 1:
        pytest.skip(f"The test needs {chips} chips, and tiletwin models one.")
    return device


@pytest.fixture
def reset_seeds() -> None:
    """Seeds Python, NumPy and PyTorch."""
    random.seed(_SEED)
    np.random.seed(_SEED)
    import_extra("torch", "torch", "reset_seeds").manual_seed(_SEED)

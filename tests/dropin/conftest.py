import pytest

import tiletwin.ttnn as ttnn


@pytest.fixture
def device():
    with ttnn.emulate("n150"):
        yield ttnn.open_device(device_id=0)

"""What PyTorch's eager mode runs on a card."""

from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.presets.pytorch import attention, cublas, vector


def _choose(device: MatrixDevice, request: Request) -> Choice:
    if request.op == "attention":
        return attention.choose(device, request)
    if "product" in request.steps:
        return cublas.choose(device, request)
    return vector.choose(device, request)


PRESET = Preset("PyTorch", "2.13", Evidence("document", vector.SOURCE), _choose)

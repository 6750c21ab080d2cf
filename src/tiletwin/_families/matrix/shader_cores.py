"""A GPU's ordinary cores as a matrix unit: one IEEE fused multiply-add for each product."""

from tiletwin._devices.evidence import Evidence
from tiletwin._families.matrix.modes import MatrixChip, Mode
from tiletwin._formats.catalogue import BF16, FP16, FP32, FP64
from tiletwin._units.matrix.rules.fma import FmaChain

FMA = "fma"
_IEEE = Evidence("document", "IEEE 754 fused multiply-adds on the ordinary cores")
_MODES = tuple(
    Mode(FMA, 1, inputs, False, inputs[0], inputs[0], None, None, FmaChain(), _IEEE, _IEEE)
    for inputs in ((FP32, BF16, FP16), (FP64,))
)


def core_modes(chip: MatrixChip) -> tuple[Mode, ...]:
    """They are not among the chip's own modes, so that no default ever picks them."""
    return _MODES if chip.vendor in ("NVIDIA", "AMD") else ()

"""llama.cpp's CUDA backend. It picks kernels by the graph around a product, so `tiletwin.ggml` holds the model."""

from tiletwin._devices.base import Device
from tiletwin._devices.card import GpuCard
from tiletwin._devices.evidence import Evidence
from tiletwin._devices.presets import Choice, Preset
from tiletwin._devices.request import Request
from tiletwin._errors import NotModelledError

NAME = "llama.cpp"
_CAPABILITIES = ((8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0))


def card_of(device: Device) -> GpuCard:
    """Refuses a card or a setting that the model does not cover."""
    card = device._card
    if not card or card.gfx or card.capability not in _CAPABILITIES:
        known = ", ".join(f"{major}.{minor}" for major, minor in _CAPABILITIES)
        raise NotModelledError(
            f"preset={NAME} covers NVIDIA's cards of compute capability {known}, such as a100 and rtx4090, and not "
            f"{device.name}. Leave the preset out for a what-if."
        )
    if not card.sms:
        raise NotModelledError(f"preset={NAME} shares K among the SMs, whose number {device.name} does not give.")
    if others := sorted(device.settings.keys() - {"preset"}):
        raise NotModelledError(
            f"preset={NAME} decides every format and order, so it takes no {', '.join(others)}. For a what-if, leave "
            "the preset out, or change some ops with an override."
        )
    return card


def _choose(device: Device, request: Request) -> Choice:
    raise NotModelledError(
        f"preset={NAME} chooses kernels from a GGML graph, so it is for `tiletwin generate` and `tiletwin.ggml`. "
        "Its product of F16 weights and over 16 tokens is dtype=fp16,accumulate=fp16."
    )


PRESET = Preset(NAME, "f5e6915c2", Evidence("document", "llama.cpp's CUDA source"), _choose)

"""The blocks and splits that FlashAttention-2's host code picks. PyTorch's copy and the package agree on them."""

import math

import numpy as np

from tiletwin._devices.request import Request
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.kernels.aten_launch import assumed_card
from tiletwin._families.matrix.schedule_settings import SCHEDULE
from tiletwin._parallel import ceil_div

LARGEST_HEAD = 256


def runs_flash(device: MatrixDevice) -> bool:
    return device._chip.vendor == "NVIDIA" and (device._chip.product(device.name).capability or (0, 0)) >= (8, 0)


def has_positive_scale(request: Request) -> bool:
    """The kernel masks before it scales, so any other scale turns masked scores into NaN."""
    return request.get("scale") is None or request.get("scale") > 0


def schedule_setting(device: MatrixDevice) -> str | None:
    """One that would change the order of a product's K, which this kernel fixes."""
    made = (name for name in SCHEDULE if getattr(device, name))
    return next((name for name in made if (name, device.split_k) != ("split_k", 1)), None)


def _splits(tiles: int, blocks: int, sms: int) -> int:
    """The fewest that fill the card, two tiles to an SM, within 85% of the best. The source scores in float32."""
    places = 2 * sms
    if tiles >= np.float32(0.8) * np.float32(places) or not tiles:
        return 1
    counts = range(1, min(128, places, blocks) + 1)
    useful = [count for count in counts if count == 1 or ceil_div(blocks, count) != ceil_div(blocks, count - 1)]
    waves = np.array(useful, np.float32) * tiles / places
    scores = (waves / np.ceil(waves)).astype(np.float64)
    return useful[int(np.argmax(scores >= 0.85 * scores.max()))]


def flash_settings(device: MatrixDevice, request: Request) -> tuple[dict[str, object], tuple[str, ...]]:
    """The kernel's settings but for its formats and `fast_math`, and what they assume."""
    card, q, k = device._chip.product(device.name), request.shape("q"), request.shape("k")
    heads, queries, size = math.prod(q[:-2]), q[-2], q[-1]
    if queries == 1 and heads:  # the heads that share keys are then taken as queries
        heads, queries = math.prod(k[:-2]), heads // math.prod(k[:-2])
    split_block = 256 if size <= 64 else 128 if size <= 128 else 64
    blocks = ceil_div(k[-2], split_block)
    splits = device.key_splits or _splits(heads * ceil_div(queries, 64), blocks, card.sms or 0)
    has_little_memory = card.capability in ((8, 6), (8, 7), (8, 9)) and 96 < size <= 128 and not request.get("causal")
    block = split_block if splits > 1 else 128 if size <= 64 else 32 if has_little_memory else 64
    settings = {"kernel": "flash", "key_block": block, "key_splits": splits}
    unit = {"instruction": "mma.sync", "accumulate": "fp32"} if runs_flash(device) else {}
    return settings | unit, assumed_card(card) if blocks > 1 and not device.key_splits else ()

"""The settings of libraries' CUDA kernels for the vector ops and attention. A preset chooses them from the shapes."""

from dataclasses import dataclass

from tiletwin._devices.base import Device
from tiletwin._devices.settings import count, flag, one_of, setting, word
from tiletwin._errors import DeviceError, unknown

SDPA_BACKENDS = ("flash", "efficient", "math", "cudnn")


def read_threads(text: object) -> tuple[int, int, int]:
    """A width, a height and a number of blocks. The last two may be left out."""
    sizes = [count(part) for part in word(text).split("x")]
    width, height, blocks, *_ = (*sizes, 1, 1)
    if len(sizes) > 3 or width * height > 1024 or (width * height).bit_count() > 1 or blocks > 2**16:
        raise DeviceError(
            f"Expected a power of two of at most 1024 threads, as in 128 or 32x16, and perhaps up to 65536 blocks of "
            f"them, as in 32x16x4, not {text!r}."
        )
    return width, height, blocks


def spell_threads(width: int, height: int = 1, blocks: int = 1) -> str:
    return "x".join(map(str, (width, height, blocks)[: 3 if blocks > 1 else 2 if height > 1 else 1]))


def _backends(value: object) -> str:
    parts = value if isinstance(value, tuple | list) else str(value).split("+")
    names = [word(getattr(part, "name", part)).rpartition(".")[2].removesuffix("_attention") for part in parts]
    for name in set(names) - set(SDPA_BACKENDS) or ([] if names else [value]):
        raise DeviceError(unknown("backend", name, SDPA_BACKENDS))
    return "+".join(dict.fromkeys(names))


def _among(value: object, allowed: range) -> int:
    if (number := count(value)) not in allowed:
        multiple = f"a multiple of {allowed.step}" if allowed.step > 1 else "a number"
        raise DeviceError(f"Expected {multiple} of at most {allowed[-1]}, not {number}.")
    return number


@dataclass(frozen=True, repr=False)
class KernelSettings(Device):
    row_threads: str | None = setting(
        lambda value: spell_threads(*read_threads(value)),
        "For kernel=aten, the threads that share a row: 128, or a sum's width x height x blocks, as in 32x16x4.",
    )
    row_vector: int | None = setting(
        lambda value: int(one_of("1", "4", "8")(value)), "For kernel=aten, the items that a thread reads at once."
    )
    key_block: int | None = setting(
        lambda value: _among(value, range(32, 1025, 32)), "For kernel=flash, the keys in a block."
    )
    key_splits: int | None = setting(
        lambda value: _among(value, range(1, 129)), "For kernel=flash, the parts that the keys are split into."
    )
    fast_math: bool | None = setting(flag, "For kernel=flash, the arithmetic of nvcc's --use_fast_math.")
    sdpa_kernel: str | None = setting(
        _backends, f"The attention backends that preset=pytorch may use, of {'+'.join(SDPA_BACKENDS)}."
    )
    sdpa_priority: bool | None = setting(flag, "Whether the order of sdpa_kernel replaces PyTorch's own.")

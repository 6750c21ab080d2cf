"""`torch.cuda`, `torch.accelerator` and the other names through which a program asks about its card."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.utils.checkpoint

from tiletwin._cuda.card_run import CardRun
from tiletwin._cuda.draws import CardGenerator
from tiletwin._cuda.residence import CARD, is_marked, names_card
from tiletwin._devices.card import GpuCard
from tiletwin._errors import NotModelledError
from tiletwin._models.host_clock import HostEvent

_Names = dict[str, Any]
_LEGACY_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_IDLE = ("init", "_lazy_init", "synchronize", "empty_cache", "ipc_collect", "set_stream", "set_sync_debug_mode")


def _always(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class InstantStream:
    """Work is done by the time that its call returns, so there is nothing to order or to wait for."""

    device, device_index, cuda_stream = CARD, 0, 0
    __init__ = __exit__ = synchronize = wait_stream = wait_event = _always(None)
    query, is_capturing = _always(True), _always(False)

    def __enter__(self) -> Self:
        return self

    def record_event(self, event: HostEvent | None = None) -> HostEvent:
        (event := event or HostEvent()).record()
        return event


class _Selected(nullcontext[None]):
    def __init__(self, device: object = None) -> None:
        super().__init__()


class _RefusedGraph:
    """A class, since libraries name CUDA's in their annotations."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotModelledError(
            "CUDA graphs are not modelled. Call the captured code itself, which gives the same bits."
        )


def _set_default_type(kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)
    torch.set_default_device(CARD if ".cuda" in name else None)


def _generator_class(run: CardRun) -> type:
    real = torch.Generator

    class EitherGenerator(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return run.new_generator() if names_card(device) else real(device)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return EitherGenerator("Generator", (), {"__module__": "torch"})


def _legacy_class(name: str) -> type:
    """Such as `torch.cuda.FloatTensor`."""
    on_cpu = getattr(torch, name)

    class CardTensorType(type):
        def __call__(cls, *args: Any, device: object = None) -> Any:
            return on_cpu(*args).cuda()

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, on_cpu) and bool(instance.is_cuda)

    return CardTensorType(name, (), {"__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True})


def _seeds(generator: CardGenerator) -> _Names:
    return {
        **dict.fromkeys(("manual_seed", "manual_seed_all"), lambda seed: generator.manual_seed(seed) and None),
        **dict.fromkeys(("seed", "seed_all"), lambda: generator.manual_seed(generator.seed()) and None),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state) and None,
        "set_rng_state_all": lambda new_states: generator.set_state(new_states[0]) and None,
    }


def _memory(run: CardRun, total: Callable[[], int]) -> _Names:
    held = run.allocations
    return {
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: held.now),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: held.peak),
        **dict.fromkeys(
            ("reset_peak_memory_stats", "reset_max_memory_allocated"), lambda device=None: held.reset_peak()
        ),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (total() - held.now, total())),
        "memory_stats": lambda device=None: {
            "allocated_bytes.all.current": held.now,
            "allocated_bytes.all.peak": held.peak,
        },
        "memory_summary": lambda device=None, abbreviated=False: (
            f"{held.now} bytes in tensors, and {held.peak} at most"
        ),
    }


def _card(card: GpuCard, total: Callable[[], int]) -> _Names:
    major, minor = card.capability
    properties = {
        "name": card.name,
        "major": major,
        "minor": minor,
        "gcnArchName": card.gfx or card.name,
        "multi_processor_count": card.sms,
        "max_threads_per_multi_processor": card.threads_per_sm,
        "warp_size": card.warp,
        "regs_per_multiprocessor": 65536,
        "shared_memory_per_block_optin": card.shared_bytes,
    }
    return {
        "get_device_properties": lambda device=None: SimpleNamespace(**properties, total_memory=total()),
        "get_device_name": _always(card.name),
        "get_device_capability": _always(card.capability),
        "get_arch_list": lambda: [card.gfx or f"sm_{major}{minor}"],
        "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
        "is_tf32_supported": _always(card.gfx == "gfx942" if card.gfx else major >= 8),
    }


def replacements(run: CardRun, card: GpuCard, total_memory: Callable[[], int]) -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name in it and the value to stand there."""
    stream = InstantStream()
    shared: _Names = {
        **_memory(run, total_memory),
        **dict.fromkeys(_IDLE, _always(None)),
        **dict.fromkeys(("is_available", "is_initialized"), _always(True)),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), _always(0)),
        **dict.fromkeys(("set_device", "set_device_index"), lambda device: names_card(device) and None),
        **dict.fromkeys(("current_stream", "default_stream"), _always(stream)),
        **dict.fromkeys(("device", "device_of", "device_index", "stream"), _Selected),
        "device_count": _always(1),
        "current_accelerator": _always(torch.device("cuda")),
    }
    cuda = shared | _card(card, total_memory) | _seeds(run.generator)
    cuda |= {f"{name}Tensor": _legacy_class(f"{name}Tensor") for name in _LEGACY_TYPES}
    cuda |= dict.fromkeys(("CUDAGraph", "graph", "make_graphed_callables"), _RefusedGraph)
    cuda |= {"Event": HostEvent, "Stream": InstantStream, "default_generators": (run.generator,), "_initialized": True}
    cuda["is_current_stream_capturing"] = _always(False)
    for owner, names in (
        (torch.accelerator, shared),
        *((x, cuda) for x in (torch.cuda, torch.cuda.random, torch.cuda.memory)),
    ):
        yield from ((owner, name, value) for name, value in names.items() if hasattr(owner, name))
    yield from ((torch.cuda.nvtx, name, _always(0)) for name in ("range_push", "range_pop", "mark"))
    yield torch, "set_default_tensor_type", _set_default_type
    yield torch, "Generator", _generator_class(run)
    yield torch.Tensor, "pin_memory", lambda x, device=None: x.clone()
    yield torch.nn.parallel.comm, "scatter", lambda tensor, *args, **kwargs: (tensor.cuda(),)
    yield torch.backends.cuda, "is_built", _always(True)
    yield torch.backends.cudnn, "is_acceptable", _always(False)
    yield (torch.version, "hip", "7.0") if card.gfx else (torch.version, "cuda", "13.0")

    checks = (
        torch.utils.checkpoint._allowed_determinism_checks_to_fns
    )  # they see a device in one pass and not the other
    yield (
        torch.utils.checkpoint,
        "_allowed_determinism_checks_to_fns",
        checks | {"default": lambda x: {"shape": x.shape, "dtype": x.dtype}},
    )

    def loaded(storage: Any, location: str) -> Any:
        if location.startswith("cuda"):
            run.allocations.place(getattr(storage, "_untyped_storage", storage))
        return storage if location.startswith("cuda") else None

    saving = 0, lambda storage: str(CARD) if is_marked(storage) else None, loaded
    yield torch.serialization, "_package_registry", [saving, *torch.serialization._package_registry]

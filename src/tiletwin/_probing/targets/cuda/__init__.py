"""An NVIDIA GPU as a target, through kernels that issue one matrix instruction and nothing else."""

from functools import partial

from tiletwin._devices import lookup
from tiletwin._devices.settings import integer
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin._families.matrix.mnemonics import parse_instruction
from tiletwin._formats.catalogue import FP16
from tiletwin._probing.dots import Formats, Multiply
from tiletwin._probing.targets.base import Target
from tiletwin._probing.targets.cuda import driver
from tiletwin._probing.targets.cuda.compiler import compile_cubin
from tiletwin._probing.targets.cuda.instructions import PtxInstruction, choose
from tiletwin._probing.targets.cuda.layouts import multiply
from tiletwin._probing.targets.cuda.source import KERNEL_NAME, source


def _chip(capability: int) -> str | None:
    """A card whose chip is not modelled can still be probed."""
    try:
        return lookup.device(f"sm{capability}").architecture
    except DeviceError:
        return None


def cuda_target(formats: Formats, instruction: str | None, number: str) -> Target:
    if formats.scale:
        raise NotModelledError(
            f"There is no probing kernel with block scales. For {formats.dtype}, write a kit (--kit)."
        )
    wanted = parse_instruction(instruction) if instruction else None
    card = driver.CudaCard(integer(number or 0))
    chosen = choose(card.capability, formats, wanted and wanted.family, wanted and wanted.k)

    def built(one: PtxInstruction) -> Multiply:
        cubin = compile_cubin(source(one, KERNEL_NAME), one.architecture(card.capability))
        return partial(multiply, one, partial(card.launch, card.load(cubin, KERNEL_NAME), one.threads))

    def with_fp16_results() -> Multiply:
        return built(choose(card.capability, Formats(formats.a, formats.b, FP16), chosen.family, chosen.k))

    chip = _chip(card.capability)
    model = f"{chip}:dtype={formats.dtype},accumulate={formats.accumulate},instruction={chosen.family}.k{chosen.k}"
    return Target(
        f"{card.name}, {chosen.mnemonic}",
        formats,
        built(chosen),
        "silicon",
        model if chip else None,
        with_fp16_results=with_fp16_results,
    )

"""`simulate_model`: each product of a PyTorch model, on its real weights and activations."""

import functools
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tiletwin._arrays import Array
from tiletwin._errors import InputError
from tiletwin._extras import import_extra
from tiletwin._records import Record
from tiletwin._tables import Block, Table
from tiletwin.sparse_core._config import Config, as_config
from tiletwin.sparse_core._layer_plot import draw_layers
from tiletwin.sparse_core._pruning import Pruning, PruningPlan, kept
from tiletwin.sparse_core._simulate import EVIDENCE, Options, Report, figures, simulate_operands
from tiletwin.sparse_core._workload import conv_workload, matmul_workload

if TYPE_CHECKING:
    from tiletwin.sparse_core._torch_layers import LayerCall


@dataclass(frozen=True)
class SimulatedLayer(Report):
    """One product of a model. A module that makes several, or that is called again, has one for each."""

    name: str
    """Of the innermost module that was running."""
    op: str
    """`linear`, `conv`, or `matmul` for a product with no weights, such as attention's."""


@dataclass(frozen=True)
class ModelSimulation(Record):
    """The totals add up the layers, which run one after another. Ops that are not products take no time."""

    layers: tuple[SimulatedLayer, ...]
    cycles: int
    dense_cycles: int
    two_four_cycles: int
    """With every weight taken to be 2:4, and products that have none on the dense core."""
    speedup_dense: float
    speedup_two_four: float
    left_out: tuple[str, ...]
    """The products that ran but could not be simulated, and so are in no total."""
    pruning: dict[str, Pruning]
    config: Config
    _output: Any = field(repr=False, compare=False)

    @property
    def output(self) -> Any:
        """What the model returned, with its pruned weights and in PyTorch's own arithmetic."""
        return self._output

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each layer's densities, cycles and speedup, as .png, .svg or .pdf."""
        title = f"{self.speedup_dense:.2f} times the dense core and {self.speedup_two_four:.2f} times 2:4, simulated"
        draw_layers(Path(path), [layer.name for layer in self.layers], self.layers, title)

    def _tables(self) -> list[Block]:
        def timing(x: SimulatedLayer | ModelSimulation) -> tuple[str, ...]:
            return f"{x.cycles:,}", f"{x.dense_cycles:,}", f"{x.speedup_dense:.2f}", f"{x.speedup_two_four:.2f}"

        header = "layer", "op", "product", "A", "B", "cycles", "dense cycles", "over dense", "over 2:4"
        rows = [
            (x.name, x.op, product_shape(x), f"{x.a_density:.1%}", f"{x.b_density:.1%}", *timing(x))
            for x in self.layers
        ]
        notes = ["A and B are the shares of non-zeros. Over 2:4 takes every weight to be so pruned."]
        if any(self.pruning.values()):
            notes.append("Weights were pruned with no retraining, and the model's accuracy was not checked.")
        if wrong := [layer.name for layer in self.layers if layer.correct is False]:
            notes.append(f"The kernel's result DIFFERS from a dense product in: {', '.join(wrong)}.")
        if self.left_out:
            calls = (f"{name} x {count}" if count > 1 else name for name, count in Counter(self.left_out).items())
            notes.append(f"Not simulated, and not in the total: {', '.join(calls)}.")
        notes.append(f"Evidence: {EVIDENCE}.")
        return [Table(header, [*rows, ("total", "", "", "", "", *timing(self))]), "\n".join(notes)]


def product_shape(report: Report) -> str:
    return f"{report.batches} of " * (report.batches > 1) + f"{report.m} x {report.k} x {report.n}"


def _simulate_layer(call: "LayerCall", options: Options) -> SimulatedLayer:
    lowering = functools.partial(conv_workload, **call.convolution) if call.convolution else matmul_workload
    try:
        run = simulate_operands(lowering, dict(zip("ab", call.factors, strict=True)), call.weight_side or 0, **options)
    except InputError as error:
        raise InputError(f"In {call.name}: {error}") from None
    found = vars(figures(run))
    if call.weight_side is None:  # a 2:4 core cannot prune activations
        found |= {"two_four_cycles": run.dense_cycles, "speedup_two_four": run.speedup_dense}
    op = "conv" if call.convolution else "matmul" if call.weight_side is None else "linear"
    return SimulatedLayer(**found, name=call.name, op=op)


def simulate_model(
    model: object, inputs: object, *, prune: Pruning | Mapping[str, Pruning] = None, **options: Unpack[Options]
) -> ModelSimulation:
    """Run a PyTorch model once, and simulate each matmul and convolution on the operands that it gets.

    `inputs` is the model's one argument, a tuple of them, or a mapping of keywords. The model runs in evaluation mode,
    and is left as it was. Options are those of `simulate`.

    prune: the share of each layer's weights to remove by magnitude, or "2:4". Later layers get the activations of the
    pruned model. A mapping such as {"*": 0.8, "lm_head": None} goes by module names, and its last match counts.
    """
    import_extra("torch", "torch", "simulate_model")
    from tiletwin.sparse_core._torch_layers import LayerFinder, module_names

    names, layers = module_names(model), list[SimulatedLayer]()
    plan, progress = PruningPlan(prune, names), options.pop("progress", None)
    machine = options["config"] = as_config(options.get("config"))

    def masking(name: str, weights: Array, axis: int) -> Array | None:
        method = plan.method(name)
        return None if method is None else kept(weights, method, axis)

    def found(call: "LayerCall") -> None:
        layers.append(_simulate_layer(call, options))
        if progress:
            progress(len(finder.entered) / len(names))

    finder = LayerFinder(model, masking, found)
    output = finder.run(inputs)
    if not layers:
        others = f" These cannot be: {', '.join(dict.fromkeys(finder.left_out))}." if finder.left_out else ""
        raise InputError(f"The model ran no matmul or convolution that can be simulated.{others}")
    cycles, dense, two_four = (
        sum(getattr(x, key) for x in layers) for key in ("cycles", "dense_cycles", "two_four_cycles")
    )
    return ModelSimulation(
        layers=tuple(layers),
        cycles=cycles,
        dense_cycles=dense,
        two_four_cycles=two_four,
        speedup_dense=dense / cycles,
        speedup_two_four=two_four / cycles,
        left_out=tuple(finder.left_out),
        pruning=plan.methods,
        config=machine,
        _output=output,
    )

"""One MUL_MAT or MUL_MAT_ID node, as llama.cpp's CUDA backend runs it."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._families.matrix.presets import llama_cpp
from tiletwin._models.arithmetic import Arithmetic
from tiletwin.ggml._cuda.launches import Fusion, KernelLaunch, ProductCall, StreamK, launch_for
from tiletwin.ggml._cuda.running import laid_out, multiply, stream_parts
from tiletwin.ggml._memory import Rows, Store
from tiletwin.ggml._products import held_operand, require_experts, transposed
from tiletwin.ggml._tensors import FLOATS, PRODUCTS, Node

_PRECISIONS = {10: "F32", 15: "BF16"}
_UNIT_FORMATS = {"F32": "tf32", "F16": "fp16", "BF16": "bf16"}
_BIASES = {"MUL_MAT": "ADD", "MUL_MAT_ID": "ADD_ID"}
_FUSED_GATES = ("SWIGLU", "GEGLU", "SWIGLU_OAI")


def uses_cuda_kernels(device: Device) -> bool:
    """An override's further settings make an op a what-if."""
    return device.settings == {"preset": llama_cpp.NAME}


def check_preset(device: Device) -> None:
    """With every rounding switched off, the kernels do not matter."""
    if device.settings.get("preset") == llama_cpp.NAME and device.settings.get("exact") != "all":
        llama_cpp.card_of(device)


def without_cuda_kernels(device: Device) -> Device:
    return device.replace(preset=None) if device.settings.get("preset") == llama_cpp.NAME else device


def _is_bias(product: Node, node: Node) -> bool:
    if _BIASES.get(product.op) != node.op or product.address not in node.raw.src[:2]:
        return False
    return node.op == "ADD_ID" or node.source(0).shape == node.source(1).shape


def _is_gated(first: Node, second: Node, gate: Node, inputs: Sequence[Node]) -> bool:
    if gate.op not in _FUSED_GATES or gate.integer(1) or {x.address for x in inputs} != set(gate.raw.src[:2]):
        return False
    if not (first.op == second.op in PRODUCTS) or first.raw.src[1:3] != second.raw.src[1:3]:
        return False
    return (first.source(0).type, first.source(0).view[:2]) == (second.source(0).type, second.source(0).view[:2])


def fusions(nodes: Sequence[Node]) -> dict[int, Fusion]:
    """By a product's address, what the same kernel could do after it. Only neighbours in the graph are fused."""
    found: dict[int, Fusion] = {}
    for index, node in enumerate(nodes):
        if node.op not in PRODUCTS or node.address in found:
            continue
        after = nodes[index + 1 : index + 5]
        has_bias = bool(after) and _is_bias(node, after[0])
        if has_bias and len(after) == 4 and _is_bias(*after[1:3]) and _is_gated(node, after[1], after[3], after[::2]):
            found[node.address] = found[after[1].address] = "gate and bias"
        elif len(after) > 1 and _is_gated(node, after[0], after[1], (node, after[0])):
            found[node.address] = found[after[0].address] = "gate"
        elif has_bias:
            found[node.address] = "bias"
    return found


def _described(device: Device, node: Node, fusion: Fusion | None) -> ProductCall:
    weights, tokens, card = node.source(0), node.source(1), llama_cpp.card_of(device)
    _, strides, offset = weights.view
    is_mixture, precision = node.op == "MUL_MAT_ID", _PRECISIONS.get(node.integer(0))
    return ProductCall(
        weights.type.name,
        weights.shape[2],
        weights.shape[3],
        tokens.shape[1 if is_mixture else 2],
        card.capability,
        card.sms or 0,
        matrices=weights.shape[0] * weights.shape[1],
        channels=1 if is_mixture else tokens.shape[0] * tokens.shape[1],
        used=node.shape[2] * is_mixture,
        # Older graphs could only ask for fp32, where those of the modelled release ask for bf16's range.
        precision="BF16" if precision and node.library.api < 3 else precision,
        fusion=fusion,
        is_aligned=strides[3] == 1 and not any(x % 2 for x in (*strides[:3], offset)),
    )


def _doubt(node: Node, call: ProductCall, launch: KernelLaunch) -> str | None:
    if node.op == "MUL_MAT" and node.integer(1):
        return "llama.cpp's kernel for a Hadamard rotation is not modelled"
    if node.source(1).type.name != "F32":
        return "llama.cpp gives activations that are not F32 to cuBLAS, and they are modelled as F32"
    if call.kind == "MXFP4" and launch.kernel == "mmq" and call.capability == (12, 0):
        return "this card rounds MXFP4's activations to 4 bits, and only the 8-bit kernel is modelled"
    if "shexp" in node.source(0).name and launch.kernel == "mmvq" and call.tokens > 1:
        return "a shared expert may run within the other experts' kernel, which is not modelled"
    return None


def _tensor_core_settings(call: ProductCall, launch: KernelLaunch) -> dict[str, object]:
    if launch.kernel == "mmf":
        lanes = {"k_lanes": launch.warps, "lane_run": 32 if call.kind == "F32" else 64} if launch.warps > 1 else {}
        return {"dtype": _UNIT_FORMATS[call.kind], "instruction": "mma.sync", **lanes}
    kind = call.precision if call.precision and (call.kind == "F16" or call.precision == "F32") else call.kind
    rounding = {"F32": {"input_rounding": "nearest_away"}, "F16": {"accumulate": "fp16"}, "BF16": {}}[kind]
    return {"dtype": _UNIT_FORMATS[kind], **rounding}


class CudaProduct:
    """`unit` has the device without its preset."""

    def __init__(self, unit: Arithmetic, node: Node, fusion: Fusion | None) -> None:
        self._unit, self._view, self._is_weight = unit, node.source(0).view, node.source(0).is_weight
        self._call = call = _described(unit.device, node, fusion)
        self.launch = launch_for(call)
        self._doubt = _doubt(node, call, self.launch)
        self._assumed = {
            f"the card runs {llama_cpp.PRESET}, built with its default options, and computes as its CUDA source reads. "
            "That model has not been compared with a card"
        }
        if self.launch != launch_for(call._replace(fusion=None)):
            self._assumed.add("llama.cpp fuses a product with its gate or bias wherever the graph's order allows")
        self.is_recordable = self._is_weight and call.matrices == 1 and not call.used

    @functools.cached_property
    def _stream(self) -> StreamK:
        return StreamK(self._call)

    def __call__(self, store: Store, x: Array, ids: Array | None = None) -> Array:
        """The result has a row for each token of each channel, or for each choice of each token."""
        assert isinstance(store, Rows)
        call = self._call
        self._unit.ledger.assumed.update(self._assumed)
        if self._doubt:
            self._unit.mark_approximate(self._doubt)
        if ids is not None:
            require_experts(ids, call.matrices, least=0)
            chosen, x = ids.ravel(), np.broadcast_to(x, (1, call.tokens, call.used, call.depth))
        elif call.matrices == 1:
            return self._by_matrix(store, 0, 0, x.reshape(-1, call.depth))
        else:  # neighbouring heads share a matrix
            outer, inner = (np.arange(x.shape[axis]) * self._view.shape[axis] // x.shape[axis] for axis in (0, 1))
            chosen = np.repeat(outer[:, None] * self._view.shape[1] + inner, call.tokens)
        x, result, start = x.reshape(-1, call.depth), np.empty((len(chosen), call.rows), np.float32), 0
        for number in np.unique(chosen).tolist():
            (places,) = np.nonzero(chosen == number)
            result[places] = self._by_matrix(store, number, start, x[places])
            start += len(places)
        return result

    def _by_matrix(self, store: Rows, number: int, start: int, x: Array) -> Array:
        unit, call, launch, view = self._unit, self._call, self.launch, self._view.matrix(number)
        if launch.kernel == "by expert":  # 16-bit experts are given 16-bit tokens, which only cuBLAS takes
            alone = call._replace(tokens=len(x), matrices=1, used=0, fusion=None)
            launch = launch_for(alone) if call.kind == "F32" else KernelLaunch("cublas")
        if launch.kernel in ("mmf", "cublas"):
            settings = _tensor_core_settings(call, launch)
            in_order = f"cuBLAS takes K in order on the tensor cores, with no split, in {settings['dtype']}"
            self._tell({"kernel": launch.kernel}, [in_order] * (launch.kernel == "cublas"))
            unit = unit.given(**settings)
            return unit.matmul(x, held_operand(unit, store, view) if self._is_weight else transposed(store.read(view)))

        def lay_out() -> tuple[Array, ...]:
            panels = laid_out(call.kind, store.blocks(view)[0, 0])
            store.release()
            return panels

        self._note(launch, len(x))
        weights = store.forms.values((view, "panels"), lay_out) if self._is_weight else lay_out()
        is_streamed = launch.kernel == "mmq" and not launch.is_whole
        self._tell(launch._asdict() | ({"sms": call.sms} if is_streamed else {}), [])
        columns = is_streamed and self._stream.columns(number, start, len(x))
        parts = stream_parts(self._stream, call.rows, columns) if columns else None
        return multiply(call, launch, weights, x, unit.threads, parts)

    def _tell(self, choices: dict[str, object], assumed: list[str]) -> None:
        ledger = self._unit.ledger
        ledger.assumed.update(assumed)
        if ledger.watcher:
            ledger.watcher.launched(choices, [*self._assumed, *assumed])

    def _note(self, launch: KernelLaunch, tokens: int) -> None:
        """The time is that of the plain product in the same or a 16-bit format."""
        unit, call = self._unit, self._call
        zero = np.zeros((), FLOATS.get(call.kind, np.float16))
        unit.price(np.broadcast_to(zero, (tokens, call.depth)), np.broadcast_to(zero, (call.depth, call.rows)))
        if unit.saves_inputs:
            warnings.warn(
                f"Inputs of llama.cpp's own kernel {launch.kernel} are not saved: no op replays it.", stacklevel=1
            )

"""ttnn's linear. The bias is added to sums that have been through memory, and an activation may follow in Dst."""

import functools
from dataclasses import replace

from tiletwin._arrays import Array
from tiletwin._families.tensix.device import TensixDevice
from tiletwin._families.tensix.kernels.steps import Steps, kernel
from tiletwin._formats.catalogue import FP32
from tiletwin._ops.definitions.linear import activation_function
from tiletwin._ops.execution import Execution
from tiletwin._ops.matmul.product import multiply
from tiletwin._ops.vector.drivers import elementwise


@functools.lru_cache(maxsize=256)
def _before_bias(device: TensixDevice) -> TensixDevice:
    return device.replace(spill_last_block=True)


@functools.lru_cache(maxsize=256)
def _activating(steps: Steps) -> Steps:
    """An activation that is not fused is a call of its own, whose Dst follows the stored format."""
    device = steps.tensix.device
    fp32_dst = device.fp32_dest_acc_en if device.fuse_activation else steps.tensix.out_format == FP32
    return Steps(device.replace(fp32_dest_acc_en=fp32_dst, math_approx_mode=bool(device.fast_and_approximate_mode)))


def _linear(
    execution: Execution, steps: Steps, x: Array, w: Array, bias: Array | None = None, activation: str | None = None
) -> Array:
    device = steps.tensix.device

    def epilogue(_: object, dst: Array, bias: Array | None = None) -> Array:
        if bias is not None:
            dst = steps.spill(dst, "partial", "spill.sum")
            dst = steps.binary("add", dst, steps.load(bias, "bias", "input.bias"), "bias")
        if activation is None:
            return steps.output(dst)
        if not device.fuse_activation:
            dst = steps.packed(dst, steps.tensix.out_format, "spill.activation")
        after, (name, options) = _activating(steps), activation_function(activation)
        return after.output(after.function(name, dst, **options))

    if bias is None:
        return elementwise(execution, epilogue, multiply(execution, x, w.T, finished=False))
    sums = multiply(replace(execution, device=_before_bias(device)), x, w.T, finished=False)
    return elementwise(execution, epilogue, sums, bias.reshape(-1))


KERNELS = (kernel("ttnn", "linear", _linear, {"spill.activation": "the result that the activation reads"}),)

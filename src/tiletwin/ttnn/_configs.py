"""ttnn's compute kernel configs, program configs and activations, with its own defaults."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

from tiletwin._errors import NotModelledError

__all__ = [
    *("BlackholeComputeKernelConfig", "DeviceComputeKernelConfig", "GeluVariant", "LayerNormDefaultProgramConfig"),
    *("LayerNormShardedMultiCoreProgramConfig", "MathFidelity", "MatmulMultiCoreReuseMultiCast1DProgramConfig"),
    *("MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig", "MatmulMultiCoreReuseMultiCastProgramConfig"),
    *("MatmulMultiCoreReuseProgramConfig", "SDPAProgramConfig", "SigmoidMode", "SoftmaxDefaultProgramConfig"),
    *("SoftmaxShardedMultiCoreProgramConfig", "ThrottleLevel", "UnaryOpType", "UnaryWithParam"),
    *("WormholeComputeKernelConfig", "init_device_compute_kernel_config"),
]

MathFidelity = Enum("MathFidelity", "LoFi HiFi2 HiFi3 HiFi4 Invalid")
ThrottleLevel = Enum("ThrottleLevel", "NO_THROTTLE LEVEL_1 LEVEL_2 LEVEL_3 LEVEL_4 LEVEL_5")
GeluVariant = Enum("GeluVariant", "Accurate FastLut Tanh")
SigmoidMode = Enum("SigmoidMode", "Accurate AccurateWithFastExp FastApproximate")
UnaryOpType = Enum(
    "UnaryOpType",
    "ABS CELU COS ELU ERF EXP GELU GELU_TANH HARDSIGMOID HARDSWISH HARDTANH LEAKY_RELU LOG MISH NEG RECIP RELU RELU6 "
    "RSQRT SIGMOID SIGN SILU SIN SOFTPLUS SOFTSIGN SQRT SQUARE TANH",
)


@dataclass(kw_only=True)
class DeviceComputeKernelConfig:
    """The first four fields change bits."""

    math_fidelity: MathFidelity = MathFidelity.Invalid
    math_approx_mode: bool = True
    fp32_dest_acc_en: bool = False
    packer_l1_acc: bool = False
    dst_full_sync_en: bool = False
    throttle_level: ThrottleLevel = ThrottleLevel.NO_THROTTLE


WormholeComputeKernelConfig = BlackholeComputeKernelConfig = DeviceComputeKernelConfig


def init_device_compute_kernel_config(
    arch: object, device_kernel_config: DeviceComputeKernelConfig | None = None, **fields: Any
) -> DeviceComputeKernelConfig:
    """The config if one is given, or else one with these fields. `math_fidelity` defaults to LoFi."""
    return device_kernel_config or DeviceComputeKernelConfig(**{"math_fidelity": MathFidelity.LoFi, **fields})


def compute_settings(config: DeviceComputeKernelConfig | None) -> dict[str, object]:
    if config is None:
        return {}
    if config.math_fidelity is MathFidelity.Invalid:
        raise NotModelledError("MathFidelity.Invalid, a config's default, is not modelled. Give math_fidelity.")
    flags = {name: bool(getattr(config, name)) for name in ("math_approx_mode", "fp32_dest_acc_en", "packer_l1_acc")}
    return {"math_fidelity": config.math_fidelity.name, **flags}


@dataclass(init=False)
class UnaryWithParam:
    """An activation for another op to apply: its type, and then its parameters."""

    op_type: UnaryOpType
    params: tuple[float, ...]

    def __init__(self, op_type: UnaryOpType | tuple[Any, ...] | list[Any], *params: float) -> None:
        given: tuple[Any, ...] = (op_type, *params) if isinstance(op_type, UnaryOpType) else tuple(op_type)
        self.op_type, self.params = given[0], given[1:]


Activation = str | UnaryOpType | UnaryWithParam | tuple[Any, ...] | list[Any]


@dataclass(kw_only=True)
class MatmulBlocks:
    """What every matmul program config has. Of the sizes, only `in0_block_w` changes bits."""

    in0_block_w: int
    per_core_M: int
    per_core_N: int
    fused_activation: Activation | None = None

    def _unmodelled(self) -> str | None:
        return None


@dataclass(kw_only=True)
class MatmulMultiCoreReuseProgramConfig(MatmulBlocks):
    """Each core takes whole batches."""

    compute_with_storage_grid_size: Any
    out_subblock_h: int
    out_subblock_w: int
    allowed_worker_cores: Any = None


@dataclass(kw_only=True)
class _Multicast(MatmulBlocks):
    compute_with_storage_grid_size: Any
    out_subblock_h: int
    out_subblock_w: int
    out_block_h: int | None = None
    out_block_w: int | None = None
    fuse_batch: bool = True
    allowed_worker_cores: Any = None


@dataclass(kw_only=True)
class MatmulMultiCoreReuseMultiCastProgramConfig(_Multicast):
    """The cores form a rectangle."""

    transpose_mcast: bool


@dataclass(kw_only=True)
class MatmulMultiCoreReuseMultiCast1DProgramConfig(_Multicast):
    """The cores form a line, which shares one operand."""

    mcast_in0: bool
    gather_in0: bool = False
    hop_cores: Any = None
    num_global_cb_receivers: int = 1
    untilize_out: bool = False

    def _unmodelled(self) -> str | None:
        return "with gather_in0, each core starts K at its own shard" if self.gather_in0 else None


@dataclass(kw_only=True)
class MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(MatmulBlocks):
    """The weights are sharded in DRAM."""

    num_workers_per_dram_bank: int = 1

    def _unmodelled(self) -> str | None:
        return "the DRAM-sharded kernel is not modelled"


@dataclass(kw_only=True)
class SDPAProgramConfig:
    """The chunks and `exp_approx_mode` change bits."""

    compute_with_storage_grid_size: Any
    q_chunk_size: int
    k_chunk_size: int
    exp_approx_mode: bool | None = None
    sub_core_grids: Any = None
    max_cores_per_head_batch: int = 16


@dataclass(kw_only=True)
class SoftmaxDefaultProgramConfig:
    """The interleaved kernels."""

    _is_sharded: ClassVar[bool] = False


@dataclass(kw_only=True)
class SoftmaxShardedMultiCoreProgramConfig(SoftmaxDefaultProgramConfig):
    """The sharded kernel, whose results are labelled approximate."""

    _is_sharded = True
    compute_with_storage_grid_size: Any
    subblock_w: int
    block_h: int
    block_w: int


@dataclass(kw_only=True)
class LayerNormDefaultProgramConfig:
    """With any of these flags, the result is labelled approximate."""

    _is_sharded: ClassVar[bool] = False
    legacy_reduction: bool = False
    legacy_rsqrt: bool = False
    use_welford: bool = False


@dataclass(kw_only=True)
class LayerNormShardedMultiCoreProgramConfig(LayerNormDefaultProgramConfig):
    """The sharded kernel, whose results are labelled approximate."""

    _is_sharded = True
    compute_with_storage_grid_size: Any
    subblock_w: int
    block_h: int
    block_w: int
    inplace: bool

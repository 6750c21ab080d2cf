"""One instruction of one chip: a rule, with its formats and its length."""

from dataclasses import dataclass

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import BF16, E2M1, FP16, FP32, FP64, UE8M0, Format
from tiletwin._simd import Index
from tiletwin._units.matrix.rules import Aligned, Exact, FmaChain, LateC, Pairwise, RangeEnds, Rule, require_range
from tiletwin._units.panels import Side

LONGEST_INSTRUCTION = 256

_ACCUMULATORS = {
    Aligned: (FP32, FP16, BF16),
    Exact: (FP32, FP16, BF16),
    LateC: (FP32,),
    Pairwise: (FP32, FP16, BF16),
    FmaChain: (FP32, FP64),
}


@dataclass(frozen=True)
class Unit:
    """Computes `c + sum(a[i] * b[i])` over `k` products."""

    rule: Rule
    k: int
    inputs: tuple[Format, Format]
    accumulate: Format
    c_format: Format
    """The format in which `c` arrives. It differs from `accumulate` in one Volta instruction."""
    scale: Format | None = None
    scale_block: int | None = None
    # These describe units that do not exist, for finding out where an error comes from.
    exact_align: bool = False
    exact_round: bool = False
    """The accumulator is then float64."""

    def __post_init__(self) -> None:
        require_range("k", self.k, 1, LONGEST_INSTRUCTION)
        if self.k % self.block or (isinstance(self.rule, LateC) and self.block % self.rule.lanes):
            raise DeviceError(f"An instruction with k = {self.k} cannot be cut into blocks of {self.rule.block}.")
        allowed = _ACCUMULATORS[type(self.rule)]
        if self.accumulate not in allowed:
            raise DeviceError(f"This rule accumulates in {' or '.join(map(str, allowed))}, not {self.accumulate}.")
        if FP64 in self.inputs and self.accumulate != FP64:
            raise DeviceError('fp64 inputs need rule = "fma" and accumulate = "fp64".')
        if self.c_format != self.accumulate and not (
            self.accumulate.holds(self.c_format) and isinstance(self.rule, Aligned) and self.k == self.block
        ):
            raise DeviceError("A format of its own for c needs an aligned rule, one block and a wider result.")
        if (self.scale is None) != (self.scale_block is None):
            raise DeviceError("scale and scale_block must be given together.")
        if isinstance(self.rule, Aligned):
            self._check_aligned(self.rule)
        elif self.scale:
            raise DeviceError('Block scales need rule = "aligned".')

    def _check_aligned(self, rule: Aligned) -> None:
        if rule.widen_to and not all(FP32.holds(rule.widen_to) and rule.widen_to.holds(x) for x in self.inputs):
            raise DeviceError(f"The inputs cannot be widened to {rule.widen_to}.")
        require_range("result_bits", rule.result_bits, 1, self.accumulate.fraction_bits)
        if self.block % rule.run or self.block % (rule.interleave or 1):
            raise DeviceError(f"run and interleave must divide k ({self.k}).")
        if self.scale_block is not None and (self.scale_block < 1 or self.k % self.scale_block):
            raise DeviceError(f"scale_block must divide k ({self.k}), but it is {self.scale_block}.")
        if self.scale and max(fmt.emax for fmt in self.inputs) > FP16.emax:
            raise DeviceError("Block scales need inputs of at most fp16's range.")
        if rule.run > 1:
            if self.inputs != (E2M1, E2M1) or self.scale_block is None or self.scale_block % rule.run:
                raise DeviceError("run needs e2m1 inputs and a scale_block that is a multiple of it.")
        elif self.scale not in (None, UE8M0):
            raise DeviceError(f"{self.scale} scales need a run above 1.")

    @property
    def block(self) -> int:
        return min(self.rule.block, self.k)

    @property
    def aligns(self) -> bool:
        return isinstance(self.rule, Aligned | LateC)

    @property
    def flushes_inputs(self) -> bool:
        flushes = isinstance(self.rule, RangeEnds) and (self.rule.flush_subnormals or self.rule.flush_inputs)
        return flushes and not self.exact_round

    @property
    def flushes_c(self) -> bool:
        return isinstance(self.rule, RangeEnds) and (self.rule.flush_subnormals or self.rule.flush_c)

    @property
    def flushes_results(self) -> bool:
        return isinstance(self.rule, RangeEnds) and (self.rule.flush_subnormals or self.rule.flush_results)

    def exponent_format(self, side: Side) -> Format:
        """The format at whose least exponent this operand's subnormals count."""
        return (isinstance(self.rule, Aligned) and self.rule.widen_to) or self.inputs[side]

    def position(self, block: Index, index: Index) -> Index:
        """Where in the instruction a block's `index`-th product comes from."""
        turn = (isinstance(self.rule, Aligned) and self.rule.interleave) or self.block
        return block * turn + (index // turn * (turn * self.k // self.block) + index % turn)

"""Scalars and vectors of a kernel under construction, with NumPy's spelling for what they do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

_BOOL = np.dtype(np.bool_)
_INTEGER_TO_FLOAT = {"i": "sitofp", "u": "uitofp", "b": "uitofp"}


def llvm_type(dtype: np.dtype[Any], lanes: int = 1) -> Any:
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == _BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def constant(builder: Any, number: float, dtype: DTypeLike, lanes: int = 1) -> Value:
    dtype = np.dtype(dtype)
    scalar = ir.Constant(llvm_type(dtype), float(number) if dtype.kind == "f" else int(number))
    return Value(builder, scalar, dtype).broadcast(lanes)


@dataclass(frozen=True, eq=False)
class Value:
    """One number, or several lanes of numbers. Floats follow IEEE 754 and integers wrap."""

    builder: Any
    node: Any
    dtype: np.dtype[Any]

    @property
    def lanes(self) -> int:
        return getattr(self.node.type, "count", 1)

    @property
    def bits(self) -> Value:
        """The bit pattern, as a signed integer."""
        return self.view(f"i{self.dtype.itemsize}")

    def like(self, number: float) -> Value:
        return constant(self.builder, number, self.dtype, self.lanes)

    def broadcast(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        blank = ir.Constant(llvm_type(self.dtype, lanes), None)
        first = self.builder.insert_element(blank, self.node, cgutils.int32_t(0))
        every_lane_from_first = ir.Constant(ir.VectorType(cgutils.int32_t, lanes), None)
        return self._holding(self.builder.shuffle_vector(first, blank, every_lane_from_first))

    def view(self, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        return Value(self.builder, self.builder.bitcast(self.node, llvm_type(dtype, self.lanes)), dtype)

    def regrouped(self, dtype: DTypeLike) -> Value:
        """The same bytes as lanes of another width."""
        dtype = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(self.builder, self.builder.bitcast(self.node, llvm_type(dtype, lanes)), dtype)

    def astype(self, dtype: DTypeLike) -> Value:
        """Convert as C does. A float that does not fit an integer type gives an unspecified integer."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        wider = source == _BOOL or target.itemsize > source.itemsize
        if source.kind == "f":
            operation = "fptosi" if target.kind != "f" else "fpext" if wider else "fptrunc"
        elif target.kind == "f":
            operation = _INTEGER_TO_FLOAT[source.kind]
        else:
            operation = "trunc" if not wider else "sext" if source.kind == "i" else "zext"
        node = getattr(self.builder, operation)(self.node, llvm_type(target, self.lanes))
        return Value(self.builder, node, target)

    def frozen(self) -> Value:
        """Pin unspecified lanes to some value. LLVM allows no branch to depend on them otherwise."""
        instruction = ir.Instruction(self.builder.block, self.node.type, "freeze", [self.node])
        self.builder._insert(instruction)
        return self._holding(instruction)

    def any(self) -> Value:
        as_integer = self.builder.bitcast(self.node, ir.IntType(self.lanes))
        return self._holding(self.builder.icmp_unsigned("!=", as_integer, as_integer.type(0)))

    def as_mask(self) -> Value:
        """Boolean lanes as the bits of one unsigned integer, with the first lane lowest."""
        dtype = np.dtype(f"u{self.lanes // 8}")
        return Value(self.builder, self.builder.bitcast(self.node, llvm_type(dtype)), dtype)

    def count_ones(self) -> Value:
        return self._holding(self.builder.ctpop(self.node))

    def trailing_zeros(self) -> Value:
        return self._holding(self.builder.cttz(self.node, cgutils.false_bit))

    def largest(self) -> Value:
        """The largest of the lanes, which are signed integers."""
        name = f"llvm.vector.reduce.smax.v{self.lanes}i{8 * self.dtype.itemsize}"
        signature = ir.FunctionType(llvm_type(self.dtype), [self.node.type])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._holding(self.builder.call(function, [self.node]))

    def trunc(self) -> Value:
        return _intrinsic("trunc", self)

    def floor(self) -> Value:
        return _intrinsic("floor", self)

    def ceil(self) -> Value:
        return _intrinsic("ceil", self)

    def round_even(self) -> Value:
        return _intrinsic("rint", self)

    def round_away(self) -> Value:
        return _intrinsic("round", self)

    def sqrt(self) -> Value:
        return _intrinsic("sqrt", self)

    def with_sign_of(self, other: Value) -> Value:
        return _intrinsic("copysign", self, other)

    def is_finite(self) -> Value:
        return abs(self) < np.inf

    def is_nan(self) -> Value:
        return Value(self.builder, self.builder.fcmp_unordered("uno", self.node, self.node), _BOOL)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self._arithmetic("div", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        """For indices, which are never negative."""
        return self._arithmetic("udiv", self, other)

    def __mod__(self, other: Operand) -> Value:
        return self._arithmetic("urem", self, other)

    def __and__(self, other: Operand) -> Value:
        return self._arithmetic("and_", self, other)

    def __or__(self, other: Operand) -> Value:
        return self._arithmetic("or_", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self._arithmetic("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self._arithmetic("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self._arithmetic("ashr" if self.dtype.kind == "i" else "lshr", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self._holding(self.builder.fneg(self.node)) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return _intrinsic("fabs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known yet. Use where() or Program.when().")

    def _holding(self, node: Any) -> Value:
        return Value(self.builder, node, self.dtype)

    def _arithmetic(self, operation: str, left: Operand, right: Operand) -> Value:
        x, y = _matched(left, right)
        prefix = "f" if self.dtype.kind == "f" else ""
        return self._holding(getattr(self.builder, prefix + operation)(x.node, y.node))

    def _compare(self, relation: str, other: Operand) -> Value:
        x, y = _matched(self, other)
        method = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return Value(self.builder, getattr(self.builder, method)(relation, x.node, y.node), _BOOL)


def _matched(*operands: Operand) -> list[Value]:
    """Give operands the same lane count. Python numbers take the others' type; no other type converts."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    assert all(value.dtype == values[0].dtype for value in values)
    widest = max(values, key=lambda value: value.lanes)
    return [x.broadcast(widest.lanes) if isinstance(x, Value) else widest.like(x) for x in operands]


def _intrinsic(name: str, *operands: Operand) -> Value:
    values = _matched(*operands)
    first = values[0]
    suffix = (f"v{first.lanes}" if first.lanes > 1 else "") + f"f{8 * first.dtype.itemsize}"
    signature = ir.FunctionType(first.node.type, [first.node.type] * len(values))
    function = cgutils.get_or_insert_function(first.builder.module, signature, f"llvm.{name}.{suffix}")
    return first._holding(first.builder.call(function, [value.node for value in values]))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    x, y = (value.broadcast(max(value.lanes, condition.lanes)) for value in _matched(if_true, if_false))
    return x._holding(x.builder.select(condition.node, x.node, y.node))


def maximum(x: Value, y: Operand) -> Value:
    """The larger one; `y` if either is NaN."""
    return where(x > y, x, y)


def minimum(x: Value, y: Operand) -> Value:
    """The smaller one; `y` if either is NaN."""
    return where(x < y, x, y)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c` with one rounding, on any processor."""
    return _intrinsic("fma", a, b, c)


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, fused where that is faster. Only for exact products, where fusing changes nothing."""
    return _intrinsic("fmuladd", a, b, c)

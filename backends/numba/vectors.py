"""LLVM vectors with Python's operators, and the elementary functions on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_FLOAT, _DOUBLE, _INT32, _INT64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)


def _arithmetic(floating: str, integer: str, swapped: bool = False) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        values = [self.value, self.like(other).value]
        build = getattr(self.builder, floating if self.is_float else integer)
        return self.wrap(build(*(values[::-1] if swapped else values)))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.wrap(compare(symbol, self.value, self.like(other).value))

    return method


class Vector:
    """Nothing is fast-math, so a message has the same bits in every kernel: max finds its winner by them."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.element, self.width = value.type.element, value.type.count
        self.is_float = not isinstance(self.element, ir.IntType)
        self.is_double = self.element == _DOUBLE

    def wrap(self, value: ir.Value) -> Vector:
        return Vector(self.builder, value)

    def like(self, other: Any) -> Vector:
        return other if isinstance(other, Vector) else self.wrap(ir.Constant(self.value.type, [other] * self.width))

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", swapped=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __gt__, __lt__, __le__, equals = map(_comparison, (">", "<", "<=", "=="))

    def __neg__(self) -> Vector:
        return self.wrap(self.builder.fneg(self.value)) if self.is_float else 0 - self

    def is_nan(self) -> Vector:
        return self.wrap(self.builder.fcmp_unordered("uno", self.value, self.value))

    def call(self, intrinsic: str, *others: Any) -> Vector:
        values = [self.value, *(self.like(other).value for other in others)]
        name = f"llvm.{intrinsic}.v{self.width}f{64 if self.is_double else 32}"
        signature = ir.FunctionType(self.value.type, [self.value.type] * len(values))
        return self.wrap(
            self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), values)
        )

    def lanes(self, positions: Sequence[int]) -> Vector:
        mask = ir.Constant(ir.VectorType(_INT32, len(positions)), list(positions))
        return self.wrap(self.builder.shuffle_vector(self.value, self.value, mask))

    def convert(self, instruction: str, element: ir.Type) -> Vector:
        return self.wrap(getattr(self.builder, instruction)(self.value, ir.VectorType(element, self.width)))

    def bits(self) -> Vector:
        return self.convert("bitcast", _INT64 if self.is_double else _INT32)


def select(condition: Vector, chosen: Any, otherwise: Any) -> Vector:
    model = chosen if isinstance(chosen, Vector) else otherwise
    return model.wrap(model.builder.select(condition.value, model.like(chosen).value, model.like(otherwise).value))


def maximum(a: Vector, b: Vector) -> Vector:
    return select((a > b) | a.is_nan() if a.is_float else a > b, a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    return select((a < b) | a.is_nan() if a.is_float else a < b, a, b)


def absolute(x: Vector) -> Vector:
    return x.call("fabs") if x.is_float else select(x < 0, -x, x)


def total(x: Vector, groups: int) -> Vector:
    """The sum of each of `groups` equal runs of lanes, by halves."""
    if (run := x.width // groups) == 1:
        return x
    half = 1 << (run - 1).bit_length() - 1
    low, high = (x.lanes([n for n in range(x.width) if (n % run < half) == first]) for first in (True, False))
    return total(low + high, groups) if 2 * half == run else total(low, groups) + total(high, groups)


def _polynomial(x: Vector, coefficients: Sequence[Any]) -> Vector:
    """By Estrin's scheme, whose chain of dependent operations is short."""
    if len(coefficients) == 1:
        return x.like(coefficients[0])
    pairs = [x.call("fmuladd", high, low) for low, high in zip(coefficients[::2], coefficients[1::2])]
    return _polynomial(x * x, pairs + list(coefficients[2 * len(pairs) :]))


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _mantissa_and_bias(x: Vector) -> tuple[int, int]:
    return (52, 1023) if x.is_double else (23, 127)


def _nearest(x: Vector, factor: float, offset: float = 0) -> tuple[Vector, Vector]:
    """The whole number nearest to `x * factor + offset`, as a float and as an integer."""
    magic = x.like(1.5 * 2.0 ** _mantissa_and_bias(x)[0])
    shifted = x.call("fmuladd", factor, offset) + magic if offset else x.call("fmuladd", factor, magic)
    return shifted - magic, shifted.bits() - magic.bits()


def _power_of_two(n: Vector, like: Vector) -> Vector:
    mantissa, bias = _mantissa_and_bias(like)
    return ((n + bias) << mantissa).convert("bitcast", like.element)


def _split_exp(x: Vector, extra_terms: int = 0) -> tuple[Vector, Vector]:
    """`n` and `p` such that exp(x) is 2**n * (1 + p)."""
    whole, n = _nearest(x, 1 / math.log(2))
    # log 2 in two parts, the first short enough to multiply exactly.
    high, low = (0.6931471803691238, 1.9082149292705877e-10) if x.is_double else (0.693359375, -2.1219444005469057e-4)
    r = whole.call("fmuladd", -low, whole.call("fmuladd", -high, x))
    return n, r * _polynomial(r, [1 / math.factorial(k) for k in range(1, (14 if x.is_double else 7) + extra_terms)])


def exp(x: Vector) -> Vector:
    lowest, highest = (-746.0, 710.0) if x.is_double else (-104.0, 89.0)
    vanishes = x < lowest  # not left to underflow, which is slow on some processors
    n, p = _split_exp(select(vanishes, 0.0, select(x > highest, highest, x)))
    half = n >> 1  # in two steps, so that the result can be denormal or infinite
    scale = _power_of_two(half, x)
    return p.call("fmuladd", scale, scale) * select(vanishes, 0.0, _power_of_two(n - half, x))


def sigmoid(x: Vector) -> Vector:
    # Beside the 1, exp may be rough where it is tiny, so one step will do.
    n, p = _split_exp(_clamp(-x, -80.0, 710.0 if x.is_double else 89.0))
    return 1.0 / p.call("fmuladd", 2.0, 2.0).call("fmuladd", _power_of_two(n - 1, x), 1.0)


def tanh(x: Vector) -> Vector:
    n, p = _split_exp(_clamp(x + x, -40.0, 40.0), extra_terms=1)
    scale = _power_of_two(n, x)
    minus_one = scale.call("fmuladd", p, scale - 1.0)
    return minus_one / (minus_one + 2.0)


def log(x: Vector) -> Vector:
    mantissa, bias = _mantissa_and_bias(x)
    denormal = x < 2.0 ** (1 - bias)
    bits = select(denormal, x * 2.0**mantissa, x).bits()
    n = (bits - x.like(math.sqrt(0.5)).bits()) >> mantissa
    m = (bits - (n << mantissa)).convert("bitcast", x.element)
    s = (m - 1.0) / (m + 1.0)
    exponent = select(denormal, n - mantissa, n).convert("sitofp", x.element)
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(11 if x.is_double else 5)])
    special = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), exponent.call("fmuladd", math.log(2), series), special)


def erf(x: Vector) -> Vector:
    if x.is_double:
        return _each_lane("erf", x)
    # Abramowitz and Stegun 7.1.26, which is as exact as float32.
    t = 1.0 / absolute(x).call("fmuladd", 0.3275911, 1.0)
    series = _polynomial(t, [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (1.0 - series * exp(-(x * x))).call("copysign", x)


def sine(x: Vector, quarter_turns: int) -> Vector:
    """sin, or with one quarter turn cos."""
    name = "cos" if quarter_turns else "sin"
    if x.is_double:
        return _each_lane(name, x)
    wide = x.convert("fpext", _DOUBLE)
    whole, n = _nearest(wide, 1 / math.pi, quarter_turns / 2)
    r = (whole - quarter_turns / 2).call("fmuladd", -math.pi, wide).convert("fptrunc", _FLOAT)
    series = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    near = select((n & 1).equals(1), -series, series)
    builder, huge = x.builder, absolute(x) > 1e6  # there the reduction above loses digits
    result = cgutils.alloca_once_value(builder, near.value)
    with builder.if_then(cgutils.is_not_null(builder, builder.bitcast(huge.value, ir.IntType(x.width))), likely=False):
        builder.store(select(huge, _each_lane(name, x), near).value, result)
    return x.wrap(builder.load(result))


def _each_lane(name: str, *vectors: Vector) -> Vector:
    """The C library's function, in a loop, which compiles faster than one call for each lane."""
    x, builder = vectors[0], vectors[0].builder
    signature = ir.FunctionType(x.element, [x.element] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, name if x.is_double else name + "f")
    slots = [cgutils.alloca_once_value(builder, vector.value) for vector in vectors]
    with cgutils.for_range(builder, _INT64(x.width)) as loop:
        cells = [builder.gep(builder.bitcast(slot, x.element.as_pointer()), [loop.index]) for slot in slots]
        builder.store(builder.call(function, [builder.load(cell) for cell in cells]), cells[0])
    return x.wrap(builder.load(slots[0]))


def power(x: Vector, p: Vector) -> Vector:
    return _each_lane("pow", x, p)

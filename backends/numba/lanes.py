"""What generated kernels import: a Numba type for a vector of features, and the operations on it.

Explicit vectors keep short widths, such as one attention head, in SIMD registers, where LLVM's own loop
vectoriser would give up. A vector of one lane, or a Python number, stands for any width.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from hodsl.backends.numba import vectors
from hodsl.backends.numba.vectors import Vector

float32, float64, int32, int64, boolean = types.float32, types.float64, types.int32, types.int64, types.boolean
uint8 = types.uint8  # flags, since Numba cannot branch on a boolean that it reads through a pointer
inf, nan = math.inf, math.nan

_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LINE = 64
_MOST_LINES = 32  # the hardware follows a longer row by itself


def kernel(function: Callable) -> Any:
    on_disk = not function.__code__.co_filename.startswith("<")
    return numba.cfunc(types.void(CPointer(int64)), cache=on_disk, error_model="numpy")(function)


class Lanes(types.Type):
    def __init__(self, element: types.Type, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"Lanes({element}, {width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.element).get_value_type(), lanes.width))


def _vector(context: Any, builder: Any, value: Any, kind: Any, element: Any, width: int) -> Vector:
    if not isinstance(kind, Lanes):
        scalar = context.cast(builder, value, kind, element)
        value = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, _INT64(0))
    vector = Vector(builder, value)
    return vector if vector.width == width else vector.lanes([0] * width)


def _define(function: Callable, build: Callable[..., Vector], arity: int, result: Any = None) -> Any:
    """Types and lowers `function` for lanes directly, which compiles far faster than an overload."""

    def common(kinds: tuple) -> Lanes:
        lanes = [kind for kind in kinds if isinstance(kind, Lanes)]
        return Lanes(lanes[-1].element, max(kind.width for kind in lanes))

    def infer(*kinds: Any) -> Lanes | None:
        if any(isinstance(kind, Lanes) for kind in kinds):
            return Lanes(result or common(kinds).element, common(kinds).width)
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shape = common(signature.args)
        arguments = zip(values, signature.args)
        return build(
            *(_vector(context, builder, *argument, shape.element, shape.width) for argument in arguments)
        ).value

    typers = {1: lambda a: infer(a), 2: lambda a, b: infer(a, b), 3: lambda a, b, c: infer(a, b, c)}
    type_callable(function)(lambda _: typers[arity])
    for position in range(arity):
        numbers, rest = [types.Number] * position, [types.Any] * (arity - position - 1)
        lower_builtin(function, *numbers, Lanes, *rest)(lower)
    return function


def _function(name: str, build: Callable[..., Vector], arity: int = 1) -> Any:
    def function(*_: Any) -> None:
        raise TypeError(f"{name} runs only within a kernel")

    function.__name__ = function.__qualname__ = name
    return _define(function, build, arity)


for _operator in (operator.add, operator.sub, operator.mul, operator.truediv, operator.and_):
    _define(_operator, _operator, 2)
for _operator, _build in ((operator.eq, Vector.equals), (operator.gt, operator.gt), (operator.le, operator.le)):
    _define(_operator, _build, 2, boolean)
_define(operator.neg, operator.neg, 1)

select = _function("select", vectors.select, 3)
maximum = _function("maximum", vectors.maximum, 2)
minimum = _function("minimum", vectors.minimum, 2)
pow = _function("pow", vectors.power, 2)
abs = _function("abs", vectors.absolute)
sqrt = _function("sqrt", lambda x: x.call("sqrt"))
exp = _function("exp", vectors.exp)
log = _function("log", vectors.log)
sigmoid = _function("sigmoid", vectors.sigmoid)
tanh = _function("tanh", vectors.tanh)
erf = _function("erf", vectors.erf)
sin = _function("sin", lambda x: vectors.sine(x, 0))
cos = _function("cos", lambda x: vectors.sine(x, 1))
multiply_add = _function("multiply_add", lambda a, b, c: a.call("fmuladd", b, c), 3)
detach = _function("detach", lambda x: x)


@intrinsic(prefer_literal=True)
def total(_: Any, lanes: Any, width: Any, groups: Any) -> Any:
    """The sums of equal runs of lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _vector(context, builder, values[0], lanes, lanes.element, width.literal_value)
        return vectors.total(vector, groups.literal_value).value

    return Lanes(lanes.element, groups.literal_value)(lanes, width, groups), lower


def _shuffle(lanes: Any, times: Any, lane_of: Callable[[int], int]) -> Any:
    result = Lanes(lanes.element, lanes.width * times.literal_value)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return Vector(builder, values[0]).lanes([lane_of(n) for n in range(result.width)]).value

    return result(lanes, times), lower


@intrinsic(prefer_literal=True)
def repeat(_: Any, lanes: Any, times: Any) -> Any:
    return _shuffle(lanes, times, lambda n: n // times.literal_value)


@intrinsic(prefer_literal=True)
def tile(_: Any, lanes: Any, times: Any) -> Any:
    return _shuffle(lanes, times, lambda n: n % lanes.width)


@intrinsic
def cast(_: Any, value: Any, dtype: Any) -> Any:
    """A number as lanes, or booleans or integers as a wider type."""
    result = Lanes(dtype.instance_type, getattr(value, "width", 1))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _vector(context, builder, values[0], value, result.element, result.width)
        if not isinstance(value, Lanes):
            return vector.value
        instruction = "sitofp" if value.element != boolean else "zext" if result.element == int64 else "uitofp"
        return vector.convert(instruction, context.get_value_type(result.element)).value

    return result(value, dtype), lower


def _address(context: Any, builder: Any, pointer: Any, values: Any, offset: Any, width: int) -> tuple[Any, int]:
    element = context.get_data_type(pointer.dtype)
    cell = builder.gep(values[0], [context.cast(builder, values[1], offset, int64)], inbounds=True)
    return builder.bitcast(cell, ir.VectorType(element, width).as_pointer()), context.get_abi_sizeof(element)


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, offset: Any, width: Any) -> Any:
    element = boolean if pointer.dtype == uint8 else pointer.dtype

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, alignment = _address(context, builder, pointer, values, offset, width.literal_value)
        vector = Vector(builder, builder.load(address, align=alignment))
        return (vector > 0 if element == boolean else vector).value

    return Lanes(element, width.literal_value)(pointer, offset, width), lower


def _storing(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, int]:
    pointer, offset, width, value = signature.args[:4]
    address, alignment = _address(context, builder, pointer, values, offset, width.literal_value)
    vector = _vector(context, builder, values[3], value, pointer.dtype, width.literal_value)
    return (vector.convert("zext", _BYTE) if pointer.dtype == boolean else vector).value, address, alignment


@intrinsic(prefer_literal=True)
def store(_: Any, pointer: Any, offset: Any, width: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(*_storing(context, builder, signature, values))

    return types.void(pointer, offset, width, value), lower


@intrinsic(prefer_literal=True)
def write(_: Any, pointer: Any, offset: Any, width: Any, value: Any, streaming: Any) -> Any:
    """Stores a result; if `streaming`, whole cache lines go straight to memory. The next `claim` is their fence."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector, address, size = _storing(context, builder, signature, values)
        misfit = builder.and_(
            builder.or_(builder.ptrtoint(address, _INT64), _INT64(size * width.literal_value)), _INT64(_LINE - 1)
        )
        fits = builder.and_(cgutils.is_null(builder, misfit), cgutils.is_not_null(builder, values[4]))
        with builder.if_else(fits) as (direct, cached):
            with direct:
                builder.store(vector, address, _LINE).set_metadata(
                    "nontemporal", builder.module.add_metadata([_INT32(1)])
                )
                # Or LLVM would merge the two stores, and drop the hint.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            with cached:
                builder.store(vector, address, size)

    return types.void(pointer, offset, width, value, streaming), lower


@intrinsic(prefer_literal=True)
def prefetch(_: Any, pointer: Any, offset: Any, width: Any) -> Any:
    """Starts to load a row into the second-level cache, which can wait for far more lines than the first."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, size = _address(context, builder, pointer, values, offset, 1)
        start = builder.bitcast(address, _BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [start.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, width.literal_value * size, _LINE)[:_MOST_LINES]:
            builder.call(function, [builder.gep(start, [_INT64(line)]), _INT32(0), _INT32(2), _INT32(1)])

    return types.void(pointer, offset, width), lower


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    result = CPointer(dtype.instance_type)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(address, dtype), lower


@intrinsic(prefer_literal=True)
def scratch(_: Any, size: Any, dtype: Any) -> Any:
    """A buffer on the stack. It aliases nothing, so LLVM keeps a small one in registers."""
    result = CPointer(dtype.instance_type)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slot = cgutils.alloca_once(builder, ir.ArrayType(context.get_data_type(result.dtype), size.literal_value))
        slot.align = 64
        return builder.bitcast(slot, context.get_value_type(result))

    return result(size, dtype), lower


@intrinsic(prefer_literal=True)
def claim(_: Any, job: Any, counter: Any, amount: Any) -> Any:
    """Adds `amount` to `job[counter]`, and gives what was there: how threads share out the work."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), values[2], "monotonic")

    return int64(job, int64, int64), lower

"""Features in memory, and the loops that walk several of them together a vector at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from hodsl.backends.source import Source
from hodsl.ir.terms import Shape

_VECTOR = 64  # lanes in the widest vector: a few registers' worth
COUNTERS = [f"f{n}" for n in range(16)]


@dataclass(frozen=True)
class View:
    pointer: str
    offsets: tuple[str, ...]
    shape: Shape
    strides: tuple[int, ...]

    @staticmethod
    def dense(pointer: str, offsets: tuple[str, ...], shape: Shape) -> "View":
        return View(pointer, offsets, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def broadcast(self, shape: Shape) -> "View":
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def narrow(self, start: int, width: int) -> "View":
        offsets = self.offsets + ((str(start * self.strides[-1]),) if start else ())
        return replace(self, offsets=offsets, shape=(*self.shape[:-1], width))

    def reshape(self, shape: Shape) -> "View | None":
        """None if that needs a copy."""
        dense = View.dense(self.pointer, self.offsets, self.shape)
        if self.broadcast(self.shape) == dense.broadcast(self.shape):
            return View.dense(self.pointer, self.offsets, shape)
        long = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        if [size for size, _ in long] != [size for size in shape if size != 1]:
            return None
        strides = iter(stride for _, stride in long)
        return replace(self, shape=shape, strides=tuple(0 if size == 1 else next(strides) for size in shape))


def walk(source: Source, shape: Shape, views: Sequence[View], statement: Callable[[list[str], int, bool], str]) -> None:
    """Emits loops over `shape`, with a `statement` for each vector.

    That gets each view's "pointer, offset, lanes", the vector's lanes, and whether the first view has them all.
    """
    if 0 in shape:
        return
    *outer, (size, strides) = _merged_axes(shape, views)
    offsets = [list(view.offsets) for view in views]

    def emit(lanes: int, position: str) -> None:
        places = []
        for view, parts, stride in zip(views, offsets, strides):
            offset = " + ".join(parts + [position] * bool(stride and position)) or "0"
            places.append(f"{view.pointer}, {offset}, {lanes if stride else 1}")
        source.line(statement(places, lanes, bool(strides[0]) or lanes == 1))

    with ExitStack() as loops:
        for counter, (count, steps) in zip(COUNTERS, outer):
            loops.enter_context(source.block(f"for {counter} in range({count}):"))
            for parts, step in zip(offsets, steps):
                parts += [counter if step == 1 else f"{counter} * {step}"] * bool(step)
        whole = size - size % _VECTOR if size > _VECTOR else 0
        if whole:
            counter = COUNTERS[len(outer)]
            with source.block(f"for {counter} in range(0, {whole}, {_VECTOR}):"):
                emit(_VECTOR, counter)
        if size > whole:
            emit(size - whole, str(whole) if whole else "")


def is_one_vector_each(shape: Shape, total: View, views: Sequence[View]) -> bool:
    """Whether `walk` reaches each cell of `total` just once."""
    *outer, (size, strides) = _merged_axes(shape, [total, *views])
    return 0 not in shape and all(steps[0] for _, steps in outer) and (bool(strides[0]) or size <= _VECTOR)


def _merged_axes(shape: Shape, views: Sequence[View]) -> list[tuple[int, list[int]]]:
    """The size of each loop and every view's stride in it. The last has strides of 0 and 1 only."""
    broadcast = [view.broadcast(shape) for view in views]
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        strides = [view.strides[axis] for view in broadcast]
        if axes and size != 1 and axes[-1][1] == [stride * size for stride in strides]:
            axes[-1] = axes[-1][0] * size, strides
        elif size != 1:
            axes.append((size, strides))
    if not axes or max(axes[-1][1]) > 1:
        axes.append((1, [0] * len(views)))
    return axes

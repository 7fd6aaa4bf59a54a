"""Launches a loop's Numba kernel."""

import array
import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hodsl.backends.columns import PADDING
from hodsl.backends.fused import operand_bytes, readable
from hodsl.backends.numba import memory, threads
from hodsl.backends.numba.emit import emit
from hodsl.backends.numba.store import compile_kernel
from hodsl.backends.schedule import is_plain_sum
from hodsl.ir.terms import Loop
from hodsl.tables.frame import Frame

_WORK_FOR_A_THREAD = 1 << 15  # features; less is done sooner than another thread wakes
_CHUNKS_FOR_A_THREAD = 16
_PARTIAL_SUMS = 64  # fixed, so that the number of threads cannot change a sum
_STREAM_FROM = 6 << 20  # bytes of results; more would only push the operands out of the cache


class _Launch(NamedTuple):
    """What a kernel needs on given patterns."""

    rows: int
    useful_threads: int
    streaming: bool
    operand_bytes: list[tuple[int, torch.device]]
    outputs: list[tuple[tuple[int, ...], torch.dtype]]
    addresses: list[int]
    columns: list[Tensor]  # keeps the addresses valid


class NumbaKernel:
    halves: ClassVar[bool] = False

    def __init__(self, loop: Loop) -> None:
        self.loop, self.source = loop, emit(loop)
        self.code = self.source.code
        self.in_parts = is_plain_sum(loop)

    @functools.cached_property
    def address(self) -> int:
        return compile_kernel(self.code, self.source.function).address

    def __call__(self, frame: Frame, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if (launch := frame.memo.get(self)) is None:
            launch = frame.memo[self] = self._prepare(frame)
        rows, useful_threads, streaming, sizes, shapes, addresses, _ = launch
        operands = list(map(readable, operands, sizes))
        outputs = [memory.allocate(shape, dtype) for shape, dtype in shapes]
        count = min(threads.available(), useful_threads)
        job = array.array("q", (rows, rows // (count * _CHUNKS_FOR_A_THREAD) + 1, 0, streaming, 0, 0))
        if self.source.workspace:
            workspace = memory.allocate((count * self.source.workspace,), torch.uint8)
            job[-2] = workspace.data_ptr()
        job.extend([*map(Tensor.data_ptr, operands + outputs), *addresses])
        threads.run(self.address, job.buffer_info()[0], count)
        if self.in_parts:
            return tuple(output.cumsum(0)[-1:].clone() for output in outputs)  # in one order, unlike sum
        return tuple(outputs)

    def _prepare(self, frame: Frame) -> _Launch:
        loop, messages, columns = self.loop, 0, []
        rows = _PARTIAL_SUMS if self.in_parts else frame.pattern(loop.rows.relation).count
        for column in self.source.columns:
            table = column.fetch(frame)
            if column.kind == "length":
                messages += int(table.sum())
            elif column.kind == "starts":
                messages += (count := int(table[-1 - PADDING]))
                if self.in_parts:
                    table = (torch.arange(_PARTIAL_SUMS + 1, device="cpu") * count // _PARTIAL_SUMS).int()
            columns.append(table)
        work = (rows + messages) * max(term.size for term in loop.terms)
        outputs = [((rows, *term.shape), term.dtype) for _, term in loop.outputs]
        return _Launch(
            rows=rows,
            useful_threads=work // _WORK_FOR_A_THREAD or 1,
            streaming=sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs) >= _STREAM_FROM,
            operand_bytes=operand_bytes(loop, frame),
            outputs=outputs,
            addresses=[column.data_ptr() for column in columns],
            columns=columns,
        )

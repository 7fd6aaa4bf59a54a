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
_PARTIAL_SUMS = 64  # at most; the number of threads has no say, so it cannot change a sum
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
        count = 1 if useful_threads == 1 else min(threads.available(), useful_threads)
        job = array.array("q", (rows, rows // (count * _CHUNKS_FOR_A_THREAD) + 1, 0, streaming, 0, 0))
        if self.source.workspace:
            workspace = memory.allocate((count * self.source.workspace,), torch.uint8)
            job[-2] = workspace.data_ptr()
        job.extend([*map(Tensor.data_ptr, operands + outputs), *addresses])
        threads.run(self.address, job.buffer_info()[0], count)
        if self.in_parts and rows > 1:
            return tuple(output.cumsum(0)[-1:].clone() for output in outputs)  # in one order, unlike sum
        return tuple(outputs)

    def _prepare(self, frame: Frame) -> _Launch:
        loop = self.loop
        rows = frame.pattern(loop.rows.relation).count
        columns = [column.fetch(frame) for column in self.source.columns]
        counts = {
            n: int(columns[n][-1 - PADDING]) for n, column in enumerate(self.source.columns) if column.kind == "starts"
        }
        messages = sum(
            int(table.sum()) for table, column in zip(columns, self.source.columns) if column.kind == "length"
        )
        work = (rows + messages + sum(counts.values())) * max(term.size for term in loop.terms)
        if self.in_parts and work >= 2 * _WORK_FOR_A_THREAD:
            rows = min(_PARTIAL_SUMS, work // _WORK_FOR_A_THREAD // 2 * 2)
            for n, count in counts.items():
                columns[n] = torch.tensor(
                    [part * count // rows for part in range(rows + 1)], dtype=torch.int32, device="cpu"
                )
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

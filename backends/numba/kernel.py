"""Launches a loop's Numba kernel."""

import array
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hodsl.backends.numba import threads
from hodsl.backends.numba.emit import emit
from hodsl.backends.numba.store import compile_kernel
from hodsl.backends.schedule import is_plain_sum
from hodsl.ir.terms import Loop
from hodsl.tables.frame import Frame

_WORK_FOR_A_THREAD = 1 << 15  # features; less is done sooner than another thread wakes
_CHUNKS_FOR_A_THREAD = 16
_PARTIAL_SUMS = 64  # fixed, so that the number of threads cannot change a sum


class _Tables(NamedTuple):
    rows: int
    messages: int
    addresses: list[int]
    columns: list[Tensor]  # keeps the addresses valid


class NumbaKernel:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.source = loop, emit(loop)
        self.code = self.source.code
        self.in_parts = is_plain_sum(loop)
        self.width = max(term.size for term in loop.terms)
        self.outputs = [(term.shape, term.dtype) for _, term in loop.outputs]
        self.operands = [(term.shape, term.dtype) for term in loop.operands.values()]
        self.formulas = (loop.rows, *(part for column in self.source.columns for part in column.formulas(loop.rows)))
        self.layout = self.in_parts, *((column.kind, column.messages is None) for column in self.source.columns)

    @functools.cached_property
    def address(self) -> int:
        return compile_kernel(self.code, self.source.function).address

    def tables(self, frame: Frame) -> _Tables:
        rows, messages, columns = frame.pattern(self.loop.rows.relation).count, 0, []
        for column in self.source.columns:
            table = column.fetch(frame, self.loop.rows)
            if column.kind == "starts":
                messages += (count := int(table[-1]))
                if self.in_parts:
                    table = (torch.arange(_PARTIAL_SUMS + 1, device="cpu") * count // _PARTIAL_SUMS).int()
            columns.append(table)
        return _Tables(_PARTIAL_SUMS if self.in_parts else rows, messages, [t.data_ptr() for t in columns], columns)

    def __call__(self, frame: Frame, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tables = frame.table(self.layout, self.formulas, lambda: self.tables(frame))
        rows = tables.rows
        operands = [_readable(tensor, *kind) for tensor, kind in zip(operands, self.operands)]
        outputs = [torch.empty((rows, *shape), dtype=dtype, device="cpu") for shape, dtype in self.outputs]
        count = min(threads.available(), (rows + tables.messages) * self.width // _WORK_FOR_A_THREAD) or 1
        workspace = (
            torch.empty(count * self.source.workspace, dtype=torch.uint8, device="cpu")
            if self.source.workspace
            else None
        )
        header = [
            rows,
            rows // (count * _CHUNKS_FOR_A_THREAD) + 1,
            0,
            0 if workspace is None else workspace.data_ptr(),
            0,
        ]
        job = array.array("q", header + [tensor.data_ptr() for tensor in operands + outputs] + tables.addresses)
        threads.run(self.address, job.buffer_info()[0], count)
        if self.in_parts:
            return tuple(output.cumsum(0)[-1:].clone() for output in outputs)  # in one order, unlike sum
        return tuple(outputs)


def _readable(tensor: Tensor, features: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Kernels check no bounds, so this is the last defence."""
    assert tensor.dtype == dtype and tensor.shape[1:] == features and tensor.is_cpu
    tensor = tensor.resolve_neg().contiguous()
    # An empty tensor still lends its row 0 to guarded reads, and autograd's lazy zeros have no memory.
    return (
        tensor
        if tensor.data_ptr() and len(tensor)
        else torch.zeros((len(tensor) or 1, *features), dtype=dtype, device="cpu")
    )

"""Builds a batch's tables in a loader's worker, and carries them to the main process and on to the device."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import pickle
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hodsl.ir.formulas import GRAPH
from hodsl.tables.axes import Axis, batched_axis, plain_axis, stored_axis
from hodsl.tables.cache import Owner, cached
from hodsl.tables.frame import Frame, Segments
from hodsl.tables.journal import Journal, Request, Role, Scene
from hodsl.tables.limits import TableError
from hodsl.tables.patterns import Grid, Pattern, grid, new_pattern
from hodsl.tensors import Movable

_ALIGNMENT = 64
_CPU = torch.device("cpu")

Entry = tuple[Hashable, list[Owner], Any]  # the arguments of `cached`, and its result


class Parcel(NamedTuple):
    """Cache entries in transit. All their tensors lie in one buffer, which crosses to a process or device at once."""

    entries: bytes
    buffer: Tensor


# A model asks for the same from batch to batch, so neither side pickles it twice.
write_requests = functools.lru_cache(maxsize=64)(pickle.dumps)
_read_requests = functools.lru_cache(maxsize=64)(pickle.loads)


def build_ahead(journals: Iterable[bytes], fields: Mapping[str, Pattern], graphs: int) -> Parcel:
    entries: dict[Hashable, Entry] = {}
    for written in journals:
        with contextlib.suppress(TableError):  # if the model does need this table, it will say where and why
            for key, owners, table in repeat(_read_requests(written), fields, graphs):
                entries[key, *owners] = key, owners, table
    packer = _Packer(stream := io.BytesIO(), fields)
    packer.dump(list(entries.values()))
    return Parcel(stream.getvalue(), packer.buffer())


def repeat(requests: Iterable[Request], fields: Mapping[str, Pattern], graphs: int) -> Iterator[Entry]:
    """Builds for this batch what was asked for on another."""
    found: dict[Role, Any] = dict(fields.items())
    frames: dict[Scene, Frame | None] = {}
    for number, (scene, what, formulas, function, arguments) in enumerate(requests):
        if scene not in frames:
            frames[scene] = _frame(scene, found, graphs)
        if (frame := frames[scene]) is None:
            return
        table = found[number] = frame.table(what, formulas, functools.partial(function, frame, *arguments))
        if isinstance(table, Segments):
            table.complete()
        yield *frame.address(what, formulas), table


def _frame(scene: Scene, found: Mapping[Role, Any], graphs: int) -> Frame | None:
    """None if this batch is unlike the one that was noted: it lacks a field, or axes that were one differ."""
    have = {(name, n): axis for name in found if isinstance(name, str) for n, axis in enumerate(found[name].axes)}
    axes = {GRAPH.domain: batched_axis((1,) * graphs, _CPU)}
    for domain, places in scene.axes:
        if isinstance(places, int):
            axes[domain] = plain_axis(places, _CPU)
        elif all(place in have for place in places) and len(same := {have[place] for place in places}) == 1:
            axes[domain] = same.pop()
        else:
            return None
    patterns = {relation: found[role] for relation, role in scene.patterns}
    frame = Frame(graphs, _CPU, axes, patterns, collections.defaultdict(str), {})
    # Only conditions whose values turned out not to matter are noted.
    frame.snapshots, frame.notes = collections.defaultdict(lambda: None), None
    return frame


class _Packer(pickle.Pickler):
    """Leaves out the device, the batch's own patterns and the tensors' memory, for `_Opener` to supply."""

    def __init__(self, stream: io.BytesIO, fields: Mapping[str, Pattern]) -> None:
        super().__init__(stream)
        self.names = {pattern: name for name, pattern in fields.items()}
        self.tensors: list[tuple[int, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if value is self:
            return ("buffer",)
        if isinstance(value, torch.device):
            return ("device",)
        return ("field", self.names[value]) if isinstance(value, Pattern) and value in self.names else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append((start := self.size, value))
            self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
            return _view, (self, start, value.dtype, value.shape)
        if isinstance(value, Axis):
            return stored_axis, (value.size, value.counts, value.device)
        if isinstance(value, Grid):
            return grid, (value.axes, value.device)
        if isinstance(value, Pattern):
            return new_pattern, (value.coordinates, value.axes, value.ordered)
        return NotImplemented

    def buffer(self) -> Tensor:
        buffer = torch.empty(self.size + _ALIGNMENT, dtype=torch.uint8, device=_CPU)
        for start, tensor in self.tensors:
            _view(buffer, start, tensor.dtype, tensor.shape).copy_(tensor)
        return buffer


def _view(buffer: Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


class _Opener(pickle.Unpickler):
    def __init__(self, parcel: Parcel, fields: Mapping[str, Pattern]) -> None:
        super().__init__(io.BytesIO(parcel.entries))
        self.supplied: dict[Any, Any] = {("field", name): pattern for name, pattern in fields.items()}
        self.supplied |= {("buffer",): parcel.buffer, ("device",): parcel.buffer.device}

    def persistent_load(self, key: Any) -> Any:
        return self.supplied[key]


class Tables(Movable):
    """Lives in a batch. It keeps the tables that came with it in the cache, and notes what the model asks for."""

    def __init__(self, parcel: Parcel, fields: Mapping[str, Pattern], requests: dict[Request, int]) -> None:
        self.parcel, self.fields, self.journal = parcel, fields, Journal(fields, requests)
        with torch.inference_mode(False):
            self.entries: list[Entry] = _Opener(parcel, fields).load()
        for key, owners, table in self.entries:
            cached(key, owners, lambda table=table: table)  # type: ignore[misc]

    def to(self, *args: Any, non_blocking: bool = False, **kwargs: Any) -> Tables:
        buffer = self.parcel.buffer
        if (device := buffer[:0].to(*args, **kwargs).device) == buffer.device:
            return self
        with torch.inference_mode(False):
            parcel = self.parcel._replace(buffer=buffer.to(device, non_blocking=non_blocking and device != _CPU))
        return Tables(
            parcel, {name: pattern.to(device) for name, pattern in self.fields.items()}, self.journal.requests
        )

    def __repr__(self) -> str:
        return f"Tables({len(self.entries)})"

    def __reduce__(self) -> tuple:
        return tuple, ()  # their layout is private to this release, so a batch is saved and copied without them

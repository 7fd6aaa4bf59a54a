"""Notes which tables a model asks for on a batch, in terms that fit any batch, so that workers can build the next.

A note only says what to build. Tables are still found by the patterns that they were built from, so a note that is
wrong or out of date wastes time and cannot change a result.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from hodsl.ir.formulas import GRAPH, Formula, Relation
from hodsl.locks import fork_safe_lock
from hodsl.tables.axes import Axis
from hodsl.tables.patterns import Pattern

Role = str | int  # a pattern is a field of the batch, or the result of an earlier request
Places = tuple[tuple[str, int], ...]  # the fields that have an axis, and where


class Scene(NamedTuple):
    """What a call's patterns and axes are to its batch. An axis that no field has is given by its size."""

    patterns: tuple[tuple[Relation, Role], ...]
    axes: tuple[tuple[int, Places | int], ...]


class Request(NamedTuple):
    """The arguments of `Frame.table`, with `function(frame, *arguments)` to build it."""

    scene: Scene
    what: Hashable
    formulas: tuple[Formula, ...]
    function: Callable[..., Any]
    arguments: tuple


_journals: weakref.WeakValueDictionary[Hashable, Journal] = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


class Journal:
    """For as long as it lives, calls on the graphs of `fields` add to `requests`, which numbers them in order."""

    def __init__(self, fields: Mapping[str, Pattern], requests: dict[Request, int]) -> None:
        self.requests = requests
        self.roles: dict[Hashable, Role] = {pattern.uid: name for name, pattern in fields.items()}
        self.places: dict[Hashable, Places] = {}
        for name, pattern in fields.items():
            for position, axis in enumerate(pattern.axes):
                self.places[axis.uid] = (*self.places.get(axis.uid, ()), (name, position))
                if axis.counts is not None:
                    _journals[axis.uid] = self


class Notes:
    """One call's part of a journal."""

    def __init__(self, journal: Journal, scene: Scene) -> None:
        self.journal, self.scene = journal, scene
        self.repeatable: set[Relation] = {relation for relation, _ in scene.patterns}  # a worker can find these
        self.building = False

    def add(self, what: Hashable, formulas: tuple[Formula, ...], build: functools.partial, table: object) -> None:
        request, requests = Request(self.scene, what, formulas, build.func, build.args[1:]), self.journal.requests
        with _lock:
            number = requests.setdefault(request, len(requests))
        if isinstance(table, Pattern):
            self.journal.roles.setdefault(table.uid, number)


def notes_for(axes: Mapping[int, Axis], patterns: Mapping[Relation, Pattern]) -> Notes | None:
    """None unless the call is on the graphs of a journal, and on no others."""
    journal = next(filter(None, (_journals.get(axis.uid) for axis in axes.values())), None) if _journals else None
    if journal is None:
        return None
    own = {domain: axis for domain, axis in axes.items() if domain != GRAPH.domain}
    if any(axis.counts is not None and axis.uid not in journal.places for axis in own.values()):
        return None
    roles = [(relation, journal.roles.get(pattern.uid)) for relation, pattern in patterns.items()]
    scene = Scene(
        tuple((relation, role) for relation, role in roles if role is not None),
        tuple((domain, journal.places.get(axis.uid, axis.size)) for domain, axis in own.items()),
    )
    return Notes(journal, scene)

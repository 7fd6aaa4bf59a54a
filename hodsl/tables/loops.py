"""The CPU's versions of the functions in search.py, which compiles this text through the kernel cache.

They are serial, so they work in forked workers. They check no bounds, and write to arrays that they are given.
"""

from collections.abc import Callable

import numba
from numba import uint64 as at  # an unsigned index spares Numba the test for a negative one
from numpy import ndarray

_UNEVEN = 16  # how many times longer than the other a list may be, before searching it beats walking it


def _loop(*arguments: str) -> Callable:
    return numba.njit(f"int64({', '.join(arguments)})", nogil=True, cache=not __file__.startswith("<"))


_V = "int64[::1]"


@numba.njit(inline="always")
def _search(values: ndarray, start: int, end: int, wanted: int) -> int:
    """In a sorted run that is not empty, the last position whose value is at most `wanted`, or else the first."""
    length = end - start
    while length > 1:
        half = length >> 1
        start += half * (values[at(start + half)] <= wanted)
        length -= half
    return start


@numba.njit(inline="always")
def _changes(values: ndarray) -> int:
    changes = 0
    for n in range(1, len(values)):
        changes += values[at(n)] != values[at(n - 1)]
    return changes


@_loop(_V, _V)
def count(keys: ndarray, starts: ndarray) -> int:
    """Where each key would start if they were sorted. Returns how often they descend."""
    for key in range(len(starts)):
        starts[key] = 0
    descents = last = total = 0
    for key in keys:
        starts[at(key + 1)] += 1
        descents += key < last
        last = key
    for key in range(len(starts)):
        total += starts[key]
        starts[key] = total
    return descents


@_loop(_V, _V, _V, _V)
def place(keys: ndarray, starts: ndarray, before: ndarray, order: ndarray) -> int:
    """One pass of a counting sort, which keeps the order `before` among equal keys. It uses `starts` up."""
    for n in range(len(keys)):
        row = before[n] if len(before) else n
        key = at(keys[at(row)])
        order[at(starts[key])] = row
        starts[key] += 1
    return 0


@_loop(_V, _V)
def keep_first(keys: ndarray, order: ndarray) -> int:
    """Moves the first row of each key to the front of `order`, which sorts them. Returns how many there are."""
    kept, last = 0, -1
    for row in order:
        order[at(kept)] = row
        kept += keys[at(row)] != last
        last = keys[at(row)]
    return kept


@_loop(_V, _V, _V, _V)
def spread(starts: ndarray, counts: ndarray, runs: ndarray, positions: ndarray) -> int:
    total = 0
    for run in range(len(starts)):
        for position in range(starts[run], starts[run] + counts[run]):
            runs[at(total)], positions[at(total)] = run, position
            total += 1
    return total


@_loop(_V, _V, _V, _V, _V)
def find(starts: ndarray, values: ndarray, parents: ndarray, wanted: ndarray, found: ndarray) -> int:
    for n in range(len(parents)):
        start, end = starts[at(parents[n])], starts[at(parents[n] + 1)]
        found[n] = len(values)
        if start < end:
            position = _search(values, start, end, wanted[n])
            found[n] = position if values[at(position)] == wanted[n] else len(values)
    return 0


@_loop(*[_V] * 10)
def intersect(
    starts_a: ndarray,
    values_a: ndarray,
    parents_a: ndarray,
    starts_b: ndarray,
    values_b: ndarray,
    parents_b: ndarray,
    marks: ndarray,
    runs: ndarray,
    in_a: ndarray,
    in_b: ndarray,
) -> int:
    """Each candidate is written, and kept only if it matches, so the outputs need one entry to spare.

    `marks`, unless it is empty, has room for every value. It holds their positions in one list of a's, which then
    serves all the runs that follow with the same parent.
    """
    if _changes(parents_b) < _changes(parents_a):
        starts_a, values_a, parents_a, starts_b, values_b, parents_b = (
            starts_b, values_b, parents_b, starts_a, values_a, parents_a
        )  # fmt: skip
        in_a, in_b = in_b, in_a
    total, marked = 0, -1
    for run in range(len(parents_a)):
        parent = parents_a[run]
        start_a, end_a = starts_a[at(parent)], starts_a[at(parent + 1)]
        start_b, end_b = starts_b[at(parents_b[run])], starts_b[at(parents_b[run] + 1)]
        length_a, length_b = end_a - start_a, end_b - start_b
        if len(marks) and length_b <= _UNEVEN * length_a and (parent == marked or length_a <= _UNEVEN * length_b):
            if parent != marked:
                marked = parent
                for a in range(start_a, end_a):
                    marks[at(values_a[at(a)])] = a
            for b in range(start_b, end_b):
                a = marks[at(values_b[at(b)])]
                runs[at(total)], in_a[at(total)], in_b[at(total)] = run, a, b
                total += (start_a <= a) & (a < end_a)
        elif length_b <= length_a:
            for b in range(start_b, end_b):
                a = _search(values_a, start_a, end_a, values_b[at(b)])
                runs[at(total)], in_a[at(total)], in_b[at(total)] = run, a, b
                total += values_a[at(a)] == values_b[at(b)]
        else:
            for a in range(start_a, end_a):
                b = _search(values_b, start_b, end_b, values_a[at(a)])
                runs[at(total)], in_a[at(total)], in_b[at(total)] = run, a, b
                total += values_a[at(a)] == values_b[at(b)]
    return total


@_loop(*[_V] * 9, "int64", "int64")
def reach(
    starts: ndarray,
    sources: ndarray,
    parents: ndarray,
    seen: ndarray,
    queue: ndarray,
    places: ndarray,
    i: ndarray,
    j: ndarray,
    distances: ndarray,
    hops: int,
    most: int,
) -> int:
    """A breadth-first search back from each node in turn, so that each source gets its targets in order.

    It advances `places[source]` for each pair, and writes the pair there unless the outputs are empty.
    It gives up once it has found more than `most`. `seen` starts negative, and `queue` has one entry to spare.
    """
    total = 0
    for target in range(len(parents)):
        queue[0] = seen[target] = target
        head, tail, hop = 0, 1, 0
        while head < tail:
            end = tail
            for n in range(head, end):
                node = queue[at(n)]
                place = at(places[at(node)])
                places[at(node)] += 1
                if len(i):
                    i[place], j[place], distances[place] = node, target, hop
                if hop < hops:
                    for edge in range(starts[at(parents[at(node)])], starts[at(parents[at(node)] + 1)]):
                        queue[at(tail)] = source = sources[at(edge)]
                        tail += seen[at(source)] != target
                        seen[at(source)] = target
            head, hop = end, hop + 1
        total += tail
        if total > most:
            break
    return total


@_loop(_V, _V, "int32[::1]")
def narrow(values: ndarray, order: ndarray, column: ndarray) -> int:
    for n in range(len(values)):
        column[n] = max(values[at(order[n] if len(order) else n)], 0)
    for n in range(len(values), len(column)):
        column[n] = 0
    return 0


ALL = {loop.__name__: loop for loop in (count, place, keep_first, spread, find, intersect, reach, narrow)}

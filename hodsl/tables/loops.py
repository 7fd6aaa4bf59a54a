"""The CPU's versions of the functions in search.py, which compiles this text through the kernel cache.

They are serial, so they work in forked workers. They check no bounds, and write to arrays that they are given.
"""

import types
from collections.abc import Callable

import numba
from numba import uint64 as at  # an unsigned index spares Numba the test for a negative one
from numpy import ndarray

_MERGE_UP_TO = 8  # how many times longer than the other a list may be, before searching it beats walking it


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


@_loop(*[_V] * 9)
def intersect(
    starts_a: ndarray,
    values_a: ndarray,
    parents_a: ndarray,
    starts_b: ndarray,
    values_b: ndarray,
    parents_b: ndarray,
    runs: ndarray,
    in_a: ndarray,
    in_b: ndarray,
) -> int:
    """Each candidate is written, and kept only if it matches, so the outputs need one entry to spare."""
    total = 0
    for run in range(len(parents_a)):
        a, end_a = starts_a[at(parents_a[run])], starts_a[at(parents_a[run] + 1)]
        b, end_b = starts_b[at(parents_b[run])], starts_b[at(parents_b[run] + 1)]
        search_a, search_b = end_a - a > _MERGE_UP_TO * (end_b - b), end_b - b > _MERGE_UP_TO * (end_a - a)
        while a < end_a and b < end_b:
            if search_a:
                a = _search(values_a, a, end_a, values_b[at(b)])
            elif search_b:
                b = _search(values_b, b, end_b, values_a[at(a)])
            x, y = values_a[at(a)], values_b[at(b)]
            runs[at(total)], in_a[at(total)], in_b[at(total)] = run, a, b
            total += x == y
            a += (x <= y) | search_b
            b += (y <= x) | search_a
    return total


@_loop(_V, _V, "int32[::1]")
def narrow(values: ndarray, order: ndarray, column: ndarray) -> int:
    for n in range(len(values)):
        column[n] = max(values[at(order[n] if len(order) else n)], 0)
    for n in range(len(values), len(column)):
        column[n] = 0
    return 0


ALL = types.SimpleNamespace(
    count=count, place=place, keep_first=keep_first, spread=spread, find=find, intersect=intersect, narrow=narrow
)

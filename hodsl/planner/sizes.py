"""What the planner knows of a call's sizes. They are rounded, so that similar batches share one plan."""

import math
from typing import NamedTuple


class DomainSize(NamedTuple):
    number: int
    typical: float  # members in a graph: the root mean square, since work grows faster than size
    padded: float  # members in the largest graph
    blocked: bool = True  # its graphs are known, so it can be an axis of a dense block


class Sizes(NamedTuple):
    graphs: float
    domains: tuple[DomainSize, ...]
    densities: tuple[tuple[str, float], ...]  # of each sparse input, the share of its tuples that are stored
    width: float
    backend: str
    device: str = "cpu"  # its type


def rounded(size: float) -> float:
    """To a power of the square root of two."""
    return 2 ** (round(2 * math.log2(size)) / 2) if size > 0 else 0.0

"""The cost model: SymPy formulas in the sizes of the patterns, weighted by what each kind of work takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import sympy

from hodsl.ir import rules
from hodsl.ir.formulas import (
    GRAPH,
    And,
    Exists,
    Formula,
    Given,
    Index,
    Indices,
    Not,
    Or,
    Order,
    Stored,
    conjuncts,
    distinct,
    matrix_sides,
)
from hodsl.ir.logic import definition, opened
from hodsl.ir.rules import Apply, Reduce
from hodsl.planner.products import factors
from hodsl.planner.sizes import Sizes

GRAPHS, WIDTH, MESSAGES = sympy.symbols("b d |T|", positive=True)


class Rates(NamedTuple):
    """Nanoseconds for a unit of each kind of work, forward and backward."""

    message: float  # one operation on one feature of a message
    table: float  # building one message of a table, which layers share
    block: float  # copying one number to or from a dense block
    matmul: float  # one operation within a matrix product
    dense: float  # one masked elementwise operation on a dense block
    step: float  # running a step at all
    masked_step: float


_SCATTER = Rates(message=1.2, table=20, block=3.0, matmul=0.05, dense=2.0, step=100e3, masked_step=400e3)
_FUSED = _SCATTER._replace(message=0.06)


@dataclass(frozen=True)
class Cost:
    flops: sympy.Expr  # the formula that a plan shows
    nanoseconds: float


class CostModel:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.rates = _FUSED if sizes.fused else _SCATTER
        self.domains = {domain.number: domain for domain in sizes.domains}
        self.densities = dict(sizes.densities)
        self.chances: dict[Formula, float] = {}
        padded = sorted({domain.padded for domain in sizes.domains}, reverse=True)
        self.sides = {size: sympy.Symbol(f"n{n or ''}", positive=True) for n, size in enumerate(padded)}
        self.values = {GRAPHS: sizes.graphs, WIDTH: sizes.width} | {side: size for size, side in self.sides.items()}

    def chance(self, formula: Formula) -> float:
        """The share of all tuples that satisfy `formula`, if patterns are independent of each other."""
        if formula not in self.chances:
            self.chances[formula] = self._chance(formula)
        return self.chances[formula]

    def _chance(self, formula: Formula) -> float:
        match formula:
            case And():
                return math.prod(map(self.chance, formula.parts))
            case Or():
                return min(1.0, sum(map(self.chance, formula.parts)))
            case Not():
                return 1 - self.chance(formula.atom)
            case Stored(Given(name)):
                return self.densities[name]
            case Stored():
                return self.chance(definition(formula))
            case Exists():
                hidden, body = opened(formula, ())
                return -math.expm1(-self.chance(body) * self.domains[hidden.domain].typical)
            case Order("==" | "!="):
                equal = 1 / max(self.domains[formula.left.domain].typical, 1)
                return equal if formula.operator == "==" else 1 - equal
        return 0.5

    def count(self, indices: Indices, formula: Formula) -> float:
        sides = (self.domains[index.domain].typical for index in indices if index != GRAPH)
        graphs = self.sizes.graphs if any(not index.shared for index in indices) else 1
        return graphs * math.prod(sides) * self.chance(formula)

    def _block(self, indices: Iterable[Index]) -> sympy.Expr:
        sides = (self.sides[self.domains[index.domain].padded] for index in indices if index != GRAPH)
        return sympy.Mul(GRAPHS, *sides)

    def _cost(self, flops: sympy.Expr, time: sympy.Expr, messages: float = 0) -> Cost:
        values = {symbol: sympy.Float(value) for symbol, value in (self.values | {MESSAGES: messages}).items()}
        return Cost(flops, float(time.xreplace(values)))

    def sparse(self, rows: Indices, needed: Formula, reduction: Reduce) -> Cost:
        formula = rules.needed_messages(needed, reduction.over, reduction.where)
        flops = _operations(reduction) * MESSAGES * WIDTH
        time = self.rates.message * flops + self.rates.table * MESSAGES + self.rates.step
        return self._cost(flops, time, self.count(distinct(rows + reduction.over), formula))

    def masked(self, rows: Indices, reduction: Reduce) -> Cost | None:
        """None if the blocks cannot be laid out, since the graphs of a domain are not known."""
        indices = distinct(rows + reduction.over)
        if not all(index == GRAPH or self.domains[index.domain].blocked for index in indices):
            return None
        flops = _operations(reduction) * self._block(indices) * WIDTH
        parts = [factor.expr.free for factor in factors(reduction.body)]
        sides = matrix_sides(parts + [part.free for part in conjuncts(reduction.where)])
        if sides and reduction.reducer in ("sum", "mean", "count"):
            flops = 2 * self._block(indices) * WIDTH
            copies = sum(self._block(side) for side in (*sides, rows)) * WIDTH
            return self._cost(flops, self.rates.matmul * flops + self.rates.block * copies + self.rates.masked_step)
        return self._cost(flops, self.rates.dense * flops + self.rates.masked_step)


def _operations(reduction: Reduce) -> int:
    return sum(isinstance(node, Apply | Reduce) for node in rules.walk(reduction))

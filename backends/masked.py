"""Emits a loop whose reductions run over dense blocks, with no table of messages."""

import functools
import operator
from typing import Any, NamedTuple

import torch

from hodsl.backends import contraction
from hodsl.backends.scatter import ScatterEmitter
from hodsl.ir.formulas import GRAPH, TRUE, Formula, Indices, Stored, conjuncts, distinct, matrix_sides
from hodsl.ir.logic import join, tuples
from hodsl.ir.terms import Loop, Term, const, factors, reshape
from hodsl.ir.text import formula_text
from hodsl.tables.blocks import block


class _Blocks(NamedTuple):
    indices: Indices  # the axes after the graph's
    shield: str | None  # the mask that keeps unneeded tuples out of gradients


class MaskedEmitter(ScatterEmitter):
    namespace = ScatterEmitter.namespace | {
        "keep": contraction.keep,
        "contract": contraction.contract,
        "reaches": contraction.reaches,
        "block_extreme": contraction.block_extreme,
    }

    def __init__(self, loop: Loop, device: torch.device, repair: contraction.Repair) -> None:
        self.namespace = self.namespace | {"repair": repair}
        super().__init__(loop, device)

    def leading_axes(self, scope: Any) -> int:
        return 1 + len(scope.indices) if scope else 1

    def block(self, at: Stored, indices: Indices) -> str:
        hint = "block_" + "".join(index.name for index in at.indices)
        return self.table(hint, (at, indices), lambda frame: block(frame, at, indices))

    def mask(self, formula: Formula, indices: Indices) -> str:
        return f"{self.block(tuples(distinct(formula.free), formula), indices)}.mask"

    def leaf(self, term: Term, scope: Any) -> str:
        if scope is None:
            return super().leaf(term, scope)
        if term.op == "holds":
            return self.mask(term.data, scope.indices)
        if term.op == "load":
            filled = f"{self.block(term.data.at, scope.indices)}.fill({self.operands[term.data.name]})"
        else:
            filled = f"{self.block(self.loop.rows, scope.indices)}.fill({self.value(term, None)})"
        return f"keep({scope.shield}, {filled})" if scope.shield and term.dtype.is_floating_point else filled

    def masks(self, formulas: list[Formula], indices: Indices) -> str:
        masks = " & ".join(dict.fromkeys(self.mask(formula, indices) for formula in formulas))
        return self.source.assign("mask", f"{masks}  # {' and '.join(map(formula_text, formulas))}")

    def reduction(self, term: Term) -> str:
        rows, where = self.loop.rows, term.messages.where
        over = [index for index in term.messages.table.indices if index not in rows.indices and index != GRAPH]
        indices = (*(index for index in rows.indices if index != GRAPH), *over)
        listed = {index for part in conjuncts(where) if isinstance(part, Stored) for index in part.indices}
        unpadded = [join((index,), TRUE) for index in indices if index not in listed]
        conditions: list[Formula] = [*conjuncts(where), *unpadded]
        body = term.args[0] if term.args else const(1, term.dtype)
        wanted = self.block(rows, indices)
        sides = matrix_sides([factor.free for factor in factors(body)] + [part.free for part in conditions])
        if sides and term.reducer in ("sum", "count"):
            return f"{wanted}.pick({self.matrix_product(body, conditions, sides[0], indices, wanted)})"
        mask = self.masks([rows, *conditions], indices)
        axes = [1 + indices.index(index) for index in over]
        if term.reducer == "count":
            return f"{wanted}.pick({mask}.sum({axes}, keepdim=True))"
        messages = self.value(body, _Blocks(indices, mask))
        if term.reducer == "sum":
            return f"{wanted}.pick(keep({mask}, {messages}).sum({axes}, keepdim=True))"
        if term.reducer == "peak":
            return f'finite_or_zero({wanted}.pick(block_extreme({messages}.detach(), {mask}, {axes}, "amax")))'
        return f'{wanted}.pick(block_extreme({messages}, {mask}, {axes}, "a{term.reducer}"))'

    def matrix_product(
        self, body: Term, conditions: list[Formula], first: frozenset, indices: Indices, wanted: str
    ) -> str:
        def on_side(part: Term | Formula, side: int) -> bool:
            return (set(part.free) - {GRAPH} <= first) == (side == 0)

        parts = [[factor for factor in factors(body) if on_side(factor, side)] for side in (0, 1)]
        masks, blocks = [], []
        for side in (0, 1):
            own = [part for part in conditions if on_side(part, side)]
            spanned = {index for part in own for index in part.free}.union(*(factor.free for factor in parts[side]))
            listed = {index for part in own if isinstance(part, Stored) for index in part.indices}
            own += [join((index,), TRUE) for index in indices if index in spanned - listed]
            masks.append(self.masks(own, indices))
        for side in (0, 1):
            value = functools.reduce(operator.mul, parts[side], const(1, body.dtype))
            value = reshape(value, (1,) * (len(body.shape) - len(value.shape)) + value.shape)
            mask, shield = masks[side], None
            if value.ops - {"load", "reshape", "const"}:
                mask = shield = self.source.assign("mask", f"reaches({mask}, {masks[1 - side]}, {wanted}.mask)")
            filled = self.value(value, _Blocks(indices, shield))
            blocks += [self.source.assign("side", f"keep({mask}, {filled})", numbered=True), mask]
        return f"contract({', '.join(blocks)}, {wanted}.mask, repair)"

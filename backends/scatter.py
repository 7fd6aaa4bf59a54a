"""Emits a loop as PyTorch gather and scatter code, which runs on any device and gets its gradients from autograd."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hodsl.backends import segments
from hodsl.backends.source import Source, load
from hodsl.ir.formulas import Stored
from hodsl.ir.logic import implies
from hodsl.ir.operators import OPERATORS
from hodsl.ir.terms import Loop, Messages, Term
from hodsl.tables.frame import Frame

Fetch = Callable[[Frame], Any]
Scope = Messages | None  # None for the loop's rows


@dataclass(frozen=True)
class TorchLoop:
    code: str
    function: Callable[..., Tensor]
    tables: tuple[Fetch, ...]

    def __call__(self, frame: Frame, *operands: Tensor) -> Tensor:
        return self.function(*operands, *[fetch(frame) for fetch in self.tables])


class ScatterEmitter:
    namespace: dict[str, Any] = {
        "torch": torch,
        "F": F,
        "inf": math.inf,
        "nan": math.nan,
        "cat": segments.cat,
        "segment_csr": segments.segment_csr,
        "segment_extreme": segments.segment_extreme,
        "finite_or_zero": segments.finite_or_zero,
    }

    def __init__(self, loop: Loop, device: torch.device) -> None:
        self.loop = loop
        self.use_csr = device.type in ("cpu", "cuda") and segments.torch_scatter() is not None
        self.source = Source([*self.namespace, "len"])
        self.operands = {name: self.source.name(name) for name in loop.operands}
        self.tables: dict[Hashable, tuple[str, Fetch]] = {}
        self.values: dict[tuple[Term, Hashable], str] = {}

    def emit(self) -> TorchLoop:
        ((name, term),) = self.loop.outputs
        rows = self.loop.rows
        result = self.value(term, None)
        if not term.free and "reduce" not in term.ops:
            count = self.table("rows", rows, lambda frame: frame.pattern(rows.relation).count)
            result = f"{result}.repeat({count}{', 1' * len(term.shape)})"
        function = self.source.name(f"compute_{name}")
        parameters = [*self.operands.values(), *(name for name, _ in self.tables.values())]
        lines = [f"def {function}({', '.join(parameters)}):", *self.source.lines, f"    return {result}"]
        code = "\n".join(lines) + "\n"
        return TorchLoop(code, load(code, function, self.namespace), tuple(fetch for _, fetch in self.tables.values()))

    def table(self, hint: str, key: Hashable, fetch: Fetch) -> str:
        """A parameter of the generated function that the frame supplies."""
        if (hint, key) not in self.tables:
            self.tables[hint, key] = self.source.name(hint), fetch
        return self.tables[hint, key][0]

    def tuples(self, scope: Scope) -> Stored:
        return scope.table if scope else self.loop.rows

    def leading_axes(self, scope: Any) -> int:
        return 1

    def value(self, term: Term, scope: Any) -> str:
        if (term, scope) not in self.values:
            text = self.expression(term, scope)
            self.values[term, scope] = text if text.isidentifier() else self.source.assign("v", text, numbered=True)
        return self.values[term, scope]

    def expression(self, term: Term, scope: Any) -> str:
        leading = self.leading_axes(scope)
        if term.op == "const":
            device = self.table("device", None, lambda frame: frame.device)
            return f"torch.full({(1,) * leading}, {term.data!r}, dtype={term.dtype}, device={device})"
        if term.op in ("load", "holds", "reduce"):
            return self.leaf(term, scope)
        if term.op in OPERATORS:
            return self.operation(term, scope)
        arguments = [self.value(arg, scope) for arg in term.args]
        x, before = arguments[0], term.args[0].shape
        match term.op:
            case "cast":
                return f"{x}.to({term.dtype})"
            case "reshape" if term.shape == (1,) * (len(term.shape) - len(before)) + before:
                return f"{x}[{':, ' * leading}{', '.join(['None'] * (len(term.shape) - len(before)))}]"
            case "reshape":
                return f"{x}.reshape({x}.shape[:{leading}] + {term.shape})"
            case "expand":
                return f"{x}.expand{(-1,) * leading + term.shape}"
            case "total":
                axes = [axis - len(before) for axis, size in enumerate(before) if size != term.shape[axis]]
                return f"{x}.sum({axes}, keepdim=True)"
        assert term.op == "concat"
        return f"cat({', '.join(arguments)})"

    def operation(self, term: Term, scope: Any) -> str:
        operator = OPERATORS[term.op]
        assert operator.torch
        numbers = term.args[1:] if term.op == "select" else term.args
        literal = (operator.infix or term.op == "select") and any(arg.op != "const" for arg in numbers)
        return operator.torch.format(
            *(repr(arg.data) if literal and arg.op == "const" else self.value(arg, scope) for arg in term.args)
        )

    def leaf(self, term: Term, scope: Any) -> str:
        tuples = self.tuples(scope)
        if term.op == "holds":
            return self.table("holds", (tuples, term), lambda frame: frame.flags(tuples, term.data))
        if term.op == "reduce" and scope is None:
            return self.reduction(term)
        if term.op == "reduce":
            return f"{self.value(term, None)}.index_select(0, {self.segments(scope)}.index)"
        name, at = term.data
        if at is tuples or not at.indices:
            return self.operands[name]
        rows = self.table(f"{name}_rows", (tuples, at), lambda frame: frame.gather_rows(tuples, at))
        return f"{self.readable(term, tuples)}.index_select(0, {rows})"

    def readable(self, load: Term, tuples: Stored) -> str:
        """A missing tuple reads row 0 before its guard discards it, so the operand must have one."""
        operand = self.operands[load.data.name]
        if implies(tuples, load.data.at):
            return operand
        return f"({operand} if len({operand}) else F.pad({operand}, {(0, 0) * len(load.shape) + (0, 1)}))"

    def segments(self, messages: Messages) -> str:
        rows = self.loop.rows
        return self.table("to", messages, lambda frame: frame.segments(rows, messages))

    def reduction(self, term: Term) -> str:
        to = self.segments(term.messages)
        if term.reducer == "count":
            return f"{to}.counts.clone()"
        body = self.value(term.args[0], term.messages)
        if not term.args[0].free:
            body = self.source.assign("v", f"{body}.expand(len({to}.index){', -1' * len(term.shape)})", numbered=True)
        if term.reducer == "peak":
            return f'finite_or_zero(segment_extreme({body}.detach(), {to}, "amax"))'
        if term.reducer != "sum":
            return f'segment_extreme({body}, {to}, "a{term.reducer}")'
        if self.use_csr:
            return f"segment_csr({body}, {to})"
        return f"{body}.new_zeros({', '.join([f'{to}.rows', *map(str, term.shape)])}).index_add_(0, {to}.index, {body})"

"""A plan: what each step of a call computes, how, and at what cost."""

import copy
import textwrap
from collections.abc import Sequence
from typing import Any

from torch import nn

from hodsl.errors import one_line
from hodsl.ir import rules
from hodsl.ir.formulas import GRAPH, Given, Join, Relation, Stored, conjuncts
from hodsl.ir.logic import definition
from hodsl.ir.operators import OPERATORS
from hodsl.ir.rules import Define, Invoke, Step
from hodsl.ir.terms import Loop, Term, in_order
from hodsl.ir.text import entry_text, formula_text, step_text
from hodsl.lowering.lower import Signature, Storage
from hodsl.planner.sizes import DomainSize, Sizes
from hodsl.runtime.call import Call
from hodsl.runtime.program import Options, Program
from hodsl.runtime.steps import Ran
from hodsl.tables.frame import Frame

_COLUMNS = ("step", "rule", "tuples", "strategy", "backend", "rows", "flops", "memory")
_WIDEST_RULE = 64

# What a plan without inputs assumes: a batch of molecules.
_TYPICAL_GRAPHS, _TYPICAL_NODES, _TYPICAL_DENSITY, _TYPICAL_WIDTH = 128, 24, 0.15, 64


class Plan:
    """`str(plan)` is a table, `plan.to_dict()` the same as data, and `plan.code` the Python that runs."""

    def __init__(self, description: dict[str, Any], code: str) -> None:
        self._description, self.code = description, code

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._description)

    def __str__(self) -> str:
        plan = self._description
        lines = [*plan["rules"], "", f"backend  {plan['backend']} ({plan['why_backend']})"]
        for n, table in enumerate(plan["tables"]):
            size = ""
            if table["rows"] is not None:
                size = f"   {table['rows']:,} {table['holds']}   {_amount(table['memory'], 'B')}   "
                size += "cached" if table["cached"] else "built"
            lines.append(f"{'' if n else 'tables':9}{table['name']} = {table['join']}{size}")
        cells = [_COLUMNS, *map(_cells, plan["steps"])]
        widths = [max(len(line) for cell in column for line in cell.split("\n")) for column in zip(*cells)]
        for row, step in zip(cells, [None, *plan["steps"]]):
            rule, *more = row[1].split("\n")
            lines.append("  ".join(cell.ljust(width) for cell, width in zip((row[0], rule, *row[2:]), widths)).rstrip())
            notes = (
                [f"over {', '.join(step['tables'])}"] * bool(step["tables"]) + [step["why"]]
                if step and step["why"]
                else []
            )
            lines += [" " * (widths[0] + 2) + line for line in (*more, *(["; ".join(notes)] if notes else []))]
        return "\n".join(lines)

    __repr__ = __str__


def _cells(step: dict[str, Any]) -> tuple[str, ...]:
    rule = "\n".join(textwrap.wrap(step["rule"], _WIDEST_RULE, subsequent_indent="    ", break_long_words=False))
    rows = "-" if step["rows"] is None else f"{step['rows']:,}"
    amounts = _amount(step["flops"], ""), _amount(step["memory"], "B")
    return str(step["step"]), rule, step["tuples"], step["strategy"], step["backend"], rows, *amounts


def _amount(number: int | None, unit: str) -> str:
    if number is None:
        return "-"
    power = min((len(str(number)) - 1) // 3, 4)
    return f"{number / 1000**power:.{1 if power else 0}f} {' kMGT'[power].strip()}{unit}".strip()


class _Tables:
    """Names the relations that a plan mentions, and describes those that have to be joined."""

    def __init__(self, frame: Frame | None) -> None:
        self.frame = frame
        self.names: dict[Relation, str] = {}
        self.described: list[dict[str, Any]] = []

    def name(self, relation: Relation) -> str:
        if isinstance(relation, Given):
            return relation.name
        letters = iter("ijklmnopqrstuvwxyzabcdefgh" * len(relation.indices))
        return self.add(
            Stored(relation, tuple(i if i == GRAPH else i._replace(name=next(letters)) for i in relation.indices))
        )

    def add(self, rows: Stored, holds: str = "tuples") -> str:
        relation = rows.relation
        if isinstance(relation, Given):
            return relation.name
        if not conjuncts(relation.formula):
            return "all"
        if relation not in self.names:
            parts = [formula_text(part, self.name, nested=True) for part in conjuncts(definition(rows))]
            name = self.names[relation] = f"T{len(self.names)}"
            self.described.append(
                {"name": entry_text(name, rows.indices), "join": " ⋈ ".join(parts), "holds": holds}
                | self.size(relation)
            )
        return self.names[relation]

    def size(self, relation: Join) -> dict[str, Any]:
        pattern = self.frame.patterns.get(relation) if self.frame else None
        if self.frame is None or pattern is None:
            return {"rows": None, "memory": None, "cached": None}
        return {
            "rows": pattern.count,
            "memory": pattern.count * len(pattern.axes) * 8,
            "cached": relation not in self.frame.built,
        }


def _describe(program: Program, steps: Sequence[Step], backend: str, why: str, frame: Frame | None) -> dict[str, Any]:
    tables, described = _Tables(frame), []
    for number, step in enumerate(steps, start=1):
        tuples, messages = tables.add(step.rows), []
        strategy, reason = (step.strategy, step.reason) if isinstance(step, Define) else ("sparse", "")
        if isinstance(step, Define) and strategy == "sparse":
            messages = [rules.message_table(step.rows, reduction) for reduction in rules.outer_reductions(step.value)]
        elif isinstance(step, Invoke) and step.messages:
            messages = [step.messages]
        used = list(dict.fromkeys(tables.add(table, "messages") for table in messages))
        described.append(
            {
                "step": number,
                "line": step.span.line,
                "rule": step_text(step, tables.name),
                "tuples": tuples,
                "strategy": strategy,
                "why": reason,
                "backend": backend if isinstance(step, Define) and strategy == "sparse" else "scatter",
                "tables": used,
                **dict.fromkeys(("rows", "features", "flops", "memory")),
            }
        )
    return {
        "rules": [one_line(statement.span.text) for statement in program.names.program.statements],
        "backend": backend,
        "why_backend": why,
        "tables": tables.described,
        "steps": described,
    }


def measured_plan(call: Call, trace: Sequence[Ran]) -> Plan:
    setting = call.setting
    description = _describe(call.program, setting.driver.steps, setting.backend, setting.why_backend, call.frame)
    code = [setting.driver.code]
    for step, ran in zip(description["steps"], trace):
        step |= {"rows": ran.result.shape[0], "features": list(ran.result.shape[1:]), "memory": ran.result.nbytes}
        if ran.variant:
            step["flops"] = _flops(ran.variant.loop, call.frame, step["strategy"] == "masked")
            forward, *backward = ran.variant.code()
            code.append(f"# step_{step['step']} runs this:\n{forward}")
            code += [f"# for the gradients of step_{step['step']}:\n{kernel}" for kernel in backward]
        elif isinstance(ran.function, nn.Module):
            weights = sum(layer.weight.numel() for layer in ran.function.modules() if isinstance(layer, nn.Linear))
            step["flops"] = 2 * weights * ran.result.shape[0] if weights else None
    return Plan(description, "\n\n".join(code))


def _flops(loop: Loop, frame: Frame, masked: bool) -> int:
    def per_tuple(*roots: Term) -> int:
        terms = in_order(roots, enter=lambda term: term.op != "reduce")
        return sum(term.args[0].size if term.op == "total" else term.size * (term.op in OPERATORS) for term in terms)

    flops = frame.pattern(loop.rows.relation).count * per_tuple(*dict(loop.outputs).values())
    for term in loop.terms:
        if term.op == "reduce" and term.args:
            table = term.messages.table
            count = frame.graphs if masked else frame.pattern(table.relation).count
            for index in table.indices if masked else ():
                count *= frame.axes[index.domain].largest
            flops += count * (per_tuple(*term.args) + term.size)
    return flops


def symbolic_plan(program: Program, options: Options) -> Plan:
    """Takes inputs with several indices as sparse, and the others as plain."""
    operands = program.names.operands
    sparse = [tensor.written for tensor in operands if tensor.origin == "input" and len(tensor.domains) > 1]
    signature = Signature(tuple((name, Storage(name)) for name in sparse), options.bindings)
    backend, why = ("numba", "on a CPU") if options.backend == "auto" else (options.backend, "forced")
    domains = {domain for tensor in operands for domain in tensor.domains}
    sizes = Sizes(
        _TYPICAL_GRAPHS,
        tuple(DomainSize(domain, _TYPICAL_NODES, _TYPICAL_NODES) for domain in sorted(domains)),
        tuple((name, _TYPICAL_DENSITY) for name in sparse),
        options.width or _TYPICAL_WIDTH,
        backend != "scatter",
    )
    _, driver = program.planned(signature, sizes, options.strategy, backend)
    why += "; no inputs were given, so the choices are those for a batch of small sparse graphs"
    return Plan(_describe(program, driver.steps, backend, why, None), driver.code)

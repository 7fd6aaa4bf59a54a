"""A plan as text."""

import textwrap
from collections.abc import Sequence

from hodsl.plan import words
from hodsl.plan.words import Data

_WIDEST_RULE = 56
_LABEL = 10


def text(plan: Data) -> str:
    inputs = [(tensor["entry"], words.input_summary(tensor)) for tensor in plan["inputs"]]
    tables = [(f"{table['entry']} = {table['join']}", words.table_summary(table)) for table in plan["tables"]]
    heading = [
        *_labelled("inputs", [words.NO_INPUTS] if plan["graphs"] is None else _aligned(inputs)),
        *_labelled("tables", _aligned(tables)),
        *_labelled("rewrites", plan["rewrites"]),
        *_labelled("backend", [words.backend_summary(plan)]),
    ]
    parts = (plan["rules"], heading, _steps(plan), words.legend(plan))
    return "\n\n".join("\n".join(line.rstrip() for line in part) for part in parts if part)


def code(plan: Data) -> str:
    parts = [plan["code"]]
    for step in plan["steps"]:
        parts += [f"# step_{step['step']} runs this:\n{step['code']}"] if step["code"] else []
        parts += [f"# for the gradients of step_{step['step']}:\n{kernel}" for kernel in step["gradient_code"]]
    return "\n\n".join(parts)


def _labelled(label: str, lines: Sequence[str]) -> list[str]:
    return [("" if n else label).ljust(_LABEL) + line for n, line in enumerate(lines)]


def _aligned(pairs: Sequence[tuple[str, str]]) -> list[str]:
    width = max((len(left) for left, _ in pairs if len(left) <= _WIDEST_RULE), default=0)
    return [f"{left.ljust(width)}   {right}" for left, right in pairs]


def _steps(plan: Data) -> list[str]:
    if not plan["steps"]:
        return ["no steps: there is nothing to compute but the tuples"]
    columns = ["step", "rule", *words.columns(plan)]
    rows: list[tuple[dict[str, str], list[str]]] = [({column: column for column in columns}, [])]
    for step in plan["steps"]:
        rule, *more = textwrap.wrap(step["rule"], _WIDEST_RULE, subsequent_indent="    ", break_long_words=False)
        below = more + [f"  {remark}" for remark in words.remarks(step)]
        rows.append(({"step": str(step["step"]), "rule": rule} | words.cells(step), below))
    if words.has_totals(plan):
        rows.append(({"step": "", "rule": "total"} | words.totals(plan), []))
    widths = {column: max(len(cells[column]) for cells, _ in rows) for column in columns}
    lines = []
    for cells, below in rows:
        lines.append(
            "  ".join(f"{cells[name]:{'>' if name in words.FIGURES else '<'}{widths[name]}}" for name in columns)
        )
        lines += [" " * (widths["step"] + 2) + line for line in below]
    return lines

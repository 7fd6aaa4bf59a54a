"""The wording and the figures that a plan's text and its page share."""

import re
from typing import Any

Data = dict[str, Any]

NO_INPUTS = "none were given, so the choices are those for a batch of small sparse graphs"
CHOICES = ("tuples", "strategy", "backend")
FIGURES = ("rows", "flops", "memory", "forward", "backward")  # the columns that hold numbers

_SYMBOLS = {
    r"\bb\b": "b graphs",
    r"\bn(?!\d)(?![a-z])": "n nodes in the largest",
    r"\bn\d": "n1, n2 the same for smaller domains",
    r"\bd\b": "d features",
    r"\|T\|": "|T| messages",
}


def amount(number: int | None, unit: str = "") -> str:
    if number is None:
        return "-"
    power = min((len(str(number)) - 1) // 3, 4)
    return f"{number / 1000**power:.{1 if power else 0}f} {' kMGT'[power].strip()}{unit}".strip()


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:,.2f} ms"


def counted(number: int, plural: str) -> str:
    return f"{number:,} {plural[:-1] if number == 1 else plural}"


def _is_profiled(plan: Data) -> bool:
    return any(step["forward_seconds"] is not None for step in plan["steps"])


def shape(part: Data) -> str:
    """Of a step's result or an input: its rows, then its features."""
    return (
        "-" if part["rows"] is None else " × ".join(f"{size:,}" for size in [part["rows"], *(part["features"] or ())])
    )


def input_summary(tensor: Data) -> str:
    words = [tensor["storage"]]
    if tensor["rows"] is not None and "[" not in tensor["entry"]:
        words.append(f"shape {tensor['features']}")
    elif tensor["rows"] is not None:
        words.append(counted(tensor["rows"], "tuples"))
        features = tensor["features"]
        words.append("no values" if features is None else f"features {features}" if features else "a number each")
    if tensor["tuples"] not in ("all", tensor["name"]):
        words.append(f"the same tuples as {tensor['tuples']}")
    return ", ".join(words)


def table_summary(table: Data) -> str:
    if table["rows"] is None:
        return ""
    state = "cached" if table["cached"] else "just built"
    return f"{counted(table['rows'], table['holds'])}, {amount(table['memory'], 'B')}, {state}"


def backend_summary(plan: Data) -> str:
    batch = f", for a batch of {plan['graphs']:,} graphs" if (plan["graphs"] or 0) > 1 else ""
    return f"{plan['backend']} ({plan['why_backend']}){batch}"


def columns(plan: Data) -> list[str]:
    """Those that follow a step's number and rule."""
    figures = () if plan["graphs"] is None else FIGURES if _is_profiled(plan) else FIGURES[:3]
    return [*CHOICES, *figures]


def cells(step: Data) -> dict[str, str]:
    return {
        "tuples": step["tuples"],
        "strategy": step["strategy"] if step["kind"] == "reduction" else "-",
        "backend": "torch" if step["kind"] == "call" else step["backend"],
        "rows": shape(step),
        **_costs(step),
    }


def has_totals(plan: Data) -> bool:
    return plan["graphs"] is not None and len(plan["steps"]) > 1


def totals(plan: Data) -> dict[str, str]:
    sums = {}
    for key in ("flops", "memory", "forward_seconds", "backward_seconds"):
        known = [step[key] for step in plan["steps"] if step[key] is not None]
        sums[key] = sum(known) if known else None
    return dict.fromkeys(columns(plan), "") | _costs(sums)


def _costs(step: Data) -> dict[str, str]:
    return {
        "flops": amount(step["flops"]),
        "memory": amount(step["memory"], "B"),
        "forward": duration(step["forward_seconds"]),
        "backward": duration(step["backward_seconds"]),
    }


def remarks(step: Data) -> list[str]:
    """The lines under a step: where its messages come from, why it has its strategy, and its notes."""
    parts = [step["why"]] if step["why"] else []
    if step["tables"]:
        messages = "messages" if step["messages"] is None else counted(step["messages"], "messages")
        parts.insert(0, f"{messages} from {', '.join('all tuples' if t == 'all' else t for t in step['tables'])}")
    return ["; ".join(parts), *step["notes"]] if parts else step["notes"]


def legend(plan: Data) -> list[str]:
    """Explains the symbols that this plan uses."""
    reasons = " ".join(step["why"] for step in plan["steps"])
    symbols = [meaning for symbol, meaning in _SYMBOLS.items() if re.search(symbol, reasons, re.ASCII)]
    formulas = " ".join([*(step["rule"] for step in plan["steps"]), *(table["join"] for table in plan["tables"])])
    lines = [f"in costs: {', '.join(symbols)}"] if symbols else []
    return lines + ["any_k(...) holds if some k makes it hold"] * bool(re.search(r"\bany_\S+?\(", formulas))

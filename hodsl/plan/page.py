"""A plan as a piece of HTML that needs no script, font or network. It takes its colours from the page around it."""

from collections.abc import Iterable
from html import escape

from hodsl.plan import words
from hodsl.plan.diagram import COLOURS, diagram
from hodsl.plan.words import Data

_KINDS = {"input": "input", "table": "index table", "call": "bound function", "reduction": "reduction", "map": "map"}

# A notebook styles tables and code too, hence the resets. Each & stands for the plan's own class.
_STYLE = """
& {font: 13px/1.45 system-ui, sans-serif; text-align: left}
& pre, & code {font: 12px/1.5 ui-monospace, Menlo, Consolas, monospace; color: inherit; background: none; padding: 0}
& pre {background: #8882; border-radius: 5px; padding: 8px 10px; margin: 4px 0 8px; overflow-x: auto; white-space: pre}
& pre.rules {font-size: 13px; white-space: pre-wrap; margin: 0 0 12px}
& .panes {display: flex; flex-wrap: wrap; gap: 12px 28px; align-items: flex-start}
& .flow {flex: 0 1 auto; max-width: 100%; overflow-x: auto}
& .flow svg {display: block; max-width: none; margin: 0 auto}
& .key {font-size: 11px; width: 0; min-width: max(100%, 230px); margin-top: 8px; text-align: center}
& .key span {white-space: nowrap; margin: 0 4px}
& .facts {flex: 1 1 560px; min-width: 0; overflow-x: auto}
& table {border-collapse: collapse; table-layout: auto; border: 0; margin: 0 0 12px; font: inherit; color: inherit}
& table tbody tr:nth-child(n), & table tbody tr:hover {background: none}
& table th, & table td {border: 0; padding: 1px 12px 1px 0; text-align: left; vertical-align: baseline; max-width: none}
& table th {font-weight: 600; white-space: nowrap}
& table.steps {width: 100%}
& table.steps th:first-child {width: 1px}
& table tr.step > * {border-top: 1px solid #8885; padding-top: 5px}
& table td.below {padding-bottom: 5px; max-width: 0}
& table .figure {text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums}
& .bar {height: 3px; margin-left: auto; border-radius: 2px; background: #e0643d}
& .number {display: inline-block; min-width: 20px; border-radius: 4px; text-align: center; font-weight: 600}
& .quiet {opacity: .75; font-size: 12px}
& summary {cursor: pointer; display: list-item; opacity: .75; font-size: 12px}
""".replace("&", "div.hodsl-plan")

_BARS = {"flops": "flops", "memory": "memory", "forward": "forward_seconds", "backward": "backward_seconds"}


def page(plan: Data) -> str:
    rules = escape("\n".join(plan["rules"]))
    facts = [_heading(plan), _steps(plan), _code("the function that calls the steps", plan["code"])]
    html = (
        f'<div class="hodsl-plan"><style>{_STYLE}</style><pre class="rules">{rules}</pre><div class="panes">'
        f'<div class="flow">{diagram(plan)}{_key(plan)}</div>'
        f'<div class="facts">{"".join(facts)}{_quiet(words.legend(plan))}</div></div></div>'
    )
    return html.encode("ascii", "xmlcharrefreplace").decode()  # right in a file too, which declares no encoding


def _quiet(lines: Iterable[str]) -> str:
    return "".join(f'<div class="quiet">{escape(line)}</div>' for line in lines)


def _code(summary: str, *listings: str) -> str:
    listed = "".join(f"<pre>{escape(listing.strip())}</pre>" for listing in listings)
    return f"<details><summary>{escape(summary)}</summary>{listed}</details>"


def _key(plan: Data) -> str:
    kinds = {"input", *(step["kind"] for step in plan["steps"]), *("table" for _ in plan["tables"])}
    marks = [("■", COLOURS[kind], name) for kind, name in _KINDS.items() if kind in kinds]
    marks += [("──", "inherit", "features"), ("╌╌", COLOURS["table"], "tuples only")]
    items = (f'<span><b style="color:{colour}">{mark}</b> {name}</span>' for mark, colour, name in marks)
    return f'<div class="key">{" ".join(items)}</div>'


def _heading(plan: Data) -> str:
    def line(code: str, remark: str) -> str:
        return f'<code>{escape(code)}</code>&emsp;<span class="quiet">{escape(remark)}</span>'

    inputs = [line(tensor["entry"], words.input_summary(tensor)) for tensor in plan["inputs"]]
    sections = {
        "inputs": [words.NO_INPUTS] if plan["graphs"] is None else inputs,
        "tables": [line(f"{table['entry']} = {table['join']}", words.table_summary(table)) for table in plan["tables"]],
        "rewrites": list(map(escape, plan["rewrites"])),
        "backend": [escape(words.backend_summary(plan))],
    }
    rows = (f"<tr><th>{label}</th><td>{'<br>'.join(lines)}</td></tr>" for label, lines in sections.items() if lines)
    return f"<table>{''.join(rows)}</table>"


def _steps(plan: Data) -> str:
    columns = [name for name in words.columns(plan) if name in words.FIGURES]
    largest = {key: max((step[key] or 0 for step in plan["steps"]), default=0) for key in _BARS.values()}
    rows = [f"<tr><th>step</th><th>rule</th>{''.join(_cell('th', name, name) for name in columns)}</tr>"]
    for step in plan["steps"]:
        cells = words.cells(step)
        shares = {name: step[key] / largest[key] for name, key in _BARS.items() if step[key] and len(plan["steps"]) > 1}
        number = f'<span class="number" style="background:{COLOURS[step["kind"]]}44">{step["step"]}</span>'
        rows.append(
            f'<tr class="step"><td>{number}</td><td><code>{escape(step["rule"])}</code></td>'
            f"{''.join(_cell('td', name, cells[name], shares.get(name)) for name in columns)}</tr>"
        )
        listings = [step["code"], *(f"# for the gradients\n{kernel}" for kernel in step["gradient_code"])]
        how = [f"{name} <b>{escape(cells[name])}</b>" for name in words.CHOICES if cells[name] != "-"]
        below = f'<div class="quiet">{"&emsp;".join(how)}</div>{_quiet(words.remarks(step))}'
        below += _code("code", *listings) if step["code"] else ""
        rows.append(f'<tr><td></td><td class="below" colspan="{len(columns) + 1}">{below}</td></tr>')
    if words.has_totals(plan):
        totals = words.totals(plan)
        sums = "".join(_cell("th", name, totals[name]) for name in columns)
        rows.append(f'<tr class="step"><td></td><th>total</th>{sums}</tr>')
    return f'<table class="steps">{"".join(rows)}</table>' if plan["steps"] else ""


def _cell(tag: str, column: str, text: str, share: float | None = None) -> str:
    """`share` is of the column's largest figure."""
    figure = ' class="figure"' if column in words.FIGURES else ""
    bar = "" if share is None else f'<div class="bar" style="width:{max(share, 0.02):.0%}"></div>'
    return f"<{tag}{figure}>{escape(text)}{bar}</{tag}>"

"""Any text gives a result or a HodslError. `python -m tests.test_fuzz FIRST LAST` runs a longer campaign."""

import collections
import random
import re
import sys

import torch

from hodsl import HodslError
from hodsl.grammar.syntax import KEYWORDS, REDUCERS
from tests.small import rule, sparse

BINDINGS = {
    "f": lambda *rows: rows[0] * 2,
    "phi": lambda rows, index, dim_size: rows.new_zeros(dim_size, *rows.shape[1:]).index_add(0, index, rows),
    "c": 2,
    "W": torch.ones(3),
}
INPUTS = {
    "A": sparse([(0, 1), (1, 2), (2, 2)]),
    "X": sparse({(1, 0): 1.0, (0, 1): -2.0, (2, 2): 0.0}),
    "M": sparse({(0, 1): True, (1, 1): False}),
    "P": torch.arange(9).view(3, 3),
    "T": sparse({(0, 1, 2): 1.0, (1, 1, 0): 2.0}, (3, 3, 3)),
    "x": torch.ones(3, 2),
    "m": torch.tensor([1, 0, 2]),
    "g": torch.ones(1),
}
ORDERS = {"A": 2, "X": 2, "M": 2, "P": 2, "T": 3, "x": 1, "m": 1, "g": 0, "W": 1}
NUMBERS = ["0", "1", "2", "0.5", "1e999", "9223372036854775807", "c"]
PIECES = [
    *"()[]{},;=+-*/<>#_.:'\\$^ijk \t\n\r\0\ufeff∑×²α\U0001f600\ud800\u0301ｉ",
    *("**", "==", "!=", "sum_", "max_k", "softmax_j", "reduce_k", "sum_{", "\\sum_", "0x", "1e", "X[i,j]"),
    *(f" {keyword} " for keyword in KEYWORDS),
    *NUMBERS,
    *BINDINGS,
]


class Writer:
    """Writes programs that follow the grammar, with no care for their meaning."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.orders = self.random.choice, dict(ORDERS)

    def entry(self, scope):
        name = self.pick([name for name, order in self.orders.items() if scope or not order])
        indices = [self.pick(scope) for _ in range(self.orders[name])]
        if indices and self.random.random() < 0.7:
            indices = (scope[::-1] + indices)[: len(indices)]
        return f"{name}[{','.join(indices)}]"

    def condition(self, scope, depth):
        def side():
            return self.pick([self.entry(scope), self.pick(scope or NUMBERS), self.pick(NUMBERS + ["W"])])

        match self.random.randrange(7 if depth else 4):
            case 0 | 1 | 2:
                return self.entry(scope)
            case 3:
                return f"{side()} {self.pick(['==', '!=', '<', '>='])} {side()}"
            case 4:
                return f"not {self.condition(scope, depth - 1)}"
        return f"({self.condition(scope, depth - 1)} {self.pick(['and', 'or'])} {self.condition(scope, depth - 1)})"

    def expression(self, scope, depth):
        def inner(*more):
            return self.expression([*scope, *more], self.random.randrange(depth))

        index = self.pick("klj")
        match self.random.randrange(12) if depth else 0:
            case 0:
                return self.entry(scope) if self.random.random() < 0.85 else self.pick(NUMBERS + ["W"])
            case 1 | 2 | 3:
                return f"{inner()} {self.pick(['+', '-', '*', '*', '/', '**', '* -'])} {inner()}"
            case 4:
                return f"({inner()} if {self.condition(scope, 1)}{self.pick(['', f' else {inner()}'])})"
            case 5:
                return f"{self.pick(['', 'f', 'relu', 'norm', 'flatten'])}({inner()})"
            case 6:
                return f"{self.pick(['f', 'cat', 'dot', 'heads', 'maximum', 'leaky_relu'])}({inner()}, {inner()})"
            case 7:
                return f"softmax_{self.pick(scope or [index])}({inner()})"
            case 8:
                return f"reduce_{index}(phi, {inner(index)})"
            case 9:
                return f"{self.pick(REDUCERS)}_{{{index},n}} {inner(index, 'n')}"
        body = inner(index) + self.pick(["", f" if {self.condition([*scope, index], 1)}"])
        return f"{self.pick(['sum', self.pick(REDUCERS)])}_{index}({body})"

    def program(self):
        lines = []
        for _ in range(self.pick([1, 1, 1, 2, 3])):
            name, scope = self.pick("hHX"), list("ijk"[: self.pick([0, 1, 1, 2, 2, 3])])
            on = self.pick(["", "", " on all", f" on {self.condition(scope, 1)}"])
            lines.append(f"{name}[{','.join(scope)}] = {self.expression(scope, self.random.randrange(5))}{on}")
            self.orders[name] = len(scope)
        return self.pick(["\n", "; ", "\r\n\t"]).join(lines + self.pick([[], [], [], [f"return {name}, X"]]))

    def text(self):
        """A program as it is, or with a few slips of the hand."""
        words = re.findall(r"\w+|\W", self.program())
        for _ in range(self.pick([0, 0, 0, 1, 1, 2, 10])):
            start = self.random.randrange(len(words) + 1)
            words[start : start + self.pick([0, 1, 1, 3])] = self.pick([[], [self.pick(PIECES)], words[start:][:4] * 2])
        return "".join(words)


def outcome(text, seed=0):
    stage = "refused when compiling"
    try:
        layer = rule(text, strategy=("auto", "sparse", "masked")[seed % 3], **BINDINGS)
        stage = "refused at the call"
        layer({name: INPUTS.get(name, INPUTS["X"]) for name in layer.inputs})
    except HodslError:
        return stage
    except Exception as error:
        error.add_note(f"seed {seed}: {text!r}")
        raise
    return "ran"


def test_seeded_texts_run_or_are_refused():
    counts = collections.Counter(outcome(Writer(seed).text(), seed) for seed in range(1000))
    assert len(counts) == 3 and counts["ran"] > 100


if __name__ == "__main__":
    print(collections.Counter(outcome(Writer(seed).text(), seed) for seed in range(*map(int, sys.argv[1:]))))

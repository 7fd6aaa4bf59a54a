"""Hypothesis strategies for well-formed programs, their bindings, and small graphs to run them on."""

import itertools
import math
import re
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

SCALAR, SINGLE, VECTOR, WIDE, MATRIX = (), (1,), (2,), (4,), (2, 2)

# The index names of each domain: nodes, edges, and the relations that all graphs share.
INDICES = {"n": "ijkl", "e": "ef", "r": "r"}
DOMAINS = {index: domain for domain, names in INDICES.items() for index in names}
RELATIONS = 3


@dataclass(frozen=True)
class Operand:
    domains: str
    features: tuple = SCALAR
    holds: str = "floats"  # or "positives", "labels", "booleans", "nothing", "results"
    plain: bool = False


INPUTS = {
    "X": Operand("nn", VECTOR),
    "Y": Operand("nn", VECTOR),
    "E": Operand("nn", VECTOR),
    "A": Operand("nn", holds="nothing"),
    "V": Operand("nn"),
    "W": Operand("nn", holds="positives"),
    "D": Operand("nn", holds="labels"),
    "M": Operand("nn", holds="booleans"),
    "P": Operand("nn", VECTOR, plain=True),
    "Q": Operand("nn", holds="labels", plain=True),
    "T": Operand("nnn", VECTOR),
    "U": Operand("nnn"),
    "B": Operand("ne", holds="nothing"),
    "C": Operand("ne", VECTOR),
    "x": Operand("n", VECTOR, plain=True),
    "w": Operand("n", plain=True),
    "t": Operand("n", holds="labels", plain=True),
    "m": Operand("n", holds="booleans", plain=True),
    "S": Operand("n", VECTOR),
    "s": Operand("n", holds="positives"),
    "z": Operand("e", VECTOR, plain=True),
    "q": Operand("e", plain=True),
    "g": Operand("", VECTOR, plain=True),
    "a": Operand("", plain=True),
}
INDEXED_BINDINGS = {"R": Operand("r", VECTOR, plain=True), "c": Operand("r", plain=True)}

# Every non-scalar feature is floating, so any of them may go into a Linear.
CONSTANTS = {SCALAR: ["2", "0.5", "1", "ratio", "three", "eps"], VECTOR: ["bias"]}
CONSTRUCTORS = {
    SCALAR: [],
    SINGLE: [("dot({}, {})", VECTOR, VECTOR), ("norm({})", VECTOR), ("dot({}, {})", WIDE, WIDE), ("score({})", VECTOR)],
    VECTOR: [
        ("lin({})", VECTOR),
        ("both({}, {})", VECTOR, VECTOR),
        ("narrow({})", WIDE),
        ("cat({}, {})", SCALAR, SINGLE),
        ("cat({} * 0.5, {})", SCALAR, SCALAR),
        ("flatten(dot({}, {}))", MATRIX, VECTOR),
    ],
    WIDE: [("cat({}, {})", VECTOR, VECTOR), ("flatten({})", MATRIX)],
    MATRIX: [("outer({}, {})", VECTOR, VECTOR), ("heads({}, 2)", WIDE)],
}
TAME_FUNCTIONS = [
    *(f"{name}({{}})" for name in ["relu", "silu", "gelu", "sigmoid", "tanh", "abs", "sin", "cos", "detach"]),
    *["leaky_relu({}, 0.2)", "exp(tanh({}))", "log(1 + abs({}))", "sqrt(sigmoid({}) + 1)", "(-{})", "({} ** 2)"],
    *["(2 ** sin({}))", "({} / 2)", "tanh(1 - {})"],
]
SINGULAR_FUNCTIONS = ["({} / {})", "({} / sqrt({}))", "({} * log({}))", "({} * {} ** -1.5)"]
REDUCERS = ["sum", "sum", "sum", "mean", "max", "min", "var", "std", "logsumexp", "reduce"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]


@dataclass(frozen=True)
class Program:
    source: str
    inputs: tuple
    bound: tuple
    result_domains: tuple


class Writer:
    """Writes one program. Each method returns text that uses exactly the `indices` that it is given."""

    def __init__(self, draw, inputs, module_odds, layers):
        self.draw, self.module_odds, self.layers = draw, module_odds, layers
        self.operands = inputs | INDEXED_BINDINGS
        self.read = set()
        self.nesting = 0  # of reductions

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def one_in(self, n):
        return self.pick(range(n)) == n - 1

    def subset(self, indices):
        return [index for index in indices if not self.one_in(3)]

    def split(self, indices):
        sides = {index: self.pick(["both", "both", "left", "right"]) for index in indices}
        return [i for i in indices if sides[i] != "right"], [i for i in indices if sides[i] != "left"]

    def entry(self, indices, wanted=lambda operand: True):
        """None if no operand fits."""
        options = []
        for name, operand in self.operands.items():
            axes = ([index for index in indices if DOMAINS[index] == domain] for domain in operand.domains)
            fits = [at for at in itertools.product(*axes) if set(at) == set(indices)]
            if fits and wanted(operand):
                weight = (3 if len(operand.domains) == len(indices) else 1) * (6 if operand.holds == "results" else 1)
                options += [(name, fits[:1] + fits)] * weight
        if not options:
            return None
        name, fits = self.pick(options)
        if self.operands[name].holds != "results":
            self.read.add(name)
        return f"{name}[{','.join(self.pick(fits))}]"

    def leaf(self, indices, features):
        if not indices and features in CONSTANTS and not self.one_in(3):
            return self.pick(CONSTANTS[features])
        if entry := self.entry(indices, lambda operand: operand.features == features):
            return entry
        if features not in CONSTANTS:
            return self.construct(indices, features, 0)
        left, right = indices[:-1], indices[-2:] if len(indices) > 2 else indices[-1:]
        return f"({self.leaf(left, features)} * {self.leaf(right, SCALAR)})"

    def expression(self, indices, features, depth):
        if features == VECTOR and self.one_in(self.module_odds):
            return (
                self.layer(indices, depth - 1)
                if self.layers
                else f"lin({self.expression(indices, features, depth - 1)})"
            )
        if depth <= 0:
            return self.leaf(indices, features)
        forms = [self.product, self.product, self.addition, self.addition, self.function, self.conditional]
        forms += [self.extremum, self.quotient, self.indicator]
        if len(indices) < 4 and self.nesting < 2:
            forms += [self.reduction] * (2 if self.nesting else 6)
        if features != SCALAR:
            forms += [self.construct] * 3
        if features == VECTOR:
            forms += [self.embedding]
        return self.pick(forms)(indices, features, depth - self.pick([1, 1, 1, 2]))

    def layer(self, indices, depth):
        """A plain module, on what the passes look for."""
        left, right = self.split(indices)
        form = self.pick(["plain", "plain", "cat", "cat", "nested", "sum", "of a sum", "labels"])
        if form == "cat":
            return f"narrow(cat({self.piece(left, VECTOR, depth)}, {self.piece(right, VECTOR, depth)}))"
        if form == "nested":
            inner = f"cat({self.piece(self.subset(indices), SCALAR, depth)}, {self.piece(right, VECTOR, depth)})"
            return f"deep(cat({self.piece(left, VECTOR, depth)}, {inner}))"
        if form == "labels" and (label := self.entry(indices, lambda operand: operand.holds == "labels")):
            return f"coded({label})"
        if form in ("sum", "of a sum") and len(indices) < 3 and self.nesting < 2:
            reduced = self.fresh_indices(indices, 1, "nnnner")
            self.nesting += 1
            vector, number = self.expression(left + reduced, VECTOR, depth), self.leaf(right + reduced, SCALAR)
            self.nesting -= 1
            total = f"{self.pick(['sum', 'mean'])}_{reduced[0]}"
            return f"({total}(lin({vector}) * {number}))" if form == "sum" else f"lin({total}({vector} * {number}))"
        return f"{self.pick(['lin', 'mlp', 'normed'])}({self.expression(indices, VECTOR, depth)})"

    def piece(self, indices, features, depth):
        if features == VECTOR and self.one_in(4):
            return self.embedding(indices, features, 0)
        return self.expression(indices, features, self.union_depth(depth))

    def pair(self, indices, features, depth):
        left, right = self.split(indices)
        other = self.pick([features, features, SCALAR, SINGLE] if features else [SCALAR])
        operands = [self.expression(left, features, depth), self.expression(right, other, depth)]
        return operands[::-1] if self.one_in(2) else operands

    def union_depth(self, depth):
        """Within a reduction, most deep unions are refused as ambiguous."""
        return 0 if self.nesting and not self.one_in(4) else depth

    def product(self, indices, features, depth):
        return "({} * {})".format(*self.pair(indices, features, depth))

    def addition(self, indices, features, depth):
        left, right = self.pair(indices, features, self.union_depth(depth))
        wrapper = "tanh" if self.nesting and self.one_in(2) else ""
        return f"{wrapper}({left} {self.pick('+-')} {right})"

    def extremum(self, indices, features, depth):
        left, right = self.pair(indices, features, self.union_depth(depth))
        return f"{self.pick(['maximum', 'minimum'])}({left}, {right})"

    def quotient(self, indices, features, depth):
        value = self.expression(indices, features, depth)
        if divisor := self.entry(self.subset(indices), lambda operand: operand.holds == "positives"):
            return self.pick(SINGULAR_FUNCTIONS).format(value, divisor)
        return f"({value} / (2 + sin({self.expression(self.subset(indices), SCALAR, depth)})))"

    def function(self, indices, features, depth):
        return self.pick(TAME_FUNCTIONS).format(self.expression(indices, features, depth))

    def embedding(self, indices, features, depth):
        label = self.entry(indices, lambda operand: operand.holds == "labels")
        return f"embed({label})" if label else self.function(indices, features, depth)

    def construct(self, indices, features, depth):
        template, *shapes = self.pick(CONSTRUCTORS[features])
        if len(shapes) == 1:
            return template.format(self.expression(indices, shapes[0], depth))
        parts = zip(self.split(indices), shapes)
        return template.format(*(self.expression(part, shape, self.union_depth(depth)) for part, shape in parts))

    def indicator(self, indices, features, depth):
        if not indices:
            return self.function(indices, features, depth)
        tested = self.subset(indices) or indices
        term = f"{self.expression(self.subset(tested), SCALAR, 0)} if {self.condition(tested, indices)}"
        otherwise = " else 0" if self.one_in(4) else ""
        return f"({self.expression(indices, features, depth)} {self.pick('+*')} ({term}{otherwise}))"

    def conditional(self, indices, features, depth):
        used, tested = self.split(indices)
        text = f"{self.expression(used, features, depth)} if {self.condition(tested or indices, used)}"
        if self.one_in(3):
            text += f" else {self.expression(self.subset(indices), self.pick([features, SCALAR]), depth)}"
        return f"({text})"

    def condition(self, indices, sized, depth=2):
        """`sized` are the indices whose domain some entry gives, which alone may anchor a comparison."""
        if depth and self.one_in(6):
            return f"not {self.condition(indices, sized, depth - 1)}"
        if not (depth and self.one_in(4)):
            test = self.pick([self.entry, self.entry, self.index_comparison, self.value_comparison])
            if text := (test(indices) if test == self.entry else test(indices, sized)) or self.entry(indices):
                return text
        left, right = self.split(indices) if depth else (indices[:-1], indices[-1:])
        left, right = (self.condition(part or indices, sized, max(depth - 1, 0)) for part in (left, right))
        return f"({left} {self.pick(['and', 'and', 'or'])} {right})"

    def index_comparison(self, indices, sized):
        if "r" in indices and "r" in sized:
            label = self.entry([index for index in indices if index != "r"], lambda operand: operand.holds == "labels")
            return label and f"{label} == r"
        if len(indices) == 2 and DOMAINS[indices[0]] == DOMAINS[indices[1]] and set(indices) & set(sized):
            return f"{indices[0]} {self.pick(['==', '!=', *COMPARISONS])} {indices[1]}"
        return None

    def value_comparison(self, indices, sized):
        def numbers(*kinds):
            return lambda operand: operand.features == SCALAR and operand.holds in kinds

        # Computed values meet only odd thresholds, so that rounding cannot flip the outcome.
        if self.one_in(2):
            left = self.entry(indices, numbers("floats", "positives", "results"))
            return left and f"{left} {self.pick('<>')} {self.pick(['0.37', '-0.13', '1.37', 'threshold'])}"
        left = self.entry(indices, numbers("labels"))
        right = left and self.one_in(3) and self.entry(self.subset(indices), numbers("labels", "floats"))
        return left and f"{left} {self.pick(COMPARISONS)} {right or self.pick('102')}"

    def fresh_indices(self, indices, count, domains):
        """They may shadow an outer index that is not used here."""
        fresh = []
        for _ in range(count):
            free = [[index for index in INDICES[domain] if index not in indices + fresh] for domain in domains]
            fresh.append(self.pick([names for names in free if names])[0])
        return fresh

    def softmax(self, indices, over, features, depth):
        logits = self.expression(sorted({*over, *self.subset(indices)}), self.pick([features, SCALAR]), depth)
        weights = self.pick(["{}", "{}", "{}", "tanh({})"]).format(f"softmax_{subscript(over)}({logits})")
        return f"{weights} * {self.expression(indices, features, depth)}"

    def reduction(self, indices, features, depth, domains="nnnnner"):
        reduced = self.fresh_indices(indices, 2 if len(indices) < 3 and self.one_in(5) else 1, domains)
        inner = indices + reduced
        reducer = "count" if features == SCALAR and self.one_in(6) else self.pick(REDUCERS)
        self.nesting += 1
        if self.one_in(7):
            body = self.softmax(inner, self.subset(reduced) or reduced, features, depth - 1)
        elif indices and self.one_in(2):
            # The shape of message passing: each factor has the reduced indices and some of the free ones.
            left, right = (part + reduced for part in self.split(indices))
            body = f"{self.expression(left, features, depth)} * {self.expression(right, SCALAR, depth - 1)}"
        else:
            body = self.expression(inner, self.pick([SCALAR, VECTOR]) if reducer == "count" else features, depth)
        if self.one_in(4):
            body += f" if {self.condition(self.subset(inner) or reduced, inner)}"
        self.nesting -= 1
        return f"({reducer}_{subscript(reduced)}({'phi, ' if reducer == 'reduce' else ''}{body}))"

    def extent(self, indices):
        if self.one_in(4):
            return "all"
        cover = self.entry(indices) or " and ".join(self.entry([index]) for index in indices)
        if self.one_in(3):
            return f"{cover} {self.pick(['and', 'or'])} {self.condition(self.subset(indices) or indices, indices)}"
        return cover

    def statement(self, name, depth):
        domains = self.pick(["nn", "nn", "nn", "nn", "n", "n", "n", "", "nnn", "ne", "en", "e"])
        indices = [INDICES[domain][domains[:axis].count(domain)] for axis, domain in enumerate(domains)]
        features = self.pick([VECTOR] * 8 + [SCALAR] * 4 + [SINGLE, WIDE, MATRIX])
        if not indices:
            value = self.reduction(indices, features, depth - 1, domains="nne")
        elif self.one_in(10):
            value = self.softmax(indices, self.subset(indices) or indices, features, depth - 1)
        else:
            value = self.expression(indices, features, depth)
        on = f" on {self.extent(indices)}" if indices and self.one_in(4) else ""
        self.operands[name] = Operand(domains, features, "results")
        return f"{name}[{','.join(indices)}] = {value}{on}"


def subscript(indices):
    return indices[0] if len(indices) == 1 else "{" + ",".join(indices) + "}"


@st.composite
def programs(draw, plain_pairs=True, module_odds=8, layers=False):
    """One vector in `module_odds` goes through `lin`, or with `layers` through any plain module.

    Batches leave out `plain_pairs`, which would join graphs.
    """
    inputs = {name: operand for name, operand in INPUTS.items() if plain_pairs or name not in "PQ"}
    writer = Writer(draw, inputs, module_odds, layers)
    names = [writer.pick([name, name, name, "F", "E"]) for name in "FGH"[: writer.pick([1, 1, 2, 3])]]
    lines = [
        writer.statement(name, writer.pick([1, 2, 3, 3, 4] if len(names) == 1 else [1, 2, 2, 3])) for name in names
    ]
    results = names[-1:] if writer.one_in(3) else sorted(set(names))
    source = "\n".join(lines + ["return " + ", ".join(results)] * (len(results) > 1))
    return Program(
        source,
        inputs=tuple(sorted(writer.read & set(INPUTS))),
        bound=tuple(sorted(set(re.findall(r"\w+", source)) & set(BINDINGS))),
        result_domains=tuple(writer.operands[name].domains for name in results),
    )


class Both(nn.Linear):
    def forward(self, first, second):
        return super().forward(first) * second.cos()


def phi(values, index, dim_size):
    """Shows the order of the messages, and gives 0.25 for none."""
    rank = torch.arange(len(index), device=index.device) - torch.searchsorted(index, index)
    weighted = values.double() / (1 + rank).reshape(-1, *[1] * (values.dim() - 1))
    return weighted.new_full((dim_size, *values.shape[1:]), 0.25).index_add(0, index, weighted)


def parameter(*shape):
    return nn.Parameter(torch.empty(shape, dtype=torch.float64).uniform_(-1, 1))


BINDINGS = {
    "ratio": lambda: 0.5,
    "three": lambda: 3,
    "threshold": lambda: 0.61,
    "eps": parameter,
    "bias": lambda: parameter(2),
    "R": lambda: parameter(RELATIONS, 2),
    "c": lambda: parameter(RELATIONS).detach(),
    "lin": lambda: nn.Linear(2, 2).double(),
    "score": lambda: nn.Linear(2, 1, bias=False).double(),
    "narrow": lambda: nn.Linear(4, 2).double(),
    "both": lambda: Both(2, 2).double(),
    "embed": lambda: nn.Embedding(RELATIONS, 2).double(),
    "mlp": lambda: nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4, eps=0.1), nn.SiLU(), nn.Linear(4, 2)).double(),
    "deep": lambda: nn.Sequential(nn.Linear(5, 2), nn.Tanh()).double(),
    "coded": lambda: nn.Sequential(nn.Embedding(RELATIONS, 4), nn.Linear(4, 2)).double(),
    "normed": lambda: nn.Sequential(nn.BatchNorm1d(2), nn.GELU()).double().eval(),
    "phi": lambda: phi,
}


def make_bindings(program):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return {name: BINDINGS[name]() for name in program.bound}


@dataclass(frozen=True)
class Graph:
    sizes: dict  # by domain
    tuples: dict  # by input; a plain input lists every tuple
    seed: int

    def shape(self, name):
        return tuple(self.sizes[domain] for domain in INPUTS[name].domains)

    def values(self, name):
        """One row a tuple, or None."""
        generator = torch.Generator().manual_seed(self.seed * len(INPUTS) + list(INPUTS).index(name))
        shape = (len(self.tuples[name]), *INPUTS[name].features)
        uniform = torch.rand(shape, dtype=torch.float64, generator=generator)
        return {
            "floats": (2 * uniform - 1).requires_grad_(),
            "positives": (uniform + 0.5).requires_grad_(),
            "labels": (uniform * RELATIONS).long(),
            "booleans": uniform < 0.6,
            "nothing": None,
        }[INPUTS[name].holds]


@st.composite
def graphs(draw, program, empty=True):
    nodes = draw(st.sampled_from([3, 3, 4, 4, 2, 5, 1] + [0] * empty))
    sizes = {"n": nodes, "e": draw(st.sampled_from([2, 3, 4, 1] + [0] * empty))}
    seed = draw(st.integers(0, 999))
    generator, tuples, latest = torch.Generator().manual_seed(seed), {}, {}
    for name in program.inputs:
        operand = INPUTS[name]
        tuples[name] = every = list(itertools.product(*(range(sizes[domain]) for domain in operand.domains)))
        if operand.plain:
            continue
        share = draw(st.sampled_from([0.5, 0.5, 0.7, 0.7, 0.3, 1, 0, "same", "same"]))
        if share == "same" and operand.domains in latest:
            tuples[name] = latest[operand.domains]
            continue
        count = math.ceil(len(every) * (0.6 if share == "same" else share))
        chosen = [every[row] for row in torch.randperm(len(every), generator=generator)[:count]]
        tuples[name] = latest[operand.domains] = sorted(chosen) if draw(st.booleans()) else chosen
    return Graph(sizes, tuples, seed)


@st.composite
def batches(draw, program):
    """The last graph is not empty, because a batch vector cannot show an empty graph at the end."""
    return [*draw(st.lists(graphs(program), min_size=1, max_size=3)), draw(graphs(program, empty=False))]

"""Sets of tuples as logical formulas. Negation is only on atoms."""

from dataclasses import dataclass, replace

from hodsl.grammar.syntax import Node


@dataclass(frozen=True)
class Atom:
    test: str  # "stored" or "nonzero" for an entry, "true" for a comparison
    node: Node
    positive: bool = True


@dataclass(frozen=True)
class AllOf:
    parts: tuple


@dataclass(frozen=True)
class AnyOf:
    parts: tuple


@dataclass(frozen=True)
class Exists:
    indices: tuple
    body: object


ALWAYS, NEVER = AllOf(()), AnyOf(())


def all_of(*parts):
    parts = tuple(part for part in parts if part != ALWAYS)
    return NEVER if NEVER in parts else parts[0] if len(parts) == 1 else AllOf(parts)


def any_of(*parts):
    parts = tuple(part for part in parts if part != NEVER)
    return ALWAYS if ALWAYS in parts else parts[0] if len(parts) == 1 else AnyOf(parts)


def negate(formula):
    if isinstance(formula, Atom):
        return replace(formula, positive=not formula.positive)
    return (any_of if isinstance(formula, AllOf) else all_of)(*map(negate, formula.parts))


def substitute(formula, replacement):
    """Replaces every atom. An `Exists` becomes its body, read at a witness."""
    if isinstance(formula, Atom):
        return replacement(formula)
    if isinstance(formula, Exists):
        return substitute(formula.body, replacement)
    join = all_of if isinstance(formula, AllOf) else any_of
    return join(*(substitute(part, replacement) for part in formula.parts))


def assume(formula, fact):
    return substitute(formula, lambda atom: ALWAYS if atom == fact else NEVER if atom == negate(fact) else atom)


def satisfiable(formula):
    if formula in (ALWAYS, NEVER):
        return formula == ALWAYS
    atom = formula
    while not isinstance(atom, Atom):
        atom = atom.parts[0]
    return satisfiable(assume(formula, atom)) or satisfiable(assume(formula, negate(atom)))


def equivalent(formula, atom):
    """Whether `formula` holds just where `atom` does, whatever the other atoms are."""
    return not satisfiable(assume(formula, negate(atom))) and not satisfiable(negate(assume(formula, atom)))

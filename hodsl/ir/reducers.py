"""Every reducer, one row each, in terms of the five that backends implement."""

from collections.abc import Callable
from dataclasses import dataclass

from hodsl.ir.operators import root
from hodsl.ir.terms import Messages, Term, elementwise, reduce, select


@dataclass(frozen=True)
class Reducer:
    definition: Callable[[Messages, Term], Term]
    floating: bool = False  # integer messages are converted
    linear: bool = False  # a factor that is the same for all messages can be taken out


def _mean(messages: Messages, body: Term) -> Term:
    return reduce("sum", messages, body) / elementwise("maximum", reduce("count", messages, body), 1)


def _variance(messages: Messages, body: Term) -> Term:
    # Measuring from one of the messages makes equal messages give exactly 0.
    shifted = body - reduce("peak", messages, body)
    deviation = shifted - elementwise("detach", _mean(messages, shifted))
    drift = _mean(messages, deviation)  # 0 but for rounding; second derivatives need it
    return _mean(messages, deviation * deviation) - drift * drift


def _logsumexp(messages: Messages, body: Term) -> Term:
    peak = reduce("peak", messages, body)
    weight = reduce("sum", messages, elementwise("exp", body - peak))
    return peak + elementwise("log", select(elementwise("gt", reduce("count", messages, body), 0), weight, 1))


def _primitive(name: str, floating: bool = False, linear: bool = False) -> Reducer:
    return Reducer(lambda messages, body: reduce(name, messages, body), floating, linear)


REDUCERS = {
    "sum": _primitive("sum", linear=True),
    "max": _primitive("max"),
    "min": _primitive("min"),
    "count": _primitive("count"),
    "peak": _primitive("peak", floating=True),
    "mean": Reducer(_mean, floating=True, linear=True),
    "var": Reducer(_variance, floating=True),
    "std": Reducer(lambda messages, body: root(_variance(messages, body)), floating=True),
    "logsumexp": Reducer(_logsumexp, floating=True),
}

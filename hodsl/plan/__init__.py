"""A plan: what each step of a call computes, how, and at what cost. Its text and its page are made from its data."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from hodsl.errors import HodslError
from hodsl.plan.page import page
from hodsl.plan.text import code, text
from hodsl.plan.timing import Times


class Plan:
    """`str(plan)` is a table, `plan.to_dict()` the same as data, and `plan.code` the Python that runs."""

    def __init__(self, data: dict[str, Any], measure: Callable[[int], Sequence[Times]] | None = None) -> None:
        self._data, self._measure = data, measure

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._data)

    @property
    def code(self) -> str:
        return code(self._data)

    def profile(self, repeats: int = 5) -> "Plan":
        """This plan with each step's time: the median of `repeats` runs, after one that warms up.

        Running statistics, gradients and random numbers are left as they were.
        """
        if self._measure is None:
            raise HodslError("this plan has no inputs to run on; write layer.plan(**inputs).profile()")
        if not isinstance(repeats, int) or repeats < 1:
            raise HodslError(f"repeats must be a whole number, 1 or more, not {repeats!r}")
        data = self.to_dict()
        for step, times in zip(data["steps"], self._measure(repeats), strict=True):
            step |= {"forward_seconds": times.forward, "backward_seconds": times.backward}
        return Plan(data, self._measure)

    def __str__(self) -> str:
        return text(self._data)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page(self._data)

    def __reduce__(self) -> tuple:
        return Plan, (self._data,)  # without the layer and its inputs

"""Times each step of a call, forward and backward."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hodsl.runtime.steps import Ran

# Runs the rules, and reports each step as it ends.
Runner = Callable[[Callable[[Ran], None]], object]


class Times(NamedTuple):
    """In seconds. A step that no gradient passes through has no backward time."""

    forward: float
    backward: float | None


class _Clock:
    """Charges the time between two switches to one step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[int, float] = defaultdict(float)
        self.step: int | None = None
        self.since = 0.0

    def switch(self, step: int | None) -> None:
        if step == self.step:
            return
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        now = perf_counter()
        if self.step is not None:
            self.seconds[self.step] += now - self.since
        self.step, self.since = step, now


def time_steps(run: Runner, results: Sequence[int], device: torch.device, repeats: int) -> list[Times]:
    """`results` are the places of the steps whose gradients start the backward pass."""
    _, *runs = (_time_once(run, results, device) for _ in range(repeats + 1))
    medians = []
    for times in zip(*runs):
        backward = [each.backward for each in times if each.backward is not None]
        forward = statistics.median(each.forward for each in times)
        medians.append(Times(forward, statistics.median(backward) if backward else None))
    return medians


def _time_once(run: Runner, results: Sequence[int], device: torch.device) -> list[Times]:
    forward, backward = _Clock(device), _Clock(device)
    nodes: list[Any] = []
    outputs: list[Tensor] = []

    def ended(ran: Ran) -> None:
        if len(nodes) in results and ran.result.requires_grad:
            outputs.append(ran.result)
        nodes.append(ran.result.grad_fn)
        forward.switch(len(nodes))

    forward.switch(0)
    run(ended)
    if outputs:
        _time_backward(nodes, outputs, backward)
    return [Times(forward.seconds[step], backward.seconds.get(step)) for step in range(len(nodes))]


def _time_backward(last_nodes: Sequence[Any], outputs: list[Tensor], clock: _Clock) -> None:
    """A node of the autograd graph belongs to the first step whose result depends on it."""
    seen, hooks = {None}, []
    leaves = [output for output in outputs if output.is_leaf]
    for step, last in enumerate(last_nodes):
        pending = [last]
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            else:
                hooks.append(node.register_prehook(lambda _, step=step: clock.switch(step)))
    gradients = [torch.ones_like(output) for output in outputs]
    try:
        # A bound function may use a tensor whose graph its owner still needs.
        torch.autograd.grad(outputs, leaves, gradients, allow_unused=True, retain_graph=True)
        clock.switch(None)
    finally:
        for hook in hooks:
            hook.remove()

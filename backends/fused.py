"""Makes fused loops differentiable. A gradient is more fused loops, so derivatives of any order hold."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hodsl.backends.functions import map_slices
from hodsl.ir.gradients import Backward, backward, differentiable, with_statistics
from hodsl.ir.terms import Loop
from hodsl.tables.frame import Frame


class Kernel(Protocol):
    code: str

    def __call__(self, frame: Frame, operands: Sequence[Tensor]) -> tuple[Tensor, ...]: ...


class FusedLoop:
    """Takes the tensors in `loop.operands`, and gives those in `loop.outputs`, followed by any statistics."""

    def __init__(self, loop: Loop, make_kernel: Callable[[Loop], Kernel]) -> None:
        self.loop, self.make_kernel = with_statistics(loop), make_kernel
        self.kernel = make_kernel(self.loop)
        self.inputs = tuple(self.loop.operands)
        self.outputs = tuple(name for name, _ in self.loop.outputs)
        self.constant = [n for n, (_, term) in enumerate(self.loop.outputs) if not differentiable(term)]
        self._gradients: dict[tuple, tuple[Backward, list[FusedLoop]]] = {}
        self._saved: dict[tuple[bool, ...], list[int]] = {}

    def __call__(self, frame: Frame, *operands: Tensor) -> tuple[Tensor, ...]:
        return _Fused.apply(self, frame, *operands)

    def gradient(self, given: tuple[bool, ...], wanted: tuple[bool, ...]) -> tuple[Backward, list[FusedLoop]]:
        if (given, wanted) not in self._gradients:
            plan = self._backward(given, wanted)
            self._gradients[given, wanted] = plan, [fused(loop, self.make_kernel) for loop in plan.loops]
        return self._gradients[given, wanted]

    def _backward(self, given: tuple[bool, ...], wanted: tuple[bool, ...]) -> Backward:
        outputs = [name for n, name in enumerate(self.outputs) if given[n] and n not in self.constant]
        return backward(self.loop, outputs, [name for name, needed in zip(self.inputs, wanted) if needed])

    def saved(self, wanted: tuple[bool, ...]) -> list[int]:
        """Which of the inputs and outputs a gradient can need."""
        if wanted not in self._saved:
            plan = self._backward((True,) * len(self.outputs), wanted)
            read = {name for loop in plan.loops for name in loop.operands} | set(plan.results.values())
            self._saved[wanted] = [n for n, name in enumerate(self.inputs + self.outputs) if name in read]
        return self._saved[wanted]

    def code(self) -> list[str]:
        """The kernel, and those of its first derivative."""
        given = tuple(n == 0 for n in range(len(self.outputs)))
        _, loops = self.gradient(given, (True,) * len(self.inputs))
        return [self.kernel.code, *(loop.kernel.code for loop in loops)]


fused = functools.lru_cache(maxsize=1024)(FusedLoop)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return arguments[0].kernel(arguments[1], arguments[2:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        loop, ctx.frame = ctx.loop, _ = inputs[:2]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[output[n] for n in loop.constant])
        if any(wanted := ctx.needs_input_grad[2:]):
            tensors = inputs[2:] + output
            ctx.save_for_backward(*[tensors[n] for n in loop.saved(wanted)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        loop, wanted = ctx.loop, ctx.needs_input_grad[2:]
        plan, loops = loop.gradient(tuple(gradient is not None for gradient in gradients), wanted)
        names = loop.inputs + loop.outputs
        known = {names[n]: tensor for n, tensor in zip(loop.saved(wanted), ctx.saved_tensors)}
        known |= {plan.incoming[name]: grad for name, grad in zip(loop.outputs, gradients) if name in plan.incoming}
        for step in loops:
            known.update(zip(step.outputs, step(ctx.frame, *[known[name] for name in step.inputs])))
        return None, None, *[known[plan.results[name]] if name in plan.results else None for name in loop.inputs]

    @staticmethod
    def vmap(info: Any, axes: tuple, *arguments: Any) -> tuple:
        return map_slices(_Fused.apply, info.batch_size, axes, arguments)


# `apply` inspects this signature on every call, which takes longer than a small kernel.
_Fused.forward.__signature__ = inspect.signature(_Fused.forward)  # type: ignore[attr-defined]

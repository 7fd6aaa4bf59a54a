"""The passes, in order."""

from collections.abc import Callable, Iterable, Mapping

from hodsl.ir import rules
from hodsl.ir.formulas import Stored
from hodsl.ir.rules import Step
from hodsl.passes.draft import Draft, Insight
from hodsl.passes.fusion import fuse_steps
from hodsl.passes.linear import map_after_sums, map_pieces
from hodsl.passes.opening import open_modules
from hodsl.passes.recomputation import recompute_maps
from hodsl.planner.costs import CostModel

PASSES: list[Callable[[Draft], None]] = [open_modules, map_after_sums, map_pieces, fuse_steps, recompute_maps]


def optimise(
    steps: Iterable[Step], results: Mapping[str, Stored], taken: set[str], insight: Insight, model: CostModel
) -> tuple[list[Step], list[str]]:
    """The new steps, and a line on each change."""
    steps = list(steps)
    draft = Draft(steps, rules.observed(steps, results), taken, insight, model)
    for rewrite in PASSES:
        rewrite(draft)
        draft.steps = rules.without_unused(draft.steps, results)
    return draft.steps, draft.rewrites

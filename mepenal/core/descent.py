"""The penalised minimum of a smooth loss, by the kernel on one quadratic model after another."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mepenal.core import kernel
from mepenal.core.arrays import Flags, Floats
from mepenal.core.loss import Shrinkage, block_steepness
from mepenal.core.newton import GOOD_PROGRESS, MOST_HALVINGS, MOST_STEPS, Point, no_worse, secant
from mepenal.core.terms import Terms

if TYPE_CHECKING:
    from mepenal.core.smooth import SmoothLoss

# Columns that hold this many numbers in all cost less than the step that admits them.
_CHEAP_CELLS = 2**13


class Descent:
    """The penalised minimisation over a working set of blocks.

    Attributes
    ----------
    next_entry : float
        The level at which another block would leave zero, as of the last `check`; -1 if all are in.
    """

    point: Point
    curvature: Floats
    steepness: Floats
    next_entry: float

    def __init__(
        self, loss: SmoothLoss, shrinkage: Shrinkage, working: Flags, coef: Floats
    ) -> None:
        self.loss, self.shrinkage = loss, shrinkage
        self._work_on(working, coef)
        self.check()

    @property
    def coef(self) -> Floats:
        coef = np.zeros(self.loss.basis.width)
        coef[self.used] = self.point.coef
        return coef

    def check(self) -> None:
        """Find the level at which each block outside the working set would leave zero."""
        self.checked, self._entries = self.point, np.full(len(self.working), -1.0)
        if not self.working.all():
            scores = self.loss.basis.blocks.norms(self.point.full_score())
            steepness = self.steepness.mean() if len(self.steepness) else 1.0
            self._entries = np.where(
                self.working, -1, self.shrinkage.entry_level(scores, steepness)
            )
        self.next_entry = self._entries.max()

    def widen(self, alpha: float) -> None:
        """Admit the blocks that should leave zero, and as many more as make such growth rare."""
        working = self.working | (self._entries > alpha)
        more = max(3 + len(self.terms) // 3, _CHEAP_CELLS // self.loss.nobs)
        working[np.argsort(self._entries)[-more:]] = True
        self._work_on(working, self.coef)
        self._entries[working] = -1.0
        self.next_entry = self._entries.max()

    def solve(self, alpha: float, tolerance: float) -> bool:
        """Step to the minimum of the quadratic model until the optimality conditions hold."""
        code, shape, _ = self.shrinkage
        bounds, levels = self.terms.bounds, alpha * self._weights
        last_miss, stiffness = np.inf, 1.0
        for _ in range(MOST_STEPS):
            point = self.point
            model = (bounds, levels, stiffness * self.steepness, code, shape, self._every)
            miss = kernel.violation(point.score, point.coef, *model)
            if miss <= tolerance:
                return True
            if miss > GOOD_PROGRESS * last_miss:
                self._refresh()
            last_miss, before = miss, kernel.total_penalty(point.coef, bounds, levels, code, shape)
            # Where the model overshoots, more curvature shortens the step and keeps its zeros.
            for halvings in range(MOST_HALVINGS):
                coef, damping = point.coef.copy(), 2.0**halvings
                model = (bounds, levels, damping * self.steepness, code, shape, self._every)
                precision = max(tolerance / 4, miss / 1000)
                kernel.solve(damping * self.curvature, point.score.copy(), coef, *model, precision)
                reached = self.loss.at(self.used, coef)
                added = kernel.total_penalty(coef, bounds, levels, code, shape) - before
                if no_worse(reached, point, added):
                    break
            else:
                return False
            stiffness = max(stiffness, damping)  # A bridge's block enters only where that pays.
            self.curvature, self.point = secant(self.curvature, point, reached), reached
            self.steepness = block_steepness(self.curvature, self.terms)
        return False

    def _work_on(self, working: Flags, coef: Floats) -> None:
        blocks = self.loss.basis.blocks
        self.working, self.used = working, blocks.spread_over(working).nonzero()[0]
        self.terms = Terms((), np.append(0, blocks.terms.sizes[working].cumsum()))
        self._weights, self._every = self.shrinkage.weights[working], np.arange(len(self.terms))
        self.point = self.loss.at(self.used, coef[self.used])
        self._refresh()

    def _refresh(self) -> None:
        self.curvature = np.ascontiguousarray(self.point.curvature())
        self.steepness = block_steepness(self.curvature, self.terms)

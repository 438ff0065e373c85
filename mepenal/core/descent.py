"""The penalised minimum of a smooth loss, by the kernel on one quadratic model after another."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mepenal.core import kernel
from mepenal.core.arrays import Flags, Floats
from mepenal.core.loss import Shrinkage, block_steepness
from mepenal.core.newton import GOOD_PROGRESS, MOST_HALVINGS, MOST_STEPS, no_worse, secant
from mepenal.core.terms import Terms

if TYPE_CHECKING:
    from mepenal.core.smooth import SmoothLoss


class Descent:
    """The penalised minimisation over a working set of blocks."""

    curvature: Floats
    steepness: Floats

    def __init__(
        self, loss: SmoothLoss, shrinkage: Shrinkage, working: Flags, coef: Floats
    ) -> None:
        blocks = loss.basis.blocks
        self.loss, self.shrinkage, self.working = loss, shrinkage, working
        self.used = blocks.spread_over(working).nonzero()[0]
        self.terms = Terms((), np.append(0, blocks.terms.sizes[working].cumsum()))
        self.point = loss.at(self.used, coef[self.used])
        self._refresh()

    @property
    def coef(self) -> Floats:
        coef = np.zeros(self.loss.basis.width)
        coef[self.used] = self.point.coef
        return coef

    def violators(self, scores: Floats, alpha: float, tolerance: float) -> Flags:
        """Mark the blocks outside the working set that should leave zero."""
        entry = self.shrinkage.entry(alpha, self.steepness.mean() if len(self.steepness) else 1.0)
        return ~self.working & (scores > entry + tolerance)

    def widened(self, scores: Floats, alpha: float, tolerance: float) -> Descent:
        """Admit the violators, and as many likely ones as make such growth rare."""
        violators = self.violators(scores, alpha, tolerance)
        if not violators.any():
            return self
        promise = np.where(self.working, 0.0, scores / np.maximum(self.shrinkage.weights, 1e-100))
        working = self.working | violators
        working[np.argsort(promise)[-(3 + len(self.terms) // 3) :]] = True
        return Descent(self.loss, self.shrinkage, working, self.coef)

    def solve(self, alpha: float, tolerance: float) -> bool:
        """Step to the minimum of the quadratic model until the optimality conditions hold."""
        code, shape, weights = self.shrinkage
        bounds, levels = self.terms.bounds, alpha * weights[self.working]
        every, last_miss, stiffness = np.arange(len(levels)), np.inf, 1.0
        for _ in range(MOST_STEPS):
            point = self.point
            model = (bounds, levels, stiffness * self.steepness, code, shape, every)
            miss = kernel.violation(point.score, point.coef, *model)
            if miss <= tolerance:
                return True
            if miss > GOOD_PROGRESS * last_miss:
                self._refresh()
            last_miss, before = miss, kernel.total_penalty(point.coef, bounds, levels, code, shape)
            # Where the model overshoots, more curvature shortens the step and keeps its zeros.
            for damping in 2.0 ** np.arange(MOST_HALVINGS):
                coef, model = (
                    point.coef.copy(),
                    (bounds, levels, damping * self.steepness, code, shape, every),
                )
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

    def _refresh(self) -> None:
        self.curvature = np.ascontiguousarray(self.point.curvature())
        self.steepness = block_steepness(self.curvature, self.terms)

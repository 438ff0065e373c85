"""The sequential lasso: add the term most correlated with the residual, and fit again."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.loss import Fits, Loss, Shrinkage


def trace_sequential(
    loss: Loss, shrinkage: Shrinkage, alphas: Floats, start: Floats | None, most_columns: int
) -> Fits:
    """Take steps from `start`, or from the free blocks, until one has more than `most_columns`.

    Each fit's entry in `alphas` is overwritten by the lasso level at which the next term enters.
    """
    blocks = loss.basis.blocks
    penalised = shrinkage.weights > 0
    weights = np.where(penalised, shrinkage.weights, 1.0)

    def next_step(coef: Floats) -> tuple[float, Floats]:
        scores = blocks.norms(loss.score(coef)) / weights
        scores[~penalised | (blocks.norms(coef) > 0)] = 0.0
        best = int(scores.argmax())
        coef = coef.copy()
        coef[blocks.terms.columns(best)] = 1.0
        return scores[best], blocks.supports(coef)

    level, support = (1.0, blocks.free) if start is None else next_step(start)
    steps: list[Fits] = []
    while level > 0 and len(steps) < len(alphas):
        size = support.sum()
        steps.append(loss.refit(support[None]))
        level, support = next_step(steps[-1].coefs[0])
        alphas[len(steps) - 1] = level
        if size > most_columns:
            break
    return Fits.stack(steps, loss.basis.width)

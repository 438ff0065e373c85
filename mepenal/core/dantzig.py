"""The Dantzig selector, as a linear programme on a growing set of columns."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Flags, Floats
from mepenal.core.loss import Fits, Loss, Shrinkage
from mepenal.core.quadratic import Quadratic

_SLACK = 1e-8
_MOST_ADDED = 10


def trace_dantzig(
    loss: Loss, shrinkage: Shrinkage, alphas: Floats, start: Floats, most_columns: int
) -> Fits:
    """Solve at each level in turn, up to the first fit with more than `most_columns`."""
    assert isinstance(loss, Quadratic)
    blocks = loss.basis.blocks
    if (blocks.terms.sizes[shrinkage.weights > 0] > 1).any():
        raise ValueError(
            "The Dantzig selector has no form for terms with several columns, such as factors, "
            "splines and groups. Put them in keep=, or use penalty='lasso'."
        )
    weights = blocks.spread_over(shrinkage.weights)
    working = (start != 0) | (weights == 0)
    steps = []
    for alpha in alphas:
        coef, solved = _solve(loss, weights, alpha, working)
        squares = loss.total - coef @ (loss.linear + loss.score(coef))
        steps.append(Fits(coef[None], loss.deviances(np.array([squares])), np.array([solved])))
        if np.count_nonzero(coef) > most_columns:
            break
    return Fits.stack(steps, len(start))


def _solve(loss: Quadratic, weights: Floats, alpha: float, working: Flags) -> tuple[Floats, bool]:
    """Enlarge `working` until the solution on it is feasible and optimal for all the columns."""
    from scipy.optimize import linprog

    coef, unit = np.zeros(len(weights)), max(np.abs(loss.linear).max(), 1e-300)
    while True:
        used, dual = working.nonzero()[0], np.zeros(len(weights))
        if len(used):
            gram, costs = loss.gram.block(used), weights[used]
            linear, room = loss.linear[used] / unit, alpha * costs / unit
            result = linprog(
                np.concatenate([costs, costs]),
                np.block([[gram, -gram], [-gram, gram]]),
                np.concatenate([room + linear, room - linear]),
                options={"presolve": False, "primal_feasibility_tolerance": 1e-10},
            )
            if not result.success:
                return coef, False
            signed = np.subtract(*result.x.reshape(2, -1))
            coef[used] = np.where(np.abs(signed) > 1e-12, signed * unit, 0.0)
            dual[used] = np.subtract(*result.ineqlin.marginals.reshape(2, -1))
            dual = loss.gram.times(dual[None])[0]
        excess = np.maximum(
            (np.abs(loss.score(coef)) - alpha * weights) / unit, np.abs(dual) - weights
        )
        excess[used] = 0.0
        worst = np.argsort(excess)[-_MOST_ADDED:]
        if excess[worst[-1]] <= _SLACK:
            return coef, True
        working[worst[excess[worst] > _SLACK]] = True

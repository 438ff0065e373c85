"""Solve for the coefficients and for the latent error's size in turn."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mepenal.estimators.iv_glm.problem import LatentProblem, Linearized
from mepenal.exceptions import ConvergenceWarning, Note
from mepenal.linalg.arrays import Floats
from mepenal.outcomes.averaged import LARGEST_S2, Averaged, average
from mepenal.outcomes.families import Family
from mepenal.solvers.roots import Evaluation, find_root

UNSOLVED = Note(
    "The estimating equations were not solved, so no estimate can be trusted. The usual causes "
    "are weak instruments, too few events for the terms, and a few extreme outcomes.",
    ConvergenceWarning,
)
_MOST_ROUNDS = 100
# A Jacobian costs several evaluations, so it is kept while each step cuts the next to this share.
_QUICK = 0.3
# While the state moves more than this, rough coefficients could send it to another root.
_SETTLING = 0.01
# In units of the variance of the link's own noise. A predictor with twice that noise's standard
# deviation already puts most risks below 5% or above 95%.
_PRIOR_VARIANCE = 4.0

#: From a family, a start and a tolerance, to the coefficients and whether they solve its equations.
RootFinder = Callable[[Averaged, Floats, float], tuple[Floats, bool]]


class Iterate(NamedTuple):
    """Working coefficients, and the state of the method that found them."""

    coef: Floats
    state: Floats
    converged: bool


class Held(NamedTuple):
    """A loss in the linear predictor alone, and the predictor's slopes in the fitted variables."""

    family: Family
    offset: Any
    slopes: Floats


class Method:
    """An estimator that is a GLM once the latent error's share of each row's predictor is known.

    That knowledge is the *state*, an array with one row, or with one for each row of the data.

    Attributes
    ----------
    inverse : ndarray or None
        Roughly that of the coefficients' Jacobian. It serves each search while the steps shrink
        quickly, as a new one costs a product of the rows.
    """

    def __init__(self, problem: LatentProblem) -> None:
        self.problem, self.width = problem, problem.loadings.shape[2]
        #: Zero unless the outcome is binary.
        self.flattening: float = getattr(average(problem.family, 0.0), "flattening", 0.0)
        self.inverse: Floats | None = None

    def start(self, coef: Floats, s2: float) -> Iterate:
        """Make a first guess from the coefficients of a fit at some s2."""
        return Iterate(coef, np.full((len(self.problem.modifiers), 1), s2), False)

    def s2(self, state: Floats) -> Any:
        """Return the variance that the mean is averaged over."""
        s2 = state[:, 0].clip(0, LARGEST_S2)
        return s2[0] if len(s2) == 1 else s2

    def family(self, state: Floats) -> Averaged:
        """Return the family whose score gives the equations for the coefficients."""
        return average(self.problem.family, self.s2(state))

    def update(self, coef: Floats, state: Floats) -> Floats:
        """Return the state that the equations for the latent error ask for."""
        raise NotImplementedError

    def linearize(self, solution: Iterate) -> Linearized:
        """Return all the equations and their derivatives."""
        raise NotImplementedError

    def hold(self, solution: Iterate) -> Held:
        """Return the loss that remains when the latent error is held as in a solution."""
        problem = self.problem
        return Held(self.family(solution.state), problem.offset, problem.slopes(solution.coef))

    def mean_s2(self, solution: Iterate) -> float:
        """Return the mean variance that the latent error adds to the linear predictor."""
        return float(np.mean(self.s2(solution.state)))

    def solve(self, start: Iterate, prior: bool = False, tolerance: float = 1e-7) -> Iterate:
        """Solve all the equations, with a weak prior on binary slopes if asked.

        The prior's log density is minus the variance of the linear predictor over twice
        `_PRIOR_VARIANCE`, so it does not depend on how the columns are coded.
        """
        problem = self.problem
        precision, centre = np.zeros((2, len(start.coef)))
        if prior:
            precision[problem.intercept : self.width] = self.flattening / _PRIOR_VARIANCE
            centre = -problem.offset * problem.weights @ problem.exog / problem.weights.sum()

        def equations(family: Averaged, coef: Floats) -> Evaluation:
            _, score, curvature = family.loss(problem.y, problem.predictor(coef))
            total = problem.weights * score @ problem.multipliers - precision * (coef - centre)
            return total, lambda: problem.jacobian(curvature, True) + np.diag(precision)

        def root(family: Averaged, coef: Floats, tolerance: float) -> tuple[Floats, bool]:
            coef, self.inverse = find_root(
                partial(equations, family), coef, tolerance, quick=_QUICK, inverse=self.inverse
            )
            return coef, self.inverse is not None

        return self.alternate(start, root, tolerance)

    def alternate(self, start: Iterate, root: RootFinder, tolerance: float) -> Iterate:
        """Find the coefficients by `root` and update the state, until it stays put."""
        coef, state, _ = start
        relaxation, last, size = 1.0, None, _SETTLING
        for _ in range(_MOST_ROUNDS):
            # The coefficients need be no more settled than the state.
            within = max(tolerance, size) if size <= _SETTLING else tolerance
            before, (coef, solved) = coef, root(self.family(state), coef, within)
            if not solved:
                break
            change = np.arcsinh(self.update(coef, state)) - np.arcsinh(state)
            exact = within == tolerance or np.linalg.norm(coef - before) < tolerance
            if (size := np.abs(change).max()) < tolerance and exact:
                return Iterate(coef, state, True)
            if last is not None:  # Aitken's rule damps a swing and hastens a crawl.
                turn = last - change
                relaxation *= np.vdot(last, turn) / max(np.vdot(turn, turn), 1e-300)
                relaxation = min(max(relaxation, 0.02), 2.0) if relaxation > 0 else 1.0
            relaxation = min(relaxation, 1 / max(size, tolerance))
            moved = np.sinh(np.arcsinh(state) + relaxation * change)
            coef = self.carry(coef, np.mean(self.s2(state)), np.mean(self.s2(moved)))
            state, last = moved, change
        return Iterate(coef, state, False)

    def carry(self, coef: Floats, old: float, new: float) -> Floats:
        """Move the coefficients so that a new s2 leaves the means nearly as they were."""
        if self.flattening:
            return coef * np.sqrt((1 + self.flattening * new) / (1 + self.flattening * old))
        coef = coef.copy()
        if self.problem.intercept:
            coef[0] += (old - new) / 2 / self.problem.exog[:1, :1].item()
        return coef

    def steadied(self, estimate: float, state: Floats, information: Floats, noise: Floats) -> float:
        """Return the mean s2 to use next, given its estimate.

        Binary slopes scale as ``1 / sqrt(r)``, with ``r = 1 / (1 + flattening * s2)``, and the
        estimate of r is nearly normal and can reach zero. It is replaced by its posterior mode
        under a prior proportional to r. `noise` is what multiplies the score in the estimate.
        """
        if not self.flattening:
            return estimate
        weights = self.problem.weights * information
        total = weights.sum()
        rate = self.flattening / (1 + self.flattening * np.sum(weights * self.s2(state)) / total)
        r = max(1 - rate * estimate, 0.0)
        se = rate * np.sqrt(weights @ (self.problem.weights * noise**2)) / total
        return (2 / max(r + np.hypot(r, 2 * se), 1e-6) - 1) / self.flattening

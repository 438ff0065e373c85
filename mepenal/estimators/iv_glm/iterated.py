"""The default estimator: optimal weights, iterated, for a normal latent error.

With ``v`` the first stage's residuals, ``b`` a row's slopes and ``S`` the covariance of the latent
error, the equations are sums of ``a X (y - M0)`` and of ``a ((y - M0) v - M1 S b)``.
"""

from functools import partial

import numpy as np
from scipy.linalg import eigh

from mepenal.estimators.iv_glm.alternation import Iterate, Method
from mepenal.estimators.iv_glm.problem import LatentProblem, Linearized
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.outcomes.averaged import LARGEST_S2


class Iterated(Method):
    """The state is s2, the variance that the latent error adds to the linear predictor."""

    def basis(self, slopes: Floats) -> Floats:
        """Return matrices whose combinations are the part of S that the slopes reveal.

        That part is ``S b`` for every row's ``b``, which without interactions is one vector.
        """
        spread = self.problem.correlation
        sizes, axes = eigh(spread @ slopes.T @ slopes @ spread, spread, check_finite=False)
        axes = (spread @ axes).T[::-1]
        rank = max(int((sizes > 1e-10 * sizes[-1]).sum()), 1)
        halves = [np.outer(axes[i], other) for i in range(rank) for other in axes[i:]]
        return np.array([(half + half.T) / 2 for half in halves])

    def direction_of_change(self) -> Floats:
        """Return the direction in which S moves when s2 is steadied or bounded."""
        return self.problem.correlation

    def latent_covariance(self, coef: Floats, state: Floats) -> Floats:
        """Solve the second equations, which are linear in S, and steady the s2 that results."""
        problem, family = self.problem, self.family(state)
        eta, slopes = problem.predictor(coef), problem.slopes(coef)
        information = family.information(eta)
        pooled = problem.pool(information)
        basis = self.basis(slopes)
        crosses, multipliers = self.directions(slopes, basis)
        matrix = np.einsum("ilp,imp->lm", multipliers, crosses * self.reach(state, eta, pooled))
        score = family.loss(problem.y, eta).score
        target = np.einsum("ilp,ip->l", multipliers, problem.pool(problem.residuals, score))
        latent = np.tensordot(np.linalg.lstsq(matrix, target, rcond=None)[0], basis, 1)

        along = self.direction_of_change()
        s2, most = (pooled @ quadratic(slopes, s) / pooled.sum() for s in (latent, along))
        wanted = self.steadied(s2, state, information, row_dots(slopes, problem.residuals))
        # At zero the weights for counts would leap from the many rows to the few largest.
        least = 0.0 if self.flattening else most / len(eta)
        return latent + (min(max(wanted, least), most) - s2) / max(most, 1e-300) * along

    def reach(self, state: Floats, eta: Floats, pooled_information: Floats) -> Floats:
        """Return the pooled ``a M1`` of each variable, of shape (1 or n, 1, 1 or p)."""
        return pooled_information[:, None, None]

    def directions(self, slopes: Floats, basis: Floats) -> tuple[Floats, Floats]:
        """Return ``S b`` at each matrix of the basis, and the multipliers of the equations."""
        crosses = np.tensordot(slopes, basis, (1, 1))
        return crosses, crosses @ np.linalg.inv(self.problem.correlation)

    def update(self, coef: Floats, state: Floats) -> Floats:
        slopes, latent = self.problem.slopes(coef), self.latent_covariance(coef, state)
        return bounded_s2(self.problem, slopes, latent)[:, None]

    def linearize(self, solution: Iterate) -> Linearized:
        """Differentiate as Theorem 4 of Xue (2020) does.

        In the first stage's share the multipliers are held fixed, as in two-stage least squares.
        """
        problem, family = self.problem, self.family(solution.state)
        eta, slopes = problem.predictor(solution.coef), problem.slopes(solution.coef)
        latent = self.latent_covariance(solution.coef, solution.state)
        crosses, multipliers = self.directions(slopes, basis := self.basis(slopes))
        _, score, curvature = family.loss(problem.y, eta)
        information, change = family.information(eta), family.sensitivity(problem.y, eta)
        k, cross = len(solution.coef), slopes @ latent
        columns, weights = RowVectors.of(problem.multipliers), problem.weights
        observed = row_dots(multipliers, problem.residuals[:, None]).T
        expected = row_dots(multipliers, cross[:, None]).T

        def combine(of_score: Floats, of_information: Floats) -> RowVectors:
            return columns.times(of_score).beside(observed * of_score - expected * of_information)

        by_eta = combine(-curvature, change.information_eta)
        by_s2 = combine(change.score_s2, change.information_s2)
        s2_by_slopes = 2 * (problem.modifiers[:, :, None] * cross[:, None]).reshape(len(cross), -1)
        by_coef = by_eta.products(weights, RowVectors.of(problem.exog))
        by_coef += by_s2.total(s2_by_slopes.T * weights).T @ problem.loadings.reshape(-1, k)
        by_nuisance = by_s2.total(row_dots(crosses, slopes[:, None]).T * weights).T
        pooled = multipliers * problem.pool(information)[:, None, None]
        by_coef[k:] -= problem.in_coef(pooled @ latent)
        by_nuisance[k:] -= np.einsum("ilp,imp->lm", pooled, crosses)

        def direct(j: int) -> tuple[Floats, Floats]:
            by_modifier = self.directions(problem.loadings @ solution.coef, basis)[1][:, :, j]
            return score * problem.modifiers.T, np.pad(-by_modifier, [(0, 0), (k, 0)])

        jacobian, shares = np.hstack([by_coef, by_nuisance]), problem.shares
        s2_gradient = np.r_[
            shares @ s2_by_slopes @ problem.loadings.reshape(-1, k),
            shares @ row_dots(crosses, slopes[:, None]),
        ]
        s2 = float(shares @ solution.state[:, 0])
        scores, held = combine(score, information), partial(combine, -information, change.bend)
        return Linearized(scores, jacobian, held, slopes, direct, s2, s2_gradient)


def row_dots(left: Floats, right: Floats) -> Floats:
    """Return the inner products along the last axis."""
    return np.einsum("...p,...p->...", left, right)


def quadratic(slopes: Floats, matrix: Floats) -> Floats:
    """Return ``b' matrix b`` for each row ``b``."""
    return row_dots(slopes @ matrix, slopes)


def bounded_s2(problem: LatentProblem, slopes: Floats, latent: Floats) -> Floats:
    """Return each row's s2, which cannot exceed its value under no measurement error."""
    most = np.minimum(quadratic(slopes, problem.correlation), LARGEST_S2)
    return quadratic(slopes, latent).clip(0, most)

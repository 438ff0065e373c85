"""The objective of Xue (2020): the sum of ``rho' A rho / 2`` over the rows.

``rho`` holds y and ``y x*`` less their means given the instruments. ``A`` is the identity, or
in a second step the inverse of the mean of ``rho rho'`` at the first step's estimate.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mepenal.estimators.iv_glm.alternation import Held, Iterate
from mepenal.estimators.iv_glm.iterated import Iterated, bounded_s2, quadratic, row_dots
from mepenal.estimators.iv_glm.latent import Integrator, latent_moments
from mepenal.estimators.iv_glm.problem import Linearized, RowInputs, difference, row_derivatives
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import laid_out
from mepenal.outcomes.averaged import average
from mepenal.outcomes.families import Family, RowLoss

# Keeps finite differences clear of the bounds on the latent variances.
_MARGIN = 1e-4
# A linear predictor with this standard deviation is on its way to infinity.
_DIVERGED = 50.0


class Objective:
    """The objective in the coefficients and in the latent error's covariance.

    A solution's state holds the coordinates of that covariance.

    Parameters
    ----------
    method : Iterated
        The default estimator of the same problem.
    default : Iterate
        Its solution, where the search starts.
    measured, scale : ndarray
        The mismeasured variables, and their residuals' standard deviations, in the user's units.
    integrators : sequence of Integrator
        None for a normal latent error. With draws, one independent set for each side of the
        quadratic form, which makes it unbiased.
    """

    def __init__(
        self,
        method: Iterated,
        default: Iterate,
        measured: Floats,
        scale: Floats,
        integrators: Sequence[Integrator] = (),
    ) -> None:
        self.problem = method.problem.with_columns(laid_out)
        self.measured, self.scale = measured, scale
        self.sides: Sequence[Integrator | None] = integrators or [None]
        self.basis = method.basis(self.problem.slopes(default.coef))
        self.weight = np.eye(1 + len(scale))
        inverse = np.linalg.inv(method.direction_of_change())
        variances = np.einsum("lpq,pq->l", self.basis, inverse) > 0.5
        self.lower, self.upper = np.where(variances, _MARGIN, -1.0), 1 - _MARGIN
        latent = method.latent_covariance(default.coef, default.state).ravel()
        state = np.linalg.lstsq(self.basis.reshape(len(self.basis), -1).T, latent, rcond=None)[0]
        self.start = Iterate(default.coef, state.clip(self.lower, self.upper), False)

    def residuals(self, at: RowInputs, side: Integrator | None) -> Floats:
        """Return rho."""
        if side is None:
            latent = np.tensordot(at.nuisance, self.basis, 1)
            s2 = bounded_s2(self.problem, at.slopes, latent)
            family = average(self.problem.family, s2[0] if len(s2) == 1 else s2)
            mean, cross = family.mean(at.eta), family.slope(at.eta)[:, None] * (at.slopes @ latent)
        else:
            mean, cross = latent_moments(side, at)
        first = (self.problem.y - mean)[:, None]
        second = first * self.measured + (mean[:, None] * at.residuals - cross) * self.scale
        return np.hstack([first, second])

    def sided(self, at: RowInputs) -> Floats:
        """Return rho for each side of the quadratic form, or once if they are the same."""
        return np.array([self.residuals(at, side) for side in self.sides])

    def rows(self, at: RowInputs) -> Floats:
        """Return each row's share of the objective, as a column."""
        sides = self.sided(at)
        return row_dots(sides[0] @ self.weight, sides[-1])[:, None] / 2

    def mean_s2(self, solution: Iterate) -> float:
        """Return the mean variance that the latent error adds to the linear predictor."""
        latent = np.tensordot(solution.state, self.basis, 1)
        return float(bounded_s2(self.problem, self.problem.slopes(solution.coef), latent).mean())

    def reweight(self, solution: Iterate) -> None:
        """Take the weights of the second step from the solution of the first."""
        rho = self.residuals(self.problem.point(solution.coef, solution.state), self.sides[0])
        products = rho.T * self.problem.weights @ rho / len(rho)
        units = np.outer(*[np.sqrt(products.diagonal())] * 2)
        self.weight = np.linalg.pinv(products / units, hermitian=True) / units
        self.start = solution

    def hold(self) -> Held:
        """Return the objective as a loss in the predictor, with the rest held at the start."""
        at = self.problem.point(self.start.coef, self.start.state)
        return Held(_HeldObjective(self, at), self.problem.offset, at.slopes)

    def linearize(self, solution: Iterate) -> Linearized:
        """Return minus each row's gradient, with the Gauss-Newton derivative."""
        at = self.problem.point(solution.coef, solution.state)
        multipliers = [self.weight @ self._derivative(at, side) for side in self.sides[::-1]]

        def equations(at: RowInputs) -> Floats:
            pairs = zip(multipliers, self.sides, strict=True)
            total = sum(np.einsum("irk,ir->ik", m, self.residuals(at, side)) for m, side in pairs)
            return np.divide(total, -len(self.sides))

        def s2(at: RowInputs) -> Floats:
            return quadratic(at.slopes, np.tensordot(at.nuisance, self.basis, 1))

        return self.problem.linearize(equations, solution.coef, solution.state, s2)

    def _derivative(self, at: RowInputs, side: Integrator | None) -> Floats:
        problem = self.problem
        by_eta, by_slopes, by_nuisance = row_derivatives(lambda at: self.residuals(at, side), at)
        by_coef = by_eta[:, :, None] * problem.exog[:, None]
        by_coef += np.stack(by_slopes, 2) @ np.tensordot(problem.modifiers, problem.loadings, 1)
        return np.concatenate([by_coef, np.stack(by_nuisance, 2)], axis=2)

    def solve(self, start: Iterate) -> Iterate:
        """Descend to a local minimum, restarting with a fresh scale until it stays put."""
        for _ in range(5):
            start = self._descend(start)
            if np.std(self.problem.exog @ start.coef) > _DIVERGED:
                return start._replace(converged=False)
            if start.converged:
                break
        return start

    def _descend(self, start: Iterate) -> Iterate:
        from scipy.optimize import Bounds, minimize

        problem, k = self.problem, len(start.coef)
        # In these units a step of 1 is about a standard error.
        noise = abs(problem.weights @ self.rows(problem.point(*start[:2]))[:, 0]) / len(problem.y)
        hessian = -self.linearize(start).jacobian / noise
        sizes, axes = np.linalg.eigh(hessian[:k, :k])
        to_coef = axes / np.sqrt(np.maximum(sizes, max(1e-14 * sizes[-1], 1.0)))
        to_state = 1 / np.sqrt(np.maximum(hessian.diagonal()[k:], 1.0))

        def unpack(step: Floats) -> tuple[Floats, Floats]:
            return start.coef + to_coef @ step[:k], start.state + to_state * step[k:]

        def objective(step: Floats) -> tuple[float, Floats]:
            values, (gradient,), *_ = problem.linearize(self.rows, *unpack(step))
            gradient = np.r_[gradient[:k] @ to_coef, gradient[k:] * to_state]
            return problem.weights @ values[:, 0] / noise, gradient / noise

        # The box also stops a trial step from overflowing the mean.
        reach = 5 / np.linalg.norm(to_coef, axis=0)
        lower = np.r_[-reach, (self.lower - start.state) / to_state]
        upper = np.r_[reach, (self.upper - start.state) / to_state]
        limits = {"gtol": 1e-4, "ftol": 1e-14, "maxiter": 25}
        found = minimize(
            objective,
            0 * lower,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(lower, upper),
            options=limits,
        )
        slack = np.abs(np.clip(found.x - found.jac, lower, upper) - found.x).max()
        return Iterate(*unpack(found.x), slack < 1e-3 and np.abs(found.x).max() < 0.1)


class _HeldObjective(Family):
    def __init__(self, objective: Objective, at: RowInputs) -> None:
        self.objective, self.at, self.name = objective, at, "moments"

    def predictor(self, mean: Any) -> Any:
        return self.objective.problem.family.predictor(mean)

    def information(self, eta: Floats) -> Floats:
        return self.loss(self.objective.problem.y, eta).curvature

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        if np.std(eta - self.objective.problem.offset) > _DIVERGED:  # This ends the path.
            return RowLoss(np.full(len(y), 1e150), np.zeros(len(y)), np.zeros(len(y)))
        objective, at = self.objective, self.at._replace(eta=np.minimum(eta, 100.0))
        rho, slope = objective.sided(at), difference(objective.sided, at, "eta")
        weighted, pulls = rho @ objective.weight, slope @ objective.weight
        score = -row_dots(pulls, rho[::-1]).mean(axis=0)
        return RowLoss(row_dots(weighted[0], rho[-1]) / 2, score, row_dots(pulls[0], slope[0]))

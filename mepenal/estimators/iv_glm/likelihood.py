"""The likelihood of the outcome given the measurements, when the measurement error is normal too.

Given the first stage's residuals ``v``, the linear predictor is normal with mean ``X b + k'v`` and
variance ``tau2 = k' Var(v) (bx - k)``. So ``v`` joins the columns, as a control.
"""

from typing import Any

import numpy as np

from mepenal.estimators.iv_glm.alternation import Held, Iterate, Method
from mepenal.estimators.iv_glm.iterated import quadratic, row_dots
from mepenal.estimators.iv_glm.problem import LatentProblem, Linearized, RowInputs
from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import orthonormalize
from mepenal.linalg.matrix import laid_out
from mepenal.outcomes.averaged import LARGEST_S2, Averaged, average
from mepenal.outcomes.families import Family, RowLoss
from mepenal.outcomes.lognormal import SMALLEST_S2, GammaLognormal, PoissonLognormal


class OverdispersedCounts(PoissonLognormal):
    """Counts with a log-normal error of variance ``s2 + extra``, whose mean depends on s2 alone."""

    def __init__(self, family: Family, s2: Any, extra: float) -> None:
        super().__init__(family, s2)
        self.extra = extra

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        total = np.maximum(self.s2 + self.extra, SMALLEST_S2)
        return PoissonLognormal(self.family, total).loss(y, eta + (self.s2 - total) / 2)


class Likelihood(Method):
    """The state holds tau2 and a dispersion.

    That is the variance added to tau2 for counts, and one over the shape for gamma outcomes.
    """

    def __init__(self, problem: LatentProblem) -> None:
        self.plain = problem = problem.with_columns(laid_out)
        controls = self._controls(problem.residuals)
        self.scale = orthonormalize(controls * np.sqrt(problem.weights / len(controls))[:, None])[1]
        super().__init__(problem.with_columns(lambda own: np.c_[own, controls @ self.scale]))
        self.width = problem.exog.shape[1]

    def _controls(self, residuals: Floats) -> Floats:
        return (self.plain.modifiers[:, :, None] * residuals[:, None]).reshape(len(residuals), -1)

    def control_slopes(self, controls: Floats) -> Floats:
        """Return k, of shape (1 or n, p), from the coefficients of the controls."""
        modifiers = self.plain.modifiers
        return modifiers @ (self.scale @ controls).reshape(modifiers.shape[1], -1)

    def start(self, coef: Floats, s2: float) -> Iterate:
        state = np.tile([s2, 0.5], (len(self.plain.modifiers), 1))
        return Iterate(np.pad(coef, (0, len(self.scale))), state, False)

    def hold(self, solution: Iterate) -> Held:
        controls, held = solution.coef[self.width :], super().hold(solution)
        offset = held.offset + self.problem.exog[:, self.width :] @ controls
        return Held(held.family, offset, held.slopes - self.control_slopes(controls))

    def mean_s2(self, solution: Iterate) -> float:
        k = self.control_slopes(solution.coef[self.width :])
        return super().mean_s2(solution) + float(quadratic(k, self.problem.correlation).mean())

    def family(self, state: Floats) -> Averaged:
        return self._family(self.s2(state), state[0, 1])

    def _family(self, tau2: Any, dispersion: float) -> Averaged:
        family = self.plain.family
        if family.counts:
            return OverdispersedCounts(family, tau2, dispersion)
        if not family.binary:
            return GammaLognormal(family, tau2, 1 / max(dispersion, SMALLEST_S2))
        return average(family, tau2)

    def _dispersion_score(self, family: Averaged, eta: Floats, loss: RowLoss) -> Floats:
        if isinstance(family, GammaLognormal):
            return -family.shape * family.shape_score(self.plain.y, eta)
        return (loss.score * (loss.score - 1) - loss.curvature) / 2

    def _least_dispersion(self, tau2: Floats) -> float:
        return SMALLEST_S2 - tau2.mean() * self.plain.family.counts

    def update(self, coef: Floats, state: Floats) -> Floats:
        problem, family = self.problem, self.family(state)
        eta, slopes = problem.predictor(coef), problem.slopes(coef)
        k = self.control_slopes(coef[self.width :])
        tau2 = row_dots(k @ problem.correlation, slopes - k)
        most = quadratic(slopes, problem.correlation) / 4
        dispersion = state[0, 1]
        if self.flattening:
            information = family.information(eta)
            pooled = problem.pool(information)
            mean = pooled @ tau2 / pooled.sum()
            noise = row_dots(slopes - 2 * k, problem.residuals)
            gap = self.steadied(mean, state, information, noise) - mean
            tau2 = tau2 + gap * most * pooled.sum() / max(pooled @ most, 1e-300)
        tau2 = tau2.clip(0, np.minimum(most, LARGEST_S2))
        if not self.flattening:
            # One scoring step for the whole variance, less the share that tau2 has just taken.
            loss = family.loss(problem.y, eta)
            score = problem.weights @ self._dispersion_score(family, eta, loss)
            step = 2 * score / (problem.weights @ loss.curvature**2)
            room = dispersion + np.mean(self.s2(state)) + 0.1
            dispersion += np.clip(step, -room / 2, room) - np.mean(tau2 - self.s2(state))
            dispersion = min(max(dispersion, self._least_dispersion(tau2)), LARGEST_S2)
        return np.column_stack([tau2, np.full(len(tau2), dispersion)])

    def linearize(self, solution: Iterate) -> Linearized:
        """Stack the equations for the coefficients, k, Var(v) and the dispersion."""
        problem, (coef, state, _) = self.plain, solution
        count, upper = len(self.scale), np.triu_indices(len(problem.correlation))
        tau2 = np.maximum(state[:, 0], 2 * SMALLEST_S2)
        # At its bound the dispersion has no equation.
        free = not self.flattening and state[0, 1] > self._least_dispersion(tau2) + 1e-3
        nuisance = np.r_[coef[self.width :], problem.correlation[upper], state[0, 1 : 1 + free]]

        def structural(at: RowInputs) -> Floats:
            spread = np.empty_like(problem.correlation)
            spread[upper] = spread.T[upper] = at.nuisance[count : count + len(upper[0])]
            k = self.control_slopes(at.nuisance[:count])
            return row_dots(k @ spread, at.slopes - k)

        steadying = tau2 - structural(problem.point(coef[: self.width], nuisance))

        def equations(at: RowInputs) -> Floats:
            s2 = self.s2((structural(at) + steadying)[:, None])
            family = self._family(s2, at.nuisance[-1] if free else state[0, 1])
            controls = self._controls(at.residuals) @ self.scale
            eta = at.eta + controls @ at.nuisance[:count]
            loss = family.loss(problem.y, eta)
            products = at.residuals[:, upper[0]] * at.residuals[:, upper[1]]
            return np.column_stack(
                [
                    self.problem.multipliers * loss.score[:, None],
                    products - at.nuisance[count : count + len(upper[0])],
                    *([self._dispersion_score(family, eta, loss)] if free else []),
                ]
            )

        found = problem.linearize(equations, coef[: self.width], nuisance, structural)
        return found._replace(s2=float(problem.shares @ tau2), floor=problem.shares @ steadying)

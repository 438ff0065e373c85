"""The check loss of orthogonal residuals, and its exact minimum."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from mepenal.error_size.loadings import Loadings
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.estimators.quantile.trimming import Trimmed
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import RowVectors
from mepenal.linalg.products import weighted_products

_SMOOTH_STEPS, _MOST_PROGRAMMES = 30, 100


class _State(NamedTuple):
    """By row: the residual u, its scale s, ``y - eta``, and C times the slopes."""

    residuals: Floats
    scale: Floats
    gap: Floats
    shift: Floats


class CheckLoss:
    """The sum of ``rho_tau((y - eta) / s - q)``, with ``s^2 = 1 + b'Cb``.

    The parameters are the coefficients and then q. Where s is the same in all rows, q and the
    intercept are interchangeable; where it is not, only q shifts every residual alike.

    Parameters
    ----------
    problem : ErrorProblem
        The data.
    loadings : Loadings
        With C in place of D.
    tau : float
        The quantile.
    free : ndarray
        The parameters to minimise over.
    rows : Trimmed
        The outliers, and how far to trust them.
    """

    def __init__(
        self, problem: ErrorProblem, loadings: Loadings, tau: float, free: Ints, rows: Trimmed
    ) -> None:
        self.problem, self.loadings, self.tau, self.free = problem, loadings, tau, free
        self.y, self.weights, self.rows = problem.endog, problem.weights * rows.trust, rows

    def residuals(self, params: Floats) -> Floats:
        """Return each row's standardised residual."""
        return self._state(params).residuals

    def minimize(self, params: Floats) -> Floats:
        """Descend on a smoothed loss, and finish exactly by linear programmes."""
        params = self._smooth_minimum(params)
        count = int(2 * np.sqrt(len(self.y) * len(self.free) / 10)) + 5 * len(self.free)
        state = self._state(params)
        value = self._value(state.residuals)
        for _ in range(_MOST_PROGRAMMES):
            step = self._vertex(state, params[-1], count)
            if step is not None:
                reached = self._state(params + step)
                gain = value - self._value(reached.residuals)
                if abs(gain) <= 1e-12 * value:
                    return params + step
                if gain > 0:
                    # The next step is shorter, so fewer rows can change sides.
                    moved = np.abs(reached.residuals - state.residuals).mean()
                    count = 3 * (len(self.free) + int((np.abs(reached.residuals) < moved).sum()))
                    params, state, value = params + step, reached, value - gain
                    continue
            if count >= len(self.y):
                return params
            count *= 2
        raise EstimationError(
            "The orthogonal check loss has no minimum: it keeps falling as the slopes grow. "
            "Check the size of the error."
        )

    def scores(self, params: Floats) -> RowVectors:
        """Return each row's equations for all the parameters, with its effect through C."""
        state = self._state(params)
        width = self._bandwidth(state.residuals)
        # The rows that the fit passes through count for neither side.
        scores = self._gradient(state).times(
            self.rows.trust * self._signs(state.residuals, 1e-6 * width)
        )

        def total(size: ErrorSize) -> Floats:
            moved = self._standardised(state.gap, params, size)
            return self._total(moved, self._signs(moved.residuals, width))

        return self.loadings.size.stack(scores, total)

    def curvature(self, params: Floats, width: float | None = None) -> Floats:
        """Return the second derivatives, in all parameters, of the loss smoothed over a band."""
        state, loadings, exog = self._state(params), self.loadings, self.problem.exog
        width = self._bandwidth(state.residuals) if width is None else width
        near = np.flatnonzero(np.abs(state.residuals) < width)
        total = weighted_products(self._gradient(state).take(near), self.weights[near] / width / 2)
        pull = self.weights * self._signs(state.residuals, width) / state.scale**3
        bent = loadings.back(exog, 1.0, (1.5 * state.gap / state.scale**2 * state.shift.T).T)
        half = loadings.back(exog, 0.0, state.shift).products(pull, bent)
        total[:-1, :-1] += half + half.T - loadings.total(pull * state.gap)
        return total

    def _state(self, params: Floats) -> _State:
        gap = self.y - self.problem.exog @ params[:-1]
        return self._standardised(gap, params, self.loadings.size)

    def _standardised(self, gap: Floats, params: Floats, size: ErrorSize) -> _State:
        shift, variance = size.along(self.loadings.slopes(params[:-1]))
        scale = np.sqrt(1 + variance)
        return _State(gap / scale - params[-1], scale, gap, shift)

    def _gradient(self, state: _State) -> RowVectors:
        """Return minus the derivative of each row's residual."""
        pull = (state.gap / state.scale**3 * state.shift.T).T
        return self.loadings.back(self.problem.exog, 1 / state.scale, pull).beside(np.ones((1, 1)))

    def _total(self, state: _State, signs: Floats) -> Floats:
        return self._gradient(state).total(self.weights * signs)

    def _signs(self, residuals: Floats, width: float) -> Floats:
        return np.clip(residuals / (2 * width), -0.5, 0.5) + (self.tau - 0.5)

    def _value(self, residuals: Floats, width: float = 0.0) -> float:
        sizes = np.abs(residuals)
        if width:
            sizes += np.maximum(width - sizes, 0) ** 2 / (2 * width)
        return float(self.weights @ (sizes / 2 + (self.tau - 0.5) * residuals))

    def _bandwidth(self, residuals: Floats) -> float:
        """Return the half-width of the band that holds Bofinger's (1975) share of the rows."""
        nobs, law, p = len(residuals), NormalDist(), len(self.free)
        z = law.inv_cdf(self.tau)
        share = 2 * (4.5 * law.pdf(z) ** 4 / (2 * z**2 + 1) ** 2 / nobs) ** 0.2
        # As many residuals as parameters are zero by construction.
        rank = min(p + max(int(share * nobs), p), nobs - 1)
        sizes = np.abs(residuals)
        width, mean = np.partition(sizes, rank)[rank], sizes[self.rows.usual].mean()
        return float(width if width > 1e-6 * mean else mean + 1e-300)

    def _smooth_minimum(self, params: Floats) -> Floats:
        state, free = self._state(params), self.free
        band = self._bandwidth(state.residuals)
        inverse = np.linalg.pinv(self.curvature(params, band)[np.ix_(free, free)], hermitian=True)
        # A narrower band leaves the programmes less to do, and the curvature is much the same.
        for width in (band, band / 4):
            value = self._value(state.residuals, width)
            for _ in range(_SMOOTH_STEPS):
                score = self._total(state, self._signs(state.residuals, width))
                step = np.zeros_like(params)
                step[free] = inverse @ score[free]
                reached = self._state(params + step)
                gain = value - self._value(reached.residuals, width)
                if gain > 0:
                    params, state, value = params + step, reached, value - gain
                if gain < 1e-2 * value / len(self.y):
                    break
        return params

    def _vertex(self, state: _State, quantile: float, count: int) -> Floats | None:
        """Return the step that minimises the loss of the linearised residuals.

        Only the `count` rows nearest the fit may change sign; None if that is too few.
        """
        from scipy.optimize import linprog

        residuals, tau = state.residuals, self.tau
        near = np.argpartition(np.abs(residuals), min(count, len(residuals)) - 1)[:count]
        signs = tau - (residuals < 0)
        # Taken where a residual is zero, its gradient puts the fit exactly through that row.
        gradient = self._gradient(state._replace(gap=quantile * state.scale)).take(near)
        rest = self._total(state, signs) - (self.weights[near] * signs[near]) @ gradient
        unit = np.abs(residuals[near]).mean() or 1.0
        # The dual: each near row takes a sign from tau - 1 to tau, and the equations must hold.
        programme = linprog(
            -residuals[near] / unit,
            A_eq=gradient.T[self.free],
            b_eq=-rest[self.free],
            bounds=np.outer(self.weights[near], [tau - 1, tau]),
            method="highs-ds",
            options={"presolve": False},
        )
        if programme.status:
            return None
        step = np.zeros(len(self.problem.columns) + 1)
        step[self.free] = -unit * programme.eqlin.marginals
        return step

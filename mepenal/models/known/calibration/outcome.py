"""The quasi-likelihood fit of a calibrated mean, and its covariance with the first stage."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.averaged import LARGEST_S2, average
from mepenal.core.estimate import Note
from mepenal.core.families import Binomial, Family, Gaussian, LogLink, Poisson
from mepenal.core.linalg import cholesky, cholesky_solve
from mepenal.core.vectors import RowVectors
from mepenal.exceptions import EstimationError, UnstableEstimateWarning
from mepenal.models.known.calibration.mean import CalibratedMean, Fitted
from mepenal.models.known.calibration.stage import Stage
from mepenal.models.known.covariance import with_error
from mepenal.models.known.problem import Solution
from mepenal.models.known.size import ErrorSize

_MOST_STEPS = 100
# The fit stops once its next step is shorter than this many standard errors.
_TOLERANCE = 1e-5
# The first stage's parameters are in standard units.
_STEP = 1e-4


class Point(NamedTuple):
    """The state of the fit at some coefficients.

    The equations are ``gain * (y - mean) * gradient``, where `gain` is one over the variance.
    """

    coef: Floats
    eta: Floats
    fitted: Fitted
    gain: Floats
    gradient: RowVectors
    information: Floats


class Outcome:
    """The second stage.

    Parameters
    ----------
    stage : Stage
        The first.
    integrate : bool
        As in `CalibratedMean`.
    """

    def __init__(self, stage: Stage, integrate: bool) -> None:
        self.stage, self.integrate = stage, integrate
        self.problem = problem = stage.readings.problem
        self.family, self.weights = problem.family, problem.weights
        # Differences of a Gaussian mean would lose their digits to a large offset.
        self.y, self.offset = problem.endog, problem.offset if problem.outcome is None else 0.0
        self.no_nudge = np.zeros(len(problem.variables))
        self.mean = self._mean_at(stage.params, stage.readings.size, self.no_nudge)

    def solve(self) -> Solution:
        """Find the coefficients by Fisher scoring, and their covariance if it is wanted."""
        point = self._maximise()
        cov = self._covariance(point) if self.problem.options.covariance else None
        dispersion = self._dispersion(point) if isinstance(self.family, Gaussian) else 1.0
        return Solution(point.coef, cov, dispersion, notes=self._doubts(point))

    def _doubts(self, point: Point) -> list[Note]:
        # The average of a lognormal is near normal only among more than exp(2 variance) rows.
        blur = point.fitted.blur.mean()
        if not isinstance(self.family, LogLink) or 2 * blur < np.log(len(self.y)):
            return []
        text = (
            f"Given the readings, the log of the mean still has a variance of {blur:.3g}. Its "
            f"average then rests on values too rare for {len(self.y):,} rows, so the slopes may "
            "be too small and the intervals too narrow."
        )
        return [Note(text, UnstableEstimateWarning)]

    def _mean_at(self, params: Floats, size: ErrorSize, nudge: Floats) -> CalibratedMean:
        parts = self.stage.parts(params, size, nudge)
        return CalibratedMean(self.stage.readings, parts, self.integrate)

    def _maximise(self) -> Point:
        problem = self.problem
        point = self._point(problem.naive if problem.start is None else problem.start)
        for _ in range(_MOST_STEPS):
            factor = cholesky(point.information)
            if factor is None or point.fitted.blur.mean() > LARGEST_S2:
                break
            score = point.gradient.total(self.weights * point.gain * (self.y - point.fitted.mean))
            step = cholesky_solve(factor, score)
            if isinstance(self.family, Gaussian):
                # The mean is linear, so one step is exact.
                eta, fitted = self._evaluate(point.coef + step)
                return point._replace(coef=point.coef + step, eta=eta, fitted=fitted)
            decrement, dispersion = float(step @ score), self._dispersion(point)
            if decrement <= _TOLERANCE**2 * max(dispersion, 1e-8) and np.abs(step).max() < 0.01:
                return point
            point = self._descend(point, step, decrement < 0.1 * dispersion)
        cause = (
            "the readings predict the outcome better than an error of this size allows"
            if isinstance(self.family, Binomial)
            else "a few rows dominate a mean this steep, with an error this large"
        )
        raise EstimationError(
            f"The calibrated likelihood has no finite optimum within reach: {cause}. Check the "
            "error's size, or fit fewer terms; integrate=False gives the approximate fit."
        )

    def _descend(self, point: Point, step: Floats, near: bool) -> Point:
        """Halve a step until it lowers the loss, with the working variance held fixed."""
        before = np.inf if near else self._loss(point.fitted.mean, point.fitted.blur)
        step = step / max(np.abs(step).max() / 4, 1)
        for _ in range(30):
            with np.errstate(over="ignore", invalid="ignore"):
                evaluated = self._evaluate(point.coef + step)
                if near or self._loss(evaluated[1].mean, point.fitted.blur) <= before:
                    break
            step = step / 2
        return self._point(point.coef + step, evaluated)

    def _evaluate(self, coef: Floats) -> tuple[Floats, Fitted]:
        eta = self.problem.exog @ coef + self.offset
        return eta, self.mean(self.family, eta, coef)

    def _point(self, coef: Floats, evaluated: tuple[Floats, Fitted] | None = None) -> Point:
        eta, fitted = evaluated or self._evaluate(coef)
        gain = 1 / self._working(fitted.blur).variance(self._inside(fitted.mean))
        gradient = self.problem.vectors(fitted.slope, fitted.pull)
        return Point(coef, eta, fitted, gain, gradient, gradient.products(self.weights * gain))

    def _working(self, blur: Floats) -> Family:
        """Return the family that weights the rows; the error makes counts overdispersed."""
        return average(self.family, blur) if self._counts() else self.family

    def _counts(self) -> bool:
        return self.integrate and isinstance(self.family, Poisson)

    def _inside(self, mean: Floats) -> Floats:
        if isinstance(self.family, Binomial):
            return mean.clip(1e-15, 1 - 1e-15)
        return mean if isinstance(self.family, Gaussian) else mean.clip(1e-100, 1e100)

    def _loss(self, mean: Floats, blur: Floats) -> float:
        eta = self.family.predictor(self._inside(mean)) - (blur / 2 if self._counts() else 0)
        return float(self.weights @ self._working(blur).loss(self.y, eta).value)

    def _dispersion(self, point: Point) -> float:
        if not self.family.has_dispersion:
            return 1.0
        return self.weights @ (point.gain * (self.y - point.fitted.mean) ** 2) / len(self.y)

    def _covariance(self, point: Point) -> Floats | None:
        """Return the stacked sandwich, with the first stage's equations folded into each row's."""
        stage, size, still = self.stage, self.stage.readings.size, self.no_nudge
        gradient, weights, nobs = point.gradient, self.weights * point.gain, len(self.y)

        def fall(params: Floats, size: ErrorSize, nudge: Floats) -> Floats:
            """Return the change in each row's weighted residual under another first stage."""
            moved = self._mean_at(params, size, nudge)(self.family, point.eta, point.coef, False)
            return weights * (point.fitted.mean - moved.mean)

        scores = gradient.times(point.gain * (self.y - point.fitted.mean))
        steps = _STEP * np.eye(len(stage.params))
        falls = np.reshape([fall(stage.params + step, size, still) for step in steps], (-1, nobs))
        scores = scores.plus(stage.influence, gradient.total(falls) / _STEP)
        scores = with_error(scores, size, lambda at: gradient.total(fall(stage.params, at, still)))
        parts = [scores]
        if stage.basis.width:
            for nudge, residual in zip(_STEP * np.eye(len(still)), stage.residual, strict=True):
                effect = stage.basis.products(fall(stage.params, size, nudge) / _STEP, gradient)
                parts.append(stage.basis.times(residual / nobs) @ effect)
        return self.problem.sandwich(parts, point.information)

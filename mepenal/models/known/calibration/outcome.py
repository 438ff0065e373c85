"""The quasi-likelihood fit of a calibrated mean, and its covariance with the first stage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.averaged import LARGEST_S2, average
from mepenal.core.families import Binomial, Family, Gaussian, Poisson
from mepenal.core.linalg import cholesky, cholesky_solve
from mepenal.exceptions import EstimationError
from mepenal.models.known.calibration.mean import CalibratedMean, Fitted
from mepenal.models.known.calibration.stage import Stage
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
    gradient: Floats
    information: Floats


class Outcome:
    """The second stage.

    Parameters
    ----------
    stage : Stage
        The first.
    curved, integrate : bool
        As in `CalibratedMean`.
    """

    def __init__(self, stage: Stage, curved: bool, integrate: bool) -> None:
        self.stage, self.curved, self.integrate = stage, curved, integrate
        self.problem = problem = stage.readings.problem
        self.family, self.weights = problem.family, problem.weights
        self.y, self.offset = problem.design.endog, problem.offset
        if isinstance(self.family, Gaussian):
            # Differences of the mean would lose their digits to a large offset.
            self.y, self.offset = self.y - self.offset, 0.0
        self.no_nudge = np.zeros(len(stage.readings.variables))
        self.mean = self._mean_at(stage.params, stage.readings.size, self.no_nudge)

    def solve(self) -> Solution:
        """Find the coefficients by Fisher scoring, and their covariance if it is wanted."""
        point = self._maximise()
        cov = self._covariance(point) if self.problem.options.covariance else None
        dispersion = self._dispersion(point) if isinstance(self.family, Gaussian) else 1.0
        return Solution(point.coef, cov, dispersion)

    def _mean_at(self, params: Floats, size: ErrorSize, nudge: Floats) -> CalibratedMean:
        parts = self.stage.parts(params, size, nudge)
        return CalibratedMean(self.stage.readings, parts, self.curved, self.integrate)

    def _maximise(self) -> Point:
        problem = self.problem
        point = self._point(problem.naive if problem.start is None else problem.start)
        for _ in range(_MOST_STEPS):
            factor = cholesky(point.information)
            if factor is None or point.fitted.blur.mean() > LARGEST_S2:
                break
            score = (self.weights * point.gain * (self.y - point.fitted.mean)) @ point.gradient
            step = cholesky_solve(factor, score)
            if isinstance(self.family, Gaussian):
                # The mean is linear, so one step is exact.
                eta, fitted = self._evaluate(point.coef + step)
                return point._replace(coef=point.coef + step, eta=eta, fitted=fitted)
            decrement, dispersion = step @ score, self._dispersion(point)
            if decrement <= _TOLERANCE**2 * max(dispersion, 1e-8) and np.abs(step).max() < 0.01:
                return point
            point = self._descend(point, step, decrement < 0.1 * dispersion)
        raise EstimationError(
            "The calibrated likelihood has no finite optimum: the readings predict the outcome "
            "better than an error of this size allows. Check that size, or fit fewer terms; "
            "integrate=False gives the approximate fit."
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
        gradient = (self.mean.to_slopes.T @ fitted.pull.T).T
        gradient += fitted.slope[:, None] * self.problem.exog
        scaled = gradient * np.sqrt(self.weights * gain)[:, None]
        return Point(coef, eta, fitted, gain, gradient, scaled.T @ scaled)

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
        return self.weights @ self._working(blur).loss(self.y, eta).value

    def _dispersion(self, point: Point) -> float:
        if not self.family.has_dispersion:
            return 1.0
        return self.weights @ (point.gain * (self.y - point.fitted.mean) ** 2) / len(self.y)

    def _covariance(self, point: Point) -> Floats | None:
        """Return the stacked sandwich, with the first stage's equations folded into each row's."""
        stage, design = self.stage, self.problem.design
        # By how much the equations' sum falls when a row's mean rises.
        lever = point.gradient.T * (self.weights * point.gain)
        scores = point.gradient.T * (point.gain * (self.y - point.fitted.mean))
        size = stage.readings.size
        changes = self._changes(point)
        if stage.basis.shape[1] or stage.constant:
            for residual, change in zip(stage.residual.T, changes, strict=False):
                effect = (lever * change) @ stage.basis @ stage.basis.T
                if stage.constant:
                    effect += (lever @ change)[:, None]
                effect *= residual / design.nobs
                scores -= effect
        influences = [stage.influence] + ([] if size.influence is None else [size.influence])
        if effects := [lever @ change for change in changes]:
            scores -= np.transpose(effects) @ np.hstack(influences).T
        return self.problem.sandwich(scores.T, point.information)

    def _changes(self, point: Point) -> Iterator[Floats]:
        """Yield the mean's derivatives in the regression, the stage's parameters, and D."""
        stage, size, still = self.stage, self.stage.readings.size, self.no_nudge

        def change(params: Floats, size: ErrorSize, nudge: Floats, step: float) -> Floats:
            moved = self._mean_at(params, size, nudge)(self.family, point.eta, point.coef, False)
            return (moved.mean - point.fitted.mean) / step

        if stage.basis.shape[1] or stage.constant:
            for nudge in _STEP * np.eye(len(still)):
                yield change(stage.params, size, nudge, _STEP)
        for step in _STEP * np.eye(len(stage.params)):
            yield change(stage.params + step, size, still, _STEP)
        if size.influence is not None:
            units = _STEP * stage.readings.scale[size.first] * stage.readings.scale[size.second]
            for step, unit in zip(np.diag(units), units, strict=True):
                yield change(stage.params, size.at(size.params + step), still, unit)

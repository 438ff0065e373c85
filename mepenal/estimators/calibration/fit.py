"""The quasi-likelihood fit of a calibrated mean, and its equations stacked with the first stage."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mepenal.error_size.occasions import TOLERABLE_BIAS
from mepenal.estimators.calibration.mean import CalibratedMean, Fitted
from mepenal.estimators.calibration.stage import Part, TrueValues
from mepenal.estimators.known.problem import Correction
from mepenal.exceptions import EstimationError, IdentificationError, Note
from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import cholesky, cholesky_solve
from mepenal.linalg.matrix import RowVectors
from mepenal.outcomes.averaged import LARGEST_S2, average
from mepenal.outcomes.families import Family
from mepenal.variance.equations import Equations

_MOST_STEPS = 100
# The fit stops once its next step is shorter than this many standard errors.
_TOLERANCE = 1e-5
_WINS = (
    "The readings are not normal, yet the linear first stage fits the outcome {}better than a "
    "mixture. Their error may grow with their size; if so, describe it on a log scale."
)
# A gain in deviance that would be significant at 5%.
_CLEAR_GAIN = 3.84


class ScoringState(NamedTuple):
    """The state of the fit at some coefficients.

    The equations are ``gain * (y - mean) * gradient``, where `gain` is one over the variance.
    """

    coef: Floats
    eta: Floats
    fitted: Fitted
    gain: Floats
    gradient: RowVectors
    information: Floats


class QuasiLikelihood:
    """The second stage.

    Parameters
    ----------
    stage : TrueValues
        The first.
    integrate : bool
        As in `CalibratedMean`.
    """

    #: The state at the solution, after `solve`.
    point: ScoringState

    def __init__(self, stage: TrueValues, integrate: bool) -> None:
        self.stage, self.integrate = stage, integrate
        self.problem = problem = stage.readings.problem
        self.family, self.weights = problem.family, problem.weights
        # Differences of a Gaussian mean would lose their digits to a large offset.
        self.y, self.offset = problem.endog, problem.offset if not problem.family.linear else 0.0
        self.mean = self._mean_under(stage.law())

    def solve(self) -> Correction:
        """Find the coefficients by Fisher scoring."""
        self.point = point = self._maximise()
        dispersion = self.dispersion(point) if self.family.linear else 1.0
        equations, options = partial(self._equations, point), self.problem.options
        found = Correction(point.coef, equations, dispersion, fitted=partial(self._fitted, point))
        if options.covariance:  # A resample is not refused for what chance adds to it.
            self._require_rows(point)
        shaped = self.integrate or self.problem.curved
        if shaped and options.covariance and (widest := self.stage.widest()) is not None:
            text = "With one reference reading, the intercept takes the predictions as exact."
            if options.settings["integrate"]:
                move = self._require_settled(point, found.solved, widest)
                found.bias = lambda: move[:, None]
                text += " The default errors allow for any scatter about them."
            found.details.notes.append(Note(text))
        return found

    def misfit(self) -> float:
        """Return half the deviance of the solution's mean given the readings, plus a constant."""
        eta = self.family.predictor(self._inside(self.point.fitted.mean))
        return float(self.weights @ self.family.loss(self.y, eta).value)

    def _fitted(self, point: ScoringState) -> Floats:
        """Return the regression of the calibrated columns on the measured ones."""
        problem, (_, slope, pull, _) = self.problem, point.fitted
        measured, weights = RowVectors.of(problem.exog).times(slope), self.weights * point.gain
        moved, identity = measured.total(weights * pull).T @ problem.mixing, np.eye(measured.width)
        squares = len(self.y) * identity if self.family.linear else measured.products(weights)
        return identity + np.linalg.solve(squares, moved)

    def _require_rows(self, point: ScoringState) -> None:
        # The average of a lognormal is near normal only among more than exp(2 variance) rows.
        eta_variance = point.fitted.eta_variance.mean()
        if self.family.link == "log" and 2 * eta_variance >= np.log(len(self.y)):
            raise EstimationError(
                f"Given the readings, the log of the mean still has a variance of "
                f"{eta_variance:.3g}. Its average then rests on values too rare for "
                f"{len(self.y):,} rows, so intervals would be too narrow. Check the error's size; "
                "integrate=False gives the approximate fit."
            )

    def _mean_under(self, law: list[Part]) -> CalibratedMean:
        return CalibratedMean(self.stage.readings, law, self.integrate, self.stage.tilt)

    def _maximise(self) -> ScoringState:
        point = self._point(self.stage.start())
        for _ in range(_MOST_STEPS):
            factor = cholesky(point.information)
            if factor is None or point.fitted.eta_variance.mean() > LARGEST_S2:
                break
            score = point.gradient.total(self.weights * point.gain * (self.y - point.fitted.mean))
            step = cholesky_solve(factor, score)
            if self.family.linear:
                # The mean is linear, so one step is exact.
                eta, fitted = self._evaluate(point.coef + step)
                return point._replace(coef=point.coef + step, eta=eta, fitted=fitted)
            decrement, dispersion = float(step @ score), self.dispersion(point)
            if (
                decrement <= _TOLERANCE**2 * max(dispersion, 1e-8)
                and self._reach(point, step) < 0.01
            ):
                return point
            point = self._descend(point, step, decrement < 0.1 * dispersion)
        cause = (
            "the readings predict the outcome better than an error of this size allows"
            if self.family.binary
            else "a few rows dominate a mean this steep, with an error this large"
        )
        raise EstimationError(
            f"The calibrated likelihood has no finite optimum within reach: {cause}. Check the "
            "error's size, or fit fewer terms; integrate=False gives the approximate fit."
        )

    def _descend(self, point: ScoringState, step: Floats, near: bool) -> ScoringState:
        """Halve a step until it lowers the loss, with the working variance held fixed."""
        before = np.inf if near else self._loss(point.fitted.mean, point.fitted.eta_variance)
        step = step / max(self._reach(point, step) / 4, 1)
        for _ in range(30):
            with np.errstate(all="ignore"):
                evaluated = self._evaluate(point.coef + step)
                if near or self._loss(evaluated[1].mean, point.fitted.eta_variance) <= before:
                    break
            step = step / 2
        return self._point(point.coef + step, evaluated)

    def _reach(self, point: ScoringState, step: Floats) -> float:
        """Return how far a step moves the linear predictor, whatever the true values' units."""
        squares = self.weights @ (point.gain * point.fitted.slope**2)
        return float(np.sqrt(step @ point.information @ step / squares))

    def _evaluate(self, coef: Floats) -> tuple[Floats, Fitted]:
        eta = self.problem.exog @ coef + self.offset
        return eta, self.mean(self.family, eta, coef)

    def _point(self, coef: Floats, evaluated: tuple[Floats, Fitted] | None = None) -> ScoringState:
        eta, fitted = evaluated or self._evaluate(coef)
        gain = 1 / self._working(fitted.eta_variance).variance(self._inside(fitted.mean))
        gradient = self.problem.vectors(fitted.slope, fitted.pull)
        return ScoringState(
            coef, eta, fitted, gain, gradient, gradient.products(self.weights * gain)
        )

    def _working(self, eta_variance: Floats) -> Family:
        """Return the family that weights the rows; the error makes counts overdispersed."""
        return average(self.family, eta_variance) if self._counts() else self.family

    def _counts(self) -> bool:
        return self.integrate and self.family.counts

    def _inside(self, mean: Floats) -> Floats:
        if self.family.binary:
            return mean.clip(1e-15, 1 - 1e-15)
        return mean if self.family.linear else mean.clip(1e-100, 1e100)

    def _loss(self, mean: Floats, eta_variance: Floats) -> float:
        eta = self.family.predictor(self._inside(mean)) - (
            eta_variance / 2 if self._counts() else 0
        )
        return float(self.weights @ self._working(eta_variance).loss(self.y, eta).value)

    def dispersion(self, point: ScoringState) -> float:
        """Return the mean squared Pearson residual, or 1 if the family fixes it."""
        if not self.family.has_dispersion:
            return 1.0
        return self.weights @ (point.gain * (self.y - point.fitted.mean) ** 2) / len(self.y)

    def _equations(self, point: ScoringState) -> Equations:
        scores = point.gradient.times(point.gain * (self.y - point.fitted.mean))
        return self.stage.equations(scores, point.information, partial(self._change, point))

    def _change(self, point: ScoringState, law: list[Part]) -> RowVectors:
        moved = self._mean_under(law)(self.family, point.eta, point.coef, False)
        return point.gradient.times(point.gain * (point.fitted.mean - moved.mean))

    def _require_settled(self, point: ScoringState, equations: Equations, widest: Floats) -> Floats:
        """Return the move under another law that the data allow, unless a slope's is noticeable."""
        problem, change = self.problem, self._change(point, self.stage.law(widest))
        move = np.linalg.solve(point.information, change.total(self.weights))
        slopes = problem.whiten[int(problem.design.intercept) :]
        moves = np.abs(slopes @ move)
        moves /= np.sqrt((slopes @ problem.sandwich(equations) * slopes).sum(axis=1))
        if moves.max() > TOLERABLE_BIAS:
            raise IdentificationError(
                "A single reference reading does not say how far the true values scatter about "
                f"their prediction, and here that could move a slope by {moves.max():.1f} standard "
                "errors. Give a second reference for some people; or integrate=False for the "
                "plug-in estimate, which shrinks a strong logistic slope."
            )
        return move


def best_fit(stages: list[TrueValues], integrate: bool) -> tuple[TrueValues, Correction]:
    """Fit the outcome after each of one or two first stages, and keep the lower deviance.

    A mixture mistakes large multiplicative errors for true values, and a linear stage corrects a
    skewed variable too much. Another sample might favour the other, so the covariance gains the
    squared distance to it, times its Akaike weight (Buckland, Burnham and Augustin 1997).
    """
    fits, failures = [], []
    for stage in stages:
        try:
            fits.append((fit := QuasiLikelihood(stage, integrate), fit.solve()))
        except EstimationError as error:
            failures.append(error)
    if not fits:
        raise failures[0]
    (fit, solution), gain = fits[0], np.inf
    if len(fits) > 1:
        (fit, solution), (other, _) = sorted(fits, key=lambda each: each[0].misfit())
        gain = 2 * (other.misfit() - fit.misfit()) / fit.dispersion(fit.point)
        odds = np.exp(-gain / 2)
        change = np.sqrt(odds / (1 + odds)) * (other.point.coef - solution.coef)
        solution = solution.allowing(lambda: change[:, None])
    if fit.stage is not stages[0]:
        solution.details.error_grows = clear = bool(gain > _CLEAR_GAIN)
        solution.details.notes.append(Note(_WINS.format("clearly " * clear)))
    return fit.stage, solution

"""Calibration for categories: average the outcome's mean over each row's true level."""

from dataclasses import replace
from functools import cache

import numpy as np

from mepenal.estimators.cox.baseline import Inflation
from mepenal.estimators.cox.calibration import refuse_late_entry, with_strata
from mepenal.estimators.cox.likelihood import Likelihood, Nodes, maximise
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.readings import exact_basis
from mepenal.estimators.known.roots import Scores, stable_root
from mepenal.estimators.labels.phases import TRUE
from mepenal.estimators.labels.scores import LABEL, Levels, solved
from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Details
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors, cross_products, laid_out
from mepenal.solvers.roots import Evaluation
from mepenal.variance.equations import Equations, Nuisance, stacked

# The precision of a prior, with a standard deviation of 30, that keeps an empty cell's odds finite.
_PRIOR = 1e-3
_STEP = 1e-4


class Chances:
    """A multinomial logit of the true level, and each row's chances given what is known of it.

    With a `matrix`, it is on the exact columns, and the label is evidence. Without one, it is on
    the label too, and the evidence is the true level of the validated rows.

    Attributes
    ----------
    posterior : ndarray
        The chances by level and row.
    """

    def __init__(self, levels: Levels, matrix: Floats | None) -> None:
        problem, count = levels.problem, len(levels.changes)
        exact = with_strata(problem) if problem.family.survival else exact_basis(problem)
        if matrix is None:
            truth = problem.design.extra[TRUE + LABEL]
            evidence = (truth == np.arange(count)[:, None]) | np.isnan(truth)
            first = np.eye(count)[levels.labels][:, np.unique(levels.labels)]
        else:
            evidence, first = matrix[levels.labels].T, np.ones((problem.design.nobs, 1))
        features = np.vstack([first.T, laid_out(exact).T]).T
        rows = np.flatnonzero(~np.isnan(truth)) if matrix is None else slice(None)
        self.features, self.weights = features[rows], problem.weights[rows]
        self._evidence = evidence[:, rows]
        params = stable_root(self._evaluate, np.zeros((count - 1) * features.shape[1]))
        if params is None:
            raise EstimationError(
                "The true levels' chances have no estimate: the rates imply more mistakes than "
                "some group of rows has labels, or too few rows are validated. Check the rates, "
                "or fit fewer terms."
            )
        self._hessian = self._information()
        self.features, self.weights, self._evidence = features, problem.weights, evidence
        self._evaluate(params)

    def _evaluate(self, params: Floats) -> Evaluation:
        odds = params.reshape(-1, self.features.shape[1]) @ self.features.T
        odds = np.vstack([np.zeros(odds.shape[1]), odds])
        odds -= odds.max(axis=0)
        self._prior = prior = np.exp(odds, out=odds)
        prior /= prior.sum(axis=0)
        self.posterior = prior * self._evidence
        self.posterior /= self.posterior.sum(axis=0)
        score = ((self.posterior[1:] - prior[1:]) * self.weights) @ self.features
        return score.ravel() - _PRIOR * params, self._information

    def _information(self) -> Floats:
        """Return the observed information or, away from a maximum, that of known levels."""
        for evidence in 1.0, 0.0:
            prior, posterior, places = self._prior, self.posterior, range(1, len(self._prior))
            blocks = [
                [
                    prior[j] * ((j == k) - prior[k])
                    - evidence * posterior[j] * ((j == k) - posterior[k])
                    for k in places
                ]
                for j in places
            ]
            total = np.block(
                [[cross_products(self.features, self.weights * v) for v in row] for row in blocks]
            )
            total += _PRIOR * np.eye(len(total))
            if np.linalg.eigvalsh(total)[0] > 0:
                break
        return total

    def nuisances(self, slopes: list[RowVectors]) -> list[Nuisance]:
        """Return the logit's effect on some equations, from their rows' slopes in each log odds."""
        features = RowVectors.of(self.features)
        moves = np.vstack([features.products(self.weights, each) for each in slopes])
        effects = np.split(np.linalg.solve(self._hessian, moves), len(slopes))
        residuals = self.posterior[1:] - self._prior[1:]
        return list(map(Nuisance, map(features.times, residuals), effects, strict=True))


def calibrate_levels(problem: ErrorProblem, matrix: Floats | None) -> Correction:
    """Fit the mean given the label by quasi-likelihood, or a Cox model by its likelihood."""
    levels = Levels(problem)
    chances = Chances(levels, matrix)
    if problem.family.survival:
        return _cox(levels, chances)
    family, shares, weights = problem.family, chances.posterior, problem.weights

    def moments(coef: Floats) -> tuple[RowVectors, Floats, Floats, Floats]:
        eta = levels.predictors(coef)
        means = family.mean(eta)
        mean = (shares * means).sum(axis=0)
        residual, gaps = problem.design.endog - mean, means - mean
        within, between = (shares * family.variance(means)).sum(0), (shares * gaps**2).sum(0)
        dispersion = 1.0
        if not family.binary:
            whole = weights @ (residual**2 / within)
            dispersion = max(whole - weights @ (between / within), 0.01 * whole) / len(weights)
        variance = dispersion * within + between + 1e-300
        return levels.vectors(shares * family.slope(eta)), residual, gaps, variance

    def score(coef: Floats) -> Scores:
        slopes, residual, _, variance = moments(coef)
        return Scores(
            slopes.times(residual / variance), lambda: slopes.products(weights / variance)
        )

    found = solved(problem, score)

    @cache
    def equations() -> Equations:
        slopes, residual, gaps, variance = moments(found.coef)
        moves = [slopes.times(-each / variance) for each in (shares * gaps)[1:]]
        rows = stacked(slopes.times(residual / variance), chances.nuisances(moves))
        return Equations.of_rows(rows, slopes.products(weights / variance))

    return replace(found, equations=equations)


def _cox(levels: Levels, chances: Chances) -> Correction:
    problem, shares = levels.problem, chances.posterior
    refuse_late_entry(problem)
    point = maximise(problem, lambda _: Nodes(shares, levels.changes))

    @cache
    def equations() -> Equations:
        scores, slopes = point.scores(point), []
        for step in _STEP * np.eye(len(shares))[1:, :, None]:
            nodes = Nodes(shares * np.exp(step), levels.changes)  # Their scale does not matter.
            moved = Likelihood(problem, nodes, point.coef, point.hazard).scores(point)
            slopes.append(RowVectors.of((moved - scores) / _STEP))
        return Equations.of_rows(stacked(scores, chances.nuisances(slopes)), point.jacobian)

    level = problem.exog @ point.coef + problem.offset - np.log(point.risk)
    details = Details(risk=Inflation(problem.params(point.coef), level))
    return Correction(point.coef, equations, details=details)

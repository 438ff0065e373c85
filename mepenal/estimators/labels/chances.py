"""Calibration for categories: average the outcome's mean over each row's true level."""

from dataclasses import replace

import numpy as np

from mepenal.estimators.cox.calibration import with_strata
from mepenal.estimators.cox.likelihood import maximise
from mepenal.estimators.known.nodes import Nodes
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.readings import exact_basis
from mepenal.estimators.known.roots import Scores, stable_root
from mepenal.estimators.labels.phases import TRUE
from mepenal.estimators.labels.scores import BY_LEVEL, LABEL, at_levels, labels_of, solved
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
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

    def __init__(self, problem: ErrorProblem, matrix: Floats | None) -> None:
        labels, count = labels_of(problem), problem.design.extra[BY_LEVEL].shape[1]
        exact = with_strata(problem) if problem.family.survival else exact_basis(problem)
        if matrix is None:
            truth = problem.design.extra[TRUE + LABEL]
            evidence = (truth == np.arange(count)[:, None]) | np.isnan(truth)
            features = exact.beside(1.0 * (labels == np.unique(labels)[:, None]))
            rows = np.flatnonzero(~np.isnan(truth))
            self._read(RowVectors.of(features[rows]), problem.weights[rows], evidence[:, rows])
        else:
            evidence, features = matrix.T[:, labels], exact.beside(np.ones((1, 1)))
            self._read(features, problem.weights, evidence)
        start = np.zeros((count - 1, features.width))
        if matrix is not None:  # The last feature is constant, and the labels imply the shares.
            logs = np.log(np.linalg.solve(matrix, np.bincount(labels, None, count)).clip(1))
            start[:, -1] = logs[1:] - logs[0]
        params = stable_root(self._evaluate, start.ravel())
        if params is None:
            raise EstimationError(
                "The true levels' chances have no estimate: the rates imply more mistakes than "
                "some group of rows has labels, or too few rows are validated. Check the rates, "
                "or fit fewer terms."
            )
        self._hessian = self._information()
        if matrix is None:
            self._read(features, problem.weights, evidence)
            self._evaluate(params)

    def _read(self, features: RowVectors, weights: Floats, evidence: Floats) -> None:
        self.features, self.weights, self._evidence = features, weights, evidence

    def _evaluate(self, params: Floats) -> Evaluation:
        by_level = params.reshape(-1, self.features.width)
        odds = np.array([np.zeros(len(self.weights)), *(self.features @ own for own in by_level)])
        odds -= odds.max(axis=0)
        self._prior = prior = np.exp(odds, out=odds)
        prior /= prior.sum(axis=0)
        self.posterior = prior * self._evidence
        self.posterior /= self.posterior.sum(axis=0)
        score = self.features.total((self.posterior[1:] - prior[1:]) * self.weights)
        return score.ravel() - _PRIOR * params, self._information

    def _information(self) -> Floats:
        """Return the observed information or, away from a maximum, that of known levels."""
        prior, posterior, places = self._prior, self.posterior, range(1, len(self._prior))

        def block(j: int, k: int, evidence: float) -> Floats:
            lost = evidence * posterior[j] * ((j == k) - posterior[k])
            return self.features.products(self.weights * (prior[j] * ((j == k) - prior[k]) - lost))

        for evidence in 1.0, 0.0:
            total = np.block([[block(j, k, evidence) for k in places] for j in places])
            total += _PRIOR * np.eye(len(total))
            if np.linalg.eigvalsh(total)[0] > 0:
                break
        return total

    def nuisances(self, slopes: list[RowVectors]) -> list[Nuisance]:
        """Return the logit's effect on some equations, from their rows' slopes in each log odds."""
        moves = np.vstack([self.features.products(self.weights, each) for each in slopes])
        effects = np.split(np.linalg.solve(self._hessian, moves), len(slopes))
        residuals = self.posterior[1:] - self._prior[1:]
        return list(map(Nuisance, map(self.features.times, residuals), effects, strict=True))


def calibrate_levels(problem: ErrorProblem, matrix: Floats | None) -> Correction:
    """Fit the mean given the label by quasi-likelihood, or a Cox model by its likelihood."""
    chances = Chances(problem, matrix)
    levels = at_levels(problem, chances.posterior)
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

    def equations() -> Equations:
        slopes, residual, gaps, variance = moments(found.coef)
        moves = [slopes.times(-each / variance) for each in (shares * gaps)[1:]]
        rows = stacked(slopes.times(residual / variance), chances.nuisances(moves))
        return Equations.of_rows(rows, slopes.products(weights / variance))

    return replace(found, equations=equations)


def _cox(levels: Nodes, chances: Chances) -> Correction:
    point = maximise(levels.problem, lambda _: levels)

    def equations() -> Equations:
        steps = _STEP * np.eye(len(levels.shares))[1:, :, None]
        # The shares' scale does not matter.
        moved = (levels._replace(shares=levels.shares * np.exp(step)) for step in steps)
        slopes = [point.change(nodes).times(1 / _STEP) for nodes in moved]
        return Equations.of_rows(stacked(point.scores, chances.nuisances(slopes)), point.jacobian)

    return point.correction(equations)

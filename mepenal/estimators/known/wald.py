"""The quadratic loss round a corrected estimate, along which terms are selected."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import cholesky, invert_upper
from mepenal.linalg.matrix import cross_products, row_squares
from mepenal.sampling.design import Sampling
from mepenal.selection.basis import Basis
from mepenal.selection.loss import VarianceRatios
from mepenal.selection.quadratic import Gram, Quadratic
from mepenal.variance.covariance import NO_RESIDUAL, NoCovariance
from mepenal.variance.equations import Equations
from mepenal.variance.leverage import Leverage
from mepenal.variance.sandwich import covariance

# A statistic of this many times BIC's cost of a column settles that the column belongs.
_DECISIVE = 3.0


class Wald(Quadratic):
    """Half the squared distance from a fit with all the columns, in its own standard errors.

    It is scaled by the dispersion over the number of rows, so that a penalty level means what it
    does in least squares (Wang and Leng 2007; Yi, Tan and Li 2015). The deviance is like a
    residual sum of squares: the dispersion times the number of rows plus the Wald statistic.

    The distance takes the rows as independent, since a few clusters give no matrix to invert. They
    enter through each term's `variance_ratios`, as they do for other losses.
    """

    profiled = True

    def __init__(self, problem: ErrorProblem, solution: Correction, equations: Equations) -> None:
        basis, sampling, factor = problem.whole.basis(), problem.whole.sampling, None
        sampling = sampling.robust() if sampling.leverage_power else sampling
        by_row = sampling.by_row() if sampling.n_clusters else sampling
        equations, back = replace(equations, axes=None), solution.from_fitted
        # Outside doubt does not shrink as the rows grow, and would drop true confounders in a
        # fixed share of samples. So terms are selected given the outside numbers.
        inside = replace(equations, outside=None)

        def covariances(sampling: Sampling) -> Floats:
            inner = covariance(inside, sampling, definite=True).matrix
            return back @ np.array([inner, _filled(equations, inner, sampling)]) @ back.T

        with suppress(NoCovariance):
            plain, self._sampled = covariances(sampling)
            self._by_row = cov = self._sampled if by_row is sampling else covariances(by_row)[1]
            assert inside.bread is not None
            bread = back @ inside.bread
            self._cov = plain + bread @ equations.outside_variance @ bread.T
            if (factor := cholesky(cov)) is not None and problem.options.refit:
                factor = cholesky(_for_testing(problem, solution, cov, by_row.robust()))
        if factor is None:
            raise EstimationError(
                "Selection needs the covariance of the fit with all the terms, which is singular. "
                "Fit fewer terms, or use penalty=None."
            )
        self.problem, self.dispersion = problem, solution.dispersion
        self.whiten = invert_upper(factor)
        self.whiten *= np.sqrt(self.dispersion / basis.sample.nobs)
        self.target = solution.coef @ self.whiten
        self._root = root = self.root(basis.params(np.eye(basis.width)))
        gram = Gram.whole(root @ root.T, basis)
        super().__init__(
            basis, gram, root @ self.target, self.target @ self.target + self.dispersion
        )

    @cached_property
    def design_effect(self) -> float | None:
        # Error widens a few standard errors, which keeps those terms off the path until late. With
        # no common effect, the terms are ordered by their own statistics instead.
        return None if self.problem.options.refit else 1.0

    def root(self, params: Floats) -> Floats:
        """Map rows of coefficients on the shifted columns to where the distance is Euclidean."""
        return self.problem.coordinates(params) @ self.whiten

    def equations(self, basis: Basis) -> Equations:
        """Return the loss's gradient in a basis, which varies only with the full fit."""
        root = self.root(basis.params(np.eye(basis.width)))
        effect = root @ self.whiten.T * self.nobs
        return Equations(self.nobs * root @ root.T, None, lambda: effect @ self._cov @ effect.T)

    def deviances(self, squares: Floats) -> Floats:
        return self.nobs * np.maximum(squares, self.dispersion)

    def variance_ratios(self, used: Ints, directions: Floats, coefs: Floats) -> VarianceRatios:
        contrasts = directions @ self._root[used] @ self.whiten.T
        sampled, by_row = np.vecdot(contrasts @ [self._sampled, self._by_row], contrasts)
        usual = np.full(len(directions), self.dispersion)
        return VarianceRatios(usual, usual, usual * sampled / by_row)


def _filled(equations: Equations, cov: Floats, sampling: Sampling) -> Floats:
    """Put the typical variance in place of the share that leverage takes from the residuals.

    A level with one row is fitted exactly, and one with two nearly so. Dividing by what is left,
    as the jackknife does, would be right on average, but too often next to nothing.
    """
    if equations.regressors is None or sampling.model_based:
        return cov
    leverage = Leverage(equations.regressors, sampling)
    if leverage.is_negligible():
        return cov
    lost, axes = np.zeros(cov.shape), leverage.whitener
    for units in leverage.units():
        lost += cross_products(units.rows, row_squares(units.rows))
    inverse, left = invert_upper(axes), 1 - lost.diagonal()
    ratios = (inverse @ cov * inverse).sum(axis=1) / np.maximum(left, NO_RESIDUAL)
    return cov + np.median(ratios[left >= left.max() / 2]) * axes @ lost @ axes.T


def _for_testing(problem: ErrorProblem, fit: Correction, cov: Floats, sampling: Sampling) -> Floats:
    """Narrow a covariance where doubt of the correction's size would pass for doubt of an effect.

    A large correction has a large standard error, so a Wald test can accept a zero that the data
    rule out (Hauck and Donner 1977). Two hypotheses have a sound test in the naive fit, as the
    error does not matter under them: that all slopes are zero, and that all mismeasured ones are.
    The first matters for binary outcomes, whose correction scales every slope.
    """
    if fit.differential:
        return cov
    coef, hypotheses = fit.coef, []
    if problem.family.binary:
        hypotheses.append((np.eye(len(coef))[int(problem.design.intercept) :], np.inf))
    mismeasured = problem.span[1]
    hypotheses.append((mismeasured, _DECISIVE * len(mismeasured) * np.log(problem.design.nobs)))
    for rows, enough in hypotheses:
        statistic, displacement = _test(rows, coef, cov)
        if 0 < statistic < enough:
            naive_cov = covariance(problem.naive_equations(), sampling).matrix
            naive = min(_test(rows, problem.naive, naive_cov)[0], enough)
            if naive > statistic:
                cov = cov - (1 / statistic - 1 / naive) * np.outer(displacement, displacement)
    return cov


def _test(rows: Floats, coef: Floats, cov: Floats) -> tuple[float, Floats]:
    """Return the Wald statistic for ``rows @ coef = 0``, and the move that it takes."""
    pull = np.linalg.solve(rows @ cov @ rows.T, rows @ coef)
    return float(pull @ rows @ coef), cov @ rows.T @ pull

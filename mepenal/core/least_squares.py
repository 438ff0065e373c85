"""The Gaussian loss, with or without a first stage."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.gram import Gram
from mepenal.core.linalg import squared_norms
from mepenal.core.linear_scores import linear_equations, linear_meat, residual_combinations
from mepenal.core.loss import VarianceRatios
from mepenal.core.quadratic import Quadratic
from mepenal.core.sample import sum_of_products

# Cross-products resolve a residual sum of squares only to this share of the total.
_PERFECT_FIT = 1e-13


class LeastSquares(Quadratic):
    """Half the mean squared residual of one column of the sample.

    Parameters
    ----------
    basis : Basis
        The regressors.
    outcome : int
        The column to predict.
    gram : Gram, optional
        The basis's, if another outcome has it already.
    """

    profiled = True

    def __init__(self, basis: Basis, outcome: int, gram: Gram | None = None) -> None:
        root = basis.sample.root
        products = root[:, outcome] @ root
        gram = Gram.of(basis) if gram is None else gram
        super().__init__(basis, gram, basis.standardize(products), products[outcome])
        self.outcome = outcome
        self.n_groups = basis.sample.rows.n_groups

    def deviances(self, squares: Floats) -> Floats:
        return self.nobs * np.maximum(squares, _PERFECT_FIT * self.total + 1e-300)

    def score_covariance(self, coef: Floats) -> Floats:
        params = self.basis.params(coef)  # A design effect needs few digits.
        return linear_meat(self.basis, self.outcome, params, "HC0", np.float32).total() / self.nobs

    def variance_ratios(self, used: Ints, directions: Floats, coefs: Floats) -> VarianceRatios:
        basis, outcome = self.basis, self.outcome
        if self.gram.matrix is None:
            basis, columns = basis.narrowed(used, outcome)
            outcome = int(columns.searchsorted(outcome))
        else:
            directions, coefs = directions @ basis.units(used), coefs @ basis.units(used)
        sample, params = basis.sample, basis.params(coefs).T
        equations = linear_equations(basis, outcome, directions, params)
        direction, residual = equations[0], residual_combinations(basis, outcome, params)

        curvatures = squared_norms(sample.values(direction))
        if sample.rows.clustered:
            average = np.broadcast_to(squared_norms(sample.values(residual)), len(directions))
            total = sample.meat(equations, diagonal=True).total() / self.nobs / curvatures
            return VarianceRatios(average, total, total)

        def scores(residuals: Floats, *values: Floats) -> Floats:
            own = [np.broadcast_to(residuals, values[0].shape), values[0] * residuals]
            return np.concatenate([*own, sum_of_products(*values)], axis=1)

        variances = sample.meat([residual, *equations], scores, diagonal=True).total() / self.nobs
        average, own, total = variances.reshape(3, -1)
        return VarianceRatios(average, own / curvatures, total / curvatures)

"""From a first stage to the rows that the nonlinear equations need."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.families import Family
from mepenal.core.first_stage import FirstStage
from mepenal.core.linalg import squared_norms
from mepenal.core.matrices import Matrix
from mepenal.core.rows import weights_of
from mepenal.core.vectors import RowVectors
from mepenal.models.nonlinear.problem import Problem
from mepenal.models.regression import Regression


class Stage:
    """A first stage of the mismeasured variables, row by row.

    Parameters
    ----------
    regression : Regression
        The data.
    fit : FirstStage
        The variables' fits.
    mode : str
        Unless this is ``"instruments"``, an offset joins the predictors. It is an exact covariate
        like any other, and the latent error must be independent of it.

    Attributes
    ----------
    scale : ndarray
        The standard deviation of each variable's residual.
    """

    def __init__(self, regression: Regression, fit: FirstStage, mode: str) -> None:
        self.regression, self.design = regression, regression.design
        if self.design.offset is not None and mode != "instruments":
            sample = fit.sample.extended(self.design.offset)
            exact = np.append(fit.exact, fit.sample.width)
            if sample.independent(np.concatenate([fit.instruments, exact]))[-1]:
                fit = FirstStage.fit(sample, fit.names, fit.columns, exact, fit.instruments)
        self.fit = fit
        self.scale = np.sqrt(squared_norms(fit.sample.values(fit.residuals)))
        roles = self.design.mismeasured
        owners = regression.variables[roles.variable, None] == fit.columns
        self._columns, self._owners = roles.columns[owners.any(axis=1)], owners[owners.any(axis=1)]
        self._weights = weights_of(fit.sample.rows)

    @cached_property
    def of_regressors(self) -> FirstStage:
        """The stage to give a `Basis`: the fit of ``x:z`` is that of x, times z."""
        fit, modifiers = self.fit, self.design.mismeasured.modifiers
        made = [i for i, column in enumerate(self._columns.tolist()) if column in modifiers]
        if not made:
            return fit
        source = self._owners.argmax(axis=1)
        products = [fit.fitted_rows(source[i]) * modifiers[self._columns[i]] for i in made]
        sample = fit.sample.extended(np.array(products).T)
        added = np.arange(fit.sample.width, sample.width)
        fitted = np.pad(fit.fitted[:, source], [(0, len(made)), (0, 0)])
        fitted[:, made] = sample.unit(added)
        fitted[0, made] = sample.shift[added] - fit.sample.shift[self._columns[made]]
        return replace(fit, sample=sample, columns=self._columns, fitted=fitted)

    def orthonormal(self, columns: Ints) -> Basis:
        """Return orthonormal coordinates for some regressors."""
        return Basis.orthonormal(self.of_regressors.sample, columns, self.of_regressors)

    def rows_in(self, basis: Basis) -> Matrix:
        """Return the rows of a basis, with this stage's fits in place of its own."""
        return replace(basis, sample=self.of_regressors.sample, stage=self.of_regressors).matrix()

    def problem(self, family: Family, basis: Basis, exog: Matrix, columns: Ints) -> Problem:
        """Pose the problem of a basis with rows `exog`, allowing for the slopes of `columns`."""
        design, present = self.design, np.isin(self._columns, columns)
        modifiers, mixing = self._modifier_basis(self._columns[present])
        to_params = basis.params(np.eye(basis.width))[:, self._columns[present]]
        loadings = np.einsum("qm,mp,km->qpk", mixing, self._owners[present] * self.scale, to_params)
        offset = 0.0 if design.offset is None else design.offset
        rows = (design.endog, self._weights, offset, exog, exog, self.residuals)
        return Problem(family, *rows, modifiers, loadings, design.intercept)

    @cached_property
    def residuals(self) -> Floats:
        """Each variable less its fit, with variance 1."""
        return self.fit.sample.row_values(self.fit.residuals / self.scale)

    @property
    def measured(self) -> Floats:
        """The variables, in the user's units."""
        return self.fit.sample.rows.table.take(self.fit.columns)

    def project(self, position: int, values: RowVectors) -> RowVectors:
        """Return the fit of some columns on one variable's predictors."""
        span = RowVectors.of(next(span for targets, span in self.spans if position in targets))
        return span @ span.products(self._weights / self.fit.sample.nobs, values)

    @cached_property
    def spans(self) -> list[tuple[Ints, Matrix]]:
        """For each set of predictors, its variables and its orthonormal rows."""
        sample, spans = self.fit.sample, []
        for part in self.fit.projections:
            combinations = part.combinations(np.eye(len(part.predictors)), sample.width)
            spans.append((part.targets, sample.row_matrix(combinations)))
        return spans

    def _modifier_basis(self, columns: Ints) -> tuple[Floats, Floats]:
        """Factor the modifiers of some columns into orthonormal rows and their mixing matrix."""
        known, nobs = self.design.mismeasured.modifiers, self.design.nobs
        if known.keys().isdisjoint(columns.tolist()):
            return np.ones((1, 1)), np.ones((1, len(columns)))
        values = np.array([known.get(column, np.ones(nobs)) for column in columns.tolist()]).T
        axes, sizes, _ = np.linalg.svd(values / np.sqrt(squared_norms(values)), full_matrices=False)
        axes = axes[:, sizes > 1e-13]
        return axes * np.sqrt(nobs), axes.T @ values / np.sqrt(nobs)

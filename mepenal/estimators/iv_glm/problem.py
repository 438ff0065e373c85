"""The rows of one unpenalised fit, in a basis where units and shifts do not matter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mepenal.fitting.problem import Problem, exact_offset
from mepenal.least_squares.first_stage import FirstStage, SharedRows
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import squared_norms
from mepenal.linalg.matrix import Matrix, RowVectors, combined, cross_products
from mepenal.outcomes.families import Family
from mepenal.sampling.design import weights_of
from mepenal.selection.basis import Basis
from mepenal.solvers.roots import STEP


class RowInputs(NamedTuple):
    """All that a row's equations depend on.

    Attributes
    ----------
    eta : ndarray
        The linear predictor at the fitted first stage.
    slopes : ndarray
        Its slope in each mismeasured variable, of shape (1 or n, p).
    residuals : ndarray
        The first stage's residuals.
    nuisance : ndarray
        The parameters besides the coefficients.
    """

    eta: Floats
    slopes: Floats
    residuals: Floats
    nuisance: Floats


class Linearized(NamedTuple):
    """Estimating equations at a point.

    Attributes
    ----------
    scores : ndarray or RowVectors
        Each row's equations.
    jacobian : ndarray
        The derivative of their weighted sum in the coefficients, then the nuisances.
    by_eta, slopes, direct
        A row's derivative in the fitted value of variable j is ``by_eta() * slopes[:, j]``, plus
        the amounts of some directions that ``direct(j)`` gives, as `RowVectors.plus` takes them.
    s2, s2_gradient
        The mean variance that the outcome's mean is averaged over, and its derivatives.
    floor : float
        The part of it that a bound added, where the equations allow for that part.
    """

    scores: Matrix
    jacobian: Floats
    by_eta: Callable[[], Matrix]
    slopes: Floats
    direct: Callable[[int], tuple[Floats, Floats]]
    s2: float = 0.0
    s2_gradient: Any = None
    floor: float = 0.0


@dataclass(frozen=True)
class LatentProblem:
    """An outcome, the columns to fit, and the first stage behind them.

    Each mismeasured variable is in units of its first-stage residual's standard deviation.

    Attributes
    ----------
    family : Family
        The outcome's distribution given the true covariates.
    y, weights : ndarray
        The outcome and the sampling weights.
    offset : ndarray or float
        Added to the linear predictor.
    exog : ndarray or RowVectors
        The columns at the fitted first stage, standardised. The prior needs them orthonormal.
    multipliers : ndarray or RowVectors
        What multiplies the residual in the equations: `exog`, or its projection.
    residuals : ndarray
        The first stage's residuals, one column a variable.
    modifiers : ndarray
        A basis of shape (1 or n, q) for what the mismeasured variables are multiplied by.
    loadings : ndarray
        Of shape (q, p, k): the slopes are ``modifiers @ (loadings @ coef)``.
    intercept : bool
        Whether the first column holds the intercept.
    """

    family: Family
    y: Floats
    weights: Floats
    offset: Any
    exog: Matrix
    multipliers: Matrix
    residuals: Floats
    modifiers: Floats
    loadings: Floats
    intercept: bool

    @cached_property
    def correlation(self) -> Floats:
        """The covariance of the residuals, perturbed so that it has an inverse."""
        products = self.residuals.T * self.weights @ self.residuals / self.weights.sum()
        return products + 1e-10 * np.eye(len(products))

    @cached_property
    def shares(self) -> Floats:
        """The share of the sample in each row of `modifiers`."""
        return self.pool(np.ones(len(self.y))) / self.weights.sum()

    def with_columns(self, change: Callable[[Matrix], Matrix]) -> LatentProblem:
        """Change the columns and the multipliers alike. Any added ones have no loadings."""
        exog = change(self.exog)
        multipliers = exog if self.multipliers is self.exog else change(self.multipliers)
        loadings = np.pad(self.loadings, [(0, 0), (0, 0), (0, exog.shape[1] - self.exog.shape[1])])
        return replace(self, exog=exog, multipliers=multipliers, loadings=loadings)

    def predictor(self, coef: Floats) -> Floats:
        """Return the linear predictor."""
        return self.exog @ coef + self.offset

    def jacobian(self, curvature: Floats, rough: bool) -> Floats:
        """Return minus the derivative of the multipliers' summed products with a score."""
        other = None if self.multipliers is self.exog else self.exog
        return cross_products(self.multipliers, self.weights * curvature, other, rough)

    def slopes(self, coef: Floats) -> Floats:
        """Return the slope in each mismeasured variable, of shape (1 or n, p)."""
        return self.modifiers @ (self.loadings @ coef)

    def point(self, coef: Floats, nuisance: Floats) -> RowInputs:
        """Return the rows' values at some parameters."""
        return RowInputs(self.predictor(coef), self.slopes(coef), self.residuals, nuisance)

    def pool(self, values: Floats, factor: Any = 1.0) -> Floats:
        """Weight the rows, each times a factor, and add up those that share their slopes."""
        weights = self.weights * factor
        return (weights @ values)[None] if len(self.modifiers) == 1 else (values.T * weights).T

    def in_coef(self, by_slope: Floats) -> Floats:
        """Turn pooled derivatives in the slopes, of shape (1 or n, m, p), into one (m, k)."""
        return np.einsum("qmp,qpk->mk", np.tensordot(self.modifiers.T, by_slope, 1), self.loadings)

    def linearize(
        self,
        equations: Callable[[RowInputs], Floats],
        coef: Floats,
        nuisance: Floats,
        s2: Callable[[RowInputs], Floats] | None = None,
    ) -> Linearized:
        """Differentiate equations, and s2, numerically, in as many passes as a row has inputs."""
        at = self.point(coef, nuisance)
        by_eta, by_slopes, by_nuisance = row_derivatives(equations, at)
        pooled = np.stack([self.pool(part) for part in by_slopes], axis=2)
        jacobian = np.column_stack(
            [
                by_eta.T * self.weights @ self.exog + self.in_coef(pooled),
                *(self.weights @ part for part in by_nuisance),
            ]
        )

        def direct(j: int) -> tuple[Floats, Floats]:
            unit = np.eye(at.slopes.shape[1])[j]
            return difference(equations, at, "residuals", unit).T, -np.eye(len(jacobian))

        found = Linearized(equations(at), jacobian, lambda: by_eta, at.slopes, direct)
        if s2 is None:
            return found
        _, in_slopes, in_nuisance = row_derivatives(s2, at)
        in_coef = self.in_coef((np.array(in_slopes) * self.shares).T[:, None])[0]
        gradient = np.r_[in_coef, np.array(in_nuisance) @ self.shares]
        return found._replace(s2=float(self.shares @ s2(at)), s2_gradient=gradient)


def row_derivatives(
    function: Callable[[RowInputs], Floats], at: RowInputs
) -> tuple[Floats, list[Floats], list[Floats]]:
    """Return each row's derivatives in its predictor, in its slopes and in the nuisances."""
    return (
        difference(function, at, "eta"),
        [difference(function, at, "slopes", unit) for unit in np.eye(at.slopes.shape[1])],
        [difference(function, at, "nuisance", unit) for unit in np.eye(len(at.nuisance))],
    )


def difference(
    function: Callable[[RowInputs], Floats], at: RowInputs, name: str, unit: Any = 1.0
) -> Floats:
    """Return each row's derivative as one field of the point moves along `unit`."""
    up, down = (at._replace(**{name: getattr(at, name) + h * unit}) for h in (STEP, -STEP))
    return (function(up) - function(down)) / (2 * STEP)


class StageRows:
    """A first stage of the mismeasured variables, row by row.

    Parameters
    ----------
    problem : Problem
        The data.
    fit : FirstStage
        The variables' fits.
    mode : str
        Unless this is ``"instruments"``, any `exact_offset` joins the predictors, as the latent
        error must be independent of it.

    Attributes
    ----------
    scale : ndarray
        The standard deviation of each variable's residual.
    """

    def __init__(self, problem: Problem, fit: FirstStage, mode: str) -> None:
        self.problem, self.design = problem, problem.design
        offset = exact_offset(self.design, problem.outcome.family)
        if offset is not None and mode != "instruments":
            sample = fit.sample.extended(offset)
            exact = np.append(fit.exact, fit.sample.width)
            if sample.independent(np.concatenate([fit.instruments, exact]))[-1]:
                fit = FirstStage.fit(sample, fit.names, fit.columns, exact, fit.instruments)
        self.fit = fit
        self.scale = np.sqrt(squared_norms(fit.sample.values(fit.residuals)))
        roles = self.design.mismeasured
        owners = problem.variables[roles.variable, None] == fit.columns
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
        own = replace(basis, sample=self.of_regressors.sample, stage=self.of_regressors)
        return self._rows.combined(own.combinations(np.eye(basis.width)))

    @cached_property
    def _rows(self) -> SharedRows:
        return SharedRows(self.of_regressors.sample)

    def latent(self, basis: Basis, exog: Matrix, columns: Ints) -> LatentProblem:
        """Pose the problem of a basis with rows `exog`, allowing for the slopes of `columns`."""
        design, present = self.design, np.isin(self._columns, columns)
        modifiers, mixing = self._modifier_basis(self._columns[present])
        to_params = basis.params(np.eye(basis.width))[:, self._columns[present]]
        loadings = np.einsum("qm,mp,km->qpk", mixing, self._owners[present] * self.scale, to_params)
        offset = 0.0 if design.offset is None else design.offset
        rows = (design.endog, self._weights, offset, exog, exog, self.residuals)
        return LatentProblem(
            self.problem.outcome.family, *rows, modifiers, loadings, design.intercept
        )

    @cached_property
    def residuals(self) -> Floats:
        """Each variable less its fit, with variance 1."""
        return self.fit.sample.row_values(self.fit.residuals / self.scale)

    @property
    def measured(self) -> Floats:
        """The variables, in the user's units."""
        return self.fit.sample.rows.table.take(self.fit.columns)

    def shares(
        self, values: Matrix, factor: Any, slopes: Floats
    ) -> Iterator[tuple[RowVectors, Floats]]:
        """Yield pairs whose products add up to this stage's share of some equations.

        Their derivative in the predictor is `values` times `factor`. Variables that have the same
        predictors and constant `slopes` act as one, which saves a product of the rows for each.
        """
        weights = self._weights * factor / self.fit.sample.nobs
        for targets, span in self.spans:
            if len(slopes) == 1:
                parts = [(self.residuals[:, targets] @ slopes[0, targets], weights)]
            else:
                parts = [(self.residuals[:, j], weights * slopes[:, j]) for j in targets]
            for error, own in parts:
                yield span.times(error), span.products(own, RowVectors.of(values))

    def projected(self, span: RowVectors, values: Floats) -> Floats:
        """Return the least-squares fits of some columns on one of the `spans`."""
        return combined(span, span.total(values.T * (self._weights / self.fit.sample.nobs)).T)

    @cached_property
    def spans(self) -> list[tuple[Ints, RowVectors]]:
        """For each set of predictors, its variables and its orthonormal rows."""
        sample, spans = self.fit.sample, []
        for part in self.fit.projections:
            combinations = part.combinations(np.eye(len(part.predictors)), sample.width)
            spans.append((part.targets, RowVectors.of(self._rows.combined(combinations))))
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

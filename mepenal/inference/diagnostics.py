"""The first stage, and tests of its instruments: strength, validity, and whether they matter."""

from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from mepenal.display.tables import Printable, Report, TextTable, degrees, number, pvalue, statistic
from mepenal.estimators.weak.reduced import pooled_stage
from mepenal.estimators.weak.review import Working
from mepenal.estimators.weak.strength import (
    effective_f,
    f_tests,
    first_stage_covariances,
)
from mepenal.exceptions import EstimationError
from mepenal.inference.coefficients import Coefficients, on_fitted_rows
from mepenal.inference.refit import last_columns, regress
from mepenal.least_squares.first_stage import FirstStage, instrument_directions
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import independent, orthonormalize, squared_norms
from mepenal.linalg.table import Table, ones
from mepenal.variance.covariance import Covariance
from mepenal.variance.regression import allowing_for_leverage, holding_under
from mepenal.variance.wald import Statistic, wald, wald_pvalue

TEST_HEADER = ["Instruments", "statistic", "df", "p-value"]


class FirstStageResults(Printable):
    """The least-squares fit of each mismeasured column on instruments and exact columns.

    Attributes
    ----------
    results : Results
        The fit that it belongs to.
    """

    def __init__(self, results: Coefficients) -> None:
        self.results, self._fit = results, on_fitted_rows(results)
        self._overidentification_name = "Sargan" if results.sampling.model_based else "Hansen"
        self._stage = stage = results.estimate.reported.first_stage
        self._targets = [stage.names[column] for column in stage.columns]
        self._predictors = np.concatenate([stage.exact, stage.instruments])
        self._names = [stage.names[column] for column in self._predictors]

    @cached_property
    def params(self) -> pd.DataFrame:
        """The coefficients: a row for each predictor, a column for each mismeasured column."""
        return self._frame(self._stage.params)

    @cached_property
    def bse(self) -> pd.DataFrame:
        """Their standard errors, of the same kind as the fit's."""
        errors = np.full(self._stage.fitted.shape, np.nan)
        for target, (predictors, cov) in self._covariances.items():
            errors[predictors, target] = cov.bse
        return self._frame(errors)

    def equation(self, name: str) -> tuple[pd.Series, Covariance]:
        """Return one column's coefficients on its own predictors, and their covariance."""
        predictors, cov = self._covariances[self._targets.index(name)]
        return self.params[name][np.isin(self._predictors, predictors)], cov

    @cached_property
    def strength(self) -> pd.DataFrame:
        """Each column's ``partial_r2``, ``partial_f``, ``conditional_f`` and ``effective_f``."""
        stage, explained = self._stage, np.empty(len(self._targets))
        for projection in stage.projections:
            explained[projection.targets] = squared_norms(projection.loadings)
        unexplained = squared_norms(stage.sample.values(stage.residuals))
        partial, conditional = self._f_tests
        figures = {
            "partial_r2": explained / (explained + unexplained),
            "partial_f": [test.statistic for test in partial],
            "conditional_f": [test.statistic for test in conditional],
            "effective_f": effective_f(stage),
        }
        return pd.DataFrame(figures, self._targets)

    def summary(self) -> Report:
        """Print the coefficients, with standard errors in parentheses, and the tests."""
        rows = []
        for (name, *params), errors in zip(self.params.itertuples(), self.bse.values, strict=True):
            rows.append([name, *(number(value) if value else "" for value in params)])
            rows.append(["", *("" if np.isnan(each) else f"({number(each)})" for each in errors)])
        rows.append(["Partial R-squared", *(f"{r2:.3f}" for r2 in self.strength["partial_r2"])])
        tables = [
            TextTable(rows, ["", *self._targets], rule_after=len(rows) - 1),
            TextTable(self.test_rows(), TEST_HEADER),
        ]
        note = f"Standard errors ({self.results.sampling.label}) are in parentheses."
        return Report("First stage", tables, [*self.doubts(), note])

    def diagnostics(self) -> pd.DataFrame:
        """Return every test, as `Results.diagnostics` describes them."""
        partial, conditional = self._f_tests
        effective = [Statistic(value) for value in self.strength["effective_f"]]
        rank = cragg_donald(self._stage)
        if self.results.sampling.leverage_power:  # Its null implies some conditional F's.
            rank = rank._replace(pvalue=np.max([test.pvalue for test in (rank, *conditional)]))
        tests = {
            **self._by_target("Partial F", partial),
            **self._by_target("Conditional F", conditional),
            **self._by_target("Effective F", effective),
            "Cragg-Donald": rank,
            self._overidentification_name: self._overidentification,
            "Wu-Hausman": wu_hausman(self._fit),
            **self.results.estimate.details.tests,
        }
        return pd.DataFrame(list(tests.values()), list(tests), Statistic._fields, dtype=float)

    def test_rows(self) -> list[list[str]]:
        """Return the tests that a summary prints, as text."""
        partial, conditional = self._f_tests
        tests = self._by_target("Partial F", partial)
        if len(self._targets) > 1:
            tests |= self._by_target("Conditional F", conditional)
        tests[f"Over-identification ({self._overidentification_name})"] = self._overidentification
        tests |= self.results.estimate.details.tests
        return [_row(name, test) for name, test in tests.items()]

    def doubts(self) -> list[str]:
        """Return notes if the over-identification test rejects, or an F statistic misleads."""
        notes = []
        if self._overidentification.pvalue < 0.05:
            notes.append(
                "The over-identification test rejects: some instrument is related to the outcome "
                "beyond what the fitted terms explain, so the estimates may be biased. It may "
                "belong among the regressors. See sensitivity()."
            )
        if any(
            wald_pvalue(f * count, count, df) < 0.05 and not p < 0.05
            for f, count, df, p in chain(*self._f_tests)
        ):
            notes.append(
                "An F statistic overstates the instruments' strength, as it rests on a few rows or "
                "clusters. Its p-value allows for that."
            )
        return notes

    @cached_property
    def _covariances(self) -> dict[int, tuple[Ints, Covariance]]:
        return first_stage_covariances(self._stage)

    @cached_property
    def _f_tests(self) -> tuple[list[Statistic], list[Statistic]]:
        return f_tests(self._stage)

    @cached_property
    def _overidentification(self) -> Statistic:
        return overidentification(self._fit)

    def _by_target(self, label: str, tests: list[Statistic]) -> dict[str, Statistic]:
        return {f"{label} ({name})": test for name, test in zip(self._targets, tests, strict=True)}

    def _frame(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values[self._predictors], self._names, self._targets)


def cragg_donald(stage: FirstStage) -> Statistic:
    """Return the smallest classical F of any combination of the mismeasured columns.

    The p-value is for the hypothesis that some combination is not identified: the statistic times
    the number of instruments is then chi-squared (Cragg and Donald 1993).
    """
    stage = pooled_stage(stage, stage.columns, stage.exact, stage.instruments)
    (projection,) = stage.projections
    count, n_targets = projection.loadings.shape
    errors = stage.sample.values(stage.residuals) @ np.linalg.inv(
        np.linalg.qr(projection.loadings, mode="r")
    )
    smallest = stage.sample.spare(len(projection.predictors)) / np.linalg.norm(errors, 2) ** 2
    df = count - n_targets + 1
    return Statistic(smallest / count, df, np.nan, float(wald_pvalue(smallest, df)))


def overidentification(fit: Coefficients) -> Statistic:
    """Test that the instruments act on the outcome only through the fitted mismeasured terms.

    For the Gaussian family this is Sargan's statistic under classical errors, and otherwise
    Hansen's two-step J. For other families it is J for the working outcome, which makes it a score
    test. It is chi-squared, with a degree of freedom for each spare instrument, and NaN if there is
    none or for a Cox model.
    """
    design, family, support = fit.model.design, fit.model.family, fit.estimate.reported.support
    if not family.linear and not design.mismeasured.modifiers.keys().isdisjoint(support.tolist()):
        return Statistic()  # The reduced form is then no generalised linear model.
    if (stage := _equation(fit)) is None:
        return Statistic()
    if (df := len(stage.instruments) - len(stage.columns)) <= 0:
        return Statistic(df=0)
    if df >= (stage.sample.sampling.n_clusters or np.inf) or family.survival:
        return Statistic(df=df)
    outcome = design.exog.width + design.instruments.width
    try:
        if not family.linear:
            outcome, stage = stage.sample.width, _reduced_form(fit, stage).stage(design, stage)
            stage = pooled_stage(stage, stage.columns, stage.exact, stage.instruments)
        value = _distance(stage, outcome, family.linear and fit.sampling.model_based)
    except EstimationError:
        return Statistic(df=df)
    kept = 1.0
    if (sampling := fit.sampling).leverage_power:
        # Other columns shrink the residuals, by half if they are the effects of pairs of rows.
        rows = stage.sample.nobs if sampling.n_clusters else stage.sample.room
        kept -= (len(stage.exact) + sampling.unnested * bool(sampling.n_clusters)) / rows
    return Statistic(value, df, np.nan, float(wald_pvalue(kept * value, df)))


def wu_hausman(fit: Coefficients) -> Statistic:
    """Test that the naive fit is consistent, by adding the first stage's residuals to it.

    This is the Wald test of their coefficients (Wu 1973; Rivers and Vuong 1988).
    """
    stage = _equation(fit)
    if stage is None or not len(stage.columns) or fit.model.family.survival:
        return Statistic()
    design, support = fit.model.design, np.union1d(fit.estimate.reported.support, stage.exact)
    if fit.model.family.linear:
        return _linear_added(stage, design.exog.width + design.instruments.width, support)
    columns = design.exog.columns(support)
    try:
        return added_variable_test(fit, columns, stage.sample.row_values(stage.residuals))
    except EstimationError:
        return Statistic()


def _linear_added(stage: FirstStage, outcome: int, columns: Ints) -> Statistic:
    """Test a stage's residuals in a linear regression, by sums over rows that may be anywhere."""
    sample, sampling = stage.sample, stage.sample.sampling
    combinations = np.hstack([sample.unit(columns), stage.residuals])
    values = sample.values(combinations)
    # Columns that differ by exact ones, such as schooling and experience, share a residual.
    shares = np.repeat([1e-12, 1e-7], [len(columns), len(stage.columns)])
    usable = independent(values, shares * np.sqrt(squared_norms(values)))
    span, upper = orthonormalize(values[:, usable])
    directions, coef = combinations[:, usable] @ upper, span.T @ sample.root[:, [outcome]]
    residual, width = sample.unit(np.array([outcome])) - directions @ coef, len(coef)
    count, df = int(usable[len(columns) :].sum()), sampling.df(width)
    if not 0 < count <= df:
        return Statistic()
    if sampling.model_based:
        cov = np.eye(count) * np.sum(sample.values(residual) ** 2) / df
    else:
        cov = sample.meat([directions[:, -count:], residual])
        cov *= sampling.factor(width) / sample.nobs**2
    test = Statistic.f(wald(coef[-count:, 0], cov), count, df)
    return allowing_for_leverage([test], sample, directions, residual, coef[-count:])[0]


def added_variable_test(fit: Coefficients, columns: Table, added: Floats) -> Statistic:
    """Test that some added variables do not enter the outcome's regression on other columns."""
    larger = regress(fit.model, [*columns.blocks, added], fit.options, adjusted=True)
    coef, cov = last_columns(larger, added.shape[1])
    df = fit.sampling.df(len(larger.support))
    if not 0 < len(coef) <= df:
        return Statistic()
    se = np.sqrt(np.diag(cov))
    test = Statistic.f(wald(coef / se, cov / np.outer(se, se)), len(coef), df)
    if larger.reference is None or larger.reference.cov is None:
        return test
    last = np.arange(len(larger.support))[-len(coef) :]
    return holding_under(test, larger.reference.cov.take(last), coef)


def _equation(fit: Coefficients) -> FirstStage | None:
    """Return the first stage of the fitted mismeasured columns, given the fitted exact ones.

    There is none if the rows are too few for it, as after a ridge fit of many columns.
    """
    stage, roles = fit.estimate.reported.first_stage, fit.model.design.mismeasured
    if roles.recipe is not None:  # The reduced form of a curve is no generalised linear model.
        return None
    fitted = fit.estimate.reported.support
    if fit.estimate.reported.separate:
        fitted = np.union1d(stage.exact, stage.columns)
    exact, columns = np.setdiff1d(fitted, roles.columns), np.intersect1d(fitted, stage.columns)
    if not fit.model.family.linear:
        # The reduced form holds whatever predicts the mismeasured variables.
        exact = np.union1d(exact, stage.exact)
        columns = stage.columns if roles.modifiers.keys() & set(fitted.tolist()) else columns
    if len(exact) + len(stage.instruments) + len(columns) >= stage.sample.room:
        return None
    same = np.array_equal(columns, stage.columns) and np.array_equal(exact, stage.exact)
    if same and len(stage.projections) == 1:
        return stage
    return pooled_stage(stage, columns, exact, stage.instruments)


def _reduced_form(fit: Coefficients, stage: FirstStage) -> Working:
    """Fit the outcome to a stage's fitted columns, under the null hypothesis."""
    design, family, params = fit.model.design, fit.model.family, fit.estimate.reported.params
    slopes = np.pad(np.nan_to_num(params), (0, stage.sample.width - len(params)))
    # Its slopes are then a multiple of the fit's.
    blocks = [ones(design.nobs)] * design.intercept
    blocks.append(stage.sample.row_values(stage.substitute(slopes[:, None])))
    eta = Table(design.nobs, blocks).dot(regress(fit.model, blocks, fit.options).params)
    eta += 0.0 if design.offset is None else design.offset
    return Working(eta, family.loss(design.endog, eta).score, family.information(eta))


def _distance(stage: FirstStage, outcome: int, classical: bool) -> float:
    """Return how far the instruments' fit of the outcome is from any that the columns' give."""
    sample, (projection,), count = stage.sample, stage.projections, len(stage.columns)
    coordinates = projection.basis.T @ sample.root[:, [outcome]]
    # Unlike the normal equations, a QR factorisation is not disturbed by units.
    turn, upper = np.linalg.qr(projection.loadings, mode="complete")
    reduced = turn.T @ coordinates[len(stage.exact) :]
    slopes, gap = np.linalg.solve(upper[:count], reduced[:count]), reduced[count:]
    directions = instrument_directions(stage) @ turn[:, count:]
    residual = (
        sample.unit(np.array([outcome]))
        - projection.combinations(coordinates, sample.width)
        - stage.residuals @ slopes
        + directions @ gap
    )
    variance = np.sum(sample.values(residual) ** 2)
    if variance <= (1e-12 * sample.spread[outcome]) ** 2:
        raise EstimationError("The fit is perfect.")
    if classical:
        return sample.room * np.sum(gap**2) / variance
    # Absorbed effects shrink each row's residual, but not a cluster's sum.
    kept = 1.0 if sample.sampling.n_clusters else sample.room / sample.nobs
    return kept * wald(sample.nobs * gap[:, 0], sample.meat([directions, residual]))


def _row(name: str, test: Statistic) -> list[str]:
    if np.isnan(test.statistic):
        return [name, "exactly identified" if test.df == 0 else "not available", "", ""]
    return [name, statistic(test.statistic), degrees(test.df, test.df_denom), pvalue(test.pvalue)]

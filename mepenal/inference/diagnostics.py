"""Tests of the instruments: their strength, their validity, and whether they change anything."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.estimate import Estimate
from mepenal.core.first_stage import FirstStage
from mepenal.core.linalg import squared_norms
from mepenal.core.matrices import combined, cross_products
from mepenal.core.rows import weights_of
from mepenal.core.sample import Sample
from mepenal.core.sandwich import Meat
from mepenal.core.table import Table
from mepenal.exceptions import EstimationError
from mepenal.inference.reference import wald_pvalue
from mepenal.inference.refit import last_columns, regress
from mepenal.inference.strength import f_statistics, wald


class Statistic(NamedTuple):
    """A test's outcome. It is an F statistic if `df_denom` is a number, and else chi-squared."""

    statistic: float = np.nan
    df: float = np.nan
    df_denom: float = np.nan
    pvalue: float = np.nan

    @classmethod
    def f(cls, wald: float, count: int, df_denom: float) -> Statistic:
        """Refer a Wald statistic, over its number of restrictions, to the F distribution."""
        return cls(wald / count, count, df_denom, float(wald_pvalue(wald, count, df_denom)))


def denominator_df(sample: Sample, cov_type: str, n_params: int) -> float:
    """Return the second degrees of freedom of an F test; infinite where it is asymptotic."""
    if n_groups := sample.rows.n_groups:
        return n_groups - 1
    return sample.nobs - n_params if cov_type == "nonrobust" else np.inf


def instrument_directions(stage: FirstStage, index: int = 0) -> Floats:
    """Return combinations that span the instruments, orthonormal and free of the exact columns."""
    projection = stage.projections[index]
    coordinates = np.eye(len(projection.predictors))[:, len(stage.exact) :]
    return projection.combinations(coordinates, stage.sample.width)


def pooled_stage(stage: FirstStage, columns: Ints, exact: Ints, instruments: Ints) -> FirstStage:
    """Regress some of a stage's sample on one set of predictors, less any that others imply."""
    predictors = np.concatenate([exact, instruments])
    usable = stage.sample.independent(predictors, np.ones(len(predictors), dtype=bool))
    exact, instruments = exact[usable[: len(exact)]], instruments[usable[len(exact) :]]
    return FirstStage.fit(stage.sample, stage.names, columns, exact, instruments)


def first_stage_errors(stage: FirstStage, cov_type: str) -> Floats:
    """Return the standard errors of `stage.params`; NaN where a column is no predictor."""
    sample = stage.sample
    variances = np.full((sample.width, len(stage.columns)), np.nan)
    for projection in stage.projections:
        width = len(projection.predictors)
        directions = projection.combinations(np.eye(width), sample.width)
        # Each coefficient is the mean product of its target and one of these combinations.
        readers = directions @ sample.unshift(directions.T)[:, projection.predictors]
        for target in projection.targets:
            error = stage.residuals[:, [target]]
            if cov_type == "nonrobust":
                noise = np.sum(sample.values(error) ** 2) / (sample.nobs - width)
                found = noise * squared_norms(sample.values(readers))
            else:
                meat = sample.meat([readers, error], diagonal=True)
                found = meat.total() * meat.factor(cov_type, width) / sample.nobs**2
            variances[projection.predictors, target] = found
    return np.sqrt(variances)


def strength(stage: FirstStage, cov_type: str, conditional: bool) -> list[Statistic]:
    """Test, for each mismeasured column, that the instruments add nothing to its first stage."""
    values = f_statistics(stage, cov_type, conditional)
    tests = [Statistic()] * len(values)
    for projection in stage.projections:
        count, n_targets = projection.loadings.shape
        count -= (n_targets - 1) * conditional
        df = denominator_df(stage.sample, cov_type, len(projection.predictors))
        # The clusters' sums must span the instruments.
        if cov_type != "cluster" or len(projection.loadings) <= df:
            for j in projection.targets:
                tests[j] = Statistic.f(values[j] * count, count, df)
    return tests


def effective_f(stage: FirstStage, cov_type: str) -> Floats:
    """Return the effective F of Montiel Olea and Pflueger (2013), which has no p-value.

    It is defined for a column that is alone in its first stage; others get NaN.
    """
    sample, values = stage.sample, np.full(len(stage.columns), np.nan)
    for index, projection in enumerate(stage.projections):
        if len(projection.targets) > 1:
            continue
        errors, width = stage.residuals[:, projection.targets], len(projection.predictors)
        if cov_type == "nonrobust":
            noise = len(projection.loadings) * np.sum(sample.values(errors) ** 2)
            noise /= sample.nobs - width
        else:
            directions = instrument_directions(stage, index)
            meat = sample.meat([directions, errors], diagonal=True)
            noise = meat.total().sum() * meat.factor(cov_type, width) / sample.nobs**2
        values[projection.targets] = squared_norms(projection.loadings) / noise
    return values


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
    smallest = (stage.sample.nobs - len(projection.predictors)) / np.linalg.norm(errors, 2) ** 2
    df = count - n_targets + 1
    return Statistic(smallest / count, df, np.nan, float(wald_pvalue(smallest, df)))


def overidentification(model: Any, estimate: Estimate, cov_type: str) -> Statistic:
    """Test that the instruments act on the outcome only through the fitted mismeasured terms.

    For the Gaussian family this is Sargan's statistic under classical errors, and otherwise
    Hansen's two-step J. For other families it is the distance of the instruments' coefficients in
    the reduced form from the span of those in the first stage (Lee 1992). It is chi-squared, with a
    degree of freedom for each spare instrument, and NaN if there is none.
    """
    design, linear = model.design, model.family.name == "gaussian"
    if not linear and not design.mismeasured.modifiers.keys().isdisjoint(estimate.support.tolist()):
        return Statistic()  # The reduced form is then no generalised linear model.
    if (stage := _equation(model, estimate)) is None:
        return Statistic()
    loadings = stage.projections[0].loadings
    df = len(loadings) - len(stage.columns)
    if df <= 0:
        return Statistic(df=0)
    if df >= (stage.sample.rows.n_groups or np.inf):
        return Statistic(df=df)
    spare = np.linalg.qr(loadings, mode="complete")[0][:, len(stage.columns) :]
    try:
        if linear:
            outcome = design.exog.width + design.instruments.width
            value = _linear_distance(stage, outcome, spare, cov_type)
        else:
            value = _generalised_distance(model, stage, spare)
    except EstimationError:
        return Statistic(df=df)
    return Statistic(value, df, np.nan, float(wald_pvalue(value, df)))


def wu_hausman(model: Any, estimate: Estimate, cov_type: str) -> Statistic:
    """Test that the naive fit is consistent, by adding the first stage's residuals to it.

    This is the Wald test of their coefficients (Wu 1973; Rivers and Vuong 1988).
    """
    stage = _equation(model, estimate)
    if stage is None or not len(stage.columns):
        return Statistic()
    columns = model.design.exog.columns(np.union1d(estimate.support, stage.exact))
    try:
        fit = regress(model, [*columns.blocks, stage.sample.row_values(stage.residuals)], cov_type)
    except EstimationError:
        return Statistic()
    return wald_of_last(fit, len(stage.columns), stage.sample, cov_type)


def wald_of_last(fit: Estimate, count: int, sample: Sample, cov_type: str) -> Statistic:
    """Test that a fit's last coefficients are zero."""
    coef, cov = last_columns(fit, count)
    df = denominator_df(sample, cov_type, len(fit.support))
    if not 0 < len(coef) <= df:
        return Statistic()
    se = np.sqrt(np.diag(cov))
    return Statistic.f(wald(coef / se, cov / np.outer(se, se)), len(coef), df)


def _equation(model: Any, estimate: Estimate) -> FirstStage | None:
    """Return the first stage of the fitted mismeasured columns, given the fitted exact ones.

    There is none if the rows are too few for it, as after a ridge fit of many columns.
    """
    stage, roles = estimate.first_stage, model.design.mismeasured
    fitted = estimate.support
    if estimate.extras.get("double_selection"):
        fitted = np.union1d(stage.exact, stage.columns)
    exact, columns = np.setdiff1d(fitted, roles.columns), np.intersect1d(fitted, stage.columns)
    if model.family.name != "gaussian":
        # The reduced form holds whatever predicts the mismeasured variables.
        exact = np.union1d(exact, stage.exact)
        columns = stage.columns if roles.modifiers.keys() & set(fitted.tolist()) else columns
    if len(exact) + len(stage.instruments) + len(columns) >= stage.sample.nobs:
        return None
    return pooled_stage(stage, columns, exact, stage.instruments)


def _linear_distance(stage: FirstStage, outcome: int, spare: Floats, cov_type: str) -> float:
    sample, (projection,) = stage.sample, stage.projections
    coordinates = projection.basis.T @ sample.root[:, [outcome]]
    reduced = coordinates[len(stage.exact) :]
    slopes = _slopes(projection.loadings, reduced)
    directions, gap = instrument_directions(stage) @ spare, spare.T @ reduced
    residual = (
        sample.unit(np.array([outcome]))
        - projection.combinations(coordinates, sample.width)
        - stage.residuals @ slopes
        + directions @ gap
    )
    variance = np.sum(sample.values(residual) ** 2)
    if variance <= (1e-12 * sample.spread[outcome]) ** 2:
        raise EstimationError("The fit is perfect.")
    if cov_type == "nonrobust":
        return sample.nobs * np.sum(gap**2) / variance
    return wald(sample.nobs * gap[:, 0], sample.meat([directions, residual]).total())


def _generalised_distance(model: Any, stage: FirstStage, spare: Floats) -> float:
    design, sample, (projection,) = model.design, stage.sample, stage.projections
    count, weights = len(spare), sample.rows.weights
    instruments = sample.row_values(instrument_directions(stage))
    blocks = [*sample.rows.table.columns(stage.exact).blocks, instruments]
    params = regress(model, blocks, "HC0").params
    eta = Table(design.nobs, blocks).dot(params) + (0.0 if design.offset is None else design.offset)
    _, score, curvature = model.family.loss(design.endog, eta)
    # These span the same, are orthonormal, and end with the same instruments.
    combinations = projection.combinations(np.eye(len(projection.upper)), sample.width)
    columns = sample.row_matrix(combinations)
    hessian = cross_products(columns, curvature * weights_of(sample.rows))
    slopes = _slopes(projection.loadings, params[-count:])
    gap, readers = spare.T @ params[-count:], np.linalg.inv(hessian)[:, -count:] @ spare
    # The scores are moved to the null hypothesis; at the free fit, few clusters reject too often.
    restriction = readers @ np.linalg.solve(spare.T @ readers[-count:], gap)
    score = score + curvature * (columns @ restriction)
    # Each row's influence on the gap: through the reduced form, less through the first stage.
    influence = combined(columns, readers) * score[:, None]
    passed_on = sample.row_values(stage.residuals @ slopes[:, None])
    influence -= instruments @ spare * passed_on / sample.nobs
    return wald(gap, Meat(influence, weights, sample.rows.groups).total())


def _slopes(loadings: Floats, reduced: Floats) -> Floats:
    """Return the two-stage estimates, by a QR factorisation, which units do not disturb."""
    basis, upper = np.linalg.qr(loadings)
    return np.linalg.solve(upper, basis.T @ reduced)

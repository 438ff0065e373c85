"""`RIV` for Gaussian outcomes: selection on fitted columns, then two-stage least squares."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.estimate import Estimate
from mepenal.core.first_stage import FirstStage
from mepenal.core.least_squares import LeastSquares
from mepenal.core.linalg import occupied
from mepenal.core.selection import select
from mepenal.core.sweep import sweep_fits
from mepenal.models.first_stage import checked_stage, fit_stage, opening_stage, plan, variables_of
from mepenal.models.linear import Trained, linear_estimate, linear_folds
from mepenal.models.regression import Regression
from mepenal.models.screening import screen


def two_stage_estimate(regression: Regression, mode: str) -> Estimate:
    """Select terms if there is a penalty, and estimate them."""
    opening = plan(regression, mode)
    regression, selection = opening.regression, None
    stage = _with_interactions(regression, opening.stage, regression.regressors)
    if regression.options.penalty is not None:
        selection = select(
            LeastSquares(regression.basis(stage), regression.outcome),
            regression.options,
            lambda: linear_folds(regression, lambda part: _train(part, mode)),
        )
    columns = regression.support(selection)
    if opening.refits:
        # With nothing left to correct, the first stage still reports on every variable.
        exact = regression.exact(columns)
        reported = columns if len(exact) < len(columns) else regression.regressors
        variables = variables_of(regression, reported)
        if not np.array_equal(exact, stage.exact) or len(variables) < len(stage.columns):
            stage = fit_stage(regression, variables, exact, opening.stage.instruments)
            stage = _with_interactions(regression, stage, reported)
    estimate = linear_estimate(regression, selection, columns, stage)
    estimate.first_stage = stage
    estimate.notes += opening.closing_notes(stage, columns)
    return estimate


def _with_interactions(regression: Regression, stage: FirstStage, columns: Ints) -> FirstStage:
    """Turn the first stage of the variables into that of the mismeasured ones among `columns`.

    An interaction with no instrument of its own gets its variable's fit times its modifier.
    """
    roles, sample = regression.design.mismeasured, stage.sample
    if not roles.modifiers:
        return stage
    present = np.isin(roles.columns, columns)
    targets = roles.columns[present]
    source = (regression.variables[roles.variable[present], None] == stage.columns).argmax(axis=1)
    uninstrumented = roles.modifiers.keys() - roles.instrumented
    made = [i for i, column in enumerate(targets.tolist()) if column in uninstrumented]
    own = np.zeros((len(stage.columns), len(stage.instruments)), dtype=bool)
    for projection in stage.projections:
        own[projection.targets] = np.isin(stage.instruments, projection.predictors)
    own = np.hstack([own[source], source[:, None] == source[made]])
    names = [*stage.names, *(f"fitted {stage.names[targets[i]]}" for i in made)]
    instruments = np.append(stage.instruments, sample.width + np.arange(len(made)))
    if made:
        fitted = {j: stage.fitted_rows(j) for j in set(source[made].tolist())}
        products = [fitted[source[i]] * roles.modifiers[targets[i]] for i in made]
        sample = sample.extended(np.array(products).T)
    predictors = np.append(stage.exact, instruments)
    independent = sample.independent(predictors, np.ones(len(predictors), dtype=bool))
    usable = independent[len(stage.exact) :]
    separate = own[:, usable] if len(stage.projections) > 1 else None
    return checked_stage(sample, names, targets, stage.exact, instruments[usable], separate)


def _train(regression: Regression, mode: str) -> Trained:
    opening, screened = opening_stage(regression, mode)
    stage = _with_interactions(regression, opening, regression.regressors)
    loss = LeastSquares(regression.basis(stage), regression.outcome)
    penalty = regression.options.penalty
    if mode == "instruments" or penalty is None or not penalty.selects:
        return loss, None
    # Predictions from a first stage with every exact column would reward needless terms.
    kept = stage.exact if screened else screen(regression)[0]
    return loss, lambda supports: _refit_residuals(regression, loss.basis, kept, supports)


def _refit_residuals(regression: Regression, basis: Basis, kept: Ints, supports: Flags) -> Floats:
    """Return the residual of each support's two-stage fit, as combinations of the columns.

    The prediction uses the first stage on the instruments, the `kept` columns and the support.
    """
    stage, sample = basis.stage, basis.sample
    assert stage is not None
    chosen = np.zeros((len(supports), sample.width), dtype=bool)
    chosen[:, basis.blocks.columns] = supports
    mismeasured = chosen[:, stage.columns]
    chosen[:, stage.columns] = False
    lacking = occupied(~chosen[:, kept].T)
    widened = chosen[lacking]
    widened[:, kept] = True
    sets = np.concatenate([widened, chosen])
    exact, count = occupied(sets), len(stage.instruments)
    targets = np.concatenate([stage.instruments, stage.columns, [regression.outcome]])
    used = np.concatenate([exact, targets])
    scale = sample.spread[used] + 1e-300
    values = sample.root[:, used] / scale
    products, swept, rest = values.T @ values, slice(len(exact)), slice(len(exact), None)
    parts = products[swept, swept], products[rest, swept], products[rest, rest]
    coefs, residuals = sweep_fits(*parts, sets[:, exact])

    # With the exact columns swept out, all that remains is small.
    ridge = 1e-12 * np.eye(count)
    loadings = np.linalg.solve(residuals[:, :count, :count] + ridge, residuals[:, :count, count:])
    own = slice(len(lacking), None)
    products = residuals[own, count:-1, :count] @ loadings[own]
    curvature = products[:, :, :-1] * mismeasured[:, :, None] * mismeasured[:, None, :]
    curvature += np.where(mismeasured, 1e-14, 1.0)[:, :, None] * np.eye(len(stage.columns))
    slopes = np.linalg.solve(curvature, (products[:, :, -1] * mismeasured)[:, :, None])
    first = np.arange(len(lacking), len(sets))
    first[lacking] = np.arange(len(lacking))
    on_instruments = (loadings[first, :, :-1] @ slopes)[:, :, 0]
    on_exact = coefs[own, -1] - np.einsum("sq,sqe->se", on_instruments, coefs[first, :count])
    change = coefs[: len(lacking), count:-1] - coefs[own][lacking, count:-1]
    on_exact[lacking] += np.einsum("sm,sme->se", slopes[lacking, :, 0], change)

    combinations = np.zeros((sample.width, len(supports)))
    combinations[exact], combinations[stage.instruments] = -on_exact.T, -on_instruments.T
    combinations[regression.outcome] = 1.0
    combinations[used] *= (scale[-1] / scale)[:, None]
    return combinations

"""Calibration of a Cox model: its first stage's nodes, and the equations stacked with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from mepenal.error_size.freedom import require_few_columns
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.calibration.density import DensityStage
from mepenal.estimators.calibration.mean import CalibratedMean, Effects, TrueValues
from mepenal.estimators.calibration.normal import NormalStage
from mepenal.estimators.cox.baseline import Inflation, outcome_of
from mepenal.estimators.cox.likelihood import Likelihood, Nodes, maximise
from mepenal.estimators.known.problem import (
    Correction,
    ErrorProblem,
    Readings,
    exact_basis,
    orthonormal,
)
from mepenal.exceptions import DataError, IdentificationError
from mepenal.fitting.estimate import Details
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.variance.equations import Equations

_POINTS, _SHARES = np.polynomial.hermite_e.hermegauss(12)
# The first stage's parameters are in standard units.
_STEP = 1e-4
# Time grows with the cube of their number, and memory with its square.
_MOST_STRATA = 5000


def calibrate_cox(
    problem: ErrorProblem, first_stage: Callable[[Readings, bool], TrueValues]
) -> Correction:
    """Maximise the likelihood, or with ``integrate=False`` fit the conditional means."""
    refuse_late_entry(problem)
    integrate = problem.options.settings["integrate"]
    if not len(problem.variables):
        return Correction(problem.naive, problem.naive_equations)
    stage = first_stage(Readings(problem, with_strata(problem)), bool(integrate))
    if integrate and stage.widest() is not None:
        raise IdentificationError(
            "A single reference reading does not say how far the true values scatter about their "
            "prediction, which the likelihood of a Cox model needs. Give a second reference for "
            "some people; or integrate=False, which is close if events are rare."
        )
    size, still = stage.readings.size, np.zeros(len(problem.variables))

    def nodes_under(params: Floats, size: ErrorSize, change: Floats) -> Callable[[Floats], Nodes]:
        mean = CalibratedMean(stage.readings, stage.parts(params, size, change), bool(integrate))
        return partial(_nodes, mean)

    point = maximise(problem, nodes_under(stage.params, size, still))

    @cache
    def equations() -> Equations:
        scores, weights = point.scores(point), problem.weights

        def change(params: Floats, size: ErrorSize, fit_change: Floats) -> RowVectors:
            nodes = nodes_under(params, size, fit_change)(point.coef)
            moved = Likelihood(problem, nodes, point.coef, point.hazard)
            return RowVectors.of(moved.scores(point) - scores)

        steps = _STEP * np.eye(len(stage.params))
        by_params = [change(stage.params + step, size, still).total(weights) for step in steps]
        steps = _STEP * np.eye(len(still))[: len(still) if stage.basis.width else 0]
        effects = Effects(
            np.reshape(by_params, (-1, len(point.coef))) / _STEP,
            [stage.basis.products(weights / _STEP, change(stage.params, size, s)) for s in steps],
            lambda other: change(stage.params, other, still).total(weights),
        )
        parts, outside = stage.stack(RowVectors.of(scores), effects)
        return replace(Equations.of_rows(parts, point.jacobian), outside=outside)

    # A classical error's factor gives a baseline with a standard error. Failing that, each row's
    # mean hazard gives the likelihood's own.
    inflation = Inflation.of_error(problem, point.coef) if _is_classical(stage) else None
    if inflation is None:
        level = problem.exog @ point.coef + problem.offset - np.log(point.risk)
        inflation = Inflation(problem.params(point.coef), level)
    how = ", integrated" if integrate else ", plugged in"
    details = Details({"Calibration": stage.label + how}, risk=inflation)
    return Correction(point.coef, equations, details=details)


def refuse_late_entry(problem: ErrorProblem) -> None:
    """Refuse rows that are not all at risk from the start."""
    entry = outcome_of(problem).sets.follow_up.entry
    # Rows that start later are those that have survived, so their true values have another law.
    if entry is not None and entry.max() > entry.min():
        raise ValueError(
            "Calibration needs every row to be at risk from the start: delayed entry, or rows "
            "split in time, change the law of the true values. Use CorrectedGLM."
        )


def _is_classical(stage: TrueValues) -> bool:
    return isinstance(stage, NormalStage | DensityStage)


def _nodes(mean: CalibratedMean, coef: Floats) -> Nodes:
    """Lay a Gauss rule along the linear predictor in each normal part of the law."""
    problem, shares, changes = mean.problem, [], []
    ones = np.ones(problem.design.nobs)
    for share, move, cov in mean.parts:
        if cov is None:
            shares.append((share * ones)[None])
            changes.append(move[None])
            continue
        direction = problem.loadings.slopes(coef).T * mean.scale
        spread = cov(direction)
        deviation = np.sqrt(np.maximum((spread * direction).sum(axis=0), 1e-300))
        unit = problem.change_by(spread / deviation * mean.scale)
        shares.append(np.outer(_SHARES / _SHARES.sum(), share * ones))
        changes.append(move + _POINTS[:, None, None] * unit)
    return Nodes(np.concatenate(shares), np.concatenate(changes))


def with_strata(problem: ErrorProblem) -> RowVectors:
    """Return the exact columns' basis with the strata, on which the true values may depend too."""
    from scipy.sparse import csr_array

    basis, strata = exact_basis(problem), outcome_of(problem).sets.follow_up.strata
    if strata is None:
        return basis
    nobs, count = len(strata), int(strata.max()) + 1
    if count > _MOST_STRATA:
        raise DataError(
            f"Calibration takes at most {_MOST_STRATA:,} strata, not {count:,}. Use CorrectedGLM."
        )
    require_few_columns(problem.design, count + len(problem.columns))
    width, ones = basis.width + count, np.ones(nobs)
    indicators = csr_array((ones, strata, np.arange(nobs + 1)), (nobs, count))
    frame = np.eye(count, width, basis.width)
    both = RowVectors(indicators, ones, np.empty((0, nobs)), np.empty((0, width)), frame)
    both += basis @ np.eye(basis.width, width)
    centre = both.total(problem.weights) / nobs
    return orthonormal(both.plus(-np.ones((1, 1)), centre[None]), problem.weights)

"""Calibration of a Cox model: its first stage's nodes, and the equations stacked with it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mepenal.error_size.freedom import require_few_columns
from mepenal.estimators.calibration.density import DensityStage
from mepenal.estimators.calibration.mean import CalibratedMean
from mepenal.estimators.calibration.normal import NormalStage
from mepenal.estimators.calibration.stage import Part, TrueValues
from mepenal.estimators.cox.baseline import Inflation, outcome_of
from mepenal.estimators.cox.likelihood import maximise
from mepenal.estimators.known.nodes import Nodes
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.readings import Readings, centred_basis, exact_basis
from mepenal.exceptions import DataError, IdentificationError
from mepenal.fitting.estimate import Details
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.tweedie.quadrature import normal_rule
from mepenal.variance.equations import Equations

_SHARES, _POINTS = normal_rule(12)
# Time grows with the cube of their number, and memory with its square.
_MOST_STRATA = 5000


def calibrate_cox(
    problem: ErrorProblem, first_stage: Callable[[Readings, bool], TrueValues]
) -> Correction:
    """Maximise the likelihood, or with ``integrate=False`` fit the conditional means."""
    integrate = problem.options.settings["integrate"]
    if not len(problem.variables):
        return problem.uncorrected()
    stage = first_stage(Readings(problem, with_strata(problem)), bool(integrate))
    if integrate and stage.widest() is not None:
        raise IdentificationError(
            "A single reference reading does not say how far the true values scatter about their "
            "prediction, which the likelihood of a Cox model needs. Give a second reference for "
            "some people; or integrate=False, which is close if events are rare."
        )

    def nodes_under(law: list[Part]) -> Callable[[Floats], Nodes]:
        return partial(_nodes, CalibratedMean(stage.readings, law, bool(integrate)))

    point = maximise(problem, nodes_under(stage.law()))

    def change(law: list[Part]) -> RowVectors:
        return point.change(nodes_under(law)(point.coef))

    def equations() -> Equations:
        return stage.equations(RowVectors.of(point.scores), point.jacobian, change)

    how = ", integrated" if integrate else ", plugged in"
    found = point.correction(equations)
    found.details |= Details({"Calibration": stage.label + how}, stage.review(point.coef))
    if isinstance(stage, NormalStage | DensityStage):
        # A classical error's factor gives a baseline with a standard error.
        found.details.risk = Inflation.of_error(problem, point.coef) or found.details.risk
    return found


def _nodes(mean: CalibratedMean, coef: Floats) -> Nodes:
    """Lay a Gauss rule along the linear predictor in each normal part of the law."""
    problem, shares, changes = mean.problem, [], []
    ones = np.ones(problem.design.nobs)
    for share, move, cov in mean.parts:
        if cov is None:
            shares.append((share * ones)[None])
            changes.append(move[None])
            continue
        spread, variance = mean.along(cov, coef)
        unit = problem.change_by(spread / np.sqrt(np.maximum(variance, 1e-300)))
        shares.append(np.outer(_SHARES, share * ones))
        changes.append(move + _POINTS[:, None] * unit)
    return Nodes(problem, np.concatenate(changes), np.concatenate(shares))


def with_strata(problem: ErrorProblem) -> RowVectors:
    """Return the exact columns' basis with the strata, on which the true values may depend too."""
    from scipy.sparse import csr_array

    basis, follow_up = exact_basis(problem), outcome_of(problem).sets.follow_up
    # Rows that start later are those that have survived, so their true values have another law.
    if follow_up.entry is not None and np.ptp(follow_up.entry):
        raise ValueError(
            "Calibration needs every row to be at risk from the start: delayed entry, or rows "
            "split in time, change the law of the true values. Use CorrectedGLM."
        )
    if (strata := follow_up.strata) is None:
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
    return centred_basis(both, problem.weights)

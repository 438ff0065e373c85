"""What validated rows say of an error, and whether they bear out a method's assumptions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.design.measurement import measured_in
from mepenal.error_size.checks import describe_each
from mepenal.errors import Validation
from mepenal.exceptions import DataError, Note, UnstableEstimateWarning
from mepenal.fitting.estimate import Details
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats
from mepenal.sampling.design import weights_of
from mepenal.sampling.meat import Meat

# The chance that any of a set of tests objects to data that meet the assumptions.
_LEVEL = 2e-3
_RAKE = "CorrectedGLM and Calibration allow for that, given one Validation alone, rows in memory"
_ON_OUTCOME = "Which rows have a true value of {} depends on the outcome"
_DIFFERENTIAL = "In the validation rows the error in {} depends on the outcome"
_DEPARTURES = (
    "In the validation rows the error in {} is off centre",
    "In the validation rows the error in {} is correlated with the true value",
    _DIFFERENTIAL,
    _DIFFERENTIAL,
    _ON_OUTCOME,
    "Which rows have a true value of {} depends on the reading",
    "Which rows have a true value of {} depends on the reading",
)


def describe_validation(truth: Mapping[str, str], design: Design) -> Details:
    """Describe an error that need not be classical.

    The reliability is the squared correlation of the reading and the true value. Under classical
    error, that equals Var(true) / Var(measured).
    """
    names, ratios = list(truth), np.zeros(len(truth))
    for j, measured in enumerate(measured_in(design, names).T):
        known = ~np.isnan(values := design.extra[truth[names[j]]])
        cov = np.cov(measured[known], values[known], aweights=weights_of(design)[known])
        ratios[j] = min(cov[0, 1] ** 2 / (cov[0, 0] * cov[1, 1]), 1) if cov[0, 1] else 0
    facts = {
        "Error": "as found in the validation rows",
        "Reliability": describe_each(names, ratios),
    }
    return Details(facts, reliability=dict(zip(names, ratios.tolist(), strict=True)))


def classical_doubts(errors: Validation, design: Design) -> list[Note]:
    """Refuse an error that is visibly not classical, or rows that were visibly not drawn at random.

    If the user calls the rows representative, only warn.
    """
    centre = measured_in(design.head, errors.variables).mean(axis=0)

    def pairs(part: Design) -> list[tuple[Any, Any]]:
        truth = np.column_stack([part.extra[column] for column in errors.columns])
        reading, outcome = measured_in(part, errors.variables), part.endog[:, None]
        error, known = reading - truth, 1.0 * ~np.isnan(truth)
        given = [(error, None), (error, truth), (error, outcome), (np.abs(error), outcome)]
        return given + [(known, each) for each in (outcome, reading, np.abs(reading - centre))]

    kinds, places = _related(design, pairs).nonzero()
    found = [_DEPARTURES[k].format(errors.variables[j]) for k, j in zip(kinds, places, strict=True)]
    if found and not errors.representative:
        raise DataError(
            f"{found[0]}, and this fit needs classical error in a random sample. {_RAKE}. To fit "
            "this model regardless, give Validation representative=True."
        )
    return _warnings(found)


def calibration_doubts(problem: Problem, measured: Floats, truth: Floats) -> list[Note]:
    """Warn if the outcome predicts validation, or the readings beyond the true values."""
    design, known = problem.design, ~np.isnan(truth.sum(axis=1))
    exact = design.exog.rows(known.nonzero()[0]).take(problem.exact(problem.regressors))
    given = np.column_stack([exact, truth[known]])
    targets = np.column_stack([measured, design.endog])
    residuals, given = np.full(targets.shape, np.nan), given - given.mean(axis=0)
    given /= np.abs(given).max(axis=0) + 1e-300
    residuals[known] = (
        targets[known] - given @ np.linalg.lstsq(given.T @ given, given.T @ targets[known])[0]
    )
    chosen = np.broadcast_to(1.0 * known[:, None], measured.shape)
    pairs = [(residuals[:, :-1], residuals[:, -1:]), (chosen, design.endog[:, None])]
    related = _related(design, lambda _: pairs).sum(axis=1)
    names = problem.listing(design.mismeasured.columns)
    texts = (_DIFFERENTIAL, _ON_OUTCOME)
    return _warnings([text.format(names) for text, so in zip(texts, related, strict=True) if so])


def _warnings(found: list[str]) -> list[Note]:
    return [
        Note(
            f"{text}, which can bias this correction. {_RAKE}, and no representative=True.",
            UnstableEstimateWarning,
        )
        for text in dict.fromkeys(found)
    ]


def _related(design: Design, pairs: Callable[[Design], list[tuple[Any, Any]]]) -> Floats:
    """Mark, by pair and variable, the covariances that are not zero; or, beside None, the means."""
    from scipy.special import chdtri

    def laid_out(part: Design) -> tuple[Floats, Floats]:
        both = [np.broadcast_arrays(a, 1.0 if b is None else b) for a, b in pairs(part)]
        values = np.array(both).swapaxes(0, 1)
        return np.nan_to_num(values), ~np.isnan(values[0]) * weights_of(part)[:, None]

    def sums(part: Design) -> Floats:
        values, weights = laid_out(part)
        return np.array([*(values * weights), weights]).sum(axis=2, keepdims=True)

    first = design.reduce(sums)
    centred = np.array([b is not None for _, b in pairs(design.head)])[:, None, None]
    centres = first[:2] / (first[2] + 1e-300) * centred

    def moments(part: Design) -> Floats:
        values, weights = laid_out(part)
        a, b = (values - centres) * np.sqrt(weights)
        return np.array([a * b, a * a, b * b, weights > 0]).sum(axis=2)

    def meat(part: Design) -> Meat:
        values, weights = laid_out(part)
        products = (values - centres).prod(axis=0) * weights
        return Meat(np.hstack(list(products)), None, part.groups, diagonal=True)

    (total, left, right, count), gathered = design.reduce(moments), design.reduce(meat)
    robust = gathered.square(gathered.by_cluster()[1]) if gathered.pieces else gathered.squares
    # The robust variance is far too small when a rare outcome happens to be missed.
    variance = np.maximum(robust.reshape(total.shape), left * right / np.maximum(count, 1))
    return total**2 > chdtri(1, _LEVEL / total.size) * variance + 1e-300

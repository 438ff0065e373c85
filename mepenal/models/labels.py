"""Reading a validation sample or misclassified categories, and choosing their method."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal.design.design import Design
from mepenal.design.substitution import Substitution
from mepenal.errors import Misclassified, Validation
from mepenal.estimators.labels.methods import KnownRates, LabelMethod, Raking, ValidatedLevels
from mepenal.estimators.labels.phases import CHANCE, STRATUM, TRUE, VALIDATED
from mepenal.estimators.labels.scores import BY_LEVEL, LABEL
from mepenal.exceptions import DataError
from mepenal.inputs.columns import as_floats, read_column
from mepenal.inputs.levels import find_levels, match_levels
from mepenal.linalg.arrays import Floats
from mepenal.linalg.table import require_room
from mepenal.outcomes.families import Family

#: Builds a model's design, with other values of some of the builder's keywords.
Build = Callable[..., Design]

_MOST_LEVELS = 100


def read_labels(
    errors: Any, build: Build, family: Family, calibrates: bool
) -> tuple[LabelMethod | None, Design]:
    """Return the method for a `Validation` or `Misclassified`, and its design.

    There is none for a representative sample of numbers, which gives the size of their error.
    """
    others = [*errors.columns, *errors.sampled_by]
    others = [column for column in others if column not in errors.variables]
    exact = build(stated=(), truth={}, extra=(), labels=others)
    at = Substitution(exact, errors.variables)
    if isinstance(errors, Misclassified):
        return _known_rates(errors, at, family, calibrates)
    additive = at.is_smooth
    if errors.representative and not (at.outcomes or any(map(at.is_category, at.covariates))):
        return None, build()
    extra = _true_values(errors, at, family)
    if not errors.representative:
        method = Raking("raking", additive, bool(at.outcomes), dict(errors.truth))
        if not additive:
            return method, at.marked(extra)
        design = build(labels=others[len(errors.columns) :])
        return method, replace(design, extra={c: design.extra[c] for c in errors.columns} | extra)
    if at.outcomes or not (calibrates and all(map(at.is_category, at.covariates))):
        raise ValueError(
            "representative=True is for numbers or, in Calibration, for categorical covariates; "
            "not for an outcome, or both kinds at once. Leave it out."
        )
    levels, more = _by_level(at)
    known, truth = extra[VALIDATED] > 0, np.full(exact.nobs, np.nan)
    codes = [
        match_levels(_column(exact.extra[errors.truth[name]][known]), own, errors.truth[name])
        for name, own in levels.items()
    ]
    truth[known] = np.ravel_multi_index(codes, [len(own) for own in levels.values()])
    design = at.marked(extra | more | {TRUE + LABEL: truth})
    return ValidatedLevels("average over the true levels"), design


def _column(values: Any) -> Any:
    return read_column(values, "A column of true values").values


def _true_values(errors: Validation, at: Substitution, family: Family) -> dict[str, Floats]:
    """Return the true regressors and outcome, and how their rows were sampled."""
    design = at.design
    known = np.all([~pd.isna(design.extra[column]) for column in errors.columns], axis=0)
    if known.sum() < 2:
        raise DataError(
            f"Too few rows have a true value in {' and '.join(errors.columns)}: {known.sum()}."
        )
    values = {name: _column(design.extra[column][known]) for name, column in errors.truth.items()}
    try:
        found = at.outcome(values, family, design.index[known])
        if at.covariates:
            found["regressors"] = at.regressors(values, known.nonzero()[0])
    except DataError as error:
        raise DataError(f"At the true values in {', '.join(errors.columns)}: {error}") from error
    extra = {VALIDATED: 1.0 * known}
    for role, each in found.items():
        extra[TRUE + role] = np.full((design.nobs, *each.shape[1:]), np.nan)
        extra[TRUE + role][known] = each
    for name in errors.strata:
        own = at.measured(name) if name in at.covariates else design.extra.get(name, design.endog)
        if (codes := find_levels(own)[0]).min() < 0:
            raise DataError(f"The validation stratum {name} is missing in some rows. Label them.")
        extra[STRATUM] = find_levels(extra.get(STRATUM, 0) * (codes.max() + 1) + codes)[0]
    chance: Any = errors.probability
    if isinstance(chance, str):
        chance = as_floats(read_column(design.extra[chance], chance), chance)
        if ((chance <= 0) | (chance > 1) | (np.isnan(chance) & known)).any():
            raise DataError(
                f"{errors.probability} is each row's chance of validation, so it lies above 0 and "
                "is at most 1, and no validated row lacks it. For a weight, give its inverse."
            )
    if chance is not None:
        extra[CHANCE] = chance * np.ones(design.nobs)
    return extra


def _known_rates(
    errors: Misclassified, at: Substitution, family: Family, calibrates: bool
) -> tuple[LabelMethod, Design]:
    if at.outcomes:
        name, event = at.outcomes[0], at.design.event
        if calibrates or errors.variables[1:] or not family.binary or name != at.design.endog_name:
            raise ValueError(
                "Known rates in an outcome are for CorrectedGLM, with a binary family, a plain "
                "column as the outcome and exact covariates. Otherwise use Validation."
            )
        own = sorted(errors.levels.get(name, ["other", event]), key=lambda k: _is_event(k, event))
        if not _is_event(own[-1], event):
            raise ValueError(f"The matrix of {name!r} lacks the event's level, {event!r}.")
        method = KnownRates("likelihood of the labels", outcome=True, levels={name: own})
        return replace(method, matrices={name: errors.in_order(name, own)}), at.marked({})
    levels, extra = _by_level(at)
    matrices = {name: errors.in_order(name, own) for name, own in levels.items()}
    name = "average over the true levels" if calibrates else "corrected score"
    return KnownRates(name, False, False, matrices, levels, calibrates), at.marked(extra)


def _is_event(level: Any, event: str | None) -> bool:
    return str(level) == event or (level == 1 and event in ("1", "True"))


def _by_level(at: Substitution) -> tuple[dict[str, list[Any]], dict[str, Floats]]:
    """Return each variable's levels; and, for their combinations, the labels and the regressors."""
    nobs, measured = at.design.nobs, {name: at.measured(at.sources[name]) for name in at.covariates}
    found = {name: find_levels(values) for name, values in measured.items()}
    shape = [len(levels) for _, levels in found.values()]
    if (count := math.prod(shape)) > _MOST_LEVELS:
        raise DataError(
            f"Misclassification is for at most {_MOST_LEVELS} levels in all, and "
            f"{' by '.join(found)} has {count:,}. For a number, describe an additive error."
        )
    require_room(nobs, 4 * count * len(at.columns))  # The fit holds about four such arrays.
    by_level = np.empty((count, len(at.columns), nobs))
    for out, choice in zip(by_level, np.ndindex(*shape), strict=True):
        values = {
            name: measured[name][np.full(nobs, (found[name][0] == level).argmax())]
            for name, level in zip(found, choice, strict=True)
        }
        out[:] = at.regressors(values, np.arange(nobs)).T
    labels = np.ravel_multi_index([codes for codes, _ in found.values()], shape)
    extra = {LABEL: labels, BY_LEVEL: by_level.transpose(2, 0, 1)}
    return {name: levels for name, (_, levels) in found.items()}, extra

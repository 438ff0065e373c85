"""The estimate as a function of an assumption that the data cannot check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.estimate import Estimate
from mepenal.core.options import Options
from mepenal.design.messages import listing
from mepenal.exceptions import EstimationError
from mepenal.inference.refit import (
    FAILURES,
    Submodel,
    fitted_terms,
    last_columns,
    regress,
    terms_of,
)


class Trace(NamedTuple):
    """Fits of the same terms under several values of one assumption.

    Attributes
    ----------
    label : str
        What the values are.
    values : ndarray
        The values assumed.
    assumed : float or None
        The value that the original fit assumes.
    focus : int or None
        The column that the assumption bears on most.
    columns : ndarray
        The columns fitted.
    params, bse : ndarray
        Their coefficients and standard errors, one row a value; NaN where the fit failed.
    failures : list of str
        Why each fit failed, for those that did.
    """

    label: str
    values: Floats
    assumed: float | None
    focus: int | None
    columns: Ints
    params: Floats
    bse: Floats
    failures: list[str]


def trace(model: Any, options: Options, estimate: Estimate, over: str | None, values: Any) -> Trace:
    """Vary an instrument's direct effect or, without instruments, a variable's reliability."""
    design = model.design
    if values is not None:
        values = np.unique(np.asarray(values, dtype=float))
        if not (len(values) and np.isfinite(values).all()):
            raise ValueError("values must hold one or more finite numbers.")
    if design.instruments.width:
        return _direct_effect(model, options, estimate, over, values)
    if hasattr(model, "with_reliability"):
        return _reliability(model, options, estimate, over, values)
    raise ValueError(
        "This model takes its covariates as exact, so it has no instrument or reliability to "
        "vary. To see what error would do, fit CorrectedGLM with errors=Reliability(...)."
    )


def _direct_effect(
    model: Any, options: Options, estimate: Estimate, over: str | None, values: Floats | None
) -> Trace:
    """Move a supposed direct effect into the offset (Conley, Hansen and Rossi 2012)."""
    design = model.design
    place = _find(over, design.instrument_names, "instruments")
    instrument = design.instruments.take(np.array([place]))
    terms = fitted_terms(design, estimate)
    if values is None:
        fitted = np.flatnonzero(np.isin(design.terms.of_column, list(terms)))
        exact = np.setdiff1d(fitted, design.mismeasured.columns)
        # At its whole association with the outcome, an instrument leaves nothing to explain.
        reduced = regress(model, [*design.exog.columns(exact).blocks, instrument], options.cov_type)
        effect, variance = last_columns(reduced, 1)
        reach = max(np.abs(effect).sum(), 2 * np.sqrt(variance.sum()))
        values = np.unique(reach * np.arange(-10, 11) / 10)
    part = Submodel(model, options, terms)
    offset = 0.0 if design.offset is None else design.offset

    def fit(effect: float) -> Estimate:
        return part.fit(model, offset=offset + effect * instrument[:, 0])

    label = f"Direct effect of {design.instrument_names[place]}"
    return Trace(label, values, 0.0, design.mismeasured.columns[0], *_fit_all(fit, values))


def _reliability(
    model: Any, options: Options, estimate: Estimate, over: str | None, values: Floats | None
) -> Trace:
    design, mismeasured = model.design, model.design.mismeasured
    known = estimate.extras.get("reliability", {})
    names = list(known or mismeasured.names)
    name = names[_find(over, names, "mismeasured variables")]
    assumed = known.get(name)
    if values is None:
        lowest = 0.5 if assumed is None else min(0.5, 0.8 * assumed)
        values = np.linspace(lowest, 1, 11)
    elif values[0] <= 0 or values[-1] > 1:
        raise ValueError("A reliability lies above 0 and is at most 1; correct the values.")
    focus = None
    if model.exog_names == list(design.names):
        own = [j for j, other in enumerate(mismeasured.names) if other == name]
        columns = mismeasured.columns[np.isin(mismeasured.variable, own)]
        focus = columns[0] if len(columns) else None
    part = None
    if options.penalty is not None:
        terms = fitted_terms(design, estimate) | terms_of(design, [] if focus is None else [focus])
        part = Submodel(model, options, terms)

    def fit(reliability: float) -> Estimate:
        other = model.with_reliability({name: reliability})
        return other.estimate(design, options) if part is None else part.fit(other)

    return Trace(f"Reliability of {name}", values, assumed, focus, *_fit_all(fit, values))


def _find(name: str | None, names: Sequence[str], kind: str) -> int:
    if name is None:
        return 0
    if name not in names:
        raise ValueError(f"{name!r} is not among the {kind}: {listing(names)}.")
    return list(names).index(name)


def _fit_all(
    fit: Callable[[float], Estimate], values: Floats
) -> tuple[Ints, Floats, Floats, list[str]]:
    fits, failures = {}, []
    for row, value in enumerate(values):
        try:
            estimate = fit(float(value))
        except FAILURES as error:
            failures.append(str(error))
            continue
        if estimate.converged:
            fits[row] = estimate
        else:
            failures.append("The fit did not converge.")
    if not fits:
        raise EstimationError(f"The fit failed at every value. {failures[0]}")
    columns = np.unique(np.concatenate([estimate.support for estimate in fits.values()]))
    params, bse = np.full((2, len(values), len(columns)), np.nan)
    for row, estimate in fits.items():
        place = np.searchsorted(columns, estimate.support)
        params[row, place] = estimate.params[estimate.support]
        if estimate.cov is not None:
            bse[row, place] = np.sqrt(np.diag(estimate.cov))
    return columns, params, bse, failures

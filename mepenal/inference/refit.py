"""Further fits that inference needs: of chosen terms, and of helper regressions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.core.arrays import Flags, Floats
from mepenal.core.estimate import Estimate
from mepenal.core.options import Options
from mepenal.core.table import Table
from mepenal.core.terms import Terms
from mepenal.design.design import Design
from mepenal.exceptions import DataError, EstimationError
from mepenal.penalties import SCAD

#: What a fit raises on data that it cannot handle. Anything else is a mistake in the code.
FAILURES = (EstimationError, DataError, np.linalg.LinAlgError)


def terms_of(design: Design, columns: Any) -> Flags:
    """Mark the terms that hold some columns."""
    marked = np.zeros(len(design.terms), dtype=bool)
    marked[design.terms.of_column[columns]] = True
    return marked


def fitted_terms(design: Design, estimate: Estimate) -> Flags:
    """Mark the selected terms and, if there are instruments, every mismeasured one."""
    marked = terms_of(design, estimate.support)
    if design.instruments.width:
        marked |= terms_of(design, design.mismeasured.columns)
    return design.terms.with_parents(marked)


def only(design: Design, options: Options, terms: Flags) -> Options:
    """Return the options that fit the marked terms, and no others, without a penalty."""
    exclude = tuple(np.flatnonzero(~terms).tolist())
    plain = Options(
        exclude=exclude, cov_type=options.cov_type, seed=options.seed, settings=options.settings
    )
    if options.penalty is not None and design.instruments.width > design.nobs / 10:
        # So many instruments must still be selected, which takes a penalty with nothing to act on.
        keep = tuple(np.flatnonzero(terms).tolist())
        return replace(plain, penalty=SCAD(), keep=keep)
    return plain


def regress(model: Any, blocks: list[Floats], cov_type: str) -> Estimate:
    """Fit the outcome on blocks of columns taken as exact, in the model's family.

    The intercept, if the model has one, must be the first column.
    """
    plain = model.uncorrected()
    exog = Table(model.design.nobs, blocks)
    names = [f"column {j}" for j in range(exog.width)]
    design = replace(plain.design, exog=exog, names=names, terms=Terms.single(names))
    fit = plain.estimate(design, Options(cov_type=cov_type))
    if not fit.converged or fit.cov is None:
        raise EstimationError(
            "The regression behind this statistic has no solution, perhaps because some columns "
            "separate the outcome. Use fewer terms or instruments."
        )
    return fit


def last_columns(fit: Estimate, count: int) -> tuple[Floats, Floats]:
    """Return the estimates and covariance of the last columns, but for those that others imply."""
    assert fit.cov is not None
    last = fit.support >= len(fit.params) - count
    return fit.params[fit.support[last]], fit.cov[np.ix_(last, last)]


def capacity(model: Any) -> float:
    """Return how many columns an unpenalised fit can have and still give honest intervals."""
    design = model.design
    if model.family.name == "binomial":
        return min(design.endog.sum(), design.nobs - design.endog.sum()) / 5
    return design.nobs / (2 if model.family.name == "gaussian" else 10)

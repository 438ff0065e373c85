"""Further fits that inference needs: of chosen terms, and auxiliary regressions."""

from collections.abc import Set
from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.estimators.glm import uncorrected_estimator
from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Details, Estimate
from mepenal.fitting.fit import estimate
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats
from mepenal.linalg.table import Table
from mepenal.penalties import SCAD
from mepenal.selection.blocks import Terms
from mepenal.selection.options import Options


def only(design: Design, options: Options, terms: Set[int]) -> Options:
    """Return the options that fit some terms, and no others, without a penalty."""
    exclude = tuple(term for term in range(len(design.terms)) if term not in terms)
    plain = options.unpenalised(exclude=exclude)
    if options.penalty is not None and design.instruments.width > design.nobs / 10:
        # So many instruments must still be selected, which takes a penalty with nothing to act on.
        return replace(plain, penalty=SCAD(), keep=tuple(sorted(terms)))
    return plain


class Submodel:
    """Some terms of a design, copied out so that fitting them reads no other column.

    Attributes
    ----------
    design : Design
        Those terms, and any mismeasured ones.
    """

    def __init__(self, model: Any, options: Options, terms: Set[int]) -> None:
        design = model.design
        held = range(len(design.terms)) if model.positional else terms
        self.design, self._columns = design.narrowed(held)
        self._width = len(design.names)
        originals = design.terms.of_column[self._columns[self.design.terms.bounds[:-1]]].tolist()
        wanted = {t for t, term in enumerate(originals) if term in terms}
        self._options = only(self.design, options, wanted)

    def fit(self, model: Any) -> Estimate:
        """Return the coefficients in the whole design's positions."""
        fit = model.estimate(self.design, self._options).reported
        params = np.zeros(self._width)
        params[self._columns] = fit.params
        support, details = self._columns[fit.support], Details(sets=fit.details.sets)
        return Estimate(params, support, fit.cov, fit.converged, details=details)


def regress(model: Any, blocks: list[Floats], options: Options, adjusted: bool = False) -> Estimate:
    """Fit the outcome on blocks of columns taken as exact, in the model's family.

    The intercept, if the model has one, must be the first column. The covariance is the textbook's;
    if `adjusted`, any jackknife's is in the result's reference.
    """
    exog = Table(model.design.nobs, blocks)
    names = [f"column {j}" for j in range(exog.width)]
    design = replace(model.design.as_exact(), exog=exog, names=names, terms=Terms.single(names))
    options = options if adjusted else options.given_selection(design)
    problem = Problem.of(design, options.unpenalised(), model.family)
    fit = estimate(uncorrected_estimator(problem))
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
    return fit.params[fit.support[last]], fit.cov.matrix[np.ix_(last, last)]

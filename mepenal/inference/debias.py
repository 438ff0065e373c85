"""Estimates whose intervals hold when selection errs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.estimate import Estimate, Note
from mepenal.core.options import Options
from mepenal.exceptions import CovarianceWarning, EstimationError
from mepenal.inference.predictors import Predictors
from mepenal.inference.refit import FAILURES, Submodel, capacity, fitted_terms, only, terms_of
from mepenal.penalties import SCAD

# Past this share of columns to rows, HC0 is more than 5% too small.
_CROWDED = 0.1


def debias(
    model: Any,
    options: Options,
    estimate: Estimate,
    terms: Sequence[int],
    progress: bool,
) -> tuple[Options, Estimate]:
    """Fit every term if the rows allow it, and otherwise use double selection."""
    design = model.design
    if options.penalty is None:
        return options, estimate
    if design.exog.width > _CROWDED * design.nobs and options.cov_type == "HC0":
        options = replace(options, cov_type="HC1")
    # Kept terms, such as fixed effects, are in any fit. They only leave fewer rows for the rest.
    kept = design.terms.sizes[list(options.keep)].sum()
    if design.exog.width - kept <= capacity(model) * (1 - kept / design.nobs):
        full = only(design, options, set(range(len(design.terms))))
        with suppress(EstimationError):  # Such as too many columns for this estimator.
            fit = model.estimate(design, full)
            if fit.converged:
                fit.facts["Debiased"] = "by fitting every term"
                return full, fit
    selection = DoubleSelection(model, options, estimate)
    fit = selection.fit(sorted(set(terms))) if terms else selection.fit_each(progress)
    fit.facts["Debiased"] = "by double selection"
    fit.extras["double_selection"] = True
    return Options(cov_type=options.cov_type, seed=options.seed, settings=options.settings), fit


class DoubleSelection:
    """Fits a term beside all that predicts the outcome, the term itself or an instrument.

    A control that all these selections miss is weakly tied to both sides of the term's equation,
    so leaving it out matters only to second order (Belloni, Chernozhukov and Hansen 2014;
    Chernozhukov, Hansen and Spindler 2015). For other families than the Gaussian, rows are weighted
    by their information (Belloni, Chernozhukov and Wei 2016).

    Attributes
    ----------
    controls : set of int
        The terms that every fit holds.
    """

    def __init__(self, model: Any, options: Options, estimate: Estimate) -> None:
        design = self.design = model.design
        self.model, self.options = model, options
        if not options.refit:
            # A shrunken fit keeps too many terms, and ridge keeps them all.
            sparse = Options(SCAD(), keep=options.keep, cov_type=options.cov_type)
            self.options = replace(sparse, seed=options.seed, settings=options.settings)
            estimate = model.estimate(design, replace(self.options, covariance=False))
        self._predictors = Predictors(model, self._weights(estimate), options.cov_type)
        self.controls = fitted_terms(design, estimate)
        # A mismeasured term acts through its instruments, so their predictors stand for its own.
        self._settled = set(range(design.intercept))
        if design.instruments.width:
            mismeasured = design.terms.of_column[design.mismeasured.columns].tolist()
            self._settled.update(mismeasured)
            used = estimate.first_stage.instruments - design.exog.width
            for instrument in design.instruments.take(used[used < design.instruments.width]).T:
                self.controls |= self._predictors.of(instrument, mismeasured)

    def fit(self, terms: Sequence[int]) -> Estimate:
        """Estimate some terms jointly; the other coefficients are NaN."""
        design = self.design
        fit = self.model.estimate(design, only(design, self.options, self._with_controls(terms)))
        wanted = np.isin(design.terms.of_column[fit.support], terms)
        params = np.full(len(fit.params), np.nan)
        params[fit.support[wanted]] = fit.params[fit.support[wanted]]
        cov = None if fit.cov is None else fit.cov[np.ix_(wanted, wanted)]
        return replace(fit, params=params, support=fit.support[wanted], cov=cov, alpha=None)

    def fit_each(self, progress: bool) -> Estimate:
        """Estimate every term by a fit of its own, which gives variances and no covariances."""
        from tqdm import tqdm

        design = self.design
        params, variances = np.full((2, design.exog.width), np.nan)
        failed = []
        terms = range(len(design.terms))
        for term in tqdm(terms, "Debiasing", disable=not progress, delay=2, leave=False):
            try:
                fit = Submodel(self.model, self.options, self._with_controls([term])).fit(
                    self.model
                )
            except FAILURES:
                fit = None
            if fit is None or not fit.converged or fit.cov is None:
                failed.append(design.terms.names[term])
                continue
            own = design.terms.of_column[fit.support] == term
            params[fit.support[own]] = fit.params[fit.support[own]]
            variances[fit.support[own]] = fit.cov.diagonal()[own]
        shared = self.model.estimate(design, only(design, self.options, self.controls))
        if failed:
            text = f"{len(failed)} of the terms could not be estimated, {failed[0]} among them."
            shared.notes.append(Note(text, CovarianceWarning))
        support = np.flatnonzero(~np.isnan(params))
        return replace(shared, params=params, support=support, cov=variances[support], alpha=None)

    def _with_controls(self, terms: Sequence[int]) -> set[int]:
        """Return some terms with all that their fit must hold."""
        design = self.design
        chosen = self.controls | terms_of(design, design.terms.bounds[terms])
        for term in set(terms) - self._settled:
            for values in design.exog.take(design.terms.columns(term)).T:
                chosen |= self._predictors.of(values, [term])
        if (width := design.terms.sizes[list(chosen)].sum()) > design.nobs / 2:
            raise EstimationError(
                f"These terms and their controls have {width} columns, too many for "
                f"{design.nobs} rows. Name fewer terms, or none to have each fitted by itself."
            )
        return chosen

    def _weights(self, estimate: Estimate) -> Floats | None:
        design, family = self.design, self.model.family
        if family.name == "gaussian":
            return design.weights
        offset = 0.0 if design.offset is None else design.offset
        weights = family.information(design.exog.dot(estimate.params) + offset)
        weights = weights if design.weights is None else weights * design.weights
        return weights / weights.mean()

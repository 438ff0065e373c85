"""Estimates whose intervals hold when selection errs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.estimate import Estimate, Note
from mepenal.core.families import Gaussian
from mepenal.core.options import Options
from mepenal.criteria import EBIC
from mepenal.exceptions import CovarianceWarning, EstimationError
from mepenal.inference.refit import FAILURES, capacity, fitted_terms, only
from mepenal.penalties import SCAD

# Past this share of columns to rows, HC0 is more than 5% too small.
_CROWDED = 0.1
# A needless control costs only a little precision, so independent rows need no design effect.
_SEARCH = Options(SCAD(), EBIC(adjust=False), covariance=False, patience=6)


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
    if design.exog.width <= capacity(model):
        full = only(design, options, np.ones(len(design.terms), dtype=bool))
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
    controls : ndarray
        Marks the terms that every fit holds.
    """

    def __init__(self, model: Any, options: Options, estimate: Estimate) -> None:
        design = self.design = model.design
        self.model, self.options = model, options
        if not options.refit:
            # A shrunken fit keeps too many terms, and ridge keeps them all.
            sparse = Options(SCAD(), keep=options.keep, cov_type=options.cov_type)
            self.options = replace(sparse, seed=options.seed, settings=options.settings)
            estimate = model.estimate(design, replace(self.options, covariance=False))
        self.linear = copy.copy(model.uncorrected())
        self.linear.family = Gaussian()
        self.linear.design = replace(
            self.linear.design, offset=None, weights=self._weights(estimate)
        )
        self.controls = fitted_terms(design, estimate)
        if design.instruments.width:
            self._add_predictors_of_instruments(estimate)

    def fit(self, terms: Sequence[int]) -> Estimate:
        """Estimate some terms jointly; the other coefficients are NaN."""
        design = self.design
        columns = np.concatenate([design.terms.columns(term) for term in terms])
        chosen = self.controls.copy()
        chosen[list(terms)] = True
        for term in terms:
            if term or not design.intercept:
                chosen |= self._predictors_of_term(term)
        chosen = design.terms.with_parents(chosen)
        if (width := design.terms.sizes[chosen].sum()) > design.nobs / 2:
            raise EstimationError(
                f"These terms and their controls have {width} columns, too many for "
                f"{design.nobs} rows. Name fewer terms, or none to have each fitted by itself."
            )
        fit = self.model.estimate(design, only(design, self.options, chosen))
        wanted = np.isin(fit.support, columns)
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
                fit = self.fit([term])
            except FAILURES:
                fit = None
            if fit is None or not fit.converged or fit.cov is None:
                failed.append(design.terms.names[term])
            else:
                params[fit.support] = fit.params[fit.support]
                variances[fit.support] = np.diag(fit.cov)
        shared = self.model.estimate(design, only(design, self.options, self.controls))
        if failed:
            text = f"{len(failed)} of the terms could not be estimated, {failed[0]} among them."
            shared.notes.append(Note(text, CovarianceWarning))
        support = np.flatnonzero(~np.isnan(params))
        return replace(shared, params=params, support=support, cov=variances[support], alpha=None)

    def _weights(self, estimate: Estimate) -> Floats | None:
        design, family = self.design, self.model.family
        if family.name == "gaussian":
            return design.weights
        offset = 0.0 if design.offset is None else design.offset
        weights = family.information(design.exog.dot(estimate.params) + offset)
        weights = weights if design.weights is None else weights * design.weights
        return weights / weights.mean()

    def _add_predictors_of_instruments(self, estimate: Estimate) -> None:
        design = self.design
        mismeasured = design.terms.of_column[design.mismeasured.columns]
        used = estimate.first_stage.instruments - design.exog.width
        for instrument in design.instruments.take(used[used < design.instruments.width]).T:
            self.controls |= self._predictors(instrument, mismeasured)

    def _predictors_of_term(self, term: int) -> Flags:
        design = self.design
        columns = design.terms.columns(term)
        chosen = np.zeros(len(design.terms), dtype=bool)
        # A mismeasured term acts through its instruments, whose predictors are among the controls.
        if not (design.instruments.width and columns[0] in design.mismeasured.columns):
            for values in design.exog.take(columns).T:
                chosen |= self._predictors(values, np.array([term]))
        return chosen

    def _predictors(self, target: Floats, without: Ints) -> Flags:
        """Select the terms that predict a column, from all but some and their interactions."""
        design = self.linear.design
        banned = set(without.tolist())
        banned |= {term for term, parents in design.terms.parents.items() if banned & set(parents)}
        chosen = np.zeros(len(design.terms), dtype=bool)
        if np.ptp(target) > 0:
            options = replace(_SEARCH, exclude=tuple(banned))
            if self.options.cov_type == "cluster":
                options = replace(options, cov_type="cluster", criterion=EBIC())
            fit = self.linear.estimate(replace(design, endog=target), options)
            chosen[design.terms.of_column[fit.support]] = True
        return chosen

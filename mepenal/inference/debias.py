"""Estimates of every term, dropped or not, whose intervals hold when selection errs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.estimators.weak.sets import SeparateSets
from mepenal.exceptions import FAILURES, CovarianceWarning, EstimationError, Note
from mepenal.fitting.controls import Controls
from mepenal.fitting.estimate import Estimate
from mepenal.fitting.problem import Problem
from mepenal.inference.refit import Submodel, only
from mepenal.linalg.arrays import Floats
from mepenal.penalties import SCAD
from mepenal.selection.options import Options
from mepenal.variance.covariance import Covariance
from mepenal.variance.intervals import RobustSet


def debias(
    model: Any, options: Options, estimate: Estimate, terms: Sequence[int], progress: bool
) -> tuple[Options, Estimate]:
    """Fit every term if the rows allow it, and otherwise use double selection."""
    design = model.design
    if options.penalty is None:
        return options, estimate
    options = options.for_width(design.exog.width, design.nobs)
    problem = Problem.of(design, options, model.family)
    if problem.fits_all_terms:
        full = only(design, options, set(range(len(design.terms))))
        with suppress(EstimationError):  # Such as too many columns for this estimator.
            fit = model.estimate(design, full)
            if fit.converged:
                fit.details.facts["Debiased"] = "by fitting every term"
                return full, fit
    options, controls = double_selection(model, problem, estimate)
    if terms:
        fit = model.estimate(design, only(design, options, controls.around(terms)))
        places = np.isin(design.terms.of_column[fit.support], terms).nonzero()[0]
        params, support = np.full(len(fit.params), np.nan), fit.support[places]
        params[support] = fit.params[support]
        cov, reference = fit.cov and fit.cov.take(places), fit.reported
        fit = replace(fit, params=params, support=support, cov=cov, reference=reference)
    else:
        fit = _fit_each(model, options, controls, progress)
    fit.details.facts["Debiased"] = "by double selection"
    return options.unpenalised(), replace(fit, alpha=None, separate=True)


def double_selection(model: Any, problem: Problem, estimate: Estimate) -> tuple[Options, Controls]:
    """Return the options of a sparse fit, and the controls that go with it."""
    options = problem.options
    if not options.refit:  # A shrunken fit keeps too many terms, and ridge keeps them all.
        options = options.unpenalised(penalty=SCAD(), keep=options.keep)
        estimate = model.estimate(model.design, replace(options, covariance=False))
    return options, Controls(problem, estimate)


def _fit_each(model: Any, options: Options, controls: Controls, progress: bool) -> Estimate:
    """Estimate every term by a fit of its own, which gives variances and no covariances."""
    from tqdm import tqdm

    design, failed = model.design, []
    params, errors, df = np.full((3, design.exog.width), np.nan)
    shared = model.estimate(design, only(design, options, controls.common))
    terms, labels = range(len(design.terms)), set()
    stretches: dict[Any, Floats] = {}
    for term in tqdm(terms, "Debiasing", disable=not progress, delay=2, leave=False):
        fit = None
        with suppress(*FAILURES):
            fit = Submodel(model, options, controls.around([term])).fit(model)
        if fit is None or fit.cov is None:
            failed.append(design.terms.names[term])
            continue
        own = design.terms.of_column[fit.support] == term
        params[fit.support[own]] = fit.params[fit.support[own]]
        errors[fit.support[own]] = fit.cov.bse[own]
        df[fit.support[own]] = np.broadcast_to(fit.cov.df, len(own))[own]
        stretches |= {fit.support[p]: SeparateSets.tabulate(fit, p) for p in own.nonzero()[0]}
        labels |= {each.label for each in fit.details.sets}
    if failed:
        text = f"{len(failed)} of the terms could not be estimated, {failed[0]} among them."
        shared.details.notes.append(Note(text, CovarianceWarning))
    support = np.flatnonzero(~np.isnan(params))
    cov = Covariance(errors[support] ** 2, None, df[support])
    table = np.array([stretches[column] for column in support])
    sets: list[RobustSet] = [SeparateSets("; ".join(sorted(labels)), table)] if labels else []
    details = replace(shared.details, sets=sets)
    return replace(shared, params=params, support=support, cov=cov, reference=None, details=details)

"""The one function that runs every fit."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mepenal.exceptions import FAILURES, CovarianceWarning, EstimationError, Note, SeparationWarning
from mepenal.fitting.controls import Controls
from mepenal.fitting.estimate import Details, Estimate
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.problem import Problem
from mepenal.fitting.protection import Guard, orthogonalised
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Ints
from mepenal.sampling.design import Sampling
from mepenal.selection.select import Selection
from mepenal.variance.covariance import Covariance, NoCovariance
from mepenal.variance.sandwich import covariance

_NO_REFERENCE = (
    "There are no standard errors that allow for the selection, as neither the fit with all the "
    "terms nor double selection gives any{}. Fit fewer terms, or see given_selection()."
)


def estimate(estimator: Estimator) -> Estimate:
    """Select terms if there is a penalty, fit them, and find their covariance.

    After a selection, the errors rest on a *reference* fit with all the terms, which also limits
    how far the selection may move a coefficient.
    """
    problem, options, selection = estimator.problem, estimator.problem.options, None
    if options.chosen is not None:
        columns = problem.independent(problem.columns_of(options.chosen))
    else:
        selection = None if options.penalty is None else estimator.select()
        columns = problem.support(selection)
    if options.refit or selection is None:
        solution = estimator.solve(columns, selection)
    else:
        solution = estimator.penalised(selection)
    compared = options.protect is not None or (options.all_terms and options.covariance)
    sound = solution.converged and (selection is None or selection.converged)
    if not (compared and sound and len(columns) < len(problem.regressors)):
        return _alone(estimator, solution, selection)
    finish = partial(_compared, estimator, solution, selection)
    if options.defers and options.protect is None and selection is not None:
        early, family = conclude(estimator, solution, selection), problem.outcome.family
        # Separation among all the terms would change the rows, and so the coefficients.
        separable = (family.binary or family.counts) and problem.fits_all_terms
        if early.converged and not (separable and not selection.all_finite):
            doubts = (note for review in solution.reviews for note in review(early).notes)
            if not any(note.category for note in doubts):
                return replace(early, finish=finish)
    return finish()


def _compared(estimator: Estimator, solution: Solution, selection: Selection | None) -> Estimate:
    """Report a fit of some of the terms, beside its reference."""
    problem, options = estimator.problem, estimator.problem.options
    whole, reference, notes = _reference(estimator, solution)
    if options.protect is not None and reference.cov is not None:
        solution, notes = _protected(estimator, solution, selection, whole, reference)
    if solution is whole and not reference.separate:
        result = _alone(estimator, solution, selection, reference.cov)
    else:
        found = None
        if options.all_terms and options.covariance:
            dropped = problem.design.terms.parents.keys() - problem.design.terms.holding(
                solution.support, parents=False
            )
            reference.comparable = orthogonalised(problem, reference.support, dropped)
            found = _review(problem, reference, whole)
        del whole  # Its equations hold several numbers for each row, and so will the next.
        result = conclude(estimator, solution, selection, problem.sampling.textbook())
        if found is not None:
            result.reference = _told(result, reference, found)
    result.details.notes += notes
    result.fell_back = reference.separate and (reference.cov is None or problem.fits_all_terms)
    return result


def conclude(
    estimator: Estimator,
    solution: Solution,
    selection: Selection | None = None,
    sampling: Sampling | None = None,
) -> Estimate:
    """Report a solution, with its covariance under a sampling design if one is given."""
    problem, details = estimator.problem, estimator.details | solution.details
    details.notes[:0] = problem.notes
    result = Estimate(solution.params, solution.support, None, solution.converged, details=details)
    separating = solution.separating
    if selection is not None:
        result.alpha, result.criterion = selection.alpha, selection.criterion
        result.converged &= selection.converged
        details.notes += selection.notes
        details.facts |= selection.facts
        separating = selection.separating if separating is None else separating
        if (path := selection.path) is not None:
            result.path = replace(path, params=problem.unshift(path.params))
    if separating is not None and len(separating):
        _report_separation(problem, result, separating)
    elif sampling is not None and problem.options.covariance and result.converged:
        try:
            result.cov = _covariance(problem, solution, selection, sampling)
        except NoCovariance as reason:
            text = f"There are no standard errors: {reason}."
            details.notes.append(Note(text, CovarianceWarning))
    return result


def _alone(
    estimator: Estimator,
    solution: Solution,
    selection: Selection | None,
    cov: Covariance | None = None,
) -> Estimate:
    """Report a fit that is its own reference; `cov` is its covariance, if that is known."""
    problem, sampling = estimator.problem, estimator.problem.sampling
    result = conclude(estimator, solution, selection, sampling if cov is None else None)
    if cov is not None and problem.options.covariance:
        result.cov = cov
    reference = _told(result, replace(result), _review(problem, result, solution))
    if (own := reference.cov) is not None and sampling.adjusts:
        if own.adjustment or solution.bias:
            result.cov = _covariance(problem, solution, selection, sampling.textbook())
        elif own.floors:
            result.cov = replace(own, floors=())
    if reference.cov is not result.cov or reference.details.sets:
        result.reference = reference
    return result


def _review(problem: Problem, reference: Estimate, whole: Solution) -> Details:
    """Return the reference fit's robust sets, and what is doubtful about it."""
    found = Details()
    if problem.options.covariance:
        for review in whole.reviews:
            found = found | review(reference)
    if reference.cov is not None and (hidden := reference.cov.hidden).any():
        text = (
            f"The data give no variance for {problem.listing(reference.support[hidden])}, as each "
            f"rests on a {'cluster' if problem.sampling.n_clusters else 'row'} that is fitted "
            "exactly. The other coefficients are not affected."
        )
        found.notes.append(Note(text))
    return found


def _told(result: Estimate, reference: Estimate, found: Details) -> Estimate:
    """Give the reference fit the sets of its review, and the result the rest."""
    result.details.notes += found.notes
    result.details.facts |= found.facts
    result.details.tests |= found.tests
    reference.details = replace(reference.details, sets=found.sets)
    return reference


def _reference(estimator: Estimator, selected: Solution) -> tuple[Solution, Estimate, list[Note]]:
    """Fit all the terms or, failing that, those of double selection; or else say why not."""
    problem, cause = estimator.problem, ""

    def controlled() -> Ints:
        controls = Controls(problem, conclude(estimator, selected))
        own = problem.design.terms.holding(selected.support).union(problem.protected)
        return problem.independent(problem.columns_of(controls.around(own)))

    attempts = [lambda: problem.regressors] * problem.fits_all_terms + [controlled]
    for columns in attempts:
        try:
            solution = estimator.solve(columns(), None)
            if solution.converged and solution.separating is None:
                reference = conclude(estimator, solution)
                reference.cov = _covariance(problem, solution, None, problem.sampling)
                reference.separate = len(solution.support) < len(problem.regressors)
                return solution, reference, []
        except FAILURES as error:
            cause = f" ({str(error).rstrip('.')})"
    note = Note(_NO_REFERENCE.format(cause), CovarianceWarning)
    return selected, replace(conclude(estimator, selected), separate=True), [note]


def _protected(
    estimator: Estimator,
    solution: Solution,
    selection: Selection | None,
    whole: Solution,
    reference: Estimate,
) -> tuple[Solution, list[Note]]:
    """Return dropped terms until no limit is broken, and name them."""
    guard = Guard(estimator.problem, reference)
    columns: Ints | None = guard.indispensable(solution.support)
    while columns is not None:
        if len(columns) > len(solution.support):
            solution = whole
            if len(columns) < len(whole.support):
                with suppress(*FAILURES):
                    refit = estimator.solve(columns, selection)
                    solution = refit if refit.converged else whole
        columns = guard.widened(solution)
    names = estimator.problem.design.terms.names
    return solution, [
        Note(f"Returned to the model, as {why}: {listing([names[t] for t in sorted(terms)], 20)}.")
        for why, terms in guard.reasons.items()
    ]


def _covariance(
    problem: Problem, solution: Solution, selection: Selection | None, sampling: Sampling
) -> Covariance:
    penalty = None
    if selection is not None and not problem.options.refit:
        penalty, columns = selection.hessian, selection.columns
        if penalty is None or len(problem.independent(columns)) < len(columns):
            raise NoCovariance("the model has more columns than the rows can support")
    if not len(solution.support):
        return Covariance(np.empty((0, 0)))
    equations = solution.solved
    if sampling.adjusts and solution.bias is not None and equations.bread is not None:
        equations = replace(equations, outside=solution.bias(equations)[None])
    return covariance(equations, sampling, problem.outcome.family.has_dispersion, penalty)


def _report_separation(problem: Problem, result: Estimate, separating: Ints) -> None:
    """Name the columns that have no finite estimate, and give no number for those in the model."""
    design = problem.design
    culprits = separating[problem.outcome.separated_by(design.exog.take(separating))]
    names = problem.listing(culprits if len(culprits) else separating)
    advice = "Merge sparse levels, remove the term, or use penalty='lasso' with refit=False."
    if problem.outcome.family.survival:
        raise EstimationError(
            f"The likelihood is monotone in {names}, so no finite hazard ratio exists: a level has "
            f"no events, or the events come in the order of that column. {advice}"
        )
    text = (
        f"Separation: some outcomes are predicted perfectly by {names}, so no finite estimate "
        f"exists. {advice}"
    )
    result.details.notes.append(Note(text, SeparationWarning))
    result.converged = False
    if np.isin(separating, result.support).all():
        result.params[separating] = result.params[: int(design.intercept)] = np.nan

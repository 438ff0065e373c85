"""The steps of one fit: first stage, selection, the fit of the chosen terms, and its covariance."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.averaged import average
from mepenal.core.basis import Basis
from mepenal.core.estimate import Estimate, Note
from mepenal.core.families import Family
from mepenal.core.glm import GLMLoss
from mepenal.core.options import Options
from mepenal.core.sandwich import Meat
from mepenal.core.selection import Selection, select
from mepenal.core.smooth import ENOUGH
from mepenal.design.design import Design
from mepenal.exceptions import ConvergenceWarning, UnstableEstimateWarning
from mepenal.models.first_stage import fit_stage, plan, variables_of
from mepenal.models.generalized import flag_separation, glm_estimate
from mepenal.models.nonlinear.alternation import Method, Solution
from mepenal.models.nonlinear.pilot import FIRST_GUESS, Pilot, choose
from mepenal.models.nonlinear.problem import Linearized
from mepenal.models.nonlinear.recipe import Recipe
from mepenal.models.nonlinear.stages import Stage
from mepenal.models.regression import TOO_DENSE, Regression, covariance

# The thesis's weightings stray when they are this many standard errors from the default.
_STRAY = 3.0
_UNSOLVED = Note(
    "The estimating equations were not solved, so these estimates mean nothing. The usual causes "
    "are weak instruments, too few events for the terms, and a few extreme outcomes.",
    ConvergenceWarning,
)


def estimate(design: Design, options: Options, family: Family, mode: str, latent: Any) -> Estimate:
    """Select terms if there is a penalty, and estimate them."""
    recipe = Recipe.of(design, options, family, mode, latent)
    opening = plan(Regression.of(design, options), mode)
    regression, fit = opening.regression, opening.stage
    stage, selection, pilot = Stage(regression, fit, mode), None, None
    if options.penalty is not None and len(fit.columns):
        selection, pilot = choose(regression, stage, recipe)
    columns = regression.support(selection)
    exact = regression.exact(columns)
    if len(exact) == len(columns):
        result = _uncorrected(regression, family, selection, columns)
    elif selection is not None and pilot is not None and not options.refit:
        result = _penalised(regression, recipe, stage, selection, pilot)
    else:
        variables, narrow = variables_of(regression, columns), None
        wanted = np.union1d(fit.exact, exact) if opening.refits else fit.exact
        if len(wanted) > len(fit.exact) or len(variables) < len(fit.columns):
            fit = fit_stage(regression, variables, wanted, fit.instruments, mode == "instruments")
            stage = Stage(regression, fit, mode)
        if opening.refits and len(wanted) > len(exact):
            # A dropped term stays in the fitted values, but must not act as an instrument.
            narrow = Stage(
                regression, fit_stage(regression, variables, exact, fit.instruments), mode
            )
        result = _refitted(regression, recipe, stage, narrow, selection, columns, pilot)
    result.first_stage = fit
    result.facts |= recipe.facts
    result.notes += opening.closing_notes(fit, columns)
    return result


def _uncorrected(
    regression: Regression, family: Family, selection: Selection | None, columns: Ints
) -> Estimate:
    """Fit the ordinary GLM, as no latent error reaches the outcome."""
    design, options = regression.design, regression.options
    if selection is not None and not options.refit and selection.alpha is not None:
        exclude = (*options.exclude, *design.terms.of_column[~regression.is_exact].tolist())
        options = replace(
            options, alphas=np.array([selection.alpha]), exclude=exclude, full_path=False
        )
        basis = replace(regression, options=options).basis()
        plain = select(GLMLoss(basis, family, design.endog, design.offset), options)
        selection = replace(plain, criterion=selection.criterion, path=selection.path)
        columns = selection.columns
    return glm_estimate(regression, family, selection, columns)


def _penalised(
    regression: Regression, recipe: Recipe, stage: Stage, selection: Selection, pilot: Pilot
) -> Estimate:
    """Keep the minimiser on the path, at the pilot's s2."""
    columns, cov, notes = selection.columns, None, []
    if not pilot.solution.converged:
        notes = [_UNSOLVED]
    elif not regression.can_cover(selection):
        notes = [TOO_DENSE]
    elif regression.options.covariance and selection.converged:
        basis = stage.orthonormal(columns)
        method = recipe.method(
            stage.problem(recipe.family, basis, basis.matrix(), regression.regressors)
        )
        controls = pilot.solution.coef[pilot.method.width :]
        solution = pilot.solution._replace(
            coef=np.append(basis.coordinates(selection.params), controls)
        )
        if recipe.weighting == "iterated":
            equations = method.linearize(solution)
        else:
            objective = recipe.objective(method, solution, stage)
            equations = objective.linearize(objective.start._replace(coef=solution.coef))
        cov, notes = _covariance(stage, basis, equations, selection.curvature)
    result = regression.report(selection, columns, selection.params, cov, notes, False)
    result.converged &= pilot.solution.converged
    result.extras["latent_variance"] = pilot.method.mean_s2(pilot.solution)
    if recipe.weighting != "iterated":
        default = replace(recipe, weighting="iterated")
        result.notes += _strays(
            result, _refitted(regression, default, stage, None, None, columns, pilot)
        )
    return flag_separation(regression, result, selection.separating)


def _refitted(
    regression: Regression,
    recipe: Recipe,
    stage: Stage,
    narrow: Stage | None,
    selection: Selection | None,
    columns: Ints,
    pilot: Pilot | None,
) -> Estimate:
    """Solve the equations on some columns; `narrow` gives the multipliers, if not `stage`."""
    design, basis = regression.design, stage.orthonormal(columns)
    problem = stage.problem(recipe.family, basis, basis.matrix(), columns)
    if narrow is not None:
        problem = replace(problem, multipliers=narrow.rows_in(basis))
    s2 = FIRST_GUESS if pilot is None else pilot.method.mean_s2(pilot.solution)
    loss = GLMLoss(basis, average(recipe.family, s2), design.endog, design.offset, problem.exog)
    sound = selection is not None and selection.converged and recipe.weighting == "iterated"
    start = basis.coordinates(selection.params) if selection and sound else loss.origin()
    first = loss.minimize(np.arange(basis.width), start, ENOUGH)
    separating = columns[:0] if selection is None else selection.separating
    method = recipe.method(problem)
    solution = Solution(first.point.coef, np.zeros((1, 1)), False)
    if first.runaway is not None:
        separating = loss.columns_along(first.runaway)
    else:
        solution = method.solve(method.start(first.point.coef, s2))

    def report(coef: Floats, converged: bool, cov: Floats | None, notes: list[Note]) -> Estimate:
        notes = notes if converged or len(separating) else [_UNSOLVED]
        params = basis.params(coef[: basis.width])
        result = regression.report(selection, columns, params, cov, notes, False)
        result.converged &= converged
        return result

    if not solution.converged:
        return flag_separation(regression, report(solution.coef, False, None, []), separating)
    wanted = regression.options.covariance
    cov, notes = _covariance(stage, basis, method.linearize(solution)) if wanted else (None, [])
    shrunk = _shrunk(method, solution)
    result = report(shrunk.coef, shrunk.converged, cov, notes)
    result.extras["latent_variance"] = method.mean_s2(shrunk)
    if recipe.weighting != "iterated":
        objective = recipe.objective(method, shrunk, stage)
        found, default = objective.solve(objective.start), result
        wanted &= found.converged
        cov, notes = _covariance(stage, basis, objective.linearize(found)) if wanted else (None, [])
        result = report(found.coef, found.converged, cov, notes)
        result.notes += _strays(result, default)
    return flag_separation(regression, result, separating)


def _shrunk(method: Method, solution: Solution) -> Solution:
    """Solve again with the prior on binary slopes.

    The covariance stays that of the plain solution: the prior narrows the estimate's spread only
    by trading it for bias, which the intervals must cover too.
    """
    return method.solve(solution, prior=True) if method.flattening else solution


def _covariance(
    stage: Stage, basis: Basis, equations: Linearized, penalty: Floats | None = None
) -> tuple[Floats | None, list[Note]]:
    """Return the coefficients' block of the sandwich of all the equations (Xue 2020, Theorem 4).

    The equations for the nuisances and the first stage are folded into those for the coefficients.
    """
    k, jacobian, rows = basis.width, equations.jacobian, basis.sample.rows
    fold = np.vstack([np.eye(k), -(jacobian[:k, k:] @ np.linalg.pinv(jacobian[k:, k:], 1e-13)).T])
    scores = equations.scores
    for position in range(len(stage.scale)):
        scores = scores + stage.share(position, equations.by_fitted(position))
    meat = Meat(scores @ fold, rows.weights, rows.groups)
    curvature = -fold.T @ jacobian[:, :k] / basis.sample.nobs
    return covariance(basis, curvature, meat, stage.regression.options.cov_type, penalty)


def _strays(result: Estimate, default: Estimate) -> list[Note]:
    """Warn if an estimate is far from the default's on the same terms."""
    if default.cov is None:
        return []
    gaps = np.abs(result.params - default.params)[default.support] / np.sqrt(default.cov.diagonal())
    if not gaps.max() > _STRAY:
        return []
    text = (
        f"This weighting gives an estimate {gaps.max():.3g} standard errors from the default's on "
        "the same terms. It is unstable in small samples; prefer weighting='iterated'."
    )
    return [Note(text, UnstableEstimateWarning)]

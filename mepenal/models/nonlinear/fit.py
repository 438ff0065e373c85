"""The steps of one fit: first stage, selection, the fit of the chosen terms, and its covariance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.averaged import average
from mepenal.core.basis import Basis
from mepenal.core.estimate import Estimate, Note
from mepenal.core.families import Family
from mepenal.core.glm import GLMLoss
from mepenal.core.matrices import Matrix
from mepenal.core.options import Options
from mepenal.core.selection import Selection, select
from mepenal.core.smooth import ENOUGH
from mepenal.design.design import Design
from mepenal.exceptions import UnstableEstimateWarning
from mepenal.models.covariance import TOO_DENSE
from mepenal.models.first_stage import fit_stage, plan, variables_of
from mepenal.models.generalized import flag_separation, glm_estimate
from mepenal.models.nonlinear.alternation import Method, Solution
from mepenal.models.nonlinear.covariance import stacked_covariance
from mepenal.models.nonlinear.pilot import FIRST_GUESS, UNSOLVED, Pilot, choose
from mepenal.models.nonlinear.problem import Problem
from mepenal.models.nonlinear.recipe import Recipe
from mepenal.models.nonlinear.stages import Stage
from mepenal.models.nonlinear.thesis import Objective
from mepenal.models.regression import Regression

# The thesis's weightings stray when they are this many standard errors from the default.
_STRAY = 3.0


def estimate(design: Design, options: Options, family: Family, mode: str, latent: Any) -> Estimate:
    """Select terms if there is a penalty, and estimate them."""
    recipe = Recipe.of(design, options, family, mode, latent)
    opening = plan(Regression.of(design, options), mode)
    regression, fit = opening.regression, opening.stage
    stage, selection, pilot = Stage(regression, fit, mode), None, None
    if options.penalty is not None:
        selection, pilot = choose(regression, stage, recipe)
    columns = regression.support(selection)
    exact = regression.exact(columns)
    if len(exact) == len(columns):
        result = _uncorrected(regression, family, selection, columns)
    elif selection is not None and not options.refit:
        result = _Finish(stage, recipe, selection, pilot).penalised()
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
        result = _Finish(stage, recipe, selection, pilot).refitted(narrow)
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


class _Finish:
    """The estimate on the chosen columns, with its covariance."""

    def __init__(
        self, stage: Stage, recipe: Recipe, selection: Selection | None, pilot: Pilot | None
    ) -> None:
        self.stage, self.regression, self.recipe = stage, stage.regression, recipe
        self.selection, self.pilot = selection, pilot
        self.columns = self.regression.support(selection)
        self.separating = self.columns[:0] if selection is None else selection.separating

    @cached_property
    def basis(self) -> Basis:
        """Orthonormal coordinates for the chosen columns."""
        return self.stage.orthonormal(self.columns)

    def penalised(self) -> Estimate:
        """Keep the minimiser on the path, at the pilot's s2."""
        regression, recipe = self.regression, self.recipe
        selection, pilot = self.selection, self.pilot
        assert selection is not None
        assert pilot is not None
        s2, converged = pilot.method.mean_s2(pilot.solution), pilot.solution.converged
        if not regression.can_cover(selection):
            return self._report(selection.params, s2, converged, None, [TOO_DENSE])
        if not (converged and selection.converged and regression.options.covariance):
            return self._report(selection.params, s2, converged)
        method = recipe.method(self._problem(regression.regressors))
        controls = pilot.solution.coef[pilot.method.width :]
        coef = np.append(self.basis.coordinates(selection.params), controls)
        solution = pilot.solution._replace(coef=coef)
        source: Method | Objective = method
        if recipe.weighting != "iterated":
            source = recipe.objective(method, solution, self.stage, pilot.weight)
            solution = source.start._replace(coef=coef)
        cov, notes = stacked_covariance(
            self.stage, self.basis, source, solution, selection.curvature
        )
        result = self._report(selection.params, s2, True, cov, notes)
        if recipe.weighting != "iterated":
            default = _Finish(self.stage, replace(recipe, weighting="iterated"), selection, pilot)
            result.notes += _strays(result, default.refitted(None))
        return result

    def refitted(self, narrow: Stage | None) -> Estimate:
        """Solve the unpenalised equations; `narrow` gives the multipliers, if it is not None."""
        problem = self._problem(self.columns)
        if narrow is not None:
            problem = replace(problem, multipliers=narrow.rows_in(self.basis))
        method = self.recipe.method(problem)
        plain = self._start(method, problem.exog)
        if not len(self.separating):
            plain = method.solve(plain)
        # The covariance stays that of the plain solution. The prior narrows the estimate's spread
        # only by trading it for bias, which the intervals must cover too.
        shrunk = method.solve(plain, prior=True) if plain.converged and method.flattening else plain
        default = self._solved(method, shrunk, plain)
        if self.recipe.weighting == "iterated" or not shrunk.converged:
            return default
        objective = self.recipe.objective(method, shrunk, self.stage)
        found = objective.solve(objective.start)
        result = self._solved(objective, found, found)
        result.notes += _strays(result, default)
        return result

    def _problem(self, sloped: Ints) -> Problem:
        return self.stage.problem(self.recipe.family, self.basis, self.basis.matrix(), sloped)

    def _start(self, method: Method, matrix: Matrix) -> Solution:
        """Fit at the pilot's s2, which also shows any separation."""
        design, selection, pilot = self.stage.design, self.selection, self.pilot
        s2 = FIRST_GUESS if pilot is None else pilot.method.mean_s2(pilot.solution)
        family = average(self.recipe.family, s2)
        loss = GLMLoss(self.basis, family, design.endog, design.offset, matrix)
        start = loss.origin()
        if selection is not None and selection.converged and self.recipe.weighting == "iterated":
            start = self.basis.coordinates(selection.params)
        minimum = loss.minimize(np.arange(len(start)), start, ENOUGH)
        if minimum.runaway is not None:
            self.separating = loss.columns_along(minimum.runaway)
        return method.start(minimum.coef, s2)

    def _solved(self, method: Method | Objective, solution: Solution, plain: Solution) -> Estimate:
        """Report one solution, with the covariance at another."""
        params, s2 = self.basis.params(solution.coef[: self.basis.width]), method.mean_s2(solution)
        if not (solution.converged and self.regression.options.covariance):
            return self._report(params, s2, solution.converged)
        cov, notes = stacked_covariance(self.stage, self.basis, method, plain)
        return self._report(params, s2, True, cov, notes)

    def _report(
        self,
        params: Floats,
        s2: float,
        converged: bool,
        cov: Floats | None = None,
        notes: Sequence[Note] = (),
    ) -> Estimate:
        result = self.regression.report(self.selection, self.columns, params, cov, notes, False)
        result.converged &= converged
        result.extras["latent_variance"] = s2
        if not converged and not len(self.separating):
            result.notes.append(UNSOLVED)
        return flag_separation(self.regression, result, self.separating)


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

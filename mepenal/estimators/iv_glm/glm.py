"""`RIV` for binary, count and gamma outcomes: its selection, solution and equations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mepenal.estimators.glm import MaximumLikelihood
from mepenal.estimators.iv.first_stage import fit_stage, opening_stage, plan, variables_of
from mepenal.estimators.iv_glm.alternation import UNSOLVED, Iterate, Method
from mepenal.estimators.iv_glm.choices import Choices
from mepenal.estimators.iv_glm.control import controlled, omitted_causes
from mepenal.estimators.iv_glm.curvature import Curvature
from mepenal.estimators.iv_glm.curve import InstrumentedCurve
from mepenal.estimators.iv_glm.equations import Stacked
from mepenal.estimators.iv_glm.iterated import Iterated
from mepenal.estimators.iv_glm.likelihood import Likelihood
from mepenal.estimators.iv_glm.pilot import FIRST_GUESS, Pilot, fit_pilot
from mepenal.estimators.iv_glm.problem import LatentProblem, StageRows
from mepenal.estimators.iv_glm.weighted_moments import Objective
from mepenal.estimators.weak.review import Working
from mepenal.exceptions import Note, UnstableEstimateWarning
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.fit import conclude
from mepenal.fitting.problem import Problem
from mepenal.least_squares.first_stage import FirstStage
from mepenal.linalg.arrays import Ints
from mepenal.linalg.dense import invert
from mepenal.outcomes.averaged import average
from mepenal.outcomes.families import Family
from mepenal.selection.glm import GLMLoss
from mepenal.selection.loss import Loss
from mepenal.selection.options import Options
from mepenal.selection.select import Selection
from mepenal.selection.smooth import ENOUGH
from mepenal.selection.validation import Fold, deviance_fold
from mepenal.variance.equations import Equations

# The thesis's weightings stray when they are this many standard errors from the default.
_STRAY = 3.0


class _Fit(NamedTuple):
    solution: Solution
    working: Callable[[], Working]


class InstrumentedGLM(Estimator):
    """The moment estimator of Xue (2020), or a variant of it, as `choices` say."""

    def __init__(self, problem: Problem, choices: Choices) -> None:
        self.plan, self.choices = plan(problem, choices.mode), choices
        super().__init__(self.plan.problem)
        self.stage = StageRows(self.problem, self.plan.stage, choices.mode)
        self.pilot: Pilot | None = None
        self.details.facts |= choices.facts

    def loss(self) -> Loss:
        self.pilot = fit_pilot(self.problem, self.stage, self.choices)
        return self.pilot.loss

    def select(self) -> Selection:
        selection, problem, options = super().select(), self.problem, self.problem.options
        if self.choices.weighting != "iterated" and len(selection.separating):
            # That objective flattens out wherever the means vanish, which is no separation.
            selection.separating = selection.separating[:0]
            selection.notes.append(UNSOLVED)
        exact = problem.is_exact[selection.columns].all()
        if options.refit or not exact or selection.alpha is None:
            return selection
        # No latent error reaches the outcome, so the ordinary GLM is penalised at that level.
        mismeasured = problem.design.terms.of_column[~problem.is_exact].tolist()
        alphas, exclude = np.array([selection.alpha]), (*options.exclude, *mismeasured)
        options = replace(options, alphas=alphas, exclude=exclude, full_path=False)
        plain = MaximumLikelihood(replace(problem, options=options)).select()
        return replace(plain, criterion=selection.criterion, path=selection.path)

    def fold(self, held_out: Ints) -> Fold:
        def trained(mode: str, options: Options) -> Fold:
            train, test = replace(self.problem, options=options).without(held_out)
            stage = StageRows(train, opening_stage(train, mode)[0], mode)
            return deviance_fold(fit_pilot(train, stage, self.choices).loss, held_out, test)

        options, mode = self.problem.options, self.choices.mode
        assert options.penalty is not None
        fold = trained(mode, options)
        if mode == "instruments" or not options.penalty.selects or self.plan.refits:
            return fold
        # Needless terms would be rewarded for undoing the noise of a first stage that holds them.
        other = trained("auto", replace(options, refit=True))
        return fold._replace(support_error=lambda sets: other.error(other.loss.refit(sets).coefs))

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        problem, mode, fit = self.problem, self.choices.mode, self.plan.stage
        exact = problem.exact(columns)
        controls = self.choices.controls and len(self.stage.scale)
        if len(exact) == len(columns) and not controls:  # No latent error reaches the outcome.
            return self._annotated(MaximumLikelihood(problem).solve(columns, selection), fit)
        # A variable's control stays when the variable is dropped, so the rest keep their meaning.
        variables = fit.columns if controls else variables_of(problem, columns)
        stage, narrow = self.stage, None
        wanted = np.union1d(fit.exact, exact) if self.plan.refits else fit.exact
        if len(wanted) > len(fit.exact) or len(variables) < len(fit.columns):
            fit = fit_stage(problem, variables, wanted, fit.instruments, mode == "instruments")
            stage = StageRows(problem, fit, mode)
        if self.plan.refits and len(wanted) > len(exact):
            # A dropped term stays in the fitted values, but must not act as an instrument.
            narrow = StageRows(problem, fit_stage(problem, variables, exact, fit.instruments), mode)
        solution, working = self._refitted(stage, columns, selection, self.choices, narrow)
        return self._annotated(solution, fit, selection, working)

    def penalised(self, selection: Selection) -> Solution:
        problem, choices, pilot, stage = self.problem, self.choices, self.pilot, self.stage
        assert pilot is not None
        if problem.is_exact[selection.columns].all():
            return self._annotated(MaximumLikelihood(problem).penalised(selection), self.plan.stage)

        def equations() -> Equations:
            basis = stage.orthonormal(selection.columns)
            method = choices.method(stage.latent(basis, basis.matrix(), problem.regressors))
            controls = pilot.solution.coef[pilot.method.width :]
            coef = np.append(basis.coordinates(selection.params), controls)
            at = pilot.solution._replace(coef=coef)
            if choices.weighting == "iterated":
                return Stacked(stage, basis, method, at).equations
            objective = choices.objective(method, at, stage, pilot.weight)
            return Stacked(stage, basis, objective, objective.start._replace(coef=coef)).equations

        solution = self.solution(selection.columns, selection.params, equations=equations)
        solution.converged = pilot.solution.converged
        solution.details.extras["latent_variance"] = pilot.method.mean_s2(pilot.solution)
        sound = solution.converged and selection.converged and selection.hessian is not None
        if choices.weighting != "iterated" and sound and problem.options.covariance:
            usual = replace(choices, weighting="iterated")
            self._compare(solution, self._refitted(stage, selection.columns, selection, usual)[0])
        return self._annotated(solution, self.plan.stage, selection)

    def _refitted(
        self,
        stage: StageRows,
        columns: Ints,
        selection: Selection | None,
        choices: Choices,
        narrow: StageRows | None = None,
    ) -> _Fit:
        """Solve the unpenalised equations; `narrow` gives the multipliers, if it is not None."""
        basis, pilot = stage.orthonormal(columns), self.pilot
        latent = stage.latent(basis, stage.rows_in(basis), columns)
        if narrow is not None:
            latent = replace(latent, multipliers=narrow.rows_in(basis))
        method, iterated = choices.method(latent), choices.weighting == "iterated"

        def solved(source: Method | Objective, found: Iterate, plain: Iterate) -> _Fit:
            stacked = Stacked(stage, basis, source, plain, choices.controls)
            if choices.controls:
                return _Fit(*controlled(stacked))
            solution = self.solution(columns, basis.params(found.coef[: basis.width]))
            solution.equations, solution.converged = lambda: stacked.equations, found.converged
            solution.details.extras["latent_variance"] = source.mean_s2(found)
            solution.reviews.append(partial(omitted_causes, stacked, latent, method.inverse))
            if isinstance(source, Iterated):
                solution.bias = (curvature := Curvature(stacked)).bias
                solution.reviews.append(curvature.review)
            normal = type(source) in (Iterated, Likelihood)
            if self.problem.options.robust_sets and (method.flattening or normal):
                solution.reviews.append(partial(stacked.attenuation, method.flattening))
            return _Fit(solution, partial(_working, stacked, latent, method.flattening))

        # A fit at the pilot's s2 is the start, and also shows any separation.
        s2 = FIRST_GUESS if pilot is None else pilot.method.mean_s2(pilot.solution)
        outcome = replace(self.problem.outcome, family=average(latent.family, s2))
        loss = GLMLoss(basis, outcome, latent.exog)
        start = loss.origin()
        if selection is not None and selection.converged and iterated:
            start = basis.coordinates(selection.params)
        elif pilot and pilot.params is not None and len(columns) == pilot.loss.basis.width:
            start = basis.coordinates(pilot.params)
        minimum = loss.minimize(np.arange(len(start)), start, ENOUGH)
        plain = method.start(minimum.coef, s2)
        if minimum.runaway is not None:
            stopped = solved(method, plain, plain)
            stopped.solution.separating = loss.columns_along(minimum.runaway)
            return stopped
        if minimum.hessian is not None and len(plain.coef) == basis.width:
            method.inverse = invert(loss.nobs * minimum.hessian)
        if selection is None or not len(selection.separating):
            plain = method.solve(plain)
        # The covariance stays that of the plain solution. The prior narrows the estimate's spread
        # only by trading it for bias, which the intervals must cover too.
        shrunk = method.solve(plain, prior=True) if plain.converged and method.flattening else plain
        default = solved(method, shrunk, plain)
        if iterated or not shrunk.converged:
            return default
        objective = choices.objective(method, shrunk, stage)
        found = objective.solve(objective.start)
        own = solved(objective, found, found)
        self._compare(own.solution, default.solution)
        return own

    def _compare(self, solution: Solution, default: Solution) -> None:
        """Warn if an estimate is far from the default's on the same terms."""
        if (cov := conclude(self, default, None, self.problem.sampling.textbook()).cov) is None:
            return
        gap = (np.abs(solution.params - default.params)[default.support] / cov.bse).max()
        if gap > _STRAY:
            text = (
                f"This weighting gives an estimate {gap:.3g} standard errors from the default's on "
                "the same terms. It is unstable in small samples; prefer weighting='iterated'."
            )
            solution.details.notes.append(Note(text, UnstableEstimateWarning))

    def _annotated(
        self,
        solution: Solution,
        stage: FirstStage,
        selection: Selection | None = None,
        working: Callable[[], Working] | None = None,
    ) -> Solution:
        separated = solution.separating is not None or (selection and len(selection.separating))
        if not (solution.converged or separated):
            solution.details.notes.append(UNSOLVED)
            if self.choices.weighting == "iterated":  # The others stop at their best point so far.
                solution.params[solution.support] = np.nan
        return self.plan.annotated(solution, stage, working)


def estimator_for(problem: Problem, family: Family, mode: str, latent: Any) -> Estimator:
    """Return the estimator that a model and the options of its fit ask for."""
    choices = Choices.of(problem.design, problem.options, family, mode, latent)
    curved = problem.design.mismeasured.recipe is not None
    return (InstrumentedCurve if curved else InstrumentedGLM)(problem, choices)


def _working(stacked: Stacked, latent: LatentProblem, flattening: float) -> Working:
    s2 = stacked.method.mean_s2(stacked.solution)
    family = average(latent.family, s2)
    eta = latent.predictor(stacked.solution.coef[: stacked.basis.width])
    score, information = family.loss(latent.y, eta).score, family.information(eta)
    cross = latent.weights * score @ latent.residuals[:, 0] / (latent.weights @ information)
    bend = flattening * cross * stacked.stage.scale[0]
    return Working(eta, score, information, 1 / (1 + flattening * s2), bend)

"""`RIV` for Gaussian outcomes: selection on fitted columns, then two-stage least squares."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mepenal.estimators.glm import OrdinaryLeastSquares
from mepenal.estimators.iv.first_stage import (
    checked_stage,
    fit_stage,
    opening_stage,
    plan,
    variables_of,
)
from mepenal.estimators.iv.screening import screen
from mepenal.estimators.weak.reduced import Reduced, pooled_stage
from mepenal.estimators.weak.slopes import (
    METHODS,
    Slopes,
    best_instrument,
    instrumented_by,
    k_class,
)
from mepenal.fitting.estimator import Solution
from mepenal.fitting.problem import Problem
from mepenal.least_squares.first_stage import FirstStage
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import occupied
from mepenal.linalg.sweep import sweep_fits
from mepenal.selection.basis import Basis
from mepenal.selection.linear import LeastSquares
from mepenal.selection.loss import Loss
from mepenal.selection.select import Selection
from mepenal.selection.validation import Fold, squares_fold
from mepenal.variance.equations import Equations

# From this many instruments, and below this F for each, the bias of 2SLS outweighs its precision.
_MANY_INSTRUMENTS, _F_EACH = 10, 10.0
_NAMES = METHODS | {
    "hful": "HFUL, as the instruments are many and weak",
    "selected": "instrumental variables, with instruments selected free of the error",
}


class TwoStageLeastSquares(OrdinaryLeastSquares):
    """Least squares on the first stage's fits; `mode` says what that stage holds.

    Terms are always selected that way. `method` names the estimator that then fits them, and None
    leaves the choice to the instruments' number and strength.
    """

    def __init__(self, problem: Problem, mode: str, method: str | None = None) -> None:
        self.plan, self.mode = plan(problem, mode), mode
        super().__init__(self.plan.problem)
        self.stage = _with_interactions(self.problem, self.plan.stage, problem.regressors)
        self.method = method
        if method is None and problem.options.robust_sets and mode != "instruments":
            self._choose_method()
        if self.method is not None:
            self.details.facts["Estimator"] = _NAMES[self.method]

    def _choose_method(self) -> None:
        """Leave 2SLS where it is biased, judging by the model as written."""
        problem, stage, count = self.problem, self.stage, len(self.stage.instruments)
        picked = len(self.plan.stage.instruments) < len(problem.instruments)
        lone = len(stage.columns) == 1 and not problem.design.mismeasured.modifiers
        if not (lone if picked else count >= _MANY_INSTRUMENTS):
            return
        exact = problem.exact(problem.regressors) if problem.fits_all_terms else stage.exact
        written = pooled_stage(stage, stage.columns, exact, stage.instruments)
        if len(written.instruments) < len(written.columns):
            return
        strength = replace(self.plan.strength, stage=written)
        if not picked:
            self.method = "hful" if strength.effective.min() < _F_EACH * count else None
        elif strength.needs_set[0]:
            reduced = self._reduced(stage, np.append(exact, stage.columns), stage.instruments)
            if not reduced.is_perfect:
                self.method, self._best = "selected", best_instrument(reduced, problem.instruments)
                self.stage = fit_stage(problem, stage.columns, stage.exact, self._best[0])
                self.plan = replace(self.plan, strength=replace(strength, stage=self.stage))

    def loss(self) -> Loss:
        return LeastSquares(self.problem.basis(self.stage), self.problem.response)

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        problem, stage = self.problem, self.stage
        if self.plan.refits:
            # With nothing left to correct, the first stage still reports on every variable.
            exact = problem.exact(columns)
            reported = columns if len(exact) < len(columns) else problem.regressors
            variables = variables_of(problem, reported)
            if not np.array_equal(exact, stage.exact) or len(variables) < len(stage.columns):
                stage = fit_stage(problem, variables, exact, self.plan.stage.instruments)
                stage = _with_interactions(problem, stage, reported)
        plain = self.method in (None, "2sls") or problem.is_exact[columns].all()
        solution = self.fitted(columns, stage) if plain else self._less_biased(columns, stage)
        return self.plan.annotated(solution, stage)

    def _reduced(self, stage: FirstStage, columns: Ints, instruments: Ints) -> Reduced:
        problem = self.problem
        targets = np.append(problem.response, columns[~problem.is_exact[columns]])
        return Reduced(pooled_stage(stage, targets, problem.exact(columns), instruments))

    def _less_biased(self, columns: Ints, stage: FirstStage) -> Solution:
        """Fit by `method`. Its scores are taken as those of 2SLS, with its own Jacobian."""
        instruments = np.append(np.setdiff1d(stage.exact, columns), stage.instruments)
        reduced = self._reduced(stage, columns, instruments)
        if reduced.is_perfect:
            return self.fitted(columns, stage)
        assert self.method is not None
        selected = self.method == "selected"
        slopes = (
            instrumented_by(reduced, *self._best) if selected else k_class(reduced, self.method)
        )
        params = -reduced.swept @ reduced.contrast(slopes.values) * reduced.scale[0]
        params[~np.isin(np.arange(len(params)), columns)] = 0.0
        solution = self.fitted(columns, stage, params)
        places = ~self.problem.is_exact[columns]
        solution.equations = partial(_bent, solution.equations, places, slopes, stage.sample.nobs)
        return solution

    def penalised(self, selection: Selection) -> Solution:
        solution = self.fitted(selection.columns, self.stage, selection.params)
        return self.plan.annotated(solution, self.stage)

    def fold(self, held_out: Ints) -> Fold:
        train, test = self.problem.without(held_out)
        opening, screened = opening_stage(train, self.mode)
        stage = _with_interactions(train, opening, train.regressors)
        loss, penalty = LeastSquares(train.basis(stage), train.response), train.options.penalty
        if stage.sample is not train.sample:  # Instruments were generated from the training rows.
            test = replace(test, table=stage.sample.rows.table.rows(held_out))
        if self.mode == "instruments" or penalty is None or not penalty.selects:
            return squares_fold(loss, test)
        # Predictions from a first stage with every exact column would reward needless terms.
        kept = stage.exact if screened else screen(train)[0]
        return squares_fold(loss, test, partial(_refit_residuals, train, loss.basis, kept))


def _bent(plain: Any, places: Flags, slopes: Slopes, nobs: int) -> Equations:
    """Return the equations of 2SLS with another estimator's Jacobian."""
    equations = plain()
    axes = equations.axes[places]
    jacobian = equations.jacobian + nobs * axes.T @ slopes.excess @ axes
    # The classical covariance is the residuals' variance times the inverse Jacobian.
    return replace(
        equations, jacobian=jacobian, expected=lambda: equations.expected()[0, 0] * jacobian / nobs
    )


def _with_interactions(problem: Problem, stage: FirstStage, columns: Ints) -> FirstStage:
    """Turn the first stage of the variables into that of the mismeasured ones among `columns`.

    An interaction with no instrument of its own gets its variable's fit times its modifier.
    """
    roles, sample = problem.design.mismeasured, stage.sample
    if not roles.modifiers:
        return stage
    present = np.isin(roles.columns, columns)
    targets = roles.columns[present]
    source = (problem.variables[roles.variable[present], None] == stage.columns).argmax(axis=1)
    uninstrumented = roles.modifiers.keys() - roles.instrumented
    made = [i for i, column in enumerate(targets.tolist()) if column in uninstrumented]
    own = np.zeros((len(stage.columns), len(stage.instruments)), dtype=bool)
    for projection in stage.projections:
        own[projection.targets] = np.isin(stage.instruments, projection.predictors)
    own = np.hstack([own[source], source[:, None] == source[made]])
    names = [*stage.names, *(f"fitted {stage.names[targets[i]]}" for i in made)]
    instruments = np.append(stage.instruments, sample.width + np.arange(len(made)))
    if made:
        fitted = {j: stage.fitted_rows(j) for j in set(source[made].tolist())}
        products = [fitted[source[i]] * roles.modifiers[targets[i]] for i in made]
        sample = sample.extended(np.array(products).T)
    predictors = np.append(stage.exact, instruments)
    independent = sample.independent(predictors, np.ones(len(predictors), dtype=bool))
    usable = independent[len(stage.exact) :]
    separate = own[:, usable] if len(stage.projections) > 1 else None
    return checked_stage(sample, names, targets, stage.exact, instruments[usable], separate)


def _refit_residuals(problem: Problem, basis: Basis, kept: Ints, supports: Flags) -> Floats:
    """Return the residual of each support's two-stage fit, as combinations of the columns.

    The prediction uses the first stage on the instruments, the `kept` columns and the support.
    """
    stage, sample = basis.stage, basis.sample
    assert stage is not None
    chosen = np.zeros((len(supports), sample.width), dtype=bool)
    chosen[:, basis.blocks.columns] = supports
    mismeasured = chosen[:, stage.columns]
    chosen[:, stage.columns] = False
    lacking = occupied(~chosen[:, kept].T)
    widened = chosen[lacking]
    widened[:, kept] = True
    sets = np.concatenate([widened, chosen])
    exact, count = occupied(sets), len(stage.instruments)
    targets = np.concatenate([stage.instruments, stage.columns, [problem.response]])
    used = np.concatenate([exact, targets])
    scale = sample.spread[used] + 1e-300
    values = sample.root[:, used] / scale
    products, swept, rest = values.T @ values, slice(len(exact)), slice(len(exact), None)
    parts = products[swept, swept], products[rest, swept], products[rest, rest]
    coefs, residuals = sweep_fits(*parts, sets[:, exact])

    # With the exact columns swept out, all that remains is small.
    ridge = 1e-12 * np.eye(count)
    loadings = np.linalg.solve(residuals[:, :count, :count] + ridge, residuals[:, :count, count:])
    own = slice(len(lacking), None)
    products = residuals[own, count:-1, :count] @ loadings[own]
    curvature = products[:, :, :-1] * mismeasured[:, :, None] * mismeasured[:, None, :]
    curvature += np.where(mismeasured, 1e-14, 1.0)[:, :, None] * np.eye(len(stage.columns))
    slopes = np.linalg.solve(curvature, (products[:, :, -1] * mismeasured)[:, :, None])
    first = np.arange(len(lacking), len(sets))
    first[lacking] = np.arange(len(lacking))
    on_instruments = (loadings[first, :, :-1] @ slopes)[:, :, 0]
    on_exact = coefs[own, -1] - np.einsum("sq,sqe->se", on_instruments, coefs[first, :count])
    change = coefs[: len(lacking), count:-1] - coefs[own][lacking, count:-1]
    on_exact[lacking] += np.einsum("sm,sme->se", slopes[lacking, :, 0], change)

    combinations = np.zeros((sample.width, len(supports)))
    combinations[exact], combinations[stage.instruments] = -on_exact.T, -on_instruments.T
    combinations[problem.response] = 1.0
    combinations[used] *= (scale[-1] / scale)[:, None]
    return combinations

"""A square or a small spline of the mismeasured variable, for a normal latent error u.

With m the first stage's fit, v its residual and p the mean at ``m + u``, let ``H = E p``,
``C = E(u p)`` and V be the outcome's variance given the instruments. The equations are sums of
``H' (y - H) / V``, where H' is the gradient in the coefficients, and of ``C ((y - H) v - C) / V``.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mepenal.criteria import CV
from mepenal.estimators.iv.first_stage import checked_stage
from mepenal.estimators.iv_glm.alternation import UNSOLVED, Iterate, Method
from mepenal.estimators.iv_glm.choices import Choices
from mepenal.estimators.iv_glm.equations import Stacked
from mepenal.estimators.iv_glm.problem import Linearized, StageRows
from mepenal.estimators.weak.strength import effective_f, trusted_f
from mepenal.exceptions import EstimationError, FormulaError, IdentificationError
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import RowVectors
from mepenal.outcomes.averaged import LARGEST_S2
from mepenal.sampling.design import weights_of
from mepenal.selection.basis import Basis
from mepenal.selection.glm import GLMLoss
from mepenal.selection.loss import Loss
from mepenal.selection.select import Selection
from mepenal.selection.smooth import ENOUGH
from mepenal.solvers.roots import STEP, Evaluation, find_root
from mepenal.variance.equations import Equations
from mepenal.variance.wald import wald_pvalue

_NODES, _MASSES = np.polynomial.hermite_e.hermegauss(20)
_MASSES = _MASSES / _MASSES.sum()
# With more degrees of freedom the equations often have no root, and the curve is biased.
_MOST_DF = 3
# The bounds on the latent error's share of the first stage's residual variance.
_LEAST, _MOST = 0.001, 1.0
_MOST_ROUNDS = 40
# That of three standard errors, at which the first stage is taken to be of the wrong form.
_WRONG_FORM = 0.0027


class InstrumentedCurve(Estimator):
    """Selects exact terms beside the curve at the first stage's fit, and then solves jointly.

    Attributes
    ----------
    stage : StageRows
        Of the curve's variable.
    fitted : FirstStage
        Puts the curve's columns, at that variable's fit, in place of the measured ones.
    """

    def __init__(self, problem: Problem, choices: Choices) -> None:
        design, options, roles = problem.design, problem.options, problem.design.mismeasured
        _check_request(problem, choices)
        terms = np.unique(design.terms.of_column[roles.columns]).tolist()
        super().__init__(replace(problem, options=replace(options, keep=(*options.keep, *terms))))
        ((self.name, measured),) = roles.stated.items()
        every, width = problem.exact(problem.regressors), problem.sample.width
        exact = every[: int(design.intercept)] if choices.mode == "instruments" else every
        sample, names = problem.sample.extended(measured), [*problem.names, self.name]
        fit = checked_stage(sample, names, np.array([width]), exact, problem.instruments, None)
        self.stage = StageRows(self.problem, fit, choices.mode)
        self.centre = self.stage.fit.fitted_rows(0)
        if problem.options.covariance:  # A resample is not refused for what chance adds to it.
            _check_stage(self.stage, self.centre, self.name)

        self.at_centre = self.columns(np.zeros(1))
        sample = self.stage.fit.sample.extended(self.at_centre[:, 0].T)
        added = np.arange(sample.width - len(roles.columns), sample.width)
        fitted = sample.unit(added)
        fitted[0] += sample.shift[added] - sample.shift[roles.columns]
        self.fitted = replace(fit, sample=sample, columns=roles.columns, fitted=fitted)
        own = np.append(every, added[np.isin(roles.columns, problem.regressors)])
        if not sample.independent(own, np.ones(len(own), dtype=bool)).all():
            raise IdentificationError(
                f"The fitted values of {self.name} take too few values to identify this curve. "
                "Use fewer terms, or an instrument with more values."
            )
        self.details.facts |= choices.facts
        self.details.first_stage = fit

    def columns(self, errors: Floats) -> Floats:
        """Return the curve's columns at each of some latent errors, in units of v's spread."""
        values = self.centre + self.stage.scale[0] * errors[:, None]
        with np.errstate(all="ignore"):
            columns = self.problem.design.mismeasured.columns_at({self.name: values})
        if not np.isfinite(columns).all():
            raise FormulaError(
                f"The curve must be defined at any value of {self.name}, whose latent error is "
                "normal. Write every term on one scale, as in np.log(x) + I(np.log(x) ** 2)."
            )
        return np.ascontiguousarray(np.moveaxis(columns, -1, 0))

    def loss(self) -> Loss:
        return GLMLoss(self.problem.basis(self.fitted), self.problem.outcome)

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        basis = Basis.orthonormal(self.fitted.sample, columns, self.fitted)
        method = _Joint(self, basis)
        loss = GLMLoss(basis, self.problem.outcome, method.problem.exog)
        minimum = loss.minimize(np.arange(basis.width), loss.origin(), ENOUGH)
        found = Iterate(minimum.coef, np.array([[0.5]]), False)
        found = method.solve(found) if minimum.converged else found
        stacked = Stacked(self.stage, basis, method, found)
        solution = self.solution(columns, basis.params(found.coef), converged=found.converged)
        solution.equations = lambda: _with_uncertain_level(stacked, method)
        if minimum.runaway is not None:
            solution.separating = loss.columns_along(minimum.runaway)
        elif not found.converged:
            solution.details.notes.append(UNSOLVED)
            solution.params[columns] = np.nan
        if method.flattening and self.problem.options.robust_sets:
            solution.reviews.append(partial(stacked.attenuation, method.flattening))
        return solution


def _with_uncertain_level(stacked: Stacked, method: _Joint) -> Equations:
    """Add the variance that the sandwich misses where the curve is nearly flat.

    The curve's level is an estimable one less the share times the curve's bend. The product of
    their two errors is of second order, but it is all there is when both estimates are near zero.
    """
    equations, problem = stacked.equations, method.problem
    if not stacked.stage.problem.options.robust_sets:
        return equations
    weights, wanted = problem.weights / problem.weights.sum(), np.zeros((len(stacked.fold), 2))
    wanted[:-1, 0], wanted[-1, 1] = method.moves(_MOST) @ weights @ _MASSES @ method.to_curve, 1
    errors = stacked.influence(np.linalg.pinv(stacked.linearized.jacobian.T, 1e-13) @ wanted)
    bend, share = stacked.stage.problem.sampling.robust().meat(errors, diagonal=True)
    # On its floor, the share can be anywhere between its bounds.
    share = min(share if stacked.solution.state.item() > _LEAST else np.inf, _MOST**2 / 4)
    level = equations.jacobian @ (weights @ problem.exog)
    return replace(equations, outside=np.sqrt(bend * share) * level[None])


class _Moments(NamedTuple):
    """At each node, the predictor and the mean's weighted slope; for each row, H, C and V."""

    eta: Floats
    slope: Floats
    mean: Floats
    cross: Floats
    variance: Floats


class _Joint(Method):
    """The state is the latent error's share of the variance of v."""

    def __init__(self, curve: InstrumentedCurve, basis: Basis) -> None:
        super().__init__(curve.stage.latent(basis, basis.matrix(), basis.blocks.columns))
        self.curve, self.rows = curve, RowVectors.of(self.problem.exog)
        self.to_curve = basis.params(np.eye(basis.width))[:, curve.fitted.columns].T
        self._kept: tuple[float, Floats] = (np.nan, np.empty(0))

    def moves(self, share: float) -> Floats:
        """Return how the curve differs from that at the fit, by column, node and row."""
        if share != self._kept[0]:
            self._kept = share, self.curve.columns(np.sqrt(share) * _NODES) - self.curve.at_centre
        return self._kept[1]

    def _moments(self, coef: Floats, share: float) -> _Moments:
        family = self.problem.family
        eta = np.tensordot(self.to_curve @ coef, self.moves(share), 1)
        eta += self.problem.predictor(coef)
        means = family.mean(np.minimum(eta, 100.0, out=eta))
        mean, cross = _MASSES @ means, np.sqrt(share) * _MASSES * _NODES @ means
        variance = _MASSES @ (family.variance(means) + (means - mean) ** 2) + 1e-100
        return _Moments(eta, _MASSES[:, None] * family.slope(eta), mean, cross, variance)

    def _gradient(self, factors: Floats, share: float) -> RowVectors:
        """Return the sum over the nodes of some factors times the predictor's gradient."""
        amounts = np.einsum("ji,cji->ci", factors, self.moves(share))
        return self.rows.times(factors.sum(axis=0)).plus(amounts, self.to_curve)

    def _equations(self, share: float, coef: Floats) -> Evaluation:
        at, problem = self._moments(coef, share), self.problem
        gradient = self._gradient(at.slope, share)
        weights = problem.weights / at.variance
        return gradient.total(weights * (problem.y - at.mean)), partial(gradient.products, weights)

    def _share_equation(self, coef: Floats, share: float) -> float:
        at, problem = self._moments(coef, share), self.problem
        gap = (problem.y - at.mean) * problem.residuals[:, 0] - at.cross
        return problem.weights @ (gap * at.cross / at.variance) / share

    def mean_s2(self, solution: Iterate) -> float:
        eta = self._moments(solution.coef, solution.state.item()).eta
        spread = _MASSES @ (eta - _MASSES @ eta) ** 2
        return min(float(np.average(spread, weights=self.problem.weights)), LARGEST_S2)

    def solve(self, start: Iterate, prior: bool = False, tolerance: float = 1e-7) -> Iterate:
        """Take Newton steps in the share, within a bracket, solving for the rest at each."""
        coef, share, low, high, last = start.coef, start.state.item(), -np.inf, np.inf, None
        for _ in range(_MOST_ROUNDS):
            root = find_root(partial(self._equations, share), coef, tolerance)
            step = -np.inf  # With too large a share, no curve is steep enough.
            if root.inverse is not None:
                coef, value = root.coef, self._share_equation(root.coef, share)
                if last is not None and (value - last[1]) * (share - last[0]) < 0:
                    slope = (value - last[1]) / (share - last[0])
                else:
                    jacobian = self.linearize(Iterate(coef, np.array([[share]]), True)).jacobian
                    slope = jacobian[-1, -1] + jacobian[-1, :-1] @ root.inverse @ jacobian[:-1, -1]
                step, last = value / max(abs(slope), 1e-300), (share, value)
            low, high = (share, high) if step > 0 else (low, share)
            moved = min(max(share + step, _LEAST), _MOST)
            if abs(moved - share) < 10 * tolerance:
                return Iterate(coef, np.array([[share]]), root.inverse is not None)
            inside = low < moved < high and np.isfinite(step)
            share = moved if inside else (max(low, _LEAST) + min(high, _MOST)) / 2
        return Iterate(coef, np.array([[share]]), False)

    def linearize(self, solution: Iterate) -> Linearized:
        """Differentiate with the multipliers held fixed, as they multiply terms of mean zero."""
        problem, coef, share = self.problem, solution.coef, solution.state.item()
        at, v, k = self._moments(coef, share), problem.residuals[:, 0], len(coef)
        errors = np.sqrt(share) * _NODES[:, None]
        moved = self.curve.columns(errors[:, 0] + STEP / 10) - self.curve.at_centre
        steepness = np.tensordot(self.to_curve @ coef, moved - self.moves(share), 1) / (STEP / 10)
        slopes, residual = at.slope, problem.y - at.mean
        first = self._gradient(slopes / at.variance, share)
        second = at.cross / share / at.variance

        def combine(of_first: Floats, of_second: Floats) -> RowVectors:
            return first.times(of_first).beside((second * of_second)[None])

        def response(change: Floats) -> RowVectors:
            """Return the equations' derivative, from that of the predictor at each node."""
            in_mean = (slopes * change).sum(axis=0)
            return combine(-in_mean, -in_mean * v - (slopes * change * errors).sum(axis=0))

        weights, by_share = problem.weights, steepness * errors / (2 * share)
        jacobian = np.empty((k + 1, k + 1))
        jacobian[:k, :k] = -first.products(weights * at.variance)
        jacobian[k, :k] = -self._gradient(slopes * (v + errors), share).total(weights * second)
        jacobian[:, k] = response(by_share).total(weights)
        jacobian[k, k] -= weights @ (second * at.cross) / (2 * share)
        direct = (second * residual)[None], -np.eye(1, k + 1, k)
        pulls = 2 * _MASSES[:, None] * (at.eta - _MASSES @ at.eta) * weights / weights.sum()
        s2_gradient = np.append(
            self._gradient(pulls, share).total(np.ones(len(v))), np.sum(pulls * by_share)
        )
        s2 = np.sum(pulls * at.eta) / 2
        scores = combine(residual, residual * v - at.cross)
        by_fitted = partial(response, steepness), np.ones((1, 1)), lambda _: direct
        return Linearized(scores, jacobian, *by_fitted, s2, s2_gradient)


def _check_request(problem: Problem, choices: Choices) -> None:
    options, roles = problem.options, problem.design.mismeasured
    (name,) = roles.stated
    default = choices.name == "moments" and choices.weighting == "iterated" and not choices.shape
    if not (default and options.refit) or isinstance(options.criterion, CV):
        raise ValueError(
            f"A curve in {name} has one estimator. Leave out method=, weighting=, latent=, "
            "refit=False and cross-validation."
        )
    options.sampling(problem.design).require_robust("The mismeasured terms form a curve")
    values = roles.values.take()
    values = values - values.mean(axis=0)
    if (df := np.linalg.matrix_rank(values / (values.std(axis=0) + 1e-300), 1e-6)) > _MOST_DF:
        raise FormulaError(
            f"The curve in {name} has {df} degrees of freedom, and instruments support "
            f"{_MOST_DF} at most. Use a square, or cr({name}, df={_MOST_DF + 1})."
        )


def _check_stage(stage: StageRows, centre: Floats, name: str) -> None:
    """Refuse weak instruments, and a latent error that depends on the fitted values."""
    needed, sampling = trusted_f(len(stage.fit.instruments)), stage.problem.sampling.robust()
    if (strength := effective_f(stage.fit)[0]) < needed:
        raise IdentificationError(
            f"A curve in {name} needs strong instruments: an effective F of {needed:g}, where "
            f"these have {strength:.3g}. Fit a straight line, whose intervals allow for weak ones."
        )
    weights, v, span = weights_of(sampling), stage.residuals[:, 0], stage.spans[0][1]
    centre = centre - np.average(centre, weights=weights)
    bend = centre**2 - stage.projected(span, centre[:, None] ** 2)[:, 0]
    checks = {"mean": (bend * v, centre**4), "variance": (centre * (v**2 - 1), centre**2)}
    for what, (products, scale) in checks.items():
        total = weights @ products
        variance = sampling.meat((products - total / len(v))[:, None]).item()
        informative = variance > 1e-20 * scale.sum()
        if informative and wald_pvalue(total**2 / variance, 1, sampling.df(1)) < _WRONG_FORM:
            raise EstimationError(
                f"The {what} of the first stage's residuals changes with its fitted values, so a "
                f"curve in {name} would be biased. Transform {name} and its instruments, as by "
                "logs, until the first stage is linear with a constant variance."
            )

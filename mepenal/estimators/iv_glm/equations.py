"""The stacked equations (Xue 2020, Theorem 4)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np

from mepenal.estimators.iv_glm.alternation import Iterate, Method
from mepenal.estimators.iv_glm.attenuation import AttenuationSet, LevelSet
from mepenal.estimators.iv_glm.iterated import Iterated
from mepenal.estimators.iv_glm.problem import Linearized, StageRows
from mepenal.estimators.iv_glm.weighted_moments import Objective
from mepenal.fitting.estimate import Details, Estimate
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import Matrix, RowVectors, combined, laid_out
from mepenal.outcomes.averaged import average
from mepenal.selection.basis import Basis
from mepenal.variance.equations import Equations, elimination

_STEP, _TILE_CELLS = 1e-3, 2**16
# With r known to this share, a `LevelSet` would lengthen a 95% interval by about 5% at most.
_SETTLED = 0.05


@dataclass
class Stacked:
    """A method's equations at a solution, stacked with those of the first stage.

    With `whole`, none of its parameters is folded away.
    """

    stage: StageRows
    basis: Basis
    method: Method | Objective
    solution: Iterate
    whole: bool = False

    @cached_property
    def linearized(self) -> Linearized:
        """The method's own equations."""
        return self.method.linearize(self.solution)

    @cached_property
    def fold(self) -> Floats:
        """Their combinations that are free of the latent error's parameters."""
        jacobian = self.linearized.jacobian
        return np.eye(len(jacobian)) if self.whole else elimination(jacobian, self.basis.width)

    @cached_property
    def _turn(self) -> Floats:
        """`fold`, and then the equations that it folds away."""
        count, kept = self.fold.shape
        return np.c_[self.fold, np.eye(count)[:, kept:]]

    def _stacked(self, combinations: Floats) -> Iterator[RowVectors]:
        """Yield what adds up to combinations of each row's equations and first-stage share."""
        stage, (scores, _, by_eta, slopes, direct, *_) = self.stage, self.linearized
        values = RowVectors.of(by_eta()) @ combinations
        if values.width < values.exog.shape[1] / 4:  # So few are quicker laid out than turned.
            values = values.take()
        yield RowVectors.of(scores) @ combinations
        *others, last = (errors @ effect for errors, effect in stage.shares(values, 1.0, slopes))
        del values
        for targets, span in stage.spans:
            amounts, directions = zip(*map(direct, targets), strict=True)
            errors = stage.residuals[:, targets.repeat(len(amounts[0]))]
            fits = stage.projected(span, np.concatenate(amounts).T)
            last = last.plus((fits * errors).T, np.concatenate(directions) @ combinations)
        yield from (*others, last)

    @cached_property
    def _turned(self) -> list[Matrix]:
        """What adds up to each row's turned equations, with the first stage's share.

        Dense parts are added once, as each sandwich would otherwise do that again.
        """
        parts = list(self._stacked(self._turn))
        if any(part.is_sparse for part in parts):
            return parts
        total = np.empty(parts[0].shape, order="F")
        height = max(_TILE_CELLS // total.shape[1], 2 * total.shape[1])
        for start in range(0, len(total), height):
            rows = slice(start, start + height)
            total[rows] = RowVectors.add_up(parts, rows)
        return [total]

    @property
    def parts(self) -> list[Matrix]:
        """What adds up to each row's folded equations, with the first stage's share."""
        return [part[:, : self.fold.shape[1]] for part in self._turned]

    @cached_property
    def equations(self) -> Equations:
        """The equations of the coefficients."""
        stage, basis, method, solution = self.stage, self.basis, self.method, self.solution
        fold = self.fold
        jacobian = -fold.T @ self.linearized.jacobian[:, : basis.width]
        family = average(stage.problem.outcome.family, method.mean_s2(solution))
        information = partial(family.information, method.problem.predictor(solution.coef))
        # A closure over `self` would keep the rows in memory until the garbage is collected.
        expected = partial(_expected_meat, stage, method, solution, fold)
        equations = Equations.of_rows(self.parts, jacobian, expected)
        return stage.problem.in_basis(equations, basis, information)

    def influence(self, combinations: Floats) -> Floats:
        """Return a few combinations of each row's equations, with the first stage's share."""
        return reduce(np.add, map(RowVectors.take, self._stacked(combinations)))

    def attenuation(self, flattening: float, fit: Estimate) -> Details:
        """Give a fit its intervals; `flattening` is zero under the log link."""
        if fit.cov is None:
            return Details()
        scores, jacobian, *_, s2, gradient, floor = self.linearized
        k, equations, sampling = self.basis.width, self.equations, self.stage.problem.sampling
        bread, rate = equations.bread, 1 / (1 / (flattening or 1.0) + s2)
        assert bread is not None
        through = gradient[k:] @ np.linalg.pinv(jacobian[k:, k:], 1e-13)
        # These combinations of the turned equations are the coordinates' errors, and r's share.
        errors = np.zeros((len(jacobian), k + 1))
        errors[:k, :k] = bread.T
        errors[:, k] = rate * np.append(
            (through @ jacobian[k:, :k] - gradient[:k]) @ bread, through
        )
        turned = Equations.of_rows(self._turned, jacobian, n_params=k)
        inner = errors.T @ turned.variance(sampling.textbook()) @ errors
        assert equations.axes is not None
        problem = self.method.problem
        if not flattening:
            constant = equations.axes @ (problem.weights @ problem.exog)[:k] / problem.weights.sum()
            level = LevelSet(constant / (2 * rate), equations.axes, inner)
            return Details(sets=[level] if inner[-1, -1] > _SETTLED**2 else [])
        step = problem.weights @ scores @ self._turn @ errors
        step += rate * floor * np.append(-self.solution.coef[:k] / 2, 1.0)
        plain = self.stage.problem.unshift(self.basis.params(self.solution.coef[:k]))[fit.support]
        found = AttenuationSet(fit.params[fit.support], plain, equations.axes, inner, step)
        return Details(sets=[found])


def _expected_meat(
    stage: StageRows, method: Method | Objective, solution: Iterate, fold: Floats
) -> Floats:
    """Return the meat that the model implies if the measurement errors are alike in all rows.

    A row's folded equations are linear in its score s, in ``m = s v - a M1 c`` and in v, whose
    covariances follow from Stein's lemma.
    """
    assert isinstance(method, Iterated)
    _, _, by_eta, slopes, direct, *_ = method.linearize(solution)
    effects = np.empty(
        (slopes.shape[1], len(stage.residuals), fold.shape[1])
    )  # The coefficients on v.
    for targets, span in stage.spans:
        for j in targets:
            by_fitted = by_eta().times(slopes[:, j]).plus(*direct(j))
            effects[j] = stage.projected(span, combined(by_fitted, fold))
    problem, family = method.problem, method.family(solution.state)
    eta, (nobs, k), weights = problem.predictor(solution.coef), problem.exog.shape, problem.weights
    information, dispersion = family.information(eta), 1.0
    if family.has_dispersion:
        dispersion = weights @ family.loss(problem.y, eta).score ** 2 / max(nobs - k, 1)
    scale = dispersion * family.gain(eta) ** 2
    low, middle, high = (scale * family.variance(family.mean(eta + h)) for h in (-_STEP, 0, _STEP))
    slope, bend = (high - low) / (2 * _STEP), (high - 2 * middle + low) / _STEP**2

    multipliers = method.directions(slopes, method.basis(slopes))[1]
    on_m = np.broadcast_to(multipliers.transpose(2, 0, 1) @ fold[k:], effects.shape)
    cross = (slopes @ method.latent_covariance(solution.coef, solution.state)).T[:, :, None]
    on_s = laid_out(problem.multipliers)
    m_along, v_along = (on_m * cross).sum(0), (effects * cross).sum(0)
    root = np.linalg.cholesky(problem.correlation).T
    terms = [
        (on_s, middle, on_s),
        (on_s, 2 * slope, m_along),
        (on_s, 2 * information, v_along),
        (m_along, bend + information**2, m_along),
        (m_along, 2 * family.sensitivity(problem.y, eta).bend, v_along),
        *((part, middle, part) for part in np.tensordot(root, on_m, 1)),
        *((part, 1.0, part) for part in np.tensordot(root, effects, 1)),
    ]
    squares = np.sum([left.T * (weights * moment) @ right for left, moment, right in terms], axis=0)
    return (squares + squares.T) / 2

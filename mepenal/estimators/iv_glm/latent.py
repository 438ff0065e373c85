"""A latent error that is not normal: independent parts of one shape, each with its own scale."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mepenal.estimators.iv_glm.alternation import Held, Iterate
from mepenal.estimators.iv_glm.iterated import Iterated, row_dots
from mepenal.estimators.iv_glm.problem import LatentProblem, Linearized, RowInputs
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import laid_out
from mepenal.outcomes.averaged import LARGEST_S2, Averaged, average
from mepenal.outcomes.families import Family, RowLoss

#: The draws for each row. The rows' errors are independent, so they enter the sandwich and add
#: a percent or two to the variance.
_DRAWS = 32
_TILE = 1024


@dataclass(frozen=True)
class Shape:
    """A distribution with mean 0 and variance 1, as quadrature nodes and their weights."""

    name: str
    nodes: Floats
    weights: Floats

    @classmethod
    def of(cls, distribution: Any, family: Family) -> Shape | None:
        """Standardise a SciPy distribution. The normal needs no nodes, and gives None."""
        usable = all(hasattr(distribution, method) for method in ("ppf", "isf", "pdf", "stats"))
        if not usable or getattr(distribution, "shapes", None):
            raise TypeError(
                "latent must be a continuous, univariate SciPy distribution, such as "
                "scipy.stats.laplace or scipy.stats.t(5). Its location and scale are ignored."
            )
        name = getattr(distribution, "dist", distribution).name
        if name == "norm":
            return None
        mean, variance = distribution.stats(moments="mv")
        if not 0 < variance < np.inf:
            raise ValueError(f"The latent {name} distribution needs a finite variance.")
        # The tanh-sinh rule on the probability scale copes with bounds and with long tails.
        t = 0.1 * np.arange(36)
        tail = 1 / (1 + np.exp(np.pi * np.sinh(t)))
        weights = np.cosh(t) * tail * (1 - tail)
        quantiles = np.array([distribution.ppf(tail), distribution.isf(tail)])
        sides = (quantiles - mean) / np.sqrt(variance)
        # Far out, an exponential tail's quantile is a straight line in minus the log probability.
        rate = np.abs(np.diff(sides[:, [24, 27, 30]])) / -np.diff(np.log(tail[[24, 27, 30]]))
        if not family.binary and (rate[:, 1] > 1.05 * rate[:, 0] + 1e-3).any():
            raise ValueError(
                f"Under the log link the outcome has no mean when the latent error is {name}: its "
                "tail is heavier than exponential. Use a lighter one, such as the Laplace."
            )
        nodes, weights = np.r_[sides[0, :0:-1], sides[1]], np.r_[weights[:0:-1], weights]
        known = np.isfinite(nodes)
        return cls(name, nodes[known], weights[known] / weights[known].sum())


class MeanMoments(NamedTuple):
    """The outcome's mean M0, its derivative M1, and each variable's own M1.

    The last is defined by ``E(y u_j) = Var(u_j) b_j M1_j``; under normality it equals M1.
    """

    mean: Floats
    slope: Floats
    own_slopes: Floats


class Integrator:
    """Averages the mean over the latent error, for the rows of one problem.

    The log link factorises, so quadrature serves for any number of variables. A binary outcome
    with several uses importance sampling, which favours the tails.
    """

    def __init__(self, problem: LatentProblem, shape: Shape, rng: np.random.Generator) -> None:
        self.family, self.shape = problem.family, shape
        n, p = problem.residuals.shape
        self.sampled = p > 1 and self.family.binary
        if self.sampled:
            proposal = shape.weights**0.8 / np.sum(shape.weights**0.8)
            self._ratios = shape.weights / proposal
            self._draws = np.empty((p, n, _DRAWS), dtype=np.uint8)
            for draws in self._draws:
                draws[:] = rng.choice(len(proposal), draws.shape, p=proposal)

    def moments(self, eta: Floats, spreads: Floats) -> MeanMoments:
        """Integrate; `spreads`, of shape (1 or n, p), are slopes times standard deviations."""
        spreads = np.copysign(np.abs(spreads).clip(1e-6, np.sqrt(LARGEST_S2)), spreads)
        if not self.family.binary:
            log_gain, tilts = self.cumulants(spreads)
            mean = self.family.mean(eta + log_gain)
            return MeanMoments(mean, mean, mean[:, None] * tilts)
        # Centring the integrand on a first guess removes most of the noise of the weights.
        centre = self.family.mean(eta / np.sqrt(1 + row_dots(spreads, spreads) / 2))
        spreads = np.broadcast_to(spreads, (len(eta), spreads.shape[1]))
        out = np.empty((2 + spreads.shape[1], len(eta)))
        for rows, nodes, weights in self._tiles(len(eta)):
            parts = spreads[rows].T[:, :, None] * nodes
            total = eta[rows, None] + parts.sum(axis=0)
            mean = self.family.mean(total)
            out[0, rows] = centre[rows] + row_dots(mean - centre[rows, None], weights)
            out[1, rows] = row_dots(self.family.slope(total), weights)
            out[2:, rows] = row_dots((mean - self.family.mean(total - parts)) * nodes, weights)
        return MeanMoments(out[0], out[1], out[2:].T / spreads)

    def cumulants(self, spreads: Floats) -> tuple[Floats, Floats]:
        """Return the log of ``E exp(error)``, and each variable's M1 over the mean."""
        growth, tilted = np.zeros(spreads.shape), np.zeros(spreads.shape)
        for node, weight in zip(self.shape.nodes, self.shape.weights, strict=True):
            part = weight * np.expm1(np.minimum(spreads * node, 300))
            growth += part
            tilted += part * node
        return np.log1p(growth).sum(axis=1), tilted / (1 + growth) / np.where(spreads, spreads, 1)

    def _tiles(self, nobs: int) -> Iterator[tuple[slice, Floats, Floats]]:
        for start in range(0, nobs, _TILE):
            rows = slice(start, start + _TILE)
            if self.sampled:
                draws = self._draws[:, rows]
                yield rows, self.shape.nodes[draws], self._ratios[draws].prod(axis=0) / _DRAWS
            else:
                yield rows, self.shape.nodes, self.shape.weights


class _Integrated(Averaged):
    """The residual is the latent shape's own, and its multiplier that of a normal error.

    The multiplier is free of the draws, so the score is unbiased. It is the gradient of no loss.
    """

    def __init__(self, integrator: Integrator, spreads: Floats) -> None:
        s2 = np.minimum(row_dots(spreads, spreads), LARGEST_S2)
        super().__init__(integrator.family, s2[0] if len(s2) == 1 else s2)
        self.integrator, self.spreads = integrator, spreads
        self.normal = average(self.family, self.s2)
        self.shift: Any = 0.0
        if not self.family.binary:
            self.shift = integrator.cumulants(spreads)[0] - self.s2 / 2

    def gain(self, eta: Floats) -> Floats:
        return self.normal.gain(eta + self.shift)

    def information(self, eta: Floats) -> Floats:
        return self.normal.information(eta + self.shift)

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        if not self.family.binary:
            return self.normal.loss(y, eta + self.shift)
        mean, slope, _ = self.integrator.moments(eta, self.spreads)
        gain = self.gain(eta)
        return RowLoss(np.full(len(y), np.nan), gain * (y - mean), gain * slope)


class _Tilted(Averaged):
    """A family whose score is lowered by a constant for each row."""

    def __init__(self, normal: Averaged, tilt: Floats) -> None:
        super().__init__(normal.family, normal.s2)
        self.normal, self.tilt = normal, tilt

    def rows(self, index: Any) -> Averaged:
        return _Tilted(self.normal.rows(index), self.tilt[index])

    def predictor(self, mean: Any) -> Any:
        return self.normal.predictor(mean)

    def information(self, eta: Floats) -> Floats:
        return self.normal.information(eta)

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        value, score, curvature = self.normal.loss(y, eta)
        return RowLoss(value + self.tilt * eta, score - self.tilt, curvature)


class NonNormal(Iterated):
    """The iterated estimator for another shape. The state is each variable's signed share of s2."""

    def __init__(self, problem: LatentProblem, shape: Shape, rng: np.random.Generator) -> None:
        super().__init__(problem.with_columns(laid_out))
        self.integrator = Integrator(problem, shape, rng)

    def start(self, coef: Floats, s2: float) -> Iterate:
        slopes = self.problem.slopes(coef)
        # A small start keeps clear of the pole in the mean under an exponential tail.
        share = min(s2, 0.5) / max(row_dots(slopes, slopes).max(), 1e-300)
        return Iterate(self.carry(coef, s2, min(s2, 0.5)), share * slopes * np.abs(slopes), False)

    def s2(self, state: Floats) -> Any:
        return super().s2(np.abs(state).sum(axis=1, keepdims=True))

    def family(self, state: Floats) -> _Integrated:
        return _Integrated(self.integrator, np.copysign(np.sqrt(np.abs(state)), state))

    def hold(self, solution: Iterate) -> Held:
        """Return the normal error's loss, moved to have this shape's score at the solution."""
        family, held = self.family(solution.state), super().hold(solution)
        if not self.flattening:
            return Held(family.normal, held.offset + family.shift + 0 * self.problem.y, held.slopes)
        y, eta = self.problem.y, self.problem.predictor(solution.coef)
        tilt = family.normal.loss(y, eta).score - family.loss(y, eta).score
        return held._replace(family=_Tilted(family.normal, tilt))

    def basis(self, slopes: Floats) -> Floats:
        return np.array([np.diag(unit) for unit in self.direction_of_change()])

    def direction_of_change(self) -> Floats:
        return np.eye(len(self.problem.correlation))

    def directions(self, slopes: Floats, basis: Floats) -> tuple[Floats, Floats]:
        crosses = np.tensordot(slopes, basis, (1, 1))
        return crosses, crosses

    def reach(self, state: Floats, eta: Floats, pooled_information: Floats) -> Floats:
        family = self.family(state)
        own_slopes = self.integrator.moments(eta, family.spreads).own_slopes
        return self.problem.pool(family.gain(eta)[:, None] * own_slopes)[:, None]

    def variances(self, coef: Floats, state: Floats) -> Floats:
        """Return the variance of each variable's latent error."""
        return self.latent_covariance(coef, state).diagonal().clip(0, 1)

    def update(self, coef: Floats, state: Floats) -> Floats:
        slopes = self.problem.slopes(coef)
        return (self.variances(coef, state) * slopes * np.abs(slopes)).clip(-LARGEST_S2, LARGEST_S2)

    def linearize(self, solution: Iterate) -> Linearized:
        problem, (coef, state, _) = self.problem, solution
        gain, held = self.family(state).gain(problem.predictor(coef))[:, None], problem.slopes(coef)

        def equations(at: RowInputs) -> Floats:
            mean, cross = latent_moments(self.integrator, at)
            residual = (problem.y - mean)[:, None]
            second = held * (residual * at.residuals - cross)
            return gain * np.hstack([problem.multipliers * residual, second])

        variances = np.maximum(self.variances(coef, state), 1e-4)
        return problem.linearize(equations, coef, variances, lambda at: at.slopes**2 @ at.nuisance)


def latent_moments(integrator: Integrator, at: RowInputs) -> tuple[Floats, Floats]:
    """Return ``E y`` and ``E y u``, where the nuisances are the variances of u."""
    mean, _, own_slopes = integrator.moments(at.eta, at.slopes * np.sqrt(np.abs(at.nuisance)))
    return mean, own_slopes * at.slopes * at.nuisance

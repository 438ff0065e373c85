"""Maximum likelihood for a normal mixture that is seen through an error."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.tweedie.bins import Bins
from mepenal.tweedie.noise import Noise

MOST_COMPONENTS = 6
_MOST_KERNELS = 40


@dataclass(frozen=True)
class MixtureFit:
    """A fitted mixture.

    Attributes
    ----------
    params : ndarray
        Three rows, one column a component: log weights, means and log variances.
    n_free : int
        How many of ``params.ravel()``, from the start, were estimated.
    loss : float
        Minus the log-likelihood, without the penalty.
    influence : ndarray
        The change in those parameters for a unit of count at each point (row) of the bins.
    """

    params: Floats
    n_free: int
    loss: float
    influence: Floats


class MixtureLikelihood:
    """The likelihood of binned readings, which have been centred and scaled.

    The weights are left unnormalised, and a charge on their sum brings it to 1. A penalty worth
    about one observation keeps each weight and variance away from 0. Residuals vary less than the
    errors behind them, by the factor `inflation`.
    """

    def __init__(self, bins: Bins, noise: Noise, inflation: float = 1.0) -> None:
        self.points, self.counts, self.total = bins.points, bins.counts, bins.counts.sum()
        variances, shares = bins.noise_at_points(noise).scale_mixture()
        # Linear binning adds a variance of its own.
        self.variances, self.log_shares = variances / inflation + bins.step**2 / 6, np.log(shares)
        self.centre = self.counts @ self.points / self.total
        spread = (self.points - self.centre) ** 2 - (self.variances * shares).sum(axis=1)
        self.spread = max(self.counts @ spread / self.total, 1e-3)

    def by_bic(self, components: int | None = None) -> MixtureFit:
        """Split one component at a time, up to a number, or for as long as BIC improves."""
        fit = self.maximise(np.array([[0.0], [self.centre], [np.log(self.spread)]]))
        for _ in range(1, components or MOST_COMPONENTS):
            larger = self.maximise(_split(fit.params))
            if components is None and fit.loss - larger.loss < 1.5 * np.log(self.total):
                break
            fit = larger
        return fit

    def kernels(self) -> MixtureFit:
        """Fit the weights alone, of kernels on a grid that widens in the tails."""
        sd = np.sqrt(self.spread)
        gaps = self.points - self.centre
        total_var = self.counts @ gaps**2 / self.total
        # The most extreme readings owe part of their distance to the error.
        ends = np.array([gaps.min(), gaps.max()])
        pull = np.abs(ends) * (1 - sd / np.sqrt(total_var))
        ends -= np.sign(ends) * np.minimum(pull, 4 * np.sqrt(abs(total_var - self.spread)))
        low, high = 2 * np.arcsinh(ends / (2 * sd))
        size = min(int((high - low) / (1.6 * self.total**-0.2)) + 2, _MOST_KERNELS)
        grid = np.linspace(low, high, size)
        means = self.centre + 2 * sd * np.sinh(grid / 2)
        logs = -np.abs(grid) - np.log(np.exp(-np.abs(grid)).sum())
        return self.maximise(np.array([logs, means, 2 * np.log(np.gradient(means) / 1.5)]), size)

    def maximise(self, start: Floats, n_free: int | None = None) -> MixtureFit:
        """Maximise from a start, over the first `n_free` parameters (all by default)."""
        from scipy.optimize import minimize

        free = slice(n_free or start.size)

        def complete(values: Floats) -> Floats:
            return np.concatenate([values, start.ravel()[free.stop :]]).reshape(start.shape)

        @lru_cache(maxsize=2)
        def evaluate(key: bytes) -> tuple[float, Floats, Floats, Floats, float]:
            params = complete(np.frombuffer(key))
            loss, scores, hessian = self._derivatives(params)
            value, gradient, curvature = self._penalty(params)
            gradient = gradient - self.counts @ scores
            return (
                loss + value,
                gradient[free],
                (hessian + np.diag(curvature))[free, free],
                scores,
                loss,
            )

        found = minimize(
            lambda values: evaluate(values.tobytes())[:2],
            start.ravel()[free],
            jac=True,
            hess=lambda values: evaluate(values.tobytes())[2],
            method="trust-exact",
            options={"gtol": 1e-7 * self.total, "max_trust_radius": 4.0, "maxiter": 500},
        )
        _, gradient, hessian, scores, loss = evaluate(found.x.tobytes())
        if not np.abs(gradient).max() < 1e-4 * self.total:
            raise EstimationError(
                "The normal mixture's likelihood has no maximum within reach. Look for gross "
                "outliers among the readings, or take the true values as normal."
            )
        scores = scores[:, free] - self.counts @ scores[:, free] / self.total
        influence = scores @ np.linalg.pinv(hessian, hermitian=True)
        return MixtureFit(complete(found.x), free.stop, loss, influence)

    def _derivatives(self, params: Floats) -> tuple[float, Floats, Floats]:
        """Return minus the log-likelihood, each point's scores, and the Hessian of the former."""
        log_weights, means, log_vars = params[:, :, None, None]
        own = np.exp(log_vars)
        # Axes: component, point, normal in the error's scale mixture.
        precision = 1 / (own + self.variances)
        gap = self.points[:, None] - means
        slope = gap * precision
        logs = log_weights + self.log_shares + np.log(precision) / 2 - gap * slope / 2
        top = logs.max(axis=0).max(axis=1)
        mass = np.exp(logs - top[:, None])
        density = np.einsum("kil->i", mass)
        mass /= density[:, None]
        loss = -self.counts @ (np.log(density) + top)

        # Derivatives in the mean are Hermite polynomials; one in the variance is half of two.
        hermite = [mass, mass * slope]
        for order in range(1, 4):
            hermite.append(slope * hermite[-1] - order * precision * hermite[-2])
        d0, d1, d2, d3, d4 = (np.einsum("kil->ki", term) for term in hermite)
        half = own[:, 0] / 2
        rows = [
            [d0, d1, half * d2],
            [d1, d2, half * d3],
            [half * d2, half * d3, half * d2 + half**2 * d4],
        ]
        blocks = np.array(rows) @ self.counts
        second = np.einsum("abk,kl->akbl", blocks, np.eye(len(half))).reshape(params.size, -1)
        scores = np.vstack(rows[0]).T
        return loss, scores, (scores.T * self.counts) @ scores - second

    def _penalty(self, params: Floats) -> tuple[float, Floats, Floats]:
        """Return the penalty, its gradient and the diagonal of its Hessian."""
        log_weights, means, log_vars = params
        expected_counts = (self.total + 1) * np.exp(log_weights)
        prior, strength = 1 / len(means), self.total**-0.5
        narrow = strength * self.spread * np.exp(-log_vars)
        value = expected_counts - prior * log_weights + narrow + strength * log_vars
        flat = np.zeros(len(means))
        gradient = np.concatenate([expected_counts - prior, flat, strength - narrow])
        return value.sum(), gradient, np.concatenate([expected_counts, flat, narrow])


def _split(params: Floats) -> Floats:
    """Replace the component that holds most variance by two, unlike in both place and width."""
    widest = np.argmax(params[0] + params[2])
    gap = 0.6 * np.exp(params[2, widest] / 2)
    pair = params[:, [widest]] + [[-np.log(2)] * 2, [-gap, gap], [-0.7, -0.25]]
    return np.hstack([np.delete(params, widest, axis=1), pair])

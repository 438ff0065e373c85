"""Conditional expectations when the true values follow a mixture of normals."""

from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.tweedie.bins import Bins
from mepenal.tweedie.density import Density
from mepenal.tweedie.likelihood import MOST_COMPONENTS, MixtureLikelihood
from mepenal.tweedie.noise import Noise, checked_sample, finite
from mepenal.tweedie.quadrature import NORMAL_BREAKS


class NormalMixture(Density):
    """Conditional expectations when X follows a mixture of normals, given or fitted.

    `fit` estimates the mixture from readings. It is the safest choice when the distribution
    of X is unknown.

    Parameters
    ----------
    weights, means, sds : array_like
        Each component's weight, mean and standard deviation. The weights are normalised.
    var : float
        The variance of the error. A Laplace error of scale b has variance ``2 b**2``.
    dist : {"normal", "laplace"}
        The law of the error.

    Examples
    --------
    >>> import numpy as np
    >>> from mepenal.tweedie import NormalMixture
    >>> rng = np.random.default_rng(0)
    >>> z = rng.choice([-2, 2], 2000) + rng.normal(size=2000) + rng.laplace(0, 0.5, 2000)
    >>> mixture = NormalMixture.fit(z, var=0.5, dist="laplace")
    >>> mixture.means.round()
    array([-2.,  2.])
    """

    def __init__(
        self, weights: Any, means: Any, sds: Any, var: float, dist: str = "normal"
    ) -> None:
        self.noise = Noise.checked(var, dist)
        weights, self.means, self.sds = (
            finite(values, "The mixture").ravel() for values in (weights, means, sds)
        )
        if not 0 < len(weights) == len(self.means) == len(self.sds):
            raise ValueError("weights, means and sds must each have one value a component.")
        if min(weights.min(), self.sds.min()) <= 0:
            raise ValueError("The mixture's weights and sds must be positive.")
        self.weights = weights / weights.sum()
        self.breaks = _breaks(self.means, self.sds)

    @classmethod
    def fit(
        cls, z: Any, var: float, dist: str = "normal", components: int | None = None
    ) -> NormalMixture:
        """Estimate the mixture by maximum likelihood from readings with error.

        Parameters
        ----------
        z : array_like
            The readings.
        var, dist
            The error, as in the constructor.
        components : int, optional
            The number of components, at most 6. By default BIC chooses it.
        """
        if components not in (None, *range(1, MOST_COMPONENTS + 1)):
            raise ValueError(
                f"components must be None or 1 to {MOST_COMPONENTS}, not {components!r}."
            )
        likelihood, centre, scale = standard_likelihood(z, Noise.checked(var, dist))
        return cls.from_params(likelihood.by_bic(components).params, var, dist, centre, scale)

    @classmethod
    def from_params(
        cls, params: Floats, var: float, dist: str, centre: float = 0.0, scale: float = 1.0
    ) -> NormalMixture:
        """Build it from rows of log weights, means and log variances, in standard units."""
        weights, sds = np.exp(params[0]), np.exp(params[2] / 2)
        return cls(weights, centre + scale * params[1], scale * sds, var, dist)

    def logpdf(self, x: Floats) -> Floats:
        """Return the log density of X."""
        logs = np.subtract.outer(self.means, x).T
        logs /= self.sds
        logs *= logs / -2
        logs += np.log(self.weights / self.sds / np.sqrt(2 * np.pi))
        top = logs.max(axis=-1, keepdims=True)
        logs -= top
        return (np.log(np.exp(logs, out=logs).sum(axis=-1)) + top[..., 0]).T

    def __repr__(self) -> str:
        parts = (f"{name}={getattr(self, name).tolist()}" for name in ("weights", "means", "sds"))
        return f"NormalMixture({', '.join(parts)}, var={self.noise.var}, dist={self.noise.dist!r})"


def standard_likelihood(z: Any, noise: Noise) -> tuple[MixtureLikelihood, float, float]:
    """Return the likelihood of readings in standard units, with their centre and scale."""
    z = checked_sample(z, noise)
    centre, scale = z.mean(), z.std()
    noise = Noise(noise.var / scale**2, noise.dist)
    return MixtureLikelihood(Bins.fine((z - centre) / scale, noise), noise), centre, scale


def _breaks(means: Floats, sds: Floats) -> Floats:
    """Cut each component into panels, leaving out cuts that nearly repeat the one before."""
    cuts = (means[:, None] + sds[:, None] * NORMAL_BREAKS).ravel()
    order = np.argsort(cuts)
    kept = [-np.inf]
    for cut, sd in zip(cuts[order], sds.repeat(len(NORMAL_BREAKS))[order], strict=True):
        if cut - kept[-1] > 0.7 * sd:
            kept.append(cut)
    return np.array(kept[1:])

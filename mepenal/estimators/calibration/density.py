"""Tweedie-type first stages: one variable, with a density of any shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.calibration.stage import Part, TrueValues
from mepenal.estimators.known.readings import Readings
from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Floats
from mepenal.tweedie import KnownDensity, NormalMixture
from mepenal.tweedie.bins import Bins
from mepenal.tweedie.likelihood import MixtureFit, MixtureLikelihood
from mepenal.tweedie.noise import Noise
from mepenal.tweedie.quadrature import gauss_rule, posterior_rule


class DensityStage(TrueValues):
    """The true value is its regression on the exact columns, plus a term with some density.

    That term's law depends on a row through its residual alone. So a Gauss rule of `nodes`
    points is found on a grid of residuals, and interpolated.
    """

    def __init__(self, readings: Readings, nodes: int) -> None:
        super().__init__(readings)
        self.nodes = nodes
        weights = readings.problem.design.weights
        self.bins = Bins.fine(self.residual[0], self.noise(readings.size), weights)

    def noise(self, size: ErrorSize) -> Noise:
        """Return the error of each row in standard units."""
        var = self.readings.standard(size).variances[:, 0]
        return Noise.by_row(var, size.dist, size.readings)

    def density(self, params: Floats, size: ErrorSize) -> tuple[Callable[[Floats], Floats], Floats]:
        """Return the term's log density, and the points between which it is smooth."""
        raise NotImplementedError

    def parts(self, params: Floats, size: ErrorSize, fit_change: Floats) -> list[Part]:
        noise, points = (
            self.bins.noise_at_points(self.noise(size)),
            self.bins.points - fit_change[0],
        )
        nodes, weights = posterior_rule(*self.density(params, size), noise, points, order=4)
        rule = gauss_rule(nodes - points[:, None], weights, self.nodes)
        moves, shares = (self.bins.interpolate(table.T) for table in rule)
        return [Part(share, move[None]) for share, move in zip(shares, moves, strict=True)]


class MixtureStage(DensityStage):
    """A normal mixture chosen by BIC, or kernels on a grid; either by maximum likelihood."""

    def __init__(self, readings: Readings, nodes: int, kernel: bool) -> None:
        super().__init__(readings, nodes)
        self.fit, influence = fit_mixture(self.bins, readings.inflation, kernel)
        self.components = self.fit.params.shape[1]
        plural = "s" * (self.components > 1)
        self.label = (
            f"Tweedie, {self.components} kernels"
            if kernel
            else f"Tweedie, mixture of {self.components} normal{plural}"
        )
        # Only the ratios of the weights matter, so the first is held fixed.
        self.params = self.fit.params.ravel()[1 : self.fit.n_free]
        influence[1 : self.components] -= influence[0]
        self.influence = influence[1:]

    def density(self, params: Floats, size: ErrorSize) -> tuple[Callable[[Floats], Floats], Floats]:
        full = self.fit.params.copy()
        full.flat[1 : self.fit.n_free] = params
        if size is not self.readings.size:
            # Another error implies another density for the same readings.
            likelihood = MixtureLikelihood(self.bins, self.noise(size), self.readings.inflation)
            full = likelihood.maximise(full, self.fit.n_free).params
        mixture = NormalMixture.from_params(full, 1.0, "normal")
        return mixture.logpdf, mixture.breaks


def fit_mixture(bins: Bins, inflation: float, kernel: bool = False) -> tuple[MixtureFit, Floats]:
    """Fit binned residuals; return too each row's (the last axis) influence on the parameters."""
    likelihood = MixtureLikelihood(bins, bins.noise, inflation)
    fit = likelihood.kernels() if kernel else likelihood.by_bic()
    return fit, bins.interpolate(fit.influence.T * (likelihood.total / len(bins.share)))


class KnownStage(DensityStage):
    """The user's density, narrowed by as much variance as the exact columns explain.

    The parameters are the mean and the mean square of the regression's fitted values.
    """

    label = "Tweedie, known density"

    def __init__(self, readings: Readings, nodes: int, density: Any) -> None:
        super().__init__(readings, nodes)
        self.known = KnownDensity(density, 1.0)
        self.mean, var = map(float, density.stats("mv"))
        self.var = var / readings.scale[0] ** 2
        if not np.isfinite(var):
            raise ValueError("density must have a finite variance.")
        self._compare_with_readings()
        if readings.exact.width:
            fitted, residual = readings.fitted[0], readings.residual[0]
            explained = readings.weights @ fitted**2 / readings.nobs
            self.params = np.array([0.0, explained])
            rows = [fitted, fitted * (fitted + 2 * residual) - explained]
            self.influence = np.array(rows) / readings.nobs
            if explained >= self.var:
                raise DataError("The exact covariates explain more variance than density has.")

    def density(self, params: Floats, size: ErrorSize) -> tuple[Callable[[Floats], Floats], Floats]:
        location, explained = params if len(params) else (0.0, 0.0)
        origin = (self.mean - self.readings.centre[0]) / self.readings.scale[0] - location
        unit = self.readings.scale[0] / np.sqrt(1 - explained / self.var)
        breaks = origin + (self.known.breaks - self.mean) / unit
        return lambda x: self.known.logpdf(self.mean + (x - origin) * unit), breaks

    def _compare_with_readings(self) -> None:
        """Refuse a density that is plainly in other units, or of another variable."""
        readings = self.readings
        centre, scale, error = readings.centre[0], readings.scale[0], readings.size.params[0]
        slack = 0.3 + 8 / np.sqrt(readings.nobs)
        implied = np.sqrt(self.var + error / scale**2)
        if max(abs(self.mean - centre) / scale, abs(np.log(implied))) > slack:
            raise DataError(
                f"With the error, density implies readings of mean {self.mean:.4g} and standard "
                f"deviation {implied * scale:.4g}, but those of {readings.size.names[0]!r} are "
                f"{centre:.4g} and {scale:.4g}. Check its units, or leave it out."
            )

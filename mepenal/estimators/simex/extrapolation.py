"""From fits with added error, back to no error at all."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats

# Theory puts the pole at least this share as far from -1 as the linear model's.
_NEAREST_POLE = 0.2
_MATERIAL = 0.1
_SEARCHES, _SEARCH_POINTS = 5, 33


class Refitted(NamedTuple):
    """Mean fits at increasing levels of added error, the first level being zero.

    Attributes
    ----------
    levels, coefs : ndarray
        The multiples of D that were added, and the mean coefficients at each.
    grams : ndarray
        The mean products of the working columns at each.
    products : ndarray
        Their mean products with the linear predictor, less `origin`.
    origin : ndarray
        The naive intercept, and zeros. Measured from it, a fit ignores the outcome's unit.
    """

    levels: Floats
    coefs: Floats
    grams: Floats
    products: Floats
    origin: Floats


class Polynomial:
    """The linear or quadratic extrapolant.

    Attributes
    ----------
    coef : ndarray
        Its value at -1.
    weights, inverse : ndarray
        A change in a level's Gram matrix moves `coef` by minus its weight, times `inverse`, times
        that change, times ``coef - origin``. Here `inverse` is zero.
    """

    def __init__(self, curve: Refitted, degree: int) -> None:
        self.curve, self.degree = curve, degree
        self.weights = fit_weights(curve.levels, -np.ones(1), degree)[0]
        self.coef, self.inverse = self.weights @ curve.coefs, np.zeros_like(curve.grams[0])

    def at(self, levels: Floats) -> Floats:
        """Evaluate the extrapolant, one row a level."""
        return fit_weights(self.curve.levels, levels, self.degree) @ self.curve.coefs

    def derivatives(self, level: int) -> tuple[Floats, Floats]:
        """Return the derivatives of `coef` in one level's coefficients and products, as rows."""
        identity = np.eye(len(self.coef))
        return self.weights[level] * identity, 0 * identity

    def covariance(self, covs: Floats) -> Floats:
        """Extrapolate a covariance given at each level."""
        return np.tensordot(self.weights, covs, 1)


class Rational:
    """The extrapolant ``inv(G(z)) (a + b z / (1 + c z))``, for the Gram matrix G at level z.

    G is a known polynomial that accounts for all the attenuation of a linear model, whatever the
    number of mismeasured variables. The one pole fitted to what is left takes up the flattening
    by a nonlinear link. With one variable and a linear model, this is the usual rational
    extrapolant; but no coefficient has a pole of its own that noise could move.

    A `binary` link flattens by the square root of a rational function, exactly so for probit with
    normal true values. The curve then takes that shape, with the same three unknowns.

    Attributes
    ----------
    coef, weights, inverse : ndarray
        As in `Polynomial`.
    held : bool
        Whether the best pole was too near -1, and was held at a distance.

    Raises
    ------
    numpy.linalg.LinAlgError
        If G is not positive definite at -1.
    """

    def __init__(self, curve: Refitted, binary: bool = False) -> None:
        self.curve = curve
        self.weights = fit_weights(curve.levels, -np.ones(1), 2)[0]
        gram = np.tensordot(self.weights, curve.grams, 1)
        np.linalg.cholesky(gram)
        self.inverse = np.linalg.inv(gram)
        self._attenuation = max(1 - np.linalg.eigvalsh(gram)[0], 0.0)
        # The linear model's own c, for the variables that carry the effect.
        naive = curve.coefs[0] - curve.origin
        lost = naive - gram @ naive
        carried = lost @ naive
        linear = np.clip(lost @ lost / carried, 0, self._attenuation) if carried > 0 else 0.0
        self._shape: Callable[..., Floats] = (
            partial(_flattening, linear=linear) if binary else _bent
        )
        steepest = 1 - _NEAREST_POLE * (1 - self._attenuation)
        self._bend = _best_bend(self._shape, curve, steepest)
        end, held = -np.ones(1), self._bend > steepest - 1e-6
        self.coef = self.at(end)[0]
        self._jacobians = self._differentiate(free=self._bend > 1e-6 and not held)
        # Where the products are flat, their pole is mere noise, and has no effect.
        effect = np.linalg.norm(self.coef - self.at(end, self._attenuation)[0])
        self.held = held and effect > _MATERIAL * np.linalg.norm(self.coef - curve.origin)

    def at(self, levels: Floats, bend: float | None = None) -> Floats:
        """Evaluate the extrapolant, one row a level; `bend` takes the place of the fitted c."""
        known, bend = self.curve.levels, self._bend if bend is None else bend
        grams = np.tensordot(fit_weights(known, levels, 2), self.curve.grams, 1)
        weights = fit_weights(self._shape(known, bend), self._shape(levels, bend), 1)
        return (
            self.curve.origin
            + np.linalg.solve(grams, (weights @ self.curve.products)[..., None])[..., 0]
        )

    def derivatives(self, level: int) -> tuple[Floats, Floats]:
        """See `Polynomial.derivatives`."""
        return 0 * self.inverse, self._jacobians[level] @ self.inverse

    def covariance(self, covs: Floats) -> Floats:
        """Extrapolate a covariance given at each level."""
        # In the linear model, the middle of the sandwich is quadratic in the attenuated slope.
        levels = _bent(np.append(self.curve.levels, -1), self._attenuation)
        weights = fit_weights(levels[:-1], levels[-1:], 2)[0]
        middle = np.tensordot(weights, self.curve.grams @ covs @ self.curve.grams, 1)
        return self.inverse @ middle @ self.inverse

    def _differentiate(self, free: bool) -> Floats:
        """Return the derivative of the value at -1 in the products at each level."""
        levels = np.append(self.curve.levels, -1)
        shape = self._shape(levels, self._bend)
        lines = fit_weights(shape[:-1], shape, 1)
        jacobians = lines[-1][:, None, None] * np.eye(len(self.inverse))
        trend = (lines[1] - lines[0]) @ self.curve.products
        if free and trend.any():
            # Along the trend the pole moves too, which adds a third function to the fit.
            turn = (self._shape(levels, self._bend + 1e-6) - shape) / 1e-6
            basis = np.column_stack([np.ones_like(shape), shape, turn])
            gain = basis[-1] @ np.linalg.pinv(basis[:-1]) - lines[-1]
            jacobians += gain[:, None, None] * np.outer(trend, trend) / (trend @ trend)
        return jacobians


def fit_weights(known: Floats, wanted: Floats, degree: int) -> Floats:
    """Return the matrix that evaluates the least-squares polynomial through values at `known`."""
    return np.vander(wanted, degree + 1) @ np.linalg.pinv(np.vander(known, degree + 1))


def _bent(levels: Floats, bend: Floats | float) -> Floats:
    return levels / (1 + bend * levels)


def _flattening(levels: Floats, bend: Floats | float, linear: float) -> Floats:
    """Return ``1 - sqrt((1 + linear z) / (1 + bend z))``, scaled to a slope of 1 at zero."""
    return 2 * _bent(levels, bend) / (1 + np.sqrt((1 + linear * levels) / (1 + bend * levels)))


def _best_bend(shape: Callable[..., Floats], curve: Refitted, steepest: float) -> float:
    """Find the c, from 0 to `steepest`, at which a shape explains most of the products."""
    values, low, high = curve.products - curve.products.mean(axis=0), 0.0, steepest
    for _ in range(_SEARCHES):
        bends = np.linspace(low, high, _SEARCH_POINTS)
        shapes = shape(curve.levels, bends[:, None])
        shapes -= shapes.mean(axis=1, keepdims=True)
        slopes = shapes @ values / (shapes**2).sum(axis=1, keepdims=True)
        misfit = ((values - shapes[:, :, None] * slopes[:, None]) ** 2).sum(axis=(1, 2))
        best = int(misfit.argmin())
        low, high = bends[max(best - 1, 0)], bends[min(best + 1, _SEARCH_POINTS - 1)]
    return float(bends[best])

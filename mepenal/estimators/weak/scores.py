"""Tests of one slope that hold however weak the instruments are.

Each gives a p-value for each row of some contrasts of a reduced form's two columns.
"""

from functools import cache

import numpy as np

from mepenal.estimators.weak.reduced import Reduced
from mepenal.linalg.arrays import Floats
from mepenal.variance.wald import wald_pvalue


def likelihood_ratio(moments: Floats, noise: Floats, contrasts: Floats) -> Floats:
    """Return the p-values of the conditional likelihood ratio (Moreira 2003; Kleibergen 2005).

    With one instrument this is the test of Anderson and Rubin.
    """
    count, others = len(moments), contrasts[:, ::-1] * [-1, 1]

    def covariance(left: Floats, right: Floats) -> Floats:
        return np.tensordot(left[:, :, None] * right[:, None], noise, ([1, 2], [2, 3]))

    def solved(matrices: Floats, values: Floats) -> Floats:
        ridge = 1e-14 * np.einsum("kkii", noise) * np.eye(count)
        return np.linalg.solve(matrices + ridge, values)

    own, moment = covariance(contrasts, contrasts), (contrasts @ moments.T)[:, :, None]
    weighted = solved(own, moment)
    whole = (moment * weighted).sum(axis=(1, 2))
    if count == 1:
        return wald_pvalue(whole, 1)
    # The first stage's moments, less the part that the null's own moments predict.
    cross = covariance(others, contrasts)
    first = (others @ moments.T)[:, :, None] - cross @ weighted
    left = covariance(others, others) - cross @ solved(own, cross.swapaxes(1, 2))
    rank = np.abs((first * solved(left, first)).sum(axis=(1, 2)))
    score = (first * weighted).sum(axis=(1, 2)) ** 2 / (first * solved(own, first)).sum(axis=(1, 2))
    ratio = (whole - rank + np.sqrt((whole - rank) ** 2 + 4 * score * rank)) / 2 + 1e-100
    # The integral of Andrews, Moreira and Stock (2007).
    from scipy.special import chdtrc

    angles, weights = _quadrature()
    weights = weights * np.cos(angles) ** (count - 2)
    bounds = (rank + ratio)[:, None] / (1 + (rank / ratio)[:, None] * np.sin(angles) ** 2)
    return chdtrc(count, bounds) @ weights / weights.sum()


@cache
def _quadrature() -> tuple[Floats, Floats]:
    nodes, weights = np.polynomial.legendre.leggauss(40)
    return (nodes + 1) * np.pi / 4, weights


def jackknife_products(reduced: Reduced) -> Floats:
    """Return the columns' products through the instruments, less each unit's with itself."""
    (own,) = reduced.over_units(
        lambda shares, spare: [np.einsum("gik,gjk->gij", shares, shares).T @ (1 / spare)]
    )
    return reduced.moments.T @ reduced.moments - own


class JackknifeScore:
    """The score test in which each row or cluster is instrumented by the others alone.

    It holds with any number of instruments (Matsushita and Otsu 2024).
    """

    def __init__(self, reduced: Reduced) -> None:
        total, factor = reduced.moments[:, 1], reduced.factor

        def sums(shares: Floats, spare: Floats) -> list[Floats]:
            own = np.einsum("gik,gk->gi", shares, shares[:, 1])
            scores = shares @ total - own / spare[:, None]
            crosses = np.tensordot(shares, shares[:, 1], (0, 0))
            return [scores.sum(axis=0), scores.T @ scores, own.T @ own, crosses]

        self.score, squares, own, crosses = reduced.over_units(sums)
        self.squares = factor * squares
        self.pairs = factor**2 * (np.einsum("ikl,jlk->ij", crosses, crosses) - own)

    def __call__(self, contrasts: Floats) -> Floats:
        """Return the p-values."""
        squares, pairs = ((contrasts @ m * contrasts).sum(1) for m in (self.squares, self.pairs))
        variance = np.where(squares + pairs > 0, squares + pairs, squares)
        return wald_pvalue((contrasts @ self.score) ** 2 / (variance + 1e-300), 1)

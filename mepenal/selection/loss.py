"""What the path and the selection need to know of a loss."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, largest_eigenvalue, trace_of_ratio
from mepenal.sampling.design import Sampling
from mepenal.selection.basis import Basis
from mepenal.selection.blocks import Terms
from mepenal.solvers import kernel

_TINY = 1e-100


class Shrinkage(NamedTuple):
    """A penalty as the kernel takes it: its code, its shape and each block's weight."""

    code: int
    shape: float
    weights: Floats

    def entry(self, alpha: Any, eigenvalues: Any) -> Floats:
        """Return the score above which each block leaves zero."""
        unit = kernel.entry_score(self.code, self.shape, 1.0, 1.0)
        if self.code != kernel.BRIDGE:
            return alpha * unit * self.weights
        power = 1 / (2 - self.shape)
        return unit * (alpha * self.weights * eigenvalues ** (1 - self.shape)) ** power

    def entry_level(self, scores: Floats, eigenvalues: Any) -> Floats:
        """Invert `entry`: return the level below which each penalised block leaves zero."""
        unit = kernel.entry_score(self.code, self.shape, 1.0, 1.0) or _TINY
        scores = scores / unit
        if self.code == kernel.BRIDGE:
            scores = scores ** (2 - self.shape) / eigenvalues ** (1 - self.shape)
        return scores / np.where(self.weights > 0, self.weights, np.inf)


class Levels(NamedTuple):
    """A stretch of a path to follow.

    Attributes
    ----------
    shrinkage : Shrinkage
        The penalty.
    alphas, tolerances : ndarray
        The levels, and by how much each fit may miss its optimality conditions.
    most_columns : int
        The stretch ends with the first fit that has more.
    rough : bool
        Whether only the supports are wanted, so that blocks far from entering need not be
        checked at every level.
    """

    shrinkage: Shrinkage
    alphas: Floats
    tolerances: Floats
    most_columns: int
    rough: bool

    def part(self, run: slice) -> Levels:
        """Keep some of the levels."""
        return self._replace(alphas=self.alphas[run], tolerances=self.tolerances[run])


class Minima(NamedTuple):
    """Several fits, one a row.

    Attributes
    ----------
    coefs : ndarray
        Their coordinates.
    deviances : ndarray
        Twice the summed loss: the residual sum of squares, or the deviance.
    converged : ndarray
        Whether each met its optimality conditions.
    diverging : ndarray or None
        Marks those with no finite minimum, where that can happen.
    """

    coefs: Floats
    deviances: Floats
    converged: Flags
    diverging: Flags | None = None

    @classmethod
    def stack(cls, parts: Sequence[Minima], width: int) -> Minima:
        """Put several sets of fits one after another."""
        if len(parts) == 1:
            return parts[0]
        parts = [cls(np.empty((0, width)), np.empty(0), np.empty(0, dtype=bool)), *parts]
        coefs, deviances, converged = (np.concatenate([p[i] for p in parts]) for i in range(3))
        if all(part.diverging is None for part in parts):
            return cls(coefs, deviances, converged)
        return cls(coefs, deviances, converged, np.concatenate([p.runs_off for p in parts]))

    def take(self, rows: Ints | slice) -> Minima:
        """Keep some of the fits."""
        diverging = None if self.diverging is None else self.diverging[rows]
        return Minima(self.coefs[rows], self.deviances[rows], self.converged[rows], diverging)

    @property
    def runs_off(self) -> Flags:
        """Marks the fits that have no finite minimum."""
        return np.zeros(len(self.coefs), bool) if self.diverging is None else self.diverging


class VarianceRatios(NamedTuple):
    """The variance of the score in several directions, over the Hessian in each.

    Attributes
    ----------
    average : ndarray
        What it would be if the residuals were unrelated to the direction.
    own : ndarray
        From the residuals alone.
    total : ndarray
        With the first stage's noise, and by cluster if there are clusters.
    """

    average: Floats
    own: Floats
    total: Floats


class Loss:
    """A mean loss over standardised coordinates. A *score* is minus its gradient.

    Attributes
    ----------
    basis : Basis
        The coordinates.
    profiled : bool
        Whether the criterion takes ``n log(deviance / n)``, as the error variance is unknown.
    quadratic : bool
        Whether the Hessian is the same everywhere.
    least_effect : float
        A floor for the design effect.
    bounded : bool
        Whether the loss has a minimum over all the coordinates.
    """

    basis: Basis
    profiled = False
    quadratic = False
    least_effect = 0.0
    bounded = True

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return self.basis.sample.nobs

    @property
    def sampling(self) -> Sampling:
        """The rows' sampling design."""
        return self.basis.sample.sampling

    @cached_property
    def full_fit(self) -> Minima:
        """The unpenalised fit with all the columns."""
        return self.refit(np.ones((1, self.basis.width), dtype=bool))

    @cached_property
    def full_factor(self) -> Floats | None:
        """The upper Cholesky factor of that fit's Hessian, if it has one."""
        return cholesky(self.hessian(np.arange(self.basis.width), self.full_fit.coefs[0]))

    @cached_property
    def design_effect(self) -> float | None:
        """The mean ratio of the score's variance to the Hessian; None without a full fit."""
        fit, width, intercept = self.full_fit, self.basis.width, self.basis.sample.intercept
        if not fit.converged[0]:
            return None
        covariance = self.score_covariance()
        if covariance is None:
            return 1.0
        if (factor := self.full_factor) is None:
            return None
        trace = trace_of_ratio(covariance, factor)
        if intercept:
            trace -= covariance[0, 0] / factor[0, 0] ** 2
        count = width - intercept
        effect = trace / count * self.nobs / self.basis.sample.spare(count)
        if self.profiled:
            effect /= fit.deviances[0] / self.nobs
        # Nothing is left to measure the effect by if the fit is perfect.
        return max(effect, self.least_effect) if effect > 1e-6 or not self.profiled else 1.0

    @property
    def concentrated(self) -> bool:
        """Whether a few rows carry the fit with all the columns, as large counts do."""
        return False

    def check_penalty(self, code: int, label: str) -> None:
        """Refuse a penalty that has no meaning for this loss."""

    def trace(self, levels: Levels, start: Floats) -> Minima:
        """Minimise at each level in turn, each time from the last fit."""
        raise NotImplementedError

    def refit(self, supports: Flags, starts: Floats | None = None) -> Minima:
        """Minimise with no penalty on each row of `supports`; other coordinates are zero."""
        raise NotImplementedError

    def score(self, coef: Floats) -> Floats:
        """Return the score of every coordinate."""
        raise NotImplementedError

    def hessian(self, coordinates: Ints, coef: Floats) -> Floats:
        """Return the second derivatives among some coordinates, which hold all non-zero ones."""
        raise NotImplementedError

    def eigenvalues(self, coef: Floats) -> Floats:
        """Return the largest eigenvalue of each block of the Hessian, or a typical value."""
        return np.ones(len(self.basis.blocks.weights))

    def separating(self, coordinates: Ints, coef: Floats) -> Ints:
        """Return the sample's columns that run off if some coordinates are set free of `coef`."""
        return coordinates[:0]

    def widened(self, support: Flags, coef: Floats) -> Flags | None:
        """Add to the support of a refit the blocks that the path may have overlooked, if any."""
        return None

    def score_covariance(self) -> Floats | None:
        """Return the mean square of the rows' scores at `full_fit`; None if that is the Hessian."""
        return None

    def variance_ratios(
        self, used: Ints, directions: Floats, coefs: Floats
    ) -> VarianceRatios | None:
        """Compare the score's variance along each row of `directions`, at that row of `coefs`.

        One row of `coefs` can serve them all. The rows cover only the coordinates `used`.
        """
        return None


def largest_eigenvalues(hessian: Floats, blocks: Terms) -> Floats:
    """Return the largest eigenvalue of each diagonal block."""
    eigenvalues = hessian.diagonal()[blocks.bounds[:-1]]
    if len(blocks) < len(hessian):
        for block in (blocks.sizes > 1).nonzero()[0]:
            run = slice(*blocks.bounds[block : block + 2])
            eigenvalues[block] = largest_eigenvalue(hessian[run, run])
    return eigenvalues

"""The fits that a criterion compares: those on the path, or the refits of their supports."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.loss import Fits
from mepenal.core.path import Walk


class Candidates:
    """One candidate for each level of a path, computed as the path advances.

    Parameters
    ----------
    walk : Walk
        The path.
    refit : bool
        Whether a candidate is the unpenalised fit on the level's support.
    most_columns : int
        Larger supports are not refitted, and never chosen.

    Attributes
    ----------
    fits : Fits
        The distinct candidates.
    of_level : ndarray
        The one that each level gives.
    sizes : ndarray
        Each level's degrees of freedom, the intercept included.
    """

    def __init__(self, walk: Walk, refit: bool, most_columns: int) -> None:
        self.walk, self.refit, self.most_columns = walk, refit, most_columns
        self.fits, self.of_level, self.sizes = walk.fits, walk.sizes, walk.sizes

    def advance(self, most_columns: int) -> None:
        """Follow the path until a fit has more than this many columns."""
        walk, first = self.walk, len(self.of_level)
        walk.advance(most_columns)
        if len(walk) == first:
            return
        if not self.refit:
            self.fits, self.of_level = walk.fits, np.arange(len(walk))
            self.sizes = np.concatenate([self.sizes, walk.effective_sizes(first)])
            return
        changes = walk.changes(first) & (walk.sizes[first:] <= self.most_columns)
        levels = first + changes.nonzero()[0]
        of_level = len(self.fits.coefs) - 1 + changes.cumsum()
        self.of_level, self.sizes = np.concatenate([self.of_level, of_level]), walk.sizes
        if len(levels):
            refits = walk.loss.refit(walk.supports[levels], walk.fits.coefs[levels])
            self.fits = Fits.stack([self.fits, refits], walk.loss.basis.width) if first else refits

    def finish(self) -> None:
        """Follow the path as far as a candidate can be chosen; under ridge, to its end."""
        walk = self.walk
        self.advance(self.most_columns if walk.shrinkage.shape > 0 else walk.loss.basis.width)

    @property
    def deviances(self) -> Floats:
        """Each level's deviance; NaN if its candidate is too large or did not converge."""
        if not len(self.fits.coefs):
            return np.full(len(self.sizes), np.nan)
        sound = self.fits.converged[self.of_level] & self.walk.fits.converged
        sound &= self.sizes <= self.most_columns
        return np.where(sound, self.fits.deviances[self.of_level], np.nan)

    def best(self, values: Floats) -> int | None:
        """Return the level with the least value; ties go to the sparser, then to the earlier."""
        if not len(values):
            return None
        level = int(np.lexsort((self.sizes, values))[0])
        return None if np.isnan(values[level]) else level

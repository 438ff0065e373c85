"""The path of penalised fits, followed only as far as it is asked for."""

from functools import cached_property

import numpy as np
from scipy.linalg import eigvalsh

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, invert_upper, occupied, squared_norms
from mepenal.selection.dantzig import trace_dantzig
from mepenal.selection.loss import Levels, Loss, Minima, Shrinkage
from mepenal.solvers import kernel

_STEPS = np.arange(100) / 99
_GRID, _WIDE_GRID, _RIDGE_GRID = 1e-3**_STEPS, 0.05**_STEPS, 1e3 * 1e-6**_STEPS
# How closely a fit meets its optimality conditions, relative to the penalty level. The rough
# figure serves where only the support is used.
PRECISE, ROUGH = 1e-8, 1e-3
_FINEST = 1e-11


class PathTracer:
    """A path in progress. Each fit starts from the last, which settles the local minimum.

    Parameters
    ----------
    loss : Loss
        What to minimise.
    shrinkage : Shrinkage
        The penalty.
    alphas : ndarray, optional
        Decreasing levels. The default is 100, from the least that zeroes every penalised block.
    precision : float
        `PRECISE` or `ROUGH`.

    Attributes
    ----------
    null : Minima
        The fit of the free blocks alone.
    fits : Minima
        The penalised fits so far, one for each of the first levels.
    supports : ndarray
        Their coordinates, with the parents of interactions.
    sizes : ndarray
        The number of those.
    finished : bool
        Whether the path can go no further.
    """

    def __init__(
        self,
        loss: Loss,
        shrinkage: Shrinkage,
        alphas: Floats | None = None,
        precision: float = PRECISE,
    ) -> None:
        self.loss, self.shrinkage, self.precision = loss, shrinkage, precision
        self.blocks = loss.basis.blocks
        self.null = loss.refit(self.blocks.free[None])
        self._start = self.null.coefs[0]
        self.alphas, self._top_score = self._default_grid()
        self._top_alpha = self.alphas[0]
        self.fits = self.null.take(slice(0))
        self.supports = self.fits.coefs != 0
        self.sizes = np.zeros(0, dtype=int)
        self.finished = False
        if shrinkage.code == kernel.SEQUENTIAL:
            self.alphas = np.full(len(self.blocks.weights) + 1, np.nan)
        elif alphas is not None:
            self._approach(self.alphas[self.alphas > alphas[0]])
            self.alphas = alphas

    def __len__(self) -> int:
        return len(self.sizes)

    def advance(self, most_columns: int) -> None:
        """Go on until a fit has more than this many columns, or the levels run out."""
        if self.finished or (len(self) and self.sizes[-1] > most_columns):
            return
        fits = self._trace(self.alphas[len(self) :], most_columns)
        supports = self.blocks.supports(fits.coefs)
        sizes = supports.sum(axis=1)
        cut_short = not len(sizes) or sizes[-1] <= most_columns
        if len(self):
            fits = Minima.stack([self.fits, fits], len(self._start))
            supports = np.concatenate([self.supports, supports])
            sizes = np.concatenate([self.sizes, sizes])
        self.fits, self.supports, self.sizes = fits, supports, sizes
        self.finished = cut_short or len(self) == len(self.alphas)
        if len(self):
            self._start = fits.coefs[-1]

    def extend(self) -> bool:
        """Add as many levels again at the same spacing, unless they would be lost in rounding."""
        alphas = self.alphas
        if len(self) < len(alphas) or not alphas[-1] > 1e4 * _FINEST * self._top_alpha:
            return False
        further = alphas[-1] * (alphas[1] / alphas[0]) ** np.arange(1, len(_STEPS))
        self.alphas, self.finished = np.concatenate([alphas, further]), False
        return True

    def truncate(self, count: int) -> None:
        """Forget all but the first levels."""
        self.alphas, self.sizes = self.alphas[:count], self.sizes[:count]
        self.supports = self.supports[:count]
        self.fits, self.finished = self.fits.take(slice(count)), True

    def changes(self, first: int = 0) -> Flags:
        """Mark the fits, from `first` on, whose support differs from the one before."""
        supports = self.supports[max(first - 1, 0) :]
        changed = (supports[1:] != supports[:-1]).any(axis=1)
        return changed if first else np.concatenate([[True], changed])[: len(self)]

    def effective_sizes(self, first: int = 0) -> Floats:
        """Return each fit's degrees of freedom, which the ridge part of a penalty lowers."""
        sizes = self.sizes[first:].astype(float)
        if self.shrinkage.code != kernel.ELASTIC or self.shrinkage.shape == 1:
            return sizes
        if self.shrinkage.shape == 0 and self.loss.quadratic and self.loss.full_factor is not None:
            # The matrices are the same at every level, so one decomposition serves them all.
            used, alphas = occupied(self.supports), self.alphas[first : len(self), None]
            ridge = np.diag(self._column_weights[used])
            shares = eigvalsh(ridge, self.loss.hessian(used, self._start) + ridge)
            return sizes - (alphas * shares / np.maximum(1 + (alphas - 1) * shares, 1e-16)).sum(1)
        for position in range(first, len(self)):
            used = self.supports[position].nonzero()[0]
            ridge = self.alphas[position] * (1 - self.shrinkage.shape) * self._column_weights[used]
            factor = cholesky(self.loss.hessian(used, self.fits.coefs[position]) + np.diag(ridge))
            if factor is not None:
                sizes[position - first] -= squared_norms(invert_upper(factor).T) @ ridge
        return sizes

    def penalty_hessian(self, position: int) -> tuple[Floats, Ints]:
        """Return the penalty's second derivatives on one fit's support, and where it is flat."""
        coef, used = self.fits.coefs[position], self.supports[position].nonzero()[0]
        hessian, flat = np.zeros((len(used), len(used))), np.zeros(len(used), dtype=bool)
        code, shape, weights = self.shrinkage
        norms = self.blocks.norms(coef)
        for block in norms.nonzero()[0].tolist() if code <= kernel.BRIDGE else ():
            own = self.blocks.terms.columns(block)
            level, norm = self.alphas[position] * weights[block], norms[block]
            _, slope, bend = kernel.penalty_at(code, shape, level, norm)
            radial = np.outer(coef[own] / norm, coef[own] / norm)
            first = int(used.searchsorted(own[0]))
            run = slice(first, first + len(own))
            hessian[run, run] = bend * radial + slope / norm * (np.eye(len(own)) - radial)
            flat[run] = slope == 0
        return hessian, used[flat]

    @cached_property
    def _column_weights(self) -> Floats:
        return self.blocks.spread_over(self.shrinkage.weights)

    def _default_grid(self) -> tuple[Floats, float]:
        """Return the usual levels, and the largest score of a penalised block at their start."""
        code, shape, weights = self.shrinkage
        loss, penalised = self.loss, weights > 0
        scores = self.blocks.norms(loss.score(self._start))
        if np.count_nonzero(penalised):
            top_score = max(scores[penalised].max(), 1e-150)
        else:  # The tolerances still need a scale.
            size = np.abs(self._start).max() + (not loss.quadratic)
            top_score = size * loss.eigenvalues(self._start).mean()
        if code == kernel.ELASTIC and shape == 0:
            return loss.eigenvalues(self._start).mean() * _RIDGE_GRID, top_score
        grid, eigenvalues = _WIDE_GRID if loss.basis.width > loss.nobs else _GRID, None
        if code == kernel.BRIDGE:
            grid, eigenvalues = grid ** (2 - shape), loss.eigenvalues(self._start)
        return max(self.shrinkage.entry_level(scores, eigenvalues).max(), 1e-150) * grid, top_score

    def _approach(self, alphas: Floats) -> None:
        """Come down to the user's levels as the default grid does, to reach the same minimum."""
        convex = self.shrinkage.code == kernel.ELASTIC
        if len(alphas) and self.shrinkage.code <= kernel.BRIDGE:
            fits = self._trace(alphas[:: 10 if convex else 1], self.loss.basis.width)
            self._start = fits.coefs[-1] if len(fits.coefs) else self._start

    def _trace(self, alphas: Floats, most_columns: int) -> Minima:
        if self.shrinkage.code == kernel.SEQUENTIAL:
            start = self._start if len(self) else None
            return trace_sequential(self.loss, self.shrinkage, alphas, start, most_columns)
        if self.shrinkage.code == kernel.DANTZIG:
            return trace_dantzig(self.loss, self.shrinkage, alphas, most_columns)
        relative = np.minimum(alphas / self._top_alpha, 1.0) * self.precision
        tolerances = self._top_score * (relative + _FINEST)
        levels = Levels(self.shrinkage, alphas, tolerances, most_columns, self.precision == ROUGH)
        return self.loss.trace(levels, self._start)


def trace_sequential(
    loss: Loss, shrinkage: Shrinkage, alphas: Floats, start: Floats | None, most_columns: int
) -> Minima:
    """Take steps from `start`, or from the free blocks, until one has more than `most_columns`.

    Each fit's entry in `alphas` is overwritten by the lasso level at which the next term enters.
    """
    blocks = loss.basis.blocks
    penalised = shrinkage.weights > 0
    weights = np.where(penalised, shrinkage.weights, 1.0)

    def next_step(coef: Floats) -> tuple[float, Floats]:
        scores = blocks.norms(loss.score(coef)) / weights
        scores[~penalised | (blocks.norms(coef) > 0)] = 0.0
        best = int(scores.argmax())
        coef = coef.copy()
        coef[blocks.terms.columns(best)] = 1.0
        return scores[best], blocks.supports(coef)

    level, support = (1.0, blocks.free) if start is None else next_step(start)
    steps: list[Minima] = []
    while level > 0 and len(steps) < len(alphas):
        size = support.sum()
        steps.append(loss.refit(support[None]))
        level, support = next_step(steps[-1].coefs[0])
        alphas[len(steps) - 1] = level
        if size > most_columns:
            break
    return Minima.stack(steps, loss.basis.width)


class Candidates:
    """One candidate for each level of a path, computed as the path advances.

    Parameters
    ----------
    tracer : PathTracer
        The path.
    refit : bool
        Whether a candidate is the unpenalised fit on the level's support.
    most_columns : int
        Larger supports are not refitted, and never chosen.

    Attributes
    ----------
    fits : Minima
        The distinct candidates.
    of_level : ndarray
        The one that each level gives.
    sizes : ndarray
        Each level's degrees of freedom, the intercept included.
    """

    def __init__(self, tracer: PathTracer, refit: bool, most_columns: int) -> None:
        self.tracer, self.refit, self.most_columns = tracer, refit, most_columns
        self.fits, self.of_level, self.sizes = tracer.fits, tracer.sizes, tracer.sizes

    def advance(self, most_columns: int) -> None:
        """Follow the path until a fit has more than this many columns."""
        tracer, first = self.tracer, len(self.of_level)
        tracer.advance(most_columns)
        if len(tracer) == first:
            return
        if not self.refit:
            self.fits, self.of_level = tracer.fits, np.arange(len(tracer))
            self.sizes = np.concatenate([self.sizes, tracer.effective_sizes(first)])
            return
        changes = tracer.changes(first) & (tracer.sizes[first:] <= self.most_columns)
        levels = first + changes.nonzero()[0]
        of_level = len(self.fits.coefs) - 1 + changes.cumsum()
        self.of_level, self.sizes = np.concatenate([self.of_level, of_level]), tracer.sizes
        if len(levels):
            refits = tracer.loss.refit(tracer.supports[levels], tracer.fits.coefs[levels])
            self.fits = (
                Minima.stack([self.fits, refits], tracer.loss.basis.width) if first else refits
            )

    def finish(self) -> None:
        """Follow the path as far as a candidate can be chosen; under ridge, to its end."""
        tracer = self.tracer
        self.advance(self.most_columns if tracer.shrinkage.shape > 0 else tracer.loss.basis.width)

    @property
    def deviances(self) -> Floats:
        """Each level's deviance; NaN if its candidate is too large or did not converge."""
        if not len(self.fits.coefs):
            return np.full(len(self.sizes), np.nan)
        sound = self.fits.converged[self.of_level] & self.tracer.fits.converged
        sound &= self.sizes <= self.most_columns
        return np.where(sound, self.fits.deviances[self.of_level], np.nan)

    def best(self, values: Floats) -> int | None:
        """Return the level with the least value; ties go to the sparser, then to the earlier."""
        if not len(values):
            return None
        level = int(np.lexsort((self.sizes, values))[0])
        return None if np.isnan(values[level]) else level

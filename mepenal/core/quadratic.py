"""A quadratic loss, and its path."""

from __future__ import annotations

import numpy as np

from mepenal.core import kernel
from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.gram import Gram
from mepenal.core.linalg import cholesky, cholesky_solve, occupied
from mepenal.core.loss import Fits, Loss, Shrinkage
from mepenal.core.sweep import sweep_fits

# A smaller pivot marks a column that nearly repeats others, which sweeping passes over.
_DISTINCT = 1e-5
# Among many columns, the path runs on three for each that may enter, and looks this far ahead.
_LOOK_AHEAD = 80


class Quadratic(Loss):
    """The loss ``(b'Gb - 2 linear'b + total) / 2`` over the coordinates of a basis."""

    quadratic = True

    def __init__(self, basis: Basis, gram: Gram, linear: Floats, total: float) -> None:
        self.basis, self.gram, self.linear, self.total = basis, gram, linear, total
        self._last_score = (np.zeros(len(linear)), linear)

    def trace(
        self,
        shrinkage: Shrinkage,
        alphas: Floats,
        tolerances: Floats,
        start: Floats,
        most_columns: int,
    ) -> Fits:
        if self.gram.matrix is None:
            return self._trace_screened(shrinkage, alphas, tolerances, start, most_columns)
        bounds = self.basis.blocks.terms.bounds
        problem = (self.gram.matrix, self.linear, bounds, shrinkage.weights, self.gram.steepness)
        return self._follow(problem, shrinkage, alphas, tolerances, start, most_columns)

    def _follow(
        self,
        problem: tuple[Floats, ...],
        shrinkage: Shrinkage,
        alphas: Floats,
        tolerances: Floats,
        start: Floats,
        most_columns: int,
    ) -> Fits:
        count, done, stopped = len(alphas), 0, False
        coefs, gains, converged = (
            np.empty((count, len(start))),
            np.empty(count),
            np.empty(count, bool),
        )
        while done < count and not stopped:
            levels = (alphas[done:], tolerances[done:], most_columns, start)
            out = (coefs[done:], gains[done:], converged[done:])
            solved, stopped = kernel.follow(*problem, *shrinkage[:2], *levels, *out)
            done += solved
            start, stopped = coefs[done - 1], stopped or not converged[done - 1]
        return Fits(coefs[:done], self.deviances(self.total - gains[:done]), converged[:done])

    def _trace_screened(
        self,
        shrinkage: Shrinkage,
        alphas: Floats,
        tolerances: Floats,
        start: Floats,
        most_columns: int,
    ) -> Fits:
        """Follow a stretch of the path on the likeliest blocks, then check it against them all."""
        blocks, gram, weights = self.basis.blocks, self.gram, shrinkage.weights
        scale = 1 / np.maximum(shrinkage.entry(1.0, gram.steepness), 1e-100)
        scores, parts, done = blocks.norms(self.score(start)), [], 0
        likely = np.zeros(len(weights), dtype=bool)
        while done < len(alphas):
            likely |= (blocks.norms(start) > 0) | (weights == 0)
            count = min(3 * min(most_columns + 1, int(likely.sum()) + _LOOK_AHEAD), len(likely))
            best = np.argpartition(scores * scale, -count)[-count:]
            likely[best], least = True, best[0]
            # Below the level at which the least likely would enter, a check would mostly fail.
            entries = shrinkage._replace(weights=weights[least]).entry(alphas[done:], 1.0)
            stretch = slice(done, done + max(int((entries > 0.9 * scores[least]).sum()), 1))
            used, bounds = (
                blocks.spread_over(likely).nonzero()[0],
                np.append(0, blocks.terms.sizes[likely].cumsum()),
            )
            problem = (
                gram.block(used),
                self.linear[used],
                bounds,
                weights[likely],
                gram.steepness[likely],
            )
            fits = self._follow(
                problem, shrinkage, alphas[stretch], tolerances[stretch], start[used], most_columns
            )
            coefs = np.zeros((len(fits.coefs), len(start)))
            coefs[:, used] = fits.coefs
            stretch = slice(done, done + len(coefs))
            all_scores = self.linear - gram.times(coefs)
            norms = blocks.norms(all_scores)
            missed = norms > shrinkage.entry((alphas + tolerances)[stretch, None], gram.steepness)
            missed[:, likely] = missed[~fits.converged] = False
            sound = int(np.append(missed.any(axis=1), True).argmax())
            scores = norms[max(sound - 1, 0) :].max(axis=0)
            if not sound:
                likely |= missed[0]
                continue
            parts.append(Fits(coefs[:sound], fits.deviances[:sound], fits.converged[:sound]))
            done, start, likely[:] = done + sound, coefs[sound - 1], False
            self._last_score = (start, all_scores[sound - 1])
            if np.count_nonzero(start) > most_columns or not fits.converged[sound - 1]:
                break
        return Fits.stack(parts, len(start))

    def refit(self, supports: Flags, starts: Floats | None = None) -> Fits:
        coefs, factor = np.zeros(supports.shape), None
        used = occupied(supports)
        block, linear = self.gram.block(used), self.linear[used]
        if len(coefs) == 1 and len(used):
            factor = cholesky(block)
        if factor is not None and factor.diagonal().min() > _DISTINCT:
            coefs[0, used] = cholesky_solve(factor, linear)
            squares = self.total - coefs @ self.linear
        else:
            size = len(used)
            products = np.empty((size + 1, size + 1))
            products[:size, :size], products[size, :size], products[size, size] = (
                block,
                linear,
                self.total,
            )
            swept, residuals = sweep_fits(products, supports.take(used, axis=1))
            coefs[:, used], squares = swept[:, 0], residuals[:, 0, 0]
        return Fits(coefs, self.deviances(squares), np.isfinite(squares))

    def deviances(self, squares: Floats) -> Floats:
        """Convert twice the mean loss to a deviance."""
        return self.nobs * squares

    def score(self, coef: Floats) -> Floats:
        if self.gram.matrix is not None:
            return self.linear - coef @ self.gram.matrix
        if not np.array_equal(coef, self._last_score[0]):
            self._last_score = (coef.copy(), self.linear - self.gram.times(coef[None])[0])
        return self._last_score[1]

    def curvature(self, coordinates: Ints, coef: Floats) -> Floats:
        return self.gram.block(coordinates)

    def steepness(self, coef: Floats) -> Floats:
        return self.gram.steepness

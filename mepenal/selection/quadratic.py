"""A quadratic loss, its Hessian and its path."""

from functools import cached_property

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, cholesky_solve, occupied
from mepenal.linalg.products import thin_product
from mepenal.linalg.sweep import sweep_fits
from mepenal.selection.basis import Basis
from mepenal.selection.loss import Levels, Loss, Minima, largest_eigenvalues
from mepenal.solvers import kernel


class Gram:
    """A symmetric matrix over the coordinates of a basis.

    Attributes
    ----------
    matrix : ndarray or None
        All of it, if it is held.
    eigenvalues : ndarray
        The largest eigenvalue of each diagonal block.
    """

    def __init__(self, matrix: Floats | None, eigenvalues: Floats) -> None:
        self.matrix, self.eigenvalues = matrix, eigenvalues

    @staticmethod
    def whole(matrix: Floats, basis: Basis) -> Gram:
        """Hold a matrix."""
        return Gram(np.ascontiguousarray(matrix), largest_eigenvalues(matrix, basis.blocks.terms))

    @staticmethod
    def of(basis: Basis) -> Gram:
        """Return the mean products of a basis's columns."""
        if basis.width > len(basis.sample.root):
            return _WideGram(basis)
        matrix = basis.products()
        if basis.covers is not None:
            return Gram.whole(matrix, basis)
        return Gram(matrix, np.ones(len(basis.blocks.weights)))  # Each block is orthonormal.

    def block(self, coordinates: Ints) -> Floats:
        """Return the square part for some coordinates."""
        assert self.matrix is not None
        return self.matrix.take(coordinates, axis=0).take(coordinates, axis=1)

    def times(self, coefs: Floats) -> Floats:
        """Multiply some rows of coordinates, which are mostly zero, by the matrix."""
        return coefs @ self.matrix


class _WideGram(Gram):
    """The products of more columns than rows, taken from the rows as they are needed."""

    def __init__(self, basis: Basis) -> None:
        super().__init__(None, np.ones(len(basis.blocks.weights)))
        self.basis = basis

    def block(self, coordinates: Ints) -> Floats:
        values = self.basis.root_rows(coordinates)
        return values.T @ values

    def times(self, coefs: Floats) -> Floats:
        used, basis = occupied(coefs), self.basis
        if not (used >= basis.sample.intercept).any():
            return coefs  # The intercept is orthogonal to the other columns.
        values = basis.root_rows(used).T
        if len(used) < len(coefs):
            return coefs[:, used] @ basis.standardize(thin_product(values, basis.sample.root))
        return basis.standardize(thin_product(coefs[:, used] @ values, basis.sample.root))


# A smaller pivot marks a column that nearly repeats others, which sweeping passes over.
_DISTINCT = 1e-5
# Among many columns, the path runs on three for each that may enter, and looks this far ahead.
_LOOK_AHEAD = 30
# Past this many columns, sweeping them in takes as long as this many factorisations.
_LARGE, _FACTORS_A_SWEEP = 200, 15


class Quadratic(Loss):
    """The loss ``(b'Gb - 2 linear'b + total) / 2`` over the coordinates of a basis."""

    quadratic = True

    def __init__(self, basis: Basis, gram: Gram, linear: Floats, total: float) -> None:
        self.basis, self.gram, self.linear, self.total = basis, gram, linear, total
        self._last_score = (np.zeros(len(linear)), linear)

    def trace(self, levels: Levels, start: Floats) -> Minima:
        if self.gram.matrix is None:
            return self._trace_screened(levels, start)
        bounds, weights = self.basis.blocks.terms.bounds, levels.shrinkage.weights
        problem = (self.gram.matrix, self.linear, bounds, weights, self.gram.eigenvalues)
        return self._follow(problem, levels, start)

    def _follow(self, problem: kernel.QuadraticParts, levels: Levels, start: Floats) -> Minima:
        (code, shape, _), alphas, tolerances, most_columns, _ = levels
        rest = alphas, tolerances, most_columns, start
        coefs, gains, converged = kernel.follow(problem, code, shape, *rest)
        return Minima(coefs, self.deviances(self.total - gains), converged)

    def _follow_among(self, likely: Flags, levels: Levels, start: Floats) -> Minima:
        """Follow the path as if there were only some of the blocks."""
        blocks, gram = self.basis.blocks, self.gram
        used = blocks.spread_over(likely).nonzero()[0]
        bounds = np.append(0, blocks.terms.sizes[likely].cumsum())
        by_block = (levels.shrinkage.weights[likely], gram.eigenvalues[likely])
        fits = self._follow(
            (gram.block(used), self.linear[used], bounds, *by_block), levels, start[used]
        )
        coefs = np.zeros((len(fits.coefs), len(start)))
        coefs[:, used] = fits.coefs
        return fits._replace(coefs=coefs)

    def _trace_screened(self, levels: Levels, start: Floats) -> Minima:
        """Follow a stretch of the path on the likeliest blocks, then check it against them all."""
        blocks, eigenvalues, shrinkage = self.basis.blocks, self.gram.eigenvalues, levels.shrinkage
        scale = 1 / np.maximum(shrinkage.entry(1.0, eigenvalues), 1e-100)
        scores, parts = blocks.norms(self.score(start)), []
        checked = slice(-1 if levels.rough else 0, None)
        likely = np.zeros(len(scale), dtype=bool)
        while len(levels.alphas):
            likely |= (blocks.norms(start) > 0) | (shrinkage.weights == 0)
            count = 3 * min(levels.most_columns + 1, int(likely.sum()) + _LOOK_AHEAD)
            best = np.argpartition(scores * scale, -min(count, len(scale)))[-count:]
            likely[best], least = True, best[0]
            # Below the level at which the least likely would enter, a check would mostly fail.
            entries = shrinkage._replace(weights=shrinkage.weights[least]).entry(levels.alphas, 1.0)
            stretch = max(int((entries > 0.9 * scores[least]).sum()), 1)
            fits = self._follow_among(likely, levels.part(slice(stretch)), start)
            reached = levels.part(slice(len(fits.coefs))).part(checked)
            all_scores = self.linear - self.gram.times(fits.coefs[checked])
            norms = blocks.norms(all_scores)
            missed = norms > shrinkage.entry(
                (reached.alphas + reached.tolerances)[:, None], eigenvalues
            )
            missed[:, likely] = missed[~fits.converged[checked]] = False
            sound = int(np.append(missed.any(axis=1), True).argmax())
            scores = norms[max(sound - 1, 0) :].max(axis=0)
            if not sound:
                likely |= missed[0]
                continue
            parts.append(fits.take(slice(len(fits.coefs) - len(missed) + sound)))
            levels, start = levels.part(slice(len(parts[-1].coefs), None)), parts[-1].coefs[-1]
            self._last_score, likely[:] = (start, all_scores[sound - 1]), False
            if np.count_nonzero(start) > levels.most_columns or not parts[-1].converged[-1]:
                break
        return Minima.stack(parts, len(start))

    def refit(self, supports: Flags, starts: Floats | None = None) -> Minima:
        if self.gram.matrix is not None:
            coefs, squares = self._sweep(self.gram.matrix, self.linear, supports)
        else:
            used, coefs = occupied(supports), np.zeros(supports.shape)
            gram, linear = self.gram.block(used), self.linear[used]
            coefs[:, used], squares = self._sweep(gram, linear, supports[:, used])
        return Minima(coefs, self.deviances(squares), np.isfinite(squares))

    def _sweep(self, gram: Floats, linear: Floats, supports: Flags) -> tuple[Floats, Floats]:
        if len(gram) > _LARGE and (sizes := supports.sum(axis=1)).max(initial=0) > _LARGE:
            few = ((sizes / sizes.max()) ** 3).sum() < _FACTORS_A_SWEEP
            if few and (coefs := _by_factors(gram, linear, supports)) is not None:
                return coefs, self.total - coefs @ linear
        coefs, residuals = sweep_fits(gram, linear[None], np.array([[self.total]]), supports)
        return coefs[:, 0], residuals[:, 0, 0]

    @cached_property
    def full_factor(self) -> Floats | None:
        matrix = self.gram.matrix
        return cholesky(self.gram.block(np.arange(self.basis.width)) if matrix is None else matrix)

    @cached_property
    def full_fit(self) -> Minima:
        factor = None if self.gram.matrix is None else self.full_factor
        if factor is None or factor.diagonal().min() < _DISTINCT:
            return super().full_fit
        coefs = cholesky_solve(factor, self.linear)[None]
        return Minima(coefs, self.deviances(self.total - coefs @ self.linear), np.array([True]))

    def deviances(self, squares: Floats) -> Floats:
        """Convert twice the mean loss to a deviance."""
        return self.nobs * squares

    def score(self, coef: Floats) -> Floats:
        if self.gram.matrix is not None:
            return self.linear - coef @ self.gram.matrix
        if not np.array_equal(coef, self._last_score[0]):
            self._last_score = (coef.copy(), self.linear - self.gram.times(coef[None])[0])
        return self._last_score[1]

    def hessian(self, coordinates: Ints, coef: Floats) -> Floats:
        return self.gram.block(coordinates)

    def eigenvalues(self, coef: Floats) -> Floats:
        return self.gram.eigenvalues


def _by_factors(gram: Floats, linear: Floats, supports: Flags) -> Floats | None:
    """Fit each support by itself; None if a column nearly repeats others."""
    coefs = np.zeros(supports.shape)
    for coef, support in zip(coefs, supports, strict=True):
        factor = cholesky(gram[support][:, support])
        if factor is None or factor.diagonal().min(initial=1.0) < _DISTINCT:
            return None
        coef[support] = cholesky_solve(factor, linear[support])
    return coefs

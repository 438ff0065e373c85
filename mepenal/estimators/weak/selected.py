"""A test of one slope that selects its instruments afresh under each null hypothesis."""

import numpy as np

from mepenal.estimators.weak.reduced import Reduced
from mepenal.least_squares.rows import Tile
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import occupied, squared_norms
from mepenal.linalg.matrix import combined, laid_out
from mepenal.sampling.meat import Meat
from mepenal.variance.wald import wald_pvalue

_MOST_STEPS = 10
# The share of the level that goes to the tests of single instruments.
_SINGLE_SHARE = 0.1


class SelectedScore:
    """The score test, with instruments chosen for what the null's residual leaves of x.

    That part is unrelated to the residual, so a lucky choice cannot bias the test. Far from the
    truth the part holds no signal, and such values are ruled out by testing each instrument alone.

    Parameters
    ----------
    reduced : Reduced
        Of the outcome and one mismeasured column. Its own instruments are not used.
    instruments : ndarray
        The sample's columns to choose from, which may outnumber the rows.
    """

    def __init__(self, reduced: Reduced, instruments: Ints) -> None:
        self.reduced, sample, stage = reduced, reduced.sample, reduced.stage
        (projection,), n_exact = stage.projections, len(stage.exact)
        span, values = projection.basis[:, :n_exact], sample.root[:, instruments]
        coordinates = span.T @ values
        values = values - span @ coordinates
        spread = np.sqrt(squared_norms(values))
        usable = spread > 1e-7 * sample.spread[instruments]
        self.instruments, self.spread = instruments[usable], spread[usable]
        self.values = values[:, usable] / self.spread
        self.on_exact = projection.upper[:n_exact, :n_exact] @ coordinates[:, usable]
        self.moments = self.values.T @ sample.values(reduced.swept)
        self.noise = self._single_noise()

    def __call__(self, contrasts: Floats) -> Floats:
        """Return the p-values."""
        return self.search(contrasts)[0]

    def search(self, contrasts: Floats) -> tuple[Floats, Floats, Floats]:
        """Return, for each contrast, its p-value, its instruments' R-squared and coefficients."""
        reduced, sample = self.reduced, self.reduced.sample
        coefs, explained = self._forward(contrasts[:, ::-1] * [-1, 1] @ self.moments.T)
        fits = np.zeros((sample.width, len(coefs)))
        fits[self.instruments] = (coefs / self.spread).T
        fits[reduced.stage.exact] = -self.on_exact @ fits[self.instruments]
        noise = sample.meat([fits, reduced.swept @ contrasts.T], diagonal=True)
        moments, first, second = contrasts @ self.moments.T, *contrasts.T
        score = (coefs * moments).sum(axis=1) ** 2 / (noise + 1e-300)
        weights = np.column_stack([first**2, second**2, 2 * first * second])
        single = (moments**2 / (np.abs(weights @ self.noise) + 1e-300)).max(axis=1)
        score, single = wald_pvalue(np.array([score, single]) * sample.nobs**2 / reduced.factor, 1)
        pvalues = np.minimum(score, single * len(self.spread) / _SINGLE_SHARE)
        return pvalues, explained, coefs / self.spread

    def _forward(self, products: Floats) -> tuple[Floats, Floats]:
        """Select by forward steps and EBIC, for variables of unit spread with these products."""
        from scipy.special import gammaln

        (size, count), nobs = products.shape, self.reduced.sample.room
        steps = max(min(_MOST_STEPS, count, (nobs - len(self.on_exact)) // 2), 1)
        each, lengths = np.arange(size), np.ones((size, count))
        factors, gains = np.zeros((size, steps, count)), np.zeros((size, steps))
        picks = np.zeros((size, steps), dtype=int)
        for step in range(steps):
            merits = np.where(lengths > 1e-8, products**2 / np.maximum(lengths, 1e-8), -1.0)
            picks[:, step] = pick = merits.argmax(axis=1)
            distinct, place = np.unique(pick, return_inverse=True)
            row = (self.values[:, distinct].T @ self.values)[place]
            row -= (factors[each, :step, pick][:, None] @ factors[:, :step])[:, 0]
            length = np.sqrt(np.where(merits[each, pick] < 0, np.inf, lengths[each, pick]))
            factors[:, step], gains[:, step] = row / length[:, None], products[each, pick] / length
            products = products - factors[:, step] * gains[:, [step]]
            lengths -= factors[:, step] ** 2
        explained, sizes = (gains**2).cumsum(axis=1), np.arange(1, steps + 1)
        cost = sizes * np.log(nobs) - 2 * (gammaln(sizes + 1) + gammaln(count - sizes + 1))
        last = (nobs * np.log(np.maximum(1 - explained, 1e-14)) + cost).argmin(axis=1)
        upper = np.triu(np.take_along_axis(factors, picks[:, None], axis=2)) + 1e-30 * np.eye(steps)
        found = np.linalg.solve(upper, (gains * (sizes <= last[:, None] + 1))[:, :, None])
        coefs = np.zeros((size, count))
        np.add.at(coefs, (each[:, None], picks), found[:, :, 0])
        return coefs, explained[each, last]

    def _single_noise(self) -> Floats:
        """Return the variances of each instrument's two summed products, and their covariance."""
        sample, exact = self.reduced.sample, self.reduced.stage.exact
        used = np.union1d(occupied(self.reduced.swept.T), np.append(exact, self.instruments))
        swept, on_exact = self.reduced.swept[used] @ [[1, 0, 1], [0, 1, 1]], self.on_exact
        exact, instruments = used.searchsorted(exact), used.searchsorted(self.instruments)

        def meat(tile: Tile) -> Meat:
            values = laid_out(tile.values)
            own = values[:, instruments] - values[:, exact] @ on_exact
            scores = np.hstack([own * column[:, None] for column in combined(values, swept).T])
            return Meat(scores, tile.weights, tile.groups, diagonal=True)

        squares = sample.sampling.total(sample.rows.reduce(meat, used, sample.shift[used]))
        first, second, both = squares.reshape(3, -1) / self.spread**2
        return np.array([first, second, (both - first - second) / 2])

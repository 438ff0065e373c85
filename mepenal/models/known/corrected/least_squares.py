"""Corrected least squares (Fuller 1987; Liang and Li 2009), with its penalised path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.crossvalidation import Fold
from mepenal.core.estimate import Estimate, Note
from mepenal.core.gram import Gram
from mepenal.core.least_squares import LeastSquares
from mepenal.core.linalg import cholesky, cholesky_solve, squared_norms
from mepenal.core.linear_scores import residual_combinations
from mepenal.core.loss import Fits, Levels, VarianceRatios
from mepenal.core.rows import weights_of
from mepenal.core.sandwich import Meat
from mepenal.core.selection import Selection, has_many_columns, select
from mepenal.criteria import EBIC
from mepenal.design.design import Design
from mepenal.exceptions import IdentificationError
from mepenal.models.covariance import TOO_DENSE, covariance
from mepenal.models.known.corrected.error_sums import ErrorSums
from mepenal.models.known.freedom import FEW_LOST, scaled, share_left, size_left
from mepenal.models.known.problem import NO_VARIANCE
from mepenal.models.known.size import ErrorSize
from mepenal.models.linear import held_out_fold
from mepenal.models.regression import Regression

# Where the loss is unbounded, a candidate must keep this share of its variance in every direction.
_LEAST_RELIABILITY = 0.05
# So many of the terms that the path left out get a second chance.
_WIDENING = 5


class _CorrectedGram(Gram):
    """The products of many columns, less the error's part, computed as they are needed."""

    def __init__(self, plain: Gram, basis: Basis, sums: ErrorSums) -> None:
        super().__init__(None, plain.steepness)
        self.plain, self.basis, self.sums = plain, basis, sums

    def block(self, coordinates: Ints) -> Floats:
        noise = self._noise(self.basis.units(coordinates))
        return self.plain.block(coordinates) - noise[:, coordinates]

    def times(self, coefs: Floats) -> Floats:
        return self.plain.times(coefs) - self._noise(coefs)

    def _noise(self, coefs: Floats) -> Floats:
        return self.basis.standardize(self.sums.products(self.basis.params(coefs)))


class CorrectedSquares(LeastSquares):
    """Half the mean squared residual, less half the mean of ``b'Db``.

    That can be negative, so the deviance has a constant added, which makes it the plain residual
    sum of squares at the minimum. Among many columns there is no minimum. The path then follows
    the local one (Loh and Wainwright 2012), for as long as the loss is convex on its support.

    The error is what the `fitted` columns leave; by default, those that are never penalised.
    """

    def __init__(self, regression: Regression, size: ErrorSize, fitted: Ints | None = None) -> None:
        basis = regression.basis()
        super().__init__(basis, regression.outcome)
        self.fitted = basis.blocks.columns[basis.blocks.free] if fitted is None else fitted
        self.sums = _left(regression, size, self.fitted)
        self._plain = self.gram
        self._by_term, factor = regression.options.refit, None
        self._searching = self._by_term and regression.options.alphas is None
        self._exhausted_at = np.inf
        self.gram = _CorrectedGram(self._plain, basis, self.sums)
        if not has_many_columns(basis):
            matrix = self.gram.block(np.arange(basis.width))
            self.gram, factor = Gram.whole((matrix + matrix.T) / 2, basis), cholesky(matrix)
        self.bounded = factor is not None
        if factor is None:
            self.total *= 2
        else:
            coef = cholesky_solve(factor, self.linear)
            self.total += coef @ (self._plain.times(coef) - self.gram.times(coef))

    @cached_property
    def design_effect(self) -> float | None:
        # The error's noise falls mostly on a few terms, so each is judged by its own variance.
        return None if self._by_term else super().design_effect

    def trace(self, levels: Levels, start: Floats) -> Fits:
        fits = super().trace(levels, start)
        if self.bounded:
            return fits
        checked = np.zeros(len(start), dtype=bool)
        for level, support in enumerate(self.basis.blocks.supports(fits.coefs)):
            grown = (support > checked).any()
            if not fits.converged[level] or (grown and not self._convex(support)):
                return fits.take(slice(level))
            if grown and self._overfitted(support):
                return fits.take(slice(level + 1))
            checked = support
        return fits

    def refit(self, supports: Flags, starts: Floats | None = None) -> Fits:
        fits = super().refit(supports, starts)
        if self.bounded or self._convex(np.asarray(supports.any(axis=0))):
            return fits
        return fits._replace(converged=np.array([self._convex(support) for support in supports]))

    def widened(self, support: Flags, coef: Floats) -> Flags | None:
        # The path admits a term by its score alone, and soon ends. A term that is correlated with
        # the chosen ones can matter much and still score low, so here each is judged given them.
        if self.bounded:
            return None
        blocks, used = self.basis.blocks, support.nonzero()[0]
        cross = self.gram.times(self.basis.units(used))
        explained = (np.linalg.lstsq(cross[:, used], cross, rcond=None)[0] * cross).sum(axis=0)
        scores = (self.linear - coef[used] @ cross) * ~support
        scores /= np.sqrt(np.maximum(1 - explained, _LEAST_RELIABILITY))
        ranks = np.argsort(blocks.norms(scores) / np.maximum(blocks.weights, 1e-100))
        added = blocks.spread_over(np.isin(np.arange(len(ranks)), ranks[-_WIDENING:]))
        return blocks.supports(1.0 * (support | added))

    def score_covariance(self, coef: Floats) -> Floats:
        directions = self.basis.params(np.eye(self.basis.width))
        return self.sums.meat(directions, self.basis.params(coef[None])).total() / self.nobs

    def variance_ratios(self, used: Ints, directions: Floats, coefs: Floats) -> VarianceRatios:
        sample, to_params = self.basis.sample, self.basis.params(self.basis.units(used))
        along, params = directions @ to_params, coefs @ to_params
        curvatures = (directions @ self.gram.block(used) * directions).sum(axis=1)
        total = self.sums.meat(along, params, diagonal=True).total() / self.nobs / curvatures
        residuals = sample.values(residual_combinations(self.basis, self.outcome, params.T))
        usual = squared_norms(residuals) * squared_norms(sample.values(along.T)) / curvatures
        return VarianceRatios(usual, usual, total if self.n_groups else np.maximum(total, usual))

    def _overfitted(self, support: Flags) -> bool:
        """Whether the search is well past the first refit whose corrected loss is negative.

        The slopes then swell with each term, which would blur the ranking of the real ones.
        """
        if self._searching and self._exhausted_at == np.inf:
            deviance = super().refit(support[None]).deviances[0]
            if deviance < self.nobs * self.total / 2:
                self._exhausted_at = support.sum()
        return bool(support.sum() > 1.5 * self._exhausted_at + 2)

    def _convex(self, support: Flags) -> bool:
        used = support.nonzero()[0]
        if len(used) >= self.nobs:
            return False
        margin = self.gram.block(used) - _LEAST_RELIABILITY * self._plain.block(used)
        # The small ridge admits a duplicated exact column.
        return cholesky(margin + 1e-10 * np.eye(len(used))) is not None


def least_squares_estimate(
    regression: Regression, size: ErrorSize, measure: Callable[[Design], ErrorSize]
) -> Estimate:
    """Select terms by the corrected loss, and fit them; `measure` sizes the error in a fold."""
    options, sample, selection = regression.options, regression.sample, None
    if options.penalty is not None:
        if not options.penalty.selects and len(regression.regressors) > sample.nobs:
            raise IdentificationError(f"{NO_VARIANCE} Or use a penalty that selects.")
        loss = CorrectedSquares(regression, size)
        if not (options.refit and loss.bounded) and not has_many_columns(loss.basis):
            # A penalised fit must end at the full one, and fixed effects may only seem to leave
            # no variance. So correct for the error that all the columns leave.
            beside_all = CorrectedSquares(regression, size, regression.regressors)
            loss = beside_all if beside_all.bounded else loss
        selection = _select(loss, size, measure)
        change = abs(len(selection.columns) - len(loss.fitted)) / sample.nobs
        if not options.refit and options.penalty.selects and change > FEW_LOST:
            loss = CorrectedSquares(regression, size, selection.columns)
            selection = _select(loss, size, measure)
    return _report(regression, size, selection)


def _left(regression: Regression, size: ErrorSize, columns: Ints) -> ErrorSums:
    """Return the sums of the error that a fit of some columns leaves."""
    sums = ErrorSums(regression, size_left(regression, size, columns))
    columns = regression.independent(columns)
    mismeasured, nobs = len(columns) - len(regression.exact(columns)), regression.sample.nobs
    if mismeasured < 2 or len(columns) >= nobs:
        return sums
    basis = Basis.orthonormal(regression.sample, columns)
    attenuation = basis.standardize(sums.products(basis.params(np.eye(len(columns)))))
    return replace(sums, size=scaled(sums.size, share_left(attenuation, mismeasured, nobs)))


def _select(
    loss: CorrectedSquares, size: ErrorSize, measure: Callable[[Design], ErrorSize]
) -> Selection:
    regression, options = loss.sums.regression, loss.sums.regression.options
    if not loss.bounded and options.criterion is None:  # The columns are too many for the rows.
        options = replace(options, criterion=EBIC())
    whole = ErrorSums(regression, size)
    selection = select(loss, options, lambda: _folds(whole, measure, loss.fitted))
    if not loss.bounded:
        text = "The path was followed only while the corrected loss was convex on its terms."
        selection.notes.append(Note(text))
    return selection


def _report(regression: Regression, size: ErrorSize, selection: Selection | None) -> Estimate:
    columns = regression.support(selection)
    options, sample = regression.options, regression.sample
    penalised = selection if selection is not None and not options.refit else None
    if penalised is not None and not regression.can_cover(penalised):
        return regression.report(selection, columns, penalised.params, None, [TOO_DENSE])
    basis = Basis.orthonormal(sample, columns)
    directions = basis.params(np.eye(len(columns)))
    sums = _left(regression, size, columns)
    curvature = np.eye(len(columns)) - basis.standardize(sums.products(directions))
    if penalised is not None:
        params = penalised.params
    elif (factor := cholesky(curvature)) is None:
        raise IdentificationError(NO_VARIANCE)
    else:
        naive = sample.root[:, regression.outcome] @ sample.values(directions.T)
        params = basis.params(cholesky_solve(factor, naive))
    if not options.covariance:
        return regression.report(selection, columns, params, None)
    meat = sums.meat(directions, params[None])
    if options.cov_type == "nonrobust":
        meat = _normal_meat(sums, basis, params, meat)
    penalty = None if penalised is None else penalised.curvature
    cov, notes = covariance(basis, curvature, meat, options.cov_type, penalty)
    return regression.report(selection, columns, params, cov, notes)


def _normal_meat(sums: ErrorSums, basis: Basis, params: Floats, robust: Meat) -> Meat:
    """Return Fuller's variance under normal errors, plus the robust share of an estimated D."""
    sample, directions = basis.sample, basis.params(np.eye(basis.width))
    residual = sample.values(residual_combinations(basis, sums.regression.outcome, params[:, None]))
    tilt = basis.standardize(sums.products(params[None]))
    squares = sample.nobs * (squared_norms(residual) * np.eye(basis.width) + tilt.T @ tilt)
    if sums.size.influence is not None:
        given = replace(sums, size=replace(sums.size, influence=None))
        squares += robust.total() - given.meat(directions, params[None]).total()
    return Meat.expected(squares * sample.nobs / max(sample.nobs - basis.width, 1), sample.nobs)


def _folds(
    whole: ErrorSums, measure: Callable[[Design], ErrorSize], fitted: Ints
) -> Iterator[Fold]:
    """Score each fold by the corrected loss (Datta and Zou 2017)."""
    regression, design = whole.regression, whole.regression.design
    for held_out in regression.held_out():
        train = design.take(np.delete(np.arange(design.nobs), held_out))
        loss = CorrectedSquares(Regression.of(train, regression.options), measure(train), fitted)
        yield _fold(loss, whole, held_out)


def _fold(loss: CorrectedSquares, whole: ErrorSums, held_out: Ints) -> Fold:
    test = whole.regression.sample.rows.take(held_out)
    weights = weights_of(test)
    own = replace(whole.regression, design=whole.regression.design.take(held_out))
    sums, plain = ErrorSums(own, whole.size.take(held_out, weights)), held_out_fold(loss, test)

    def error(coefs: Floats) -> Floats:
        params = loss.basis.params(coefs)
        return plain.error(coefs) - (sums.products(params) * params).sum(axis=1)

    return plain._replace(error=error)

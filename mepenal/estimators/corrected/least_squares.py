"""Corrected least squares (Fuller 1987; Liang and Li 2009), with its penalised path."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.freedom import FEW_LOST, scaled, share_left, size_left
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.corrected.error_sums import ErrorSums
from mepenal.estimators.known.problem import NO_VARIANCE
from mepenal.exceptions import IdentificationError
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, cholesky_solve, squared_norms
from mepenal.sampling.design import weights_of
from mepenal.selection.basis import Basis
from mepenal.selection.linear import LeastSquares, residual_combinations
from mepenal.selection.loss import Levels, Minima, VarianceRatios
from mepenal.selection.quadratic import Gram
from mepenal.selection.select import Selection, has_many_columns
from mepenal.selection.validation import Fold, squares_fold
from mepenal.variance.equations import Equations

# Where the loss is unbounded, a candidate must keep this share of its variance in every direction.
_LEAST_RELIABILITY = 0.05
# So many of the terms that the path left out get a second chance.
_WIDENING = 5


class _CorrectedGram(Gram):
    """The products of many columns, less the error's part, computed as they are needed."""

    def __init__(self, plain: Gram, basis: Basis, sums: ErrorSums) -> None:
        super().__init__(None, plain.eigenvalues)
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

    def __init__(self, regression: Problem, size: ErrorSize, fitted: Ints | None = None) -> None:
        basis = regression.basis()
        super().__init__(basis, regression.response)
        self.fitted = basis.blocks.columns[basis.blocks.free] if fitted is None else fitted
        self.sums = _left(regression, size, self.fitted)
        self._plain = self.gram
        self._by_term, factor = regression.options.refit, None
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

    def trace(self, levels: Levels, start: Floats) -> Minima:
        fits = super().trace(levels, start)
        if self.bounded:
            return fits
        checked = np.zeros(len(start), dtype=bool)
        for level, support in enumerate(self.basis.blocks.supports(fits.coefs)):
            grown = (support > checked).any()
            if not fits.converged[level] or (grown and not self._convex(support)):
                return fits.take(slice(level))
            checked = support
        return fits

    def refit(self, supports: Flags, starts: Floats | None = None) -> Minima:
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

    def score_covariance(self) -> Floats:
        directions = self.basis.params(np.eye(self.basis.width))
        meat = self.sums.meat(directions, self.basis.params(self.full_fit.coefs), self.sampling)
        return self.sampling.total(meat) / self.nobs

    def variance_ratios(self, used: Ints, directions: Floats, coefs: Floats) -> VarianceRatios:
        sample, to_params = self.basis.sample, self.basis.params(self.basis.units(used))
        along, params = directions @ to_params, coefs @ to_params
        curvatures = (directions @ self.gram.block(used) * directions).sum(axis=1)
        meat = self.sums.meat(along, params, self.sampling, diagonal=True)
        total = self.sampling.total(meat) / self.nobs / curvatures
        residuals = sample.values(residual_combinations(self.basis, self.outcome, params.T))
        usual = squared_norms(residuals) * squared_norms(sample.values(along.T)) / curvatures
        total = total if self.sampling.n_clusters else np.maximum(total, usual)
        return VarianceRatios(usual, usual, total)

    def _convex(self, support: Flags) -> bool:
        used = support.nonzero()[0]
        if len(used) >= self.nobs:
            return False
        margin = self.gram.block(used) - _LEAST_RELIABILITY * self._plain.block(used)
        # The small ridge admits a duplicated exact column.
        return cholesky(margin + 1e-10 * np.eye(len(used))) is not None


class CorrectedLeastSquares(Estimator):
    """Minimises the corrected loss; `measure` finds the error's size in a fold."""

    def __init__(
        self, problem: Problem, size: ErrorSize, measure: Callable[[Design], ErrorSize]
    ) -> None:
        super().__init__(problem)
        self.size, self.measure = size, measure
        self._beside: Ints | None = None

    def loss(self) -> CorrectedSquares:
        problem, options = self.problem, self.problem.options
        loss = CorrectedSquares(problem, self.size, self._beside)
        settled = self._beside is not None or (options.refit and loss.bounded)
        if not settled and not has_many_columns(loss.basis):
            # A penalised fit must end at the full one, and fixed effects may only seem to leave
            # no variance. So correct for the error that all the columns leave.
            beside_all = CorrectedSquares(problem, self.size, problem.regressors)
            loss = beside_all if beside_all.bounded else loss
        self._beside = loss.fitted
        return loss

    def select(self) -> Selection:
        problem, penalty, nobs = (
            self.problem,
            self.problem.options.penalty,
            self.problem.sample.nobs,
        )
        assert penalty is not None
        if not penalty.selects and len(problem.regressors) > nobs:
            raise IdentificationError(f"{NO_VARIANCE} Or use a penalty that selects.")
        selection = super().select()
        assert self._beside is not None
        change = abs(len(selection.columns) - len(self._beside)) / nobs
        if problem.options.refit or not penalty.selects or change <= FEW_LOST:
            return selection
        self._beside = selection.columns
        return super().select()

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        sample, (basis, sums, hessian) = self.problem.sample, self._on(columns)
        if (factor := cholesky(hessian)) is None:
            raise IdentificationError(NO_VARIANCE)
        values = sample.values(basis.params(np.eye(len(columns))).T)
        params = basis.params(
            cholesky_solve(factor, sample.root[:, self.problem.response] @ values)
        )
        equations = partial(self._equations, params, basis, sums, hessian)
        return self.solution(columns, params, equations=equations)

    def penalised(self, selection: Selection) -> Solution:
        columns, params = selection.columns, selection.params
        return self.solution(
            columns, params, equations=lambda: self._equations(params, *self._on(columns))
        )

    def fold(self, held_out: Ints) -> Fold:
        """Score a fold by the corrected loss (Datta and Zou 2017)."""
        problem, design = self.problem, self.problem.design
        rest = design.take(np.delete(np.arange(design.nobs), held_out))
        train = Problem.of(rest, problem.options, problem.outcome.family)
        loss = CorrectedSquares(train, self.measure(rest), self._beside)
        test = problem.sample.rows.take(held_out)
        size, plain = self.size.take(held_out, weights_of(test)), squares_fold(loss, test)
        sums = ErrorSums(replace(problem, design=design.take(held_out)), size)

        def error(coefs: Floats) -> Floats:
            params = loss.basis.params(coefs)
            return plain.error(coefs) - (sums.products(params) * params).sum(axis=1)

        return plain._replace(error=error)

    def _on(self, columns: Ints) -> tuple[Basis, ErrorSums, Floats]:
        basis = Basis.orthonormal(self.problem.sample, columns)
        sums, identity = _left(self.problem, self.size, columns), np.eye(len(columns))
        return basis, sums, identity - basis.standardize(sums.products(basis.params(identity)))

    def _equations(
        self, params: Floats, basis: Basis, sums: ErrorSums, hessian: Floats
    ) -> Equations:
        problem, sample, identity = self.problem, self.problem.sample, np.eye(basis.width)
        meat = partial(sums.meat, basis.params(identity), params[None])

        def expected() -> Floats:
            """Return Fuller's variance under normal errors, and an estimated D's robust share."""
            residual = sample.values(
                residual_combinations(basis, problem.response, params[:, None])
            )
            tilt = basis.standardize(sums.products(params[None]))
            squares = sample.nobs * (squared_norms(residual) * identity + tilt.T @ tilt)
            if sums.size.influence is not None:
                given = replace(sums, size=replace(sums.size, influence=None))
                squares += meat(problem.sampling).squares
                squares -= given.meat(
                    basis.params(identity), params[None], problem.sampling
                ).squares
            return squares * sample.nobs / sample.spare(basis.width)

        return problem.in_basis(Equations(sample.nobs * hessian, meat, expected), basis)


def _left(regression: Problem, size: ErrorSize, columns: Ints) -> ErrorSums:
    """Return the sums of the error that a fit of some columns leaves."""
    sums = ErrorSums(regression, size_left(regression, size, columns))
    columns = regression.independent(columns)
    mismeasured, nobs = len(columns) - len(regression.exact(columns)), regression.sample.room
    if mismeasured < 2 or len(columns) >= nobs:
        return sums
    basis = Basis.orthonormal(regression.sample, columns)
    attenuation = basis.standardize(sums.products(basis.params(np.eye(len(columns)))))
    return replace(sums, size=scaled(sums.size, share_left(attenuation, mismeasured, nobs)))

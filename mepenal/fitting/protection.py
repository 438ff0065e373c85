"""Selection may not move a coefficient far from where the fit with all the terms puts it."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.fitting.estimate import Estimate
from mepenal.fitting.estimator import Solution
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import orthonormalize
from mepenal.linalg.matrix import row_squares

# In standard errors: where a protected term trips, and how near a tripped term is then brought.
# Stopping at 0.5 would leave an exposure among many small effects a mean bias of 0.75.
_PROTECTED_TRIP, _PROTECTED_NEAR, _OTHER_NEAR = 1.5, 0.25, 1.5
# In an exact fit, the differences and the standard errors are both no more than this.
_ROUNDING = 1e-12
# With so many degrees of freedom, Student's limits are within a few percent of the normal ones.
_NORMAL_DF = 100.0


def orthogonalised(problem: Problem, support: Ints, products: Iterable[int]) -> Floats | None:
    """Return the map to the coefficients with some products made orthogonal to their parents.

    A main effect is then a slope at the mean, as it is when the product is dropped, and not one at
    zero. None stands for the identity.
    """
    terms, sample, matrix = problem.design.terms, problem.sample, None
    owner, first = terms.of_column[support], int(sample.intercept)
    for term in sorted(products, key=lambda term: -len(terms.parents[term])):
        own, lower = (owner == term).nonzero()[0], np.isin(owner, terms.parents[term]).nonzero()[0]
        if len(own) and len(lower):
            matrix = np.eye(len(support)) if matrix is None else matrix
            span, upper = orthonormalize(sample.root[:, support[lower]])
            slopes = upper @ (span.T @ sample.root[:, support[own]])
            level = sample.shift[support[own]] - sample.shift[support[lower]] @ slopes
            matrix[lower] += slopes @ matrix[own]
            matrix[:first] += level @ matrix[own]
    return matrix


class Guard:
    """Finds the dropped terms that must return.

    A term's *distance* is that between its coefficients in the two fits, in the all-terms fit's
    standard errors. One with several columns is held to the chi-squared quantile that has the tail
    probability of its limit, so a reference level changes nothing. An unprotected term trips at the
    quantile of t or F instead, if its variance has few degrees of freedom.

    Attributes
    ----------
    reasons : dict
        From each cause of a return, in words, to the terms that it brought back.
    """

    def __init__(self, problem: Problem, reference: Estimate) -> None:
        assert reference.cov is not None
        self.problem, self.terms, self.support = problem, problem.design.terms, reference.support
        self.owner = self.terms.of_column[self.support]
        self._map = orthogonalised(problem, self.support, self.terms.parents)
        self.cov = reference.cov.take(np.arange(len(self.support)))  # Even an empty one gets axes.
        self.cov = self.cov if self._map is None else self.cov.of(self._map)
        assert self.cov.axes is not None
        self._scale = np.sqrt(row_squares(self.cov.axes))
        self.target = self._mapped(reference.params)
        self.sizes = np.bincount(self.owner, minlength=len(self.terms))
        protected = np.isin(np.arange(len(self.terms)), problem.options.protect or ())
        wide = math.sqrt(math.log(problem.design.nobs) + 2 * math.log(len(problem.regressors)))
        self._whiteners = {
            term: self.cov.take((self.owner == term).nonzero()[0]).joint
            for term in (self.sizes > 1).nonzero()[0].tolist()
        }
        # An error that rests on a few rows is often tiny by chance, which is no cause to trip.
        df = np.full(len(self.terms), np.inf)
        df[self.owner] = self.cov.df
        for term, joint in self._whiteners.items():
            df[term] = np.inf if joint is None else joint.df
        df[protected] = np.inf
        self._trip = self._limits(np.where(protected, _PROTECTED_TRIP, wide), df)
        self._near = self._limits(np.where(protected, _PROTECTED_NEAR, _OTHER_NEAR))
        self._trip[: int(problem.design.intercept)] = np.inf
        self.tripped = np.zeros(len(self.terms), dtype=bool)
        self.reasons: dict[str, set[int]] = {}

    def indispensable(self, columns: Ints) -> Ints:
        """Add to some columns the terms that are never dropped."""
        unknown = {term for term, joint in self._whiteners.items() if joint is None}
        unknown |= set(self.owner[np.isnan(self.cov.bse)].tolist())
        present = np.isin(self.support, columns)
        present = self._restore(present, unknown, "the data give no variance to judge by")
        within = self.problem.design.terms_within_instruments
        reason = "a term within an instrument would otherwise act as one"
        return self.support[self._restore(present, within, reason)]

    def widened(self, solution: Solution) -> Ints | None:
        """Return more columns to fit, or None if the solution breaks no limit.

        Terms return one by one, each the one that most lessens the excess, until the limits should
        hold. Dropping a set D moves the coefficients by about ``G[:, D] inv(G[D, D]) a[D]``, for
        the inverse G of the columns' products, so that takes no refits. It is only rough where a
        first stage changes too, so the number of terms returned at most doubles between refits.
        """
        gap, scale = self._mapped(solution.params) - self.target, self._scale
        gap[np.abs(gap) < _ROUNDING * scale * np.abs(self.target / scale).max(initial=0)] = 0.0
        present, start = np.isin(self.support, solution.support), len(solution.support)
        for _ in range(max(sum(map(len, self.reasons.values())), 1)):
            if present.all():
                break
            distances = self._distances(gap[:, None], self.sizes > 0)[:, 0]
            self.tripped[self.sizes > 0] |= distances > self._trip[self.sizes > 0]
            excess = distances[self.tripped[self.sizes > 0]] - self._near[self.tripped]
            if not (excess > 0).any():
                break
            candidates, moves = self._moves(~present)
            left = (
                self._distances(gap[:, None] + moves, self.tripped) - self._near[self.tripped, None]
            )
            best = candidates[np.nansum(np.maximum(left, 0), axis=0).argmin()]
            moved = self.terms.names[self.tripped.nonzero()[0][np.nanargmax(excess)]]
            reason = f"the estimate of {moved} would otherwise move too far"
            if self.tripped[best]:
                reason = "a zero would be too far from the estimate without selection"
            widened = self._restore(present, [best], reason)
            gap += self._shift(~widened) - self._shift(~present)
            present = widened
        return self.support[present] if present.sum() > start else None

    def _restore(self, present: Flags, terms: Iterable[int], reason: str) -> Flags:
        """Bring back whole terms, with their parents and the user's groups."""
        options, wanted, added = self.problem.options, set(terms), present
        while wanted:
            added = added | np.isin(self.owner, list(wanted))
            more = set().union(*(group for group in options.term_groups if wanted & set(group)))
            if options.penalty is None or options.penalty.hierarchy:
                more = more.union(*(self.terms.parents.get(term, ()) for term in wanted))
            wanted = more & set(self.owner[~added].tolist())
        if returned := set(self.owner[added > present].tolist()):
            self.reasons.setdefault(reason, set()).update(returned)
        return added

    def _mapped(self, params: Floats) -> Floats:
        params = np.nan_to_num(params[self.support])
        return params if self._map is None else self._map @ params

    def _limits(self, deviates: Floats, df: Any = np.inf) -> Floats:
        """Return the distances that have the tail probabilities of some normal deviates."""
        df = np.minimum(df, np.full(len(deviates), _NORMAL_DF))
        if (other := (self.sizes > 1) | (df < _NORMAL_DF)).any():
            from scipy.special import chdtrc, chdtri, fdtri

            tails, sizes, df = chdtrc(1, deviates[other] ** 2), self.sizes[other], df[other]
            squares = sizes * fdtri(sizes, df, 1 - tails)
            deviates[other] = np.sqrt(np.where(df < _NORMAL_DF, squares, chdtri(sizes, tails)))
        return deviates

    def _distances(self, gaps: Floats, terms: Flags) -> Floats:
        """Return the distance of some terms (rows), for each column of differences."""
        chosen = terms.nonzero()[0]
        first = self.owner.searchsorted(chosen)
        distances = np.abs(gaps[first]) / (self.cov.bse[first, None] + 1e-300)
        for row in (self.sizes[chosen] > 1).nonzero()[0].tolist():
            joint, own = self._whiteners[chosen[row]], gaps[self.owner == chosen[row]]
            distances[row] = (
                np.nan if joint is None else np.sqrt(row_squares(own.T @ joint.whitener))
            )
        return distances

    @cached_property
    def _inverse_products(self) -> Floats:
        """G, scaled to a unit diagonal."""
        assert self.cov.axes is not None
        axes = self.cov.axes / self._scale[:, None]
        return axes @ axes.T + 1e-12 * np.eye(len(axes))

    def _shift(self, dropped: Flags) -> Floats:
        inverse, scale = self._inverse_products, self._scale
        pull = np.linalg.solve(inverse[dropped][:, dropped], (self.target / scale)[dropped])
        return -scale * (inverse[:, dropped] @ pull)

    def _moves(self, dropped: Flags) -> tuple[Ints, Floats]:
        """Return the dropped terms, and how the return of each would move the coefficients."""
        inverse, scale = self._inverse_products, self._scale
        precision = np.linalg.inv(inverse[dropped][:, dropped])
        pull, reach = precision @ (self.target / scale)[dropped], inverse[:, dropped] @ precision
        terms, first, sizes = np.unique(self.owner[dropped], return_index=True, return_counts=True)
        moves = reach[:, first] * (pull / precision.diagonal())[first]
        for place in (sizes > 1).nonzero()[0].tolist():
            run = slice(first[place], first[place] + sizes[place])
            moves[:, place] = reach[:, run] @ np.linalg.solve(precision[run, run], pull[run])
        return terms, moves * scale[:, None]

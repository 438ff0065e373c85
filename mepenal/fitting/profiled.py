"""Counts whose absorbed effects are fitted afresh at each value of the slopes."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mepenal.design.design import Design
from mepenal.least_squares.absorbed import Absorbed
from mepenal.least_squares.sweeping import Sweep
from mepenal.linalg.arrays import Floats
from mepenal.linalg.codes import add_effects
from mepenal.linalg.elementary import LARGEST_EXPONENT, capped_exp
from mepenal.linalg.matrix import Matrix, laid_out
from mepenal.outcomes.families import Family, RowLoss
from mepenal.outcomes.outcome import Outcome
from mepenal.solvers.newton import MOST_HALVINGS, MOST_STEPS

# A fall in the deviance, for each count, that counts as nothing.
_SETTLED = 1e-19
# The equations of the effects are set up afresh when a step fails to cut the gain to this share.
_GOOD_PROGRESS = 0.01
# The most that a step moves a row within its level of the first factor. The likelihood as a whole
# would not notice one small level that is thrown so far that Newton's method cannot return.
_LONGEST_MOVE = 1.5
# In place of a mean of zero, which separated rows tend to.
_TINY = 1e-100


@dataclass
class _Start:
    """Where the last search for the effects ended, which is near where the next will."""

    effects: Floats
    sweep: Sweep


@dataclass(frozen=True)
class ProfiledCounts(Outcome):
    """Poisson counts with absorbed effects, which `predictor` fits and adds.

    The profile's derivatives are the usual ones, of columns swept with the means as weights.
    """

    absorbed: Absorbed = field(kw_only=True)
    weights: Floats | None = field(kw_only=True)

    @classmethod
    def of(cls, design: Design, family: Family) -> ProfiledCounts:
        """Bind a family to the rows of a design with absorbed effects."""
        assert design.absorbed is not None
        return cls(
            family, design.endog, design.offset, absorbed=design.absorbed, weights=design.weights
        )

    def predictor(self, values: Floats) -> Floats:
        """Add the offset and the best effects: the first factor's exactly, the rest by Newton."""
        given = super().predictor(values)
        given = given - given.mean()
        if len(self.absorbed.codes) == 1:
            return self._levelled(given)[0]
        start, total = self._start, self._counts.sum()
        effects, last = start.effects, np.inf
        eta, means = self._levelled(start.sweep.spread(effects, given))
        for _ in range(MOST_STEPS):
            scores = start.sweep.sums(self._counts - means)
            step = start.sweep.solve(scores, 1e-3 * np.sqrt(_SETTLED * total), 1e-3)
            if not (gain := float(step @ scores)) > _SETTLED * total:
                # Slopes that run off have so faint a score that this last step matters to it.
                start.effects = effects + step
                return self._levelled(start.sweep.spread(step, eta))[0]
            if gain > _GOOD_PROGRESS * last:
                start.sweep, last = self.absorbed.sweep(means + _TINY), np.inf
                continue
            move, last = start.sweep.spread(step), gain
            if np.ptp(step) > _LONGEST_MOVE:
                share = _LONGEST_MOVE / max(
                    np.abs(start.sweep.centred(move)[1]).max(), _LONGEST_MOVE
                )
                step, move = share * step, share * move
            for halvings in range(MOST_HALVINGS):
                reached = self._levelled(eta + move / 2**halvings)
                # The means keep their total, so this is all that the likelihood gains.
                if self._counts @ (reached[0] - eta) >= -1e-13 * total:
                    (eta, means), effects = reached, effects + step / 2**halvings
                    break
        return eta * np.nan  # No step ends here, and no fit is said to have converged.

    def swept(self, rows: RowLoss, exog: Matrix) -> Floats:
        sweep = self.absorbed.sweep(self._weighted(rows.curvature) + _TINY)
        columns = np.array(laid_out(exog), order="F")
        for column in columns.T:
            sweep.fit(column, column)
        return columns

    def _levelled(self, eta: Floats) -> tuple[Floats, Floats]:
        """Fit the first factor's totals, in place. Return the predictor, and the weighted means."""
        codes = self.absorbed.codes[self.absorbed.order[0]]
        means = self._weighted(capped_exp(np.maximum(eta, -LARGEST_EXPONENT)))
        ratios = self._totals / np.maximum(np.bincount(codes, means, len(self._totals)), 1e-200)
        means *= ratios.take(codes)
        add_effects(eta, np.log(ratios), codes)
        return eta, means

    def _weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else self.weights * values

    @cached_property
    def _counts(self) -> Floats:
        return self._weighted(self.endog)

    @cached_property
    def _totals(self) -> Floats:
        return np.bincount(self.absorbed.codes[self.absorbed.order[0]], self._counts) + _TINY

    @cached_property
    def _start(self) -> _Start:
        guess = self.endog + self.endog.mean() / 10
        sweep = self.absorbed.sweep(self._weighted(guess))
        logs = np.log(guess) - (0.0 if self.offset is None else self.offset)
        return _Start(np.concatenate(sweep.fit(logs)[0][1:]), sweep)


def with_effects(design: Design, family: Family, params: Floats) -> Absorbed:
    """Return a design's absorbed factors with the effects that go with some slopes."""
    absorbed = design.absorbed
    assert absorbed is not None
    if absorbed.effects is not None:
        return absorbed
    fitted = design.exog.dot(params) + (0.0 if design.offset is None else design.offset)
    eta = design.endog
    if family.counts:
        eta = ProfiledCounts.of(replace(design, offset=fitted), family).predictor(0 * fitted)
    sweep = absorbed.sweep(design.weights)
    found = sweep.fit(eta - fitted)[0]
    rng = np.random.default_rng(0)
    drawn = [rng.normal(size=len(each)) for each in found]
    seen = sweep.fit(np.sum([d[c] for d, c in zip(drawn, sweep.codes, strict=True)], axis=0))[0]
    effects = [np.full(len(labels), np.nan) for labels in absorbed.levels]
    slack = [each.copy() for each in effects]
    for place, j in enumerate(absorbed.order):
        used = np.bincount(absorbed.codes[j]).nonzero()[0]
        effects[j][used], slack[j][used] = found[place][used], (drawn[place] - seen[place])[used]
    return replace(absorbed, effects=effects, slack=slack)

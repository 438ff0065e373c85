"""Readings on several occasions: their scatter, their drift, and whether they are alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.design.measurement import remeasured
from mepenal.errors import ErrorModel, Replicates
from mepenal.exceptions import IdentificationError
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.sampling.design import weights_of
from mepenal.sampling.meat import Meat
from mepenal.selection.select import MANY_COLUMNS

#: A squared z statistic that chance exceeds once in 2,000 samples.
CRITICAL_VALUE = 12.0
#: A bias of this many standard errors leaves 95% intervals covering 92%.
TOLERABLE_BIAS = 0.5
#: Large samples reveal departures that do not matter. This share of the slope does.
MATERIAL = 0.05


def by_occasion(readings: Mapping[str, Sequence[str]], columns: Mapping[Any, Floats]) -> Floats:
    """Lay out readings by occasion, variable and row; absent ones are NaN."""
    found = [[columns[each] for each in own] for own in readings.values()]
    values = np.full((max(map(len, found)), len(found), len(found[0][0])), np.nan)
    for j, own in enumerate(found):
        values[: len(own), j] = own
    return values


def row_means(readings: Floats) -> Floats:
    """Average over the occasions that are present; zero if none is."""
    return _filled(readings).sum(axis=0) / (~np.isnan(readings)).sum(axis=0).clip(1)


def scatter(readings: Floats, first: Ints, second: Ints) -> tuple[Floats, ...]:
    """Return, by row and pair of variables, what estimates their errors' covariance.

    That is the products about the row's means, their degrees of freedom, and the share of the
    covariance that is left in the means. Last comes each variable's count of readings.
    """
    present, deviations = ~np.isnan(readings), _filled(readings - row_means(readings))
    counts = present.sum(axis=0, dtype=float)
    products = np.einsum("oei,oei->ei", deviations[:, first], deviations[:, second])
    shared = (present[:, first] & present[:, second]).sum(axis=0, dtype=float)
    overlap = shared / (counts[first] * counts[second]).clip(1)
    freedom = overlap * ((counts[first] - 1) * (counts[second] - 1) + (shared - 1))
    return products.T, freedom.T, overlap.T, counts.T


class Drift:
    """The least-squares fit of a level for each occasion, beside one for each row.

    Attributes
    ----------
    shifts : ndarray
        By occasion and variable. They leave the average of the rows' means as it was.
    spare : ndarray
        By variable, the share of the degrees of freedom within rows that they leave.
    uneven : ndarray
        By variable, whether rows differ in their occasions. If not, no row's mean moves.
    """

    def __init__(self, errors: Replicates, design: Design) -> None:
        self.errors = errors
        sums = design.reduce(partial(_drift_sums, errors)).swapaxes(0, 1)
        size = sums.shape[2]
        normal, squared = sums[:, :size], sums[:, size : 2 * size]
        gaps, shares, counts, squares = sums[:, 2 * size :].swapaxes(0, 1)
        inverse = np.linalg.pinv(normal, 1e-12, hermitian=True)
        self._shares = shares.T / design.nobs
        self.shifts = self._centred(np.einsum("jop,jp->oj", inverse, gaps))
        self.uneven = ((counts > 0) & (counts < design.nobs)).any(axis=1)
        freedom = np.einsum("joo->j", normal).clip(1e-300)
        lost = np.einsum("jop,jqp,jqo->j", inverse, squared, inverse @ normal)
        self.spare = (1 - lost / freedom).clip(0)
        left = squares.sum(axis=1) - (gaps * self.shifts.T).sum(axis=1)
        variance = left / np.maximum(freedom - lost, 1)
        self._cov = inverse @ squared @ inverse * variance[:, None, None]

    def removed(self, design: Design, shifts: Floats | None = None) -> Design:
        """Return the design with the shifts, or others, taken out of the readings' means."""
        if not self.uneven.any():
            return design
        shifts = self.shifts if shifts is None else shifts
        return remeasured(design, partial(_means, self.errors, shifts))

    def alternatives(self) -> Iterator[Floats]:
        """Yield the shifts at one standard error along each independent direction that matters."""
        for j in np.flatnonzero(self.uneven):
            values, vectors = np.linalg.eigh(self._cov[j])
            for place in np.flatnonzero(values > 1e-9 * values[-1]):
                shifts = self.shifts.copy()
                shifts[:, j] += vectors[:, place] * np.sqrt(values[place])
                yield self._centred(shifts)

    def require_alike(self, problem: Problem) -> None:
        """Refuse occasions that differ by more than a shift, if that biases the slope.

        Among interchangeable readings, a deviation from the row's mean is unrelated to that mean
        (Pitman 1939; Morgan 1939) and to the outcome. The outcome is taken given the exact
        columns, as a drift that depends on those alone biases no mismeasured slope.
        """
        design, sampling, root = problem.design, problem.sampling.robust(), problem.sample.root
        coef = np.zeros(len(design.names))
        if len(coef) <= MANY_COLUMNS * design.nobs:
            exact = problem.exact(problem.regressors)
            coef[exact] = np.linalg.lstsq(root[:, exact], root[:, problem.response], None)[0]
        rows: Callable[[Design], Floats] = partial(_deviations, self.errors, self.shifts, coef)

        def totals(part: Design) -> Floats:
            _, paired, alone, mean, outcome = rows(part)
            terms = [paired, alone, mean, outcome, paired * mean, paired * outcome]
            return np.array([each @ weights_of(part) for each in terms])

        paired, alone, *centres = design.reduce(totals)[..., None]
        paired = paired.clip(1e-300)

        def products(part: Design) -> Floats:
            deviation, _, _, mean, outcome = rows(part)
            level = mean - centres[0] / design.nobs
            terms = [deviation * (mean - centres[2] / paired)]
            terms += [deviation * (outcome - centres[3] / paired)]
            terms += [level * (outcome - centres[1] / design.nobs), level**2]
            return np.reshape(terms, (-1, part.nobs)).T

        def gathered(part: Design) -> _Sums:
            terms, own = products(part), sampling.within(part)
            return _Sums(weights_of(part) @ terms, Meat(terms, own.weights, own.clusters, True))

        sums = design.reduce(gathered)
        shape = (4, *self.shifts.shape)
        total, variance = (
            np.abs(sums.total).reshape(shape),
            sampling.total(sums.meat).reshape(shape),
        )
        revealed = total[:2] ** 2 > CRITICAL_VALUE * variance[:2]
        # Rows with one reading are given the average error, and not that of their occasion.
        misjudged = 2 * total[0] * (alone / paired)[..., 0] > MATERIAL * total[3]
        noticed = total[1] > np.maximum(MATERIAL * total[2], TOLERABLE_BIAS * np.sqrt(variance[2]))
        causes = (
            "differ in spread: their errors are unequal, or a reading decided who had another",
            "differ by an amount that depends on the outcome, as when cases are treated",
        )
        for cause, found in zip(causes, revealed & [misjudged, noticed], strict=True):
            if found.any():
                raise IdentificationError(
                    f"The readings of {self.errors.variables[found.any(axis=0).argmax()]} {cause}. "
                    "Their mean would give a biased slope. Take the baseline reading as the "
                    "variable, with Resurvey; or give drift=False if they are interchangeable."
                )

    def _centred(self, shifts: Floats) -> Floats:
        return shifts - (shifts * self._shares).sum(axis=0)


def drifts_in(errors: ErrorModel, design: Design) -> list[Drift]:
    """Fit the drift of each set of replicates that defines a variable and may have one."""
    parts = (part for part in errors.parts if isinstance(part, Replicates))
    return [Drift(part, design) for part in parts if part.drift and part.means]


class _Sums:
    """The totals of some terms and their squares, which add up over partitions."""

    def __init__(self, total: Floats, meat: Meat) -> None:
        self.total, self.meat = total, meat

    def __add__(self, other: _Sums) -> _Sums:
        return _Sums(self.total + other.total, self.meat + other.meat)


def _drift_sums(errors: Replicates, part: Design) -> Floats:
    readings, weights = by_occasion(errors.readings, part.extra), weights_of(part)
    present, deviations = 1.0 * ~np.isnan(readings), _filled(readings - row_means(readings))
    shares = present / present.sum(axis=0).clip(1)
    identity = np.eye(len(readings))[:, None]
    normal = [
        identity * (present @ w).T - np.einsum("oji,pji->ojp", shares * w, present)
        for w in (weights, weights**2)
    ]
    vectors = [deviations @ weights, shares @ weights, present.sum(axis=2), deviations**2 @ weights]
    return np.concatenate([*normal, np.swapaxes(vectors, 1, 2)])


def _means(errors: Replicates, shifts: Floats, part: Design) -> dict[str, Floats]:
    means = row_means(by_occasion(errors.readings, part.extra) - shifts[..., None])
    return dict(zip(errors.variables, means, strict=True))


def _deviations(errors: Replicates, shifts: Floats, coef: Floats, part: Design) -> Any:
    """Return the deviations, whether each reading has a partner or none, the mean, the outcome."""
    readings = by_occasion(errors.readings, part.extra) - shifts[..., None]
    present, mean = ~np.isnan(readings), row_means(readings)
    paired = present & (present.sum(axis=0) > 1)
    outcome = part.endog - part.exog.dot(coef) - (0 if part.offset is None else part.offset)
    return np.broadcast_arrays(_filled(readings - mean), paired, present ^ paired, mean, outcome)


def _filled(values: Floats) -> Floats:
    return np.fmax(values, 0) + np.fmin(values, 0)  # Absent ones become zero.

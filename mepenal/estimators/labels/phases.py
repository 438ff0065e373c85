"""Which rows were validated, with what chance, and whether the data agree with that."""

import numpy as np

from mepenal.design.design import Design
from mepenal.exceptions import DataError
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import cross_products, laid_out
from mepenal.outcomes.families import Family
from mepenal.sampling.meat import cluster_sums
from mepenal.variance.wald import wald_pvalue

#: Keys of `Design.extra`. The true ``regressors``, ``endog``, ``exit`` and ``entry`` follow TRUE.
VALIDATED, STRATUM, CHANCE, TRUE = (
    "is validated",
    "validation stratum",
    "validation chance",
    "true ",
)
#: The rule of thumb for validated rows to a coefficient, or to a share that is estimated.
ENOUGH = 10
# Rows that were sampled as declared are refused once in so many.
_LEVEL = 1e-3
_MOST_COUNTS = 3


class Phases:
    """The second phase of a study's sampling.

    Attributes
    ----------
    validated : ndarray
        Marks the rows with true values.
    strata : ndarray
        Codes from 0 up: the user's, crossed with the outcome's levels unless chances are given.
    chance : ndarray
        Each row's chance of validation.
    sampled : ndarray
        Marks the rows that were not certain to be validated.
    """

    def __init__(self, design: Design, family: Family) -> None:
        extra = design.extra
        self.validated = validated = extra[VALIDATED] > 0
        codes = extra[STRATUM].astype(int) if STRATUM in extra else np.zeros(design.nobs, int)
        if CHANCE not in extra:
            codes = codes * (_MOST_COUNTS + 1) + _levels(design, family, validated, codes)
        self.strata = strata = np.searchsorted(np.bincount(codes).nonzero()[0], codes)
        counts = np.bincount(strata, validated)
        if (short := counts < np.minimum(np.bincount(strata), 2)).any():
            raise DataError(
                f"Fewer than two rows are validated among {short[strata].sum():,} that share a "
                "level of the outcome and of any strata=, which is too few. Merge strata; "
                "or, if the error is the same there, give Validation representative=True."
            )
        self.chance = extra.get(CHANCE, (counts / np.bincount(strata))[strata])
        certain = self.chance == 1
        self.sampled = ~certain if validated[certain].all() else np.ones(design.nobs, dtype=bool)

    def weighted(self, design: Design) -> Design:
        """Return the validated rows, weighted by the inverse of their chances."""
        rows = self.validated.nonzero()[0]
        return design.take(rows, factors=1 / self.chance[rows])

    def require_as_declared(self, problem: Problem) -> None:
        """Refuse if the readings, covariates or outcome predict validation beyond its chance."""
        design, rows = problem.design, (self.sampled & (self.chance < 1)).nonzero()[0]
        if not len(rows) or np.isnan(self.chance).any():
            return
        columns = problem.regressors[int(design.intercept) :]
        outcome = [design.endog, *([design.follow_up.exit] if design.follow_up else [])]
        curved = np.append(~problem.is_exact[columns], [True] * len(outcome))
        values = np.empty((len(curved) + curved.sum(), len(rows)))
        given = (*(design.exog.take(columns[[j]])[:, 0] for j in range(len(columns))), *outcome)
        for out, column in zip(values, given, strict=False):
            column.take(rows, out=out, mode="clip")
            out -= out.mean()
            # Outliers would spoil the chi-squared approximation, so the values are bounded.
            out /= np.abs(out) + (2 * np.sqrt(out @ out / len(out)) + 1e-300)
        values[len(curved) :] = values[: len(curved)][curved] ** 2
        strata, validated, chance = self.strata[rows], self.validated[rows], self.chance[rows]
        # Raking sets each stratum's level, so only the chances' ratios are put to the test.
        expected = chance * means_by(strata, (validated / chance)[:, None], chance)[strata, 0]
        residual, spread = validated - expected, expected * (1 - chance)
        means = means_by(strata, values.T, spread)
        variance = cross_products(values.T, spread)
        variance -= cross_products(means, np.bincount(strata, spread))
        sizes, axes = np.linalg.eigh(variance)
        kept = sizes > 1e-9 * max(sizes[-1], 1.0)
        whitener = axes[:, kept] / np.sqrt(sizes[kept])
        total = values @ residual
        statistic, df = np.sum((total @ whitener) ** 2), int(kept.sum())
        if df and design.groups is not None:  # Whole clusters may have been validated.
            scores = (values.T - means[strata]) * residual[:, None]
            sums = laid_out(cluster_sums(scores, design.groups[rows])[1])
            shares = np.linalg.eigvalsh(whitener.T @ np.cov(sums.T) @ whitener * len(sums))
            statistic /= max(shares[-1], 1.0)
        if df and wald_pvalue(statistic, df) < _LEVEL:
            names = [design.names[column] for column in columns] + ["the outcome"] * len(outcome)
            names += [name for name, squared in zip(names, curved, strict=True) if squared]
            worst = np.argmax(total**2 / (variance.diagonal() + 1e-9))
            raise DataError(
                f"Which rows are validated depends on {names[worst]} (p < {_LEVEL}) in a way that "
                "is not declared, which would bias the fit. Give Validation the strata= within "
                "which rows were drawn at random, or each row's probability=."
            )


def means_by(strata: Ints, values: Floats, weights: Floats) -> Floats:
    """Return the weighted means of some columns in each stratum, and zeros for an empty one."""
    totals = np.bincount(strata, weights)[:, None] + 1e-300
    if len(totals) <= values.shape[1]:  # One matrix product is then quicker than a pass a column.
        return (strata == np.arange(len(totals))[:, None]) * weights @ values / totals
    return np.column_stack([np.bincount(strata, weights * each) for each in values.T]) / totals


def _levels(design: Design, family: Family, validated: Floats, codes: Ints) -> Ints:
    """Return the outcome's level: an event or not, or one of the lowest counts; else zero."""
    if family.binary or family.survival:
        return design.endog.astype(int)
    for top in range(_MOST_COUNTS if family.counts else 0, 0, -1):
        levels = np.minimum(np.ceil(design.endog), top).astype(int)
        cells = codes * (top + 1) + levels
        if np.bincount(cells, validated)[cells].min() >= ENOUGH:
            return levels
    return np.zeros(design.nobs, dtype=int)

"""Small estimates from some rows, and each row's influence on any smooth function of them."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.exceptions import IdentificationError
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.products import weighted_products

# Columns are standardised, so a direction with less of the variance is a rounding error.
_DEPENDENT = 1e-11
_STEP = 1e-30

# A row that is fitted exactly has a residual of rounding error, which must not be blown up.
_LEAST_SPARE = 1e-3


class Regression:
    """Least squares of some targets, of shape (k, n), on well-scaled columns.

    `rows` describes the rows in a refusal, which is due if they are too few or leave any of the
    last `needed` coefficients undetermined.

    Attributes
    ----------
    coef, cov : ndarray
        The coefficients, one row a target, and the covariance of the residuals.
    residual : ndarray
        Scaled up, so that their mean products are unbiased.
    value : ndarray
        `coef` and `cov` side by side.
    """

    def __init__(
        self, columns: Floats, targets: Floats, weights: Floats, rows: str = "rows", needed: int = 0
    ) -> None:
        count, width = columns.shape
        values, vectors = np.linalg.eigh(
            weighted_products(columns, weights) if count else np.eye(0)
        )
        kept = values > _DEPENDENT * values.max(initial=0)
        spare = count - kept.sum()
        if spare <= len(targets) or (np.abs(vectors[width - needed :, ~kept]) > 1e-6).any():
            raise IdentificationError(
                f"The {count} {rows} cannot fit the readings' regression on {width} columns: they "
                "are too few, or a column or level does not vary among them."
            )
        self.columns, self.total = columns, weights.sum()
        self.inverse = vectors[:, kept] / values[kept] @ vectors[:, kept].T
        self.coef = targets * weights @ columns @ self.inverse
        self.residual = (targets - self.coef @ columns.T) * np.sqrt(count / spare)
        self.cov = self.residual * weights @ self.residual.T / self.total
        self.value = np.hstack([self.coef, self.cov])
        self._weights, self._kept, self._errors = weights, spare / count, self.residual

    def allow_for_leverage(self) -> None:
        """Make a row's influence on the coefficients the change on leaving it out."""
        leverage = self._weights * np.vecdot(self.columns @ self.inverse, self.columns)
        self._errors = self.residual * np.sqrt(self._kept) / np.maximum(1 - leverage, _LEAST_SPARE)

    @staticmethod
    def split(value: Floats) -> tuple[Floats, Floats]:
        """Take apart anything laid out as `value` is."""
        return value[:, : -len(value)], value[:, -len(value) :]

    def influence(self, slopes: Floats) -> Floats:
        """Return each row's influence on some figures (last axis), from their slopes in `value`."""
        by_coef, by_cov = self.split(slopes)

        def of_target(j: int) -> Floats:
            rows = (self.inverse @ by_coef[j]).T @ self.columns.T
            rows *= self._errors[j]
            squares = self.residual * self.residual[j] - self.cov[j, :, None]
            rows += np.dot(by_cov[j].T / self.total, squares)
            return rows.T

        return reduce(np.add, map(of_target, range(len(self.residual))))


class Ratio:
    """The ratios of the weighted totals of two arrays of shape (n, m); zero over an empty total."""

    def __init__(self, above: Floats, below: Floats, weights: Floats) -> None:
        total = np.where(weights @ below > 0, weights @ below, np.inf)
        self.value = weights @ above / total
        self._rows = (above - self.value * below) / total

    def influence(self, slopes: Floats) -> Floats:
        """As in `Regression`."""
        return np.dot(slopes.T, self._rows.T).T


def linearised(function: Callable[..., Any], at: Sequence[Floats]) -> tuple[Floats, list[Floats]]:
    """Return the vector that a function gives, and its slopes in each argument.

    The steps are imaginary, so that no digits cancel whatever the units (Squire and Trapp 1998).
    """
    arguments = [each.astype(complex) for each in at]
    value, slopes = function(*arguments).real, []
    for each in arguments:
        slopes.append(np.empty((*each.shape, len(value))))
        for place in np.ndindex(each.shape):
            each[place] += _STEP * 1j
            slopes[-1][place] = function(*arguments).imag / _STEP
            each[place] = each[place].real
    return value, slopes


def exact_columns(design: Design, columns: Ints | None = None) -> Ints:
    """Return the exact ones among some of a design's columns, or all; but not the intercept."""
    if design.absorbed is not None:
        raise ValueError(
            "The readings' regression on the covariates takes no absorb=. Write those effects as "
            "terms, such as C(site)."
        )
    columns = np.arange(len(design.names)) if columns is None else columns
    return np.setdiff1d(columns[columns >= design.intercept], design.mismeasured.columns)


def standardised(blocks: Sequence[Floats]) -> tuple[Floats, Floats, Floats]:
    """Return ones beside some columns in standard units, with all their centres and scales."""
    values = np.concatenate([np.zeros((1, len(blocks[0]))), *(block.T for block in blocks)])
    centre = values.mean(axis=1)
    centre[0] = -1.0
    values -= centre[:, None]
    scale = np.sqrt(np.einsum("ji,ji->j", values, values) / values.shape[1])
    scale[scale == 0] = 1.0
    values /= scale[:, None]
    return values.T, centre, scale


def predictors(design: Design, *more: Floats) -> Floats:
    """Return ones, the exact columns and any more, in standard units."""
    exact = exact_columns(design)
    if len(exact) >= design.nobs:
        raise IdentificationError(
            f"This description of the error is adjusted for all {len(exact):,} exact columns, "
            f"which are too many for {design.nobs:,} rows. Use Reliability or Replicates."
        )
    return standardised([design.exog.take(exact), *more])[0]

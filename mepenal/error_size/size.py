"""The covariance D of the measurement error, row by row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.error_size.substudy import Substudy
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import RowVectors
from mepenal.linalg.stacks import factorize
from mepenal.variance.equations import Nuisance, stacked


@dataclass(frozen=True)
class ErrorSize:
    """The entries of D that need not be zero, for k variables and n rows.

    In row ``i``, entry ``e`` is ``D[first[e], second[e]] = params[e] * multipliers[i, e]``.
    The k variances come first, and then the covariances above the diagonal.

    Attributes
    ----------
    names : sequence of str
        The variables.
    first, second : ndarray
        The two variables of each entry.
    params : ndarray
        The weighted mean of each entry over the rows.
    dist : str
        ``"normal"``, ``"laplace"`` or ``"multivariate_laplace"``.
    berkson : bool
        Whether the error is independent of the measured value, rather than of the true one.
    multipliers : ndarray or None
        None when D is the same in all rows.
    influence : ndarray or None
        The estimating equations of `params`, scaled so that the estimate's error is their
        weighted sum over the rows. None when D is given.
    counts : ndarray or None
        The number of readings, by row and variable. The error is the mean of so many errors of
        the law `dist`. None stands for one.
    sizer : callable
        From a part of the design to the size in its rows.
    outside : ndarray or None
        One row for each independent source of error outside the rows, such as a published number:
        the change in `params` at one standard error of it.
    substudies : mapping
        By variable, the rows with further readings that its variance rests on, if it does.
    """

    names: Sequence[str]
    first: Ints
    second: Ints
    params: Floats
    dist: str = "normal"
    berkson: bool = False
    multipliers: Floats | None = None
    influence: Floats | None = None
    counts: Floats | None = None
    sizer: Any = None
    outside: Floats | None = None
    substudies: Mapping[str, Substudy] = field(default_factory=dict)

    def at(self, params: Floats) -> ErrorSize:
        """Return the size at other values of the entries."""
        return replace(self, params=params)

    def shifted(self, change: Floats) -> ErrorSize:
        """Return the size with a change in the entries, in every part of the design."""
        params, k = self.params + change, len(self.names)
        params[:k] = params[:k].clip(0)
        return replace(self, params=params, sizer=lambda part: self.sizer(part).shifted(change))

    def scaled_to(self, variances: Floats) -> ErrorSize:
        """Return the size with other mean variances, and the same correlations and row pattern."""
        k = len(self.names)
        factor = np.sqrt(variances / np.where(self.params[:k] > 0, self.params[:k], np.inf))
        factor = factor[self.first] * factor[self.second]
        params = np.append(variances, (self.params * factor)[k:])
        influence = None if self.influence is None else self.influence * factor
        outside = None if self.outside is None else self.outside * factor
        return replace(self, params=params, influence=influence, outside=outside)

    @property
    def few(self) -> dict[str, Substudy]:
        """The substudies that are too small for Wald's intervals."""
        return {name: each for name, each in self.substudies.items() if each.spread}

    def growth(self, name: str) -> Floats:
        """Return the change in the entries at one standard error of one of their variances."""
        own = self.few[name].spread * np.isin(self.names, name)
        return self.params * (own[self.first] + own[self.second]) / 2

    @cached_property
    def entries(self) -> Floats:
        """The entries by row; one row serves all when D does not vary."""
        return self.params[None] if self.multipliers is None else self.params * self.multipliers

    @property
    def variances(self) -> Floats:
        """The diagonal of D, of shape (1 or n, k)."""
        return self.entries[:, : len(self.names)]

    @property
    def mean(self) -> Floats:
        """D averaged over the rows."""
        return self.matrix(self.params)

    def matrix(self, entries: Floats) -> Floats:
        """Lay out entries (the first axis) as symmetric matrices (the first two)."""
        k = len(self.names)
        matrix = np.zeros((k, k, *entries.shape[1:]))
        matrix[self.first, self.second] = matrix[self.second, self.first] = entries
        return matrix

    def times(self, slopes: Floats) -> Floats:
        """Multiply each row's D by that row's vector; `slopes` has the shape (1 or n, k)."""
        k, entries = len(self.names), self.entries
        if len(entries) == 1 and len(self.params) > k:
            return slopes @ self.mean
        product = (entries[:, :k].T * slopes.T).T
        for j, other, entry in zip(self.first[k:], self.second[k:], entries.T[k:], strict=True):
            product[:, j] += entry * slopes[:, other]
            product[:, other] += entry * slopes[:, j]
        return product

    def along(self, slopes: Floats) -> tuple[Floats, Floats]:
        """Return each row's ``D b``, and the variance ``b'Db`` that it adds to the predictor."""
        shift = self.times(slopes)
        return shift, (shift * slopes).sum(axis=1)

    def stack(
        self, scores: RowVectors, total: Callable[[ErrorSize], Floats], step: float = 1e-4
    ) -> RowVectors:
        """Add to each row's equations its effect on them through D, if that is estimated.

        `total` returns their weighted sum at another size. That is nearly linear in D, so forward
        differences serve, over a `step` that is a share of the variances.
        """
        if self.influence is None or not len(self.params):
            return scores
        base, steps = (
            total(self),
            step * np.sqrt(self.params[self.first] * self.params[self.second]),
        )
        effect = [
            (total(self.at(self.params + change)) - base) / (length or 1)
            for change, length in zip(np.diag(steps), steps, strict=True)
        ]
        return stacked(scores, [Nuisance(self.influence, np.array(effect))])[0]

    def require_classical(self) -> None:
        """Refuse Berkson error, which a correction for classical error would make worse."""
        if self.berkson:
            raise ValueError(
                "This model corrects classical error. Berkson error does not attenuate a slope, so "
                "that correction would add bias. Use Calibration."
            )

    def take(self, rows: Ints, weights: Floats) -> ErrorSize:
        """Return the size, taken as given, in some rows that have these weights."""
        size = replace(
            self, influence=None, counts=None if self.counts is None else self.counts[rows]
        )
        if self.multipliers is None:
            return size
        mean = weights @ self.multipliers[rows] / weights.sum()
        multipliers = self.multipliers[rows] / np.where(mean > 0, mean, 1)
        return replace(size, params=self.params * mean, multipliers=multipliers)

    def subset(self, variables: Ints) -> ErrorSize:
        """Keep some variables, given in increasing order."""
        if len(variables) == len(self.names):
            return self
        kept = np.isin(self.first, variables) & np.isin(self.second, variables)
        return replace(
            self,
            names=[self.names[j] for j in variables],
            first=np.searchsorted(variables, self.first[kept]),
            second=np.searchsorted(variables, self.second[kept]),
            params=self.params[kept],
            multipliers=None if self.multipliers is None else self.multipliers[:, kept],
            influence=None if self.influence is None else self.influence[:, kept],
            counts=None if self.counts is None else self.counts[:, variables],
            outside=None if self.outside is None else self.outside[:, kept],
        )

    def cumulant(self, slopes: Floats) -> tuple[Floats, Floats]:
        """Return each row's log moment generating function, and its gradient.

        Both are NaN beyond the radius within which a Laplace error has one.
        """
        product = self.times(slopes)
        if self.dist == "normal":
            return (product * slopes).sum(axis=1) / 2, product
        room = self._room(product * slopes)
        return -(self.readings * np.log(room)).sum(axis=1), product / room

    def cumulant_curvature(self, slopes: Floats) -> tuple[Floats, Any]:
        """Return its second derivative: entries like D's, plus a multiple of gradient squared."""
        if self.dist == "normal":
            return self.entries, None
        product = self.times(slopes)
        room = self._room(product * slopes)
        if self.dist == "laplace":
            return self.entries / room + (product / room) ** 2 / self.readings, None
        return self.entries / room, 1 / np.ravel(self.readings)

    def _room(self, squares: Floats) -> Floats:
        if self.dist == "multivariate_laplace":
            squares = squares.sum(axis=1, keepdims=True)
        room = 1 - squares / (2 * self.readings)
        return np.where(room > 0, room, np.nan)

    @property
    def readings(self) -> Any:
        """The number of readings behind each independent error."""
        if self.counts is None:
            return 1.0
        return self.counts[:, :1] if self.dist == "multivariate_laplace" else self.counts

    def colour(self, noise: Floats) -> Floats:
        """Turn standard noise of shape (..., k, n) into noise with each row's covariance."""
        if len(self.params) == len(self.names):
            return noise * np.sqrt(self.variances.T)
        if self.multipliers is None:
            return self._root[..., 0] @ noise
        return np.einsum("jli,...li->...ji", self._root, noise)

    @cached_property
    def _root(self) -> Floats:
        root = self.matrix(self.entries.T)
        factorize(root)
        root[np.triu_indices(len(root), 1)] = 0.0
        return root


def joined(sizes: Sequence[ErrorSize], nobs: int) -> ErrorSize:
    """Put side by side the independent errors of different variables, in `nobs` rows."""
    starts = np.cumsum([0, *(len(size.names) for size in sizes)])
    pairs = zip(sizes, starts, strict=False)
    first, second = np.hstack([np.array([size.first, size.second]) + at for size, at in pairs])
    order = np.argsort(first != second, kind="stable")

    def beside(name: str, absent: float, like: str = "params") -> Any:
        held = [getattr(size, name) for size in sizes]
        if all(each is None for each in held):
            return None
        blanks = (np.full((len(getattr(size, like)), nobs), absent).T for size in sizes)
        whole = np.hstack(
            [b if each is None else each for each, b in zip(held, blanks, strict=True)]
        )
        return whole[:, order] if like == "params" else whole

    from scipy.linalg import block_diag

    outside = block_diag(
        *(np.empty((0, len(s.params))) if s.outside is None else s.outside for s in sizes)
    )
    return replace(
        sizes[0],
        names=[name for size in sizes for name in size.names],
        first=first[order],
        second=second[order],
        params=np.concatenate([size.params for size in sizes])[order],
        multipliers=beside("multipliers", 1.0),
        influence=beside("influence", 0.0),
        counts=beside("counts", 1.0, "names"),
        outside=outside[:, order] if len(outside) else None,
        substudies={name: each for size in sizes for name, each in size.substudies.items()},
    )

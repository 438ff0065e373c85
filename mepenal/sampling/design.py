"""How the rows were sampled, and so how their scores add up to a variance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import Matrix, laid_out
from mepenal.sampling.clusters import Strata, TwoWay, at_least
from mepenal.sampling.meat import Meat

#: Each kind of standard error, with the summary's name for it.
COV_TYPES = {
    "jackknife": "adjusted jackknife",
    "HC0": "robust (HC0)",
    "HC1": "robust (HC1)",
    "HC2": "robust (HC2)",
    "HC3": "robust (HC3)",
    "nonrobust": "classical (nonrobust)",
    "cluster": "cluster-robust",
}
_SPELLINGS = {name.lower(): name for name in COV_TYPES} | {"robust": "HC0", "clustered": "cluster"}


@dataclass(frozen=True)
class Sampling:
    """The sampling design, with the kind of standard error that is wanted of it.

    Attributes
    ----------
    nobs : int
        The number of rows.
    weights : ndarray or None
        Sampling weights.
    groups : ndarray or None
        Cluster codes. Folds and resamples keep clusters whole, whatever `cov_type` is.
    n_groups : int or None
        The number of clusters.
    cov_type : str
        One of `COV_TYPES`.
    clustering : Strata, TwoWay or None
        How the clusters are related, unless they are independent and alike.
    absorbed : int or None
        The degrees of freedom that fixed effects took before the fit, if there are any.
    unnested : int
        How many of those a clustered variance loses, as the rest lie within clusters.
    merged : ndarray or None
        The larger cluster of each of the `groups`, if scores are summed by those.
    factors : callable or None
        From a partition's rows to multipliers of their weights, for rows that are not in memory.
    """

    nobs: int
    weights: Floats | None = None
    groups: Ints | None = None
    n_groups: int | None = None
    cov_type: str = "HC0"
    clustering: Strata | TwoWay | None = None
    absorbed: int | None = None
    unnested: int = 0
    merged: Ints | None = None
    factors: Callable[[Any], Floats] | None = None

    @classmethod
    def of(cls, design: Any, cov_type: str) -> Sampling:
        """Describe the rows of a design."""
        known = design.nobs, design.weights, design.groups, design.n_groups
        lost = (None, 0) if design.absorbed is None else design.lost_freedom
        return cls(*known, cov_type, design.clustering, *lost)

    @staticmethod
    def check_type(cov_type: str | None, design: Any, penalised: bool) -> str:
        """Return the kind of standard error that a user asks for, or else the default."""
        has_groups, has_effects = design.groups is not None, design.absorbed is not None
        if cov_type is None:
            return (
                ("cluster" if has_groups else "HC1" if has_effects else "HC0")
                if penalised
                else "jackknife"
            )
        if str(cov_type).lower() not in _SPELLINGS:
            raise ValueError(f"cov_type must be one of {', '.join(COV_TYPES)}; not {cov_type!r}.")
        cov_type = _SPELLINGS[cov_type.lower()]
        if penalised and cov_type == "jackknife":
            raise ValueError("The jackknife is for unpenalised estimates. Leave out cov_type.")
        if has_effects and cov_type in ("HC2", "HC3"):
            raise ValueError(f"{cov_type} needs the leverages of absorbed effects. Use HC1 or C().")
        if cov_type == "cluster" and not has_groups:
            raise ValueError("cov_type='cluster' needs cluster labels: give groups= to the model.")
        return cov_type

    @property
    def name(self) -> str:
        """What a table's footer calls the standard errors."""
        return self.cov_type

    @property
    def label(self) -> str:
        """What a summary calls the standard errors."""
        if self.n_clusters and self.clustering is not None:
            return self.clustering.label
        return COV_TYPES[self.cov_type] + ", by cluster" * bool(self.adjusts and self.n_groups)

    @property
    def adjusts(self) -> bool:
        """Whether the variance is the adjusted jackknife's, where leverage matters."""
        return self.cov_type == "jackknife"

    @property
    def is_conventional(self) -> bool:
        """Whether the field's own factors give the errors, and the jackknife only checks them."""
        return self.clustering is not None or self.absorbed is not None

    @property
    def leverage_power(self) -> float:
        """The power of one less the leverage by which scores are divided."""
        return {"HC2": 0.5, "HC3": 1.0, "jackknife": 1.0}.get(self.cov_type, 0.0)

    @property
    def model_based(self) -> bool:
        """Whether the scores' variance is the one that the model implies."""
        return self.cov_type == "nonrobust"

    @property
    def clusters(self) -> Ints | None:
        """The cluster codes, if scores are summed by cluster."""
        if self.groups is None or self.cov_type not in ("cluster", "jackknife"):
            return None
        return self.groups if self.merged is None else self.merged[self.groups]

    @property
    def n_clusters(self) -> int | None:
        """The number of independent clusters that they are worth."""
        if self.cov_type not in ("cluster", "jackknife"):
            return None
        return self.n_groups if self.clustering is None else self.clustering.rank + 1

    def require_robust(self, reason: str) -> None:
        """Refuse model-based errors, for an estimator that has none."""
        if self.model_based:
            raise ValueError(
                f"{reason}, so there is no model-based covariance. Leave out cov_type='nonrobust'."
            )

    def by_row(self) -> Sampling:
        """Return the design that takes the rows as independent."""
        return replace(self, cov_type="HC0")

    def robust(self) -> Sampling:
        """Return the same design with a sandwich that needs no model and no leverages."""
        if self.model_based or self.leverage_power:
            by_row = "HC0" if self.absorbed is None else "HC1"
            return replace(self, cov_type="cluster" if self.n_clusters else by_row)
        return self

    def textbook(self) -> Sampling:
        """Return the same design with the plain sandwich in place of the jackknife."""
        return self.robust() if self.adjusts else self

    def one_way(self) -> list[Sampling]:
        """Return a design of independent rows or clusters for each way of clustering."""
        plain = replace(self, clustering=None, absorbed=None, unnested=0)
        if self.clustering is None:
            return [plain]
        margins = self.clustering.margins
        return [replace(plain, merged=codes, n_groups=int(codes.max()) + 1) for codes in margins]

    def within(self, part: Any) -> Sampling:
        """Return the design of a partition of the rows, given its weights and groups."""
        return replace(self, nobs=part.nobs, weights=part.weights, groups=part.groups)

    def take(self, rows: Ints) -> Sampling:
        """Keep the rows at some positions."""
        weights, groups = (v if v is None else v[rows] for v in (self.weights, self.groups))
        return replace(self, nobs=len(rows), weights=weights, groups=groups)

    def meat(self, scores: Matrix, diagonal: bool = False) -> Floats:
        """Return the variance of the weighted sum of some scores, with no small-sample factor."""
        return self.total(Meat(scores, self.weights, self.clusters, diagonal))

    def total(self, meat: Meat, definite: bool = True) -> Floats:
        """Return that variance from the gathered scores of all the rows.

        A two-way variance can be negative. If it must be `definite`, it is at least the cells' own.
        """
        if not meat.pieces:
            return meat.squares
        cells, sums = meat.by_cluster()
        if self.clustering is None:
            return meat.square(sums)
        total = self.clustering.total(cells, laid_out(sums), meat.square)
        if definite and isinstance(self.clustering, TwoWay):
            return at_least(total, meat.square(sums) / self.clustering.excess**2)
        return total

    def spare(self, n_params: int) -> int:
        """Return the residual degrees of freedom."""
        return max(self.nobs - n_params - (self.absorbed or 0), 1)

    def factor(self, n_params: int) -> float:
        """Return the small-sample factor of the variance."""
        if not (count := self.n_clusters):
            scaled = self.cov_type == "HC1" or (self.adjusts and self.absorbed is not None)
            return self.nobs / self.spare(n_params) if scaled else 1.0
        if isinstance(self.clustering, Strata):
            return 1.0
        spare = max(self.nobs - n_params - self.unnested, 1)
        return count / max(count - 1, 1) * (self.nobs - 1) / spare

    def residual_share(self, n_params: int) -> float:
        """Return the share of a variance that the sandwich finds in a fit's shrunken residuals."""
        if self.n_clusters:
            return 1.0
        return min(self.factor(n_params) * self.spare(n_params) / self.nobs, 1.0)

    def df(self, n_params: int, has_dispersion: bool = True) -> float:
        """Return the degrees of freedom of tests; infinite for the normal distribution."""
        if count := self.n_clusters:
            if not isinstance(self.clustering, Strata):
                return count - 1
            # R's survey takes one off for each slope, and so can leave none. Yet a slope that
            # varies within PSUs costs next to nothing, so half are always left.
            count = self.clustering.df + 1
            return max(count - n_params, count // 2)
        student = (self.model_based and has_dispersion) or (
            self.absorbed and self.cov_type != "HC0"
        )
        return self.spare(n_params) if student else np.inf

    def folds(self, count: int, classes: Floats | None, seed: int) -> list[Ints]:
        """Deal rows, or whole clusters, into folds that share out strata and a binary outcome."""
        units = np.arange(self.nobs) if self.groups is None else self.groups
        if self.clustering is not None:
            units = max(self.clustering.margins, key=np.max)[units]
        if count > (n_units := int(units.max()) + 1):
            kind = "rows" if self.groups is None else "clusters"
            raise ValueError(f"{count} folds need as many {kind}, and there are {n_units}.")
        order = np.random.default_rng(seed).permutation(n_units)
        if classes is not None:
            shares = np.bincount(units, classes) / np.bincount(units)
            order = order[np.argsort(shares[order], kind="stable")]
        if isinstance(self.clustering, Strata):
            order = order[np.argsort(self.clustering.of_cell[order], kind="stable")]
        labels = np.empty(n_units, dtype=int)
        labels[order] = np.arange(n_units) % count
        return rows_by_label(labels[units])

    def resample(self, rng: np.random.Generator) -> tuple[Ints, Ints | None, Floats | None]:
        """Draw rows, or whole clusters, with replacement.

        Return the rows, and either new cluster codes, one for each copy, or factors of the weights.
        """
        if self.groups is None:
            return rng.integers(self.nobs, size=self.nobs), None, None
        if self.clustering is not None:
            factors = self.clustering.draw(rng)[self.groups]
            return factors.nonzero()[0], None, factors[factors > 0]
        order, sizes = self._by_group
        drawn = rng.integers(len(sizes), size=len(sizes))
        labels = np.arange(len(drawn)).repeat(sizes[drawn])
        shift = sizes.cumsum()[drawn] - sizes[drawn].cumsum()
        return order[np.arange(len(labels)) + shift[labels]], labels, None

    @cached_property
    def _by_group(self) -> tuple[Ints, Ints]:
        assert self.groups is not None
        return np.argsort(self.groups, kind="stable"), np.bincount(self.groups)


def rows_by_label(labels: Ints) -> list[Ints]:
    """Return the rows that carry each label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.diff(labels[order]).nonzero()[0] + 1)


def weights_of(rows: Any) -> Floats:
    """Return the `weights` of anything with `nobs` rows, or ones if it has none."""
    return np.ones(rows.nobs) if rows.weights is None else rows.weights

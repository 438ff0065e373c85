"""What the results of a Cox model add: survival curves, concordance and a test of its form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.display.axes import axes, plain
from mepenal.fitting.estimate import Estimate
from mepenal.inference.coefficients import (
    Coefficients,
    kept,
    need_all_terms,
    need_converged,
    need_estimator,
)
from mepenal.inference.contrasts import Contrasts
from mepenal.linalg.arrays import Floats, Ints
from mepenal.outcomes.risk_sets import RiskSets
from mepenal.sampling.clusters import Strata
from mepenal.variance.wald import wald_pvalue

if TYPE_CHECKING:
    from mepenal.inference.hazards import Baseline, Hazards

_MOST_TIMES = 100
# With their intervals, these take about 4 GiB.
_MOST_CHANCES = 20_000_000


@dataclass(frozen=True, repr=False)
class SurvivalCurves:
    """The chance of no event up to each time, for some rows of true covariates.

    Intervals are pointwise, and are formed on the log of the cumulative hazard.

    Attributes
    ----------
    probabilities : DataFrame
        A row for each row of the data, and a column for each time. It is NaN for an incomplete
        row, and past the end of follow-up.
    """

    probabilities: pd.DataFrame
    _logs: Callable[[], Contrasts]
    _banded: bool

    def __repr__(self) -> str:
        return repr(self.probabilities)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.probabilities, dtype)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the chances with their standard errors and intervals, by row and time."""
        table, logs = self.probabilities, self._logs()
        chances, hazards = table.to_numpy().ravel(), _hazards(logs.effect)
        upper, lower = np.exp(-_hazards(logs.limits(alpha))).T
        columns = {"survival": chances, "se": chances * hazards * logs.bse}
        index = pd.MultiIndex.from_product([table.index.to_flat_index(), table.columns])
        return pd.DataFrame(columns | {"lower": lower, "upper": upper}, index)

    def plot(self, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw each row's curve with its band, on new axes or on `ax`, and return the axes."""
        ax, table = axes(ax), self.probabilities
        order = np.argsort(table.columns)
        times, chances = table.columns[order], table.to_numpy()[:, order]
        lines = [
            ax.step(times, own, where="post", label=plain(label))[0]
            for label, own in zip(table.index, chances, strict=True)
        ]
        if self._banded:
            ends = self.summary_frame(alpha)[["lower", "upper"]].to_numpy().reshape(*table.shape, 2)
            for line, own in zip(lines, ends[:, order], strict=True):
                ax.fill_between(times, *own.T, step="post", color=line.get_color(), alpha=0.2, lw=0)
        ax.set(xlabel="time", ylabel="chance of no event")
        ax.legend()
        return ax


class SurvivalResults(Coefficients):
    """The part of `Results` for ``family="cox"``."""

    def survival(self, data: Any, times: Any = None, *, strata: Any = None) -> SurvivalCurves:
        """Return a Cox model's survival curves, at covariates that are taken as true values.

        Parameters
        ----------
        data : DataFrame, mapping or array
            The covariates, with the columns of any strata and offset.
        times : float or array_like, optional
            The default is the event times, thinned to 100.
        strata : array_like, optional
            Each row's stratum, for a model that was built from arrays.

        Returns
        -------
        SurvivalCurves
            A loaded result gives the curves without intervals.
        """
        from mepenal.inference.hazards import Baseline

        self._need_cox("survival()")
        if isinstance(self._baseline, str):
            raise ValueError(self._baseline)
        baseline, design, estimate = Baseline(**self._baseline), self.model.design, self.estimate
        regressors, offset, index, complete = design.encoder.encode(data)
        if offset is None and design.offset is not None:
            raise ValueError("survival() needs the offset as a column that the model names.")
        times, codes = _times(times, baseline), self._strata(data, strata, len(index))
        if len(index) * len(times) > _MOST_CHANCES:
            raise ValueError(
                f"{len(index):,} rows at {len(times):,} times are more than the limit of "
                f"{_MOST_CHANCES:,} chances. Ask for fewer times, or for some rows at a time."
            )
        known = np.ones(len(index), dtype=bool) if complete is None else complete
        codes, shape = codes[known], (len(index), len(times))
        slots = baseline.slots(np.maximum(codes, 0), times)
        unknown = (codes[:, None] < 0) | (times > baseline.ends[codes, None])

        def spread(values: Floats, before: float) -> Floats:
            whole = np.full(shape, np.nan)
            whole[known] = np.where(unknown, np.nan, np.where(slots < 0, before, values))
            return whole.ravel()

        def logs(params: Floats, baseline: Baseline) -> Floats:
            eta = regressors.dot(params) + (0.0 if offset is None else offset)
            return spread(eta[:, None] + baseline.logs[slots], -np.inf)

        @cache
        def contrasts() -> Contrasts:
            need_all_terms(self, "A survival curve")
            claims = []
            for fit in estimate.fits if self.model.can_fit and estimate.reported.cov else ():
                hazards, values = self._hazards(fit), regressors.take(fit.support)
                found = logs(fit.params, hazards.baseline)
                claims.append(hazards.claim(found, slots.clip(0), values, spread))
            return Contrasts(own, claims)

        own = logs(estimate.params, baseline)
        chances = np.exp(-_hazards(own)).reshape(shape)
        table = pd.DataFrame(chances, index, pd.Index(times, name="time"))
        return SurvivalCurves(table, contrasts, not estimate.reported.separate)

    def concordance(self) -> float:
        """Return Harrell's C for a Cox model: how well the covariates as measured order the events.

        Pairs are compared within strata, and weighted by the product of their weights.
        """
        from mepenal.outcomes.concordance import concordance

        self._need_cox("concordance()")
        design = need_estimator(self, "concordance()").design
        assert design.follow_up is not None
        sets = RiskSets(design.follow_up, design.endog, design.weights)
        eta = design.exog.dot(self.estimate.params)
        return concordance(sets, eta if design.offset is None else eta + design.offset)

    def test_proportional_hazards(self) -> pd.DataFrame:
        """Test whether a Cox model's slopes change with the rank of the event time.

        Returns
        -------
        DataFrame
            The chi-squared ``statistic``, ``df`` and ``pvalue`` of each fitted term, and of all
            of them as ``"(global)"``. Each is the smaller of the robust score test and the
            model's, which is that of Grambsch and Therneau (1994). A survey's p-values must also
            hold in Hotelling's test on its PSUs.
        """
        self._need_cox("test_proportional_hazards()")
        need_estimator(self, "test_proportional_hazards()")
        hazards, terms = self._hazards(self.estimate), self.model.design.terms
        owner = terms.of_column[self.estimate.support]
        if not (self.options.refit and len(owner)) or hazards.inflation.gradient is None:
            raise ValueError(
                "This test needs unpenalised slopes and, if they are corrected, classical error in "
                "linear terms. Use refit=True, or test naive()."
            )
        scores, rows, modelled = hazards.trends()
        variances = hazards.sampling.meat(rows) * hazards.sampling.factor(len(scores)), modelled
        if survey := self.sampling.adjusts and isinstance(self.sampling.clustering, Strata):
            # These scores have a mean of zero in every stratum, so the strata can be ignored.
            psus = self.sampling.one_way()[0].robust()
            squares = psus.meat(rows)
        parts = {terms.names[term]: owner == term for term in np.unique(owner)}
        tests = {}
        for name, part in (parts | {"(global)": owner >= 0}).items():
            own, blocks = scores[part], [variance[np.ix_(part, part)] for variance in variances]
            statistic = min(_squared_length(own, block) for block in blocks)
            pvalue = wald_pvalue(statistic, len(own))
            if survey:
                pvalue = max(pvalue, _hotelling(own, squares[np.ix_(part, part)], psus.n_clusters))
            tests[name] = (statistic, len(own), pvalue)
        return pd.DataFrame.from_dict(tests, "index", columns=["statistic", "df", "pvalue"])

    @cached_property
    def _martingale(self) -> pd.Series:
        """Each row's event less the number expected of it."""
        need_estimator(self, "A Cox model's residual")
        return pd.Series(self._hazards(self.estimate).loss.score, self.model.design.index)

    @kept
    def _baseline(self) -> dict[str, Any] | str:
        """The fields of the `Baseline`, or the reason why there is none."""
        try:
            self._need_cox("survival()")
            need_estimator(self, "survival()")
            return self._hazards(self.estimate).baseline._asdict()
        except ValueError as reason:
            return str(reason)

    def _hazards(self, fit: Estimate) -> Hazards:
        from mepenal.inference.hazards import Hazards

        return Hazards(self, fit)

    def _need_cox(self, purpose: str) -> None:
        if not self.model.family.survival:
            raise ValueError(f"{purpose} is for a Cox model, and this is {self.model.family.name}.")
        need_converged(self, purpose)

    def _strata(self, data: Any, strata: Any, count: int) -> Ints:
        encoder = self.model.design.encoder
        if (encoder.positional and encoder.strata is not None) != (strata is not None):
            raise ValueError("Give strata= if, and only if, the model's Surv() was given strata=.")
        if encoder.strata is None:
            return np.zeros(count, dtype=int)
        if strata is not None:
            data = pd.DataFrame({"strata": np.broadcast_to(strata, count)})
        return encoder.strata_of(data)


def _hazards(logs: Floats) -> Floats:
    """Return cumulative hazards, which stop growing once no chance of survival is left."""
    return np.exp(np.minimum(logs, 10.0))


def _times(times: Any, baseline: Baseline) -> Floats:
    if times is None:
        distinct = np.unique(np.append(baseline.times, 0.0))
        places = np.linspace(0, len(distinct) - 1, _MOST_TIMES).round().astype(int)
        return distinct[np.unique(places)]
    times = np.atleast_1d(times)
    if times.dtype.kind not in "fiu" or times.ndim > 1 or not (len(times) and (times >= 0).all()):
        raise ValueError("times must be a number, or a list of them, of 0 or more.")
    return times.astype(float)


def _hotelling(scores: Floats, squares: Floats, count: Any) -> float:
    """Return the p-value of a sum of clusters' scores. Unequal clusters only raise it."""
    from scipy.special import betaincc

    share, spare = min(_squared_length(scores, squares) / count, 1.0), count - len(scores)
    return betaincc(len(scores) / 2, spare / 2, share) if spare > 0 else 1.0


def _squared_length(scores: Floats, variance: Floats) -> float:
    """Return a chi-squared statistic, whatever the columns' units."""
    scale = np.sqrt(np.abs(variance.diagonal())) + 1e-150
    inverse = np.linalg.pinv(variance / np.outer(scale, scale), 1e-12, hermitian=True)
    return float((scores / scale) @ inverse @ (scores / scale))

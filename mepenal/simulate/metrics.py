"""How well an estimator did over many replications, each figure with its Monte Carlo error."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mepenal.formula.coding import INTERCEPT
from mepenal.linalg.arrays import Flags, Floats

#: The `term` of a figure that describes the whole model.
WHOLE = "all"

_COLUMNS = ["metric", "term", "value", "mc_error", "replications"]


@dataclass(frozen=True)
class Fits:
    """One estimator's fits on one design. Each matrix has a row for each fit that succeeded.

    Attributes
    ----------
    names : sequence of str
        The coefficients, one a column.
    truth, params : ndarray
        Their true values and their estimates.
    bse, lower, upper : ndarray
        Standard errors and 95% limits; NaN where there are none.
    measures : mapping
        The user's own figures, one value a fit.
    failures : collections.Counter
        How often each failure occurred, by its message.
    """

    names: Sequence[str]
    truth: Floats
    params: Floats
    bse: Floats
    lower: Floats
    upper: Floats
    measures: Mapping[str, Floats]
    failures: Counter[str]

    def score(self, terms: Sequence[str] | str | None = None) -> pd.DataFrame:
        """Compute every metric, as `run` describes them.

        Parameters
        ----------
        terms : sequence of str or "all", optional
            The coefficients to describe one by one. The default is those that are not zero.

        Returns
        -------
        DataFrame
            The columns are ``metric``, ``term``, ``value``, ``mc_error`` and ``replications``.
        """
        failed = np.repeat([0.0, 1.0], [len(self.params), self.failures.total()])
        rows = [("failed", WHOLE, *_mean(failed))]
        if len(self.params):
            whole = {**self._whole_model(), **self.measures}
            rows += [(metric, WHOLE, *_mean(values)) for metric, values in whole.items()]
            rows += [row for column in self._columns(terms) for row in self._one_term(column)]
        return pd.DataFrame(rows, columns=_COLUMNS)

    def _columns(self, terms: Sequence[str] | str | None) -> Sequence[int]:
        if terms is None:
            return np.flatnonzero(self.truth.any(axis=0)).tolist()
        if terms == "all":
            return range(len(self.names))
        terms = [terms] if isinstance(terms, str) else terms
        if unknown := set(terms) - set(self.names):
            raise ValueError(f"The design has no coefficient named {min(unknown)!r}.")
        return [self.names.index(term) for term in terms]

    def _covered(self, columns: Flags | int) -> Floats:
        """Score each interval. A dropped coefficient has the point zero for its interval."""
        truth = self.truth[:, columns]
        if np.isnan(self.lower).all():
            return np.full(truth.shape, np.nan)
        inside = (self.lower[:, columns] <= truth) & (truth <= self.upper[:, columns])
        return (inside | (self.params[:, columns] == truth)).astype(float)

    def _whole_model(self) -> dict[str, Floats]:
        slopes = np.array([name != INTERCEPT for name in self.names])
        truth, params = self.truth[:, slopes], self.params[:, slopes]
        real, chosen = truth != 0, params != 0
        tp, fp, fn, tn = (
            (a & b).sum(axis=1, dtype=float) for a in (chosen, ~chosen) for b in (real, ~real)
        )
        margins = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        exact = fp + fn == 0
        return {
            "fp": fp,
            "fn": fn,
            "mcc": np.where(exact, 1.0, _ratio(tp * tn - fp * fn, margins, 0.0)),
            "pdr": _ratio(tp, tp + fn, np.nan),
            "fdr": _ratio(fp, tp + fp, 0.0),
            "size": tp + fp,
            "exact": exact.astype(float),
            "mse": ((params - truth) ** 2).sum(axis=1),
            "coverage": _ratio((self._covered(slopes) * real).sum(axis=1), tp + fn, np.nan),
        }

    def _one_term(self, column: int) -> Iterator[tuple[str, str, float, float, int]]:
        name, estimate = self.names[column], self.params[:, column]
        error = estimate - self.truth[:, column]
        means = {
            "mean": estimate,
            "bias": error,
            "mse": error**2,
            "se": self.bse[:, column],
            "coverage": self._covered(column),
            "selected": (estimate != 0).astype(float),
        }
        for metric, values in means.items():
            yield metric, name, *_mean(values)
        yield "sd", name, *_deviation(error)


def table(scores: pd.DataFrame, *metrics: str, digits: int = 3) -> pd.DataFrame:
    """Lay out the scores of `run` for reading, as "value (Monte Carlo error)".

    Parameters
    ----------
    scores : DataFrame
        What `run` returned.
    *metrics : str
        The columns: a metric of the whole model, or ``"metric:term"`` such as ``"bias:x1"``.
        The default is FP, FN, MCC, MSE, coverage and the share of failures.
    digits : int, default 3
        Decimal places.

    Returns
    -------
    DataFrame
        Text, with one row for each design and estimator.
    """
    metrics = metrics or ("fp", "fn", "mcc", "mse", "coverage", "failed")
    cells: dict[tuple[object, object], dict[str, str]] = {}
    for row in scores.itertuples():
        label = row.metric if row.term == WHOLE else f"{row.metric}:{row.term}"
        text = f"{row.value:z.{digits}f} ({row.mc_error:.{digits}f})" if row.replications else ""
        cells.setdefault((row.design, row.estimator), {})[str(label)] = text
    index = pd.MultiIndex.from_tuples(list(cells), names=["design", "estimator"])
    rows = [[found.get(metric, "") for metric in metrics] for found in cells.values()]
    return pd.DataFrame(rows, index=index, columns=list(metrics))


def _ratio(top: Floats, bottom: Floats, undefined: float) -> Floats:
    return np.divide(top, bottom, out=np.full(len(top), undefined), where=bottom > 0)


def _mean(values: Floats) -> tuple[float, float, int]:
    """Return the mean of the values present, its standard error and their number."""
    values = values[~np.isnan(values)]
    count = len(values)
    error = values.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
    return values.mean() if count else np.nan, error, count


def _deviation(values: Floats) -> tuple[float, float, int]:
    """Return the standard deviation, with an error that does not assume normal tails."""
    count = len(values)
    if count < 2:
        return np.nan, np.nan, count
    variance, error, _ = _mean((values - values.mean()) ** 2 * count / (count - 1))
    deviation = np.sqrt(variance)
    return deviation, error / (2 * deviation) if deviation else 0.0, count

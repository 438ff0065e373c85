"""A fit's mean over its own rows, when some columns of the data are set to other values."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.fitting.estimate import Estimate
from mepenal.formula.expression import Expression
from mepenal.inference.coefficients import Coefficients, need_rows
from mepenal.inputs.columns import is_numeric
from mepenal.inputs.messages import unknown_column
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.table import Table
from mepenal.outcomes.families import Gaussian
from mepenal.sampling.design import weights_of

#: New values for columns of the data: one for all the rows, or one for each.
type Setting = Mapping[str, Any]


class Inputs:
    """Which of the data's columns each regressor of a fit is built from.

    Attributes
    ----------
    spans : list of Span
        The pieces of the encoder that either fit holds.
    """

    def __init__(self, results: Coefficients) -> None:
        self.results, model = results, results.model
        self.design = model.without_drift(model.design) if model.can_fit else model.design
        self.encoder = encoder = self.design.encoder
        if results.estimate.details.knots is not None or results.model.mean_at is not None:
            raise ValueError(
                "This model's mean is no function of a linear predictor. Use get_prediction(), "
                "or plot_curve() for a local polynomial."
            )
        held = {*results.estimate.support.tolist(), *results.estimate.reported.support.tolist()}
        self.spans = [span for span in encoder.spans() if not held.isdisjoint(span.places)]

    def behind(self, columns: Ints) -> list[str]:
        """Return the data columns that some regressors are built from."""
        wanted = set(columns.tolist())
        spans = (span for span in self.spans if not wanted.isdisjoint(span.places))
        return list(dict.fromkeys(name for span in spans for name in span.reads))

    def check(self, names: Iterable[str]) -> None:
        """Refuse a name that is no data column behind the fit."""
        known = {name for span in self.spans for name in span.reads}
        for name in names:
            if name in self.encoder.columns and name not in known:
                raise ValueError(f"{name!r} is not in the fitted model. Fit with it in keep=.")
            if name not in known:
                raise ValueError(unknown_column(name, self.encoder.columns))

    def values(self, name: str) -> Any:
        """Return a data column in the rows of the fit."""
        if not self.results.model.can_fit:
            raise ValueError(f"A saved result cannot average over {name}. Give its value in at=.")
        need_rows(self.results, "Effects")
        if name in (design := self.design).mismeasured.stated and not design.instruments.width:
            return design.mismeasured.stated[name]
        return design.column(name)

    def levels(self, name: str) -> list[Any] | None:
        """Return the levels of a column that is coded as a factor, the reference level first."""
        has_rows = self.results.model.can_fit
        for factor in self.encoder.factors.values():
            if (levels := factor.levels) is None or factor.columns != [name]:
                continue
            plain = factor.code is None or factor.code.startswith((f"C({name},", f"C({name})"))
            if set(self.values(name).tolist()) == set(levels) if has_rows else plain:
                first = factor.reference
                return [levels[first], *levels[:first], *levels[first + 1 :]]
        if has_rows:
            values = self.values(name)
            if not is_numeric(values) or values.dtype == bool:
                return sorted(set(values.tolist()), key=str)
        return None

    def is_discrete(self, name: str) -> bool:
        """Whether a column is a factor or has two values, so that no error can be added to it."""
        if self.levels(name) is not None:
            return True
        values = self.values(name)
        return bool(np.isin(values, (values.min(), values.max())).all())

    def quantiles(self, name: str, levels: Any) -> Any:
        """Return a column's weighted quantiles."""
        values, weights = self.values(name).astype(float), self.design.weights
        if weights is None:
            return np.quantile(values, levels)
        order = np.argsort(values)
        return values[order][(weights[order].cumsum() / len(order)).searchsorted(levels)]

    def span(self, name: str) -> list[float]:
        """Return a column's mean, between the ends of its middle 95%."""
        low, high = self.quantiles(name, [0.025, 0.975]).tolist()
        return [low, float(np.average(self.values(name), weights=self.design.weights)), high]

    @cached_property
    def noisy(self) -> dict[str, list[str]]:
        """The mismeasured data columns, each with the variables that stand for it."""
        roles, found = self.design.mismeasured, dict[str, list[str]]()
        if self.results.estimate.details.structural is not None:
            return found  # A control function is for omitted causes, and takes the data as true.
        exact = self.behind(np.setdiff1d(np.arange(self.encoder.width), roles.columns))
        candidates = [name for name in self.behind(roles.columns) if name not in exact]
        if not self.results.model.can_fit:
            return {name: [name] for name in candidates}
        columns = self.encoder.columns
        for variable in roles.stated:
            factors = (f for f in self.encoder.factors.values() if _within(f.name, variable))
            reads = [variable] if variable in columns else [c for f in factors for c in f.columns]
            for name in dict.fromkeys(reads or Expression(variable, columns).columns):
                if name in candidates:
                    found.setdefault(name, []).append(variable)
        return found


def _within(factor: str, variable: str) -> bool:
    """Whether a variable is a factor, one of its columns, or a product with it."""
    return any(
        part == factor or part.startswith(factor + "[") for part in [variable, *variable.split(":")]
    )


class Scenarios:
    """The mean of the outcome, or the part of the linear predictor that one column moves.

    Parameters
    ----------
    inputs : Inputs
    column : str, optional
        If given, only the terms that read it are summed, and no link is applied.
    pooled : bool
        Whether to average the regressors, as statsmodels does at the mean, and not the means.
    """

    def __init__(self, inputs: Inputs, column: str | None = None, pooled: bool = False) -> None:
        self.inputs, self.pooled, self.whole = inputs, pooled, column is None
        self.family = inputs.results.model.family if self.whole else Gaussian()
        spans = [span for span in inputs.spans if self.whole or column in span.reads]
        self.encoder = inputs.encoder.only(spans, inputs.encoder.intercept and self.whole)
        self.places = np.array(
            [*range(self.encoder.intercept), *(j for s in spans for j in s.places)]
        )
        if np.isnan(inputs.results.estimate.params[self.places]).any():
            raise ValueError(
                "This effect rests on a coefficient that separation leaves infinite. Merge sparse "
                "levels, or leave out the rows that are predicted perfectly."
            )
        self.columns, self._data = self.encoder.columns, dict[str, Any]()

    def table(self, setting: Setting) -> Table:
        """Build the regressors; they have one row if the setting leaves nothing to vary."""
        for name in self.columns:
            if name not in setting and name not in self._data:
                self._data[name] = self.inputs.values(name)
        data = {
            name: setting[name] if name in setting else self._data[name] for name in self.columns
        }
        count = max(np.size(values) for values in data.values())
        if self.whole and self.inputs.design.offset is not None:
            count = self.inputs.design.nobs
        data = {name: v if np.ndim(v) else np.full(count, v) for name, v in data.items()}
        encoded = self.encoder.encode(data)
        if encoded.complete is not None:
            raise ValueError("The values at which to take an effect cannot be missing.")
        return encoded.regressors

    def mean(self, fit: Estimate, setting: Setting, weights: Any = 1.0) -> Floats:
        """Return the average of `weights` times the mean, and then its derivatives.

        They are in the coefficients of the support and, last, in a control function's scale.
        """
        table, design = self.table(setting), self.inputs.design
        shares = np.ones(1) if table.nobs == 1 else weights_of(design) / design.nobs
        eta = table.dot(fit.params[self.places])
        if self.whole and design.offset is not None:
            eta += design.offset
        if self.pooled:
            eta = np.full(table.nobs, shares @ eta)
        shares, by_eta, by_control = shares * weights, 1.0, 0.0
        if self.whole and (structural := fit.details.structural) is not None:
            eta, by_eta, by_control = structural.predictor(self.family, eta)
        slopes, gradient = shares * self.family.slope(eta), np.zeros(len(fit.params))
        gradient[self.places] = np.concatenate([b.T @ (slopes * by_eta) for b in table.blocks])
        value = shares @ self.family.mean(eta)
        return np.r_[value, gradient[fit.support], np.sum(slopes * by_control)]

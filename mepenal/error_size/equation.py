"""The calibration equation: the true values' regression on the readings and the exact columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mepenal.design.design import Design
from mepenal.design.measurement import measured_in
from mepenal.error_size.occasions import CRITICAL_VALUE, by_occasion, row_means, scatter
from mepenal.error_size.regression import Ratio, Regression, linearised, standardised
from mepenal.error_size.size import ErrorSize
from mepenal.errors import Reference
from mepenal.exceptions import IdentificationError
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.sampling.design import Sampling, weights_of

_ALL = slice(None)


class Source(NamedTuple):
    """An estimate, and the design's rows that it rests on; None for those of an outside study."""

    estimate: Regression | Ratio
    rows: Ints | slice | None


class CalibrationEquation:
    """The linear law of the true values, as a function of a few regressions and of the size.

    Parameters
    ----------
    design, sampling
        The main study.
    size : ErrorSize
        That of the variables to calibrate; zero for those with references.
    exact : ndarray
        The exact columns to adjust for.
    reference : Reference or None
        The references of some of the variables.
    noisy : bool
        False if the references are true values.

    Attributes
    ----------
    columns, centre, scale : ndarray
        Ones, the exact columns and the readings, as ``(values - centre) / scale``.
    own : ndarray
        The positions of the variables with references.
    unknown : ndarray
        Marks the variables whose scatter about the equation is unknown, and is taken as zero.
    selective : bool
        Whether the outcome decided who is in the substudy.
    shared : float or None
        The outcome of all its members, if so and they have only one. The law is then given that.
    """

    def __init__(
        self,
        design: Design,
        sampling: Sampling,
        size: ErrorSize,
        exact: Ints,
        reference: Reference | None = None,
        noisy: bool = True,
    ) -> None:
        self.design, self.sampling, self.size, self.noisy = design, sampling, size, noisy
        self.names = [*(design.names[column] for column in exact), *size.names]
        measured, self.first = measured_in(design, size.names), len(exact) + 1
        self.columns, self.centre, self.scale = standardised([design.exog.take(exact), measured])
        self.weights, readings = weights_of(design), {} if reference is None else reference.readings
        self.own = np.flatnonzero([name in readings for name in size.names])
        self.unknown, self.selective = np.zeros(len(size.names), dtype=bool), False
        self.shared: float | None = None
        self.carries_error = len(self.own) > 0 and getattr(reference, "carry", "") == "error"
        self.sources: dict[str, Source] = {}
        if self.carries_error or len(self.own) < len(size.names):
            self.sources["main"] = Source(self._readings_in(self.columns, self.weights), _ALL)
        if reference is not None and len(self.own):
            self._add_substudy(reference)

    def law(self, values: dict[str, Any]) -> tuple[Floats, Floats]:
        """Return the coefficients of `columns`, one row a variable, and the covariance left.

        The true values are in the standard units of their readings. `values` may be complex.
        """
        size, own, first, k = self.size, self.own, self.first, len(self.size.names)
        error, block = np.zeros((k, k), values["size"].dtype), np.ix_(own, own)
        error[size.first, size.second] = error[size.second, size.first] = values["size"]
        error /= np.outer(self.scale[first:], self.scale[first:])
        if len(own):
            fit, left = self._given_readings(values)
        if self.carries_error:
            # Turn the regression round: reading = bias + gain * true + error.
            level, spread = Regression.split(values["spread"])
            slopes = fit[:, first:]
            true_cov = left + slopes @ spread @ slopes.T
            gain = np.linalg.solve(true_cov, slopes @ spread).T
            error[block] = spread - gain @ true_cov @ gain.T
            bias = level - gain @ (fit[:, :first] + slopes @ level)
        coef, cov = np.eye(k, first + k, first, error.dtype), error.copy()
        if "main" in values and not size.berkson:
            level, spread = Regression.split(values["main"])
            pull = np.linalg.solve(spread, error).T
            coef += np.hstack([pull @ level, -pull])
            cov -= pull @ error
        if self.carries_error:
            back = np.eye(k, dtype=error.dtype)
            back[block] = np.linalg.inv(gain)
            coef[own, :first] -= bias
            return back @ coef, back @ cov @ back.T
        if len(own):
            coef[own], cov[own] = fit, fit[:, first:] @ error
            cov[:, own], cov[block] = cov[own].T, left
        return coef, cov

    @property
    def values(self) -> dict[str, Floats]:
        """The estimate of each source, and the size's entries."""
        found = {name: source.estimate.value for name, source in self.sources.items()}
        return found | {"size": self.size.params}

    def slopes(self, figures: Callable[[dict[str, Any]], Floats]) -> tuple[Floats, list[Floats]]:
        """Return some figures that are a function of `values`, and their slopes in each."""
        names, values = zip(*self.values.items(), strict=True)
        return linearised(lambda *at: figures(dict(zip(names, at, strict=True))), values)

    def influence(self, by_source: list[Floats]) -> tuple[Floats, Floats]:
        """Return the influence on some figures of the design's rows, and of outside sources."""
        *slopes, by_size = by_source
        inside, outside = np.zeros((by_size.shape[1], self.design.nobs)), []
        for (estimate, rows), own in zip(self.sources.values(), slopes, strict=True):
            if own.any() and rows is None:
                outside.append(estimate.influence(own))
            elif own.any():
                for total, added in zip(inside, estimate.influence(own).T, strict=True):
                    total[rows] += added
        inside = inside.T
        if self.size.influence is not None:
            inside += self.size.influence @ by_size
        people = np.sum(outside, axis=0) if outside else inside[:0]
        numbers = inside[:0] if self.size.outside is None else self.size.outside @ by_size
        return inside, np.concatenate([people, numbers])

    def variances(self, by_source: list[Floats], rows: Flags | bool = True) -> Floats:
        """Return those of some figures, from any outside sources and the `rows` that are marked."""
        inside, outside = self.influence(by_source)
        inside = self.sampling.meat((inside.T * rows).T, diagonal=True)
        return self.sampling.factor(self.first) * inside + (outside**2).sum(axis=0)

    def most_scatter(self) -> Floats:
        """Return the covariance left if the single references had no error of their own."""
        cov, unknown = self.law(self.values)[1], self.unknown[self.own]
        places = self.own[unknown]
        whole = Regression.split(self.values["references"])[1]
        cov[np.ix_(places, places)] = whole[np.ix_(unknown, unknown)]
        return cov

    def require_strength(self) -> None:
        """Refuse references that the substudy does not show to be related to their readings."""
        estimate = self.sources["references"].estimate
        assert isinstance(estimate, Regression)
        for j, place in enumerate(self.own.tolist()):
            column = self.first + (j if self.carries_error else place)
            slopes = np.zeros((*estimate.value.shape, 1))
            slopes[j, column] = 1.0
            by_source = [np.zeros((*value.shape, 1)) for value in self.values.values()]
            by_source[list(self.sources).index("references")] = slopes
            variance = self.variances(by_source).item()
            if (square := estimate.coef[j, column] ** 2) < CRITICAL_VALUE * variance:
                raise IdentificationError(
                    f"In the substudy, the reference's slope on {self.size.names[place]} is only "
                    f"{np.sqrt(square / variance):.1f} standard errors from zero. The correction "
                    "divides by that slope, so it needs a larger substudy or a better reading."
                )

    def _readings_in(self, columns: Floats, weights: Floats) -> Regression:
        return Regression(columns[:, : self.first], columns[:, self.first :].T, weights)

    def _add_substudy(self, reference: Reference) -> None:
        names, own, outside = self.size.names, self.own, reference.outside
        wanted = {names[j]: reference.readings[names[j]] for j in own.tolist()}
        readings = by_occasion(wanted, outside or self.design.extra)
        member = np.asarray((~np.isnan(readings)).any(axis=0).all(axis=0))
        units = self.centre[self.first + own, None], self.scale[self.first + own, None]
        readings = (readings[..., member] - units[0]) / units[1]
        if outside:
            raw = np.array([np.zeros(len(member)), *(outside[name,] for name in self.names)]).T
            rows, weights = None, np.ones(member.sum())
            columns = (raw[member] - self.centre) / self.scale
        else:
            rows = np.flatnonzero(member)
            weights, columns = self.weights[rows], self.columns[rows]
        if self.carries_error:
            columns = columns[:, np.append(np.arange(self.first), self.first + own)]
        fit = (row_means(readings), weights, "rows with a reference")
        estimate = Regression(columns, *fit, needed=columns.shape[1])
        if self.carries_error:
            self.sources["spread"] = Source(self._readings_in(columns, weights), rows)
        if not outside and self.noisy and (outcome := self._selected_by(member)) is not None:
            # Given the outcome too the substudy is a fair sample, and all rows average it out.
            self.selective, endog = True, outcome[1]
            if np.ptp(endog[member]):
                estimate = Regression(np.column_stack([columns, endog[member]]), *fit)
                self.sources["outcome"] = Source(outcome[0], _ALL)
            else:
                self.shared = float(self.design.endog[member][0])
        self.sources["references"] = Source(estimate, rows)
        if self.noisy:
            pairs = np.indices((len(own),) * 2).reshape(2, -1)
            products, freedom, overlap, counts = scatter(readings, *pairs)
            self.sources["within"] = Source(Ratio(products, freedom, weights), rows)
            self.sources["overlap"] = Source(Ratio(overlap, np.ones_like(overlap), weights), rows)
            self.unknown[own] = (counts > 1).sum(axis=0) < 2
        if self.carries_error and self.unknown.any():
            raise IdentificationError("carry='error' needs people with two reference readings.")

    def _selected_by(self, member: Flags) -> tuple[Regression, Floats] | None:
        """Return the outcome's regression and its values, if its residuals predict membership."""
        endog = self.design.endog
        endog = (endog - endog.mean()) / (endog.std() or 1)
        fit = Regression(self.columns, endog[None], self.weights)
        scores = fit.residual[0] * (member - self.weights @ member / len(member))
        limit = CRITICAL_VALUE * self.sampling.meat(scores[:, None]).item()
        return (fit, endog) if (self.weights @ scores) ** 2 > limit else None

    def _given_readings(self, values: dict[str, Any]) -> tuple[Floats, Floats]:
        """Return the substudy's equation, and the true values' covariance about it."""
        fit, left = Regression.split(values["references"])
        if "outcome" in values:
            (level, variance), slope = Regression.split(values["outcome"]), fit[:, -1:]
            fit, left = fit[:, :-1] + slope @ level, left + slope @ variance @ slope.T
        if self.noisy:
            left = left - (values["within"] * values["overlap"]).reshape(left.shape)
        known = ~self.unknown[self.own]
        return fit, left * np.outer(known, known)

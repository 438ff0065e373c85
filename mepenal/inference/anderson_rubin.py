"""Tests and confidence sets that hold however weak the instruments are."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, optimize

from mepenal.display.tables import Printable, Report, TextTable, degrees, number, pvalue, statistic
from mepenal.estimators.weak.reduced import Reduced, pooled_stage, with_products
from mepenal.exceptions import EstimationError
from mepenal.fitting.problem import Problem
from mepenal.inference.coefficients import Coefficients, on_fitted_rows
from mepenal.inference.debias import double_selection
from mepenal.inference.diagnostics import added_variable_test
from mepenal.inputs.messages import listing
from mepenal.least_squares.first_stage import FirstStage, instrument_directions
from mepenal.linalg.arrays import Floats, Ints
from mepenal.outcomes.outcome import Outcome
from mepenal.variance.wald import Statistic, check_alpha, wald_pvalue

# Evenly spaced angles, as multiples of a scale: close together near 0, and reaching any size.
_STEPS = np.tan(np.linspace(-1, 1, 61)[1:-1] * np.pi / 2)
_FAR = 1e9
# The covariance of the moments has the square of this many entries.
_MOST_MOMENTS = 3000


class AndersonRubin(Printable):
    """A joint test of the mismeasured coefficients, and a confidence set for each.

    Attributes
    ----------
    value : Series
        The coefficients under the null hypothesis.
    statistic, df, df_denom, pvalue : float
        The test, as an F statistic.
    alpha : float
        One minus the sets' level.
    """

    def __init__(self, results: Coefficients, alpha: float, value: Any) -> None:
        check_alpha(alpha)
        reduced = _reduced_form(results := on_fitted_rows(results))
        names = results.params.index[reduced.columns[1:]]
        self.alpha, self.value = alpha, _null_values(value, names)
        self._linear = None
        if results.model.family.linear:
            self._linear = LinearTest(Reduced(reduced), robust=not results.sampling.model_based)
            test = self._linear.test(self.value.to_numpy())
        elif self.value.any():
            raise ValueError(
                "Only 0 can be tested in this family: at any other value the mean depends on the "
                "unknown spread of the true covariate. Use value=0."
            )
        else:
            instruments = reduced.sample.row_values(instrument_directions(reduced))
            exact = results.model.design.exog.columns(reduced.exact)
            test = added_variable_test(results, exact, instruments)
        self.statistic, self.df, self.df_denom, self.pvalue = test

    @cached_property
    def sets(self) -> dict[str, list[tuple[float, float]]]:
        """Each coefficient's intervals, which can be none, several or unbounded.

        Only the Gaussian family has them.
        """
        if self._linear is None:
            return {}
        names = enumerate(self.value.index)
        return {name: self._linear.confidence_set(j, self.alpha) for j, name in names}

    def conf_int(self) -> pd.DataFrame:
        """Return the shortest interval that holds each set; NaN where the set is empty."""
        if not self.sets:
            raise ValueError("Only the Gaussian family has Anderson-Rubin sets; see pvalue.")
        ends = [(s[0][0], s[-1][1]) if s else (np.nan, np.nan) for s in self.sets.values()]
        return pd.DataFrame(ends, list(self.sets))

    def summary(self) -> Report:
        """Describe the test and the sets."""
        null = listing(f"{name} = {value:g}" for name, value in self.value.items())
        facts = [
            ["Null hypothesis", null],
            [f"F({degrees(self.df, self.df_denom)})", statistic(self.statistic)],
            ["p-value", pvalue(self.pvalue)],
        ]
        level = f"{100 * (1 - self.alpha):g}% set for"
        facts += [[f"{level} {name}", _describe(pieces)] for name, pieces in self.sets.items()]
        notes = ["The test holds however weak the instruments are, provided that they are valid."]
        if not self.sets:
            notes.append("Only the Gaussian family has confidence sets.")
        elif not all(self.sets.values()):
            notes.append("An empty set means that no coefficient agrees with all the instruments.")
        elif np.isinf(self.conf_int()).any(axis=None):
            notes.append("An unbounded set means that the instruments may not identify the term.")
        return Report("Anderson-Rubin test", [TextTable(facts)], notes)


def _reduced_form(fit: Coefficients) -> FirstStage:
    """Regress the outcome, then each mismeasured column, on all instruments and exact columns.

    Nothing here depends on the selection, unless the exact columns are too many for the rows.
    """
    model, options, estimate = fit.model, fit.options, fit.estimate
    design, roles, stage = model.design, model.design.mismeasured, estimate.first_stage
    exact = np.setdiff1d(np.arange(design.exog.width), roles.columns)
    capacity = Outcome(model.family, design.endog).capacity(design.nobs)
    if options.penalty is not None and len(exact) > capacity:
        problem = Problem.of(design, options, model.family)
        controls = double_selection(model, problem, estimate)[1].common
        exact = exact[np.isin(design.terms.of_column[exact], list(controls))]
    elif fit.estimate.separate:
        exact = stage.exact
    outcome = design.exog.width + design.instruments.width
    stage, instruments = with_products(design, stage, np.arange(design.exog.width, outcome))
    units = fit.sampling.n_clusters or design.nobs
    if len(exact) + len(instruments) >= stage.sample.room or len(instruments) >= units:
        raise EstimationError(
            f"{len(instruments)} instruments and {len(exact)} exact columns are too many for the "
            "Anderson-Rubin test, which needs more rows than both and more clusters than "
            "instruments. Fit with fewer instruments."
        )
    varying = roles.columns[stage.sample.spread[roles.columns] > 0]
    return pooled_stage(stage, np.append(outcome, varying), exact, instruments)


class LinearTest:
    """The test of Anderson and Rubin (1949), and the sets that come of inverting it.

    The statistic measures how well the instruments predict ``y - x b``. Under classical errors it
    has an F distribution. Otherwise its variance is estimated from the residuals under the null
    hypothesis, and it is chi-squared (Stock and Wright 2000). The set for one of several
    coefficients minimises over the others, each of which costs a degree of freedom (Guggenberger,
    Kleibergen, Mavroeidis and Chen 2012).
    """

    def __init__(self, reduced: Reduced, robust: bool) -> None:
        self.reduced, self.moments, self.products = reduced, reduced.moments, reduced.products
        self.robust, (self.count, width), sample = robust, self.moments.shape, reduced.sample
        self.df = np.inf if robust else sample.spare(len(reduced.stage.exact) + self.count)
        if not robust:
            errors = sample.values(reduced.swept - reduced.directions @ self.moments)
            self.noise = errors.T @ errors / self.df
            return
        if self.moments.size > _MOST_MOMENTS:
            raise EstimationError(
                f"{self.count} instruments for {width - 1} mismeasured columns are too many for a "
                "robust Anderson-Rubin test. Fit with fewer, or with 'nonrobust' errors."
            )
        self.noise = reduced.noise

    def test(self, value: Floats) -> Statistic:
        """Test that the mismeasured coefficients equal `value`."""
        contrast = self.reduced.contrast(value)
        return Statistic.f(self._statistic(contrast)[0], self.count, self.df)

    def confidence_set(self, index: int, alpha: float) -> list[tuple[float, float]]:
        """Return, as intervals in order, the values of one coefficient that are not rejected."""
        place, width = index + 1, len(self.products)
        others = np.delete(np.arange(width), [0, place])

        def excess(value: float) -> float:
            least = self._profile(place, value, others)
            return wald_pvalue(least, self.count - len(others), self.df) - alpha

        grid = self._grid(index)
        inside = np.array([excess(value) >= 0 for value in grid])
        ends = [
            optimize.brentq(excess, grid[i], grid[i + 1], xtol=1e-12, maxiter=500)
            for i in np.flatnonzero(inside[:-1] != inside[1:])
        ]
        ends = [-np.inf] * int(inside[0]) + ends + [np.inf] * int(inside[-1])
        pieces = self.reduced.naive[index] + self.reduced.units[index] * np.reshape(ends, (-1, 2))
        return [(float(lower), float(upper)) for lower, upper in pieces]

    def _grid(self, index: int) -> Floats:
        """Spread values round the naive estimate, and round the one that is least rejected."""
        inverse = np.linalg.pinv(self.moments[:, 1:].T @ self.moments[:, 1:])
        two_stage = inverse @ self.moments[:, 1:].T @ self.moments[:, 0]
        contrast = np.append(1.0, -two_stage)
        noise = np.mean(np.atleast_2d(self.noise @ contrast @ contrast).diagonal())
        se = np.sqrt(noise * inverse[index, index])
        best = self._minimise(np.eye(len(self.products)))[1]
        centres = [-best[index + 1] / best[0]] if abs(best[0]) > 1 / _FAR else []
        around = [_STEPS, two_stage[index] + se * _STEPS, centres, [-_FAR, _FAR]]
        return np.unique(np.concatenate(around))

    def _profile(self, place: int, value: float, others: Ints) -> float:
        span = np.eye(len(self.products))[:, np.append(0, others)]
        span[[0, place], 0] = np.array([1.0, -value]) / np.hypot(1.0, value)
        return self._minimise(span)[0] if len(others) else self._statistic(span[:, 0])[0]

    def _minimise(self, span: Floats) -> tuple[float, Floats]:
        """Return the smallest statistic among the contrasts in a span, and its contrast."""
        span = span @ _whitening(span.T @ self.products @ span)
        explained = self.moments @ span
        # This minimises the classical statistic, and is the start for the robust one.
        coordinates = linalg.eigh(explained.T @ explained)[1][:, 0]

        def objective(coordinates: Floats) -> tuple[float, Floats]:
            value, gradient = self._statistic(span @ coordinates)
            return value, gradient @ span

        if self.robust:
            coordinates = optimize.minimize(objective, coordinates, jac=True, method="L-BFGS-B").x
        return objective(coordinates)[0], span @ coordinates

    def _statistic(self, contrast: Floats) -> tuple[float, Floats]:
        """Return the Wald form of the statistic, and its gradient."""
        moment, half = self.moments @ contrast, self.noise @ contrast
        if self.robust:
            weighted = np.linalg.solve(half @ contrast, moment)
            spread = weighted @ np.tensordot(weighted, half, 1)
        else:
            weighted = moment / (half @ contrast)
            spread = (weighted @ weighted) * half
        return float(moment @ weighted), 2 * (weighted @ self.moments - spread)


def _whitening(products: Floats) -> Floats:
    values, vectors = np.linalg.eigh(products)
    kept = values > 1e-14 * values[-1]
    return vectors[:, kept] / np.sqrt(values[kept])


def _null_values(value: Any, names: pd.Index) -> pd.Series:
    if hasattr(value, "keys"):
        value = [value.get(name, np.nan) for name in names]
    values = np.asarray(value, dtype=float)
    if values.shape not in ((), (len(names),)) or not np.isfinite(values).all():
        raise ValueError(f"value must be a number, or one for each of {listing(names)}.")
    return pd.Series(np.broadcast_to(values, len(names)), names)


def _describe(pieces: list[tuple[float, float]]) -> str:
    def piece(lower: float, upper: float) -> str:
        left, right = "(" if math.isinf(lower) else "[", ")" if math.isinf(upper) else "]"
        return f"{left}{number(lower)}, {number(upper)}{right}"

    return " and ".join(piece(*ends) for ends in pieces) or "empty"

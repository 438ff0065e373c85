"""The first stage of a model with ``errors=``: how the true values follow from the readings."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mepenal.display.tables import Printable, Report, TextTable, number
from mepenal.error_size.equation import CalibrationEquation, Source
from mepenal.error_size.regression import Regression
from mepenal.exceptions import FAILURES
from mepenal.formula.coding import INTERCEPT
from mepenal.inference.coefficients import Coefficients
from mepenal.linalg.arrays import Floats, Ints

# Each variable has an equation in all the others, and each row an influence on every coefficient.
_MOST_VARIABLES = 10
# The share of the weight that makes a row or cluster heavy. It bounds the number of refits.
_HEAVY = 0.01


class CalibrationResults(Printable):
    """The linear regression of each true value on the readings and the fitted exact columns.

    Attributes
    ----------
    params, bse : DataFrame
        The calibration equation and its standard errors: a row for each predictor, a column for
        each mismeasured variable.
    attenuation : DataFrame
        Each variable's ``estimate`` and ``std_err`` of the slope on its own reading, which is
        the regression dilution ratio.
    reliability : DataFrame
        The same for the squared correlation of the reading and the true value, unadjusted. Under
        classical error that is Var(true) / Var(measured). One reference leaves it unknown.
    """

    def __init__(self, results: Coefficients) -> None:
        self.results = results
        model: Any = results.model
        names = list(model.errors.variables)
        if len(names) > _MOST_VARIABLES:
            raise ValueError(
                f"The first stage is reported for at most {_MOST_VARIABLES} mismeasured variables, "
                f"and there are {len(names)}."
            )
        same = model.exog_names == list(model.design.names)
        columns = results.estimate.support if same else np.arange(len(model.design.names))
        calibrate = partial(model.linear_calibration, columns, results.options)
        equation = calibrate()
        k, predictors = len(names), [INTERCEPT, *equation.names]
        figures = np.array(_with_errors(equation, calibrate if results.sampling.adjusts else None))
        self.params, self.bse = (
            pd.DataFrame(each[k:].reshape(k, -1).T, predictors, names) for each in figures
        )
        reliability = np.where(equation.unknown, np.nan, figures[:, :k]).T
        own = np.array([np.diag(each.iloc[-k:]) for each in (self.params, self.bse)]).T
        self.reliability = pd.DataFrame(reliability, names, ["estimate", "std_err"])
        self.attenuation = pd.DataFrame(own, names, ["estimate", "std_err"])

    def summary(self) -> Report:
        """Print the equation and the two ratios, with standard errors in parentheses."""
        lines = [
            (name, self.params.iloc[j], self.bse.iloc[j]) for j, name in enumerate(self.bse.index)
        ]
        for label, frame in (
            ("Attenuation factor", self.attenuation),
            ("Reliability", self.reliability),
        ):
            lines.append((label, frame["estimate"], frame["std_err"]))
        rows = []
        for label, values, errors in lines:
            rows.append([label, *map(number, values)])
            rows.append(["", *("" if np.isnan(each) else f"({number(each)})" for each in errors)])
        header = ["", *(f"true {name}" for name in self.params)]
        notes = [
            "Standard errors are in parentheses.",
            "The attenuation factor is adjusted for the other predictors; the reliability is not.",
        ]
        if self.reliability["estimate"].isna().any():
            notes.append("A reliability needs two reference readings.")
        table = TextTable(rows, header, rule_after=len(rows) - 4)
        return Report("First stage: the calibration equation", [table], notes)


def _with_errors(
    equation: CalibrationEquation, refit: Callable[[Ints], CalibrationEquation] | None
) -> tuple[Floats, Floats]:
    """Return the figures and their standard errors.

    A heavy row or cluster draws the fit to itself, which hides its influence. So, given `refit`,
    the change on leaving it out takes the place of that influence, as in the jackknife.
    """
    value, by_source = equation.slopes(_figures(equation))
    design, light, squares = equation.design, np.ones(equation.design.nobs, dtype=bool), 0.0
    if refit is not None and not equation.sampling.is_conventional:
        units = np.arange(design.nobs) if design.groups is None else design.groups
        for unit in np.flatnonzero(np.bincount(units, equation.weights) > _HEAVY * design.nobs):
            with suppress(*FAILURES):
                rest = refit(np.flatnonzero(units != unit))
                squares += (_figures(rest)(rest.values) - value) ** 2
                light &= units != unit
    errors = np.sqrt(equation.variances(by_source, light) + squares)
    # What the user gave as exact is left with a rounding error.
    return value, np.where(errors < 1e-10 * np.abs(value), 0.0, errors)


def _figures(equation: CalibrationEquation) -> Callable[[dict[str, Any]], Floats]:
    """Return what finds the reliabilities, and then the equations in the user's units."""
    columns, first, k = equation.columns, equation.first, len(equation.size.names)
    centre, scale, weights = equation.centre, equation.scale, equation.weights
    fitted = equation.law(equation.values)[0]
    pairs = np.concatenate([fitted @ columns.T, columns[:, first:].T])
    moments = Regression(columns[:, :1], pairs, weights)
    equation.sources["moments"] = Source(moments, slice(None))
    # The covariances of the columns with the predictions and readings carry a change in the former.
    cross = moments.residual * weights @ columns / len(columns)
    referenced = np.isin(np.arange(k), equation.own)

    def figures(values: dict[str, Any]) -> Floats:
        (coef, left), cov = equation.law(values), Regression.split(values["moments"])[1]
        change, measured = (coef - fitted) @ cross.T, cov.diagonal()[k:]
        true = cov.diagonal()[:k] + 2 * change.diagonal() + left.diagonal()
        general = (cov.diagonal(k) + change.diagonal(k)) ** 2 / (true * measured)
        share = values["size"][:k] / scale[first:] ** 2 / (measured * (1 - 1 / len(columns)))
        additive = 1 / (1 + share) if equation.size.berkson else 1 - share
        coef = coef * scale[first:, None] / scale
        coef[:, 0] += centre[first:] - coef[:, 1:] @ centre[1:]
        return np.append(np.where(referenced, general, additive), coef)

    return figures

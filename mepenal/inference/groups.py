"""The contrasts between groups of a variable's true values, from a smooth fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.design.design import Design
from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Estimate
from mepenal.formula.factors import Factor, learn_factor
from mepenal.formula.products import NonlinearTerms
from mepenal.inference.coefficients import Coefficients
from mepenal.inference.contrasts import Contrasts
from mepenal.inference.scenarios import Inputs
from mepenal.inference.true_values import TrueLaw, UnknownLaw, least_squares
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Floats
from mepenal.linalg.table import Table
from mepenal.outcomes.families import Family
from mepenal.sampling.design import weights_of
from mepenal.selection.blocks import Terms

# The outer groups' means rest on the tails, where a natural spline is straight. The customary
# outer knots, at 5% and 95%, shrink a parabola's contrasts by 8%, and these by half as much.
_KNOTS = np.array([0.005, 0.15, 0.5, 0.85, 0.995])
_CELLS, _MOST_STEPS = 60, 50


class Grouping(NamedTuple):
    """The cuts, each group's share of the rows, its contrast with the first, and the fit behind."""

    cuts: Floats
    shares: Floats
    contrasts: Contrasts
    fit: Estimate


def group(inputs: Inputs, name: str, levels: Floats | None, cuts: Floats | None) -> Grouping:
    """Group a column at some `cuts`, or else at the quantiles of some `levels`."""
    results, design = inputs.results, inputs.results.model.design
    own = [(reads, places) for _, reads, places in inputs.pieces if name in reads]
    if others := sorted({column for reads, _ in own for column in reads} - {name}):
        raise ValueError(
            f"{name} interacts with {listing(others)}, so no one table holds. Fit each subgroup, "
            "or leave out the interaction."
        )
    support = results.estimate.reported.support
    exact = design.exog.take(np.setdiff1d(support, np.concatenate([places for _, places in own])))
    if not design.mismeasured.names:
        cuts = inputs.quantiles(name, levels) if cuts is None else cuts
        return _as_measured(results, exact, inputs.values(name), cuts)
    if (
        list(design.mismeasured.stated) != [name]
        or design.instruments.width
        or not results.model.integrates
    ):
        raise ValueError(
            "grouped() needs a Calibration fit in which the grouped variable, named as in errors=, "
            f"is the only mismeasured one; this {type(results.model).__name__} fit has "
            f"{listing(list(design.mismeasured.stated))}. Cut an exact column in the formula."
        )
    if results.model.family.survival:
        raise ValueError(f"A corrected Cox model has no risk to average. Use effect({name!r}).")
    try:
        return _by_true_value(results, exact, TrueLaw(results, [name]), levels, cuts)
    except UnknownLaw as reason:
        raise ValueError(f"The groups are of true values, and {reason}. Use effect().") from None


def _as_measured(results: Coefficients, exact: Floats, values: Floats, cuts: Floats) -> Grouping:
    """Fit the groups' indicators, as nothing is mismeasured."""
    design = results.model.design
    members = cuts.searchsorted(values)[:, None] == np.arange(len(cuts) + 1)
    shares = _checked(weights_of(design) @ members / design.nobs, design)
    fit = _refit(results, _with_columns(design, exact, 1.0 * members[:, 1:]))
    rows = np.vstack([np.zeros(len(fit.params)), np.eye(len(fit.params))[-len(cuts) :]])
    return Grouping(cuts, shares, Contrasts.linear(fit, rows), fit)


def _by_true_value(
    results: Coefficients, exact: Floats, law: TrueLaw, levels: Any, cuts: Any
) -> Grouping:
    """Fit a spline, average its mean within each group and row, and regress that on the groups."""
    design, family, (name,) = results.model.design, results.model.family, law.names
    weights, reach = weights_of(design), 6 * np.sqrt(max(c[2].max() for c in law.components))
    centres = [law.fitted + centre for _, centre, _ in law.components]
    edges = np.linspace(np.min(centres) - reach, np.max(centres) + reach, 3 * _CELLS)
    cdf = np.array([weights @ law.below(edge) for edge in edges]) / design.nobs
    cuts = np.interp(levels, cdf, edges) if cuts is None else cuts
    low, *knots, high = np.interp(_KNOTS, cdf, edges).tolist()
    code = f"cr(x, knots={knots}, lower_bound={low}, upper_bound={high})[:, 1:]"
    readings, spline = design.mismeasured.stated[name], Factor(f"spline({name})", ["x"], code)
    basis = learn_factor(spline, {"x": readings}, pd.RangeIndex(design.nobs)).values
    smooth, count = _with_columns(design, exact, basis), basis.shape[1]
    products, factors = [((spline.name, True),)], {spline.name: spline}
    roles = replace(
        design.mismeasured,
        names=smooth.names[-count:],
        values=Table(design.nobs, [basis]),
        columns=exact.shape[1] + np.arange(count),
        variable=np.arange(count),
        nonlinear=f"{spline.name} is a curve",
        recipe=NonlinearTerms({name: "x"}, design.measured, (), products, factors, {}, {}),
    )
    fit = _refit(results, replace(smooth, mismeasured=roles))

    # Cells are short where the rows are many, and none straddles a cut.
    edges = np.union1d(
        np.r_[edges[::3], cuts], np.interp(np.arange(1, _CELLS) / _CELLS, cdf, edges)
    )
    middles = (edges[1:] + edges[:-1]) / 2
    curve = spline.evaluate({"x": middles}, pd.RangeIndex(len(middles)))
    offset = np.zeros(design.nobs) if design.offset is None else design.offset
    rest, below = exact @ fit.params[:-count] + offset, law.below(edges[0])
    # By group and row: its chance, and the sums of the mean, its slope and that times the spline.
    sums = np.zeros((len(cuts) + 1, design.nobs, 3 + count))
    for edge, cell, at in zip(edges[1:], cuts.searchsorted(middles), curve, strict=True):
        chance, below = -below + (above := law.below(edge)), above
        eta = rest + at @ fit.params[-count:]
        sums[cell, :, :2] += np.column_stack([chance, chance * family.mean(eta)])
        sums[cell, :, 2:] += np.outer(chance * family.slope(eta), np.r_[1, at])
    shares = _checked(sums[..., 0] @ weights / design.nobs, design)
    cell, row = np.nonzero(sums[..., 0] > 1e-12)
    chance, means = sums[cell, row, 0], sums[cell, row, 1:] / sums[cell, row, :1]
    gradient = np.column_stack([means[:, 1:2] * exact[row], means[:, 2:]])[:, fit.support]
    columns = np.column_stack([np.eye(len(shares))[cell], exact[row]])
    found = _project(family, columns, means[:, 0], gradient, chance * weights[row], offset[row])
    found = found[: len(shares)] - found[0]
    return Grouping(cuts, shares, Contrasts.of(fit, lambda _: (found[:, 0], found[:, 1:])), fit)


def _project(
    family: Family, columns: Floats, mean: Floats, gradient: Floats, weights: Floats, offset: Floats
) -> Floats:
    """Fit a model to fractional outcomes; return its coefficients beside their derivatives."""
    eta = family.predictor(mean.clip(1e-10, 1 - 1e-10) if family.binary else mean)
    for _ in range(_MOST_STEPS):
        slope = np.maximum(family.slope(eta), 1e-100)
        working = eta - offset + (mean - family.mean(eta)) / slope
        targets = np.column_stack([working, gradient / slope[:, None]])
        found = least_squares(columns, targets, weights * family.information(eta))
        before, eta = eta, columns @ found[:, 0] + offset
        if family.linear or np.abs(eta - before).max() < 1e-7:
            return found
    raise EstimationError("The groups' contrasts have no finite estimate. Use fewer groups.")


def _with_columns(design: Design, exact: Floats, added: Floats) -> Design:
    exog = Table(design.nobs, [exact, added])
    names = [f"column {j}" for j in range(exog.width)]
    return replace(design, exog=exog, names=names, terms=Terms.single(names))


def _refit(results: Coefficients, design: Design) -> Estimate:
    fit = results.model.estimate(design, results.options.unpenalised())
    if not fit.converged:
        raise EstimationError(
            "The fit behind the groups has no solution. Use fewer groups or terms."
        )
    return fit


def _checked(shares: Floats, design: Design) -> Floats:
    if (shares * design.nobs < 0.5).any():
        raise ValueError(
            f"Group {shares.argmin() + 1} of {len(shares)} holds no rows. Use fewer quantiles, or "
            "cuts that lie within the data."
        )
    return shares

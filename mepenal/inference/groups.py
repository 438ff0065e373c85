"""The contrasts between groups of a variable's true values, from a smooth fit."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.design.design import Design
from mepenal.error_size.occasions import CRITICAL_VALUE, TOLERABLE_BIAS, by_occasion
from mepenal.errors import Replicates
from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Estimate
from mepenal.formula.factors import Factor, learn_factor
from mepenal.formula.products import NonlinearTerms
from mepenal.inference.coefficients import Coefficients
from mepenal.inference.contrasts import Contrasts
from mepenal.inference.scenarios import Inputs
from mepenal.inference.true_values import TrueLaw, UnknownLaw, least_squares
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.table import Table
from mepenal.outcomes.families import Family
from mepenal.sampling.design import weights_of
from mepenal.selection.blocks import Terms
from mepenal.variance.covariance import Covariance

# The outer groups' means rest on the tails, where a natural spline is straight. The customary
# outer knots, at 5% and 95%, shrink a parabola's contrasts by 8%, and these by half as much.
_KNOTS = np.array([0.005, 0.15, 0.5, 0.85, 0.995])
_CELLS, _SHORT_CELLS, _MOST_STEPS = 80, 25, 50
# So many rows place a quantile to within 0.1% of the rows.
_TYPICAL = 500
# The mixture takes a growing error for skew. In simulations, that moved a contrast by up to this
# share of the contrasts' range, times the growth, times the error's share of the variance.
_BIAS_PER_GROWTH = 2 / 3


class Grouping(NamedTuple):
    """The cuts, each group's share of the rows, its contrast with the first, and the fit behind."""

    cuts: Floats
    shares: Floats
    contrasts: Contrasts
    fit: Estimate


def group(inputs: Inputs, name: str, levels: Floats | None, cuts: Floats | None) -> Grouping:
    """Group a column at some `cuts`, or else at the quantiles of some `levels`."""
    results, design = inputs.results, inputs.results.model.design
    own = [(reads, places) for _, reads, places in inputs.spans if name in reads]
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
    growth, cause = _growth(results)
    uneven = EstimationError(
        f"The groups need an error of one size at all values of {name}, but {cause}. Put the "
        "readings on a scale where it is even, such as their logs: the quantiles hold the same "
        "people on any scale."
    )
    try:
        found = _by_true_value(results, exact, TrueLaw(results, [name]), levels, cuts)
    except UnknownLaw as reason:
        raise ValueError(f"The groups are of true values, and {reason}. Use effect().") from None
    except EstimationError as error:
        raise (uneven if growth else error) from None
    share = _BIAS_PER_GROWTH * growth * (1 - results.estimate.details.reliability[name])
    if (share * np.ptp(found.contrasts.effect) > TOLERABLE_BIAS * found.contrasts.bse[1:]).any():
        raise uneven
    return found


def _growth(results: Coefficients) -> tuple[float, str]:
    """Return the share by which the error's variance visibly changes over a standard deviation."""
    errors, design = results.model.errors.parts[0], results.model.design
    if not isinstance(errors, Replicates):  # A proportional error in a skewed variable has about 1.
        cause = "the outcome suggests that it grows (if it does not, fit with method='mixture')"
        return 1.0 if results.estimate.details.error_grows else 0.0, cause
    readings = by_occasion(errors.readings, errors.outside or design.extra)[:, 0]
    readings = readings[:, paired := np.isfinite(readings).sum(axis=0) > 1]
    levels, spread = np.nanmean(readings, axis=0), np.nanvar(readings, axis=0, ddof=1)
    products = (levels - levels.mean()) * (spread - spread.mean())
    alone = errors.outside or design.groups is None
    sums = products if alone else np.bincount(design.groups[paired], products)
    revealed = sums.sum() ** 2 > CRITICAL_VALUE * sums @ sums
    growth = abs(products.mean()) / levels.std() / spread.mean() if revealed else 0.0
    return growth, "the scatter of its repeated readings changes with their mean"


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
    design, family = results.model.design, results.model.family
    few, ones = _typical_rows(law), np.ones(_TYPICAL)
    reach = 6 * np.sqrt(max(c[2].max() for c in law.components)) + 1e-6 * np.ptp(law.fitted)
    centres = [law.fitted + centre for _, centre, _ in law.components]
    grid = np.linspace(np.min(centres) - reach, np.max(centres) + reach, _CELLS)

    def quantiles(law: TrueLaw, levels: Floats) -> Floats:
        return np.interp(levels, law.below(grid[:, None], few).mean(axis=1), grid)

    def borders(law: TrueLaw) -> Floats:
        return quantiles(law, levels) if cuts is None else cuts

    # Cells are short where the rows are many; a long tail takes two rounds.
    for _ in range(2):
        grid = np.union1d(grid, quantiles(law, np.arange(0.5, _SHORT_CELLS) / _SHORT_CELLS))
    spline, fit = _fit_spline(results, exact, law, quantiles(law, _KNOTS))
    inner, outer = np.split(fit.params, [exact.shape[1]])
    offset = np.zeros(design.nobs) if design.offset is None else design.offset

    def table(law: TrueLaw, rows: Any, weights: Floats) -> tuple[Floats, Floats]:
        """Return the groups' shares, and their contrasts beside the derivatives of those."""
        edges, own = np.union1d(grid, ends := borders(law)), exact[rows]
        middles = (edges[1:] + edges[:-1]) / 2
        curve = spline.evaluate({"x": middles}, pd.RangeIndex(len(middles)))
        rest, below = own @ inner + offset[rows], law.below(edges[0], rows)
        # By group and row: the chance, and sums of the mean, its slope and that times the spline.
        sums = np.zeros((len(ends) + 1, 3 + len(outer), len(own)))
        for edge, cell, at in zip(edges[1:], ends.searchsorted(middles), curve, strict=True):
            chance, below = -below + (above := law.below(edge, rows)), above
            eta = rest + at @ outer
            sums[cell, :2] += chance, chance * family.mean(eta)
            sums[cell, 2:] += np.outer(np.r_[1, at], chance * family.slope(eta))
        shares = _checked(sums[:, 0] @ weights / len(own), design)
        cell, row = np.nonzero(sums[:, 0] > 1e-12)
        chance, means = sums[cell, 0, row], sums[cell, 1:, row] / sums[cell, :1, row]
        gradient = np.column_stack([means[:, 1:2] * own[row], means[:, 2:]])[:, fit.support]
        columns, weights = (
            np.column_stack([np.eye(len(shares))[cell], own[row]]),
            chance * weights[row],
        )
        found = _project(family, columns, means[:, 0], gradient, weights, offset[rows][row])
        return shares, found[: len(shares)] - found[0]

    shares, found = table(law, slice(None), law.weights)
    contrasts = Contrasts.of(fit, lambda _: (found[:, 0], found[:, 1:]))
    # The fit's errors hold the law's effect on the curve, but not on the groups. A wider law
    # flattens the curve and parts the groups, so adding the two variances errs on the safe side.
    sampling = results.options.sampling(design)
    added = law.variance(lambda moved: table(moved, few, ones)[1][:, 0], sampling)
    claims = [replace(claim, cov=_widened(claim.cov, added)) for claim in contrasts.claims]
    return Grouping(borders(law), shares, replace(contrasts, claims=claims), fit)


def _typical_rows(law: TrueLaw) -> Ints:
    """Return rows of equal weight, at evenly spaced quantiles of the fitted true values."""
    order = np.argsort(law.fitted[:, 0])
    shares = law.weights[order].cumsum() / len(order)
    return order[shares.searchsorted((np.arange(_TYPICAL) + 0.5) / _TYPICAL)]


def _fit_spline(
    results: Coefficients, exact: Floats, law: TrueLaw, knots: Floats
) -> tuple[Factor, Estimate]:
    """Fit a natural spline beside the exact columns, under the law that it is averaged over."""
    design, (name,), (low, *inside, high) = results.model.design, law.names, knots.tolist()
    code = f"cr(x, knots={inside}, lower_bound={low}, upper_bound={high})[:, 1:]"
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
    # The deviance cannot choose the first stage here: under the wrong one, the spline bends to fit
    # the outcome just as well.
    method = "auto" if law.berkson else "mixture"
    return spline, _refit(results, replace(smooth, mismeasured=roles), method=method, density=None)


def _widened(cov: Covariance, added: Floats) -> Covariance:
    """Add to the variances, and keep the correlations and the degrees of freedom."""
    factors = np.sqrt(1 + np.nan_to_num(added / (cov.bse**2 + 1e-300)))
    floors = tuple(_widened(each, added) for each in cov.floors)
    return replace(cov, axes=factors[:, None] * cov.axes, floors=floors)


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


def _refit(results: Coefficients, design: Design, **settings: Any) -> Estimate:
    options = results.options.unpenalised(settings={**results.options.settings, **settings})
    fit = results.model.estimate(design, options)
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

"""Fits of other families than the Gaussian, to columns that are taken as exact."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.crossvalidation import Fold
from mepenal.core.estimate import Estimate, Note
from mepenal.core.families import Family
from mepenal.core.glm import GLMLoss, GLMPoint
from mepenal.core.linalg import occupied
from mepenal.core.matrices import combined, cross_products
from mepenal.core.rows import weights_of
from mepenal.core.sandwich import Meat
from mepenal.core.selection import Selection
from mepenal.exceptions import ConvergenceWarning, CovarianceWarning, SeparationWarning
from mepenal.models.covariance import TOO_DENSE, covariance
from mepenal.models.regression import Regression

_FEW_COUNTS = Note(
    "A few large counts carry this fit, so its robust standard errors are too small. See "
    "bootstrap().",
    CovarianceWarning,
)


def glm_estimate(
    regression: Regression, family: Family, selection: Selection | None, columns: Ints
) -> Estimate:
    """Fit some columns by maximum likelihood, or keep the penalised fit, and add the sandwich."""
    design, options = regression.design, regression.options
    penalised = selection if selection is not None and not options.refit else None
    if penalised is not None and not regression.can_cover(penalised):
        estimate = regression.report(selection, columns, penalised.params, None, [TOO_DENSE], False)
        return flag_separation(regression, estimate, penalised.separating)
    basis = Basis.orthonormal(regression.sample, columns)
    loss, everything = GLMLoss(basis, family, design.endog, design.offset), np.arange(len(columns))
    coef = loss.origin() if selection is None else basis.coordinates(selection.params)
    separating, converged = columns[:0] if selection is None else selection.separating, True
    if penalised is None:
        minimum = loss.minimize(everything, coef)
        coef, converged = minimum.coef, minimum.converged
        if minimum.runaway is not None:
            separating = loss.columns_along(minimum.runaway)
    cov, notes = None, []
    if not converged and not len(separating):
        notes = [Note("Newton's method did not converge.", ConvergenceWarning)]
    elif options.covariance and not len(separating):
        point = loss.at(everything, coef)
        curvature, meat = _equations(point, options.cov_type)
        penalty = None if penalised is None else penalised.curvature
        cov, notes = covariance(basis, curvature, meat, options.cov_type, penalty)
        robust = options.cov_type != "nonrobust"
        if robust and family.name == "poisson" and loss.rests_on_few(point.rows):
            notes.append(_FEW_COUNTS)
    estimate = regression.report(selection, columns, basis.params(coef), cov, notes, False)
    estimate.converged &= converged
    return flag_separation(regression, estimate, separating)


def flag_separation(regression: Regression, estimate: Estimate, separating: Ints) -> Estimate:
    """Name the columns that have no finite estimate, and give no number for those in the model."""
    if not len(separating):
        return estimate
    design = regression.design
    culprits = separating[_separate_alone(design.exog.take(separating), design.endog > 0)]
    text = (
        f"Separation: some outcomes are predicted perfectly by "
        f"{regression.listing(culprits if len(culprits) else separating)}, so no finite estimate "
        "exists. Merge sparse levels, remove the term, or use penalty='lasso' with refit=False."
    )
    estimate.notes.append(Note(text, SeparationWarning))
    estimate.converged, estimate.cov = False, None
    if np.isin(separating, estimate.support).all():
        estimate.params[separating] = estimate.params[: int(design.intercept)] = np.nan
    return estimate


def _separate_alone(values: Floats, events: Ints) -> Ints:
    """Mark the columns whose values among events and among the other rows do not overlap."""
    ones, zeros = values[events], values[~events]
    if not len(zeros):
        return np.zeros(values.shape[1], dtype=bool)
    apart = (ones.min(axis=0) >= zeros.max(axis=0)) | (ones.max(axis=0) <= zeros.min(axis=0))
    return apart | (ones.min(axis=0) == ones.max(axis=0))


def _equations(point: GLMPoint, cov_type: str) -> tuple[Floats, Meat]:
    loss, family = point.loss, point.loss.family
    if cov_type != "nonrobust":
        scores = point.values * point.rows.score[:, None]
        return point.curvature(), Meat(scores, loss.weights, loss.groups)
    information, dispersion = family.information(point.eta), 1.0
    squares = cross_products(point.values, loss.weigh(information))
    if family.has_dispersion:
        pearson = loss.weigh(point.rows.score**2 / information).sum()
        dispersion = pearson / max(loss.nobs - len(squares), 1)
    return squares / loss.nobs, Meat.expected(dispersion * squares, loss.nobs)


def glm_folds(
    regression: Regression, family: Family, train: Callable[[Regression], GLMLoss]
) -> Iterator[Fold]:
    """Train a model without each fold in turn, and score it on that fold.

    A training sample keeps the held-out rows with a weight of zero, so the loss has their values.
    """
    for held_out in regression.held_out(stratify=family.name == "binomial"):
        sample, test = regression.sample.without(held_out)
        yield _fold(train(replace(regression, sample=sample)), held_out, weights_of(test))


def _fold(loss: GLMLoss, held_out: Ints, weights: Floats) -> Fold:
    family, endog = loss.family.rows(held_out), loss.endog[held_out]
    offset = 0.0 if loss.offset is None else loss.offset[held_out]

    def error(coefs: Floats) -> Floats:
        used = occupied(coefs)
        predictors = combined(loss.values(used)[held_out], coefs[:, used].T).T + offset
        losses = np.array([family.loss(endog, eta).value for eta in predictors])
        return 2 * (losses - family.least_loss(endog)) @ weights / weights.sum()

    return Fold(loss, weights.sum(), error)

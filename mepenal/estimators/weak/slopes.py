"""Estimates of the mismeasured slopes with less bias than two-stage least squares."""

from typing import NamedTuple

import numpy as np

from mepenal.estimators.weak.reduced import Reduced
from mepenal.estimators.weak.scores import jackknife_products
from mepenal.estimators.weak.selected import SelectedScore
from mepenal.estimators.weak.sets import ANGLES, contrasts_at
from mepenal.linalg.arrays import Floats, Ints

#: Each estimator, with the summary's name for it.
METHODS = {"2sls": "2SLS", "liml": "LIML", "fuller": "Fuller (1)"}


class Slopes(NamedTuple):
    """Some slopes, and how much their equations' Jacobian exceeds that of 2SLS, per row."""

    values: Floats
    excess: Floats


def k_class(reduced: Reduced, method: str) -> Slopes:
    """Return LIML's slopes, Fuller's (1977), or HFUL's (Hausman and others 2012).

    Each takes a multiple of the columns' products off their products through the instruments.
    """
    from scipy.linalg import eigh

    nobs, explained = reduced.sample.room, reduced.moments.T @ reduced.moments
    through = jackknife_products(reduced) if method == "hful" else explained
    least = eigh(through, reduced.products, eigvals_only=True)[0]
    if method == "hful":
        share = (least - (1 - least) / nobs) / (1 - (1 - least) / nobs)
        products = through - share * reduced.products
    else:
        spare = reduced.sample.spare(len(reduced.stage.projections[0].predictors))
        kappa = 1 / (1 - least) - (method == "fuller") / spare
        products = (1 - kappa) * reduced.products + kappa * explained
    values = reduced.naive + reduced.units * np.linalg.solve(products[1:, 1:], products[1:, 0])
    scale = reduced.scale[1:]
    return Slopes(values, (products - explained)[1:, 1:] * np.outer(scale, scale))


def best_instrument(reduced: Reduced, candidates: Ints) -> tuple[Ints, Floats]:
    """Return the instruments, and their coefficients, that fit best at a slope which is kept.

    Unlike those that fit x itself, they were not chosen for their share of its error.
    """
    test = SelectedScore(reduced, candidates)
    # The second grid finds a set that is narrower than the first one's steps.
    first = reduced.moments[:, 1]
    centre, error = first @ reduced.moments[:, 0] / (first @ first), (first @ first) ** -0.5
    near = centre + 2 * error * np.hypot(1, centre) / reduced.sample.nobs**0.5 * np.tan(ANGLES[::4])
    pvalues, explained, coefs = test.search(contrasts_at(np.append(ANGLES[::2], np.arctan(near))))
    best = coefs[np.where(pvalues >= min(0.05, pvalues.max()), explained, -1.0).argmax()]
    return test.instruments[best != 0], best[best != 0]


def instrumented_by(reduced: Reduced, instruments: Ints, coefs: Floats) -> Slopes:
    """Return the slope that has one combination of some columns as its instrument."""
    outcome, own = (
        reduced.sample.root[:, instruments] @ coefs @ reduced.sample.values(reduced.swept)
    )
    return Slopes(reduced.naive + reduced.units * outcome / own, np.zeros((1, 1)))

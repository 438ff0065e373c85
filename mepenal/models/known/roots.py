"""The root of corrected equations that belongs to the naive fit."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.roots import Evaluation, find_root
from mepenal.exceptions import EstimationError

_TOLERANCE, _HALVINGS, _QUICK_PROGRESS = 1e-8, 5, 0.1
_SHORTEST_STRIDE = 1 / 64
_REACH, _LEAST_REACH = 0.5, 0.25


def follow_root(
    evaluate: Callable[[float, Floats], Evaluation],
    naive: Floats,
    attenuation: Floats,
    start: Floats | None,
    name: str,
) -> Floats:
    """Follow a root from the naive fit, as the error grows from nothing to its full size.

    Corrected equations can have several roots, and vanish at infinity. The first stride is the
    whole way, from `start` or from the calibration estimate; it is halved whenever it fails.

    Parameters
    ----------
    evaluate : callable
        From a share of the error's variance, and coefficients, to the equations.
    naive : ndarray
        The root at a share of zero.
    attenuation : ndarray
        The error's part of the working columns' mean products.
    start : ndarray or None
        A guess at the root.
    name : str
        What to call the equations if they have no root.
    """
    if start is not None and (root := _root_near(partial(evaluate, 1.0), start)) is not None:
        return root
    identity = np.eye(len(naive))
    coef, reached, stride = naive, 0.0, 1.0
    while reached < 1:
        share = min(reached + stride, 1.0)
        guess = np.linalg.solve(identity - share * attenuation, coef - reached * attenuation @ coef)
        root = _root_near(partial(evaluate, share), guess)
        if root is not None:
            coef, reached = root, share
        elif (stride := (share - reached) / 2) < _SHORTEST_STRIDE:
            raise EstimationError(
                f"The {name} has no solution on these data: the one that starts at the naive fit "
                f"vanishes at about {reached:.0%} of the error's variance. Check the size of the "
                "error, fit fewer terms, or use Calibration or SIMEX."
            )
    return coef


def _root_near(evaluate: Callable[[Floats], Evaluation], guess: Floats) -> Floats | None:
    """Return a root at which the equations fall in every direction, as at a maximum."""
    # A longer leap could land on another branch. The intercept's size is no guide to that.
    reach = _REACH * np.linalg.norm(guess[-max(len(guess) - 1, 1) :]) + _LEAST_REACH

    def within_reach(coef: Floats) -> Evaluation:
        if np.linalg.norm(coef - guess) <= reach:
            return evaluate(coef)
        return coef * np.nan, lambda: np.diag(coef * np.nan)

    with np.errstate(all="ignore"):
        coef, inverse = find_root(within_reach, guess, _TOLERANCE, _HALVINGS, _QUICK_PROGRESS)
    return None if inverse is None or (np.linalg.eigvals(inverse).real <= 0).any() else coef

"""The root of corrected equations that belongs to the naive fit."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.exceptions import EstimationError

#: The summed equations, and a function that gives their Jacobian at the same point.
Evaluation = tuple[Floats, Callable[[], Floats]]

_TOLERANCE = 1e-8
_MOST_STEPS = 40
_SHORTEST_STEP = 1 / 16
_SHORTEST_STRIDE = 1 / 64
_REACH, _LEAST_REACH = 0.5, 0.25
# A Jacobian is kept for as long as each step is this much shorter than the last.
_QUICK_PROGRESS = 0.1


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
    if start is not None and (root := _newton(partial(evaluate, 1.0), start)) is not None:
        return root
    identity = np.eye(len(naive))
    coef, reached, stride = naive, 0.0, 1.0
    while reached < 1:
        share = min(reached + stride, 1.0)
        guess = np.linalg.solve(identity - share * attenuation, coef - reached * attenuation @ coef)
        root = _newton(partial(evaluate, share), guess)
        if root is not None:
            coef, reached = root, share
        elif (stride := (share - reached) / 2) < _SHORTEST_STRIDE:
            raise EstimationError(
                f"The {name} has no solution on these data: the one that starts at the naive fit "
                f"vanishes at about {reached:.0%} of the error's variance. Check the size of the "
                "error, fit fewer terms, or use Calibration or SIMEX."
            )
    return coef


def _newton(evaluate: Callable[[Floats], Evaluation], coef: Floats) -> Floats | None:
    """Return a root at which the equations fall in every direction, as at a maximum."""
    with np.errstate(all="ignore"):
        value, derivative = evaluate(coef)
        inverse, origin = None, coef
        # A longer leap could land on another branch. The intercept's size is no guide to that.
        reach = (_REACH * np.linalg.norm(coef[-max(len(coef) - 1, 1) :])) + _LEAST_REACH
        for _ in range(_MOST_STEPS):
            fresh = inverse is None
            if inverse is None:
                jacobian = derivative()
                if not np.isfinite(jacobian).all() or np.linalg.slogdet(jacobian)[0] == 0:
                    return None
                inverse = np.linalg.inv(-jacobian)
            step = inverse @ value
            length, damping = np.linalg.norm(step), 1.0
            if length <= _TOLERANCE:
                return coef + step if (np.linalg.eigvals(inverse).real > 0).all() else None
            while True:
                trial = evaluate(coef + damping * step)
                progress = np.linalg.norm(inverse @ trial[0]) / length
                if progress < 1:
                    coef, (value, derivative) = coef + damping * step, trial
                    break
                if not fresh:
                    break
                if (damping := damping / 2) < _SHORTEST_STEP:
                    return None
            if np.linalg.norm(coef - origin) > reach:
                return None
            if not progress < _QUICK_PROGRESS:
                inverse = None
    return None

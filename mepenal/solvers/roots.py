"""Newton's method for equations that are the gradient of no loss, and numerical derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import invert

#: The summed equations, and a function that gives minus their Jacobian at the same point.
Evaluation = tuple[Floats, Callable[[], Floats]]

_MOST_STEPS = 60
_LONGEST_STEP = 3.0


class Root(NamedTuple):
    """Where the search ended, and the inverse of its last matrix; None if it found no root."""

    coef: Floats
    inverse: Floats | None


def find_root(
    evaluate: Callable[[Floats], Evaluation],
    coef: Floats,
    tolerance: float,
    halvings: int = 20,
    quick: float = 0.0,
    inverse: Floats | None = None,
) -> Root:
    """Take Newton steps, accepting each when the next one, from the same Jacobian, is shorter.

    Parameters
    ----------
    evaluate : callable
        From coefficients, of order 1, to the equations.
    coef : ndarray
        The start.
    tolerance : float
        The length of the last step.
    halvings : int
        How many lengths of a step to try.
    quick : float
        A Jacobian is kept for as long as each step is less than this share of the last.
    inverse : ndarray, optional
        A guess at the Jacobian's inverse, kept while it serves.
    """
    value, derivative = evaluate(coef)
    for _ in range(_MOST_STEPS):
        fresh = inverse is None
        inverse = invert(derivative()) if inverse is None else inverse
        if inverse is None:
            break
        step = inverse @ value
        length = float(np.linalg.norm(step))
        if length < tolerance:
            return Root(coef + step, inverse)
        longest = _LONGEST_STEP / max(length, _LONGEST_STEP)
        for share in longest * 0.5 ** np.arange(halvings if fresh else 1):
            reached = evaluate(coef + share * step)
            if (progress := np.linalg.norm(inverse @ reached[0]) / length) < 1:
                coef, (value, derivative) = coef + share * step, reached
                break
        if fresh and not progress < 1:
            break
        inverse = inverse if progress < quick else None
    return Root(coef, None)


#: The step, as a share of a large change.
STEP = 1e-5


def differences(function: Callable[[Floats], Floats], at: Floats, scale: Any = 1.0) -> Floats:
    """Return a Jacobian by central differences; `scale` is a large change in each argument."""
    steps = STEP * np.broadcast_to(scale, at.shape)
    columns = [
        (function(at + step) - function(at - step)) / (2 * length or 1)
        for step, length in zip(np.diag(steps), steps, strict=True)
    ]
    return np.column_stack(columns)

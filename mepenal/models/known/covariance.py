"""The sandwich of equations that depend on the size of the error."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.differences import STEP, differences
from mepenal.core.sandwich import Meat, sandwich
from mepenal.design.design import Design
from mepenal.models.known.size import ErrorSize


def error_effect(size: ErrorSize, total: Callable[[Floats], Floats], step: float = STEP) -> Floats:
    """Return the derivative of some summed equations in the entries of D."""
    spread = np.sqrt(size.params[size.first] * size.params[size.second])
    return differences(total, size.params, spread * step / STEP)


def with_error(scores: Floats, size: ErrorSize, total: Callable[[Floats], Floats]) -> Floats:
    """Add to each row's equations its effect on them through an estimated D.

    Stacked with the equations for D they are block triangular, so this gives the same sandwich.
    `total` returns the weighted sum of the equations at other values of ``size.params``.
    """
    if size.influence is None or not len(size.params):
        return scores
    return scores + (error_effect(size, total) @ size.influence.T).T


def robust_covariance(
    design: Design, cov_type: str, scores: Floats, jacobian: Floats, n_params: int | None = None
) -> Floats | None:
    """Return the sandwich of unweighted row scores, with the design's weights and clusters."""
    meat = Meat(scores, design.weights, design.groups if cov_type == "cluster" else None)
    return sandwich(jacobian, meat, cov_type, n_params)

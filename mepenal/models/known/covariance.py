"""The sandwich of equations that depend on the size of the error."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.sandwich import Meat, sandwich
from mepenal.core.vectors import RowVectors
from mepenal.design.design import Design
from mepenal.models.known.size import ErrorSize


def with_error(
    scores: RowVectors, size: ErrorSize, total: Callable[[ErrorSize], Floats], step: float = 1e-4
) -> RowVectors:
    """Add to each row's equations its effect on them through D, if that is estimated.

    Stacked with the equations for D they are block triangular, so this gives the same sandwich.
    `total` returns their weighted sum at another size. That is nearly linear in D, so forward
    differences serve, over a `step` that is a share of the variances.
    """
    if size.influence is None or not len(size.params):
        return scores
    base, steps = total(size), step * np.sqrt(size.params[size.first] * size.params[size.second])
    effect = [
        (total(size.at(size.params + change)) - base) / (length or 1)
        for change, length in zip(np.diag(steps), steps, strict=True)
    ]
    return scores.plus(size.influence.T, np.array(effect))


def meat_of(design: Design, cov_type: str, scores: Sequence[RowVectors]) -> Meat:
    """Square the sum of some unweighted row scores, with the design's weights and clusters."""
    return Meat.of_sum(scores, design.weights, design.groups if cov_type == "cluster" else None)


def robust_covariance(
    design: Design,
    cov_type: str,
    scores: Sequence[RowVectors],
    jacobian: Floats,
    n_params: int | None = None,
) -> Floats | None:
    """Return the sandwich of the sum of some unweighted row scores."""
    return sandwich(jacobian, meat_of(design, cov_type, scores), cov_type, n_params)

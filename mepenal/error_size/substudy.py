"""How well a substudy of few people knows an error's variance."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mepenal.design.design import Design
from mepenal.linalg.arrays import Floats
from mepenal.sampling.design import Sampling
from mepenal.sampling.meat import Meat

# From so many rows or clusters on, Wald's intervals cover 92% for Laplace errors, at a reliability
# of a half.
_MANY = 300
# The squares of normal errors have a kurtosis of 15. So the sandwich from k of them has a relative
# variance of 14 / k, and its logarithm falls short by half of that on average.
_SHORTFALL = 7
# A chi-squared law with so many degrees of freedom is as good as symmetric.
_SYMMETRIC = 1e6


class Substudy(NamedTuple):
    """The rows that one variable's error variance rests on.

    Attributes
    ----------
    rows : int
        Their number.
    spread : float
        The variance's relative standard error; zero where the sandwich serves.
    counted : float
        The share of `spread` that the sandwich finds.
    df : float
        The degrees of freedom of the chi-squared law that is as skewed as the estimate.
    """

    rows: int
    spread: float = 0.0
    counted: float = 1.0
    df: float = _SYMMETRIC


def substudies(
    names: Sequence[str],
    design: Design,
    rows: Floats,
    influence: Callable[[Design], Floats],
    freedom: Floats | None = None,
    outside: bool = False,
) -> dict[str, Substudy]:
    """Describe each variable's substudy, from the rows' relative `influence` on its variance.

    `freedom` is that of a sum of squares. A variance that comes from a slope has none, and is not
    skewed. Where most of the rows take part, their own noise outweighs that of the variance.
    """
    found = {name: Substudy(int(count)) for name, count in zip(names, rows, strict=True)}
    small = (outside | (2 * rows <= design.nobs)) & ((rows < _MANY) | bool(design.n_groups))
    if not small.any():
        return found
    meat = design.reduce(lambda part: Meat(influence(part), part.weights, part.groups, True))
    units = np.count_nonzero(meat.by_cluster()[1], axis=0).clip(1) if meat.pieces else rows
    sandwich = Sampling.of(design, "cluster").total(meat)
    for j in np.flatnonzero(small & (units < _MANY)).tolist():
        # A few squares often look lighter in the tails than those of normal errors.
        variance = max(sandwich[j], 1e-300 if freedom is None else 2 / freedom[j])
        variance *= 1 + _SHORTFALL / units[j]
        df = _SYMMETRIC if freedom is None else 2 / variance
        found[names[j]] = Substudy(int(rows[j]), variance**0.5, (sandwich[j] / variance) ** 0.5, df)
    return found

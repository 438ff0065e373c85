"""Estimating equations at their solution: all that an estimator tells of its own variance."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import invert
from mepenal.linalg.matrix import Matrix, RowVectors
from mepenal.sampling.design import Sampling
from mepenal.sampling.meat import Meat
from mepenal.variance.leverage import Regressors


class Nuisance(NamedTuple):
    """Parameters that were estimated beforehand, such as a first stage or the error's size.

    Attributes
    ----------
    influence : ndarray or RowVectors
        One row an observation. The error of the estimates is its weighted sum.
    effect : ndarray
        The derivative of the summed equations (columns) in these parameters (rows).
    """

    influence: Matrix
    effect: Floats


def stacked(scores: Matrix, nuisances: Iterable[Nuisance]) -> list[Matrix]:
    """Return parts that add up to each row's equations plus its effect through the nuisances.

    Stacked with the nuisances' own, the equations are block triangular, so these rows give the
    same sandwich.
    """
    parts = [scores]
    for influence, effect in nuisances:
        if isinstance(influence, RowVectors):
            parts.append(influence @ effect)
        else:
            parts[0] = RowVectors.of(parts[0]).plus(influence.T, effect)
    return parts


def elimination(jacobian: Floats, count: int) -> Floats:
    """Return the combinations of joint equations that are free of all but the first parameters."""
    later = jacobian[:count, count:] @ np.linalg.pinv(jacobian[count:, count:], 1e-13)
    return np.vstack([np.eye(count), -later.T])


@dataclass(frozen=True)
class Equations:
    """As many equations as parameters, in coordinates where both are well scaled.

    Attributes
    ----------
    jacobian : ndarray
        Minus the derivative of their weighted sum.
    meat : callable or None
        Gathers the rows' equations under a sampling design. None if only `expected` is known.
    expected : callable or None
        Returns the variance of their sum under the model.
    n_params : int or None
        The number of parameters that cost a degree of freedom, if not the number of equations.
    axes : ndarray or None
        The derivative of the reported coefficients in the parameters; None for the identity.
    regressors : Regressors or None
        The columns of which the parameters are coefficients, from which leverages come.
    outside : ndarray or None
        One row for each independent source of error outside the rows, such as a published number:
        the change in the summed equations at one standard error of it.
    """

    jacobian: Floats
    meat: Callable[[Sampling], Meat] | None
    expected: Callable[[], Floats] | None = None
    n_params: int | None = None
    axes: Floats | None = None
    regressors: Regressors | None = None
    outside: Floats | None = None

    @classmethod
    def of_rows(
        cls,
        parts: Sequence[Matrix],
        jacobian: Floats,
        expected: Callable[[], Floats] | None = None,
        n_params: int | None = None,
    ) -> Equations:
        """Wrap unweighted rows that are in memory, given as parts that add up to them."""

        def meat(sampling: Sampling) -> Meat:
            return Meat.of_sum(parts, sampling.weights, sampling.clusters)

        return cls(jacobian, meat, expected, n_params)

    @classmethod
    def of_leading(
        cls,
        count: int,
        parts: Sequence[Matrix],
        jacobian: Floats,
        expected: Callable[[], Floats] | None = None,
    ) -> Equations:
        """Wrap the rows of joint equations, as equations for the first parameters alone."""
        if count < len(jacobian):
            fold = elimination(jacobian, count)
            parts, jacobian = [part @ fold for part in parts], fold.T @ jacobian[:, :count]
        return cls.of_rows(parts, jacobian, expected)

    @cached_property
    def bread(self) -> Floats | None:
        """The inverse of the Jacobian; None if it is singular."""
        return invert(self.jacobian)

    @property
    def outside_variance(self) -> Floats:
        """What sources outside the rows add to the variance of their sum."""
        return (
            np.zeros_like(self.jacobian) if self.outside is None else self.outside.T @ self.outside
        )

    def variance(self, sampling: Sampling, definite: bool = True) -> Floats:
        """Return the variance of their weighted sum; see `Sampling.total`."""
        if self.meat is None or sampling.model_based:
            assert self.expected is not None
            return self.expected() + self.outside_variance
        factor = sampling.factor(self.n_params or len(self.jacobian))
        return factor * sampling.total(self.meat(sampling), definite) + self.outside_variance

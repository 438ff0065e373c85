"""The few values that each row's mismeasured columns may have: true levels, or a rule's nodes."""

from typing import NamedTuple

import numpy as np

from mepenal.estimators.known.problem import ErrorProblem
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors


class Nodes(NamedTuple):
    """The working columns at each node.

    Attributes
    ----------
    changes : ndarray
        The values less the readings, by node, mismeasured column and row.
    shares : ndarray
        Their weights, by node and row.
    """

    problem: ErrorProblem
    changes: Floats
    shares: Floats

    def predictors(self, coef: Floats) -> Floats:
        """Return the linear predictor by node and row."""
        eta = np.einsum("c,kci->ki", self.problem.mixing @ coef, self.changes)
        eta += self.problem.predictor(coef)
        return eta

    def vectors(self, values: Floats) -> RowVectors:
        """Sum each row's columns over the nodes, times values by node and row."""
        tilt = np.einsum("ki,kci->ci", values, self.changes)
        return self.problem.vectors(values.sum(axis=0), tilt)

    def products(self, values: Floats) -> Floats:
        """Sum the columns' products over the nodes and the rows, times such values."""
        tilts = values[:, None] * self.changes
        own = (tilts @ self.changes.swapaxes(1, 2)).sum(axis=0)
        return self.problem.moved_products(values.sum(axis=0), tilts.sum(axis=0), own)

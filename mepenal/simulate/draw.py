"""One simulated data set, with the truth behind it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mepenal.formula.coding import INTERCEPT
from mepenal.inputs.frame import numbered
from mepenal.linalg.arrays import Floats, Ints


@dataclass(frozen=True)
class Draw:
    """One simulated data set, with the truth behind it.

    A design is any callable that takes a `numpy.random.Generator` and returns a `Draw`.
    Every matrix has one row an observation.

    Attributes
    ----------
    endog : ndarray
        The outcome; for a Cox model, the time and the event side by side.
    params : ndarray
        The true coefficients: intercept, mismeasured, exact.
    exog : ndarray, optional
        The exact covariates, ``z1, z2, ...``.
    mismeasured : ndarray, optional
        The mismeasured covariates as measured, ``x1, x2, ...``.
    instruments : ndarray, optional
        The excluded instruments, ``w1, w2, ...``.
    latent : ndarray, optional
        The true values of the mismeasured covariates.
    error_var : ndarray, optional
        The variance of each one's measurement error.
    groups : ndarray, optional
        Cluster labels.
    family : str or family, default "gaussian"
        As the models take it.
    intercept : bool, default True
        Whether `params` starts with an intercept.
    labels : sequence of str, optional
        Names for `params`, in place of the usual ones.
    """

    endog: Floats
    params: Floats
    exog: Floats | None = None
    mismeasured: Floats | None = None
    instruments: Floats | None = None
    latent: Floats | None = None
    error_var: Floats | None = None
    groups: Ints | None = None
    family: Any = "gaussian"
    intercept: bool = True
    labels: Sequence[str] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the coefficients."""
        if self.labels is not None:
            return tuple(self.labels)
        slopes = _numbered("x", self.mismeasured) + _numbered("z", self.exog)
        return (INTERCEPT, *slopes) if self.intercept else slopes

    @property
    def observed(self) -> Floats:
        """The regressors as measured."""
        return _side_by_side(self.mismeasured, self.exog)

    @property
    def error_free(self) -> Floats:
        """The regressors with the true values in place of the measured ones."""
        if self.latent is None and self.mismeasured is not None:
            raise TypeError("This design does not give the true values: set Draw.latent.")
        return _side_by_side(self.latent, self.exog)

    def frame(self) -> pd.DataFrame:
        """Return the data as ``y``, ``x1``, ``z1``, ``w1``, ``true_x1``, ``group`` and so on.

        A survival outcome is ``time`` and ``event``.
        """
        blocks = {
            "x": self.mismeasured,
            "z": self.exog,
            "w": self.instruments,
            "true_x": self.latent,
        }
        names = [name for prefix, block in blocks.items() for name in _numbered(prefix, block)]
        names[:0] = ["time", "event"] if np.shape(self.endog)[1:] == (2,) else ["y"]
        frame = pd.DataFrame(_side_by_side(self.endog, *blocks.values()), columns=names)
        return frame if self.groups is None else frame.assign(group=self.groups)


def _side_by_side(*blocks: Floats | None) -> Floats:
    present = [block for block in blocks if block is not None]
    return present[0] if len(present) == 1 else np.column_stack(present)


def _numbered(prefix: str, block: Floats | None) -> tuple[str, ...]:
    return () if block is None else numbered(prefix, block.size // len(block))

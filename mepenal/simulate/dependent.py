"""Data whose covariates depend on the equation's error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.simulate.draw import Draw
from mepenal.simulate.variates import autoregression

# How He's settings change the independent columns Z, given the error e: which ones, and to what.
_DEPENDENCE: dict[str, tuple[slice, Callable[[Floats, Floats], Floats]]] = {
    "exogenous": (slice(0), lambda z, e: z),
    "setting1": (slice(6, None), lambda z, e: z * (1 + 2 * e)),
    "setting2": (slice(None, -6), lambda z, e: z * (1 + 2 * e)),
    "shifted": (slice(6, None), lambda z, e: (z + 5) * (1 + e)),
    "additive": (slice(6, 16), lambda z, e: z + e),
}


@dataclass(frozen=True, kw_only=True)
class DependentError:
    """The sparse linear models of He (2020), whose covariates depend on the error.

    There are ``floor(n ** 1.2)`` columns. The first six have the coefficient 0.8 or -0.85, drawn
    afresh for each data set. Calling the design with a seed or generator gives a `Draw`.

    Parameters
    ----------
    n : int, default 200
        The number of rows.
    covariance : {"S1", "S2"}, default "S2"
        The normal columns Z have all correlations 0.5, or ``0.5 ** abs(i - j)``.
    setting : str, default "exogenous"
        With e the error: ``"exogenous"`` uses Z itself. ``"setting1"`` multiplies all but the
        first six columns by ``1 + 2e``, and ``"setting2"`` all but the last six; both leave them
        uncorrelated with e. Two more, not He's, are correlated with it: ``"shifted"`` has
        ``(Z + 5)(1 + e)`` after the first six, and ``"additive"`` has ``Z + e`` in the next ten.
    """

    n: int = 200
    covariance: str = "S2"
    setting: str = "exogenous"

    def __post_init__(self) -> None:
        if self.covariance not in ("S1", "S2") or self.setting not in _DEPENDENCE or self.n < 10:
            raise ValueError(
                "Invalid design: n must be at least 10, covariance 'S1' or 'S2', and setting one "
                f"of {list(_DEPENDENCE)}."
            )

    def __call__(self, rng: int | np.random.Generator | None = None) -> Draw:
        """Draw one data set."""
        rng = np.random.default_rng(rng)
        columns = rng.standard_normal((int(self.n**1.2), self.n))
        if self.covariance == "S1":
            columns = np.sqrt(0.5) * (columns + rng.standard_normal(self.n))
        else:
            columns = autoregression(columns, 0.5)
        error = rng.standard_normal(self.n)
        affected, change = _DEPENDENCE[self.setting]
        columns[affected] = change(columns[affected], error)
        params = np.zeros(1 + len(columns))
        params[1:7] = rng.choice([0.8, -0.85], 6)
        return Draw(endog=params[1:7] @ columns[:6] + error, params=params, exog=columns.T)

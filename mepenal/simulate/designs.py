"""The designs of Xue (2020), Song (2016) and He (2020), and a few more, by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.simulate.draw import Draw
from mepenal.simulate.measurement import MeasurementError, autoregression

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


# Xue's text gives Var u = 1 for G1 and G2, but the main tables come from 0.5.
_G1 = MeasurementError(
    x_params=(1.5,),
    z_params=(3, 0, 0, 2, 0, 0, 0),
    rho=0.7,
    positions=(1,),
    loadings=1.5,
    u_var=0.5,
    error_var=2,
)
_STEEP: dict[str, Any] = {"x_params": (3,), "z_params": (1.5, 0, 0, 2, 0, 0, 0)}
_COX = MeasurementError(
    n=5000,
    family="cox",
    intercept=0.75,
    z_params=(0.5,),
    leak=(0.4,),
    loadings=0.42**0.5,
    u_var=0.42,
    error_var=2 / 3,
)
_L1 = replace(_G1, family="binomial", intercept=1, u_var=1, error_var=5)

DESIGNS: Mapping[str, MeasurementError | DependentError] = MappingProxyType(
    {
        "G1": _G1,
        "G2": replace(_G1, **_STEEP, flipped=True),
        "G3": replace(
            _G1, x_params=(-1,), z_params=(0.7, 0.2, 0, 0, 0.7), loadings=0.707, error_var=1
        ),
        # Xue does not say how these instruments were made. Here each takes its covariate's
        # place in the chain, and the covariate is the instrument plus a little noise.
        "G4": MeasurementError(
            x_params=(1, 0.6, 0.4),
            z_params=(0, 0.7, 0, 0.5),
            n_exact=17,
            rho=0.7,
            positions=(0, 3, 6),
            u_var=0.05,
        ),
        "L1": _L1,
        "L2": replace(_L1, **_STEEP, flipped=True),
        "P1": replace(_L1, **_STEEP, family="poisson"),
        "P2": replace(_L1, family="poisson", rho=0.5, error_var=1),
        "berkson": replace(_G1, **_STEEP, loadings=1, u_var=0, berkson=True),
        "leak-active": replace(_G1, u_var=1, leak=(0.5,)),
        "leak-null": replace(_G1, u_var=1, leak=(0, 0, 0.5)),
        "wide": MeasurementError(
            n=500,
            x_params=(2, -2, 2),
            z_params=(1, 0, 0, -1, 0, 0, 1),
            n_exact=5000,
            n_instruments=5,
            rho=0.5,
            positions=(10, 14, 18, 22, 26),
            u_var=0.5,
            error_var=2,
        ),
        "cox": _COX,
        "cox-rare": replace(_COX, intercept=-2.7),
        "cox-selection": replace(
            _COX, n=2000, z_params=(0.5, -0.4, 0.3), n_exact=19, leak=(0.4, 0, 0, 0.4, 0.4)
        ),
        "song": MeasurementError(
            family="poisson", intercept=None, n_instruments=0, error_var=0.5, error_dist="laplace"
        ),
        **{
            f"{covariance}-{setting}": DependentError(covariance=covariance, setting=setting)
            for covariance in ("S1", "S2")
            for setting in ("exogenous", "setting1", "setting2")
        },
        "S2-shifted": DependentError(setting="shifted"),
        "S2-additive": DependentError(setting="additive"),
    }
)


def design(name: str, **changes: Any) -> MeasurementError | DependentError:
    """Return a named design, with any of its parameters changed.

    Parameters
    ----------
    name : str
        One of the keys of ``mepenal.simulate.DESIGNS``:

        ``"G1"`` to ``"G4"``, ``"L1"``, ``"L2"``, ``"P1"``, ``"P2"``, ``"berkson"``
            The Gaussian, logistic and Poisson examples of Xue (2020), and that with Berkson error.
        ``"leak-active"``, ``"leak-null"``
            G1 where x also depends on an exact covariate that is, or is not, in the model.
        ``"wide"``
            500 rows, 5,000 exact covariates and three mismeasured ones.
        ``"cox"``, ``"cox-rare"``, ``"cox-selection"``
            Survival times with a reliability of 0.6 and about 70% or 10% events; and the first
            with 20 candidates, of which four matter and two more
            predict the true value.
        ``"song"``
            The Poisson model with Laplace error of Song (2016).
        ``"S1-exogenous"``, ``"S1-setting1"``, ``"S1-setting2"``, and the same for ``S2``
            The designs of He (2020); ``"S2-shifted"`` and ``"S2-additive"`` extend them.
    **changes
        Parameters of `MeasurementError` or `DependentError`.

    Returns
    -------
    MeasurementError or DependentError

    Examples
    --------
    >>> from mepenal import simulate
    >>> simulate.design("G1", n=50)(rng=1).exog.shape
    (50, 7)
    """
    if name not in DESIGNS:
        raise ValueError(f"There is no design {name!r}. Use one of {', '.join(DESIGNS)}.")
    return replace(DESIGNS[name], **changes)

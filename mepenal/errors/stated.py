"""Descriptions that state the size of the error as a number, perhaps with a standard error."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from mepenal.errors.base import ErrorModel, by_variable, is_number
from mepenal.linalg.arrays import Floats


class Stated(ErrorModel):
    """A number for each variable; `se` holds the standard errors of those that are estimates."""

    _range = (0.0, np.inf)

    def __init__(self, sizes: dict[str, Any], se: Mapping[str, float] | None, dist: str) -> None:
        super().__init__(list(sizes), dist)
        self.sizes, self.se = sizes, {} if se is None else by_variable(se, 'se={"sbp": 0.05}')
        for name, value in self.se.items():
            if not is_number(sizes.get(name)):
                raise ValueError(f"se names {name!r}, for which no number is stated.")
            if not (is_number(value) and 0 <= value < np.inf):
                raise ValueError(f"The se of {name!r} must be a number from 0 up; got {value!r}.")

    def redrawn(self, rng: np.random.Generator) -> Self:
        drawn = {name: rng.normal(self.sizes[name], se) for name, se in self.se.items()}
        drawn = {name: np.clip(value, *self._range) for name, value in drawn.items()}
        return self.replaced(sizes=self.sizes | drawn)


class _Given(Stated):
    """An error whose size the user states."""

    def __init__(
        self,
        var: Mapping[str, float | str] | None = None,
        *,
        sd: Mapping[str, float | str] | None = None,
        cov: Any = None,
        dist: str = "normal",
        se: Mapping[str, float] | None = None,
    ) -> None:
        if sum(given is not None for given in (var, sd, cov)) != 1:
            raise TypeError(f"{type(self).__name__} takes exactly one of var=, sd= and cov=.")
        if cov is not None and se is not None:
            raise TypeError("se= goes with var= or sd=, and not with cov=.")
        self.cov: Floats | None = None
        self.power = 1 if sd is None else 2
        if cov is None:
            keyword = "var" if sd is None else "sd"
            sizes = by_variable(var if sd is None else sd, f'{keyword}={{"sbp": 0.1}}')
        else:
            names, self.cov = _covariance(cov)
            sizes = dict(zip(names, self.cov.diagonal(), strict=True))
            if dist == "laplace" and np.triu(self.cov, 1).any():
                dist = "multivariate_laplace"
        for name, size in sizes.items():
            if not isinstance(size, str) and not (is_number(size) and 0 <= size < np.inf):
                raise ValueError(
                    f"The size of the error in {name!r} must be a number from 0 up, or the name "
                    f"of a column that holds one for each row; got {size!r}."
                )
        self.columns = self.required = tuple(v for v in sizes.values() if isinstance(v, str))
        super().__init__(sizes, se, dist)


class Known(_Given):
    """Classical error of a given size: measured = true + error.

    Parameters
    ----------
    var, sd : mapping, optional
        The error's variance, or its standard deviation, by variable. The name of a column in
        place of a number gives each row its own value.
    cov : pandas.DataFrame, optional
        The covariance of the errors, with the variables as its index and its columns.
    dist : {"normal", "laplace", "multivariate_laplace"}
        The law of the error. Correlated Laplace errors can only be multivariate.
    se : mapping, optional
        The standard errors of variances, or standard deviations, that another study estimated.

    Examples
    --------
    >>> from mepenal.errors import Known
    >>> Known(var={"sbp": 0.01})
    <Known: normal error in sbp>
    """


class Berkson(_Given):
    """Berkson error of a given size: true = assigned + error.

    Parameters
    ----------
    var, sd, cov, dist, se
        As for `Known`.
    """

    berkson = True


class _Share(Stated):
    """An error that is stated by the share of some variance that it leaves."""

    _range = (0.0, 1.0)

    def __init__(
        self,
        ratios: Mapping[str, float],
        dist: str = "normal",
        *,
        se: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(by_variable(ratios, '{"sbp": 0.7}'), se, dist)
        for name, ratio in self.sizes.items():
            if not (is_number(ratio) and 0 < ratio <= 1):
                raise ValueError(
                    f"The {type(self).__name__.lower()} of {name!r} must be above 0 and at most "
                    f"1; got {ratio!r}."
                )

    @property
    def ratios(self) -> dict[str, float]:
        """The share by variable."""
        return self.sizes


class Reliability(_Share):
    """Classical error, given as the share of the measured variance that is real.

    Parameters
    ----------
    ratios : mapping
        Var(true) / Var(measured) by variable, above 0 and at most 1. It is not adjusted for
        covariates; for a figure that is, use `Attenuation`.
    dist : {"normal", "laplace", "multivariate_laplace"}
        The law of the error.
    se : mapping, optional
        The standard errors of ratios that another study estimated.
    """


class Attenuation(_Share):
    """Classical error, given as an attenuation factor or regression dilution ratio.

    Parameters
    ----------
    ratios : mapping
        By variable, the slope of the true value on the reading, adjusted for the model's other
        covariates. It lies above 0 and is at most 1.
    dist, se
        As for `Reliability`.
    """


def _covariance(frame: Any) -> tuple[list[str], Floats]:
    names = list(getattr(frame, "columns", ()))
    if not names or len(set(names)) != len(frame) or set(names) != set(frame.index):
        raise TypeError("cov must be a DataFrame with the variables as its index and its columns.")
    cov = frame.loc[names].to_numpy(dtype=float, copy=True)
    scale = np.sqrt(np.abs(cov.diagonal()))
    scale[scale == 0] = 1
    scaled = cov / scale / scale[:, None]
    symmetric = np.isfinite(cov).all() and np.allclose(scaled, scaled.T, rtol=0, atol=1e-8)
    if not symmetric or np.linalg.eigvalsh(scaled)[0] < -1e-8:
        raise ValueError("cov must be finite, symmetric and positive semi-definite.")
    return names, (cov + cov.T) / 2

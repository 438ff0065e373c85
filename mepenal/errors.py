"""What is known of the measurement error, for the models that take ``errors=``.

A variable is named as the formula writes it, either a column (``"sbp"``) or a factor
(``"np.log(sbp - 50)"``), and the error is additive on that scale. `Replicates` and `Validation`
apply the factor's transform to their columns, which therefore hold untransformed values.

Each description takes `dist`, the law of the error:

``"normal"``
    The default.
``"laplace"``
    Independent Laplace errors.
``"multivariate_laplace"``
    The law of `multivariate_laplace`. Its components are dependent even when uncorrelated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from mepenal.laplace import multivariate_laplace
from mepenal.linalg.arrays import Floats

__all__ = [
    "Berkson",
    "ErrorModel",
    "Known",
    "Reliability",
    "Replicates",
    "Validation",
    "multivariate_laplace",
]

_LAWS = ("normal", "laplace", "multivariate_laplace")


class ErrorModel:
    """Which variables are mismeasured, and how the size of their error is known.

    Attributes
    ----------
    variables : tuple of str
        The mismeasured variables.
    dist : str
        The law of the error.
    columns : tuple of str
        The further columns of the data that the description reads.
    """

    columns: tuple[str, ...] = ()

    def __init__(self, variables: Sequence[str], dist: str) -> None:
        if dist not in _LAWS:
            raise ValueError(f"dist must be one of {', '.join(map(repr, _LAWS))}, not {dist!r}.")
        self.variables = tuple(variables)
        self.dist = dist

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.dist} error in {', '.join(self.variables)}>"


class _Given(ErrorModel):
    """An error whose size the user states."""

    def __init__(
        self,
        var: Mapping[str, float | str] | None = None,
        *,
        sd: Mapping[str, float | str] | None = None,
        cov: Any = None,
        dist: str = "normal",
    ) -> None:
        if sum(given is not None for given in (var, sd, cov)) != 1:
            raise TypeError(f"{type(self).__name__} takes exactly one of var=, sd= and cov=.")
        self.cov: Floats | None = None
        self.power = 1 if sd is None else 2
        if cov is None:
            keyword = "var" if sd is None else "sd"
            self.sizes = _by_variable(var if sd is None else sd, f'{keyword}={{"sbp": 0.1}}')
        else:
            names, self.cov = _covariance(cov)
            self.sizes = dict(zip(names, self.cov.diagonal(), strict=True))
            if dist == "laplace" and np.triu(self.cov, 1).any():
                dist = "multivariate_laplace"
        for name, size in self.sizes.items():
            if not isinstance(size, str) and not (_is_number(size) and 0 <= size < np.inf):
                raise ValueError(
                    f"The size of the error in {name!r} must be a number from 0 up, or the name "
                    f"of a column that holds one for each row; got {size!r}."
                )
        self.columns = tuple(size for size in self.sizes.values() if isinstance(size, str))
        super().__init__(list(self.sizes), dist)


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
    var, sd, cov, dist
        As for `Known`.
    """


class Reliability(ErrorModel):
    """Classical error, given as the share of the measured variance that is real.

    Parameters
    ----------
    ratios : mapping
        Var(true) / Var(measured) by variable, above 0 and at most 1.
    dist : {"normal", "laplace", "multivariate_laplace"}
        The law of the error.
    """

    def __init__(self, ratios: Mapping[str, float], dist: str = "normal") -> None:
        self.ratios = _by_variable(ratios, '{"sbp": 0.7}')
        for name, ratio in self.ratios.items():
            if not (_is_number(ratio) and 0 < ratio <= 1):
                raise ValueError(
                    f"The reliability of {name!r} must be above 0 and at most 1; got {ratio!r}."
                )
        super().__init__(list(self.ratios), dist)


class Replicates(ErrorModel):
    """Classical error, estimated from repeated readings.

    Each variable is defined as the mean of the readings present in its row. Under a name such as
    ``"np.log(sbp - 50)"``, each reading takes the place of ``sbp``, and the logarithms are
    averaged. The errors of two variables may be correlated at the same position in their lists,
    as when systolic and diastolic pressure are read together.

    Parameters
    ----------
    readings : mapping
        Two or more columns by variable. A row needs only one of them.
    dist : {"normal", "laplace", "multivariate_laplace"}
        The law of the error in one reading.
    """

    def __init__(self, readings: Mapping[str, Sequence[str]], dist: str = "normal") -> None:
        self.readings: dict[str, list[Any]] = {}
        for name, given in _by_variable(readings, '{"sbp": ["sbp1", "sbp2"]}').items():
            columns = [given] if isinstance(given, str) or np.isscalar(given) else list(given)
            if len(set(columns)) < max(len(columns), 2):
                raise ValueError(
                    f"List two or more different columns as the readings of {name!r}; "
                    f"got {given!r}."
                )
            self.readings[name] = columns
        self.columns = _distinct([each for columns in self.readings.values() for each in columns])
        super().__init__(list(self.readings), dist)


class Validation(ErrorModel):
    """Error that is estimated from the rows where the true value is known too.

    The default method of `~mepenal.Calibration` allows a reading that is biased, or whose error
    depends on the true value. The other methods take the error as classical.

    Parameters
    ----------
    truth : mapping
        By variable, the column of its true values, missing outside the validation rows. Under a
        name such as ``"np.log(sbp - 50)"``, it holds the true ``sbp``, and not its logarithm.
    dist : {"normal", "laplace", "multivariate_laplace"}
        The law of the error.
    """

    def __init__(self, truth: Mapping[str, str], dist: str = "normal") -> None:
        self.truth = _by_variable(truth, '{"sbp": "sbp_true"}')
        for name, column in self.truth.items():
            if not isinstance(column, str) or column == name:
                raise ValueError(f"Name another column as the true value of {name!r}.")
        self.columns = _distinct(list(self.truth.values()))
        super().__init__(list(self.truth), dist)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _distinct(columns: list[str]) -> tuple[str, ...]:
    column, count = Counter(columns).most_common(1)[0]
    if count > 1:
        raise ValueError(f"The column {column!r} is listed for several variables. List it once.")
    return tuple(columns)


def _by_variable(given: Any, example: str) -> dict[str, Any]:
    if not hasattr(given, "items") or not all(isinstance(name, str) for name, _ in given.items()):
        raise TypeError(
            f"Give a mapping from the names of the mismeasured variables, such as {example}. "
            "The columns of a plain array are named x1, x2 and so on."
        )
    if not len(given):
        raise ValueError(f"Name at least one mismeasured variable, as in {example}.")
    return dict(given.items())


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

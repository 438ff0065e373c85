"""Descriptions that name further measurements, from which the error is estimated."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mepenal.errors.base import ErrorModel, by_variable, distinct, is_number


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
    data : pandas.DataFrame, optional
        Another study that holds the readings. The variable is then a single reading in the main
        data, with an error of the same size.
    drift : bool, default True
        Whether the level may differ between positions in the list. Each position's shift from
        the average is estimated within persons, and taken out. False takes the readings as
        interchangeable, and does not check that they are.
    """

    def __init__(
        self,
        readings: Mapping[str, Sequence[str]],
        dist: str = "normal",
        *,
        data: Any = None,
        drift: bool = True,
    ) -> None:
        if not isinstance(drift, bool | np.bool_):
            raise TypeError(f"drift must be True or False, not {drift!r}.")
        self.readings, columns = _readings(readings, 2)
        self.data, self.drift = data, drift
        if data is None:
            self.columns, self.means = columns, self.readings
        super().__init__(list(self.readings), dist)


class Resurvey(ErrorModel):
    """Classical error in a baseline reading, estimated from a later one in some of the rows.

    The later reading never enters the exposure. It may have drifted, have an error of another
    size, or be shifted by the outcome. Who was resurveyed may depend on the baseline reading, the
    covariates and the outcome.

    Parameters
    ----------
    later : mapping
        By variable, the column of its later reading, missing where there is none.
    dist : {"normal", "laplace", "multivariate_laplace"}
        The law of the error.
    """

    def __init__(self, later: Mapping[str, str], dist: str = "normal") -> None:
        self.truth = _one_each(later, "later reading", '{"sbp": "sbp_later"}')
        self.readings, self.columns = _readings(self.truth, 1)
        super().__init__(list(self.truth), dist)


class Reference(ErrorModel):
    """A reading with any bias, calibrated against a noisy but unbiased reference in a substudy.

    It is for `~mepenal.Calibration`. The references' errors must be independent of the reading's,
    and of each other.

    Parameters
    ----------
    readings : mapping
        By variable, one or more columns of reference readings, missing outside the substudy.
    data : pandas.DataFrame, optional
        The substudy, if it is of other people. It holds the references, the reading and the
        model's covariates.
    carry : {"calibration", "error"}
        What an outside substudy shares with the main one: the law of the true value given the
        reading, or that of the reading given the true value. The second suits a population with
        another spread. It needs two references, and is less precise.
    """

    def __init__(
        self,
        readings: Mapping[str, str | Sequence[str]],
        *,
        data: Any = None,
        carry: str = "calibration",
    ) -> None:
        if carry not in ("calibration", "error"):
            raise ValueError(f"carry must be 'calibration' or 'error', not {carry!r}.")
        if carry == "error" and data is None:
            raise ValueError("carry='error' is for an outside substudy. Give it as data=.")
        self.readings, columns = _readings(readings, 2 if carry == "error" else 1)
        if own := self.readings.keys() & set(columns):
            raise ValueError(f"Name another column as the reference for {min(own)!r}.")
        self.data, self.carry = data, carry
        if data is None:
            self.columns = columns
        super().__init__(list(self.readings), "normal")


class Validation(ErrorModel):
    """Error in covariates, categories or the outcome, whose true values some rows hold.

    `~mepenal.CorrectedGLM` and `~mepenal.Calibration` rake: they fit the validated rows, weighted
    to stand for all. That allows any form of error. The other models, and a list of descriptions,
    need classical error in a random sample, and refuse data that show otherwise.

    Parameters
    ----------
    truth : mapping
        By variable, the column of its true values, missing outside the validation rows. Under a
        name such as ``"np.log(sbp - 50)"``, it holds the true ``sbp``, and not its logarithm.
    dist : {"normal", "laplace", "multivariate_laplace"}
        The law of the error, which raking does not need.
    strata : str or list of str, optional
        Columns within whose levels the rows were drawn at random. They are crossed with a binary
        outcome, an event or the lowest counts. Among arrays, such a column is no regressor.
    probability : str or float, optional
        Each row's chance of validation. The default is the validated share of its stratum.
    representative : bool, default False
        Whether the rows are a simple random sample, and the error says nothing of the outcome.
        True gives the model's own, more precise correction: `~mepenal.Calibration` regresses the
        true values on the readings, and the others take the error as classical.
    """

    def __init__(
        self,
        truth: Mapping[str, str],
        dist: str = "normal",
        *,
        strata: str | Sequence[str] | None = None,
        probability: str | float | None = None,
        representative: bool = False,
    ) -> None:
        self.truth = _one_each(truth, "true value", '{"sbp": "sbp_true"}')
        self.readings, self.columns = _readings(self.truth, 1)
        listed = [] if strata is None else strata if isinstance(strata, list | tuple) else [strata]
        self.strata: tuple[Any, ...] = tuple(listed)
        if not all(isinstance(name, str) for name in self.strata):
            raise TypeError("strata must be the name of a column, or a list of names.")
        named = isinstance(probability, str) and probability not in self.truth
        if not (
            probability is None or named or (is_number(probability) and 0 < float(probability) <= 1)
        ):
            raise ValueError("probability must name another column, or be above 0 and at most 1.")
        if not isinstance(representative, bool | np.bool_):
            raise TypeError(f"representative must be True or False, not {representative!r}.")
        self.probability, self.representative = probability, bool(representative)
        self.sampled_by = (*self.strata, *[str(probability)] * named)
        if representative and self.sampled_by:
            raise ValueError("Representative rows need no strata= or probability=. Leave one out.")
        super().__init__(list(self.truth), dist)


def _readings(readings: Any, fewest: int) -> tuple[dict[str, list[Any]], tuple[str, ...]]:
    """Return the columns by variable, and all of them."""
    found: dict[str, list[Any]] = {}
    for name, given in by_variable(readings, '{"sbp": ["sbp1", "sbp2"]}').items():
        columns = [given] if isinstance(given, str) or np.isscalar(given) else list(given)
        if len(set(columns)) < max(len(columns), fewest):
            raise ValueError(
                f"List {'two' if fewest > 1 else 'one'} or more different columns as the readings "
                f"of {name!r}; got {given!r}."
            )
        found[name] = columns
    return found, distinct([each for columns in found.values() for each in columns])


def _one_each(given: Any, kind: str, example: str) -> dict[str, str]:
    columns = by_variable(given, example)
    for name, column in columns.items():
        if not isinstance(column, str) or column == name:
            raise ValueError(f"Name another column as the {kind} of {name!r}.")
    return columns

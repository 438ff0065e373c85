"""What every description of the error has.

A new description subclasses `ErrorModel`, says what it reads through `columns`, `means`, `truth`
and `required`, and registers its size in `mepenal.error_size.estimation`.
"""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np

from mepenal.linalg.arrays import Floats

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
    #: Those of `columns` without which a row is incomplete.
    required: tuple[str, ...] = ()
    #: Further columns, which say how a substudy's rows were drawn.
    sampled_by: tuple[str, ...] = ()
    #: The further measurements of each variable, in the data or in another study.
    readings: Mapping[str, Sequence[str]] = {}
    #: The readings of each variable that is defined as their mean.
    means: Mapping[str, Sequence[str]] = {}
    #: A column that measures each variable again, and takes its transform.
    truth: Mapping[str, str] = {}
    #: The table of another study, until a model has read it into the columns `outside`.
    data: Any = None
    outside: Mapping[Any, Floats] = {}
    #: Whether the error is independent of the measured value, rather than of the true one.
    berkson = False

    def __init__(self, variables: Sequence[str], dist: str) -> None:
        if dist not in _LAWS:
            raise ValueError(f"dist must be one of {', '.join(map(repr, _LAWS))}, not {dist!r}.")
        self.variables = tuple(variables)
        self.dist = dist

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.dist} error in {', '.join(self.variables)}>"

    @property
    def parts(self) -> Sequence[ErrorModel]:
        """The user's descriptions that this one is made of."""
        return [self]

    def redrawn(self, rng: np.random.Generator) -> Self:
        """Return the description as a repeat of any outside study might have given it."""
        if not self.outside:
            return self
        count = len(next(iter(self.outside.values())))
        rows = rng.integers(count, size=count)
        return self.replaced(outside={name: each[rows] for name, each in self.outside.items()})

    def replaced(self, **attributes: Any) -> Self:
        """Return a copy with other values of some attributes."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other


def is_number(value: Any) -> bool:
    """Whether a value is a real number, and no truth value."""
    return isinstance(value, Real) and not isinstance(value, bool)


def distinct(columns: Sequence[str]) -> tuple[str, ...]:
    """Refuse a column that serves several variables."""
    if (column := repeated(columns)) is not None:
        raise ValueError(f"The column {column!r} is listed for several variables. List it once.")
    return tuple(columns)


def repeated(names: Sequence[str]) -> str | None:
    """Return a name that stands more than once, if any does."""
    return next((name for name, count in Counter(names).items() if count > 1), None)


def by_variable(given: Any, example: str) -> dict[str, Any]:
    """Check and copy a mapping from the mismeasured variables."""
    if not hasattr(given, "items") or not all(isinstance(name, str) for name, _ in given.items()):
        raise TypeError(
            f"Give a mapping from the names of the mismeasured variables, such as {example}. "
            "The columns of a plain array are named x1, x2 and so on."
        )
    if not len(given):
        raise ValueError(f"Name at least one mismeasured variable, as in {example}.")
    return dict(given.items())

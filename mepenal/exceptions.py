"""The errors and warnings that mepenal issues."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from numpy.linalg import LinAlgError


class FormulaError(ValueError):
    """The formula cannot be read, or describes no valid model."""


class DataError(ValueError):
    """The data cannot be used as given."""


class EstimationError(ValueError):
    """The estimator has no solution on these data."""


class IdentificationError(EstimationError):
    """The instruments, or what is known of the error, do not determine the coefficients."""


#: What a fit raises on data that it cannot handle. Anything else is a mistake in the code.
FAILURES = (EstimationError, DataError, LinAlgError)


class MepenalWarning(UserWarning):
    """Base class of the warnings about a doubtful fit."""


class WeakInstrumentWarning(MepenalWarning):
    """The instruments say little about a mismeasured variable."""


class ConvergenceWarning(MepenalWarning):
    """The solver stopped before it met the optimality conditions."""


class SeparationWarning(ConvergenceWarning):
    """Some columns predict the outcome perfectly, so no finite estimate exists."""


class CovarianceWarning(MepenalWarning):
    """Standard errors are unavailable or unreliable."""


class UnstableEstimateWarning(MepenalWarning):
    """The estimate depends heavily on a choice that should not matter."""


class Note(NamedTuple):
    """A line for the summary. With a `category`, `fit` also issues it as a warning."""

    text: str
    category: type[Warning] | None = None


def warn_of(notes: Iterable[Note], stacklevel: int) -> None:
    """Issue the notes that are warnings; `stacklevel` counts from the caller."""
    for text, category in notes:
        if category is not None:
            warnings.warn(text, category, stacklevel=stacklevel + 1)

"""What an estimator hands to the results class."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mepenal.core.arrays import Flags, Floats, Ints


class Note(NamedTuple):
    """A line for the summary. With a `category`, `fit` also issues it as a warning."""

    text: str
    category: type[Warning] | None = None


@dataclass
class Path:
    """Fits along a decreasing grid of penalty levels.

    Attributes
    ----------
    alphas : ndarray
        The penalty levels.
    params : ndarray
        The penalised coefficients in the user's units, one row a level.
    converged : ndarray
        Whether each fit met its optimality conditions.
    criterion : ndarray
        The criterion at each level; NaN where the fit could not be chosen.
    criterion_se : ndarray or None
        Its standard error, under cross-validation.
    """

    alphas: Floats
    params: Floats
    converged: Flags
    criterion: Floats
    criterion_se: Floats | None = None


@dataclass
class Estimate:
    """One fit, as arrays in the user's units.

    Attributes
    ----------
    params : ndarray
        A coefficient for each column of the design; zero where dropped.
    support : ndarray
        The positions of the columns in the model, the intercept included, in order.
    cov : ndarray or None
        The covariance of ``params[support]``; None where there is none.
    converged : bool
        False unless the estimate solves its equations.
    alpha : float or None
        The penalty level.
    criterion : str or None
        The name of the criterion that chose it.
    path : Path or None
        Present when the options ask for the full path.
    first_stage : FirstStage or None
        The final first stage, for a model with instruments.
    facts : dict
        Labelled lines for the head of the summary, such as the method or the error's size.
    notes : list of Note
        What the reader should know of this fit.
    extras : dict
        Arrays and numbers particular to the estimator, such as the SIMEX curve.
    """

    params: Floats
    support: Ints
    cov: Floats | None = None
    converged: bool = True
    alpha: float | None = None
    criterion: str | None = None
    path: Path | None = None
    first_stage: Any = None
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)

"""What an estimator hands to the results class."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mepenal.design.design import Design
from mepenal.exceptions import Note
from mepenal.least_squares.first_stage import FirstStage
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.table import Table
from mepenal.selection.select import Path
from mepenal.variance.covariance import Covariance
from mepenal.variance.intervals import RobustSet
from mepenal.variance.wald import Statistic

#: Rows that a runaway direction moves by less than this share of the most have settled.
NOTICEABLE = 1e-3


class Limit(NamedTuple):
    """Under separation: the fit of the other rows, and the directions in which it runs off."""

    params: Floats
    directions: Floats

    def determined(self, regressors: Table) -> Flags:
        """Mark the rows whose predictor is finite."""
        return np.max([np.abs(regressors.dot(d)) for d in self.directions], axis=0) <= NOTICEABLE


class SimexCurve(NamedTuple):
    """SIMEX's mean fits at each level of added error, and the extrapolant on a finer grid."""

    zeta: Floats
    params: Floats
    grid: Floats
    curve: Floats


class Knots(NamedTuple):
    """The values of a design's column at which the coefficients are a curve's heights."""

    values: Floats
    column: int


@dataclass
class Details:
    """What an estimator reports besides its coefficients.

    Attributes
    ----------
    facts : dict
        Labelled lines for the head of the summary, such as the method or the error's size.
    notes : list of Note
        What the reader should know of this fit.
    first_stage : FirstStage or None
        The final first stage, for a model with instruments.
    reliability : dict
        That of each mismeasured variable, for an error of known size.
    error_grows : bool or None
        Whether the outcome clearly suggests that the error grows with the true value, if known.
    simex : SimexCurve or None
    knots : Knots or None
    sets : list of RobustSet
        What takes the place of Wald intervals.
    tests : dict
        The estimator's own tests of its assumptions, by name.
    structural
        A control function's average structural function, or None.
    risk
        What a Cox fit's baseline hazard needs, or None.
    extras : dict
        Further figures for the user. Nothing in the package reads them.
    """

    facts: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    first_stage: FirstStage | None = None
    reliability: dict[str, float] = field(default_factory=dict)
    error_grows: bool | None = None
    simex: SimexCurve | None = None
    knots: Knots | None = None
    sets: list[RobustSet] = field(default_factory=list)
    tests: dict[str, Statistic] = field(default_factory=dict)
    structural: Any = None
    risk: Any = None
    extras: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: Details) -> Details:
        """Join two sets of details; where both have an entry, the second wins."""
        joined: dict[str, Any] = {}
        for name, own in vars(self).items():
            new = getattr(other, name)
            if isinstance(own, list):
                joined[name] = new + own
            else:
                joined[name] = own | new if isinstance(own, dict) else own if new is None else new
        return Details(**joined)


@dataclass
class Estimate:
    """One fit, as arrays in the user's units.

    Attributes
    ----------
    params : ndarray
        A coefficient for each column of the design; zero where dropped.
    support : ndarray
        The positions of the columns in the model, the intercept included, in order.
    cov : Covariance or None
        The covariance of ``params[support]``, given any selection; None where there is none.
    converged : bool
        False unless the estimate solves its equations.
    alpha : float or None
        The penalty level.
    criterion : str or None
        The name of the criterion that chose it.
    path : Path or None
        Present when the options ask for the full path.
    details : Details
        What else the estimator reports.
    separate : bool
        Whether each term was fitted beside controls of its own, so that they form no one model.
    reference : Estimate or None
        The fit that the reported errors rest on, unless they are those of `cov`. It has all the
        terms, or those of double selection, and the default covariance and robust sets.
    comparable : ndarray or None
        In a reference, the map to coefficients that mean what the selected fit's do; or None.
    fell_back : bool
        Whether the reference fit that the rows should allow could not be made.
    limit : Limit or None
        Present if separation leaves some of `params` NaN.
    design : Design or None
        The rows that were fitted, if separation left some out.
    finish : callable or None
        If the standard errors were put off, returns the same fit with them.
    """

    params: Floats
    support: Ints
    cov: Covariance | None = None
    converged: bool = True
    alpha: float | None = None
    criterion: str | None = None
    path: Path | None = None
    details: Details = field(default_factory=Details)
    separate: bool = False
    reference: Estimate | None = None
    comparable: Floats | None = None
    fell_back: bool = False
    limit: Limit | None = None
    design: Design | None = None
    finish: Callable[[], Estimate] | None = None

    @property
    def finite(self) -> Estimate:
        """The fit with no NaN from separation, which holds for the rows that `limit` determines."""
        if self.limit is None:
            return self
        return replace(
            self, params=self.limit.params, reference=self.reference and self.reference.finite
        )

    @property
    def reported(self) -> Estimate:
        """The fit that standard errors and diagnostics describe."""
        return self.reference or self

    @cached_property
    def fits(self) -> list[Estimate]:
        """The distinct fits in which a claim must hold."""
        own, other = self.params[self.support], self.reported.params[self.support]
        return [self.reported] if np.array_equal(own, other, True) else [self, self.reported]

    @property
    def first_stage(self) -> FirstStage:
        """That of a fit with instruments."""
        assert self.details.first_stage is not None
        return self.details.first_stage

    @property
    def extras(self) -> dict[str, Any]:
        """Figures that are particular to the estimator, as its page lists them."""
        return self.details.extras

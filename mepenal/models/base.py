"""What every model shares, above all the one `fit`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypedDict

import numpy as np

from mepenal.design.design import Design
from mepenal.exceptions import warn_of
from mepenal.fitting.estimate import Estimate
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.fitting.separation import estimate_unseparated
from mepenal.linalg.arrays import Floats
from mepenal.models.arguments import check_options
from mepenal.outcomes.families import Family
from mepenal.report.results import Results
from mepenal.selection.options import Options


class RowArguments(TypedDict, total=False):
    """The keywords that every model takes about its rows; `PenalizedGLM` describes them."""

    weights: Any
    groups: Any
    strata: Any
    lonely_psu: str
    subset: Any
    absorb: Any
    offset: Any
    exposure: Any
    missing: str
    ties: str


class Model:
    """A design, a family and a way to estimate.

    A subclass builds the design in its constructor and in ``from_formula``, and supplies
    `estimator`.

    Attributes
    ----------
    design : Design
        The rows and columns used.
    family : Family
        The outcome's distribution and link.
    """

    design: Design
    family: Family
    #: The model's own keywords for `fit`, with their defaults.
    settings: ClassVar[Mapping[str, Any]] = {}
    #: False for the model of a loaded result.
    can_fit = True

    @property
    def positional(self) -> bool:
        """Whether the model knows its columns by position, so a submodel must hold them all."""
        return False

    @property
    def can_absorb(self) -> bool:
        """Whether fixed effects can be swept out."""
        return False

    @property
    def exog_names(self) -> list[str]:
        """The names of the coefficients."""
        return list(self.design.names)

    @property
    def endog_names(self) -> str:
        """The name of the outcome."""
        return self.design.endog_name

    @property
    def mean_at(self) -> Callable[..., Floats] | None:
        """The user's own mean, for prediction; None where the family gives it."""
        return None

    def _checked(self, rows: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords for the design's builder."""
        if unknown := rows.keys() - RowArguments.__optional_keys__:
            name = type(self).__name__
            raise TypeError(f"{name} got an unexpected keyword argument {min(unknown)!r}")
        if rows.get("absorb") is not None and not self.can_absorb:
            raise ValueError(
                "absorb= is for the Gaussian RIV, PenalizedGLM and CorrectedGLM, and the Poisson "
                "PenalizedGLM. In other models, effects with few rows each bias the slopes; if "
                "they have many, write C(name) in the formula and keep it."
            )
        return {"family": self.family, **rows}

    def fit(
        self,
        penalty: Any = "scad",
        criterion: Any = None,
        alpha: float | Iterable[float] | None = None,
        refit: bool | None = None,
        keep: str | Iterable[str] = (),
        cov_type: str | None = None,
        rng: int | np.random.Generator | None = None,
        *,
        protect: bool | str | Iterable[str] | None = None,
        **settings: Any,
    ) -> Results:
        """Select terms and estimate their coefficients.

        Parameters
        ----------
        penalty : str, Penalty or None, default "scad"
            ``"scad"``, ``"mcp"``, ``"lasso"``, ``"adaptive_lasso"``, ``"elastic_net"``,
            ``"ridge"``, ``"bridge"``, ``"dantzig"``, ``"sequential_lasso"``, or an object from
            `mepenal.penalties`. None fits all the terms.
        criterion : str or Criterion, optional
            ``"bic"``, ``"aic"``, ``"ebic"``, ``"gcv"``, ``"cp"``, ``"ric"``, ``"mbic"``, ``"cv"``,
            or an object from `mepenal.criteria`. The default is BIC, or EBIC when there are more
            than half as many candidate columns as rows.
        alpha : float or sequence of float, optional
            One penalty level, or a grid to tune over.
        refit : bool, optional
            True, the default, reports the unpenalised fit on the selected terms; False reports
            the penalised minimiser. Ridge selects nothing, so it is never refitted.
        keep : str or sequence of str
            Terms that are never penalised.
        cov_type : {"HC0", "HC1", "HC2", "HC3", "cluster", "nonrobust", "jackknife"}, optional
            The default is the adjusted jackknife, by cluster if the model has `groups`, with
            intervals that hold under weak instruments and an uncertain attenuation. A name gives
            that sandwich with Wald intervals; ``"robust"`` is HC0. With ``refit=False`` the default
            is HC0 or clustered.
        rng : int or numpy.random.Generator, optional
            For folds and simulated draws. The default is a fixed seed.
        protect : str, sequence of str or False, optional
            The terms whose coefficients selection may move by at most 1.5 standard errors. The
            default is those in `keep`, and the mismeasured ones if there are at most ten. Other
            terms have a wide limit. False removes all the limits; the standard errors, and any
            warning about them, then wait until they are first asked for.
        **settings
            The keywords that the model's own page lists. Any other raises a `TypeError`.

        Returns
        -------
        Results
        """
        if unknown := settings.keys() - self.settings.keys():
            name = type(self).__name__
            raise TypeError(f"{name}.fit() got an unexpected keyword argument {min(unknown)!r}")
        settings = {**self.settings, **settings}
        options = check_options(
            self.design, penalty, criterion, alpha, refit, keep, cov_type, rng, protect, settings
        )
        return self.run(options)

    def run(self, options: Options) -> Results:
        """Fit with checked options, and warn of anything doubtful."""
        with self.design.threads():
            estimate = self.estimate(self.design, replace(options, defers=True))
        warn_of(estimate.details.notes, stacklevel=3)
        return Results(self, options, estimate)

    def estimate(self, design: Design, options: Options) -> Estimate:
        """Estimate from a design, which may be a resample of the model's own.

        This changes nothing and warns of nothing; doubts go in the estimate's notes.
        """
        return estimate_unseparated(self.estimator, Problem.of(design, options, self.family))

    def estimator(self, problem: Problem) -> Estimator:
        """Check that this model can fit a problem, and return the estimator that does."""
        raise NotImplementedError

    def without_drift(self, design: Design) -> Design:
        """Return a design, less any shift between the occasions on which readings were taken."""
        return design

    def redrawn(self, rng: np.random.Generator) -> Model:
        """Return the model with whatever it takes from outside its rows drawn again."""
        return self

    def uncorrected(self) -> Model:
        """Return the model that takes the same rows at face value."""
        raise NotImplementedError

"""A curve of unknown form, in one variable with Laplace error."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.size import ErrorSize
from mepenal.errors import ErrorModel
from mepenal.estimators.laplace.smoother import LocalFit, Smoother
from mepenal.estimators.laplace.stencil import require_laplace
from mepenal.exceptions import DataError, EstimationError
from mepenal.fitting.estimate import Details, Knots
from mepenal.fitting.estimator import Estimator, OwnParameters, Solution
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.models.known_error import KnownErrorModel, check_choice
from mepenal.sampling.design import weights_of
from mepenal.selection.options import Options
from mepenal.tweedie.noise import Noise, finite
from mepenal.variance.equations import Equations

if TYPE_CHECKING:
    from mepenal.report.results import Results

_KNOTS, _MOST_KNOTS = 25, 500
_FARTHEST = 1000.0


class LocalPolynomial(KnownErrorModel):
    """Estimate the mean of the outcome as a smooth curve in one variable with Laplace error.

    A polynomial is fitted round each point of a grid, with Gaussian weights. Each weighted power
    is modified as in `ModifiedMoments`, so the fit estimates what it would without the error.
    The parameters are the curve's values on the grid. ``predict`` interpolates them, and is NaN
    outside it; ``plot_curve`` draws them with their pointwise band.

    Parameters
    ----------
    endog : array_like
        The outcome.
    exog : array_like
        The one regressor as measured, and any further columns that `errors` names.
    errors : ErrorModel
        An object from `mepenal.errors`, with ``dist="laplace"``.
    weights, groups, missing
        As in `RIV`.
    degree : {0, 1, 2, 3}, default 2
        The degree of the local polynomial. `fit` also accepts it.
    bandwidth : float, optional
        The weights' standard deviation, in the regressor's units. By default it is chosen from
        the data, so that bias is small beside the standard errors. `fit` also accepts it.
    grid : array_like, optional
        Increasing values of the regressor. The default is 25 that span about the central 95% of
        the true values.

    Examples
    --------
    >>> import numpy as np
    >>> from mepenal import LocalPolynomial, errors
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=20_000)
    >>> data = {"y": np.sin(2 * x) + rng.normal(0, 0.3, x.size), "x": rng.laplace(x, 0.35)}
    >>> known = errors.Known(sd={"x": 0.5}, dist="laplace")
    >>> results = LocalPolynomial.from_formula("y ~ x", data, known).fit()
    >>> peak = {"x": [np.pi / 4]}
    >>> print(f"{results.predict(peak)[0]:.1f} {results.naive().predict(peak)[0]:.1f}")
    1.0 0.7
    """

    settings: ClassVar[Mapping[str, Any]] = {"degree": 2, "bandwidth": None}

    def _describe(
        self, errors: ErrorModel, family: Any, keywords: dict[str, Any]
    ) -> dict[str, Any]:
        grid = keywords.pop("grid", None)
        rows = super()._describe(errors, family, keywords)
        if not self.family.linear:
            raise ValueError(
                "LocalPolynomial fits the mean itself, of any outcome. Leave out family=."
            )
        if grid is not None:
            self.grid = grid = finite(grid, "grid").copy()
            if grid.ndim != 1 or not 2 <= len(grid) <= _MOST_KNOTS or (np.diff(grid) <= 0).any():
                raise ValueError(f"grid must hold 2 to {_MOST_KNOTS} increasing values.")
        return rows

    @cached_property
    def grid(self) -> Floats:
        """The values of the regressor at which the curve is estimated."""
        z, weights = self.design.measured.take()[:, 0], self.design.weights
        centre = np.average(z, weights=weights)
        spread = np.average((z - centre) ** 2, weights=weights)
        ends = np.quantile(z - centre, [0.025, 0.975])
        if not ends[1] > ends[0]:
            raise DataError("The regressor is almost constant, so there is no curve to estimate.")
        reliability = max(1 - self.measure(self.design).params[0] / spread, 0.01)
        return centre + np.sqrt(reliability) * np.linspace(ends[0], ends[1], _KNOTS)

    @property
    def exog_names(self) -> list[str]:
        """The names of the curve's values, such as ``"x=1.25"``."""
        digits = 2 + int(np.ceil(np.log10(np.abs(self.grid).max() / np.diff(self.grid).min())))
        return [f"{self.design.names[-1]}={point:.{digits}g}" for point in self.grid]

    def fit(self, penalty: None = None, *arguments: Any, **keywords: Any) -> Results:
        """Estimate the curve. It takes `degree` and `bandwidth`, and no penalty."""
        return super().fit(penalty, *arguments, **keywords)

    def with_reliability(self, reliability: Mapping[str, float]) -> LocalPolynomial:
        """Return the model at another reliability, on the same grid."""
        model = super().with_reliability(reliability)
        model.grid = self.grid
        return model

    def uncorrected(self) -> LocalPolynomial:
        """Return the ordinary local polynomial fit, on the same grid."""
        return self.with_reliability(dict.fromkeys(self.errors.variables, 1.0))

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        require_laplace(size, "LocalPolynomial")
        alone = len(design.names) - design.intercept == 1 and len(size.names) == 1
        roles = design.mismeasured
        if not alone or roles.nonlinear or roles.modifiers or design.offset is not None:
            raise ValueError(
                "LocalPolynomial takes one mismeasured regressor, as in 'y ~ x', and no offset. "
                "With covariates, use a spline such as bs(x, df=5) in Calibration."
            )
        if options.penalty is not None:
            raise ValueError("LocalPolynomial has no terms to select. Leave out the penalty.")
        settings = options.settings
        check_choice(settings, "degree", (0, 1, 2, 3))
        bandwidth = settings["bandwidth"]
        if bandwidth is not None and not (
            isinstance(bandwidth, Real) and 0 < float(bandwidth) < np.inf
        ):
            raise ValueError(f"bandwidth must be a positive number or None, not {bandwidth!r}.")

    def correct(self, problem: Problem, size: ErrorSize) -> Estimator:
        return OwnParameters(problem, partial(self._smooth, problem, size))

    def _smooth(self, problem: Problem, size: ErrorSize) -> Solution:
        design, settings = problem.design, problem.options.settings
        weights = weights_of(design)
        # An outlying reading must not set the unit, which bounds the bandwidth from below.
        z = design.measured.take()[:, 0]
        low, centre, high = np.quantile(z, [0.025, 0.5, 0.975])
        scale = (high - low) / 4 or z.std()
        z = ((z - centre) / scale).clip(-_FARTHEST, _FARTHEST)
        level = weights @ design.endog / design.nobs
        unit = np.sqrt(weights @ (design.endog - level) ** 2 / design.nobs) or 1.0
        y = (design.endog - level) / unit

        def noise(size: ErrorSize) -> Noise:
            return Noise.by_row(size.variances[:, 0] / scale**2, "laplace", size.readings)

        knots = (self.grid - centre) / scale
        given = settings["bandwidth"] and settings["bandwidth"] / scale
        smoother = Smoother(z, y, weights, noise(size), knots, int(settings["degree"]), given)
        bandwidth = given or smoother.best_bandwidth()

        def fit_at(size: ErrorSize) -> LocalFit:
            fit = smoother.fit(bandwidth, smoother.bins.noise_at_points(noise(size)))
            if fit is None:
                raise EstimationError(
                    "At some points of the grid the corrected local fit has no minimum. Widen the "
                    "bandwidth, lower the degree or narrow the grid."
                )
            return fit

        def equations() -> Equations:
            rows = smoother.bins.interpolate(fit.gain) * y - smoother.bins.interpolate(fit.level)
            scores = size.stack(RowVectors.of(rows.T), lambda other: fit_at(other).curve)
            return Equations.of_rows([scores], np.eye(len(knots)) / unit, None, smoother.degree + 1)

        fit = fit_at(size)
        facts = {
            "Degree": str(smoother.degree),
            "Bandwidth": f"{bandwidth * scale:.3g}" + ("" if given else ", chosen from the data"),
        }
        details = Details(facts, knots=Knots(self.grid, len(design.names) - 1))
        details.extras["bandwidth"] = bandwidth * scale
        return Solution(level + unit * fit.curve, np.arange(len(knots)), equations, details=details)

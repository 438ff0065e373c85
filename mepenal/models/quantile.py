"""The quantile model."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar

from mepenal.design.design import Design
from mepenal.error_size.checks import refuse_curved
from mepenal.error_size.size import ErrorSize
from mepenal.errors.composite import Rescaled
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.quantile.fit import solve_quantile
from mepenal.models.known_error import KnownErrorModel
from mepenal.selection.options import Options


class OrthogonalQuantile(KnownErrorModel):
    """Quantile regression corrected for classical error (He and Liang 2000; Liang and Li 2009).

    It minimises the check loss of ``(y - eta) / sqrt(1 + b'Cb)``, where b holds the slopes in the
    mismeasured variables, and C is their errors' covariance over the variance of the equation's
    error. The two errors, so scaled, must be jointly spherical, as independent normal errors are.
    Heavy tails or changing spread in the outcome alone break that.

    Parameters
    ----------
    endog, exog, errors, intercept, weights, groups, offset, missing
        As in `CorrectedGLM`.
    tau : float, default 0.5
        The quantile.
    ratio : float or mapping, optional
        The diagonal of C: one number, or one for each variable. The default takes the variance
        of the equation's error from corrected least squares, with gross outliers left out.

    Notes
    -----
    `fit` also accepts `tau` and `ratio`.

    Examples
    --------
    >>> from mepenal import OrthogonalQuantile, datasets, errors
    >>> known = errors.Reliability({"bmi": 0.8})
    >>> model = OrthogonalQuantile.from_formula("sbp ~ bmi + age", datasets.load_diabetes(), known)
    >>> print(f"{model.fit(penalty=None, tau=0.75).params['bmi']:.2f}")
    0.64
    """

    settings: ClassVar[Mapping[str, Any]] = {"tau": 0.5, "ratio": None}
    classical = True
    # A quantile moves in small jumps, which would swamp the change over a short step.
    outside_steps = (-1.0, 1.0)
    _naive = False

    def uncorrected(self) -> OrthogonalQuantile:
        """Return ordinary quantile regression on the same rows."""
        model = self.with_reliability(dict.fromkeys(self.errors.variables, 1.0))
        model._naive = True
        return model

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        refuse_curved(design, "OrthogonalQuantile")
        tau, ratio = options.settings["tau"], options.settings["ratio"]
        if not self.family.linear:
            raise ValueError("OrthogonalQuantile fits a linear quantile. Leave out family=.")
        if not (isinstance(tau, Real) and 0 < float(tau) < 1):
            raise ValueError(f"tau must be a number between 0 and 1, not {tau!r}.")
        if tau != 0.5 and not design.intercept:
            raise ValueError("A quantile other than the median needs an intercept.")
        if self._naive:
            return
        if ratio is None and size.dist != "normal":
            raise ValueError(
                "Laplace errors independent of the equation's error are not jointly spherical "
                "with it, which OrthogonalQuantile needs. If they are, give ratio=."
            )
        if ratio is not None and isinstance(self.errors, Rescaled):
            raise ValueError("With ratio= given, the reliability has no effect. Leave out ratio=.")

    def solve(self, problem: ErrorProblem) -> Correction:
        settings = problem.options.settings
        return solve_quantile(problem, settings["tau"], settings["ratio"], self._naive)

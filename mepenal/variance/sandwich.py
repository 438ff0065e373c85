"""The one route from estimating equations and a sampling design to a covariance."""

from __future__ import annotations

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import cholesky, invert
from mepenal.sampling.design import Sampling
from mepenal.variance.covariance import Covariance, NoCovariance
from mepenal.variance.equations import Equations
from mepenal.variance.jackknife import jackknife
from mepenal.variance.leverage import Leverage


def covariance(
    equations: Equations,
    sampling: Sampling,
    has_dispersion: bool = False,
    penalty: Floats | None = None,
) -> Covariance:
    """Return the sandwich ``inv(J) V inv(J)'``, or raise `NoCovariance`.

    Parameters
    ----------
    equations : Equations
        At their solution.
    sampling : Sampling
        Decides V and the degrees of freedom.
    has_dispersion : bool
        Whether a model-based V has an estimated scale.
    penalty : ndarray, optional
        The Hessian of a penalty on the mean loss, among the reported coefficients.
    """
    jacobian, axes, regressors = equations.jacobian, equations.axes, equations.regressors
    if penalty is not None and penalty.any():
        assert axes is not None
        jacobian = jacobian + sampling.nobs * axes.T @ penalty @ axes
        convex = cholesky(jacobian + jacobian.T) is not None
        if not (convex or np.linalg.eigvals(jacobian).real.min() > 0):
            raise NoCovariance(
                "the penalised objective is not convex at this estimate. Use refit=True"
            )
    if (bread := invert(jacobian)) is None:
        raise NoCovariance("the fit is singular")
    found = None
    if regressors is not None and equations.meat is not None and sampling.leverage_power:
        leverage = Leverage(regressors, sampling)
        if not sampling.adjusts:
            sampling = leverage.reweighted(sampling.leverage_power)
        elif not leverage.is_negligible():
            found = jackknife(equations, bread, sampling, leverage)
    elif sampling.leverage_power and not sampling.adjusts:
        raise NoCovariance(f"{sampling.name} needs leverages, and this estimator has none")
    if found is None:
        inner = bread @ equations.variance(sampling) @ bread.T
        df = sampling.df(len(jacobian) if axes is None else len(axes), has_dispersion)
        found = Covariance((inner + inner.T) / 2, axes, df)
    if not np.isfinite(found.inner).all():
        raise NoCovariance("the fit is singular")
    return found

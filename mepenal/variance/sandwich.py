"""The one route from estimating equations and a sampling design to a covariance."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import cholesky
from mepenal.sampling.clusters import Strata
from mepenal.sampling.design import Sampling
from mepenal.variance.absorbed import allow_for_effects, allow_for_sharing, shared_effects
from mepenal.variance.covariance import Covariance, NoCovariance
from mepenal.variance.equations import Equations
from mepenal.variance.jackknife import jackknife
from mepenal.variance.leverage import Leverage


def covariance(
    equations: Equations,
    sampling: Sampling,
    has_dispersion: bool = False,
    penalty: Floats | None = None,
    definite: bool = False,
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
    definite : bool
        Whether it will be inverted, so that a two-way V may be negative in no direction.
    """
    axes = equations.axes
    if penalty is not None and penalty.any():
        assert axes is not None
        jacobian = equations.jacobian + sampling.nobs * axes.T @ penalty @ axes
        convex = cholesky(jacobian + jacobian.T) is not None
        if not (convex or np.linalg.eigvals(jacobian).real.min() > 0):
            raise NoCovariance(
                "the penalised objective is not convex at this estimate. Use refit=True"
            )
        equations = replace(equations, jacobian=jacobian)
    df = sampling.df(len(equations.jacobian if axes is None else axes), has_dispersion)
    return covariances([equations], sampling, df, definite)[0]


def covariances(
    alike: Sequence[Equations], sampling: Sampling, df: float, definite: bool = False
) -> list[Covariance]:
    """Return the sandwiches of equations that differ only in their scores."""
    bread, regressors = alike[0].bread, alike[0].regressors
    if bread is None:
        raise NoCovariance("the fit is singular")
    judged = regressors is not None and alike[0].meat is not None and sampling.leverage_power
    if sampling.leverage_power and not sampling.adjusts:
        if regressors is None or not judged:
            raise NoCovariance(f"{sampling.name} needs leverages, and this estimator has none")
        sampling = Leverage(regressors, sampling).reweighted(sampling.leverage_power)
    by_way, strata = [], sampling.clustering if isinstance(sampling.clustering, Strata) else None
    if strata and strata.could_mirror(len(bread) + (sampling.absorbed or 0)):
        strata = None
    for way in sampling.one_way() if judged and sampling.adjusts else ():
        assert regressors is not None
        lost = shared_effects(regressors, leverage := Leverage(regressors, way))
        if lost is not None or not leverage.is_negligible():
            plain = jackknife(alike, bread, way, leverage, strata)
            plain = [allow_for_sharing(each, lost) for each in plain]
            by_way.append([allow_for_effects(each, regressors, leverage) for each in plain])

    def conventional(equations: Equations, *floors: Covariance) -> Covariance:
        for floored in definite, True:
            inner = bread @ equations.variance(sampling, floored) @ bread.T
            own = Covariance((inner + inner.T) / 2, equations.axes, df)
            if not np.isnan(own.bse).any():
                break
        return replace(own, floors=floors) if floors else own

    adjusted = by_way and not sampling.is_conventional
    found = by_way[0] if adjusted else list(map(conventional, alike, *by_way, strict=True))
    if not all(np.isfinite(each.inner).all() for each in found):
        raise NoCovariance("the fit is singular")
    return found

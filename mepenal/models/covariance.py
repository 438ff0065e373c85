"""The covariance of the reported coefficients, or the reason that there is none."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.basis import Basis
from mepenal.core.estimate import Note
from mepenal.core.linalg import cholesky
from mepenal.core.sandwich import Meat, sandwich
from mepenal.exceptions import CovarianceWarning

TOO_DENSE = Note(
    "There are no standard errors: the model has more columns than the rows can support.",
    CovarianceWarning,
)


def covariance(
    basis: Basis, curvature: Floats, meat: Meat, cov_type: str, penalty: Floats | None = None
) -> tuple[Floats | None, list[Note]]:
    """Return the sandwich of the coefficients on an orthonormal basis's shifted columns.

    `curvature` is the mean derivative of the equations in its coordinates, and `penalty` holds
    the penalty's second derivatives among the coefficients.
    """
    to_params = basis.params(np.eye(basis.width))[:, basis.blocks.columns]
    if penalty is not None and penalty.any():
        curvature = curvature + to_params @ penalty @ to_params.T
        convex = cholesky(curvature + curvature.T) is not None
        if not (convex or np.linalg.eigvals(curvature).real.min() > 0):
            text = (
                "There are no standard errors: the penalised objective is not convex at this "
                "estimate. Use refit=True."
            )
            return None, [Note(text, CovarianceWarning)]
    cov = sandwich(basis.sample.nobs * curvature, meat, cov_type)
    if cov is None:
        return None, [Note("There are no standard errors: the fit is singular.", CovarianceWarning)]
    return to_params.T @ cov @ to_params, []

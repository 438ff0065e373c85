"""The package's models, ready to run on simulated data."""

from functools import partial
from typing import Any

from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.models.riv import RIV
from mepenal.simulate.draw import Draw
from mepenal.simulate.runner import FitFunction


def riv(first_stage: str = "auto", **fit: Any) -> FitFunction:
    """Return an estimator that fits `~mepenal.RIV` with a draw's instruments.

    Parameters
    ----------
    first_stage : {"auto", "full", "instruments"}, default "auto"
        As the model takes it.
    **fit
        Keywords for `~mepenal.RIV.fit`.

    Returns
    -------
    callable
    """
    return partial(_fit_riv, first_stage, fit)


def naive(**fit: Any) -> FitFunction:
    """Return an estimator that fits `~mepenal.PenalizedGLM` to the covariates as measured.

    Parameters
    ----------
    **fit
        Keywords for `~mepenal.PenalizedGLM.fit`.

    Returns
    -------
    callable
    """
    return partial(_fit_glm, False, fit)


def error_free(**fit: Any) -> FitFunction:
    """Return an estimator that fits `~mepenal.PenalizedGLM` to the true covariates.

    Parameters
    ----------
    **fit
        Keywords for `~mepenal.PenalizedGLM.fit`.

    Returns
    -------
    callable
    """
    return partial(_fit_glm, True, fit)


def _shared(draw: Draw) -> dict[str, Any]:
    return {"family": draw.family, "intercept": draw.intercept, "groups": draw.groups}


def _fit_riv(first_stage: str, fit: dict[str, Any], draw: Draw) -> Any:
    data = draw.endog, draw.exog, draw.mismeasured, draw.instruments
    return RIV(*data, first_stage=first_stage, **_shared(draw)).fit(**fit)


def _fit_glm(true_values: bool, fit: dict[str, Any], draw: Draw) -> Any:
    exog = draw.error_free if true_values else draw.observed
    return PenalizedGLM(draw.endog, exog, **_shared(draw)).fit(**fit)

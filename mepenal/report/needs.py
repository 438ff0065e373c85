"""What a method needs of a result, and the error if it was saved or fitted without that."""

from __future__ import annotations

from typing import Any

from mepenal.design.design import Design
from mepenal.exceptions import EstimationError
from mepenal.report.coefficients import Coefficients


def need_rows(results: Coefficients, purpose: str) -> Design:
    """Return the design, whose rows must be in memory."""
    design = results.model.design
    design.require_rows(purpose)
    if not design.nobs:
        raise ValueError(
            f"{purpose} need the rows of the fit, which this result was saved without. "
            "Pass new data to predict(), or save with include_data=True."
        )
    return design


def need_estimator(results: Coefficients, purpose: str) -> Any:
    """Return the model, which must be able to fit again."""
    if not hasattr(results.model, "estimate"):
        raise ValueError(
            f"{purpose} needs the model and its data, which a saved result does not hold. "
            "Fit again, or keep the results with pickle."
        )
    return results.model


def need_one_fit(results: Coefficients, purpose: str) -> None:
    """Refuse coefficients that do not together form a model."""
    if results.estimate.extras.get("double_selection"):
        raise ValueError(
            f"{purpose} needs a whole model, and double selection estimates terms beside "
            "controls of their own. Use the results that debiased() was called on."
        )


def need_solution(results: Coefficients, purpose: str) -> None:
    """Refuse a result that cannot be refitted as one model, or that did not converge."""
    need_estimator(results, purpose)
    need_one_fit(results, purpose)
    if not results.converged:
        raise EstimationError(f"{purpose} needs a fit that converged; see summary().")

"""The rows and columns of a model with absorbed effects."""

from __future__ import annotations

from mepenal.design.design import Design
from mepenal.outcomes.families import Family


def absorbing(design: Design, family: Family) -> Design:
    """Remove the intercept, if absorbed effects take its place."""
    return design if design.absorbed is None else design.without_intercept()

"""``Surv`` and ``strata``: times to an event, and the groups with baseline hazards of their own."""

from typing import Any

import numpy as np
import pandas as pd

from mepenal.inputs.levels import find_levels


class Surv:
    """The outcome of a Cox model: ``Surv(time, event)`` or ``Surv(entry, exit, event)``.

    Write it left of ``~`` in a formula, or pass it as `endog` beside arrays.

    Parameters
    ----------
    *columns : array-like
        The times, and then whether each row ends in the event. Of two values, the larger or the
        later in the alphabet is the event, as for a binary outcome.
    strata : array-like, optional
        Labels of groups that have baseline hazards of their own. A formula has ``strata(site)``
        among its terms instead.

    Examples
    --------
    >>> from mepenal import PenalizedGLM, Surv
    >>> outcome = Surv([5, 8, 9, 12, 15, 20], [1, 1, 0, 1, 1, 0])
    >>> fit = PenalizedGLM(outcome, [1, 0, 1, 1, 0, 0], family="cox").fit(penalty=None)
    >>> print(f"{fit.params['x1']:.2f}")
    1.07
    """

    def __init__(self, *columns: Any, strata: Any = None) -> None:
        if len(columns) not in (2, 3):
            raise TypeError("Write Surv(time, event) or Surv(entry, exit, event)")
        roles = ("time", "event") if len(columns) == 2 else ("entry", "exit", "event")
        self.columns = dict(zip(roles, columns, strict=True))
        if strata is not None:
            self.columns["strata"] = strata


def strata(*columns: Any) -> Any:
    """Return a label for each combination of some columns' values."""
    if len(columns) == 1:
        return columns[0]
    codes, levels = zip(*(find_levels(pd.Series(each).array) for each in columns), strict=True)
    distinct, combined = np.unique(np.column_stack(codes), axis=0, return_inverse=True)
    labels = [
        ", ".join(_text(own[code]) for own, code in zip(levels, row, strict=True))
        for row in distinct.tolist()
    ]
    return pd.Categorical.from_codes(combined.ravel(), pd.Index(labels))


def _text(level: Any) -> str:
    """Spell 1.0 as 1, since new data may hold either."""
    return repr(int(level) if isinstance(level, float) and level.is_integer() else level)

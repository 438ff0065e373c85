"""The search, among many terms, for those that predict a column."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.families import Gaussian
from mepenal.core.options import Options
from mepenal.core.table import require_room
from mepenal.criteria import EBIC, Setting
from mepenal.inference.refit import terms_of
from mepenal.penalties import SCAD

# The columns that each round adds to the shortlist.
_ROUND = 12
_CHUNK = 64


@dataclass(frozen=True)
class _EBICOfAll(EBIC):
    """EBIC that charges for all the columns that a shortlist was drawn from."""

    candidates: int = 0

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return super().cost(df, setting._replace(candidates=self.candidates))


class Predictors:
    """Selects by SCAD and EBIC from a shortlist, which grows until the choice stands.

    Each round adds the columns most correlated with the residual (iterated sure independence
    screening, Fan and Lv 2008), so a search costs a few small fits however many columns there are.
    """

    def __init__(self, model: Any, weights: Floats | None, cov_type: str) -> None:
        self._model = copy.copy(getattr(model, "uncorrected_mean", model.uncorrected)())
        self._model.family = Gaussian()
        self._design = design = replace(self._model.design, offset=None, weights=weights)
        # A needless control costs only a little precision, so only clusters need a design effect.
        clustered = cov_type == "cluster"
        criterion = _EBICOfAll(None, design.exog.width - design.intercept, adjust=clustered)
        cov_type = cov_type if clustered else "HC0"
        self._options = Options(SCAD(), criterion, cov_type=cov_type, covariance=False, patience=6)
        self._children = defaultdict(list)
        for term, parents in design.terms.parents.items():
            for parent in parents:
                self._children[parent].append(term)
        if design.exog.sparse is not None:
            require_room(design.nobs, design.exog.width)
        # These only rank the columns, for which single precision is enough and twice as fast.
        self._directions = np.empty((design.exog.width, design.nobs), dtype=np.float32)
        for start in range(0, design.exog.width, _CHUNK):
            columns = np.arange(start, min(start + _CHUNK, design.exog.width))
            self._directions[columns] = self._standardised(design.exog.take(columns)).T

    def of(self, target: Floats, without: Iterable[int]) -> set[int]:
        """Return the terms that predict a column, from all but some and their interactions."""
        design, terms = self._design, self._design.terms
        chosen: set[int] = set()
        if not np.ptp(target):
            return chosen
        closed = np.zeros(len(terms), dtype=bool)
        closed[[each for t in without for each in (t, *self._children.get(t, ()))]] = True
        closed[: design.intercept] = True
        shortlist, residual = set(range(design.intercept)), target
        while not closed.all():
            scores = np.abs(self._directions @ self._standardised(residual[:, None])[:, 0])
            (open_columns,) = (~closed[terms.of_column]).nonzero()
            best = np.argpartition(-scores[open_columns], min(_ROUND, len(open_columns)) - 1)
            shortlist |= terms_of(design, open_columns[best[:_ROUND]])
            closed[list(shortlist)] = True
            part, columns = design.narrowed(shortlist)
            fit = self._model.estimate(replace(part, endog=target), self._options)
            found = terms_of(design, columns[fit.support]).difference(range(design.intercept))
            if found <= chosen:
                return found
            chosen, residual = found, target - part.exog.dot(fit.params)
        return chosen

    def _standardised(self, values: Floats) -> Floats:
        """Centre, weight and scale columns, so that their products are correlations."""
        weights = self._design.weights
        if self._design.intercept:
            values = values - (
                values.mean(axis=0) if weights is None else weights @ values / len(values)
            )
        if weights is not None:
            values = values * np.sqrt(weights)[:, None]
        lengths = np.sqrt(np.einsum("ij,ij->j", values, values))
        return (values / np.where(lengths > 0, lengths, 1.0)).astype(np.float32)

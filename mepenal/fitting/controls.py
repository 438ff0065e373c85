"""Double selection: the controls beside which a term can be fitted, when not all terms can be."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mepenal.criteria import EBIC, Setting
from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Estimate
from mepenal.fitting.problem import Problem
from mepenal.least_squares.moments import SampleMoments
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import FEW_COLUMNS
from mepenal.penalties import SCAD
from mepenal.sampling.design import weights_of
from mepenal.selection.basis import Basis
from mepenal.selection.blocks import Blocks
from mepenal.selection.linear import LeastSquares
from mepenal.selection.options import Options
from mepenal.selection.select import select

# The columns that each round adds to the shortlist.
_ROUND = 12


@dataclass(frozen=True)
class _EBICOfAll(EBIC):
    """EBIC that charges for all the columns that a shortlist was drawn from."""

    candidates: int = 0

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return super().cost(df, setting._replace(candidates=self.candidates))


class Controls:
    """Finds all that predicts the outcome, a term itself or an instrument.

    A control that all these selections miss is weakly tied to both sides of the term's equation,
    so leaving it out matters only to second order (Belloni, Chernozhukov and Hansen 2014;
    Chernozhukov, Hansen and Spindler 2015). For other families than the Gaussian, rows are weighted
    by their information (Belloni, Chernozhukov and Wei 2016).

    Attributes
    ----------
    common : set of int
        The terms that every fit holds: those that `estimate` selected, and those that the
        instruments need.
    """

    def __init__(self, problem: Problem, estimate: Estimate) -> None:
        self.problem, self.sample, design = problem, problem.sample, problem.design
        if not (outcome := problem.outcome).family.linear:
            eta = outcome.predictor(design.exog.dot(np.nan_to_num(estimate.params)))
            weights = outcome.family.information(eta) * weights_of(design)
            rows = self.sample.rows.under(
                replace(problem.sampling, weights=weights / weights.mean())
            )
            self.sample = SampleMoments.of(
                rows.swept(design.absorbed, rows.weights), design.intercept
            )
        # A needless control costs only a little precision, so only groups need a design effect.
        grouped = bool(problem.sampling.n_clusters) or design.absorbed is not None
        criterion = _EBICOfAll(None, len(design.names) - design.intercept, adjust=grouped)
        self._options = Options(SCAD(), criterion, patience=6)
        self.common = design.fitted_terms(estimate.support) | design.terms_within_instruments
        # A mismeasured term acts through its instruments, so their predictors stand for its own.
        self._settled = set(range(design.intercept))
        if (stage := estimate.details.first_stage) is not None:
            mismeasured = design.terms.holding(design.mismeasured.columns, parents=False)
            self._settled |= mismeasured
            for instrument in stage.instruments[stage.instruments < problem.response].tolist():
                self.common |= self.predictors(instrument, mismeasured)

    def around(self, terms: Iterable[int]) -> set[int]:
        """Return some terms with all that their fit must hold."""
        design, terms = self.problem.design, list(terms)
        chosen = self.common | design.terms.holding(design.terms.bounds[terms])
        for term in set(terms).difference(self._settled, self._large_and_kept):
            for column in design.terms.columns(term).tolist():
                chosen |= self.predictors(column, {term})
        kept = design.terms.sizes[self._large_and_kept].sum()
        if (width := design.terms.sizes[list(chosen)].sum()) - kept > (self.sample.room - kept) / 2:
            raise EstimationError(
                f"These terms and their controls have {width} columns, too many for "
                f"{design.nobs} rows. Name fewer terms, or none to have each fitted by itself."
            )
        return chosen

    def predictors(self, target: int, without: Set[int]) -> set[int]:
        """Return the terms that predict a column of the sample, but for some and their products.

        SCAD and EBIC choose from a shortlist. Each round adds to it the columns most correlated
        with the residual, until the choice stands (iterated sure independence screening, Fan and
        Lv 2008). So a search costs a few small fits, however many columns there are.
        """
        problem, sample, terms = self.problem, self.sample, self.problem.design.terms
        usable, first = problem.regressors, int(sample.intercept)
        closed = np.zeros(len(terms), dtype=bool)
        closed[[*without, *(t for t, lower in terms.parents.items() if without & set(lower))]] = (
            True
        )
        closed[:first] = True
        chosen: set[int] = set()
        shortlist, residual = set(range(first)), sample.root[:, target]
        while sample.spread[target] and len(waiting := usable[~closed[terms.of_column[usable]]]):
            scores = np.abs(residual @ sample.root)[waiting] / (sample.spread[waiting] + 1e-300)
            best = np.argpartition(-scores, min(_ROUND, len(waiting)) - 1)[:_ROUND]
            shortlist |= terms.holding(waiting[best])
            closed[list(shortlist)] = True
            columns = problem.independent(usable[np.isin(terms.of_column[usable], [*shortlist])])
            basis = Basis.of(sample, Blocks.of(terms, columns, sample.intercept, self._options))
            selection = select(LeastSquares(basis, target), self._options)
            found = terms.holding(selection.columns).difference(range(first))
            if found <= chosen:
                return found
            chosen, residual = found, sample.root[:, target] - sample.values(selection.params)
        return chosen

    @cached_property
    def _large_and_kept(self) -> list[int]:
        """Fixed effects, which are controls themselves, and only leave fewer rows for the rest."""
        sizes = self.problem.design.terms.sizes
        return [term for term in set(self.problem.options.keep) if sizes[term] > FEW_COLUMNS]

"""A design summarised for one fit: its sample, its usable columns, and the way back to users."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from mepenal.criteria import CV
from mepenal.design.absorbing import absorbing
from mepenal.design.dask_rows import PartitionedRows
from mepenal.design.design import Design
from mepenal.exceptions import DataError, EstimationError, Note
from mepenal.fitting.profiled import ProfiledCounts
from mepenal.inputs.messages import listing
from mepenal.least_squares.first_stage import FirstStage
from mepenal.least_squares.moments import SampleMoments
from mepenal.least_squares.rows import Rows
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.table import Table, require_room
from mepenal.outcomes.cox import CoxOutcome
from mepenal.outcomes.families import Family
from mepenal.outcomes.outcome import Outcome
from mepenal.outcomes.risk_sets import FollowUp
from mepenal.sampling.design import Sampling, rows_by_label, weights_of
from mepenal.selection.basis import Basis
from mepenal.selection.blocks import Blocks
from mepenal.selection.options import Options
from mepenal.selection.select import Selection
from mepenal.variance.equations import Equations
from mepenal.variance.leverage import Regressors

_EXPLAINED = "explained by the absorbed effects"


@dataclass(frozen=True)
class Problem:
    """One fit's view of a design.

    The sample's columns are the regressors, the instruments, the outcome less any offset, and
    then the mismeasured variables that are not regressors themselves.

    Attributes
    ----------
    design : Design
        The data.
    options : Options
        How to fit.
    outcome : Outcome
        What the columns predict.
    sample : SampleMoments
        The cross-products of the columns, and their rows.
    variables : ndarray
        The sample's column for each mismeasured variable.
    """

    design: Design
    options: Options
    outcome: Outcome
    sample: SampleMoments
    variables: Ints

    @classmethod
    def of(cls, design: Design, options: Options, family: Family) -> Problem:
        """Summarise a design's rows."""
        if family.counts and design.index is None:  # A resample has separated zeros of its own.
            design = absorbing(design, family)
        rows, variables = rows_of(design, options.sampling(design))
        outcome = Outcome(family, design.endog, design.offset)
        if design.absorbed is not None and family.counts:
            outcome = ProfiledCounts.of(design, family)
        if design.follow_up is not None:
            outcome = CoxOutcome.of(design.follow_up, design.endog, design.offset, rows.weights)
            rows = _beside_baseline(
                rows, design.follow_up, design.exog.width + design.instruments.width
            )
            if not outcome.n_events:
                raise DataError("There are no events among these rows.")
        return cls(design, options, outcome, SampleMoments.of(rows, design.intercept), variables)

    @property
    def sampling(self) -> Sampling:
        """How the rows were sampled."""
        return self.sample.sampling

    @property
    def response(self) -> int:
        """The sample's column for the outcome."""
        return len(self.design.names) + len(self.design.instrument_names)

    @cached_property
    def names(self) -> Sequence[str]:
        """The names of the sample's columns."""
        design = self.design
        others = compress(design.mismeasured.names, self.variables > self.response)
        return [*design.names, *design.instrument_names, design.endog_name, *others]

    @cached_property
    def is_exact(self) -> Flags:
        """Marks the regressors that are measured exactly."""
        exact = np.ones(len(self.design.names), dtype=bool)
        exact[self.design.mismeasured.columns] = False
        return exact

    @cached_property
    def regressors(self) -> Ints:
        """The regressors that are neither left out, constant nor collinear."""
        wanted = self._wanted
        if self.sample.well_conditioned:
            return wanted
        # Of two collinear columns the later goes, unless it is exact or the user keeps it.
        kept = np.isin(self.design.terms.of_column[wanted], self.options.keep) | (wanted == 0)
        usable = np.sort(self.independent(wanted[np.lexsort((~kept, ~self.is_exact[wanted]))]))
        if not len(usable):
            why = "zero" if self.design.absorbed is None else _EXPLAINED
            raise DataError(f"No regressor is left: every column is {why}.")
        return usable

    @cached_property
    def instruments(self) -> Ints:
        """The instruments that add something to the exact regressors and to each other."""
        given = np.arange(len(self.design.names), self.response)
        if self.sample.well_conditioned or not len(given):
            return given
        usable = self.independent(np.concatenate([self.exact(self.regressors), given]))
        return usable[usable >= given[0]]

    @property
    def notes(self) -> list[Note]:
        """What the summary says of the columns that were set aside."""
        if self.sample.well_conditioned:
            return []
        given = np.arange(len(self.design.names), self.response)
        lost = {
            "Left out": np.setdiff1d(self._wanted, self.regressors, assume_unique=True),
            "Instruments left out": np.setdiff1d(given, self.instruments),
        }
        why = "constant" if self.design.absorbed is None else _EXPLAINED
        return [
            Note(f"{what} as {why}, or collinear with other columns: {self.listing(columns)}.")
            for what, columns in lost.items()
            if len(columns)
        ]

    @property
    def fits_all_terms(self) -> bool:
        """Whether the rows are enough for honest intervals from a fit with every term."""
        # Kept terms, such as fixed effects, are in any fit, and only leave fewer rows for the rest.
        design, kept = self.design, self.design.terms.sizes[list(set(self.options.keep))].sum()
        room = self.outcome.capacity(design.nobs) * (self.sample.room - kept) / design.nobs
        return bool(len(design.names) - kept <= room)

    @property
    def protected(self) -> tuple[int, ...]:
        """The terms whose errors are wanted even if they are dropped."""
        protect = self.options.protect
        return self.design.protected_terms(self.options.keep) if protect is None else protect

    def columns_of(self, terms: Iterable[int]) -> Ints:
        """Return the usable regressors in some terms."""
        return self.regressors[np.isin(self.design.terms.of_column[self.regressors], list(terms))]

    def exact(self, columns: Ints) -> Ints:
        """Return those of some regressors that are measured exactly."""
        return columns[self.is_exact[columns]]

    def independent(self, columns: Ints) -> Ints:
        """Return those of some columns that are not combinations of earlier ones."""
        if self.sample.well_conditioned:
            return columns
        terms = self.design.terms
        products = np.isin(terms.of_column, list(terms.parents)).nonzero()[0]
        return columns[self.sample.independent(columns, np.isin(columns, products))]

    def listing(self, columns: Ints) -> str:
        """Name some of the sample's columns in a message."""
        return listing([self.names[column] for column in columns])

    def basis(self, stage: FirstStage | None = None) -> Basis:
        """Return the standardised coordinates that the penalty acts on."""
        design, sample = self.design, self.sample if stage is None else stage.sample
        blocks = Blocks.of(design.terms, self.regressors, design.intercept, self.options)
        basis, penalty = Basis.of(sample, blocks, stage), self.options.penalty
        dense = penalty is not None and not penalty.selects
        basis = basis.rotated() if dense and basis.width > sample.nobs else basis
        return replace(basis, n_events=self.outcome.n_events)

    def support(self, selection: Selection | None) -> Ints:
        """Return the columns of the model to report: those selected, or else all."""
        if selection is not None:
            return self.independent(selection.columns) if self.options.refit else selection.columns
        if len(self.regressors) >= self.sample.room:
            beside = " beside the absorbed effects" * (self.design.absorbed is not None)
            raise EstimationError(
                f"A fit of {len(self.regressors)} columns with no penalty needs more than "
                f"{self.sample.room} rows{beside}. Use a penalty, or fewer terms."
            )
        return self.regressors

    def held_out(self) -> list[Ints]:
        """Return the rows of each fold."""
        design, criterion = self.design, self.options.criterion
        assert isinstance(criterion, CV)
        if design.absorbed is not None:
            raise ValueError(
                "Cross-validation cannot predict rows whose absorbed effects are held out with "
                "them. Use criterion='bic' or 'aic'."
            )
        count = criterion.folds
        if not np.isscalar(count):
            if design.index is not None:  # A resample has no index.
                return rows_by_label(count)
            count = count.max() + 1
        return self.sampling.folds(int(count), self.outcome.classes, self.options.seed)

    def without(self, held_out: Ints) -> tuple[Problem, Rows]:
        """Return the problem in which some rows have a weight of zero, and those rows."""
        sample, test = self.sample.without(held_out)
        outcome = self.outcome.weighted(sample.sampling.weights)
        return replace(self, sample=sample, outcome=outcome), test

    def unshift(self, params: Floats) -> Floats:
        """Convert coefficients on the sample's shifted columns (the last axis) to the user's."""
        response = self.response if self.outcome.family.linear else None
        return self.sample.unshift(params[..., : len(self.design.names)].copy(), response)

    def in_basis(
        self, equations: Equations, basis: Basis, information: Callable[[], Floats] | None = None
    ) -> Equations:
        """Say that the parameters of some equations are the coordinates of an orthonormal basis.

        `information` gives the rows' weights in the fit, if they differ.
        """
        params = basis.params(np.eye(basis.width))
        axes = self.sample.unshift(params[:, : len(self.design.names)])
        fitted = params.T if basis.stage is None else basis.stage.substitute(params.T)
        regressors = Regressors(basis.sample, fitted, information, self.outcome.family.survival)
        return replace(equations, axes=axes[:, basis.blocks.columns].T, regressors=regressors)

    @cached_property
    def _wanted(self) -> Ints:
        terms, exclude = self.design.terms, self.options.exclude
        columns = np.arange(len(self.design.names))
        return columns[~np.isin(terms.of_column, exclude)] if exclude else columns


def exact_offset(design: Design, family: Family) -> Floats | None:
    """Return the offset, if a first stage must hold it like any exact covariate.

    It cancels from a linear model. Beside counts it is often a time at risk that the outcome ends,
    and leaving it out moves little but the intercept.
    """
    if family.linear or family.counts:
        return None
    return design.offset


def _beside_baseline(rows: Rows, follow_up: FollowUp, count: int) -> Rows:
    """Centre the columns, and clear those of the first `count` that the baseline hazard absorbs."""
    require_room(rows.nobs, rows.width)
    values, codes = rows.table.take(), follow_up.codes
    member = np.zeros(codes.max() + 1, dtype=int)
    member[codes] = np.arange(rows.nobs)
    # Some rows show nearly every column to vary within a stratum, and the others are read whole.
    same = (values[:64, :count] == values[member[codes[:64]], :count]).all(axis=0).nonzero()[0]
    same = same[(values[:, same] == values[:, same][member[codes]]).all(axis=0)]
    values -= weights_of(rows) @ values / rows.nobs
    values[:, same] = 0.0
    return replace(rows, table=Table(rows.nobs, [values]))


def rows_of(design: Design, sampling: Sampling) -> tuple[Rows, Ints]:
    """Lay a design's columns side by side, and find the mismeasured variables among them."""
    if design.head is not design:
        first, variables = rows_of(design.head, sampling.within(design.head))
        held: Any = PartitionedRows(
            design, sampling, lambda *given: rows_of(*given)[0], first, first.width
        )
        return held, variables
    roles, outcome = design.mismeasured, design.endog
    outcome = outcome if design.offset is None else outcome - design.offset
    blocks = [*design.exog.blocks, *design.instruments.blocks, outcome]
    variables = np.full(len(roles.names), -1)
    alone = [column not in roles.modifiers for column in roles.columns.tolist()]
    variables[roles.variable[alone]] = roles.columns[alone]
    if len(others := (variables < 0).nonzero()[0]):
        variables[others] = (
            design.exog.width + design.instruments.width + 1 + np.arange(len(others))
        )
        blocks.append(roles.values.take(others))
    rows = Rows(Table(design.nobs, blocks), sampling).swept(design.absorbed, design.weights)
    return rows.settled(), variables

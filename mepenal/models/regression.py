"""A design summarised for one fit: its sample, its usable columns, and the way back to users."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.blocks import Blocks
from mepenal.core.crossvalidation import folds_of, random_folds
from mepenal.core.estimate import Estimate, Note
from mepenal.core.first_stage import FirstStage
from mepenal.core.options import Options
from mepenal.core.rows import Rows
from mepenal.core.sample import Sample
from mepenal.core.selection import Selection
from mepenal.core.table import Table
from mepenal.criteria import CV
from mepenal.design.dask_rows import PartitionedRows
from mepenal.design.design import Design
from mepenal.design.messages import listing
from mepenal.exceptions import DataError, EstimationError


@dataclass(frozen=True)
class Regression:
    """One fit's view of a design.

    The sample's columns are the regressors, the instruments, the outcome less any offset, and
    then the mismeasured variables that are not regressors themselves.

    Attributes
    ----------
    design : Design
        The data.
    options : Options
        How to fit.
    sample : Sample
        With clusters only if the covariance uses them.
    variables : ndarray
        The sample's column for each mismeasured variable.
    """

    design: Design
    options: Options
    sample: Sample
    variables: Ints

    @classmethod
    def of(cls, design: Design, options: Options) -> Regression:
        """Summarise a design's rows."""
        rows, variables = rows_of(design, options.cov_type == "cluster")
        return cls(design, options, Sample.of(rows, design.intercept), variables)

    @property
    def outcome(self) -> int:
        """The sample's column for the outcome."""
        return len(self.design.names) + len(self.design.instrument_names)

    @cached_property
    def names(self) -> Sequence[str]:
        """The names of the sample's columns."""
        design = self.design
        others = compress(design.mismeasured.names, self.variables > self.outcome)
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
            raise DataError("No regressor is left: every column is zero.")
        return usable

    @cached_property
    def instruments(self) -> Ints:
        """The instruments that add something to the exact regressors and to each other."""
        given = np.arange(len(self.design.names), self.outcome)
        if self.sample.well_conditioned or not len(given):
            return given
        usable = self.independent(np.concatenate([self.exact(self.regressors), given]))
        return usable[usable >= given[0]]

    @property
    def notes(self) -> list[Note]:
        """What the summary says of the columns that were set aside."""
        if self.sample.well_conditioned:
            return []
        given = np.arange(len(self.design.names), self.outcome)
        lost = {
            "Left out": np.setdiff1d(self._wanted, self.regressors, assume_unique=True),
            "Instruments left out": np.setdiff1d(given, self.instruments),
        }
        return [
            Note(f"{what} as constant, or collinear with other columns: {self.listing(columns)}.")
            for what, columns in lost.items()
            if len(columns)
        ]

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
        return basis.rotated() if dense and basis.width > sample.nobs else basis

    def support(self, selection: Selection | None) -> Ints:
        """Return the columns of the model to report: those selected, or else all."""
        if selection is not None:
            return self.independent(selection.columns) if self.options.refit else selection.columns
        if len(self.regressors) >= self.sample.nobs:
            raise EstimationError(
                f"A fit of {len(self.regressors)} columns with no penalty needs more than "
                f"{self.sample.nobs} rows. Use a penalty, or fewer terms."
            )
        return self.regressors

    def can_cover(self, selection: Selection) -> bool:
        """Whether a penalised fit's columns are few and distinct enough for standard errors."""
        columns = selection.columns
        return selection.curvature is not None and len(self.independent(columns)) == len(columns)

    def held_out(self, stratify: bool = False) -> list[Ints]:
        """Return the rows of each fold."""
        design, criterion = self.design, self.options.criterion
        assert isinstance(criterion, CV)
        count = criterion.folds
        if not np.isscalar(count):
            if design.index is not None:  # A resample has no index.
                return folds_of(count)
            count = count.max() + 1
        classes = design.endog if stratify else None
        return random_folds(int(count), design.nobs, design.groups, classes, self.options.seed)

    def report(
        self,
        selection: Selection | None,
        columns: Ints,
        params: Floats,
        cov: Floats | None,
        notes: Sequence[Note] = (),
        shifted_outcome: bool = True,
    ) -> Estimate:
        """Return the estimate in the user's units, from coefficients on the shifted columns."""
        sample, width = self.sample, len(self.design.names)
        outcome = self.outcome if shifted_outcome else None
        estimate = Estimate(
            sample.unshift(params[:width], outcome),
            columns,
            sample.unshift_cov(cov, columns),
            notes=[*self.notes, *notes],
        )
        if selection is not None:
            estimate.alpha, estimate.criterion = selection.alpha, selection.criterion
            estimate.converged = selection.converged
            estimate.notes += selection.notes
            if (path := selection.path) is not None:
                estimate.path = replace(
                    path, params=sample.unshift(path.params[:, :width], outcome)
                )
        return estimate

    @cached_property
    def _wanted(self) -> Ints:
        terms, exclude = self.design.terms, self.options.exclude
        columns = np.arange(len(self.design.names))
        return columns[~np.isin(terms.of_column, exclude)] if exclude else columns


def rows_of(design: Design, clustered: bool) -> tuple[Rows, Ints]:
    """Lay a design's columns side by side, and find the mismeasured variables among them."""
    if design.head is not design:
        first, variables = rows_of(design.head, clustered)
        held: Any = PartitionedRows(
            design, lambda part: rows_of(part, clustered)[0], first, first.width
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
    table = Table(design.nobs, blocks)
    return Rows(table, design.weights, design.groups if clustered else None), variables

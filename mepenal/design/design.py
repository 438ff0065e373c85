"""The clean numbers that every estimator starts from."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mepenal.exceptions import DataError
from mepenal.least_squares.absorbed import Absorbed
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.codes import renumbered
from mepenal.linalg.runtime import blas_threads
from mepenal.linalg.table import Table
from mepenal.outcomes.risk_sets import FollowUp
from mepenal.sampling.clusters import Strata, TwoWay
from mepenal.selection.blocks import Terms

if TYPE_CHECKING:
    from mepenal.formula.products import NonlinearTerms

_NO_COLUMNS = np.empty(0, dtype=np.int64)
_MOST_PROTECTED = 10
NO_TERMS = Terms.single(())


@dataclass(frozen=True)
class Measurement:
    """The mismeasured variables, and how the regressors are built from them.

    Each mismeasured column is one variable, alone or times an exact modifier: ``x:z`` has the
    variable ``x`` and the modifier ``z``. A transform such as ``np.log(x)``, a product of two
    mismeasured factors and each dummy of a mismeasured factor count as variables of their own.

    Attributes
    ----------
    names : sequence of str
        The variables.
    values : Table
        Their measured values.
    columns : ndarray
        The positions of the mismeasured regressors, in order.
    variable : ndarray
        The variable in each of those columns.
    modifiers : mapping
        From a regressor's position to its exact modifier, for interactions alone.
    instrumented : frozenset of int
        The interactions for which the user gave an instrument, such as ``w:z`` for ``x:z``.
    brackets : ndarray or None
        With several brackets, whether each variable (row) has each instrument (column).
    nonlinear : str or None
        Why the regressors are not linear in continuous variables with errors of their own:
        a categorical variable, two transforms of one variable, or a product of two. For a
        known error, also any transform of a variable whose error is stated.
    recipe : NonlinearTerms or None
        How nonlinear regressors follow from the variables whose error is stated. Without it,
        those variables are `names`, in the order stated.
    """

    names: Sequence[str]
    values: Table
    columns: Ints
    variable: Ints
    modifiers: Mapping[int, Floats] = field(default_factory=dict)
    instrumented: frozenset[int] = frozenset()
    brackets: Flags | None = None
    nonlinear: str | None = None
    recipe: NonlinearTerms | None = None

    @classmethod
    def none(cls, nobs: int) -> Measurement:
        """Describe exact data."""
        return cls((), Table(nobs), _NO_COLUMNS, _NO_COLUMNS)

    @cached_property
    def stated(self) -> dict[str, Floats]:
        """The columns of `Design.measured`, by name."""
        names, values = (
            (self.recipe.keys, self.recipe.values) if self.recipe else (self.names, self.values)
        )
        return dict(zip(names, (c for block in values.blocks for c in block.T), strict=True))

    @cached_property
    def linear_variables(self) -> Ints:
        """The place in `stated` of each column's variable, or -1 if it is not linear in one."""
        if self.nonlinear is None:
            return self.variable
        position = {"".join(name.split()): j for j, name in enumerate(self.stated)}
        found = [position.get("".join(name.split()), -1) for name in self.names]
        return np.array(found, dtype=int)[self.variable]

    def columns_at(self, values: Mapping[str, Floats]) -> Floats:
        """Evaluate the mismeasured regressors at other values of the variables.

        Parameters
        ----------
        values : mapping
            New values for some or all of `stated`. They broadcast to the shape
            ``(..., nobs)``.

        Returns
        -------
        ndarray
            Of the shape ``(..., nobs, len(columns))``. Where a transform is not
            defined, such as the log of a negative value, it holds NaN.
        """
        measured = self.stated
        if unknown := values.keys() - measured.keys():
            raise KeyError(f"{min(unknown)} is not among the mismeasured variables.")
        values = {**measured, **values}
        shape = np.broadcast_shapes((self.values.nobs,), *map(np.shape, values.values()))
        if self.recipe is not None:
            return self.recipe.evaluate(values, shape)
        regressors = np.empty((len(self.columns), *shape))
        for out, column, variable in zip(regressors, self.columns, self.variable, strict=True):
            np.multiply(values[self.names[variable]], self.modifiers.get(column, 1.0), out=out)
        return np.moveaxis(regressors, 0, -1)

    def take(self, rows: Ints) -> Measurement:
        """Keep the rows at some positions."""
        modifiers = {column: values[rows] for column, values in self.modifiers.items()}
        recipe = None if self.recipe is None else self.recipe.take(rows)
        values = self.values.rows(rows)
        return replace(self, values=values, modifiers=modifiers, recipe=recipe)


@dataclass(frozen=True)
class Design:
    """A model's data: complete, finite, numeric and labelled.

    Constant and collinear columns are still here; estimation sets them aside with a note.

    Attributes
    ----------
    endog : ndarray
        The outcome; 0 or 1 when binary.
    endog_name : str
        Its name.
    exog : Table
        The regressors as measured, one column a parameter. The intercept, if any, is first.
    names : sequence of str
        Their names.
    terms : Terms
        Their terms. The intercept is a term.
    intercept : bool
        Whether the first column is the intercept.
    mismeasured : Measurement
        Empty for exact data.
    instruments : Table
        The excluded instruments; no columns if there are none.
    instrument_names : sequence of str
        Their names.
    instrument_terms : Terms
        Their terms.
    weights : ndarray or None
        Positive sampling weights with mean 1.
    groups : ndarray or None
        Cluster codes, from 0 up with no gaps; under two-way clustering, those of the cells.
    clustering : Strata, TwoWay or None
        How those clusters are related, unless they are independent and alike.
    absorbed : Absorbed or None
        Fixed effects, which estimation sweeps out.
    offset : ndarray or None
        The offset plus the log of the exposure.
    extra : mapping
        Further columns by name, which may hold NaN: replicates, true values, error variances.
    index : pandas.Index or None
        The labels of the rows used.
    positions : ndarray or None
        Where those rows are in the user's data; None if none was dropped.
    n_dropped : int
        The number of rows dropped.
    formula : str or None
        As the user wrote it.
    event : str or None
        The level of a binary outcome that counts as the event.
    notes : tuple of str
        Lines for the summary.
    encoder : Encoder
        Turns new data into regressors.
    data : mapping
        The columns that the encoder's factors read, as they came.
    follow_up : FollowUp or None
        The times and strata of a survival outcome, whose `endog` marks the events.
    """

    endog: Floats
    endog_name: str
    exog: Table
    names: Sequence[str]
    terms: Terms
    intercept: bool
    mismeasured: Measurement
    instruments: Table
    instrument_names: Sequence[str]
    instrument_terms: Terms
    weights: Floats | None = None
    groups: Ints | None = None
    clustering: Strata | TwoWay | None = None
    absorbed: Absorbed | None = None
    offset: Floats | None = None
    extra: Mapping[str, Floats] = field(default_factory=dict)
    index: Any = None
    positions: Ints | None = None
    n_dropped: int = 0
    formula: str | None = None
    event: str | None = None
    notes: tuple[str, ...] = ()
    encoder: Any = None
    data: Mapping[str, Any] = field(default_factory=dict)
    follow_up: FollowUp | None = None

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return len(self.endog)

    @property
    def n_groups(self) -> int | None:
        """The number of clusters, if there are any; of two ways, the smaller."""
        if isinstance(self.clustering, TwoWay):
            return self.clustering.rank + 1
        return None if self.groups is None else int(self.groups.max()) + 1

    @cached_property
    def lost_freedom(self) -> tuple[int, int]:
        """The number of absorbed effects, and of those that do not lie within clusters."""
        assert self.absorbed is not None
        ways = [] if self.groups is None else [self.groups]
        if self.clustering is not None:
            ways = [codes[self.groups] for codes in self.clustering.margins]
        return self.absorbed.lost_freedom(ways)

    @property
    def head(self) -> Design:
        """Some rows that are in memory: all of them, unless they are in a Dask DataFrame."""
        return self

    def reduce(self, function: Callable[[Design], Any]) -> Any:
        """Add up a function of the partitions of the rows. In memory there is one."""
        return function(self)

    def threads(self) -> AbstractContextManager[Any]:
        """Return a context in which BLAS uses as many threads as suit these data."""
        return blas_threads(self.nobs, len(self.names) + len(self.instrument_names))

    def require_rows(self, purpose: str) -> None:
        """Refuse a purpose if the rows are not in memory."""

    @property
    def measured(self) -> Table:
        """The measured values of the variables whose error is stated, in the order stated."""
        return (self.mismeasured.recipe or self.mismeasured).values

    @property
    def curved_terms(self) -> list[str]:
        """The terms that are more than one mismeasured variable times something exact."""
        columns = self.mismeasured.columns[self.mismeasured.linear_variables < 0]
        return [self.terms.names[term] for term in np.unique(self.terms.of_column[columns])]

    def column(self, name: str) -> Any:
        """Return a column of the data that the regressors read."""
        if name in self.data:
            return self.data[name]
        return self.exog.take(np.array([self.names.index(name)]))[:, 0]

    def as_exact(self) -> Self:
        """Return the same rows and regressors, with no instruments and nothing mismeasured."""
        return replace(
            self,
            mismeasured=Measurement.none(self.nobs),
            instruments=Table(self.nobs),
            instrument_names=(),
            instrument_terms=NO_TERMS,
        )

    def protected_terms(self, keep: Iterable[int]) -> tuple[int, ...]:
        """Return the terms under study: those kept, and the mismeasured ones if they are few."""
        mismeasured = self.terms.holding(self.mismeasured.columns, parents=False)
        return tuple(sorted({*keep, *(mismeasured if len(mismeasured) <= _MOST_PROTECTED else ())}))

    @cached_property
    def terms_within_instruments(self) -> set[int]:
        """The exact terms that are part of an instrument, as ``g`` is of ``w:g``."""
        products = [set(_plain(name)) for name in self.instrument_terms.names if ":" in name]
        if self.formula is None or not products:
            return set()
        names = enumerate(self.terms.names)
        return {t for t, name in names if any(set(_plain(name)) < each for each in products)}

    def fitted_terms(self, support: Ints) -> set[int]:
        """Return the terms of some columns and, if there are instruments, every mismeasured one."""
        instrumented = self.mismeasured.columns if self.instruments.width else ()
        return self.terms.holding([*support, *instrumented])

    def narrowed(self, terms: Iterable[int]) -> tuple[Design, Ints]:
        """Copy some terms, with the intercept and all that is mismeasured; say which columns."""
        needed = self.terms.of_column[self.mismeasured.columns].tolist()
        return self._with_terms(sorted({*terms, *range(self.intercept), *needed}))

    def without_intercept(self) -> Design:
        """Remove the intercept, for a model in which something else sets the level.

        Factors keep their contrasts.
        """
        if not self.intercept:
            return self
        if len(self.terms) == 1:
            raise DataError("This model has no intercept, so it needs at least one other term.")
        design = self._with_terms(list(range(1, len(self.terms))))[0]
        return replace(design, intercept=False, encoder=replace(self.encoder, intercept=False))

    def _with_terms(self, kept: list[int]) -> tuple[Design, Ints]:
        roles, whole = self.mismeasured, self.terms
        sizes = whole.sizes[kept]
        bounds = np.append(0, sizes.cumsum())
        columns = np.arange(bounds[-1]) + (whole.bounds[kept] - bounds[:-1]).repeat(sizes)
        place = {term: t for t, term in enumerate(kept)}
        parents = {
            place[term]: within
            for term in filter(whole.parents.__contains__, kept)
            if (within := tuple(place[each] for each in whole.parents[term] if each in place))
        }
        if len(roles.columns):
            moved = dict(zip(columns.tolist(), range(len(columns)), strict=True))
            roles = replace(
                roles,
                columns=columns.searchsorted(roles.columns),
                modifiers={moved[column]: values for column, values in roles.modifiers.items()},
                instrumented=frozenset(moved[column] for column in roles.instrumented),
            )
        part = replace(
            self,
            exog=self.exog.columns(columns),
            names=[self.names[column] for column in columns.tolist()],
            terms=Terms([whole.names[term] for term in kept], bounds, parents),
            mismeasured=roles,
        )
        return part, columns

    def take(self, rows: Ints, groups: Ints | None = None, factors: Floats | None = None) -> Design:
        """Keep the rows at some positions, which may repeat.

        `groups` relabels their clusters, and `factors` multiply their weights.
        """
        clustering = self.clustering
        if groups is None and self.groups is not None:
            cells, groups = renumbered(self.groups[rows])
            clustering = clustering and clustering.take(cells)
        weights = factors
        if self.weights is not None:
            weights = self.weights[rows] * (1.0 if factors is None else factors)
        return replace(
            self,
            endog=self.endog[rows],
            exog=self.exog.rows(rows),
            mismeasured=self.mismeasured.take(rows),
            instruments=self.instruments.rows(rows),
            weights=None if weights is None else weights / weights.mean(),
            groups=groups,
            clustering=clustering,
            absorbed=self.absorbed and self.absorbed.take(rows),
            offset=None if self.offset is None else self.offset[rows],
            extra={name: values[rows] for name, values in self.extra.items()},
            follow_up=self.follow_up and self.follow_up.take(rows),
            data={},
            index=None,
            positions=None,
        )


def find_terms(design: Design, names: str | Iterable[str], argument: str) -> tuple[int, ...]:
    """Return the terms with these names, or with columns of these names."""
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        return ()
    terms = design.terms
    known = dict(zip(design.names, terms.of_column.tolist(), strict=True))
    known.update(zip(terms.names, range(len(terms)), strict=True))
    if inexact := [name for name in names if name not in known]:
        plain = {_plain(name): term for name, term in known.items()}
        for name in inexact:
            if _plain(name) not in plain:
                near = difflib.get_close_matches(str(name), terms.names, cutoff=0.4)
                hint = f" The nearest are {', '.join(map(repr, near))}." if near else ""
                raise ValueError(f"{argument} names {name!r}, which is no term of the model.{hint}")
            known[name] = plain[_plain(name)]
    return tuple(known[name] for name in names)


def _plain(name: Any) -> tuple[str, ...]:
    """Ignore spaces, and the order of an interaction's factors."""
    return tuple(sorted(str(name).replace(" ", "").split(":")))

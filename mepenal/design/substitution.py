"""A design's regressors and outcome, at other values of some of the data's columns."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal.design.design import Design, Measurement
from mepenal.design.steps import jumps
from mepenal.exceptions import DataError, FormulaError
from mepenal.formula.expression import Categories
from mepenal.formula.factors import Factor
from mepenal.formula.readings import columns_in, find_transforms
from mepenal.inputs.columns import is_numeric
from mepenal.inputs.rows import read_outcome
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.table import Table
from mepenal.outcomes.families import Family, Gaussian, Logit

_SURV_ROLES = {2: ("exit", "endog"), 3: ("entry", "exit", "endog")}


class Substitution:
    """Finds what reads some variables in a design that was built as if they were exact.

    Attributes
    ----------
    sources : dict
        The data's column behind each variable.
    covariates, outcomes : list of str
        The variables that the regressors read, and those that the outcome does.
    columns : ndarray
        The positions of those regressors.
    """

    def __init__(self, design: Design, variables: Iterable[str]) -> None:
        self.design, encoder = design, design.encoder
        variables, read = list(variables), encoder.columns
        inner = find_transforms(variables, [*read, design.endog_name])
        self.sources = {name: inner.get(name, name) for name in variables}
        wanted = set(self.sources.values())
        self._parts = {
            role: factor
            for role, factor in _outcome_factors(design, [*wanted, *read]).items()
            if wanted.intersection(factor.columns)
        }
        left = {column for factor in self._parts.values() for column in factor.columns}
        self.covariates = [name for name in variables if self.sources[name] in read]
        self.outcomes = [name for name in variables if self.sources[name] in left]
        if encoder.strata is not None and (shared := wanted.intersection(encoder.strata.columns)):
            raise FormulaError(f"The mismeasured {min(shared)} cannot define strata().")
        if unused := set(variables).difference(self.covariates, self.outcomes):
            raise FormulaError(
                f"An error is stated for {min(unused)}, but neither a regressor nor the outcome "
                "uses it, or it is constant in the rows used."
            )
        if others := left - wanted:
            raise FormulaError(
                f"The mismeasured outcome reads {min(others)} too. Compute it and its true value "
                "as columns, and use their plain names."
            )
        moved = [span for span in encoder.spans() if not wanted.isdisjoint(span.reads)]
        self.columns = np.array([place for span in moved for place in span.places], dtype=int)
        self._encoder = encoder.only(moved)

    def measured(self, column: str) -> Any:
        """Return a column of the data that the regressors read."""
        return self.design.column(column)

    def is_category(self, name: str) -> bool:
        """Whether a covariate enters the model by its levels."""
        column = self.sources[name]
        by_level = any(
            factor.levels is not None and factor.name.startswith(f"C({column}")
            for factor in self._encoder.factors.values()
            if factor.columns == [column]
        )
        return by_level or not is_numeric(values := self.measured(column)) or values.dtype == bool

    @property
    def is_smooth(self) -> bool:
        """Whether the variables are all numeric covariates, in terms that have no steps."""
        if self.outcomes or any(map(self.is_category, self.covariates)):
            return False
        data = {column: self.measured(column) for column in self._encoder.columns}
        return not any(
            jumps(factor, data, column)
            for factor in self._encoder.factors.values()
            for column in set(self.sources.values()).intersection(factor.columns)
        )

    def regressors(self, values: Mapping[str, Any], rows: Ints) -> Floats:
        """Return the affected regressors in some rows, given the variables' values there."""
        data = {column: self.measured(column)[rows] for column in self._encoder.columns}
        data |= {self.sources[name]: values[name] for name in self.covariates}
        return self._encoder.encode(pd.DataFrame(data)).regressors.take()

    def outcome(self, values: Mapping[str, Any], family: Family, index: Any) -> dict[str, Floats]:
        """Return the affected ones of ``endog``, ``exit`` and ``entry``, given the same."""
        data, found = {self.sources[name]: values[name] for name in self.outcomes}, {}
        for role, factor in self._parts.items():
            value = factor.run(data, index, learn=True)
            value = factor.as_column(value.data if isinstance(value, Categories) else value, index)
            kind = Gaussian() if role != "endog" else Logit() if family.survival else family
            found[role], event = read_outcome(value, f"{factor.name} (true)", kind, index)
            if kind.binary and len({event, self.design.event} - {"True"} or {"1"}) > 1:
                raise DataError(
                    f"The event is {self.design.event!r} in {factor.name}, but {event!r} among its "
                    "true values. Code both in the same way."
                )
        return found

    def marked(self, extra: Mapping[str, Any]) -> Design:
        """Return the design with these `Design.extra`, and each affected column as a variable."""
        design, columns = self.design, self.columns
        values = Table(design.nobs, [design.exog.take(columns)] if len(columns) else [])
        names = [design.names[column] for column in columns.tolist()]
        roles = Measurement(names, values, columns, np.arange(len(columns)))
        return replace(design, mismeasured=roles, extra=extra)


def _outcome_factors(design: Design, known: list[str]) -> dict[str, Factor]:
    """Return the outcome's factor or, for ``Surv``, that of each argument."""
    codes = {"endog": design.endog_name}
    if design.follow_up is not None:
        call: Any = ast.parse(design.endog_name, mode="eval").body
        arguments = [code for code in map(ast.unparse, call.args) if code != "strata"]
        codes = dict(zip(_SURV_ROLES[len(arguments)], arguments, strict=True))
    factors = {}
    for role, code in codes.items():
        if code in known or code.isidentifier() or design.formula is None:
            factors[role] = Factor(code, [code])
        else:
            factors[role] = Factor(code, list(columns_in(code, known)), code)
    return factors

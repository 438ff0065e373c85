"""The mismeasured regressors, each as a variable times an exact modifier.

A formula with instruments says which variables are mismeasured. Otherwise their error is stated.
"""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mepenal.design.dask_rows import PartitionedDesign
from mepenal.design.design import Design, Measurement
from mepenal.design.steps import refuse_steps
from mepenal.exceptions import DataError, FormulaError, IdentificationError
from mepenal.formula.coding import Layout
from mepenal.formula.expression import Expression, column_of
from mepenal.formula.factors import Factor, Learnt, learn_factor
from mepenal.formula.hierarchy import powers
from mepenal.formula.products import NonlinearTerms, Product, column_names, multiply
from mepenal.formula.readings import FOR_CATEGORIES, check_scale
from mepenal.formula.roles import Formula
from mepenal.formula.syntax import factors_of
from mepenal.inputs.frame import Frame
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.table import Table


class Splitter:
    """Splits a formula's regressors into their mismeasured and their exact factors.

    Attributes
    ----------
    products : list of Product
        After `split`, the mismeasured regressors.
    sources : dict
        After `split`, the product of mismeasured factors that each variable is a column of.
    """

    def __init__(
        self, formula: Formula, frame: Frame, layout: Layout, learnt: Mapping[str, Learnt]
    ) -> None:
        self.formula, self.frame, self.layout = formula, frame, layout
        self.products: list[Product] = []
        self.sources: dict[str, Product] = {}
        self._learnt = dict(learnt)

    def learnt(self, name: str) -> Learnt:
        """Return a factor with its values, even if it is only a numeric column."""
        if name not in self._learnt:
            factor = self.formula.factor(name)
            self._learnt[name] = learn_factor(factor, self.frame, self.frame.index)
        return self._learnt[name]

    def factor(self, name: str) -> Factor:
        """Return a factor, without evaluating a numeric column."""
        return self._learnt[name].factor if name in self._learnt else self.formula.factor(name)

    def split(self, mismeasured: Set[str]) -> Measurement:
        """Describe the regressors that hold any of the factors in `mismeasured`."""
        values: dict[str, Floats] = {}
        variables: dict[int, str] = {}
        modifiers: dict[int, Floats] = {}
        for start, product in self.layout.products(mismeasured):
            self.products.append(product)
            if (name := product[0][0]) not in self._learnt:
                variables[start], values[name], self.sources[name] = name, self.frame[name], product
                continue
            measured = tuple(part for part in product if part[0] in mismeasured)
            names = column_names(measured, self._learnt)
            values.update(zip(names, self._multiply(measured).T, strict=True))
            self.sources.update(dict.fromkeys(names, measured))
            variables.update(enumerate([names[j] for j in self._within(product, measured)], start))
            if exact := tuple(part for part in product if part[0] not in mismeasured):
                block = self._multiply(exact)
                modifiers.update(
                    enumerate([block[:, j] for j in self._within(product, exact)], start)
                )
        position = {name: j for j, name in enumerate(values)}
        return Measurement(
            list(values),
            Table(len(self.frame.index), values.values()),
            np.array(list(variables), dtype=np.int64),
            np.array([position[name] for name in variables.values()], dtype=np.int64),
            modifiers,
        )

    def _multiply(self, product: Product) -> Floats:
        factors = {name: self._learnt[name].factor for name, _ in product}
        return multiply(product, factors, {name: self._learnt[name].values for name in factors})

    def _within(self, product: Product, part: Product) -> list[int]:
        """For each column of a product, find the column of a part of it that it is built from."""
        positions, step = [0], 1
        for name, full in product:
            size, inside = self._learnt[name].factor.size(full), (name, full) in part
            positions = [before + inside * step * j for j in range(size) for before in positions]
            step *= size if inside else 1
        return positions


def instrumented_roles(splitter: Splitter, instruments: Layout) -> Measurement:
    """Describe the mismeasured regressors, and check that there are instruments enough."""
    formula, layout = splitter.formula, splitter.layout
    code = formula.expressions
    mismeasured = formula.mismeasured.difference(code)
    mismeasured.update(
        name for name in code if not formula.mismeasured.isdisjoint(code[name].columns)
    )
    refuse_steps(map(splitter.factor, sorted(mismeasured)), splitter.frame, formula.mismeasured)
    roles = splitter.split(mismeasured)
    if not roles.names:
        raise DataError(
            f"The mismeasured {listing(sorted(mismeasured))} is constant in the rows used."
        )

    served = set()
    offered = [powers(factors_of(t), code) for t in instruments.written] if roles.modifiers else []
    for column in roles.modifiers:
        term = layout.written[layout.terms.of_column[column]]
        modifier = powers(set(factors_of(term)) - mismeasured, code)
        if any(modifier < instrument for instrument in offered):
            served.add(column)
    roles = replace(
        roles,
        instrumented=frozenset(served),
        brackets=_brackets(splitter, instruments) if len(formula.brackets) > 1 else None,
        nonlinear=_nonlinear(splitter),
    )
    remedy = "Exact covariates go on both sides of the bar, as in 'y ~ x + age | w + age'."
    check_identified(roles, layout.names, len(instruments.names), remedy)
    return roles


def check_identified(roles: Measurement, names: Sequence[str], count: int, remedy: str) -> None:
    """Refuse fewer instruments than mismeasured columns.

    An interaction without an instrument of its own gets one from the first stage, so it needs
    only that its variable has one.
    """
    needed = len(roles.columns)
    if roles.modifiers:
        generated = np.isin(roles.columns, list(roles.modifiers.keys() - roles.instrumented))
        needed += len(roles.names) - len(set(roles.variable[~generated])) - int(generated.sum())
    if count < needed:
        raise IdentificationError(
            f"Too few instruments: {count} for {needed} mismeasured column{'s' * (needed > 1)}. "
            f"Taken as mismeasured: {listing(names[j] for j in roles.columns)}. {remedy}"
        )


def _nonlinear(splitter: Splitter) -> str | None:
    owner: dict[str, str] = {}
    for variable, product in splitter.sources.items():
        if len(product) > 1:
            return f"{variable} is a product of mismeasured variables"
        factor = splitter.factor(product[0][0])
        if factor.levels is not None:
            return f"the mismeasured variable {factor.name} is categorical"
        for column in sorted(splitter.formula.mismeasured.intersection(factor.columns)):
            if owner.setdefault(column, variable) != variable:
                return f"{owner[column]} and {variable} are two transforms of {column}"
    return None


def _brackets(splitter: Splitter, instruments: Layout) -> Flags:
    formula = splitter.formula
    reads = [formula.columns(name for name, _ in each) for each in splitter.sources.values()]
    allowed = np.zeros((len(reads), len(instruments.names)), dtype=bool)
    for terms, own in formula.brackets:
        columns = formula.mismeasured & formula.columns(terms.terms)
        has = np.array([term in own.terms for term in instruments.written], dtype=bool)
        allowed[[not columns.isdisjoint(each) for each in reads]] |= has[
            instruments.terms.of_column
        ]
    return allowed


def stated_roles(splitter: Splitter, names: Sequence[str]) -> Measurement:
    """Describe the regressors built from the named columns or factors."""
    formula, frame, written = splitter.formula, splitter.frame, splitter.layout.written
    used = formula.columns(filter(None, written))
    variables = [_variable(name, used, frame) for name in names]
    given = {each.name: each.columns for each in variables if each.code is not None}
    # Code reads a variable under its key: its column, or else its own code.
    keys = [each.code or each.columns[0] for each in variables]
    position = {key: j for j, key in enumerate(keys)}

    reads: dict[str, Sequence[str]] = {}
    same: dict[str, int] = {}
    for name in dict.fromkeys(name for term in written for name in factors_of(term)):
        reads[name], whole = (name,), name
        if name in formula.expressions:
            code = Expression(formula.expressions[name].code, used, tuple(given))
            reads[name], whole = code.columns, column_of(code.tree) or ""
        if whole in position:
            same[name] = position[whole]
        check_scale(name, reads[name], given)
    mismeasured = {
        name for name, columns in reads.items() if not position.keys().isdisjoint(columns)
    }
    if unused := position.keys() - {column for name in mismeasured for column in reads[name]}:
        raise _not_a_regressor(names[position[min(unused)]])

    values = _values(variables, frame)
    columns = {column for each in variables for column in each.columns}
    refuse_steps(map(splitter.factor, sorted(mismeasured - same.keys())), frame, columns)
    roles = splitter.split(mismeasured)
    transform = next((name for name in roles.names if name not in same), None)
    if transform is None:
        order = np.array([same[name] for name in roles.names])
        return replace(roles, names=list(names), values=values, variable=order[roles.variable])
    learnt = {name: splitter.learnt(name) for product in splitter.products for name, _ in product}
    recipe = NonlinearTerms(
        dict(zip(names, keys, strict=True)),
        values,
        tuple(given),
        splitter.products,
        {name: each.factor for name, each in learnt.items()},
        {name: each.values for name, each in learnt.items() if name not in mismeasured},
        {
            column: frame[column].copy()
            for name in mismeasured
            for column in reads[name]
            if column not in position
        },
    )
    reason = f"{transform} is not simply a variable whose error is stated ({listing(names)})"
    return replace(roles, nonlinear=reason, recipe=recipe)


def _variable(name: str, used: Collection[str], frame: Frame) -> Factor:
    if name in used:
        return Factor(name, [name])
    if name in frame.names:
        raise _not_a_regressor(name)
    expression = Expression(name, {*frame.names, *used})
    if not set(expression.columns).issubset(used):
        raise _not_a_regressor(name)
    return Factor(name, list(expression.columns), None if column_of(expression.tree) else name)


def _values(variables: Sequence[Factor], frame: Frame) -> Table:
    if all(each.code is None and each.columns[0] not in frame.categorical for each in variables):
        return Table(len(frame.index), frame.blocks([each.columns[0] for each in variables]))
    blocks = [learn_factor(each, frame, frame.index).values for each in variables]
    for each in variables:
        if each.levels is not None or each.width != 1:
            raise DataError(
                f"{each.name} has a stated error, so it must be one numeric column. "
                + FOR_CATEGORIES
            )
    return Table(len(frame.index), blocks)


def _not_a_regressor(name: str) -> FormulaError:
    return FormulaError(
        f"An error is stated for {name}, but no regressor uses it. Add it to the formula; or, "
        "if it is the outcome, give CorrectedGLM errors.Misclassified or one Validation."
    )


def places_of(design: Design, variables: Sequence[str]) -> Ints:
    """Return the positions of some variables in `Design.measured`."""
    position = {name: j for j, name in enumerate(design.head.mismeasured.stated)}
    return np.array([position[name] for name in variables], dtype=np.int64)


def measured_in(design: Design, variables: Sequence[str]) -> Floats:
    """Return the measured values of some variables, one a column."""
    return design.measured.take(places_of(design, variables))


def remeasured(design: Design, change: Callable[[Design], Mapping[str, Floats]]) -> Design:
    """Rebuild the regressors at the values of some variables that `change` finds for any rows."""
    if isinstance(design, PartitionedDesign):
        import dask

        read = dask.delayed(partial, pure=False)(_read_remeasured, design.read, change)
        return replace(design, read=read, first=remeasured(design.first, change))
    roles, values = design.mismeasured, change(design)
    blocks, start = [], 0
    for column, moved in zip(roles.columns, roles.columns_at(values).T, strict=True):
        if not np.isfinite(moved).all():
            raise DataError(
                f"{design.names[column]} is not defined at the readings less their drift. "
                "Describe the error on that term's scale, or give drift=False."
            )
        blocks += [*design.exog.columns(np.arange(start, column)).blocks, moved]
        start = column + 1
    blocks += design.exog.columns(np.arange(start, design.exog.width)).blocks
    table = Table(design.nobs, {**roles.stated, **values}.values())
    if roles.recipe is None:
        roles = replace(roles, values=table)
    else:
        roles = replace(roles, recipe=replace(roles.recipe, values=table))
    return replace(design, exog=Table(design.nobs, blocks), mismeasured=roles)


def _read_remeasured(read: Callable[[Any], Design | None], change: Any, frame: Any) -> Any:
    return None if (part := read(frame)) is None else remeasured(part, change)

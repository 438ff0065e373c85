"""The mismeasured regressors of a model whose error is stated."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mepenal.core.table import Table
from mepenal.design.design import Mismeasured
from mepenal.design.expression import Expression, column_of
from mepenal.design.factors import Factor, learn_factor
from mepenal.design.frame import Frame
from mepenal.design.messages import listing
from mepenal.design.readings import check_scale
from mepenal.design.reevaluation import Recipe
from mepenal.design.splitter import Splitter
from mepenal.design.term import factors_of
from mepenal.exceptions import DataError, FormulaError


def stated_roles(splitter: Splitter, names: Sequence[str]) -> Mismeasured:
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
    prone = {name for name, columns in reads.items() if not position.keys().isdisjoint(columns)}
    if unused := position.keys() - {column for name in prone for column in reads[name]}:
        raise _not_a_regressor(names[position[min(unused)]])

    values = _values(variables, frame)
    roles = splitter.split(prone)
    transform = next((name for name in roles.names if name not in same), None)
    if transform is None:
        order = np.array([same[name] for name in roles.names])
        return replace(roles, names=list(names), values=values, variable=order[roles.variable])
    learnt = {name: splitter.learnt(name) for product in splitter.products for name, _ in product}
    recipe = Recipe(
        dict(zip(names, keys, strict=True)),
        values,
        tuple(given),
        splitter.products,
        {name: each.factor for name, each in learnt.items()},
        {name: each.values for name, each in learnt.items() if name not in prone},
        {
            column: frame[column].copy()
            for name in prone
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
            raise DataError(f"{each.name} has a stated error, so it must be one numeric column.")
    return Table(len(frame.index), blocks)


def _not_a_regressor(name: str) -> FormulaError:
    return FormulaError(
        f"An error is stated for {name}, but no regressor uses it. Add it to the formula."
    )

"""Which regressors are mismeasured, and how they are built from the mismeasured variables."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mepenal.core.arrays import Flags, Floats
from mepenal.core.table import Table
from mepenal.design.coding import Product, column_names, multiply
from mepenal.design.design import Mismeasured
from mepenal.design.expression import Expression, column_of
from mepenal.design.factors import Factor, Learnt, learn_factor
from mepenal.design.formula import Formula, listing
from mepenal.design.frame import Frame
from mepenal.design.layout import Layout
from mepenal.design.parents import powers
from mepenal.design.reevaluation import Recipe
from mepenal.exceptions import DataError, FormulaError, IdentificationError


class Roles:
    """Splits each regressor into its mismeasured and its exact factors."""

    def __init__(
        self, formula: Formula, frame: Frame, layout: Layout, learnt: Mapping[str, Learnt]
    ) -> None:
        self._formula, self._frame, self._layout = formula, frame, layout
        self._learnt = dict(learnt)
        self._products: list[Product] = []
        self._sources: dict[str, Product] = {}

    def instrumented(self, instruments: Layout) -> Mismeasured:
        """Describe the mismeasured regressors of a formula with instruments."""
        formula = self._formula
        prone = formula.mismeasured.difference(formula.expressions) | {
            name
            for name, expression in formula.expressions.items()
            if not formula.mismeasured.isdisjoint(expression.columns)
        }
        roles = self._split(prone)
        if not roles.names:
            raise DataError(
                f"The mismeasured {listing(sorted(prone))} is constant in the rows used."
            )
        served = set()
        offered = [powers(t, formula.expressions) for t in instruments.written] * bool(
            roles.modifiers
        )
        for column in roles.modifiers:
            term = self._layout.written[self._layout.terms.of_column[column]]
            modifier = powers(set(term) - prone, formula.expressions)
            if any(modifier < instrument for instrument in offered):
                served.add(column)
        brackets = self._brackets(roles.names, instruments) if len(formula.brackets) > 1 else None
        nonlinear = self._nonlinear(formula.mismeasured)
        return replace(
            roles, instrumented=frozenset(served), brackets=brackets, nonlinear=nonlinear
        )

    def stated(self, names: Sequence[str]) -> Mismeasured:
        """Describe the regressors built from columns or factors whose error is stated."""
        formula, frame = self._formula, self._frame
        used = set(formula.columns(self._layout.written))
        variables = {name: _stated_factor(name, used, frame) for name in names}
        given = tuple(name for name, factor in variables.items() if factor.code is not None)
        keys = {name if name in given else f.columns[0]: name for name, f in variables.items()}
        reads: dict[str, Sequence[str]] = {}
        same: dict[str, str] = {}
        for name in dict.fromkeys(name for term in self._layout.written for name in term):
            if name in formula.expressions:
                code = Expression(formula.expressions[name].code, used, given)
                reads[name], whole = code.columns, column_of(code.tree)
            else:
                reads[name], whole = (name,), name
            if whole in keys:
                same[name] = keys[whole]
            for piece in given:
                if set(variables[piece].columns).issubset(reads[name]):
                    raise FormulaError(
                        f"The error is stated for {piece}, but {name} uses the same measurement "
                        f"on another scale. Write it in terms of {piece}, or state the error of "
                        "the column itself."
                    )
        prone = {name for name, columns in reads.items() if not keys.keys().isdisjoint(columns)}
        for key in keys.keys() - {column for name in prone for column in reads[name]}:
            raise FormulaError(_not_a_regressor(keys[key]))

        stated = {}
        for name, factor in variables.items():
            each = learn_factor(factor, frame, frame.index)
            if factor.levels is not None or factor.width != 1:
                raise DataError(f"{name} has a stated error, so it must be one numeric column.")
            stated[name] = each.values[:, 0]
        roles = self._split(prone)
        transforms = [name for name in roles.names if name not in same]
        if not transforms:
            order = np.array([names.index(same[name]) for name in roles.names])
            values = Table(len(frame.index), stated.values())
            variable = order[roles.variable]
            return replace(
                roles, names=list(names), values=values, variable=variable, stated=stated
            )
        factors = {name: self._learnt[name].factor for p in self._products for name, _ in p}
        recipe = Recipe(
            self._products,
            factors,
            {name: self._learnt[name].values for name in factors if name not in prone},
            {c: frame[c] for name in prone for c in reads[name] if c not in keys},
            given,
            keys,
        )
        reason = (
            f"{transforms[0]} is not simply a variable whose error is stated ({listing(names)})"
        )
        return replace(roles, nonlinear=reason, stated=stated, recipe=recipe)

    def _split(self, prone: Collection[str]) -> Mismeasured:
        """Find each mismeasured column's variable and modifier; `prone` names the factors."""
        position: dict[str, int] = {}
        blocks, columns, variable, modifiers = [], [], [], {}
        for t, term in enumerate(self._layout.written):
            if not any(name in prone for name in term):
                continue
            for name in term:
                if name not in self._learnt:
                    factor = self._formula.factor(name)
                    self._learnt[name] = learn_factor(factor, self._frame, self._frame.index)
            for start, product in self._layout.products(t):
                measured = tuple(part for part in product if part[0] in prone)
                exact = tuple(part for part in product if part[0] not in prone)
                if not measured:
                    continue
                self._products.append(product)
                names = column_names(measured, self._learnt)
                for name, values in zip(names, self._multiply(measured).T, strict=True):
                    if name not in position:
                        position[name], self._sources[name] = len(blocks), measured
                        blocks.append(values)
                own = [position[names[j]] for j in self._positions(product, measured)]
                variable += own
                columns += range(start, start + len(own))
                if exact:
                    block = self._multiply(exact)
                    for column, j in enumerate(self._positions(product, exact), start):
                        modifiers[column] = block[:, j]
        values = Table(len(self._frame.index), blocks)
        return Mismeasured(list(position), values, np.array(columns), np.array(variable), modifiers)

    def _multiply(self, product: Product) -> Floats:
        factors = {name: self._learnt[name].factor for name, _ in product}
        return multiply(product, factors, {name: self._learnt[name].values for name in factors})

    def _positions(self, product: Product, part: Product) -> list[int]:
        """For each column of a product, the column of a part of it that it is built from."""
        positions, step = [0], 1
        for name, full in product:
            size, inside = self._learnt[name].factor.size(full), (name, full) in part
            positions = [before + inside * step * j for j in range(size) for before in positions]
            step *= size if inside else 1
        return positions

    def _nonlinear(self, columns: set[str]) -> str | None:
        owner: dict[str, str] = {}
        for variable, product in self._sources.items():
            factor = self._learnt[product[0][0]].factor
            if len(product) > 1:
                return f"{variable} is a product of mismeasured variables"
            if factor.levels is not None:
                return f"the mismeasured variable {factor.name} is categorical"
            for column in columns.intersection(factor.columns):
                if owner.setdefault(column, variable) != variable:
                    return f"{owner[column]} and {variable} are two transforms of {column}"
        return None

    def _brackets(self, variables: Sequence[str], instruments: Layout) -> Flags:
        formula = self._formula
        allowed = np.zeros((len(variables), len(instruments.names)), dtype=bool)
        reads = [formula.columns([tuple(n for n, _ in self._sources[v])]) for v in variables]
        for terms, own in formula.brackets:
            columns = formula.mismeasured.intersection(formula.columns(terms.terms.values()))
            has = np.array([frozenset(t) in own.terms for t in instruments.written], dtype=bool)
            members = [not columns.isdisjoint(each) for each in reads]
            allowed[members] |= has[instruments.terms.of_column]
        return allowed


def check_identified(roles: Mismeasured, names: Sequence[str], count: int, remedy: str) -> None:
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


def _stated_factor(name: str, used: Collection[str], frame: Frame) -> Factor:
    if name in used:
        return Factor(name, [name])
    if name in frame.names:
        raise FormulaError(_not_a_regressor(name))
    expression = Expression(name, {*frame.names, *used})
    if not set(expression.columns).issubset(used):
        raise FormulaError(_not_a_regressor(name))
    return Factor(name, list(expression.columns), None if column_of(expression.tree) else name)


def _not_a_regressor(name: str) -> str:
    return f"An error is stated for {name}, but no regressor uses it. Add it to the formula."

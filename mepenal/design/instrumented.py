"""The mismeasured regressors of a model with instruments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mepenal.core.arrays import Flags
from mepenal.design.design import Mismeasured
from mepenal.design.layout import Layout
from mepenal.design.messages import listing
from mepenal.design.parents import powers
from mepenal.design.splitter import Splitter
from mepenal.design.term import factors_of
from mepenal.exceptions import DataError, IdentificationError


def instrumented_roles(splitter: Splitter, instruments: Layout) -> Mismeasured:
    """Describe the mismeasured regressors, and check that there are instruments enough."""
    formula, layout = splitter.formula, splitter.layout
    code = formula.expressions
    prone = formula.mismeasured.difference(code)
    prone.update(name for name in code if not formula.mismeasured.isdisjoint(code[name].columns))
    roles = splitter.split(prone)
    if not roles.names:
        raise DataError(f"The mismeasured {listing(sorted(prone))} is constant in the rows used.")

    served = set()
    offered = [powers(factors_of(t), code) for t in instruments.written] if roles.modifiers else []
    for column in roles.modifiers:
        term = layout.written[layout.terms.of_column[column]]
        modifier = powers(set(factors_of(term)) - prone, code)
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

"""Regressors that form a curve in one instrumented variable, such as a square or a spline."""

import ast

from mepenal.design.design import Measurement
from mepenal.design.measurement import Splitter, stated_roles
from mepenal.design.steps import jumps
from mepenal.formula.expression import Expression
from mepenal.formula.syntax import factors_of


def curve_roles(splitter: Splitter) -> Measurement | None:
    """Describe a curve, whose variable needs only one instrument; None for any other model."""
    formula = splitter.formula
    if len(formula.mismeasured) != 1 or not formula.instruments:
        return None
    (column,) = formula.mismeasured
    names = dict.fromkeys(name for term in splitter.layout.written for name in factors_of(term))
    factors = [splitter.factor(name) for name in names if name in {column, *formula.expressions}]
    factors = [factor for factor in factors if column in factor.columns]
    if any(each.levels is not None for each in factors) or sum(f.width for f in factors) < 2:
        return None
    if any(jumps(each, splitter.frame, column) for each in factors):
        return None
    # The error is additive on the scale that the terms share: np.log(x), if that is all they read.
    codes = [factor.code for factor in factors if factor.code is not None]
    used = formula.columns(filter(None, splitter.layout.written))
    for node in ast.walk(ast.parse(codes[0].strip())) if len(codes) == len(factors) else ():
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            scale = ast.unparse(node)
            if all(column not in Expression(code, used, (scale,)).columns for code in codes):
                return stated_roles(splitter, [scale])
    return stated_roles(splitter, [column])

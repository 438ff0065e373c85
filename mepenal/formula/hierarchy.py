"""Which terms lie within which: the main effects of an interaction, the lower powers of a power."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from mepenal.formula.expression import Expression, column_of, fingerprint
from mepenal.formula.syntax import Term, factors_of

# These change a variable's origin, unit or type, and leave it the same variable.
_TRANSPARENT = ("I", "C", "center", "standardize", "scale")


def powers(term: Iterable[str], expressions: Mapping[str, Expression]) -> Counter[str]:
    """Return the power of each variable in a product of factors."""
    total: Counter[str] = Counter()
    for name in term:
        total.update(_powers(expressions[name].tree) if name in expressions else (name,))
    return total


def find_parents(
    terms: Sequence[Term], expressions: Mapping[str, Expression]
) -> dict[int, tuple[int, ...]]:
    """Map the position of each term to those of all the other terms that divide it."""
    built = {
        t: powers(factors_of(term), expressions)
        for t, term in enumerate(terms)
        if term in expressions or (term and not isinstance(term, str))
    }
    if not built:
        return {}
    monomials = [built.get(t) or dict.fromkeys(factors_of(term), 1) for t, term in enumerate(terms)]
    by_variables = defaultdict(list)
    for t, monomial in enumerate(monomials):
        by_variables[frozenset(monomial)].append(t)

    parents = {}
    for t, monomial in built.items():
        subsets: Iterable[frozenset[str]] = by_variables
        if 2 ** len(monomial) < len(by_variables):
            sizes = range(1, len(monomial) + 1)
            subsets = (frozenset(part) for size in sizes for part in combinations(monomial, size))
        within = [
            other
            for subset in subsets
            for other in by_variables.get(subset, ())
            if subset
            and dict(monomials[other]) != dict(monomial)
            and all(power <= monomial[name] for name, power in monomials[other].items())
        ]
        if within:
            parents[t] = tuple(sorted(within))
    return parents


def _powers(node: ast.expr) -> Counter[str]:
    match node:
        case ast.Call(func=ast.Name(id=name), args=[inner, *_]) if name in _TRANSPARENT:
            return _powers(inner)
        case ast.Call(func=ast.Attribute(ast.Name(id="np"), "square"), args=[base]):
            return _powers(base) + _powers(base)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power) | float(power))) | ast.Call(
            ast.Attribute(ast.Name(id="np"), "power"), [base, ast.Constant(int(power))]
        ) if power >= 1 and power % 1 == 0:
            return Counter({name: int(power) * count for name, count in _powers(base).items()})
        case ast.BinOp(
            inner, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), ast.Constant()
        ) | ast.BinOp(ast.Constant(), ast.Add() | ast.Sub() | ast.Mult(), inner):
            return _powers(inner)
        case ast.BinOp(left, ast.Mult(), right):
            return _powers(left) + _powers(right)
    return Counter([column_of(node) or fingerprint(node)])

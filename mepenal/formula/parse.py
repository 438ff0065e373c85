"""From a formula's text to its terms: the outcome, the names of the factors, and the dot."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, filterfalse

from mepenal.exceptions import FormulaError
from mepenal.formula.expression import Expression, column_of, fingerprint
from mepenal.formula.hierarchy import powers
from mepenal.formula.readings import check_scale, quote_transforms
from mepenal.formula.roles import Formula, assign_roles
from mepenal.formula.syntax import Parser, Term, Token, factors_of, scan

# What users of R and fixest write, by the start of the factor, and how it is written here.
_OTHER_SPELLINGS = {
    r"poly\(": "For a polynomial, write x + I(x**2), or bs(x, df=2, degree=2) to select it whole",
    r"i\(": "For i(g), write C(g); for i(g, x), C(g):x; for i(g, ref='a'), C(g, Treatment('a'))",
    r"(as\.)?factor\(": "For a category, write C(g)",
    r"ns\(": "For a natural spline, write cr(x, df=3, constraints='center')",
    r"offset\(": "Pass an offset as offset= or exposure=",
    r"[\w. ]*\^": (
        "For fixest's firm^year, write C(firm):C(year); for R's (a + b)^2, (a + b)**2; and for "
        "a square, I(x**2)"
    ),
    r"[\w. ]*%in%": "For b %in% a, write a:b",
}


def parse_formula(
    text: str,
    available: Collection[str],
    instruments: bool,
    reserved: Collection[str],
    averaged: Mapping[str, str],
) -> Formula:
    """Read a formula against the data's columns. A dot leaves out the `reserved` ones.

    `averaged` maps each column that is a mean of transformed readings to the variable inside it.
    """
    if not isinstance(text, str):
        raise TypeError(f"The formula must be a string, not {type(text).__name__}.")
    tokens = scan(" ".join(text.splitlines()))
    tokens, expressions = _name_factors(_outcome_first(tokens), available, averaged)
    outcome, right = tokens[0][0], tokens[1:]

    def read(dot: Iterable[Term]) -> Formula:
        parser = Parser(right, dot)
        parts = parser.parts()
        derived = parser.interactions.union(expressions)
        return Formula(outcome, expressions, derived, parts, parser.brackets, parser.removed)

    def columns_except(names: Iterable[str]) -> Iterable[str]:
        return filterfalse({*names, *reserved, *averaged.values()}.__contains__, available)

    formula = read(())
    if "." not in right:
        return assign_roles(formula, instruments)

    before = right[: right.index(".")]
    if len(formula.parts) == 2:
        # ivreg's dot is the regressors if only the right side has one, and else every column.
        updates = "|" in before
        dot = formula.parts[0].terms if updates else columns_except(formula.columns([outcome]))
        as_in_ivreg = read(dot)
        left, exact = as_in_ivreg.parts
        if updates and exact.intercept is None:
            exact.intercept = left.intercept
        if _instruments_something(as_in_ivreg, updates):
            return assign_roles(as_in_ivreg, instruments)

    named = set(formula.columns(_factors(tokens)))
    formula = assign_roles(read(columns_except(named)), instruments)
    among_exact = "|" not in before and before.count("[") == before.count("]")
    if among_exact and (main_effects := named & _missing_main_effects(formula)):
        return assign_roles(read(columns_except(named - main_effects)), instruments)
    return formula


def _outcome_first(tokens: list[Token]) -> list[Token]:
    """Return the outcome, and then the tokens right of the tilde."""
    if "~" not in tokens:
        raise FormulaError("A formula has an outcome, a '~' and terms, as in 'y ~ x + z'.")
    split = tokens.index("~")
    left = tokens[:split]
    depth = len(left) // 2
    if left != ["("] * depth + left[depth : depth + 1] + [")"] * depth or not left:
        raise FormulaError(
            "The formula needs one outcome left of '~'. Put arithmetic inside I(), and quote "
            'a name that holds symbols, as in Q("mg/dl").'
        )
    if isinstance(left[depth], str):
        raise FormulaError(f"The outcome must be a column, not {left[depth]!r}.")
    return [left[depth], *tokens[split + 1 :]]


def _factors(tokens: Iterable[Token]) -> Iterable[str]:
    return chain.from_iterable([token for token in tokens if isinstance(token, tuple)])


def _name_factors(
    tokens: list[Token], available: Collection[str], averaged: Mapping[str, str]
) -> tuple[list[Token], dict[str, Expression]]:
    """Spell each factor as patsy does. Of several spellings of one, the first is its name."""
    if not averaged and all(map(available.__contains__, _factors(tokens))):
        return tokens, {}
    from patsy import EvalFactor

    names: dict[str, str] = {}
    expressions: dict[str, Expression] = {}
    first: dict[str, str] = {}
    scales = {name: [variable] for name, variable in averaged.items()}
    available = {*available, *averaged.values()} if averaged else available
    for text in dict.fromkeys(_factors(tokens)):
        key = text
        reads: Sequence[str] = (text,)
        if text not in available:
            for pattern, ours in _OTHER_SPELLINGS.items():
                if re.match(pattern, text):
                    raise FormulaError(
                        f"Formulas follow patsy, which cannot read {text!r}. {ours}."
                    )
            expression = Expression(
                quote_transforms(text, averaged) if averaged else text, available
            )
            reads = expression.columns
            key = column_of(expression.tree) or fingerprint(expression.tree)
            if key not in first:
                first[key] = EvalFactor(text).name()
                expressions[first[key]] = expression
        check_scale(text, reads, scales)
        names[text] = first.setdefault(key, text)
    renamed = [t if isinstance(t, str) else tuple(map(names.__getitem__, t)) for t in tokens]
    return renamed, expressions


def _missing_main_effects(formula: Formula) -> set[str]:
    """Return the exact columns that the regressors name only in interactions and powers.

    The dot keeps them, as in R: whoever writes ``. + age:sex`` means to add a term.
    """
    code, written = formula.expressions, [*formula.regressors, *formula.removed]
    higher = {t for t in formula.derived if not isinstance(t, str) or powers([t], code).total() > 1}
    factors = {name for term in higher.intersection(written) for name in factors_of(term)}
    within = set(powers(factors, code))
    alone = set(written).union(formula.instruments) - higher
    alone.update(name for name in code if name.startswith("C("))
    return within.difference(formula.columns([formula.outcome, *alone]), formula.mismeasured)


def _instruments_something(formula: Formula, updates: bool) -> bool:
    """Whether ivreg's meaning of a dot gives a regression with instruments.

    If not, as in ``y ~ x + . | w + .``, the dot must be meant for the columns not named.
    """
    left, right = (part.terms.keys() for part in formula.parts)
    if updates:
        return not left <= right
    regressors, exact = formula.columns(left), formula.columns(right)
    return not (regressors <= exact or exact <= regressors)

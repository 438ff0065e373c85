"""From a formula's text to its terms: the outcome, the names of the factors, and the dot."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, filterfalse, pairwise

from mepenal.design.expression import Expression, column_of, fingerprint
from mepenal.design.hierarchy import powers
from mepenal.design.readings import check_scale, quote_transforms
from mepenal.design.roles import Formula, assign_roles
from mepenal.design.syntax import Parser, Sum, Term, Token, factors_of, scan
from mepenal.exceptions import FormulaError


def parse_formula(
    text: str,
    available: Collection[str],
    instruments: bool,
    reserved: Iterable[str],
    averaged: Mapping[str, str],
) -> Formula:
    """Read a formula against the data's columns. A dot leaves out the `reserved` ones.

    `averaged` maps each column that is a mean of transformed readings to the variable inside it.
    """
    if not isinstance(text, str):
        raise TypeError(f"The formula must be a string, not {type(text).__name__}.")
    tokens = scan(" ".join(text.splitlines()))
    tokens, expressions = _name_factors(_outcome_first(tokens), available, averaged)
    reserved = [*reserved, *averaged.values()]
    outcome, right = tokens[0][0], tokens[1:]
    if "." not in right:
        return _expand(outcome, right, expressions, instruments, ())[0]

    def expand(named: set[str]) -> tuple[Formula, list[Term]]:
        dot = filterfalse(named.union(reserved).__contains__, available)
        return _expand(outcome, right, expressions, instruments, dot)

    named = set(Formula(outcome, expressions, set(expressions)).columns(_factors(tokens)))
    formula, removed = expand(named)
    before = right[: right.index(".")]
    among_exact = "|" not in before and before.count("[") == before.count("]")
    if among_exact and (main_effects := named & _missing_main_effects(formula, removed)):
        formula = expand(named - main_effects)[0]
    return formula


def _expand(
    outcome: str,
    right: list[Token],
    expressions: dict[str, Expression],
    instruments: bool,
    dot: Iterable[str],
) -> tuple[Formula, list[Term]]:
    """Return the formula with a meaning for its dot, and the terms that it takes away."""
    parser = Parser(right, Sum(dot))
    parts = [parser.part()]
    while parser.accept("|"):
        if len(parts) == 1 and "." in right and _updates_regressors(right):
            parser.dot = parts[0]
        parts.append(parser.part())
    formula = Formula(outcome, expressions, parser.interactions.union(expressions))
    formula.brackets = parser.brackets
    assign_roles(formula, parts, instruments)
    return formula, parser.removed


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


def _missing_main_effects(formula: Formula, removed: Sequence[Term]) -> set[str]:
    """Return the exact columns that the regressors name only in interactions and powers.

    The dot keeps them, as in R: whoever writes ``. + age:sex`` means to add a term.
    """
    code, written = formula.expressions, [*formula.regressors, *removed]
    higher = {t for t in formula.derived if not isinstance(t, str) or powers([t], code).total() > 1}
    factors = {name for term in higher.intersection(written) for name in factors_of(term)}
    within = set(powers(factors, code))
    alone = set(written).union(formula.instruments) - higher
    alone.update(name for name in code if name.startswith("C("))
    return within.difference(formula.columns([formula.outcome, *alone]), formula.mismeasured)


def _updates_regressors(tokens: list[Token]) -> bool:
    """Whether the dot is that of ivreg's ``y ~ x + z | . - x + w``: all the regressors."""
    bar = tokens.index("|")
    left, right = tokens[:bar], tokens[bar + 1 :]
    if "|" in right or "." in left:
        return False
    removed = _factors(after for before, after in pairwise(right) if before == "-")
    return not set(removed).isdisjoint(_factors(left))

"""The Python code of one factor, which sees the data's columns and a fixed set of functions."""

import ast
import operator
from collections.abc import Collection
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.exceptions import FormulaError
from mepenal.formula.survival import Surv, strata
from mepenal.formula.transforms import TRANSFORMS, State
from mepenal.inputs import messages as limits
from mepenal.inputs.columns import is_numeric
from mepenal.inputs.messages import unknown_column


class Categories(NamedTuple):
    """What ``C()`` returns."""

    data: Any
    contrast: Any = None
    levels: Any = None


def _categories(data: Any, contrast: Any = None, levels: Any = None) -> Categories:
    inner = data if isinstance(data, Categories) else Categories(data)
    contrast = inner.contrast if contrast is None else contrast
    return Categories(inner.data, contrast, inner.levels if levels is None else levels)


_CONTRASTS = ("Treatment", "Sum", "Poly", "Helmert", "Diff", "ContrastMatrix")
_BUILTINS = (abs, bool, float, int, len, list, max, min, pow, range, round, str, sum, tuple)
_FUNCTIONS: dict[str, Any] = {
    **{function.__name__: function for function in _BUILTINS},
    **TRANSFORMS,
    "C": _categories,
    "I": lambda x: x,
    "step": lambda x: x,
    "np": np,
    "Surv": Surv,
    "strata": strata,
}
_KNOWN = frozenset([*_FUNCTIONS, *_CONTRASTS])
_OVERFLOWING = (np.square, np.power, np.multiply, np.reciprocal, np.add, np.subtract, pow)
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow"}
_UNSUPPORTED = (ast.Lambda, ast.comprehension, ast.NamedExpr, ast.JoinedStr, ast.Await, ast.Yield)


class Expression:
    """A factor's code, with its names resolved.

    Parameters
    ----------
    code : str
        As written.
    available : collection of str
        The data's columns.
    given : tuple of str
        Pieces of code whose values are supplied like columns, under that code as their name.

    Attributes
    ----------
    columns : tuple of str
        The columns that the code reads.
    tree : ast.expr
        The code, in which each column has become a node that `column_of` reads.
    """

    def __init__(self, code: str, available: Collection[str], given: tuple[str, ...] = ()) -> None:
        self.code = code
        resolver = _Resolver(code, available, given)
        try:
            self.tree: ast.expr = resolver.visit(_parse(code))
        except RecursionError:
            raise FormulaError(f"{code[:60]!r}... is too long. Compute it as a column.") from None
        self.columns = tuple(resolver.columns)
        self._has_methods = resolver.has_methods
        if not self.columns:
            raise FormulaError(f"The term {code} uses no column of the data.")

    @cached_property
    def may_mix_rows(self) -> bool:
        """Whether the code calls anything that is not known to work row by row."""
        return not all(map(_works_by_row, ast.walk(self.tree)))

    @cached_property
    def _bytecode(self) -> Any:
        tree = ast.Expression(_instrument(self.tree, self.code))
        return compile(ast.fix_missing_locations(tree), "<formula>", "eval")

    def evaluate(self, data: Any, state: dict[str, State], learn: bool = False) -> Any:
        """Run the code on ``data[name]``; `state` holds what each call learnt, by its code."""
        nobs = len(data[self.columns[0]])

        def column(name: str) -> Any:
            values = data[name]
            if not is_numeric(values):
                return pd.Series(values, copy=False)
            if self._has_methods:
                return pd.Series(values, copy=True)
            values = values.view()
            values.flags.writeable = False  # np.log(x, z) would write to z.
            return values

        def call(code: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if function in TRANSFORMS.values():
                return function(state.setdefault(code, {}), *arguments, **keywords)
            if code in state:
                return np.asarray(state[code]["value"])[()]
            if function in _OVERFLOWING:
                function = partial(_without_overflow, function)
            value = function(*arguments, **keywords)
            # A summary such as x.mean() must keep its value when new rows are predicted.
            if learn and _is_summary(value, nobs):
                state[code] = {"value": np.asarray(value).tolist()}
            return value

        scope = {"__builtins__": {}, "_column": column, "_call": call, "_operate": _operate}
        with np.errstate(all="ignore"):
            return eval(self._bytecode, scope | _functions(self.code))


@lru_cache(maxsize=1024)
def compiled_expression(code: str, columns: tuple[str, ...], given: tuple[str, ...]) -> Expression:
    """Return an expression that is compiled once, however often it is run."""
    return Expression(code, columns, given)


def fingerprint(node: ast.AST) -> str:
    """Return a key that is the same for every spelling of one piece of resolved code."""
    return ast.dump(node)


def column_of(node: ast.AST) -> str | None:
    """Return the column that a resolved node stands for, if it is no more than that."""
    if isinstance(node, ast.Name) and node.id.startswith("$"):
        return node.id[1:]
    return None


def _parse(code: str) -> ast.expr:
    if len(code) > limits.MAX_FACTOR_CHARACTERS:
        raise FormulaError(
            f"{code[:60]!r}... is past the limit of {limits.MAX_FACTOR_CHARACTERS:,} characters "
            "for one factor. Compute it as a column."
        )
    try:
        return ast.parse(code, mode="eval").body
    except SyntaxError, ValueError, MemoryError:
        raise FormulaError(
            f"Cannot read {code!r} in the formula. Join terms with '+', and quote a name that "
            'holds spaces or symbols, as in Q("body mass").'
        ) from None


def _source(node: Any, code: str) -> str:
    return code.encode()[node.col_offset : node.end_col_offset].decode()


class _Resolver(ast.NodeTransformer):
    """Decides of each name whether it is a column or a function, by where it stands."""

    def __init__(self, code: str, available: Collection[str], given: tuple[str, ...]) -> None:
        self.code, self.available = code, available
        self.given = {fingerprint(_parse(piece)): piece for piece in given}
        self.columns: dict[str, None] = {}
        self.has_methods = False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _UNSUPPORTED):
            raise FormulaError(f"{self.code} is more than a formula can hold. Make it a column.")
        if self.given and (piece := self.given.get(fingerprint(node))):
            return self._column(piece)
        return super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        # Python normalises some accented and Greek letters, so the name is read as written.
        name = _source(node, self.code)
        return node if name in _KNOWN and name not in self.available else self._checked(name)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if (dotted := _source(node, self.code)) in self.available:
            return self._column(dotted)
        if node.attr.startswith("_"):
            raise FormulaError(f"{self.code} uses the private attribute {node.attr}.")
        if _in_numpy(dotted):
            return node
        self.has_methods = True
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if isinstance(node.op, ast.BitXor):
            raise FormulaError(f"In {self.code}, '^' is not a power. Write '**', as in I(x**2).")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name == "Q":
            quoted = getattr(node.args[0], "value", None) if len(node.args) == 1 else None
            if not isinstance(quoted, str | int) or node.keywords:
                raise FormulaError('Q() takes the name of one column, as in Q("body mass").')
            return self._checked(str(quoted))
        if (name or getattr(node.func, "attr", None)) in ("cut", "qcut"):
            raise FormulaError(
                "A formula has no pandas functions. For groups of a mismeasured variable, fit it "
                "as it is and call results.grouped(); for an exact one, compute a column."
            )
        if name is None:
            node.func = self.visit(node.func)
        elif name not in _KNOWN:
            remedy = f"Write np.{name}." if name in vars(np) else "Compute it as a column."
            raise FormulaError(
                f"A formula has no function {name!r}, only patsy's and np's. {remedy}"
            )
        node.args = [
            self._argument(value, name == "C" and i > 0) for i, value in enumerate(node.args)
        ]
        for keyword in node.keywords:
            keyword.value = self._argument(keyword.value, keyword.arg == "contrast")
        return node

    def _argument(self, node: ast.expr, is_contrast: bool) -> ast.expr:
        return node if is_contrast and getattr(node, "id", "") in _CONTRASTS else self.visit(node)

    def _checked(self, name: str) -> ast.expr:
        if name not in self.available:
            raise FormulaError(unknown_column(name, self.available))
        return self._column(name)

    def _column(self, name: str) -> ast.expr:
        self.columns[name] = None
        return ast.Name("$" + name, ast.Load())


def _in_numpy(dotted: str) -> bool:
    return dotted.startswith("np.") and dotted.replace(".", "").isidentifier()


def _instrument(node: Any, code: str) -> Any:
    """Copy a resolved tree, routing its columns, calls and arithmetic through our functions."""
    if isinstance(node, list):
        return [_instrument(item, code) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if (name := column_of(node)) is not None:
        return _call("_column", ast.Constant(name))
    copy: Any = type(node)(**{key: _instrument(item, code) for key, item in ast.iter_fields(node)})
    if isinstance(node, ast.Call) and _reads_data(node):
        routed = _call("_call", ast.Constant(_source(node, code)), copy.func, *copy.args)
        routed.keywords = copy.keywords
        return routed
    name = _ARITHMETIC.get(type(node.op)) if isinstance(node, ast.BinOp) else None
    if name == "pow" or (name and _reads_data(node)):
        return _call("_operate", ast.Constant(name), copy.left, copy.right)
    return copy


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def _works_by_row(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name not in ("list", "range", "tuple")
        case ast.Call(func=ast.Attribute(ast.Name(id="np"), name)):
            return isinstance(getattr(np, name, None), np.ufunc)
        case ast.Attribute(value=owner):
            return getattr(owner, "id", None) == "np"
    return not isinstance(node, ast.Call | ast.Subscript | ast.MatMult | ast.In | ast.NotIn)


def _reads_data(node: ast.AST) -> bool:
    return any(column_of(inner) is not None for inner in ast.walk(node))


def _operate(name: str, left: Any, right: Any) -> Any:
    return _without_overflow(getattr(operator, name), left, right)


def _without_overflow(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Compute in floats, as integers overflow and a sum of booleans is their union.

    A result of integers is an integer again if it is exactly one, so that levels keep their names.
    """
    value = function(*map(_as_float, arguments), **keywords)
    if all(map(_is_integer, arguments)):
        exact = (value == np.rint(value)) & (np.abs(value) <= 2**53)
        if np.all(exact):
            return value.astype(np.int64) if hasattr(value, "astype") else int(value)
    return value


def _is_integer(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | pd.Series)
    return value.dtype.kind in "iub" if is_array else isinstance(value, int)


def _as_float(value: Any) -> Any:
    if not _is_integer(value):
        return value
    return float(value) if isinstance(value, int) else value.astype(float)


def _is_summary(value: Any, nobs: int) -> bool:
    if not isinstance(value, float | int | np.generic | np.ndarray | pd.Series):
        return False
    return np.shape(value)[:1] != (nobs,) and np.asarray(value).dtype.kind in "fiub"


def _functions(code: str) -> dict[str, Any]:
    if not any(name in code for name in _CONTRASTS):
        return _FUNCTIONS
    import patsy

    return _FUNCTIONS | {name: getattr(patsy, name) for name in _CONTRASTS}

"""One factor of a formula: what it learns from the data, and its columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError, FormulaError
from mepenal.formula.expression import Categories, compiled_expression
from mepenal.formula.transforms import NotFinite, State
from mepenal.inputs import messages as limits
from mepenal.inputs.columns import (
    Column,
    as_floats,
    check_finite,
    is_numeric,
    not_finite,
    read_column,
)
from mepenal.inputs.levels import (
    check_categorical,
    check_exact_labels,
    find_levels,
    match_levels,
    plain_level,
    recode,
)
from mepenal.linalg.arrays import Floats, Ints


@dataclass
class Factor:
    """How to get a factor's values from any rows. Every field is plain JSON.

    Attributes
    ----------
    name : str
        As patsy spells it.
    columns : list of str
        The data's columns that it reads.
    code : str or None
        Its Python code; None if it is its one column.
    state : dict
        What each call in the code learnt, such as a mean or knots, by the call's code; and
        the categories of each column, by ``$`` and its name.
    width : int
        The number of its columns, if it is numeric.
    levels : list or None
        None if it is numeric.
    reference : int
        The position of the level that treatment coding leaves out.
    contrasts : dict or None
        For any other coding, the ``"full"`` and ``"reduced"`` matrices, one row a level.
    """

    name: str
    columns: list[str]
    code: str | None = None
    state: dict[str, State] = field(default_factory=dict)
    width: int = 1
    levels: list[Any] | None = None
    reference: int = 0
    contrasts: dict[str, list[list[float]]] | None = None

    def evaluate(self, data: Any, index: pd.Index) -> Floats:
        """Return a matrix of numbers, or each row's level, for complete rows."""
        value = self.run(data, index)
        return self.as_matrix(value, index) if self.levels is None else self.as_codes(value, index)

    def as_codes(self, value: Any, index: pd.Index) -> Floats:
        """Return each row's level, from what the code gave."""
        assert self.levels is not None
        values = self.as_column(value.data if isinstance(value, Categories) else value, index)
        return match_levels(values, self.levels, self.name)

    def size(self, full: bool) -> int:
        """Return the number of columns; `full` spans the constant as well."""
        if self.contrasts is not None:
            return len(self.contrasts["full" if full else "reduced"][0])
        return self.width if self.levels is None else len(self.levels) - (not full)

    def expand(self, values: Floats, full: bool) -> Floats:
        """Return the columns for evaluated values."""
        if self.levels is None:
            return values
        if self.contrasts is not None:
            return np.array(self.contrasts["full" if full else "reduced"])[values]
        places, entries = self.entries(values, full)
        dummies = np.zeros((len(values), self.size(full)), order="F")
        dummies[np.arange(len(values)), places[:, 0]] = entries[:, 0]
        return dummies

    @property
    def has_indicators(self) -> bool:
        """Whether at most one of a row's columns is not zero."""
        return self.levels is not None and self.contrasts is None

    def entries(self, values: Floats, full: bool) -> tuple[Ints, Floats]:
        """Return the columns of each row that need not be zero, and their values."""
        if not self.has_indicators:
            return np.arange(self.size(full))[None], self.expand(values, full)
        if full:
            return values[:, None], np.ones((len(values), 1))
        places = np.maximum(values - (values >= self.reference), 0)
        return places[:, None], 1.0 * (values != self.reference)[:, None]

    def run(
        self, data: Any, index: pd.Index, given: tuple[str, ...] = (), learn: bool = False
    ) -> Any:
        """Return whatever the code does. `data` also holds the pieces of code in `given`."""
        if self.code is None:
            return data[self.columns[0]]
        expression = compiled_expression(self.code, tuple(self.columns), given)
        data = {name: self._as_fitted(name, data[name], learn) for name in expression.columns}
        try:
            return expression.evaluate(data, self.state, learn)
        except NotFinite as error:
            raise not_finite(self.name, index, error.position) from None
        except Exception as error:
            for name in expression.columns:
                if not is_numeric(data[name]) and isinstance(error, TypeError | ValueError):
                    raise DataError(
                        f"Cannot evaluate {self.name}: {error}. The column {name} does not hold "
                        "numbers; if it should, convert it with pandas.to_numeric."
                    ) from error
            raise FormulaError(f"Cannot evaluate {self.name}: {error}.") from error

    def _as_fitted(self, name: str, values: Any, learn: bool) -> Any:
        """Give a column the categories of the fit, on which ``>=`` and ``.cat`` depend."""
        key, is_categorical = f"${name}", isinstance(values.dtype, pd.CategoricalDtype)
        if learn and is_categorical and (values.ordered or ".cat" in str(self.code)):
            categories = list(map(plain_level, values.categories))
            self.state[key] = {"categories": categories, "ordered": bool(values.ordered)}
        elif learn and not (is_categorical or is_numeric(values)):
            self.state[key] = {}
        if learn or key not in self.state:
            return values
        if self.state[key]:
            return recode(values, name=name, **self.state[key])
        return read_column(np.asarray(values), name).values if is_categorical else values

    def as_column(self, value: Any, index: pd.Index) -> Any:
        """Check that the code gave one value for each row."""
        if self.code is None:
            return value
        if np.shape(value)[:1] != (len(index),):
            raise FormulaError(f"{self.name} must give one value for each row.")
        values, missing, _ = read_column(value, self.name)
        if missing is not None:
            raise not_finite(self.name, index, int(missing.argmax()))
        return values

    def as_matrix(self, value: Any, index: pd.Index) -> Floats:
        """Check that the code gave finite numbers for each row."""
        if _is_matrix(value) and len(value) == len(index):
            matrix = np.asarray(value, dtype=float)
        else:
            matrix = as_floats(Column(self.as_column(value, index), None), self.name)[:, None]
        check_finite(matrix, self.name, index)
        return matrix


@dataclass
class Learnt:
    """A factor on the rows that it learnt from.

    Attributes
    ----------
    factor : Factor
    values : ndarray
        A matrix of numbers, or each row's level.
    suffixes : dict
        What follows the factor's name in each column's, for full and for reduced coding.
    """

    factor: Factor
    values: Floats
    suffixes: dict[bool, Sequence[str]]

    @classmethod
    def numeric(cls, factor: Factor, matrix: Floats) -> Learnt:
        """Describe a factor whose values are numbers."""
        factor.width = width = matrix.shape[1]
        suffixes = [""] if width == 1 else [f"[{j}]" for j in range(width)]
        return cls(factor, matrix, {True: suffixes, False: suffixes})


def learn_factor(factor: Factor, data: Any, index: pd.Index) -> Learnt:
    """Evaluate a new factor, and fill in its state, levels and coding."""
    values, declared, is_categorical = first_values(factor, data, index)
    if is_categorical:
        return learn_levels(factor, values, declared, len(index))
    return Learnt.numeric(factor, values)


def first_values(factor: Factor, data: Any, index: pd.Index) -> tuple[Any, Categories | None, bool]:
    """Return a new factor's values, what any ``C()`` says of them, and if they are categorical."""
    value = factor.run(data, index, learn=True)
    _check_by_row(factor, value, data, index)
    if isinstance(value, Categories):
        values = factor.as_column(value.data, index)
        if is_numeric(values) and values.dtype.kind == "f":
            check_finite(values, factor.name, index)
            check_exact_labels(values, factor.name)
        return values, value, True
    if not _is_matrix(value):
        value = factor.as_column(value, index)
        if not is_numeric(value) or value.dtype == bool:
            return value, None, True
    return factor.as_matrix(value, index), None, False


def learn_levels(factor: Factor, values: Any, declared: Categories | None, nobs: int) -> Learnt:
    """Fill in the levels and coding of a categorical factor in a model of `nobs` rows."""
    codes, levels = find_levels(values)
    if declared is None and not isinstance(values.dtype, pd.CategoricalDtype):
        check_categorical(levels, nobs, factor.name)
    _, contrast, listed = declared or Categories(values)
    try:
        if listed is not None:
            listed = list(listed)
            used, codes = np.unique(match_levels(values, listed, factor.name), return_inverse=True)
            levels = [listed[i] for i in used]
        factor.levels = [plain_level(level) for level in levels]
        return Learnt(factor, codes, _learn_coding(factor, levels, contrast))
    except DataError:
        raise
    except Exception as error:
        raise FormulaError(f"Cannot code {factor.name}: {error}.") from error


def _check_by_row(factor: Factor, value: Any, data: Any, index: pd.Index) -> None:
    """Refuse ranks, lags and the like, which would be wrong for new or resampled rows."""
    if factor.code is None or len(index) < 2:
        return
    if not compiled_expression(factor.code, tuple(factor.columns), ()).may_mix_rows:
        return
    rows = np.arange(len(index) - 1, 0, -2)[:64]
    again = factor.run({name: data[name][rows] for name in factor.columns}, index[rows])
    before, after = (np.asarray(v.data if isinstance(v, Categories) else v) for v in (value, again))
    if before.shape[:1] != (len(index),):
        return
    if before[rows].shape == after.shape:
        if before.dtype.kind == after.dtype.kind == "f":
            same = np.allclose(before[rows], after, rtol=1e-9, atol=0, equal_nan=True)
        else:
            same = before[rows].astype(str).tolist() == after.astype(str).tolist()
        if same:
            return
    raise FormulaError(
        f"In each row, {factor.name} depends on the other rows, so it cannot be applied to new "
        "data. Compute it as a column."
    )


def _learn_coding(factor: Factor, levels: list[Any], contrast: Any) -> dict[bool, Sequence[str]]:
    contrast = contrast() if callable(contrast) else contrast
    if contrast is None or type(contrast).__name__ == "Treatment" or len(levels) == 1:
        factor.reference = _reference(getattr(contrast, "reference", None), levels)
        labels = [level if isinstance(level, str) else repr(level) for level in levels]
        others = labels[: factor.reference] + labels[factor.reference + 1 :]
        return {True: [f"[{each}]" for each in labels], False: [f"[T.{each}]" for each in others]}
    if len(levels) > limits.MAX_CONTRAST_LEVELS:
        raise ValueError(f"only Treatment codes more than {limits.MAX_CONTRAST_LEVELS:,} levels")
    if hasattr(contrast, "code_with_intercept"):
        full, reduced = (
            contrast.code_with_intercept(levels),
            contrast.code_without_intercept(levels),
        )
    elif hasattr(contrast, "matrix"):
        full = reduced = contrast
    else:
        from patsy import ContrastMatrix

        width = np.shape(contrast)[1] if np.ndim(contrast) == 2 else 0
        full = reduced = ContrastMatrix(contrast, [f"[custom{j}]" for j in range(width)])
    if len(full.matrix) != len(levels) or not np.isfinite(full.matrix).all():
        raise ValueError(f"the contrast needs a finite row for each of the {len(levels)} levels")
    factor.contrasts = {"full": full.matrix.tolist(), "reduced": reduced.matrix.tolist()}
    return {True: full.column_suffixes, False: reduced.column_suffixes}


def _reference(reference: Any, levels: list[Any]) -> int:
    if reference is None:
        return 0
    if reference in levels:
        return levels.index(reference)
    # patsy reads any other integer as a position. Among numbers it is a level that is absent.
    numeric = isinstance(levels[0], int | float) and not isinstance(levels[0], bool)
    if isinstance(reference, int) and -len(levels) <= reference < (1 if numeric else len(levels)):
        return reference % len(levels)
    raise ValueError(f"no row used has the reference level {reference!r}")


def _is_matrix(value: Any) -> bool:
    return getattr(value, "ndim", 1) == 2 and np.asarray(value).dtype.kind in "fiub"

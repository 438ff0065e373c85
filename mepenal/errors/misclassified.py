"""The description of categories that are sometimes given the wrong label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mepenal.errors.base import ErrorModel, by_variable, is_number
from mepenal.linalg.arrays import Floats

# Published tables are rounded to two decimals.
_ROUNDING = 0.005


class Misclassified(ErrorModel):
    """Wrong labels at known rates, in categorical covariates or in a binary outcome.

    The rates must be the same in all the rows, whatever the covariates and the outcome, and the
    mistakes in two variables must be independent. `Validation` assumes neither.

    Parameters
    ----------
    matrices : mapping, optional
        By variable, the chance of each label (row) given each true level (column), so that the
        columns sum to 1. A DataFrame's levels are matched by name, and an array's are in order.
    sensitivity, specificity : mapping, optional
        By variable with two levels, the chance of the right label when the truth is the second
        level, such as 1 or "yes", and when it is the first.

    Examples
    --------
    >>> from mepenal.errors import Misclassified
    >>> Misclassified(sensitivity={"smoker": 0.8}, specificity={"smoker": 0.9})
    <Misclassified: smoker>
    """

    def __init__(
        self,
        matrices: Mapping[str, Any] | None = None,
        *,
        sensitivity: Mapping[str, float] | None = None,
        specificity: Mapping[str, float] | None = None,
    ) -> None:
        tables = {} if matrices is None else by_variable(matrices, '{"grade": table}')
        if sensitivity is not None or specificity is not None or not tables:
            given = ({} if each is None else each for each in (sensitivity, specificity))
            hits, passes = (
                by_variable(each, 'sensitivity= and specificity={"smoker": 0.9}') for each in given
            )
            if odd := (hits.keys() ^ passes.keys()) | (hits.keys() & tables.keys()):
                raise ValueError(
                    f"Give {min(odd)!r} either a matrix, or both a sensitivity and a specificity."
                )
            tables |= {name: two_by_two(name, hits[name], passes[name]) for name in hits}
        super().__init__(list(tables), "normal")
        self.matrices, self.levels = {}, {}
        for name, table in tables.items():
            if hasattr(table, "columns"):
                if len(table) != table.shape[1] or set(table.index) != set(table.columns):
                    raise ValueError(
                        f"The matrix of {name!r} needs the same levels as its index and columns."
                    )
                table, self.levels[name] = table.loc[list(table.columns)], list(table.columns)
            self.matrices[name] = checked_matrix(name, table)

    def __repr__(self) -> str:
        return f"<Misclassified: {', '.join(self.variables)}>"

    def in_order(self, name: str, levels: Sequence[Any]) -> Floats:
        """Return a variable's matrix, for the levels that the data have."""
        own = self.levels.get(name, list(levels))
        if len(self.matrices[name]) != len(levels) or set(own) != set(levels):
            raise ValueError(
                f"The rates of {name!r} are for {self.levels.get(name, len(self.matrices[name]))} "
                f"levels, but the rows used have {len(levels):,}: {list(levels)[:10]}."
            )
        order = [own.index(level) for level in levels]
        return self.matrices[name][np.ix_(order, order)]


def two_by_two(name: str, sensitivity: Any, specificity: Any) -> Floats:
    """Return the matrix of a variable with two levels."""
    if not all(is_number(rate) and 0 <= rate <= 1 for rate in (sensitivity, specificity)):
        raise ValueError(
            f"The sensitivity and specificity of {name!r} must lie between 0 and 1; got "
            f"{sensitivity!r} and {specificity!r}."
        )
    return np.array([[specificity, 1 - sensitivity], [1 - specificity, sensitivity]], dtype=float)


def checked_matrix(name: str, table: Any) -> Floats:
    """Return a table as numbers, if it holds chances from which the true levels can be told."""
    matrix = np.array(table, dtype=object)
    if (
        matrix.ndim != 2
        or not 1 < len(matrix) == matrix.shape[1]
        or not all(map(is_number, matrix.flat))
    ):
        raise ValueError(
            f"The matrix of {name!r} must be a square table of numbers. For a column of true "
            "labels, use Validation. Two fallible classifications are not supported."
        )
    matrix = matrix.astype(float)
    sums = matrix.sum(axis=0)
    if not ((matrix >= 0).all() and (np.abs(sums - 1) <= _ROUNDING * len(matrix)).all()):
        raise ValueError(
            f"Each column of the matrix of {name!r} holds the labels' chances for one true level, "
            f"so it has no negative entry and sums to 1; the sums are {sums.round(3).tolist()}."
        )
    if np.linalg.eigvals(matrix / sums).real.min() < 1e-8:
        raise ValueError(
            f"The labels of {name!r} are no better than chance: its matrix is singular, or mixes "
            "up the levels. Sensitivity plus specificity must exceed 1."
        )
    return matrix / sums

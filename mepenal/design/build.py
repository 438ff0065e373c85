"""The two ways to a `Design`: `from_formula`, and `from_arrays`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mepenal.core.families import Family
from mepenal.design.arrays import from_arrays
from mepenal.design.builder import Builder, outcome_values
from mepenal.design.design import Design
from mepenal.design.factors import learn_factor
from mepenal.design.frame import Frame
from mepenal.design.layout import factor_names
from mepenal.design.outcome import read_outcome
from mepenal.design.partitioned import is_partitioned, refuse
from mepenal.design.rows import design_fields
from mepenal.design.survey import from_partitions

__all__ = ["from_arrays", "from_formula"]


def from_formula(
    formula: str,
    data: Any,
    *,
    family: Family,
    instruments: bool,
    weights: Any = None,
    groups: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
    mismeasured: Sequence[str] = (),
    means: Mapping[str, Sequence[str]] | None = None,
    extra: Sequence[str] = (),
    required: Sequence[str] = (),
    partitioned: bool = False,
) -> Design:
    """Build a design from a formula.

    Parameters
    ----------
    formula : str
        It must name instruments if `instruments` is true, and must not otherwise.
    data : DataFrame or mapping
        Large columns of floats are not copied unless rows are dropped.
    family : Family
        Decides which outcomes are valid.
    instruments : bool
        Whether the model has instruments.
    weights, groups, offset, exposure : str, Series or array, optional
        A Series is aligned on the data's index.
    missing : {"drop", "raise"}
        What to do with incomplete rows.
    mismeasured : sequence of str
        The columns, or factors as written, whose error is stated.
    means : mapping, optional
        Defines each key as a column: the mean of those of its readings that are present.
    extra : sequence of str
        Columns for `Design.extra`, which holds the readings too. They may have gaps.
    required : sequence of str
        Those of `extra` in which a gap makes the row incomplete.
    partitioned : bool
        Whether the model can be fitted to a Dask DataFrame.
    """
    per_row = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
    builder = Builder(
        formula,
        family,
        instruments,
        per_row,
        missing,
        mismeasured,
        dict(means or {}),
        extra,
        required,
    )
    if is_partitioned(data) and hasattr(data, "columns"):
        if not partitioned:
            refuse("This model")
        return from_partitions(builder, data)
    frame = Frame(data)
    parsed = builder.parse(frame.names)
    fields = design_fields(builder.keep_usable(parsed, frame))
    frame.loans.pin(data)
    outcome, index = outcome_values(parsed, frame)[0], frame.index
    endog, fields["event"] = read_outcome(outcome, parsed.outcome, family, index)
    names = factor_names(parsed, frame)
    learnt = {name: learn_factor(parsed.factor(name), frame, index) for name in names}
    return builder.assemble(parsed, frame, learnt, endog, fields)

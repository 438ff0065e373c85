"""The two ways to a `Design`: `from_formula`, and `from_arrays`."""

from __future__ import annotations

from typing import Any

from mepenal.design.arrays import from_arrays
from mepenal.design.builder import Builder, outcome_values
from mepenal.design.coding import factor_names
from mepenal.design.design import Design
from mepenal.design.factors import learn_factor
from mepenal.design.frame import Frame
from mepenal.design.outcome import read_outcome
from mepenal.design.partitioned import is_partitioned, refuse
from mepenal.design.rows import design_fields
from mepenal.design.survey import from_partitions

__all__ = ["from_arrays", "from_formula"]


def from_formula(formula: str, data: Any, *, partitioned: bool = False, **arguments: Any) -> Design:
    """Build a design from a formula, with the `arguments` of `Builder`.

    `partitioned` says whether the model can be fitted to a Dask DataFrame.
    """
    builder = Builder(formula, **arguments)
    if is_partitioned(data) and hasattr(data, "columns"):
        if not partitioned:
            refuse("This model")
        return from_partitions(builder, data)
    frame = Frame(data)
    parsed = builder.parse(frame.names)
    fields = design_fields(builder.keep_usable(parsed, frame))
    if fields["positions"] is None:
        frame.detach()
    outcome, index = outcome_values(parsed, frame)[0], frame.index
    endog, fields["event"] = read_outcome(outcome, parsed.outcome, builder.family, index)
    names = factor_names(parsed, frame)
    learnt = {name: learn_factor(parsed.factor(name), frame, index) for name in names}
    return builder.assemble(parsed, frame, learnt, endog, fields)

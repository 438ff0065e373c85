"""The absorbed effects of a fit, for predicting and for saving."""

from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.exceptions import DataError
from mepenal.fitting.profiled import with_effects
from mepenal.inference.coefficients import Coefficients
from mepenal.inputs.frame import Frame
from mepenal.inputs.levels import match_levels, plain_level
from mepenal.inputs.messages import listing, row_label
from mepenal.least_squares.absorbed import Absorbed
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.outcomes.families import Family
from mepenal.sampling.design import weights_of


def absorbed_part(results: Coefficients, data: Any = None, complete: Flags | None = None) -> Any:
    """Return what absorbed effects add to the linear predictor, or zero if there are none.

    The rows are the fit's, or the `complete` ones of new `data`. A missing label gives NaN.
    """
    if results.model.design.absorbed is None:
        return 0.0
    absorbed = _fitted(results)
    if data is None:
        return _total(absorbed.effects, absorbed.codes)
    frame = results.model.design.encoder.frame(data)
    if lacking := [name for name in absorbed.names if name not in frame.names]:
        raise DataError(
            f"To predict, the new data need a column for each absorbed factor: {listing(lacking)}."
        )
    rows = np.arange(len(frame.index))[slice(None) if complete is None else complete]
    codes = [_codes(absorbed, j, frame, rows) for j in range(len(absorbed.names))]
    if (loose := np.abs(_total(absorbed.slack, codes)) > 1e-5).any():
        raise DataError(
            f"Row {row_label(frame.index, int(rows[loose.argmax()]))} joins levels of "
            f"{listing(absorbed.names)} that no rows of the fit link, so the sum of their effects "
            "is unknown. Remove such rows."
        )
    return _total(absorbed.effects, codes)


def within_squares(design: Design, family: Family) -> float:
    """Return the sum of squares of a Gaussian outcome about its absorbed effects alone."""
    alone = with_effects(design, family, np.zeros(len(design.names)))
    offset = 0.0 if design.offset is None else design.offset
    residuals = design.endog - offset - _total(alone.effects, alone.codes)
    return float(weights_of(design) @ residuals**2)


def absorbed_fields(results: Coefficients, include_data: bool) -> dict[str, Any] | None:
    """Return the arguments of an `Absorbed` with a fit's effects, as a saved file holds them."""
    if results.model.design.absorbed is None:
        return None
    absorbed = _fitted(results)
    return {
        "names": list(absorbed.names),
        "codes": [each if include_data else each[:0] for each in absorbed.codes],
        "levels": [list(map(plain_level, labels)) for labels in absorbed.levels],
        "effects": list(absorbed.effects or ()),
        "slack": absorbed.slack,
    }


def _fitted(results: Coefficients) -> Absorbed:
    design, estimate = results.model.design, results.estimate
    if estimate.limit is not None:  # Separated zeros say nothing of the effects.
        counted = estimate.limit.determined(design.exog) | (design.endog > 0)
        design = replace(design, weights=weights_of(design) * np.where(counted, 1.0, 1e-20))
    return with_effects(design, results.model.family, estimate.finite.params)


def _codes(absorbed: Absorbed, j: int, frame: Frame, rows: Ints) -> Ints:
    assert absorbed.slack is not None
    name, labels = absorbed.names[j], absorbed.levels[j]
    codes = match_levels(frame.read(name).values[rows], labels, name)
    if (dropped := np.isnan(absorbed.slack[j][codes]) & (codes >= 0)).any():
        raise DataError(
            f"{name} has the level {labels[codes[dropped.argmax()]]!r}, whose rows the fit "
            "dropped, so it has no effect to predict with. Remove those rows."
        )
    return codes


def _total(values: Any, codes: Any) -> Floats:
    parts = [np.append(each, np.nan)[places] for each, places in zip(values, codes, strict=True)]
    return np.sum(parts, axis=0)

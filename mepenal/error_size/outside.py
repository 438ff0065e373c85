"""Reading the tables of other studies, and the references that take a variable's transform."""

from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.errors import ErrorModel, Reference, Replicates
from mepenal.errors.composite import as_one
from mepenal.exceptions import DataError
from mepenal.formula.readings import find_transforms, read_reading, transform
from mepenal.inputs.columns import check_finite
from mepenal.inputs.frame import Frame


def read_studies(errors: ErrorModel, design: Design) -> tuple[ErrorModel, Design]:
    """Return a description that holds numbers in place of any tables, and the design for it."""
    parts = []
    for part in errors.parts:
        if isinstance(part, Reference | Replicates):
            if part.data is not None:
                part = part.replaced(data=None, outside=_read(part, design))
            elif isinstance(part, Reference):
                extra = dict(design.extra)
                for name, variable in _transforms(part, design).items():
                    for c in part.readings[name]:
                        extra[c] = transform(name, variable, extra[c], c, design.index)
                design = replace(design, extra=extra)
        parts.append(part)
    return (errors if parts == list(errors.parts) else as_one(parts)), design


def _transforms(errors: ErrorModel, design: Design) -> dict[str, str]:
    return find_transforms(errors.variables, design.encoder.columns)


def _read(errors: Reference | Replicates, design: Design) -> dict[Any, Any]:
    """Return the readings by column. For references, add each regressor under ``(name,)``."""
    try:
        frame, transforms = Frame(errors.data), _transforms(errors, design)
        found: dict[Any, Any] = {
            column: read_reading(frame, column, name, transforms)
            for name, columns in errors.readings.items()
            for column in columns
        }
        for name, values in found.items():
            check_finite(np.where(np.isnan(values), 0, values), name, frame.index)
        if isinstance(errors, Replicates):
            return found
        encoded = replace(design.encoder, per_row={}).encode(errors.data)
        rows = slice(None) if encoded.complete is None else encoded.complete
        found = {name: values[rows] for name, values in found.items()}
        regressors = zip(design.names, encoded.regressors.take().T, strict=True)
        found |= {(name,): values.copy() for name, values in regressors}
        for name in design.mismeasured.stated.keys() - set(design.names):
            own = find_transforms([name], frame.names)
            found[name,] = read_reading(frame, own.get(name, name), name, own)[rows]
    except DataError as error:
        raise DataError(f"In the data given to {type(errors).__name__}: {error}") from error
    return found

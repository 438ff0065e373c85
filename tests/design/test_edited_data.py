"""A model answers for the data as they were when it was built."""

import numpy as np
import pandas as pd
import pytest

from mepenal import RIV, CorrectedGLM
from mepenal.errors import Known, Replicates


def frame(table):
    return pd.DataFrame(table, copy=False).add_prefix("v")


def per_row(table):
    return {"weights": table[:, 11], "offset": table[:, 12], "groups": table[:, 13]}


MODELS = {
    "arrays": lambda t: RIV(t[:, 0], t[:, 4:11], t[:, 1], t[:, 2:4], **per_row(t)),
    "frames": lambda t: RIV(frame(t).v0, frame(t).iloc[:, 4:], frame(t).v1, frame(t).v2),
    "formula": lambda t: RIV.from_formula("v0 ~ . | v1 | v2 + v3", frame(t)),
    "dictionary": lambda t: RIV.from_formula(
        "v0 ~ I(v4) + C(v13) | v1 | v2", {f"v{j}": column for j, column in enumerate(t.T)}
    ),
    "error sizes": lambda t: CorrectedGLM(t[:, 0], t[:, 1:12], Known(sd={"x1": "x11"})),
    "replicates": lambda t: CorrectedGLM.from_formula(
        "v0 ~ m * v4", frame(t), Replicates({"m": ["v1", "v2"]}, drift=False), weights="v11"
    ),
}


@pytest.mark.parametrize("rows", [300, 30_000])
@pytest.mark.parametrize("name", MODELS)
def test_overwriting_the_data_changes_nothing(name, rows):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(rows, 14))
    table[:, 2] *= 3
    table[:, 1] += table[:, 2]
    table[:, 0] += table[:, 1]
    table[:, 11], table[:, 13] = rng.uniform(0.2, 0.5, rows), rng.integers(20, size=rows)
    expected, model = MODELS[name](table.copy()).fit(), MODELS[name](table)
    table[:] = np.nan
    found = model.fit()
    assert found.summary().as_text() == expected.summary().as_text()
    np.testing.assert_allclose(found.resid, expected.resid, atol=1e-10)

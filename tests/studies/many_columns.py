"""Mean slopes beside many columns, where the truth is 1.

Usage: python tests/studies/many_columns.py [REPLICATIONS]
"""

import sys

import numpy as np
import pandas as pd

from mepenal import SIMEX, Calibration, CorrectedGLM
from mepenal.errors import Known


def fixed_effects(rng, rows):
    unit = np.arange(300) // rows
    effect = rng.normal(size=300)[unit]
    true = 0.5 * effect + rng.normal(size=300)
    data = {"unit": unit, "x": rng.normal(true, 0.5), "y": rng.normal(effect + true, 0.5)}
    return "y ~ x + C(unit)", pd.DataFrame(data), Known({"x": 0.25})


def covariates(rng, count):
    data = pd.DataFrame(rng.normal(size=(300, count))).add_prefix("z")
    true = rng.normal(size=300)
    data = data.assign(x=rng.normal(true, 0.5))
    return "y ~ " + " + ".join(data), data.assign(y=rng.normal(true, 0.5)), Known({"x": 0.25})


def main(replications=100):
    designs = {
        "Effects of 2 rows": (fixed_effects, 2),
        "Effects of 3 rows": (fixed_effects, 3),
        "150 covariates": (covariates, 150),
    }
    for label, (draw, size) in designs.items():
        rng, slopes = np.random.default_rng(0), []
        for _ in range(replications):
            arguments = draw(rng, size)
            models = (m.from_formula(*arguments) for m in (CorrectedGLM, SIMEX, Calibration))
            slopes.append([model.fit(penalty=None).params["x"] for model in models])
        error = np.std(slopes, axis=0).max() / np.sqrt(replications)
        print(f"{label}: {np.mean(slopes, axis=0).round(3)}, standard error {error:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

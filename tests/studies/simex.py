"""The share of the naive bias that SIMEX leaves, on 100,000 rows at a reliability of 0.5.

Usage: python tests/studies/simex.py
"""

import pandas as pd

from mepenal import SIMEX, simulate
from mepenal.errors import Known

CASES = [
    ("gaussian", 2, {}),
    *[("binomial", slope, {}) for slope in (1, 2, 3)],
    ("probit", 1, {}),
    *[("poisson", slope, {}) for slope in (0.5, 1)],
    ("gamma", 1, {}),
    ("binomial", 2, {"error_dist": "laplace"}),
    ("binomial", 2, {"u_dist": "skewed"}),
]


def bias_left(family, slope, changes):
    """Return the largest share among the coefficients that the naive fit plainly gets wrong."""
    usual = {"n": 100_000, "error_var": 1.0, "u_var": 0.84, "leak": [0.4], "intercept": 0.5}
    draw = simulate.MeasurementError(
        family=family, x_params=[slope], z_params=[0.5, -0.5, 0], loadings=0, **usual | changes
    )(0)
    frame = pd.DataFrame(draw.observed, columns=draw.names[1:])
    errors = Known({"x1": 1.0}, dist=changes.get("error_dist", "normal"))
    fit = SIMEX(draw.endog, frame, errors, family=draw.family).fit(penalty=None)
    naive = fit.naive()
    error, bias = (fit.params - draw.params).abs(), (naive.params - draw.params).abs()
    return (error / bias)[bias > 8 * naive.bse].max()


if __name__ == "__main__":
    for family, slope, changes in CASES:
        print(family, slope, *changes.values(), f"{bias_left(family, slope, changes):.1%}")

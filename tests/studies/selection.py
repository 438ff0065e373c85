"""Selection and coverage with wide data, many instruments, useless instruments and pure noise.

Usage: python tests/studies/selection.py STUDY [REPLICATIONS]
"""

import sys
import warnings
from dataclasses import replace

import numpy as np

from mepenal import simulate


def thesis(replications):
    """Designs of Xue (2020), where a few effects are large and the rest are zero."""
    estimators = {"default": simulate.riv(), "unprotected": simulate.riv(protect=False)}
    scores = simulate.run(["G1", "G2", "leak-active", "L1"], estimators, replications)
    return simulate.table(scores, "mcc", "mse", "failed")


def dependent(replications):
    """Designs of He (2020), whose columns depend on the error."""
    names = [f"S{s}-{kind}" for s in (1, 2) for kind in ("exogenous", "setting1", "setting2")]
    scores = simulate.run(names, {"default": simulate.naive()}, replications)
    return simulate.table(scores, "pdr", "fdr", "failed")


def wide(replications):
    """500 rows, 5,000 exact columns and three mismeasured ones."""
    estimators = {"default": simulate.riv(), "naive": simulate.naive()}
    scores = simulate.run(["wide"], estimators, replications)
    return simulate.table(scores, "fp", "fn", "mcc", "coverage", "failed")


def instruments(replications):
    """250 rows and 200 instruments, of which five matter, with a joint F near 21."""
    design = simulate.MeasurementError(
        n=250, z_params=[1, 0, 0], n_instruments=200, loadings=[[0.5]] * 5, error_var=2
    )
    estimators = {"default": simulate.riv(), "all instruments": simulate.riv(penalty=None)}
    scores = simulate.run({"many": design}, estimators, replications)
    return simulate.table(scores, "bias:x1", "mse:x1", "coverage:x1", "failed")


def useless(replications):
    """The first Gaussian design, with noise for its instrument."""

    def design(rng):
        return replace(simulate.design("G1")(rng), instruments=rng.normal(size=(200, 1)))

    measures = {
        "warned": lambda draw, results: "instruments are weak for" in str(results.summary()),
        "confident": lambda draw, results: not abs(results.pvalues["x1"]) > 0.05,
    }
    scores = simulate.run(
        {"noise": design}, {"default": simulate.riv()}, replications, measures=measures
    )
    return simulate.table(scores, "warned", "confident", "coverage:x1", "failed")


def noise(replications):
    """60 rows and 200 columns, none of which matters."""

    def design(rng):
        return simulate.Draw(rng.normal(size=60), np.zeros(201), exog=rng.normal(size=(60, 200)))

    scores = simulate.run({"noise": design}, {"default": simulate.naive()}, replications)
    return simulate.table(scores, "size", "exact", "failed")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    studies = (thesis, dependent, wide, instruments, useless, noise)
    study = {f.__name__: f for f in studies}[sys.argv[1]]
    print(study(int(sys.argv[2]) if len(sys.argv) > 2 else 1000).to_string())

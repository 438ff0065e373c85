"""Coverage and size of the inference methods.

python tests/studies/inference.py [weak] [borderline] [clusters] [size] [bootstrap] [-r 1000]
"""

import argparse
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd

import mepenal
from mepenal import simulate as sim


def in_every_set(draw, results):
    sets = results.anderson_rubin().sets["x1"]
    return any(lower <= draw.params[1] <= upper for lower, upper in sets)


def weak(replications):
    """Anderson-Rubin sets when the first-stage F is near 2 and the error is strong."""

    def design(n, count, **changes):
        # The F statistic averages 1 + n |loadings|^2 / (count Var(u + error)), which is 2.
        loadings = np.full((count, 1), np.sqrt(5 / n))
        return sim.MeasurementError(
            n=n,
            x_params=(2,),
            z_params=(1, 0, 0.5, 0),
            leak=(0.5,),
            rho=0.5,
            n_instruments=count,
            loadings=loadings,
            error_var=4,
            **changes,
        )

    designs = {
        "1 instrument": design(200, 1),
        "3 instruments": design(200, 3),
        "10 instruments": design(500, 10),
        "3, skewed error": design(200, 3, error_dist="skewed"),
        "3, 50 clusters": design(500, 3, clusters=50),
    }
    measures = {
        "F": lambda _, results: results.first_stage.strength["partial_f"].iloc[0],
        "anderson_rubin": in_every_set,
    }
    loadings = [[0.1, 0.1], [0.1, -0.1], [0.1, 0]]
    slow = {"2 variables": replace(design(500, 3), x_params=(2, 1), loadings=loadings)}
    scores = pd.concat(
        sim.run(each, {"default": sim.riv()}, count, measures=measures)
        for each, count in [(designs, replications), (slow, replications // 5)]
    )
    return sim.table(scores, "F", "coverage:x1", "anderson_rubin", "failed")


def known_error(draw):
    errors = mepenal.errors.Known(var={"x1": draw.error_var[0]})
    exog = pd.DataFrame(draw.observed, columns=draw.names[1:])
    return mepenal.CorrectedGLM(draw.endog, exog, errors).fit()


def exact_data(draw):
    return mepenal.PenalizedGLM(
        draw.endog, pd.DataFrame(draw.error_free, columns=draw.names[1:])
    ).fit()


def with_debiased(estimator, draw):
    results = estimator(draw)
    results.z2 = results.debiased("z2").summary_frame().loc["z2"]
    return results


def borderline_design(family, n, n_exact, slope):
    """z2 lies between two true terms in the chain, and the instrument next to z3."""
    return sim.MeasurementError(
        family=family,
        n=n,
        x_params=(1 if family == "gaussian" else 0.5,),
        z_params=(1, slope, 0.7) if family != "poisson" else (0.4, slope, 0.3),
        n_exact=n_exact,
        positions=(3,),
        rho=0.5,
        u_var=0.5,
    )


BORDERLINE = {
    "gaussian, 200 x 8": (sim.riv(), "gaussian", 200, 8, 0.29),
    "gaussian, 200 x 80": (sim.riv(), "gaussian", 200, 80, 0.36),
    "gaussian, 200 x 400": (sim.riv(), "gaussian", 200, 400, 0.29),
    "gaussian, 100 x 300": (sim.riv(), "gaussian", 100, 300, 0.42),
    "binomial, 500 x 8": (sim.riv(), "binomial", 500, 8, 0.34),
    "binomial, 300 x 400": (sim.riv(), "binomial", 300, 400, 0.45),
    "poisson, 500 x 8": (sim.riv(), "poisson", 500, 8, 0.12),
    "poisson, 300 x 400": (sim.riv(), "poisson", 300, 400, 0.17),
    "exact data, 200 x 400": (exact_data, "gaussian", 200, 400, 0.19),
    "known error, 200 x 8": (known_error, "gaussian", 200, 8, 0.27),
    "known error, 200 x 400": (known_error, "gaussian", 200, 400, 0.27),
}


def borderline(replications):
    """Intervals for a coefficient about two standard errors from zero."""
    measures = {
        "true z": lambda draw, results: draw.params[3] / results.z2["std_err"],
        "debiased": lambda draw, results: (
            results.z2["lower"] <= draw.params[3] <= results.z2["upper"]
        ),
    }
    for label, (fit, *shape) in BORDERLINE.items():
        designs, estimators = {label: borderline_design(*shape)}, {"": partial(with_debiased, fit)}
        slow = shape[0] != "gaussian" and shape[2] > shape[1]
        count = replications // 2 if slow else replications
        scores = sim.run(designs, estimators, count, terms="z2", measures=measures)
        columns = "true z", "selected:z2", "coverage:z2", "debiased", "failed"
        print(sim.table(scores, *columns).to_string(), flush=True)


def clusters(replications):
    """Selection and intervals with 50 clusters, beside as many independent rows."""
    designs = {}
    for family, slopes in ("gaussian", (1, 0, 0.7)), ("binomial", (1.2, 0, 1)):
        base = sim.MeasurementError(family=family, n=1000, z_params=slopes, n_exact=10, rho=0.5)
        designs[f"{family}, independent"] = base
        designs[f"{family}, 50 clusters"] = replace(base, clusters=50)
    designs["G1, independent"] = sim.design("G1", n=500)
    designs["G1, 50 clusters"] = sim.design("G1", n=500, clusters=50)
    scores = sim.run(designs, {"default": sim.riv()}, replications)
    return sim.table(scores, "fp", "fn", "coverage", "coverage:x1", "failed")


def rejects(row, _, results):
    return results.diagnostics().loc[row, "pvalue"] < 0.05


def size(replications):
    """How often the over-identification test rejects valid instruments at the 5% level."""
    designs = {
        f"{family}, {label}": sim.MeasurementError(
            family=family,
            n=1000,
            x_params=(0.7,),
            z_params=(0.4, 0),
            n_instruments=3,
            loadings=[[0.6], [0.4], [0.3]],
            u_var=0.5,
            **changes,
        )
        for family in ("gaussian", "binomial", "poisson", "gamma")
        for label, changes in {"independent": {}, "50 clusters": {"clusters": 50}}.items()
    }
    measures = {"hansen": partial(rejects, "Hansen")}
    scores = sim.run(designs, {"default": sim.riv()}, replications // 2, measures=measures)
    return sim.table(scores, "hansen", "failed")


def bootstrapped(draw):
    results = sim.riv()(draw)
    found = results.bootstrap(200, progress=False)
    return SimpleNamespace(params=results.params, bse=found.bse, conf_int=found.conf_int)


def bootstrap(replications):
    """Percentile intervals, on a fifth of the replications."""
    designs = {"gaussian, 200 x 8": borderline_design("gaussian", 200, 8, 0.29)}
    scores = sim.run(designs, {"bootstrap": bootstrapped}, replications // 5)
    return sim.table(scores, "coverage:x1", "coverage:z1", "coverage:z2", "failed")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (weak, borderline, clusters, size, bootstrap)}
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(studies))
    parser.add_argument("-r", "--replications", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.names:
        print(f"\n{studies[name].__doc__}")
        if (table := studies[name](arguments.replications)) is not None:
            print(table.to_string(), flush=True)

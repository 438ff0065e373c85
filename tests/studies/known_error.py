"""Accuracy, selection, coverage and speed of the corrections for a known error.

Usage: python tests/studies/known_error.py STUDY [REPLICATIONS [TEXT IN THE LABELS]]
"""

import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import statsmodels.api as sm

from mepenal import SIMEX, CorrectedGLM, OrthogonalQuantile, PenalizedGLM, simulate
from mepenal.errors import Known, Reliability, Replicates, Validation

PROBIT = sm.families.Binomial(sm.families.links.Probit())


def design(family, slope=1.0, **changes):
    """x is standard normal, and correlated with z1; z3 has no effect."""
    usual = {"n": 2000, "error_var": 0.5, "u_var": 0.84, "leak": [0.4], "intercept": 0.5}
    return simulate.MeasurementError(
        family=family, x_params=[slope], z_params=[0.5, -0.5, 0], loadings=0, **usual | changes
    )


def remeasured(base):
    """Add a second reading of x, in the instrument's place."""

    def draw(rng):
        data = base(rng)
        other = replace(base, n=len(data.endog))(rng)
        return replace(data, instruments=data.latent + other.mismeasured - other.latent)

    return draw


def estimator(model, source="known", dist="normal", **keywords):
    def fit(draw):
        frame = pd.DataFrame(draw.observed, columns=draw.names[1:])
        row = np.arange(len(frame))
        if source == "known":
            errors = Known(dict(zip(frame, draw.error_var, strict=False)), dist=dist)
        elif source == "reliability":
            errors = Reliability({"x1": 1 / (1 + draw.error_var[0])})
        elif source == "replicates":  # A fifth of the rows have a second reading.
            frame["second"] = np.where(row % 5 == 0, draw.instruments[:, 0], np.nan)
            frame, errors = (
                frame.rename(columns={"x1": "first"}),
                Replicates({"x1": ["first", "second"]}, dist),
            )
        else:
            frame["true"] = np.where(row % 5 == 0, draw.latent[:, 0], np.nan)
            errors = Validation({"x1": "true"}, dist, representative=True)
        return model(draw.endog, frame, errors, family=draw.family, groups=draw.groups).fit(
            **keywords
        )

    return fit


def wanted(cases):
    return [case for case in cases.items() if "".join(sys.argv[3:]) in case[0]]


def accuracy(_):
    """At n = 100,000 and a reliability of 0.5: the worst coefficient of each fit."""
    half = {"n": 100_000, "error_var": 1.0}
    skewed = {"u_dist": "skewed", **half}
    laplace = {"error_dist": "laplace", **half}
    cases = {
        "least squares": (CorrectedGLM, design("gaussian", **skewed), {}),
        "corrected score, Poisson": (CorrectedGLM, design("poisson", 0.5, **half), {}),
        "corrected score, Laplace": (
            CorrectedGLM,
            design("poisson", 0.4, **laplace),
            {"dist": "laplace"},
        ),
        "corrected score, gamma": (CorrectedGLM, design("gamma", 0.5, **skewed), {}),
        "conditional score": (CorrectedGLM, design("binomial", **skewed), {}),
        "semiparametric": (
            CorrectedGLM,
            design("binomial", **skewed),
            {"method": "semiparametric"},
        ),
        "semiparametric, probit": (CorrectedGLM, design(PROBIT, **skewed), {"posited": "uniform"}),
        "semiparametric, Laplace": (
            CorrectedGLM,
            design("binomial", **laplace),
            {"dist": "laplace"},
        ),
        "median": (OrthogonalQuantile, design("gaussian", **skewed), {}),
    }
    for name, family, slopes in [
        ("gaussian", "gaussian", [2]),
        ("logit", "binomial", [1, 2, 3]),
        ("probit", PROBIT, [1]),
        ("Poisson", "poisson", [0.5, 1]),
        ("gamma", "gamma", [1]),
    ]:
        cases |= {f"SIMEX, {name} {b}": (SIMEX, design(family, b, **half), {}) for b in slopes}
    cases["SIMEX, logit 2, Laplace"] = SIMEX, design("binomial", 2, **laplace), {"dist": "laplace"}
    cases["SIMEX, logit 2, skewed"] = SIMEX, design("binomial", 2, **skewed), {}
    rows = {}
    for label, (model, source, keywords) in wanted(cases):
        draw = source(0)
        fit = estimator(model, penalty=None, **keywords)(draw)
        naive = fit.naive()
        error, bias = (fit.params - draw.params).abs(), (naive.params - draw.params).abs()
        rows[label] = {
            "slope": fit.params["x1"],
            "errors off": (error / fit.bse).max(),
            "naive errors off": (bias / naive.bse).max(),
            "share of bias left": (error / bias)[bias > 8 * naive.bse].max(),
        }
    return pd.DataFrame(rows).T.round(3)


def selection(replications):
    designs = {name: simulate.design(name, n=1000) for name in ("G1", "L1")}
    designs["L1, error variance 1"] = simulate.design("L1", n=1000, error_var=1)
    estimators = {model.__name__: estimator(model) for model in (CorrectedGLM, SIMEX)}
    scores = simulate.run(
        designs, estimators | {"naive": simulate.naive()}, replications, progress=False
    )
    return simulate.table(scores, "fp", "fn", "mcc", "failed")


def wide(replications):
    designs = {
        f"{n} x {k + exact}, {k} mismeasured": simulate.MeasurementError(
            n=n,
            x_params=[1, -1, 1, *[0] * (k - 3)],
            z_params=[1, -1, 0.7][:exact],
            n_exact=exact,
            n_instruments=0,
            rho=0.5,
            leak=[0, 0, 0, 0.8] if exact else (),
            error_var=error,
        )
        for n, k, exact, error in [(500, 3, 4997, 1.0), (500, 1000, 0, 0.25), (400, 150, 0, 0.5)]
    }
    estimators = {"corrected": estimator(CorrectedGLM), "naive": simulate.naive()}
    scores = simulate.run(designs, estimators, replications, progress=False)
    return simulate.table(scores, "fp", "fn", "mcc", "mse", "coverage", "failed")


def coverage(replications):
    """At n = 2,000 and a reliability of 2/3: the least and most over the five coefficients."""
    cases = {
        "least squares": (CorrectedGLM, design("gaussian"), {}),
        "corrected score": (CorrectedGLM, design("poisson", 0.5), {}),
        "conditional score": (CorrectedGLM, design("binomial"), {}),
        "semiparametric": (CorrectedGLM, design("binomial"), {"method": "semiparametric"}),
        "median": (OrthogonalQuantile, design("gaussian"), {}),
        "third quartile": (OrthogonalQuantile, design("gaussian"), {"tau": 0.75}),
        "SIMEX, Gaussian": (SIMEX, design("gaussian"), {}),
        "SIMEX, logit": (SIMEX, design("binomial"), {}),
        "SIMEX, Poisson": (SIMEX, design("poisson", 0.5), {}),
        "SIMEX, logit, jackknife": (SIMEX, design("binomial"), {"cov_type": "nonrobust"}),
    }
    rows = {}
    for label, (model, source, keywords) in wanted(cases):
        sources = ["known", "reliability", "replicates", "validation"]
        if keywords.keys() & {"method", "cov_type"}:
            sources = ["known", "replicates"]
        estimators = {name: estimator(model, name, penalty=None, **keywords) for name in sources}
        rows[label] = {}
        for name, fits in simulate.replicate(
            remeasured(source), estimators, replications, progress=False
        ).items():
            errors = fits.params - fits.truth
            errors[:, 0] -= 0.67449 if "tau" in keywords else 0
            shares = (np.abs(errors) <= 1.96 * fits.bse).mean(axis=0)
            rows[label][name] = f"{shares.min():.1%} to {shares.max():.1%}"
        print(label, rows[label], file=sys.stderr)
    return pd.DataFrame(rows).T


def speed(_):
    """CPU time of the default fit at 100,000 x 20, beside the naive fit and a plainer baseline."""
    cases = {
        "least squares": (CorrectedGLM, "gaussian", {}),
        "corrected score": (CorrectedGLM, "poisson", {}),
        "conditional score": (CorrectedGLM, "binomial", {}),
        "semiparametric": (CorrectedGLM, "binomial", {"method": "semiparametric"}),
        "median": (OrthogonalQuantile, "gaussian", {}),
        "SIMEX, Gaussian": (SIMEX, "gaussian", {}),
        "SIMEX, logit": (SIMEX, "binomial", {}),
        "SIMEX, Poisson": (SIMEX, "poisson", {}),
        "SIMEX, probit": (SIMEX, PROBIT, {}),
    }
    rows = {label: _timed(*case) for label, case in wanted(cases)}
    return pd.DataFrame(rows).T.round(1)


def _timed(model, family, keywords):
    draw = design(family, 0.5, n=100_000, n_exact=19, rho=0.5)(0)
    y, exog = draw.endog, draw.observed
    ours = least_ms(lambda: model(y, exog, Known({"x1": 0.5}), family=family).fit(**keywords))
    naive, baseline = least_ms(lambda: PenalizedGLM(y, exog, family=family).fit()), np.nan
    if model is SIMEX:  # Its 400 refits of all the columns, one at a time.
        baseline = 400 * least_ms(lambda: PenalizedGLM(y, exog, family=family).fit(None))
    elif model is OrthogonalQuantile:
        baseline = least_ms(lambda: sm.QuantReg(y, sm.add_constant(exog)).fit())
    elif keywords:  # One pass over the rows' linear systems, at their smallest size.
        systems = np.eye(12) + np.random.default_rng(0).random((len(y), 12, 12)) / 12
        baseline = least_ms(lambda: np.linalg.solve(systems, systems[..., :1]))
    return {"ms": ours, "naive ms": naive, "ratio": ours / naive, "baseline ms": baseline}


def least_ms(call):
    times = []
    while len(times) < 2 or (len(times) < 9 and sum(times) < 3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return 1000 * min(times)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    study = {f.__name__: f for f in (accuracy, selection, wide, coverage, speed)}[sys.argv[1]]
    print(study(int(sys.argv[2]) if len(sys.argv) > 2 else 1000).to_string())

"""Accuracy, selection and coverage of RIV outside the Gaussian family.

Usage: python tests/studies/riv_glm.py {small,coverage,variants} [REPLICATIONS [SEED]]
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.genmod import families

from mepenal import RIV, simulate

BASE = simulate.MeasurementError(
    n=2000,
    intercept=0.3,
    x_params=[0.8],
    z_params=[-0.5, 0, 0.4, 0],
    n_instruments=2,
    rho=0.5,
    leak=[0.4, 0.3],
    u_var=0.7,
    error_dist="skewed",
)
FAMILIES = {
    "logit": replace(BASE, family="binomial"),
    "probit": replace(BASE, family=families.Binomial(families.links.Probit())),
    "Poisson": replace(BASE, family="poisson"),
    "overdispersed": replace(BASE, family="poisson", dispersion=1.0),
    "gamma": replace(BASE, family="gamma"),
}


def small(replications, seed):
    """The default and the likelihood on the designs of Xue (2020), with 200 rows."""
    rows = {}
    for name, method in [
        *((name, "moments") for name in ("L1", "L2", "P1", "P2")),
        *((name, "likelihood") for name in ("P1", "P2")),
    ]:
        estimators = {method: simulate.riv(method=method)}
        fits = simulate.replicate(name, estimators, replications, seed=seed)[method]
        errors, true = fits.params - fits.truth, fits.truth[0, 1:] != 0
        hits = (np.abs(errors) <= 1.96 * fits.bse)[:, 1:][:, true]
        complete = (fits.params[:, 1:][:, true] != 0).all(axis=1)
        scores = fits.score().drop_duplicates("metric").set_index("metric")
        rows[name, method] = {
            **scores.value[["fp", "fn", "mcc", "mse", "coverage", "failed"]].round(3),
            "mse error": scores.mc_error["mse"].round(3),
            "by term": hits.mean(axis=0).round(3),
            "none missed": complete.mean().round(3),
            "then covers": hits[complete].mean().round(3),
            "largest error": np.abs(errors).max().round(1),
        }
        print(name, method, rows[name, method], file=sys.stderr)
    return pd.DataFrame(rows).T


def covered(cases, replications, seed):
    """Tabulate the coverage of each true term, the intercept included."""
    rows = {}
    for label, (design, estimator) in cases.items():
        fits = simulate.replicate(design, {label: estimator}, replications, seed=seed)[label]
        hits = np.abs(fits.params - fits.truth) <= 1.96 * fits.bse
        true = fits.truth[0] != 0
        rows[label] = {"coverage": 100 * hits.mean(axis=0)[true].round(3), "fits": len(hits)}
        print(label, rows[label], file=sys.stderr)
    return pd.DataFrame(rows).T


def coverage(replications, seed):
    """The default with 2,000 rows and skewed measurement errors."""
    three = {"x_params": [0.8, -0.6, 0.4], "n_instruments": 5}
    designs = FAMILIES | {
        "logit, three": replace(FAMILIES["logit"], **three),
        "Poisson, three": replace(FAMILIES["Poisson"], **three),
        "logit, clusters": replace(FAMILIES["logit"], clusters=400),
        "L1": simulate.design("L1", n=2000),
    }
    cases = {label: (design, simulate.riv()) for label, design in designs.items()}
    return covered(cases, replications, seed)


def variants(replications, seed):
    """The other estimators with 2,000 rows. The counts' overdispersion is gamma, not lognormal."""

    def riv(latent=None, **settings):
        def fit(d):
            model = RIV(d.endog, d.exog, d.mismeasured, d.instruments, d.family, latent=latent)
            return model.fit(None, **settings)

        return fit

    cases = {}
    for name in "logit", "overdispersed", "gamma":
        normal = replace(FAMILIES[name], error_dist="normal")
        laplace = replace(FAMILIES[name], u_dist="laplace", u_var=0.4, x_params=[0.8, -0.6])
        cases[f"{name}, likelihood"] = normal, riv(method="likelihood")
        cases[f"{name}, Laplace"] = laplace, riv(stats.laplace)
        cases[f"{name}, refit=False"] = normal, simulate.riv(refit=False)
    cases["logit, two-step"] = FAMILIES["logit"], riv(weighting="two-step")
    return covered(cases, replications, seed)


if __name__ == "__main__":
    study = {f.__name__: f for f in (small, coverage, variants)}[sys.argv[1]]
    replications, seed = (int(text) for text in [*sys.argv[2:], *[1000, 1][len(sys.argv) - 2 :]])
    print(study(replications, seed).to_string())

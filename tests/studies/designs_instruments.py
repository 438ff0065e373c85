"""Designs with weak, many and selected instruments, for studies of coverage.

Each entry of `DESIGNS` takes a generator, and returns a model, the keywords of its fit, the true
coefficients and the name of the exposure. ``python tests/studies/designs_instruments.py RUNS
[PATTERN]`` prints the coverage of those whose names match.
"""

import re
import sys
import warnings

import numpy as np
import pandas as pd

from mepenal import RIV
from mepenal import simulate as sim


def drawn(design, **fit):
    def make(rng):
        draw = design(rng)
        blocks = draw.endog, draw.exog, draw.mismeasured, draw.instruments
        model = RIV(*blocks, draw.family, groups=draw.groups, intercept=draw.intercept)
        return model, fit, pd.Series(draw.params, draw.names), "x1"

    return make


def weak(n, count, q, clusters=None, **fit):
    design = sim.MeasurementError(
        n=n,
        x_params=[2],
        z_params=[1, 0, 0.5, 0],
        leak=[0.5],
        rho=0.5,
        error_var=4,
        n_instruments=count,
        loadings=[[np.sqrt(5 * q / n)]] * count,
        clusters=clusters,
    )
    return drawn(design, **fit)


def nonlinear(family, q, count=10, clusters=None):
    design = sim.MeasurementError(
        n=500,
        family=family,
        z_params=[0.3, 0],
        leak=[0.5],
        u_var=0.3,
        error_var=1.2,
        n_instruments=count,
        loadings=[[np.sqrt(0.003 * q)]] * count,
        clusters=clusters,
    )
    return drawn(design)


def selected(loading, slope=1, error_var=2, unequal=False, **changes):
    settings = {"n": 250, "z_params": [1, 0, 0], "n_instruments": 200, "x_params": [slope]}
    settings |= {"loadings": [[loading]] * 5, "error_var": error_var}
    design = sim.MeasurementError(**settings | changes)

    def draw(rng):
        data = design(rng)
        if unequal:
            spread = np.sqrt(0.3 + 0.7 * data.instruments[:, :1] ** 2)
            data.mismeasured[:] = data.latent + (data.mismeasured - data.latent) * spread
        return data

    return drawn(draw)


def correlated(count, strength, n=1000):
    """Errors correlated 0.99, the worst case for Wald's intervals."""

    def make(rng):
        w, (v, noise) = rng.normal(size=(n, count)), rng.normal(size=(2, n))
        x = w.sum(axis=1) * np.sqrt(strength / n) + v
        model = RIV(x + 0.99 * v + np.sqrt(1 - 0.99**2) * noise, None, x, w)
        return model, {}, pd.Series({"Intercept": 0.0, "x1": 1.0}), "x1"

    return make


def quarters(strength, rho, n=6000, cells=60):
    """Schooling by quarter and year of birth, with an instrument for each of their cells."""

    def make(rng):
        yob, qob = rng.integers(cells, size=n), rng.integers(4, size=n)
        v, noise = rng.normal(size=(2, n))
        effects = np.linspace(0, 1, cells)
        educ = effects[yob] + qob * np.sqrt((strength - 1) * 3 * cells / (1.25 * n)) + v
        error = (rho * v + np.sqrt(1 - rho**2) * noise) * np.sqrt(np.where(qob == 0, 2.5, 0.5))
        data = pd.DataFrame({"y": effects[yob] + error, "educ": educ, "yob": yob, "qob": qob})
        model = RIV.from_formula("y ~ C(yob) + [educ ~ C(qob):C(yob)]", data)
        truth = dict(zip([n for n in model.exog_names if n != "educ"], effects, strict=True))
        return model, {}, pd.Series(truth | {"educ": 0.0}), "educ"

    return make


def mixed(formula, loading, count=3, n=500, unequal=False, product=0.0, second=0.0, **rows):
    """An exposure x, which may interact with a, and a second mismeasured variable t."""

    def make(rng):
        w, v = rng.normal(size=(2, n, count))
        (a, b, u, r, e, d, noise), g = rng.normal(size=(7, n)), np.arange(n) % 40
        if "groups" in rows:
            w, noise = (0.7 * (each + each[g]) for each in (w, noise))
        spread = np.sqrt(0.2 + 0.8 * w[:, 0] ** 2) if unequal else 1.0
        x = loading * w.sum(axis=1) + 0.5 * a + u
        t = loading * (v.sum(axis=1) + 0.5 * w[:, 0]) + 0.5 * u + r
        y = 1 + 2 * x + a + product * x * a + second * t + noise * spread
        data = pd.DataFrame({"y": y, "x": x + 1.5 * e * spread, "t": t + d, "a": a, "b": b, "g": g})
        data = data.assign(wt=rng.lognormal(0, 0.7, n))
        names = {letter: [f"{letter}{j}" for j in range(count)] for letter in "wv"}
        data = data.join(pd.DataFrame(np.hstack([w, v]), columns=names["w"] + names["v"]))
        text = formula.format(**{letter: " + ".join(each) for letter, each in names.items()})
        model = RIV.from_formula(text, data, **rows)
        truth = {"Intercept": 1, "x": 2, "a": 1, "b": 0, "t": second, "x:a": product}
        return model, {}, pd.Series(truth)[model.exog_names], "x"

    return make


def crossed(count, loading, n=900, **rows):
    """Instruments and errors share effects of 30 firms and 30 years. Strata hold five firms."""

    def make(rng):
        firm, year = np.arange(n) % 30, rng.integers(30, size=n)
        own, by_firm, by_year = rng.normal(size=(3, count + 3, n))
        by_year *= "strata" not in rows
        *w, a, v, noise = 0.8 * own + 0.4 * by_firm[:, firm] + 0.4 * by_year[:, year]
        x = loading * np.sum(w, axis=0) + 0.5 * a + v
        data = pd.DataFrame({"y": 1 + 2 * x + a + 0.8 * v + 0.6 * noise, "x": x, "a": a})
        data = data.assign(firm=firm, year=year, region=firm // 5, wt=rng.uniform(1, 3, n))
        instruments = {f"w{j}": column for j, column in enumerate(w)}
        formula = f"y ~ a + [x ~ {' + '.join(instruments)}]"
        model = RIV.from_formula(formula, data.assign(**instruments), **rows)
        return model, {}, pd.Series({"Intercept": 1, "x": 2, "a": 1})[model.exog_names], "x"

    return make


SAMPLINGS = {
    "strata": {"groups": "firm", "strata": "region", "weights": "wt"},
    "two-way clusters": {"groups": ["firm", "year"]},
    "absorbed effects": {"absorb": ["firm", "year"]},
}
ONE = "y ~ a + b + [x ~ {w}]"
TWO = "y ~ a + b + [x + t ~ {w} + {v}]"
PRODUCT = "y ~ x * a + b | {w} + a + b"

DESIGNS = {
    "weak, 1 instrument": weak(200, 1, 1),
    "weak, 3 instruments": weak(200, 3, 1),
    "weak, 10 instruments": weak(500, 10, 1),
    "weak, 3 instruments, 50 clusters": weak(500, 3, 1, 50),
    "moderate, 3 instruments": weak(200, 3, 14),
    "weak, 10 instruments, 60 rows": weak(60, 10, 4),
    "weak, 10 instruments, 60 rows, no penalty": weak(60, 10, 4, penalty=None),
    "moderate, 3 instruments, 10 clusters": weak(300, 3, 14, 10),
    "weak, 30 instruments, 20 clusters": weak(600, 30, 4, 20),
    "strong, 3 instruments": weak(2000, 3, 400),
    **{f"threshold, K = {k}": correlated(k, 100 + 10 * k) for k in (1, 3, 10, 30)},
    "quarters, F = 2.6, correlation 0.3": quarters(2.6, 0.3),
    "quarters, F = 2.6, correlation 0.8": quarters(2.6, 0.8),
    "quarters, F = 1, correlation 0.8": quarters(1.0, 0.8),
    **{
        f"{name}, 10 instruments, q = {q}": nonlinear(family, q)
        for name, family in {"Poisson": "poisson", "logit": "binomial"}.items()
        for q in (1, 9)
    },
    **{f"thesis, {name}": drawn(sim.design(name)) for name in ("P1", "L1", "L2")},
    "selected, loadings 1": selected(1),
    "selected, loadings 0.5": selected(0.5),
    "selected, loadings 0.5, unequal errors": selected(0.5, unequal=True),
    "selected, loadings 0.3": selected(0.3),
    "selected, loadings 0.5, slope 3": selected(0.5, 3, 4),
    "selected, loadings 0.1, slope 3": selected(0.1, 3, 4),
    # The designs below were not used to set the rules.
    "selected, 50 clusters": selected(0.5, clusters=50),
    "selected, more instruments than rows": selected(0.7, n=150, n_instruments=300),
    "selected, two variables": selected(0, x_params=[1, -1], loadings=np.eye(2).repeat(2, axis=0)),
    "selected, Poisson": selected(0.25, 0.5, 0.5, family="poisson", z_params=[0.3, 0], u_var=0.3),
    "Poisson, 30 instruments": nonlinear("poisson", 3, 30),
    "Poisson, 3 instruments, 50 clusters": nonlinear("poisson", 9, 3, 50),
    "gamma, 3 instruments": nonlinear("gamma", 4, 3),
    "one variable, weights": mixed(ONE, 0.2, weights="wt"),
    "one variable, unequal errors": mixed(ONE, 0.2, unequal=True),
    "one variable, 25 instruments, weights": mixed(ONE, 0.15, 25, weights="wt"),
    "one variable, 25 instruments, unequal errors": mixed(ONE, 0.15, 25, unequal=True),
    "one variable, weights and clusters": mixed(ONE, 0.3, weights="wt", groups="g"),
    "two variables, weak": mixed(TWO, 0.12, second=-1),
    "two variables, moderate": mixed(TWO, 0.3, second=-1),
    "two variables, exactly identified": mixed(TWO, 0.3, 1, second=-1, unequal=True),
    "two variables, clusters": mixed(TWO, 0.3, second=-1, groups="g"),
    "two variables, 24 instruments": mixed(TWO, 0.2, 12, second=-1, unequal=True),
    "interaction, weak": mixed(PRODUCT, 0.2, product=0.5),
    "interaction, exactly identified": mixed(PRODUCT, 0.5, 1, product=0.5, unequal=True),
    "interaction, weights": mixed(PRODUCT, 0.4, product=0.5, weights="wt"),
    **{
        f"{name}, K = {count}": crossed(count, 0.12 / np.sqrt(count), **rows)
        for name, rows in SAMPLINGS.items()
        for count in (2, 12)
    },
}


def coverage(design, runs):
    """Return the exposure's coverage, median width and bias, and the others' mean coverage."""
    rows = []
    for seed in range(runs):
        model, keywords, truth, exposure = design(np.random.default_rng(seed))
        results = model.fit(**keywords)
        lower, upper = results.conf_int().loc[truth.index].T.to_numpy()
        held = ((lower <= truth) & (truth <= upper)).astype(float).mask(np.isnan(lower))
        width = (upper - lower)[truth.index.get_loc(exposure)]
        others = held.drop(exposure)[truth.drop(exposure) != 0].mean()
        rows.append([held[exposure], others, width, results.params[exposure] - truth[exposure]])
    table = pd.DataFrame(rows, columns=["exposure", "others", "width", "bias"])
    return pd.concat([table.iloc[:, :2].mean(), table.iloc[:, 2:].median()])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, design in DESIGNS.items():
        if re.search(sys.argv[2] if len(sys.argv) > 2 else "", name):
            figures = coverage(design, int(sys.argv[1]))
            print(f"{name:46}", *(f"{k} {v:.3f}" for k, v in figures.items()), flush=True)

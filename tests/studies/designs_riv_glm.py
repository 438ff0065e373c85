"""Designs for the coverage of RIV outside the Gaussian family.

Each of DESIGNS takes a generator, and returns a model, the keywords of its fit, the true
coefficients and the name of the exposure.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import interpolate, special, stats

from mepenal import RIV, simulate

B = simulate.MeasurementError(
    n=2000,
    intercept=0.3,
    x_params=[0.8],
    z_params=[-0.5, 0, 0.4, 0],
    n_instruments=2,
    rho=0.5,
    leak=[0.4, 0.3],
    u_var=0.7,
)
MEANS = {"binomial": special.expit, "probit": special.ndtr, "poisson": np.exp, "gamma": np.exp}


def simulated(design, latent=None, **keywords):
    def draw(rng):
        d = design(rng)
        blocks = d.endog, d.exog, d.mismeasured, d.instruments
        model = RIV(*blocks, d.family, groups=d.groups, latent=latent)
        return model, keywords, pd.Series(d.params, d.names), "x1"

    return draw


def weak(family, q, count=10):
    loadings = np.full((count, 1), np.sqrt(0.003 * q))
    sizes = {"u_var": 0.3, "error_var": 1.2, "n_instruments": count, "loadings": loadings}
    return simulate.MeasurementError(n=500, family=family, z_params=[0.3, 0], leak=[0.5], **sizes)


def outcome(family, eta, rng):
    mean = MEANS[family](np.asarray(eta))
    if family == "gamma":
        return rng.gamma(2, mean / 2)
    return rng.poisson(mean) if family == "poisson" else 1 * (rng.random(len(mean)) < mean)


def normals(rng, n, names):
    return pd.DataFrame(rng.normal(size=(n, len(names.split()))), columns=names.split())


def omitted_probit(rng, rho, loading=1.0, n=2000):
    d = normals(rng, n, "w v z noise")
    d["x"] = loading * d.w + d.v
    d["y"] = 1 * (d.x / 2 + rho * d.v + np.sqrt(1 - rho**2) * d.noise > 0)
    model = RIV.from_formula("y ~ z + [x ~ w]", d, "probit")
    truth = pd.Series({"Intercept": 0.0, "z": 0.0, "x": 0.5})
    return model, {"method": "control_function"}, truth, "x"


def omitted(rng, family, control, n=2000, clusters=None, weighted=False):
    """The coefficients are those given v."""
    d, rows = normals(rng, n, "w v z z2"), {}
    if clusters:
        rows["groups"] = np.arange(n) % clusters
        d = (d + normals(rng, clusters, "w v z z2").to_numpy()[rows["groups"]]) / np.sqrt(2)
    if weighted:
        rows["weights"] = rng.lognormal(0, 0.7, n)
    d["x"] = d.w + 0.3 * d.z + d.v
    d["y"] = outcome(family, d.x / 2 - 0.3 * d.z + control * d.v, rng)
    model = RIV.from_formula("y ~ z + z2 + [x ~ w]", d, family, **rows)
    truth = pd.Series({"Intercept": 0.0, "z": -0.3, "z2": 0.0, "x": 0.5})
    return model, {"method": "control_function"}, truth, "x"


def two_omitted(rng):
    d = normals(rng, 2000, "w1 w2 w3 v1 v2 z")
    d["x1"], d["x2"] = d.w1 + 0.5 * d.w3 + d.v1, d.w2 + 0.5 * d.v1 + d.v2
    d["y"] = outcome("binomial", 0.5 * d.x1 + 0.3 * d.z + 0.2 * d.x1 * d.z + d.v1 - d.v2, rng)
    model = RIV.from_formula("y ~ x1 * z + x2 | w1 + w2 + w3 + z", d, "binomial")
    truth = pd.Series({"Intercept": 0.0, "x1": 0.5, "z": 0.3, "x1:z": 0.2, "x2": 0.0})
    return model, {"method": "control_function"}, truth, "x1"


def measured(rng, family, terms, truth, n=1000, weighted=False):
    """`truth` holds the coefficient of each column, and g is a factor of three levels."""
    d = normals(rng, n, "w z z2").assign(g=rng.choice(list("abc"), n, p=[0.6, 0.3, 0.1]))
    d["x"] = d.w + 0.4 * d.z + 0.5 * (d.g == "b") + 0.8 * rng.normal(size=n)
    columns = d.assign(Intercept=1.0, **{f"g[T.{level}]": 1.0 * (d.g == level) for level in "bc"})
    eta = sum(b * columns[name.split(":")].prod(axis=1) for name, b in truth.items())
    d = d.assign(y=outcome(family, eta, rng), x=d.x + rng.exponential(size=n) - 1)
    rows = {"weights": rng.lognormal(0, 0.8, n)} if weighted else {}
    model = RIV.from_formula(f"y ~ {terms} | w + z + z2 + g", d, family, **rows)
    return model, {}, pd.Series(truth).reindex(model.exog_names, fill_value=0.0), "x"


def confounded(rng):
    """Twelve small confounders, and an exposure with no effect."""
    n, names = 2000, [f"z{j}" for j in range(1, 13)]
    chain = 0.3 ** np.abs(np.subtract.outer(range(12), range(12)))
    z = rng.multivariate_normal(np.zeros(12), chain, n)
    x = 0.2 * z.sum(axis=1) + 0.7 * rng.normal(size=n)
    first, second = x + 0.5 * rng.normal(size=(2, n))
    y = outcome("binomial", -1 + 0.07 * z.sum(axis=1), rng)
    truth = pd.Series([-1, 0, *[0.07] * 12], ["Intercept", "x1", *names])
    return RIV(y, z, first, second, "binomial"), {}, truth, "x1"


def curved(rng, family="binomial", explained=0.5, n=20_000, square=0.3, spline=False):
    """The spline has fixed knots, at which it equals the square."""
    w, z = rng.normal(size=n).round(1), rng.integers(2, size=n)
    x = np.sqrt(explained) * w + np.sqrt(1 - explained) * rng.normal(size=n)
    d = pd.DataFrame({"x": x + 0.7 * rng.normal(size=n), "w": w, "z": z})
    terms, shape = "x + I(x ** 2)", square * x**2
    truth = {"Intercept": -2.5, "z": 0.3, "x": 0.0, "I(x ** 2)": square}
    if spline:
        terms = "cr(x, knots=[-0.6, 0.6], lower_bound=-1.8, upper_bound=1.8)"
        knots = np.array([-1.8, -0.6, 0.6, 1.8])
        heights, inside = square * knots**2, x.clip(-1.8, 1.8)
        curve = interpolate.CubicSpline(knots, heights, bc_type="natural")
        shape = curve(inside) + curve(inside, 1) * (x - inside)
        truth = {"z": 0.3} | {f"{terms}[{j}]": height - 2.5 for j, height in enumerate(heights)}
    d["y"] = outcome(family, shape - 2.5 + 0.3 * z, rng)
    model = RIV.from_formula(f"y ~ {'0 + ' * spline}z + [{terms} ~ w]", d, family)
    return model, {}, pd.Series(truth), list(truth)[-1]


L1, L2, P1, P2 = (simulate.design(name) for name in ("L1", "L2", "P1", "P2"))
LOGIT, PROBIT, POISSON, GAMMA = (replace(B, family=family) for family in MEANS)
TWO = {"x_params": [0.8, -0.6], "n_instruments": 3}
PLAIN = {"Intercept": 0.2, "x": 0.7, "z": -0.4, "g[T.b]": 0.3}
PRODUCT = PLAIN | {"x:z": 0.25}
DESIGNS = {
    "L1": simulated(L1),
    "L2": simulated(L2),
    "L2, 2,000 rows": simulated(replace(L2, n=2000)),
    "L2, slope 5": simulated(replace(L2, x_params=[5])),
    "L2, probit": simulated(replace(L2, family="probit")),
    "P1": simulated(P1),
    "P2": simulated(P2),
    "B, logit": simulated(LOGIT),
    "B, Poisson, 60 rows": simulated(replace(POISSON, n=60)),
    "B, Poisson, 10 clusters": simulated(replace(POISSON, n=400, clusters=10)),
    "B, logit, 10 clusters": simulated(replace(LOGIT, n=400, clusters=10)),
    **{
        f"weak, {label}, q = {q}": simulated(weak(family, q))
        for label, family in [("Poisson", "poisson"), ("logit", "binomial")]
        for q in (1, 9)
    },
    **{
        f"omitted, probit, rho = {rho}": partial(omitted_probit, rho=rho)
        for rho in (-0.6, -0.5, -0.3, 0, 0.6)
    },
    "omitted, logit": partial(omitted, family="binomial", control=1.0),
    "omitted, Poisson": partial(omitted, family="poisson", control=0.5),
    "omitted, gamma, weights": partial(omitted, family="gamma", control=0.5, weighted=True),
    "omitted, logit, 12 clusters": partial(omitted, family="binomial", control=1.0, clusters=12),
    "omitted, logit, two variables": two_omitted,
    "omitted, probit, weak": partial(omitted_probit, rho=0.6, loading=0.1, n=500),
    "curve, square": curved,
    "curve, square, little explained": partial(curved, explained=0.05),
    "curve, spline": partial(curved, spline=True),
    "curve, spline, a fifth explained": partial(curved, spline=True, explained=0.2),
    "curve, square, 1,500 rows": partial(curved, n=1500, square=0.8),
    "curve, no effect, 1,500 rows": partial(curved, n=1500, square=0.0),
    "curve, probit, 3,000 rows": partial(curved, family="probit", n=3000, square=0.5),
    "curve, Poisson, 3,000 rows": partial(curved, family="poisson", n=3000, square=0.15),
    "curve, gamma, 3,000 rows": partial(curved, family="gamma", n=3000, square=0.15),
    "confounded, logit": confounded,
    "B, probit": simulated(replace(PROBIT, n=500, error_dist="skewed")),
    "B, gamma": simulated(replace(GAMMA, n=300)),
    "B, gamma, 15 clusters": simulated(replace(GAMMA, n=450, clusters=15)),
    "B, overdispersed": simulated(replace(POISSON, n=500, dispersion=1.0)),
    "B, logit, rare events": simulated(replace(LOGIT, intercept=-3.5)),
    "B, logit, no effect": simulated(replace(LOGIT, n=500, x_params=[0])),
    "B, logit, two variables": simulated(replace(LOGIT, n=600, **TWO)),
    "B, Poisson, two variables": simulated(replace(POISSON, n=600, **TWO)),
    "B, logit, Laplace": simulated(replace(LOGIT, n=500, u_dist="laplace"), stats.laplace),
    "L1, likelihood": simulated(L1, method="likelihood"),
    "P2, likelihood": simulated(P2, method="likelihood"),
    "weak, probit, three instruments": simulated(weak("probit", 9, 3)),
    "weak, gamma, one instrument": simulated(weak("gamma", 9, 1)),
    **{
        f"{label}, {family}": partial(
            measured, family=family, terms=terms, truth=truth, weighted=weighted
        )
        for label, terms, truth, weighted in [
            ("factor and weights", "x + z + z2 + g", PLAIN, True),
            ("interaction", "x * z + z2 + g", PRODUCT, False),
        ]
        for family in ("binomial", "poisson")
    },
}

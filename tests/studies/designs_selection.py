"""Designs that test the default intervals after selection, with leverage and with few clusters.

Each entry of DESIGNS takes a generator, and returns a model, the keywords for its `fit`, the true
coefficients by name, and the name of the exposure's coefficient. Those in CONFOUNDED have small
confounders, which selection tends to drop.
"""

from functools import cache, partial

import numpy as np
import pandas as pd
from scipy import special, stats
from statsmodels.genmod.families import Binomial, links

from mepenal import (
    RIV,
    SIMEX,
    Calibration,
    CorrectedGLM,
    ModifiedMoments,
    OrthogonalQuantile,
    PenalizedGLM,
    datasets,
    simulate,
)
from mepenal.errors import Known, Replicates, Validation

UNSELECTED = {"penalty": None}
ERROR_SD = 0.5


def chain(rng, rows, count, rho=0.0):
    """Draw the normal columns z1, z2, ..., with the correlations ``rho ** abs(i - j)``."""
    values = rng.normal(size=(rows, count))
    for j in range(1, count if rho else 0):
        values[:, j] = rho * values[:, j - 1] + np.sqrt(1 - rho**2) * values[:, j]
    return pd.DataFrame(values, columns=[f"z{j + 1}" for j in range(count)])


def mixed(rng, groups):
    """Draw a standard normal variable with half its variance between the clusters."""
    return (rng.normal(size=groups.max() + 1)[groups] + rng.normal(size=len(groups))) / np.sqrt(2)


def outcome(rng, family, eta, noise=None):
    """Draw an outcome with this predictor, from standard normal noise by its quantiles."""
    noise = rng.normal(size=len(eta)) if noise is None else noise
    share = special.ndtr(noise)
    if family == "poisson":
        return stats.poisson.ppf(share, np.exp(eta))
    if family == "gamma":
        return stats.gamma.ppf(share, 2) * np.exp(eta) / 2
    if family == "gaussian":
        return eta + noise
    return 1.0 * (eta > (special.logit(share) if family == "binomial" else noise))


def with_truth(model, keywords, known, exposure="x"):
    """Return a design's four parts; the coefficients that `known` leaves out are zero."""
    truth = pd.Series(known, dtype=float)
    assert truth.index.isin(model.exog_names).all()
    return model, keywords, truth.reindex(model.exog_names, fill_value=0.0), exposure


def build(kind, terms, data, family="gaussian", **rows):
    """Return a model of y on x and some terms. The data hold `true` and its readings x and w."""
    family = Binomial(links.Probit()) if family == "probit" else family
    formula, known = f"y ~ x + {terms}", Known(sd={"x": ERROR_SD})
    if kind == "RIV":
        return RIV.from_formula(f"y ~ [x ~ w] + {terms}", data, family, **rows)
    if kind == "PenalizedGLM":
        return PenalizedGLM.from_formula(formula, data.assign(x=data["true"]), family, **rows)
    if kind == "replicates":
        data = data.rename(columns={"x": "first"})
        model, errors = CorrectedGLM, Replicates({"x": ["first", "w"]})
    elif kind == "validation":
        data = data.assign(x=50 + 10 * data.x, checked=data["true"].where(data.index % 3 == 0))
        model, errors = Calibration, Validation({"x": "checked"})
    elif kind == "ModifiedMoments":
        model, errors = ModifiedMoments, Known(sd={"x": ERROR_SD}, dist="laplace")
    else:
        models = (CorrectedGLM, SIMEX, Calibration, OrthogonalQuantile)
        model, errors = {each.__name__: each for each in models}[kind], known
    return model.from_formula(formula, data, errors, family=family, **rows)


def readings(rng, true, kind="RIV"):
    draw = partial(rng.laplace, 0, 0.5**0.5) if kind == "ModifiedMoments" else rng.normal
    first, second = true + ERROR_SD * draw(size=(2, len(true)))
    return {"true": true, "x": first, "w": second}


def keywords_for(kind):
    """An exact exposure is protected only if it is named."""
    return {"keep": "x"} if kind == "PenalizedGLM" else {}


def confounded(rng, slope, slopes, family="gaussian", kind="RIV", clusters=0, weighted=False):
    """Twelve correlated covariates each add 0.2 to x, and have small effects of their own."""
    rows, intercept = {"binomial": (2000, -1.0), "probit": (2000, -0.6)}.get(family, (500, 0.0))
    data, slopes = chain(rng, rows, 12, 0.3), np.broadcast_to(slopes, 12)
    own, noise, sampling = *rng.normal(size=(2, rows)), {}
    if clusters:
        sampling["groups"] = groups = np.arange(rows) % clusters
        own, noise = mixed(rng, groups), mixed(rng, groups)
        data.iloc[:, :3] = data.iloc[groups, :3].to_numpy()
    if weighted:
        sampling["weights"] = rng.lognormal(0, 0.8, rows)
    true, terms = 0.2 * data.sum(axis=1).to_numpy() + 0.7 * own, list(data)
    y = outcome(rng, family, intercept + slope * true + data.to_numpy() @ slopes, noise)
    data = data.assign(y=y, **readings(rng, true, kind))
    model = build(kind, " + ".join(terms), data, family, **sampling)
    known = {"Intercept": intercept, "x": slope, **dict(zip(terms, slopes, strict=True))}
    return with_truth(model, keywords_for(kind), known)


def factors(rng, kind="RIV", family="gaussian"):
    """Three factors with uneven levels shift both x and the outcome a little."""
    rows, data, known, true, eta = 800, {}, {"x": 0.0}, 0.0, 0.0
    for name, count in {"f": 4, "g": 6, "h": 10}.items():
        shares = np.linspace(3, 1, count)
        codes = rng.choice(count, rows, p=shares / shares.sum())
        levels = np.linspace(0, 1, count)
        data[name], true, eta = codes, true + 1.5 * levels[codes], eta + 0.2 * levels[codes]
        known |= {f"C({name})[T.{j}]": 0.2 * levels[j] for j in range(1, count)}
    true = true + 0.7 * rng.normal(size=rows)
    data = pd.DataFrame(data | readings(rng, true)).assign(y=outcome(rng, family, eta))
    return with_truth(build(kind, "C(f) + C(g) + C(h)", data, family), keywords_for(kind), known)


def interactions(rng, kind="RIV"):
    """Small products, one of them with x. All the variables have a mean of zero."""
    data = chain(rng, 600, 3, 0.3)
    true = (0.4 * data.z1 + 0.3 * data.z2 + rng.normal(size=600)).to_numpy()
    eta = 0.3 * true + 0.4 * data.z1 + 0.1 * data.z2 + 0.08 * data.z1 * (true + data.z2)
    data = data.assign(y=outcome(rng, "gaussian", eta), **readings(rng, true))
    if kind == "RIV":
        model = RIV.from_formula("y ~ [x + x:z1 ~ w + w:z1] + (z1 + z2 + z3)**2", data)
    else:
        model = build(kind, "x:z1 + (z1 + z2 + z3)**2", data)
    return with_truth(model, {}, {"x": 0.3, "z1": 0.4, "z2": 0.1, "x:z1": 0.08, "z1:z2": 0.08})


def several(rng, kind="RIV", family="gaussian"):
    """A null exposure beside two mismeasured confounders with small effects, and a null one."""
    rows = 600 if family == "gaussian" else 1500
    data = chain(rng, rows, 4)
    true = (
        0.7 * rng.normal(size=(rows, 4))
        + (0.6 * rng.normal(size=rows) + 0.3 * data.z1).values[:, None]
    )
    y = outcome(rng, family, true @ [0, 0.15, 0.1, 0] + 0.3 * data.z1)
    first, second = true + ERROR_SD * rng.normal(size=(2, rows, 4))
    if kind == "RIV":
        model = RIV(y, data, first, second, family)
    else:
        names = [f"x{j + 1}" for j in range(4)]
        data[names] = first
        model = CorrectedGLM(y, data, Known(sd=dict.fromkeys(names, ERROR_SD)), family=family)
    return with_truth(model, {}, {"x2": 0.15, "x3": 0.1, "z1": 0.3}, "x1")


def many_small(rng, kind="RIV"):
    """Sixty effects that fall off smoothly, in x as in the outcome."""
    data, slopes = chain(rng, 400, 60), 0.4 / np.arange(1, 61)
    true, terms = data.to_numpy() @ (0.5 * np.sqrt(slopes / 2)) + rng.normal(size=400), list(data)
    y = outcome(rng, "gaussian", data.to_numpy() @ slopes)
    model = build(kind, " + ".join(terms), data.assign(y=y, **readings(rng, true)))
    return with_truth(model, keywords_for(kind), dict(zip(terms, slopes, strict=True)))


def wide(rng, kind="RIV", family="gaussian"):
    """Among 600 columns, three drive x and have small effects, and two have large ones."""
    data, known = chain(rng, 400, 600), {"z1": 0.15, "z2": 0.15, "z3": 0.15, "z4": 1, "z5": -1}
    true = 0.6 * data.iloc[:, :3].sum(axis=1).to_numpy() + rng.normal(size=400)
    y = outcome(rng, family, data[list(known)].to_numpy() @ list(known.values()))
    found = readings(rng, true)
    if kind == "RIV":
        model = RIV(y, data, pd.Series(found["x"], name="x"), found["w"], family)
    elif kind == "PenalizedGLM":
        model = PenalizedGLM(y, data.assign(x=true), family)
    else:
        model = CorrectedGLM(y, data.assign(x=found["x"]), Known(sd={"x": ERROR_SD}))
    return with_truth(model, keywords_for(kind), known)


def panel(rng, kind="RIV"):
    """Forty units, whose effects confound x, are also the clusters."""
    unit, data = np.arange(240) // 6, chain(rng, 240, 3)
    effects = np.append(0, rng.normal(0, 0.3, 39))
    true = 2 * effects[unit] + 0.3 * data.z1.to_numpy() + rng.normal(size=240)
    y = outcome(rng, "gaussian", effects[unit] + 0.1 * data.z1)
    data = data.assign(y=y, unit=unit, **readings(rng, true))
    model = build(kind, "z1 + z2 + z3 + C(unit)", data, groups="unit")
    known = {f"C(unit)[T.{j}]": effects[j] for j in range(1, 40)}
    return with_truth(model, keywords_for(kind), known | {"z1": 0.1})


def cohorts(rng):
    """The cohorts have small effects, and the instrument acts differently in each."""
    cohort, w, u, e = (
        rng.integers(0, 5, 2000),
        rng.integers(0, 2, 2000),
        *rng.normal(size=(2, 2000)),
    )
    x = 0.3 * cohort + (0.8 + 0.1 * cohort) * w + u
    data = {"y": 0.04 * cohort + 0.6 * u + 0.8 * e, "x": x, "w": w, "cohort": cohort}
    model = RIV.from_formula("y ~ C(cohort) + [x ~ w:C(cohort)]", pd.DataFrame(data))
    return with_truth(model, {}, {f"C(cohort)[T.{j}]": 0.04 * j for j in range(1, 5)})


@cache
def diabetes_columns():
    names = ["bmi", "age", "waist", "hip", "chol", "hdl", "stab_glu", "glyhb", "sbp", "dbp"]
    data = datasets.load_diabetes()[names].dropna().reset_index(drop=True)
    return (data - data.mean()) / data.std()


def diabetes(rng, kind="RIV", family="gaussian"):
    """Real covariates, skewed and correlated. The exposure is the body mass index, and is null."""
    data = diabetes_columns()
    true, data = data.bmi.to_numpy(), data.drop(columns=["bmi", "hip"])
    known = {"age": 0.3, "waist": 0.15, "hdl": -0.1, "stab_glu": 0.1, "sbp": 0.1}
    y = outcome(rng, family, data[list(known)].to_numpy() @ list(known.values()))
    model = build(kind, " + ".join(data), data.assign(y=y, **readings(rng, true)), family)
    return with_truth(model, keywords_for(kind), known)


def thesis(rng, name, true_x=False, **changes):
    """A design of Xue (2020): by RIV with selection, or on the true x with none."""
    draw = simulate.design(name, **changes)(rng)
    if true_x:
        model = PenalizedGLM(draw.endog, draw.error_free, draw.family)
    else:
        model = RIV(draw.endog, draw.exog, draw.mismeasured, draw.instruments, draw.family)
    return model, UNSELECTED if true_x else {}, pd.Series(draw.params, model.exog_names), "x1"


def plain(y, *columns, family="gaussian", known=None, **rows):
    model = PenalizedGLM(y, np.column_stack(columns), family, **rows)
    return with_truth(model, UNSELECTED, known or {}, "x1")


def instrumented(y, exact, x, w, known=None, **rows):
    return with_truth(RIV(y, exact, x, w, **rows), UNSELECTED, known or {}, "x1")


def lognormal(rng, rows, uneven):
    columns = rng.lognormal(size=(rows, 3))
    return plain(rng.normal(0, columns[:, 0] if uneven else np.ones(rows)), columns)


def rare_dummy(rng, count, sd):
    dummy = np.arange(30) < count
    return plain(rng.normal(0, np.where(dummy, sd, 1)), dummy, rng.normal(size=30))


def uneven_variance(rng, rows, count):
    columns = rng.normal(size=(rows, count))
    return plain(rng.normal(0, np.sqrt((1 + columns[:, 0] ** 2) / 2)), columns)


def pairs(rng, clustered=False, iv=False):
    """Thirty fixed effects of two rows each."""
    unit, (w, v, e) = np.arange(60) // 2, rng.normal(size=(3, 60))
    effects = np.eye(30)[unit, 1:]
    if iv:
        return instrumented(0.6 * v + 0.8 * e, effects, 1.5 * w + v, w)
    return plain(e, w, effects, groups=unit if clustered else None)


def heavy_weights(rng):
    y, first, second, logs = rng.normal(size=(4, 100))
    return plain(y, first, second, weights=np.exp(1.5 * logs))


def small_logit(rng):
    columns = rng.normal(size=(60, 3))
    y = outcome(rng, "binomial", columns[:, 0])
    return plain(y, columns, family="binomial", known={"x1": 1})


def skewed_instrument(rng):
    w, (z, v, e) = rng.lognormal(size=50), rng.normal(size=(3, 50))
    return instrumented(np.sqrt(w) * (0.6 * v + 0.8 * e), z, w + z / 2 + v, w)


def clustered(rng, sizes, x="mixed", sd=1.0, jitter=0.0):
    """`x` is "mixed", "constant" within the clusters, or the number of them that are treated."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    spread = 1.0
    if x == "mixed":
        x = mixed(rng, groups)
    elif x == "constant":
        x = rng.normal(size=len(sizes))[groups]
    else:
        spread = np.where(groups < x, sd, 1.0)
        x = (groups < x) + jitter * rng.normal(size=len(sizes))[groups]
    return plain(spread * mixed(rng, groups), x, rng.normal(size=len(x)), groups=groups)


def ten_clusters(rng, kind):
    groups = np.arange(300) // 30
    (x, v, e), z = (mixed(rng, groups) for _ in range(3)), rng.normal(size=300)
    if kind == "2SLS":
        return instrumented(0.6 * v + 0.8 * e, z, x + 0.7 * v, x, groups=groups)
    if kind == "binomial":
        y, known = outcome(rng, kind, 0.5 * x, e), {"x1": 0.5}
    else:
        y = rng.poisson(np.exp(1 + x / 2) * rng.gamma(2, 0.5, 10)[groups])
        known = {"Intercept": 1, "x1": 0.5}
    return plain(y, x, z, family=kind, known=known, groups=groups)


_NULL = partial(confounded, slope=0, slopes=0.06)
_LOGIT = partial(confounded, slope=0, slopes=0.07, family="binomial")
_LOG = partial(confounded, slope=0, slopes=0.05)
_KINDS = ("PenalizedGLM", "CorrectedGLM", "SIMEX", "Calibration", "ModifiedMoments")
_THREE = ("RIV", "PenalizedGLM", "CorrectedGLM")

CONFOUNDED = {
    "confounded, null": _NULL,
    "confounded, null, logit": _LOGIT,
    **{f"confounded by {b}": partial(confounded, slope=0.3, slopes=b) for b in (0.02, 0.04, 0.1)},
    "confounded by two": partial(confounded, slope=0.15, slopes=[0.4, 0.4, *[0] * 10]),
    "confounded, probit": partial(confounded, slope=0, slopes=0.04, family="probit"),
    **{f"confounded, {family}": partial(_LOG, family=family) for family in ("poisson", "gamma")},
    **{
        f"confounded, {kind}": partial(_NULL, kind=kind)
        for kind in (*_KINDS, "OrthogonalQuantile", "replicates", "validation")
    },
    **{f"confounded, logit, {kind}": partial(_LOGIT, kind=kind) for kind in _KINDS[:4]},
    **{
        f"confounded, {family}, {kind}": partial(_LOG, family=family, kind=kind)
        for family in ("poisson", "gamma")
        for kind in _KINDS[:2]
    },
    **{
        f"confounded, 25 clusters, {kind}": partial(_NULL, kind=kind, clusters=25)
        for kind in (*_THREE, "SIMEX", "validation")
    },
    "confounded, 25 clusters, logit": partial(_LOGIT, clusters=25),
    **{f"confounded, weights, {kind}": partial(_NULL, kind=kind, weighted=True) for kind in _THREE},
    **{f"factors, {kind}": partial(factors, kind=kind) for kind in _THREE},
    "factors, poisson": partial(factors, family="poisson"),
    **{f"many small effects, {kind}": partial(many_small, kind=kind) for kind in _THREE},
    **{f"several mismeasured, {kind}": partial(several, kind=kind) for kind in _THREE[::2]},
    "several mismeasured, logit": partial(several, family="binomial"),
    **{f"wide, {kind}": partial(wide, kind=kind) for kind in _THREE},
    "wide, logit": partial(wide, kind="PenalizedGLM", family="binomial"),
    **{f"panel, {kind}": partial(panel, kind=kind) for kind in _THREE},
    "cohorts within the instrument": cohorts,
    **{f"diabetes, {kind}": partial(diabetes, kind=kind) for kind in _THREE},
    "diabetes, logit": partial(diabetes, family="binomial"),
}

DESIGNS = {
    **CONFOUNDED,
    **{name: partial(thesis, name=name) for name in ("G1", "G2", "leak-active", "L1", "L2")},
    **{f"interactions, {kind}": partial(interactions, kind=kind) for kind in _THREE},
    "30 rows, lognormal": partial(lognormal, rows=30, uneven=False),
    "30 rows, lognormal, uneven errors": partial(lognormal, rows=30, uneven=True),
    "200 rows, lognormal, uneven errors": partial(lognormal, rows=200, uneven=True),
    "dummy on 3 rows": partial(rare_dummy, count=3, sd=2),
    "dummy on 1 row": partial(rare_dummy, count=1, sd=1),
    "30 effects of two rows": pairs,
    "60 rows, 29 columns": partial(uneven_variance, rows=60, count=29),
    "2,000 rows, 3 columns": partial(uneven_variance, rows=2000, count=3),
    "heavy weights": heavy_weights,
    **{f"{name}, true x": partial(thesis, name=name, true_x=True) for name in ("P1", "P2")},
    **{
        f"{name}, true x, overdispersed": partial(thesis, name=name, true_x=True, dispersion=0.5)
        for name in ("P1", "P2")
    },
    "60 rows, logit": small_logit,
    "2SLS, lognormal instrument": skewed_instrument,
    "2SLS, 30 effects of two rows": partial(pairs, iv=True),
    "6 clusters": partial(clustered, sizes=[20] * 6, x="constant"),
    "one large cluster": partial(clustered, sizes=[290] + [10] * 29),
    "one large cluster, constant x": partial(clustered, sizes=[290] + [10] * 29, x="constant"),
    "3 treated clusters": partial(clustered, sizes=[10] * 20, x=3, sd=2),
    "4 treated clusters, one large": partial(clustered, sizes=[60] + [10] * 19, x=4, sd=2),
    "2 treated clusters": partial(clustered, sizes=[10] * 20, x=2),
    "1 treated cluster": partial(clustered, sizes=[10] * 20, x=1),
    "1 treated cluster, jittered": partial(clustered, sizes=[10] * 20, x=1, jitter=0.05),
    "30 clusters, nested effects": partial(pairs, clustered=True),
    "200 clusters": partial(clustered, sizes=[5] * 200),
    **{
        f"10 clusters, {kind}": partial(ten_clusters, kind=kind)
        for kind in ("binomial", "poisson", "2SLS")
    },
}

"""Accuracy, selection, coverage and speed of Calibration, ModifiedMoments and LocalPolynomial.

Usage: python tests/studies/calibration.py STUDY [REPLICATIONS [TEXT IN THE LABELS]]
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import statsmodels.api as sm
from known_error import PROBIT, design, estimator, least_ms, remeasured, wanted
from scipy import stats

from mepenal import Calibration, LocalPolynomial, ModifiedMoments, PenalizedGLM, simulate
from mepenal.errors import Berkson, Known
from mepenal.simulate import song

LAPLACE, SKEWED = {"error_dist": "laplace"}, {"u_dist": "skewed"}
CURVES = {"sine": lambda x: np.sin(2 * x), "logistic": lambda x: 2 / (1 + np.exp(-2 * x))}


def berkson(draw, dist="normal"):
    errors = Berkson({"x1": draw.error_var[0]}, dist=dist)
    return Calibration(draw.endog, draw.observed, errors, family=draw.family).fit(penalty=None)


def calibration(*arguments, **keywords):
    return estimator(Calibration, *arguments, penalty=None, **keywords)


def moments(*arguments, **keywords):
    """Make the estimator for Laplace error; the keywords go to the constructor."""
    return estimator(partial(ModifiedMoments, **keywords), *arguments, dist="laplace", penalty=None)


def third_order(params, y, X):
    """The moments of least squares, and two that tell a skewed x from its error."""
    return (y - X @ params)[:, None] * np.column_stack([X, X[:, 1] ** 2, X[:, 1] ** 3])


def cases(**size):
    """Each estimator, with a design in which it should be consistent."""

    def d(family, slope, **changes):
        return design(family, slope, **size | changes)

    laplace = {"dist": "laplace"}
    normal_x = stats.norm()
    return {
        "gaussian, skewed x": (d("gaussian", 1, **SKEWED), calibration()),
        "logit 1": (d("binomial", 1), calibration()),
        "logit 2": (d("binomial", 2), calibration()),
        "logit 2, skewed x": (d("binomial", 2, **SKEWED), calibration()),
        "logit 2, skewed x, kernel": (d("binomial", 2, **SKEWED), calibration(method="kernel")),
        "logit 2, Laplace": (d("binomial", 2, **LAPLACE), calibration(**laplace)),
        "logit 2, Berkson": (d("binomial", 2, berkson=True), berkson),
        "probit 1": (d(PROBIT, 1), calibration()),
        "Poisson 1": (d("poisson", 1), calibration()),
        "Poisson 0.5, skewed x": (d("poisson", 0.5, **SKEWED), calibration()),
        "Poisson 1, Laplace": (d("poisson", 1, **LAPLACE), calibration(**laplace)),
        "Poisson 1, known density": (
            d("poisson", 1, **LAPLACE),
            calibration(density=normal_x, **laplace),
        ),
        "Poisson 0.5, Laplace Berkson": (
            d("poisson", 0.5, berkson=True, **LAPLACE),
            partial(berkson, **laplace),
        ),
        "gamma 1": (d("gamma", 1), calibration()),
        "moments, logit 1, skewed x": (d("binomial", 1, **LAPLACE, **SKEWED), moments()),
        "moments, Poisson 0.4": (d("poisson", 0.4, **LAPLACE), moments()),
        "moments, joint error": (
            d("gaussian", 1, **LAPLACE, **SKEWED),
            moments(moments=third_order, estimate_error=True),
        ),
    }


def accuracy(_):
    """At n = 100,000 and a reliability of 0.5: the worst coefficient of each fit."""
    half, rows = {"n": 100_000, "error_var": 1.0}, {}
    plugged = calibration(method="linear", integrate=False)
    extra = {
        "logit 3": (design("binomial", 3, **half), calibration()),
        "logit 2, validation": (design("binomial", 2, **half), calibration("validation")),
        **{
            f"{family} {slope}, plugged in": (design(family, slope, **half), plugged)
            for family, slope in [("binomial", 1), ("binomial", 2), ("poisson", 1)]
        },
    }
    for label, (source, fit) in (cases(**half) | extra).items():
        draw = source(0)
        results = fit(draw)
        naive = PenalizedGLM(draw.endog, draw.observed, family=draw.family).fit(penalty=None)
        error, bias = (abs(f.params.to_numpy() - draw.params) for f in (results, naive))
        rows[label] = {
            "slope": results.params["x1"],
            "errors off": (error / results.bse).max(),
            "naive errors off": (bias / naive.bse).max(),
            "slope bias left": error[1] / bias[1],
        }
    return pd.DataFrame(rows).T.round(3)


def coverage(replications):
    """At n = 2,000 and a reliability of 2/3, with the error's size given or estimated."""
    runs = cases()
    kernel = partial(calibration, method="kernel")
    runs["logit 1, kernel"] = design("binomial"), kernel()
    runs["gaussian, skewed x, kernel"] = design("gaussian", **SKEWED), kernel()
    runs["Poisson 0.5, skewed x, kernel"] = design("poisson", 0.5, **SKEWED), kernel()
    runs["Poisson 1, Laplace, kernel"] = design("poisson", **LAPLACE), kernel(dist="laplace")
    skewed = remeasured(design("binomial", **SKEWED))
    runs["logit, skewed x, replicates, kernel"] = skewed, kernel("replicates")
    for source in "replicates", "validation":
        for family, slope in ("gaussian", 1), ("binomial", 1), ("poisson", 0.7):
            runs[f"{family}, {source}"] = remeasured(design(family, slope)), calibration(source)
        runs[f"moments, logit, {source}"] = (
            remeasured(design("binomial", **LAPLACE)),
            moments(source),
        )
    laplace = remeasured(design("poisson", 0.7, **LAPLACE))
    runs["poisson, Laplace replicates"] = laplace, calibration("replicates", "laplace")
    runs["logit, skewed x, replicates"] = skewed, calibration("replicates")
    runs["logit, reliability"] = design("binomial"), calibration("reliability")
    runs["logit, 100 clusters"] = design("binomial", clusters=100), calibration()
    scores = [
        simulate.run({label: source}, {"": fit}, replications, terms=["x1"], progress=False)
        for label, (source, fit) in wanted(runs)
    ]
    return simulate.table(
        pd.concat(scores), "coverage", "coverage:x1", "bias:x1", "sd:x1", "se:x1", "failed"
    )


def selection(replications):
    """On G1 and L1 at n = 1,000, with the error's variance given and no instrument."""
    designs = {name: simulate.design(name, n=1000) for name in ("G1", "L1")}
    scores = simulate.run(
        designs, {"default": estimator(Calibration)}, replications, progress=False
    )
    return simulate.table(scores, "fp", "fn", "mcc", "coverage", "failed")


def tables(replications):
    """The ratio of our MSE to the published one, and of the default's to the best kernel's."""

    def mse(n, var, estimators, count):
        source = {"": simulate.design("song", n=n, error_var=var)}
        scores = simulate.run(source, estimators, count, terms=["x1"], progress=False)
        return scores.query("metric == 'mse' and term == 'x1'").set_index("estimator").value

    rows = {}
    recipes = {"GL": song.guo_li, "Cal": song.calibrated, "HT": song.hong_tamer}
    for (var, n), published in song.TABLE_1.items():
        ours = mse(n, var, recipes, 2 * replications)
        rows[f"n={n} s2={var}"] = {name: ours[name] / cell[0] for name, cell in published.items()}
    for (n, b), published in song.TABLE_2.items():
        kernels = {f"a={a}": song.kernel(a) for a in published}
        ours = mse(n, 2 * b**2, kernels, replications)
        rows[f"n={n} b={b}"] = {f"a={a}": ours[f"a={a}"] / cell[0] for a, cell in published.items()}
        if n >= 200 and b >= 0.5:
            default = mse(n, 2 * b**2, {"": song.default}, replications // 3).iloc[0]
            rows[f"n={n} b={b}"]["default / best"] = default / min(published.values())[0]
    return pd.DataFrame(rows).T.round(2)


def curves(replications):
    """LocalPolynomial at a reliability of 0.8: pointwise coverage, and the mean squared error."""
    grid, rows = np.linspace(-1.5, 1.5, 13), {}

    def fit(draw, naive=False, **keywords):
        errors = Known({"x1": 0.25}, dist="laplace")
        results = LocalPolynomial(draw.endog, draw.observed, errors, grid=grid).fit(**keywords)
        return results.naive() if naive else results

    for name, curve in CURVES.items():
        for n in 500, 2000:

            def source(rng, curve=curve, n=n):
                x = rng.normal(size=(n, 1))
                y = curve(x[:, 0]) + rng.normal(0, 0.5, n)
                labels = [f"x1={point:g}" for point in grid]
                return simulate.Draw(
                    y,
                    curve(grid),
                    mismeasured=rng.laplace(x, 0.125**0.5),
                    intercept=False,
                    labels=labels,
                )

            rows[f"{name}, n={n}"] = source
    estimators = {
        "default": fit,
        "degree 1": partial(fit, degree=1),
        "naive": partial(fit, naive=True),
    }
    return simulate.table(
        simulate.run(rows, estimators, replications, progress=False), "mse", "coverage", "failed"
    )


def robust_ols(y, exog):
    return sm.OLS(y, sm.add_constant(exog)).fit(cov_type="HC0").bse


def local_fits(y, x):
    """Uncorrected local quadratics at 25 points, with a given bandwidth and no standard errors."""
    gaps = (x - knot for knot in np.linspace(-2, 2, 25))
    return [np.polyfit(gap, y, 2, w=np.exp(-(gap**2)))[-1] for gap in gaps]


def speed(_):
    """CPU milliseconds of the default fit at 100,000 x 20, beside the naive penalised fit."""

    def timed(model, *arguments, **keywords):
        return least_ms(lambda: model(*arguments, **keywords).fit())

    rows = {}
    settings = [
        (1, "normal", "normal"),
        (3, "normal", "normal"),
        (1, "normal", "skewed"),
        (1, "laplace", "normal"),
    ]
    for family, (k, dist, shape) in product(("gaussian", "binomial", "poisson"), settings):
        draw = simulate.MeasurementError(
            n=100_000,
            family=family,
            x_params=[0.3] * k,
            z_params=[0.3] * 3,
            n_exact=20 - k,
            rho=0.5,
            loadings=0,
            error_var=0.5,
            error_dist=dist,
            u_dist=shape,
        )(0)
        y, exog = draw.endog, draw.observed
        errors = Known({f"x{j + 1}": 0.5 for j in range(k)}, dist=dist)
        row = rows[family, k, dist, shape] = {"naive": timed(PenalizedGLM, y, exog, family=family)}
        for model in [Calibration] + [ModifiedMoments] * (dist == "laplace"):
            row[model.__name__] = timed(model, y, exog, errors, family=family)
        if (family, dist) == ("gaussian", "laplace"):
            row["LocalPolynomial"] = timed(LocalPolynomial, y, exog[:, 0], errors)
            row["local fits"] = least_ms(partial(local_fits, y, exog[:, 0]))
        if family == "gaussian":
            row["OLS"] = least_ms(partial(robust_ols, y, exog))
    return pd.DataFrame(rows).T.round()


if __name__ == "__main__":
    studies = {f.__name__: f for f in (accuracy, coverage, selection, tables, curves, speed)}
    print(studies[sys.argv[1]](int(sys.argv[2]) if len(sys.argv) > 2 else 500).to_string())

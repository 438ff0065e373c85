"""Designs for Cox models, for studies of coverage.

Each entry of `DESIGNS` takes a generator, and returns a model, the keywords of its fit, the true
coefficients and the name of the exposure. ``python tests/studies/designs_cox.py RUNS [PATTERN]``
prints figures for those whose names match.
"""

import re
import sys
import warnings
from itertools import product

import numpy as np
import pandas as pd

from mepenal import RIV, SIMEX, Calibration, CorrectedGLM, PenalizedGLM, errors
from mepenal import simulate as sim
from mepenal.exceptions import EstimationError

KNOWN = errors.Known(var={"x1": 2 / 3})
MODELS = {"RIV": RIV, "CorrectedGLM": CorrectedGLM, "Calibration": Calibration, "SIMEX": SIMEX}


def cohort(rng, n, events, slope, skewed=False, slopes=(0.5,), width=1, strata=1):
    """The reliability is 0.6, and the instrument is the true value plus a standard normal."""
    z = rng.standard_normal((n, width))
    u = (rng.gamma(2, size=n) - 2) / np.sqrt(2) if skewed else rng.standard_normal(n)
    site = rng.integers(strata, size=n)
    x = 0.4 * z[:, 0] + np.sqrt(0.84) * u + 0.5 * (site % 3)
    time = rng.exponential(np.exp(-slope * x - z[:, : len(slopes)] @ slopes) / 2 ** (site % 3))
    end = rng.uniform(0.5, 1, n)
    time /= np.quantile(time / end, events)
    data = pd.DataFrame(z, columns=[f"z{j + 1}" for j in range(width)])
    truth = pd.Series([slope, *slopes, *[0.0] * (width - len(slopes))], ["x1", *data])
    first, second = rng.normal(x, np.sqrt(2 / 3), (2, n))
    data = data.assign(x1=first, again=second, w1=rng.normal(x), true_x1=x, site=site)
    return data.assign(time=np.minimum(time, end), event=time <= end), truth


def build(kind, data, truth, known=KNOWN, outcome="time", more="", **rows):
    formula = f"Surv({outcome}, event) ~ {' + '.join(truth.index)}{more}"
    if kind is RIV:
        return RIV.from_formula(formula.replace("x1", "[x1 ~ w1]"), data, "cox", **rows)
    if kind is PenalizedGLM:
        return kind.from_formula(formula, data, "cox", **rows)
    return kind.from_formula(formula, data, known, family="cox", **rows)


def plain(kind, *shape):
    def make(rng):
        data, truth = cohort(rng, *shape)
        return build(kind, data, truth), {"penalty": None}, truth, "x1"

    return make


def selection(kind):
    def make(rng):
        data, truth = cohort(rng, 2000, 0.7, 1, slopes=(0.5, -0.4, 0.3), width=19)
        # Two null terms predict the true value, so an uncorrected fit needs them.
        for name in ("z4", "z5"):
            data[name] = 0.5 * data.true_x1 + np.sqrt(0.75) * data[name]
        return build(kind, data, truth), {}, truth, "x1"

    return make


def survey(kind, late=False):
    """Strata, weights, ties and perhaps delayed entry; a fifth of the rows are read twice."""

    def make(rng):
        data, truth = cohort(rng, 2000, 0.7, 0.7, strata=3)
        data = data.assign(weight=rng.uniform(0.5, 2, 2000), again=data.again[:400], entry=0.0)
        if late:
            entry = np.floor(rng.uniform(0, 0.3, 2000) * 40) / 40
            data = data.assign(entry=entry, time=np.ceil(data.time * 40) / 40).query("time > entry")
        twice = errors.Replicates({"x1": ["x1", "again"]})
        model = build(kind, data, truth, twice, "entry, time", " + strata(site)", weights="weight")
        return model, {"penalty": None}, truth, "x1"

    return make


def yearly(kind, skewed):
    """Everyone is seen at ten visits, which alone date the events."""

    def make(rng):
        data, truth = cohort(rng, 2000, 0.7, 1, skewed)
        return (
            build(kind, data.assign(time=np.ceil(10 * data.time)), truth),
            {"penalty": None},
            truth,
            "x1",
        )

    return make


def few_clusters(rng):
    draw = sim.design("cox", n=600, error_var=0, clusters=12)(rng)
    model = PenalizedGLM(draw.endog, draw.observed, "cox", groups=draw.groups)
    return model, {"penalty": None}, pd.Series(draw.params, model.exog_names), "x1"


def rare_dummy(rng):
    data, truth = cohort(rng, 300, 0.8, 0.0)
    model = build(PenalizedGLM, data.assign(x1=1.0 * (data.index < 8)), truth)
    return model, {"penalty": None}, truth, "x1"


DESIGNS = {
    f"cox {name}, {n} rows, {events:.0%} events, slope {slope}, {law}": plain(
        kind, n, events, slope, law == "skewed"
    )
    for (name, kind), n, events, slope, law in product(
        MODELS.items(), (5000, 500), (0.1, 0.7), (0.4, 1), ("normal", "skewed")
    )
}
DESIGNS |= {f"cox {name}, selection": selection(kind) for name, kind in MODELS.items()}
DESIGNS |= {f"cox {name}, strata and weights": survey(kind) for name, kind in MODELS.items()}
DESIGNS |= {f"cox {k.__name__}, delayed entry": survey(k, True) for k in (RIV, CorrectedGLM)}
DESIGNS |= {
    f"cox {name}, ten distinct times, {law}": yearly(kind, law == "skewed")
    for (name, kind), law in product(MODELS.items(), ("normal", "skewed"))
}
DESIGNS |= {"cox exact, 12 clusters": few_clusters, "cox exact, rare dummy": rare_dummy}


def figures(make, rng):
    """Return the estimate less the truth, whether it is covered, whether it warned, and the MCC."""
    model, keywords, truth, name = make(rng)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit = model.fit(**keywords)
        except EstimationError:
            return [np.nan] * 5
    lower, upper = fit.conf_int().loc[name]
    found, real = 1.0 * (fit.params[truth.index] != 0), 1.0 * (truth != 0)
    mcc = found.corr(real) if found.std() and real.std() else 1.0 * found.equals(real)
    error = (fit.params[name] - truth[name]) / (truth[name] or 1)
    return [error, lower <= truth[name] <= upper, bool(caught), mcc, 0 if caught else abs(error)]


if __name__ == "__main__":
    print(f"{'':58} bias%   sd% cover warned failed   mcc  worst unwarned%")
    for name in filter(re.compile(sys.argv[2] if sys.argv[2:] else "").search, DESIGNS):
        streams = np.random.default_rng(0).spawn(int(sys.argv[1]))
        table = 100 * np.array([figures(DESIGNS[name], rng) for rng in streams], dtype=float)
        bias, covered, warned, mcc, _ = np.nanmean(table, axis=0)
        spread, failed = np.nanstd(table[:, 0]), 100 * np.isnan(table[:, 0]).mean()
        cells = (bias, spread, covered, warned, failed, mcc, np.nanmax(table[:, 4]))
        print(f"{name:58}", *(f"{cell:5.1f}" for cell in cells), flush=True)

"""Time every model, family, penalty, criterion, awkward input and results method.

    python tests/benchmarks/sweep.py [--size small|large] [--threads] [PATTERN ...]

Each case is timed beside a baseline that does the plainest version of the same work, and again
with ten times the rows. The last two columns should stay near 10, or below. Times are CPU time on
one thread or, with --threads, wall time under the machine's own settings.
"""

import argparse
import io
import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import matplotlib.figure
import numpy as np
import patsy
import statsmodels.api as sm
from timing import best_seconds, single_thread_environment

import mepenal
from mepenal import RIV, PenalizedGLM, errors, simulate

SIZES = {"small": (300, 8), "large": (10_000, 30)}
FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "logit": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
PENALTIES = (
    *("mcp", "lasso", "adaptive_lasso", "elastic_net", "ridge", "bridge"),
    *("dantzig", "sequential_lasso"),
)
CRITERIA = ("aic", "ebic", "gcv", "cp", "ric", "mbic", "cv")
KNOWN = errors.Known(var={"x1": 0.3})
LAPLACE = errors.Known(var={"x1": 0.3}, dist="laplace")
DRAWS = 100


class Data:
    """One simulated data set, as arrays and as a frame with a few awkward columns."""

    def __init__(self, n, k, family="gaussian", **changes):
        settings = {"rho": 0.5, "u_var": 0.5, "error_var": 0.3, "positions": (1, 3)} | changes
        self.family = FAMILIES.get(family, family)
        self.draw = draw = simulate.MeasurementError(
            n=n,
            family=self.family,
            x_params=(0.4,),
            z_params=(0.4, 0, -0.3),
            n_exact=k,
            n_instruments=2,
            **settings,
        )(rng=0)
        rng = np.random.default_rng(1)
        self.frame = draw.frame().assign(
            level=rng.integers(k * k // 3, size=n),
            weight=rng.uniform(0.5, 2, n),
            cluster=np.arange(n) // 10,
            first=draw.latent[:, 0] + rng.normal(0, 0.7, n),
            second=draw.latent[:, 0] + rng.normal(0, 0.7, n),
            validated=np.where(rng.random(n) < 0.3, draw.latent[:, 0], np.nan),
            period=np.arange(n) % 30,
            stratum=np.arange(n) // 100,
            unit=np.arange(n) // 5,
        )
        frame, true_level = self.frame, (rng.random(n) < 0.4).astype(float)
        for name in "first", "second":
            frame[f"{name}_reference"] = frame[name].where(frame.validated.notna())
        frame["label"] = np.where(rng.random(n) < 0.1, 1 - true_level, true_level)
        self.outcome = "Surv(time, event)" if family == "cox" else "y"
        self.exact = " + ".join(draw.names[2:])

    def arrays(self, model, order="F", keywords=None, **fit):
        draw, lay = self.draw, partial(np.asarray, order=order)
        blocks = (
            (draw.exog, draw.mismeasured, draw.instruments) if model is RIV else [draw.observed]
        )
        blocks = [lay(block) for block in blocks]
        keywords = {"family": self.family} | (keywords or {})
        return lambda: model(draw.endog, *blocks, **keywords).fit(**fit).bse

    def model(self, model, more="", **keywords):
        formula = f"{self.outcome} ~ {self.exact}{more}" + (
            " | x1 | w1 + w2" if model is RIV else " + x1"
        )
        if self.family is not FAMILIES["gaussian"]:
            keywords["family"] = self.family
        return model.from_formula(formula, self.frame, **keywords)

    def formula(self, model, more="", fit=None, **keywords):
        return lambda: self.model(model, more, **keywords).fit(**(fit or {})).bse

    def statsmodels(self, more=None):
        """Return one unpenalised, uncorrected fit with robust errors; from a formula if `more`."""

        def call():
            if more is None:
                exog = sm.add_constant(self.draw.observed)
            else:
                exog = patsy.dmatrix(f"x1 + {self.exact}{more}", self.frame)
            if self.family is FAMILIES["gaussian"]:
                return sm.OLS(self.draw.endog, exog).fit(cov_type="HC0").bse
            return sm.GLM(self.draw.endog, exog, self.family).fit(cov_type="HC0").bse

        return call


def model_cases(data):
    """Yield each case's name, its call, and its baseline's name and call."""
    for family in FAMILIES:
        for model in PenalizedGLM, RIV:
            one, name = data(family), f"{model.__name__} {family}"
            yield f"{name} arrays", one.arrays(model), "statsmodels", one.statsmodels()
            yield f"{name} formula", one.formula(model), "statsmodels", one.statsmodels("")
    for family in "logit", "poisson":
        one = data(family)
        for fit in {"method": "likelihood"}, {"weighting": "two-step"}:
            name = f"RIV {family} {next(iter(fit.values()))}"
            yield name, one.arrays(RIV, **fit), "default fit", one.arrays(RIV)


def selection_cases(data):
    for family in "gaussian", "logit":
        one = data(family)
        penalties = PENALTIES if family == "gaussian" else PENALTIES[:-2]
        choices = [{"penalty": name} for name in penalties] + [{"criterion": c} for c in CRITERIA]
        for model in PenalizedGLM, RIV:
            for fit in [*choices, {"refit": False}, {"penalty": None}]:
                name = "{} {} {}={}".format(model.__name__, family, *next(iter(fit.items())))
                yield name, one.arrays(model, **fit), "default fit", one.arrays(model)


def input_cases(data):
    terms = {"factor": " + C(level)", "spline": " + bs(z2, df=8)", "products": " + (z1+z2+z3)**2"}
    for family in "gaussian", "logit":
        one, tied = data(family), data(family, rho=0.995)
        for model in PenalizedGLM, RIV:
            name, plain = f"{model.__name__} {family}", ("plain data", one.arrays(model))
            for kind, more in terms.items():
                yield (
                    f"{name} {kind}",
                    one.formula(model, more),
                    "statsmodels",
                    one.statsmodels(more),
                )
            for keyword, column in ("weights", "weight"), ("groups", "cluster"):
                call = one.formula(model, **{keyword: column})
                yield f"{name} {keyword}", call, "plain data", one.formula(model)
            yield f"{name} row-major", one.arrays(model, "C"), *plain
            yield f"{name} correlated", tied.arrays(model), *plain
            if family == "logit":
                yield f"{name} rare", data(family, intercept=-4).arrays(model), *plain


def known_error_cases(data):
    replicates = errors.Replicates({"x1": ["first", "second"]})
    kinds = {"replicates": replicates, "validation": errors.Validation({"x1": "validated"})}
    cases = [
        *[("CorrectedGLM", family, KNOWN, "") for family in ("gaussian", "logit", "poisson")],
        *[("SIMEX", family, KNOWN, "") for family in FAMILIES],
        *[("Calibration", family, KNOWN, "") for family in ("gaussian", "logit", "poisson")],
        *[
            (model, "gaussian", kind, label)
            for model in ("CorrectedGLM", "SIMEX", "Calibration")
            for label, kind in kinds.items()
        ],
        ("Calibration", "poisson", LAPLACE, "laplace"),
        ("OrthogonalQuantile", "gaussian", KNOWN, ""),
    ]
    for model, family, kind, label in cases:
        one = data(family)
        call = one.formula(getattr(mepenal, model), errors=kind)
        yield f"{model} {family} {label}", call, "naive fit", one.formula(PenalizedGLM)
    one = data("logit")
    call = one.formula(mepenal.CorrectedGLM, fit={"method": "semiparametric"}, errors=KNOWN)
    yield "CorrectedGLM logit semiparametric", call, "naive fit", one.formula(PenalizedGLM)
    one = data("poisson")
    call = one.formula(mepenal.ModifiedMoments, errors=LAPLACE)
    yield "ModifiedMoments poisson", call, "naive fit", one.formula(PenalizedGLM)
    one = data("gaussian")
    curve = partial(mepenal.LocalPolynomial.from_formula, "y ~ x1", one.frame, errors=LAPLACE)
    yield "LocalPolynomial", lambda: curve().fit().bse, "naive fit", one.formula(PenalizedGLM)


def substudy_cases(data):
    label = errors.Misclassified(sensitivity={"label": 0.9}, specificity={"label": 0.9})
    references = errors.Reference({"x1": ["first_reference", "second_reference"]})
    cases = [
        ("Reference", mepenal.Calibration, references, ["first_reference", "second_reference"]),
        ("raking", mepenal.CorrectedGLM, errors.Validation({"x1": "validated"}), ["validated"]),
        ("Misclassified", mepenal.CorrectedGLM, label, []),
    ]
    for family in "gaussian", "logit":
        one = data(family)
        naive = "naive fit", one.formula(PenalizedGLM, " + label")
        for name, model, kind, extra in cases:
            yield f"{name} {family} formula", one.formula(model, " + label", errors=kind), *naive
            table = one.frame[[*one.draw.names[1:], "label", *extra]]
            build = partial(model, one.draw.endog, table, errors=kind, family=one.family)
            yield f"{name} {family} arrays", lambda build=build: build().fit().bse, *naive


def design_cases(data):
    designs = {
        "two-way": {"groups": ["cluster", "period"]},
        "survey": {"groups": "cluster", "strata": "stratum", "weights": "weight"},
        "absorb": {"absorb": ["unit", "period"]},
    }
    for family, model in ("gaussian", RIV), ("poisson", PenalizedGLM):
        one = data(family)
        for name, keywords in designs.items():
            plain = "plain data", one.formula(model)
            yield f"{name} {family} formula", one.formula(model, **keywords), *plain
            values = {key: one.frame[columns] for key, columns in keywords.items()}
            yield f"{name} {family} arrays", one.arrays(model, keywords=values), *plain
    for family in "gaussian", "logit":
        one = data(family)
        one.frame[["w1", "w2"]] += np.random.default_rng(2).normal(size=(len(one.frame), 2)) * (
            0.2 * len(one.frame) ** 0.5
        )
        model = one.model(RIV)
        sets, wald = (partial(intervals, model, cov_type) for cov_type in (None, "jackknife"))
        yield f"weak {family}", sets, "Wald's", wald


def intervals(model, cov_type):
    return model.fit(cov_type=cov_type).summary_frame()


def cox_cases(data):
    one, plain = data("cox"), {"penalty": None}
    naive = "naive fit", one.formula(PenalizedGLM, fit=plain)
    yield "Cox selection", one.formula(PenalizedGLM), *naive
    yield "Cox RIV", one.formula(RIV, fit=plain), *naive
    for model in "CorrectedGLM", "Calibration", "SIMEX":
        yield f"Cox {model}", one.formula(getattr(mepenal, model), fit=plain, errors=KNOWN), *naive


def drawn(plot):
    figure = matplotlib.figure.Figure()
    plot(ax=figure.subplots())
    figure.savefig(io.BytesIO())


def save_and_load(results):
    with tempfile.TemporaryDirectory() as folder:
        results.save(Path(folder, "fit.npz"))
        return mepenal.load(Path(folder, "fit.npz"))


def results_cases(data):
    """Time each method with the fit before it, since results remember what they computed."""
    methods = {
        "summary": lambda results, frame: str(results.summary()),
        "predict": lambda results, frame: results.predict(frame),
        "get_prediction": lambda results, frame: results.get_prediction(frame).summary_frame(),
        "resid": lambda results, frame: results.resid,
        "get_margeff": lambda results, frame: results.get_margeff().summary_frame(),
        "pool(5)": lambda results, frame: mepenal.pool([results] * 5).summary_frame(),
        "wald_test": lambda results, frame: results.wald_test("x1 = 0, z1 = 0"),
        "path": lambda results, frame: results.path,
        "first_stage": lambda results, frame: str(results.first_stage.summary()),
        "diagnostics": lambda results, frame: results.diagnostics(),
        "anderson_rubin": lambda results, frame: str(results.anderson_rubin()),
        "naive": lambda results, frame: results.naive().bse,
        "compare": lambda results, frame: str(mepenal.compare({"a": results, "b": results})),
        "debiased": lambda results, frame: results.debiased().bse,
        "sensitivity": lambda results, frame: results.sensitivity().summary_frame(),
        f"bootstrap({DRAWS})": lambda results, frame: results.bootstrap(DRAWS, progress=False),
        "save and load": lambda results, frame: save_and_load(results),
        "plot_path": lambda results, frame: drawn(results.plot_path),
        "plot_coefficients": lambda results, frame: drawn(results.plot_coefficients),
    }
    for family in "gaussian", "logit":
        one = data(family)
        model = one.model(RIV)
        for name, method in methods.items():
            call = partial(after_fit, method, model, one.frame)
            if name.startswith("plot"):
                baseline = "a line plot", partial(drawn, lambda ax: ax.plot([0, 1]))
            else:
                baseline = "the fit", model.fit
            yield f"results {family} {name}", call, *baseline


def after_fit(method, model, frame):
    return method(model.fit(), frame)


def cases(n, k):
    groups = model_cases, selection_cases, input_cases, design_cases, known_error_cases
    for group in *groups, substudy_cases, cox_cases, results_cases:
        yield from group(partial(Data, n, k))


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def report(size, options):
    (n, k), clock = SIZES[size], time.perf_counter if options.threads else time.process_time
    print(f"\n{f'{n:,} x {k}':48}       ms  baseline          ms   ratio  10x rows: time, memory")
    for (name, call, label, baseline), (_, longer, *_) in zip(
        cases(n, k), cases(10 * n, k), strict=True
    ):
        if not any(fnmatch(name, pattern) for pattern in options.patterns):
            continue
        try:
            # These untimed calls also import and compile what the timed ones need.
            call(), baseline(), longer()
            memory = peak_bytes(longer) / peak_bytes(call)
            ours, theirs, tenfold = (
                1000 * best_seconds(each, options.seconds, 1, clock)
                for each in (call, baseline, longer)
            )
        except (ValueError, TypeError) as error:
            print(f"{name:48} {type(error).__name__}: {error}", flush=True)
            continue
        figures = f"{ours:8.2f}  {label:12}{theirs:8.2f} {ours / theirs:7.1f}"
        print(f"{name:48} {figures} {tenfold / ours:15.1f} {memory:7.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help='such as "RIV logit*"')
    parser.add_argument("--size", choices=SIZES, help="by default, both")
    parser.add_argument("--seconds", type=float, default=0.05, help="the time for each call")
    parser.add_argument("--threads", action="store_true", help="leave the threads as they are")
    options = parser.parse_args()
    # BLAS reads its settings on import, so they take a fresh process.
    if not options.threads and (environment := single_thread_environment()) != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)
    warnings.simplefilter("ignore")
    for size in [options.size] if options.size else SIZES:
        report(size, options)


if __name__ == "__main__":
    main()

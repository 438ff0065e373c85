"""The two tables of Xue (2020) that come from real data, and a plot for the second."""

import runpy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from tables import write_rst

from mepenal import RIV, PenalizedGLM, datasets
from mepenal.criteria import BIC

EXAMPLES = Path(__file__).parent.parent / "examples"
# The naive column has the thesis's mislabelled rows put right.
FRAMINGHAM_NAIVE = {
    "Intercept": -2.74,
    "x": 0.33,
    "chol": 0.32,
    "age": 0.64,
    "smoke": 0.23,
    "age2": -0.23,
}
FRAMINGHAM_RIV = {"Intercept": -2.68, "x": 0.34, "chol": 0.32, "age": 0.46}


@dataclass(frozen=True)
class Analysis:
    """A part of the page that simulates nothing."""

    produce: Callable
    replications = None

    def write(self, stem, replications, n_jobs):
        """Run the analysis. The page itself tells of the fits that warn."""
        with warnings.catch_warnings(action="ignore"):
            self.produce(stem)


def write_coefficients(stem, caption, fits):
    """Write one row a fit, and one column for each term that any of them keeps."""
    frame = pd.DataFrame([dict(params) for params in fits.values()], list(fits)).fillna(0)
    kept = frame.loc[:, frame.any()]
    text = kept.apply(lambda column: [f"{value:z.2f}" if value else "" for value in column])
    text = text.replace("-", "\N{MINUS SIGN}", regex=True)
    write_rst(stem, caption, text.rename_axis("Fit").reset_index())


def diabetes(stem):
    example = runpy.run_path(str(EXAMPLES / "diabetes.py"))
    fits = {}
    for name, results in example["thesis_fits"]().items():
        fits[f"{name}, published"] = example["PUBLISHED"][name]
        fits[f"{name}, recipe"] = results.params
    fits["RIV, default"] = example["default_fits"]()[0].params
    write_coefficients(stem, "Diabetes (Table 2.12)", fits)


def framingham(stem):
    raw = datasets.load_framingham()
    columns = {"x": np.log(raw.sbp31 - 50), "w": np.log(raw.sbp21 - 50), "chol": raw.chol3}
    data = standardised(raw[["age", "smoke"]].assign(**columns))
    data = data.assign(age2=standardised(data.age**2), chd=raw.chd)
    formula = "chd ~ (x + chol + age + smoke)**2 + age2 | w + (chol + age + smoke)**2 + age2"

    def logit(published):
        terms = " + ".join(list(published)[1:])
        return PenalizedGLM.from_formula(f"chd ~ {terms}", data, "binomial").fit(penalty=None)

    recipe = RIV.from_formula(formula, data, "binomial", first_stage="instruments").fit(
        refit=False, criterion=BIC(adjust=False), weighting="two-step"
    )
    fits = {
        "naive, published": FRAMINGHAM_NAIVE,
        "logit on those five terms": logit(FRAMINGHAM_NAIVE).params,
        "RIV, published": FRAMINGHAM_RIV,
        "logit on those three terms": logit(FRAMINGHAM_RIV).params,
        "RIV, recipe": recipe.params,
        "RIV, default": RIV.from_formula(formula, data, "binomial").fit().params,
    }
    write_coefficients(stem, "Framingham (Table 3.9), standardised", fits)


def standardised(values):
    return (values - values.mean()) / values.std()


def framingham_slopes(stem):
    example = runpy.run_path(str(EXAMPLES / "framingham.py"))
    fits = example["fits"](example["MAIN"], penalty=None) | example["known_error_fits"]()
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3), layout="constrained")
    for name, results in reversed(fits.items()):
        slope, (low, high) = results.params["log_sbp3"], results.conf_int().loc["log_sbp3"]
        left.errorbar(slope, name, xerr=[[slope - low], [high - slope]], fmt="o", color="#0072B2")
    left.set_xlabel("slope of log_sbp3, 95% interval")
    fits["SIMEX"].plot_simex(ax=right)
    figure.savefig(stem.with_suffix(".png"), dpi=110)
    plt.close(figure)


ANALYSES = {
    "diabetes": Analysis(diabetes),
    "framingham": Analysis(framingham),
    "framingham-slopes": Analysis(framingham_slopes),
}

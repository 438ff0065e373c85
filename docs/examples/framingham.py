"""Coronary heart disease and blood pressure in 1,615 Framingham men.

A man's long-run systolic pressure is unobserved. Its reading at the third examination is the
mismeasured covariate, and the reading at the second is the instrument.
"""

import statsmodels.formula.api as smf

import mepenal
from mepenal import RIV, SIMEX, Calibration, CorrectedGLM, PenalizedGLM, datasets
from mepenal.errors import Known

MAIN = "log_sbp3 + chol3 + age + smoke"
CANDIDATES = f"({MAIN}) ** 2 + I(age ** 2)"


def fits(terms=CANDIDATES, **options):
    """Fit the same terms at face value, with the first stage plugged in, and by RIV."""
    data = datasets.load_framingham()
    exact = terms.replace("log_sbp3 + ", "")
    first_stage = smf.ols("log_sbp3 ~ log_sbp2 + chol3 + age + smoke", data).fit()
    plugged_in = data.assign(log_sbp3=first_stage.fittedvalues)
    models = {
        "Naive": PenalizedGLM.from_formula(f"chd ~ {terms}", data, "binomial"),
        "Plug-in": PenalizedGLM.from_formula(f"chd ~ {terms}", plugged_in, "binomial"),
        "RIV": RIV.from_formula(f"chd ~ {terms} | log_sbp2 + {exact}", data, "binomial"),
    }
    return {label: model.fit(**options) for label, model in models.items()}


def known_error_fits():
    """Fit the main effects, taking the error's variance from the change between examinations."""
    data = datasets.load_framingham()
    errors = Known(var={"log_sbp3": (data.log_sbp3 - data.log_sbp2).var() / 2})
    models = {"Calibration": Calibration, "Conditional score": CorrectedGLM, "SIMEX": SIMEX}
    return {
        label: model.from_formula(f"chd ~ {MAIN}", data, errors, family="binomial").fit(
            penalty=None
        )
        for label, model in models.items()
    }


if __name__ == "__main__":
    print("Selected from the main effects, their products and age squared")
    print(mepenal.compare(fits()))
    print("\nThe main effects, with no selection")
    print(mepenal.compare(fits(MAIN, penalty=None) | known_error_fits()))

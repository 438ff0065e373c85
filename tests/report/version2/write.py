"""Write the files of format version 2. Once it is released, they must never be written again."""

from pathlib import Path

import mepenal
from mepenal import RIV, CorrectedGLM, PenalizedGLM, errors

if __name__ == "__main__":
    data = mepenal.datasets.load_diabetes()
    cohort = mepenal.simulate.design("cox", n=60, error_var=0.2)(0).frame()
    cohort["group"] = cohort.index % 2
    models = {
        "selected": RIV.from_formula("sbp ~ age + hdl + [bmi ~ height + chol]", data),
        "cox": CorrectedGLM.from_formula(
            "Surv(time, event) ~ x1 + z1 + strata(group)",
            cohort,
            errors.Known({"x1": 0.2}),
            family="cox",
        ),
        "absorbed": PenalizedGLM.from_formula("sbp ~ age + np.log(bmi)", data, absorb="gender"),
    }
    for name, model in models.items():
        model.fit(keep=model.exog_names[-1]).save(Path(__file__).with_name(f"{name}.mepenal"))

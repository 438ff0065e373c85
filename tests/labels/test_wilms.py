"""Wilms' tumour study, whose local histology was read again centrally."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal import Calibration, CorrectedGLM, PenalizedGLM
from mepenal.errors import Misclassified, Validation

LEFT = {"binomial": "rel", "cox": "Surv(time, rel)"}


@pytest.mark.parametrize(("family", "label"), [("binomial", "logit"), ("cox", "cox")])
@pytest.mark.parametrize(
    ("case", "kind", "tolerance"),
    [
        ("subcohort_raking", CorrectedGLM, 1e-6),
        ("subcohort_raking", Calibration, 1e-6),
        ("subcohort_calibration", Calibration, 2e-3),
        ("corrected_score_full_matrix", CorrectedGLM, 1e-5),
    ],
)
def test_fits_match_another_implementation(wilms, trial, family, label, case, kind, tolerance):
    errors = {
        "subcohort_raking": Validation({"local": "checked"}, probability=668 / 4028),
        "subcohort_calibration": Validation({"local": "checked"}, representative=True),
        "corrected_score_full_matrix": Misclassified({"local": trial["matrix_label_by_true"]}),
    }[case]
    model = kind.from_formula(
        f"{LEFT[family]} ~ C(local) + late + age", wilms, errors, family=family
    )
    fit, expected = model.fit(penalty=None, cov_type="HC0"), trial[f"wilms_{label}_{case}"]
    assert_allclose(fit.params.iloc[-3:], expected["coef"][:3], atol=tolerance)
    assert_allclose(fit.bse.iloc[-3:], expected["se"][:3], rtol=0.015)


@pytest.mark.parametrize(("family", "full"), [("binomial", 1.809), ("cox", 1.594)])
def test_case_cohort_interval_holds_the_full_fit_and_beats_the_validated_rows(wilms, family, full):
    drawn, formula = wilms["casecohort"] == 1, f"{LEFT[family]} ~ {{}} + late + age"
    wilms["checked"] = wilms["central"].where(drawn)
    errors = Validation({"local": "checked"})
    fit = CorrectedGLM.from_formula(formula.format("local"), wilms, errors, family=family).fit()
    wilms["weight"] = 1 / drawn.groupby(wilms["rel"]).transform("mean")
    alone = PenalizedGLM.from_formula(
        formula.format("central"), wilms[drawn], family, weights="weight"
    )
    low, high = fit.conf_int().loc["local"]
    assert low < full < high
    assert high - low < 0.9 * np.ptp(alone.fit().conf_int().loc["central"].to_numpy())

"""Labels that are wrong at known rates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit

import mepenal
from mepenal import SIMEX, Calibration, CorrectedGLM, PenalizedGLM
from mepenal.errors import Misclassified, Replicates, Validation
from mepenal.exceptions import EstimationError

RATES = Misclassified(sensitivity={"w": 0.8}, specificity={"w": 0.9})
KINDS = pytest.mark.parametrize("kind", [CorrectedGLM, Calibration])


@pytest.fixture
def data(designs):
    return designs.categories(np.random.default_rng(0), "binomial", 2000)[0]


@KINDS
@pytest.mark.parametrize("family", ["binomial", "gaussian", "poisson", "gamma", "cox"])
def test_large_samples_give_the_truth(designs, kind, family):
    model, _, truth, _ = designs.known_rates(np.random.default_rng(0), kind, family, 40_000, 3)
    found = model.fit(penalty=None)
    assert (np.abs(found.params[truth.index] - truth) < 3 * found.bse[truth.index]).all()
    assert found.bse.max() < 0.1


@KINDS
def test_two_variables_with_an_interaction(designs, kind):
    model, _, truth, _ = designs.two_labels(np.random.default_rng(0), kind, 60_000)
    found = model.fit(penalty=None)
    assert (np.abs(found.params[truth.index] - truth) < 3 * found.bse[truth.index]).all()


@KINDS
def test_a_saturated_model_inverts_the_table(data, kind):
    counts = np.linalg.solve([[0.9, 0.2], [0.1, 0.8]], pd.crosstab(data["w"], data["y"]))
    found = kind(data["y"], data[["w"]], RATES, family="binomial").fit(penalty=None)
    assert found.params["w"] == pytest.approx(np.diff(np.diff(np.log(counts)).T).item(), rel=1e-5)


@KINDS
@pytest.mark.parametrize("family", ["binomial", "cox"])
def test_standard_errors_match_the_effect_of_each_cluster(designs, kind, family):
    rows, formula, _ = designs.categories(np.random.default_rng(0), family, 3000, 3)
    groups, errors = np.arange(3000) % 15, Misclassified({"w": designs.THREE})

    def fit(**keywords):
        model = kind.from_formula(formula, rows, errors, family=family, **keywords)
        return model.fit(penalty=None, cov_type="cluster" if "groups" in keywords else "HC0")

    whole = fit(groups=groups)
    moved = np.array([fit(weights=1 + 0.02 * (groups == g)).params for g in range(15)])
    influence = (moved - moved.mean(axis=0)) / 0.02
    assert_allclose(whole.bse, np.sqrt((influence**2).sum(axis=0) * 15 / 14), rtol=0.04)


def test_an_outcome_maximises_its_likelihood(data):
    def loss(b):
        mean = 0.1 + 0.7 * expit(b[0] + b[1] * data["z"])
        return -np.log(np.where(data["w"], mean, 1 - mean)).mean()

    table = pd.DataFrame([[0.8, 0.1], [0.2, 0.9]], ["yes", "no"], ["yes", "no"])
    text = data.assign(w=np.where(data["w"], "yes", "no"))
    for rows, errors in (data, RATES), (text, RATES), (text, Misclassified({"w": table})):
        found = CorrectedGLM.from_formula("w ~ z", rows, errors, family="binomial").fit()
        assert_allclose(found.params, minimize(loss, [0, 0], tol=1e-9).x, atol=1e-5)


def test_levels_are_matched_by_name(designs):
    rows = designs.categories(np.random.default_rng(0), "gaussian", 2000, 3)[0]
    expected = CorrectedGLM.from_formula(
        "y ~ C(w)", rows, Misclassified({"w": designs.THREE})
    ).fit()
    names = ["low", "high", "mid"]
    table = pd.DataFrame(designs.THREE, names, names).iloc[[2, 0, 1], [1, 2, 0]]
    rows["w"] = np.array(names)[rows["w"]]
    model = CorrectedGLM.from_formula(
        "y ~ C(w, Treatment('low'))", rows, Misclassified({"w": table})
    )
    assert_allclose(model.fit().params, expected.params)


@KINDS
def test_selection_bootstrap_saving_and_sensitivity(data, kind, tmp_path):
    data["noise"] = np.random.default_rng(1).normal(size=len(data))

    def build(errors):
        return kind.from_formula("y ~ w + z + noise", data, errors, family="binomial")

    found = build(RATES).fit()
    assert found.selected == ["w", "z"]
    assert found.bootstrap(60, rng=0).bse["w"] == pytest.approx(found.bse["w"], rel=0.3)
    found.save(tmp_path / "fit")
    assert str(mepenal.load(tmp_path / "fit").summary()) == str(found.summary())
    naive = PenalizedGLM.from_formula("y ~ w + z", data, "binomial").fit().params["w"]
    assert_allclose(found.sensitivity().params["w"][[0.0, 1.0]], [naive, found.params["w"]], 1e-6)
    other = build(Misclassified(sensitivity={"w": 0.8}, specificity={"w": 0.95})).fit()
    varied = found.sensitivity("specificity", [0.1, 0.95])
    assert_allclose(varied.params["w"], [np.nan, other.params["w"]], 1e-6)
    assert "no better than chance" in varied.failures[0]


@KINDS
def test_rates_that_the_labels_contradict_are_refused(data, kind):
    errors = Misclassified(sensitivity={"w": 0.9}, specificity={"w": 0.5})
    with pytest.raises(EstimationError, match="more mistakes"):
        kind.from_formula("y ~ w", data, errors, family="binomial").fit()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sensitivity": {"w": 0.5}, "specificity": {"w": 0.5}}, "no better than chance"),
        ({"sensitivity": {"w": 80}, "specificity": {"w": 90}}, "between 0 and 1"),
        ({"sensitivity": {"w": 0.8}, "specificity": {"v": 0.9}}, "both a sensitivity and"),
        ({"sensitivity": {"w": 0.8}}, "specificity="),
        ({"matrices": {"w": [[0.9, 0.1], [0.3, 0.7]]}}, "sums to 1"),
        ({"matrices": {"w": ["first", "second"]}}, "Two fallible classifications"),
    ],
)
def test_bad_rates(arguments, message):
    with pytest.raises(ValueError, match=message):
        Misclassified(**arguments)


@pytest.mark.parametrize(
    ("kind", "formula", "errors", "message"),
    [
        (SIMEX, "y ~ w", RATES, "no MC-SIMEX"),
        (Calibration, "w ~ z", RATES, "are for CorrectedGLM"),
        (CorrectedGLM, "y ~ z", RATES, "neither a regressor nor the outcome"),
        (CorrectedGLM, "y ~ w", Misclassified({"w": np.eye(3)}), "for 3 levels"),
        (CorrectedGLM, "y ~ z", Misclassified({"z": np.eye(2)}), "additive error"),
        (CorrectedGLM, "y ~ w + z", [RATES, Validation({"z": "c"})], "in one Validation"),
        (CorrectedGLM, "y ~ w", Replicates({"w": ["w", "c"]}), "two fallible"),
        (CorrectedGLM, "y ~ w", Replicates({"w": ["text", "c"]}), "two fallible"),
        (CorrectedGLM, "y ~ C(w)", Validation({"w": "c"}, representative=True), "in Calibration"),
    ],
)
def test_what_is_not_offered_is_refused(data, kind, formula, errors, message):
    with pytest.raises(ValueError, match=message):
        kind.from_formula(formula, data.assign(text="a"), errors, family="binomial").fit()


@KINDS
def test_a_list_of_rates_is_one_description_of_them_all(data, kind):
    data = data.assign(v=np.where(np.arange(len(data)) % 3, "a", "b"))
    table = pd.DataFrame([[0.95, 0.1], [0.05, 0.9]], ["b", "a"], ["b", "a"])
    listed = [RATES, Misclassified({"v": table})]
    whole = Misclassified({"w": RATES.matrices["w"], "v": [[0.9, 0.05], [0.1, 0.95]]})
    found, wanted = (
        kind.from_formula("y ~ w + v + z", data, each, family="binomial").fit(None)
        for each in (listed, whole)
    )
    assert_allclose([found.params, found.bse], [wanted.params, wanted.bse])

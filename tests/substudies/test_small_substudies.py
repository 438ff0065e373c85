import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

from mepenal import SIMEX, Calibration, CorrectedGLM, load
from mepenal.errors import Known, Replicates, Resurvey, Validation

TWICE, AT = {"w": ["w", "again"]}, {"w": [-1, 0, 0.5, 1.5], "z": 0}


def cohort(pairs, n=2000, seed=0, law="normal"):
    rng = np.random.default_rng(seed)
    z, t = rng.normal(size=(2, n))
    x = 0.5 * z + t
    w, again = x + getattr(rng, law)(0, 0.7 if law == "normal" else 0.5, (2, n))
    time = rng.exponential(np.exp(-0.8 * x - 0.3 * z))
    data = pd.DataFrame({"y": rng.normal(0.8 * x + 0.3 * z), "w": w, "z": z, "time": time})
    further = pd.DataFrame({"again": again, "x": x})[:pairs]
    return data.assign(event=time < 2).join(further)


def fit(data, errors, formula="y ~ w + z", kind=CorrectedGLM, cov_type=None, **keywords):
    return kind.from_formula(formula, data, errors, **keywords).fit(None, cov_type=cov_type, rng=0)


def cox(data, errors, kind=CorrectedGLM):
    return fit(data, errors, "Surv(time, event) ~ w + z", kind, family="cox")


def stretch(results):
    """Return each side of the slope's interval, in normal margins."""
    return np.abs(results.conf_int().loc["w"] - results.params["w"]) / (1.96 * results.bse["w"])


@pytest.mark.parametrize("kind", [CorrectedGLM, Calibration, SIMEX])
def test_a_published_number_adds_its_whole_effect_to_a_survival_curve(kind):
    data = cohort(0, 1000)
    known = [Known(var={"w": 0.49 + change}) for change in (-0.04, 0, 0.04)]
    low, given, high, found = (
        cox(data, errors, kind).survival(AT, 0.7).summary_frame()
        for errors in (*known, Known(var={"w": 0.49}, se={"w": 0.08}))
    )
    assert_allclose(found.se, np.hypot(given.se, high.survival - low.survival), rtol=0.03)


def test_twenty_pairs_of_laplace_errors_cover():
    covered = []
    for seed in range(200):
        data = cohort(20, seed=seed, law="laplace")
        found = fit(data, Replicates(TWICE, drift=False))
        lower, upper = found.conf_int().loc["w"]
        covered.append([lower < 0.8 < upper, abs(found.params["w"] - 0.8) < 2 * found.bse["w"]])
    default, wald = np.mean(covered, axis=0)
    assert wald < 0.88 < 0.92 < default


def test_the_upper_limits_are_the_fits_at_the_variances_upper_limit():
    data = cohort(0, 20_000)
    gaps = np.tile([0.6, -0.6], 10)  # Tails so light that the normal law sets the freedom.
    study = pd.DataFrame({"w": np.arange(20.0), "again": np.arange(20) + gaps})
    found = cox(data, Replicates(TWICE, data=study, drift=False))
    df = 20 / (1 + 7 / 20)
    step = 0.18 * (df / chi2.ppf(0.025, df) - 1) / 4
    moved = cox(data, Known(var={"w": 0.18 + step}))
    margin = np.hypot(1.96 * found.bse["w"], 4 * (moved.params["w"] - found.params["w"]))
    assert found.conf_int().loc["w"].iloc[1] - found.params["w"] == pytest.approx(margin, rel=0.05)
    assert stretch(found).iloc[0] == pytest.approx(1, abs=1e-3)
    own, other = (each.survival(AT, 0.7).summary_frame().iloc[-1] for each in (found, moved))
    logs = np.log(-np.log([own.survival, other.survival, own.lower]))
    assert logs[2] - logs[0] == pytest.approx(4 * (logs[1] - logs[0]), rel=0.1)


@pytest.mark.parametrize(
    "errors",
    [Replicates(TWICE), Resurvey({"w": "again"}), Validation({"w": "x"}, representative=True)],
)
def test_only_default_intervals_from_a_small_substudy_are_stretched(errors):
    few = fit(cohort(20), errors)
    assert stretch(few).iloc[1] > 1.1
    assert "20 rows measured again" in str(few.summary())
    for plain in fit(cohort(20), errors, cov_type="HC0"), fit(cohort(400), errors):
        assert_allclose(stretch(plain), 1, atol=0.01)


def test_tests_agree_with_the_stretched_intervals():
    found = fit(cohort(20), Replicates(TWICE))
    upper, z = found.conf_int().loc["w"].iloc[1], found.conf_int().loc["z"].iloc[0]
    assert found.wald_test(f"w = {upper}").pvalue == pytest.approx(0.05)
    assert found.wald_test(f"w = {upper}, z = {z}").pvalue > 0.05


def test_people_count_and_not_their_rows():
    data = cohort(20, 400).rename_axis("person").reset_index()
    once = fit(data, Resurvey({"w": "again"}))
    repeated = fit(data.loc[data.index.repeat(20)], Resurvey({"w": "again"}), groups="person")
    assert_allclose(stretch(repeated), stretch(once), rtol=0.05)


def test_partitions_and_saved_files_give_the_same_intervals(tmp_path):
    data = cohort(20).sample(frac=1, random_state=0).reset_index(drop=True)
    found = fit(data, Replicates(TWICE))
    found.save(tmp_path / "fit")
    for other in load(tmp_path / "fit"), fit(dd.from_pandas(data, 3), Replicates(TWICE)):
        assert_allclose(other.conf_int(), found.conf_int())

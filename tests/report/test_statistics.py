import io

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from mepenal import RIV, CorrectedGLM, PenalizedGLM, compare, load
from mepenal.errors import Reliability

TERMS = "frame + age + bmi"
FAMILIES = {
    "binomial": ("high", sm.families.Binomial()),
    "poisson": ("waist", sm.families.Poisson()),
    "gamma": ("sbp", sm.families.Gamma(sm.families.links.Log())),
}


@pytest.fixture
def data(diabetes):
    rows = diabetes.dropna(subset=["sbp", "frame", "hdl", "bmi", "waist"])
    return rows.assign(high=(rows["sbp"] > 140).astype(int), site=np.arange(len(rows)) % 40)


def reloaded(results):
    results.save(file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("terms", [TERMS, "0 + age + bmi", "0 + frame + age"])
def test_least_squares(data, terms):
    ours = PenalizedGLM.from_formula(f"sbp ~ {terms}", data).fit(penalty=None)
    peer = smf.ols(f"sbp ~ {terms}", data).fit()
    for name in "rsquared", "scale", "llf", "aic", "bic":
        assert getattr(reloaded(ours), name) == pytest.approx(getattr(peer, name))
    assert ours.deviance == pytest.approx(peer.ssr)
    weighted = PenalizedGLM.from_formula(f"sbp ~ {terms}", data, weights="hdl").fit(penalty=None)
    assert weighted.rsquared == pytest.approx(
        smf.wls(f"sbp ~ {terms}", data, weights=data.hdl).fit().rsquared
    )
    with pytest.raises(AttributeError, match="no aic: sampling weights"):
        _ = weighted.aic


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(data, family):
    formula = f"{FAMILIES[family][0]} ~ {TERMS}"
    ours = PenalizedGLM.from_formula(formula, data, family).fit(penalty=None, cov_type="HC0")
    peer = smf.glm(formula, data, family=FAMILIES[family][1]).fit(cov_type="HC0")
    found = [ours.deviance, ours.scale, ours.llf, ours.aic, ours.bic]
    assert_allclose(found, [peer.deviance, peer.scale, peer.llf, peer.aic, peer.bic_llf], 1e-6)
    assert_allclose(ours.predict(data, which="linear"), peer.predict(data, which="linear"), 1e-5)
    assert not hasattr(ours, "rsquared")
    with pytest.raises(ValueError, match="which"):
        ours.predict(which="median")


def test_corrected_fits(data):
    ours = RIV.from_formula("sbp ~ age + [bmi ~ waist]", data).fit(penalty=None)
    peer = IV2SLS.from_formula("sbp ~ 1 + age + [bmi ~ waist]", data).fit(debiased=True)
    assert_allclose([ours.rsquared, ours.scale], [peer.rsquared, peer.s2])
    known = CorrectedGLM.from_formula("sbp ~ bmi", data, Reliability({"bmi": 0.8})).fit()
    for results in ours, known, reloaded(known):
        with pytest.raises(AttributeError, match=r"no llf: .*(likelihood|equations)"):
            _ = results.llf


@pytest.mark.parametrize("kind", ["HC0", "nonrobust"])
def test_tests_of_terms(data, kind):
    ours = PenalizedGLM.from_formula(f"sbp ~ {TERMS}", data).fit(penalty=None, cov_type=kind)
    peer = smf.ols(f"sbp ~ {TERMS}", data).fit(cov_type=kind).wald_test_terms(scalar=True)
    table = reloaded(ours).wald_test_terms().table
    assert_frame_equal(table, peer.table.astype(float), check_dtype=False)
    assert list(ours.wald_test_terms(skip_single=True).table.index) == ["frame"]
    assert "frame" in str(ours.wald_test_terms())


def test_a_table_for_a_paper(data):
    fit = RIV.from_formula("sbp ~ frame + age + [bmi ~ waist]", data, groups="site").fit(
        penalty=None
    )
    fits = {"OLS": fit.naive(), "IV": reloaded(fit), "First": fit.first_stage}
    labels = {"bmi": "<BMI>", "waist": "=Waist", "frame": "Frame"}
    table = compare(
        fits, False, terms=labels, stats=["first_stage_f", "clusters"], stars=[0.5, 0.3]
    )
    rows = {row[0]: row[1:] for row in table.tables[0].data[1:] if row[0]}
    assert list(rows) == [
        "<BMI>",
        "=Waist",
        "Frame[T.medium]",
        "Frame[T.small]",
        "First-stage F",
        "Clusters",
    ]
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": data.site}}
    first = smf.ols("bmi ~ frame + age + waist", data).fit(**clustered)
    assert rows["=Waist"] == ["", "", f"{first.params['waist']:.4f}**"]
    assert f"({first.bse['waist']:.4f})" in str(table)
    assert rows["First-stage F"] == ["", *[f"{first.tvalues['waist'] ** 2:.1f}"] * 2]
    assert rows["Clusters"] == ["40"] * 3
    assert "&lt;BMI&gt;" in table.as_html()
    assert "'=Waist" in table.as_csv()
    assert "* p < 0.5, ** p < 0.3" in table.notes[0]
    assert fit._repr_html_() == fit.summary().as_html()
    for keyword, value in ("terms", "bmii"), ("stats", "r2"), ("stars", [5]):
        with pytest.raises(ValueError, match=keyword):
            compare(fits, **{keyword: value})


def test_other_packages_get_the_same_statistics(data):
    from maketables import ETable
    from stargazer.stargazer import Stargazer

    fit = RIV.from_formula("sbp ~ age + hdl + [bmi ~ waist]", data, groups="site").fit()
    assert "hdl" not in fit.selected
    strength = f"{fit.first_stage.strength['partial_f'].iloc[0]:.1f}"[:-2]
    tables = (
        Stargazer([fit]).render_html(),
        Stargazer([fit]).render_latex(),
        ETable([fit]).make(type="tex"),
    )
    for text in tables:
        for piece in "dropped", "First-stage F", strength, f"{fit.rsquared:.3f}".rstrip("0"), "40":
            assert piece in text

import csv
import io
import re
import shutil
import subprocess
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.summary2 import summary_col

from mepenal import RIV, PenalizedGLM, compare, simulate
from mepenal.display.tables import number

AWKWARD = ["<b>a&b</b>", r"50%_of\input{x}$#^~", '=SUM(1,2)"', "@x;=1", "-2+3", "[a]"]


@pytest.fixture
def results(diabetes):
    return RIV.from_formula("sbp ~ age + hdl + [bmi ~ waist + hip]", diabetes).fit()


@pytest.fixture(scope="module")
def awkward_reports():
    draw = simulate.MeasurementError(z_params=(1, 1, 1, 0), n_instruments=1)(0)
    z = pd.DataFrame(draw.exog, columns=AWKWARD[:4])
    x, w = pd.Series(draw.mismeasured[:, 0], name=AWKWARD[4]), draw.instruments[:, 0]
    fit = RIV(draw.endog, z, x, pd.Series(w, name=AWKWARD[5])).fit()
    others = fit.first_stage, fit.bootstrap(5), fit.sensitivity(), fit.anderson_rubin()
    return [fit.summary(), compare({AWKWARD[0]: fit}), *(each.summary() for each in others)]


def test_the_summary_tells_the_whole_analysis(results):
    summary = results.summary()
    assert isinstance(summary, Summary)
    facts = dict(summary.tables[0].data)
    assert facts["Mismeasured"] == "bmi"
    assert facts["Instruments"] == "waist, hip"
    assert facts["Rows"] == "390 used, 13 dropped"
    assert facts["Dropped terms"] == "hdl"
    assert re.match("SCAD.*BIC", facts["Penalty"])
    text = " ".join(str(summary).split())
    assert f"bmi {results.params['bmi']:.4f} {results.bse['bmi']:.4f}" in text
    assert "allow for the selection" in text
    assert "selection as given" in " ".join(str(results.given_selection().summary()).split())
    assert facts["R-squared"] == f"{results.rsquared:.3f}"
    assert "Partial F" in text
    assert "rejects" not in text


def test_a_rejected_overidentification_test_is_noted(diabetes):
    results = RIV.from_formula("sbp ~ bmi | waist + hip + age", diabetes).fit()
    for report in results.summary(), compare({"RIV": results}):
        assert "over-identification test rejects" in "".join(report.notes[:2])


def test_ratios(diabetes):
    formula = "I(sbp > 140) ~ age + bmi"
    results = PenalizedGLM.from_formula(formula, diabetes, family="binomial").fit(penalty=None)
    header, _, age, _ = results.summary(exponentiate=True).tables[1].data
    assert header[1] == "odds ratio"
    expected = np.exp([results.params["age"], *results.conf_int().loc["age"]])
    assert_allclose([float(age[j]) for j in (1, 5, 6)], expected, atol=1e-4)
    probit = sm.families.Binomial(sm.families.links.Probit())
    with pytest.raises(ValueError, match="probit"):
        PenalizedGLM.from_formula(formula, diabetes, family=probit).fit().summary(exponentiate=True)


@pytest.mark.parametrize("power", range(-14, 14))
def test_numbers_keep_their_digits(power):
    value = -1.2345 * 10.0**power
    assert float(number(value)) == pytest.approx(value, rel=0.03)
    assert len(number(value)) <= 12
    if -9 < power < 0:
        assert float(number(1 + value, origin=1)) - 1 == pytest.approx(value, rel=0.03)


def test_names_stay_text_in_html(awkward_reports):
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)

        def handle_data(self, data):
            texts.append(data)

    for report in awkward_reports:
        tags, texts = [], []
        Reader().feed(report.as_html())
        assert tags.count("b") == 1  # The title.
        assert any(name in "".join(texts) for name in AWKWARD)
    assert "&lt;b&gt;a&amp;b" in awkward_reports[0].tables[1].as_html()


def test_names_stay_text_in_latex(awkward_reports):
    assert r"50\%\_of\textbackslash{}input\{x\}\$\#" in awkward_reports[0].as_latex()
    for report in awkward_reports:
        latex = report.as_latex().replace("$-$", "")
        assert not re.search(r"(?<!\\)[%_$#^~<>|]|\\input|\\\\\s*\[", latex)


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no TeX")
def test_latex_compiles_and_every_number_is_on_a_page(tmp_path):
    names = ["a--b", "a&b_50%", "β ≥ CO₂", "cafe\u0301", "long_name_" * 12, *map(str, range(60))]
    rng = np.random.default_rng(0)
    exog = pd.DataFrame(rng.normal(size=(300, len(names))), columns=names)
    fit = PenalizedGLM(1000 * rng.normal(size=300), exog).fit(penalty=None)
    reports = fit.summary(), compare(dict.fromkeys("abcdefg", fit), intervals=True)
    body = "\n\n".join(report.as_latex() for report in reports)
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "fit.tex").write_text(start + body + r"\end{document}", encoding="utf-8")
    run = partial(subprocess.run, cwd=tmp_path, check=True, capture_output=True)
    run(["pdflatex", "-halt-on-error", "fit.tex"])
    page = ["-x", "0", "-y", "0", "-W", "590", "-H", "780"]
    text = run(["pdftotext", *page, "fit.pdf", "-"]).stdout.decode()
    assert "a--b" in text
    assert "β ≥ CO2" in text
    assert all(text.count(f"{abs(upper):.4f}") >= 8 for upper in fit.conf_int()[1])


def test_no_csv_cell_is_a_formula(awkward_reports):
    for report in awkward_reports:
        for row in csv.reader(io.StringIO(report.as_csv())):
            for cell in row:
                assert not cell.startswith(tuple("=+-@")) or np.isfinite(float(cell))
    rows = list(csv.reader(io.StringIO(awkward_reports[0].tables[1].as_csv())))
    assert [row[0] for row in rows[2:]] == ["'-2+3", *AWKWARD[:2], "'" + AWKWARD[2]]


def test_compare(results):
    other = PenalizedGLM.from_formula(
        "sbp ~ age + hdl",
        results.fittedvalues.to_frame("sbp").assign(age=np.arange(390), hdl=np.arange(390) % 7),
    )
    table = compare({"RIV": results, "full": results.debiased(), "other": other.fit(penalty=None)})
    rows = {row[0]: row[1:] for row in table.tables[0].data}
    assert rows["hdl"][0] == "dropped"
    assert rows["bmi"][::2] == [f"{results.params['bmi']:.4f}", ""]
    assert_allclose(table.summary_frame()["RIV"], results.summary_frame())
    lower, upper = results.conf_int(0.1).loc["age"]
    assert f"[{lower:.4f}, {upper:.4f}]" in str(compare({"a": results}, intervals=True, alpha=0.1))
    with pytest.raises(TypeError, match="heading"):
        compare([results])
    with pytest.raises(TypeError, match="fit"):
        compare({"a": results.model})


def test_other_packages_tables(results):
    from maketables import ETable
    from stargazer.stargazer import Stargazer

    fits = [results, results.debiased()]
    texts = [
        summary_col(fits, float_format="%.3f").as_text(),
        Stargazer(fits).render_html(),
        Stargazer(fits).render_latex(),
        ETable(fits).make(type="tex"),
    ]
    for text in texts:
        for fit in fits:
            assert f"{fit.params['bmi']:.3f}" in text
            assert f"({fit.bse['bmi']:.3f})" in text
    assert not any("nan" in text for text in texts[1:])


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.CovarianceWarning")
def test_a_ridge_fit_with_more_columns_than_rows_has_a_summary():
    draw = simulate.MeasurementError(n=60, n_exact=90, n_instruments=2, loadings=2)(0)
    results = RIV(draw.endog, draw.exog, draw.mismeasured, draw.instruments).fit(penalty="ridge")
    assert "not available" in str(results.summary())
    assert results.diagnostics().loc[["Hansen", "Wu-Hausman"]].isna().all(axis=None)


def test_infinite_limits_are_explained_though_the_f_passes_ten(read_data):
    data = read_data("card")
    region = data.filter(regex=r"reg66\d").idxmax(axis=1)
    formula = "lwage ~ exper + expersq + black + smsa + south + [educ ~ nearc2 + nearc4]"
    fit = RIV.from_formula(formula, data, groups=region).fit()
    assert fit.first_stage.strength["partial_f"].item() > 10
    assert "An infinite limit means" in str(fit.summary())
    assert "An infinite limit means" not in str(fit.summary(alpha=0.5))

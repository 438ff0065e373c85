"""The scripts and the README's example run, and say what the manual says they do."""

import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "docs" / "examples"


def test_the_readme_example(capsys):
    readme = (ROOT / "README.rst").read_text(encoding="utf-8")
    exec(textwrap.dedent(re.search(r"code:: python\n((?:\n|    .*\n)+)", readme)[1]), {})
    shown = textwrap.dedent(re.search(r"code:: text\n((?:\n|    .*\n)+)", readme)[1])
    assert capsys.readouterr().out.strip() == shown.strip()


def test_the_diabetes_example_reproduces_the_table_and_supports_its_reading(capsys):
    example = runpy.run_path(str(EXAMPLES / "diabetes.py"))
    for name, results in example["thesis_fits"]().items():
        published = example["PUBLISHED"][name]
        assert_allclose(results.params[published.index], published, atol=0.0051)
    with_size, without = example["default_fits"]()
    assert "weak" in str(with_size.summary())
    assert with_size.pvalues["bmi"] > 0.05 > without.pvalues["bmi"]
    assert without.selected == ["bmi", "age"]
    example["main"]()
    assert "Reading" in capsys.readouterr().out


@pytest.mark.usefixtures("framingham")
def test_the_framingham_corrections_agree():
    example = runpy.run_path(str(EXAMPLES / "framingham.py"))
    fits = example["fits"](example["MAIN"], penalty=None) | example["known_error_fits"]()
    slopes = {name: results.params["log_sbp3"] for name, results in fits.items()}
    assert slopes.pop("Naive") == pytest.approx(1.524, abs=0.001)
    # The linear first stage wins here, and Rosner's correction approximates its fit.
    data = example["datasets"].load_framingham()
    scatter = example["smf"].ols("log_sbp3 ~ chol3 + age + smoke", data).fit().scale
    attenuation = 1 - (data.log_sbp3 - data.log_sbp2).var() / 2 / scatter
    assert slopes.pop("Calibration") == pytest.approx(1.524 / attenuation, rel=0.015)
    assert_allclose(list(slopes.values()), 1.96, atol=0.1)


def test_the_replication_command_writes_what_it_measured(tmp_path):
    parts = ["xue-linear", "figure-boxes", "diabetes"]
    options = ["--replications", "10", "--jobs", "1", "--output", tmp_path]
    subprocess.run([sys.executable, ROOT / "docs/replication/run.py", *parts, *options], check=True)
    scores = pd.read_csv(tmp_path / "xue-linear.csv").set_index(
        ["Design", "Fit", "column", "metric"]
    )
    naive = scores.loc[("G2", "naive", "recipe", "mse")]
    assert abs(naive.value - 7.26) < 4 * naive.mc_error
    page = (tmp_path / "xue-linear.txt").read_text(encoding="utf-8")
    beside_published = re.search(r"7\.26,[^,]* / ([\d.]+)", page)[1]
    assert float(beside_published) == pytest.approx(naive.value, abs=0.006)
    assert {path.stem for path in tmp_path.iterdir()} == set(parts)

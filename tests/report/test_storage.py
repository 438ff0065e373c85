import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

import mepenal
from mepenal import errors, simulate
from mepenal.exceptions import DataError

FORMULA = "sbp ~ bs(age, df=3) + np.log(chol) + gender + [bmi ~ waist + hip]"


@pytest.fixture
def results(diabetes):
    return mepenal.RIV.from_formula(FORMULA, diabetes).fit(penalty=None)


@pytest.fixture
def path(results, tmp_path):
    results.save(tmp_path / "fit.mepenal")
    return tmp_path / "fit.mepenal"


def rewrite(path, edit=lambda text: text, write=np.savez, **arrays):
    with np.load(path) as archive:
        arrays = {**archive, **arrays}
    arrays["header"] = np.frombuffer(edit(arrays["header"].tobytes().decode()).encode(), np.uint8)
    with path.open("wb") as file:
        write(file, **arrays)


def test_a_loaded_result_prints_tests_and_predicts_the_same(results, path, diabetes):
    loaded = mepenal.load(path)
    assert loaded.summary(alpha=0.1).as_html() == results.summary(alpha=0.1).as_html()
    assert loaded.selected == results.selected
    assert loaded.f_test("bmi = 1").pvalue == results.f_test("bmi = 1").pvalue
    new = diabetes.iloc[::20]
    assert_frame_equal(
        loaded.get_prediction(new).summary_frame(), results.get_prediction(new).summary_frame()
    )
    loaded.save(path)
    assert str(mepenal.compare({"a": mepenal.load(path)})) == str(mepenal.compare({"a": results}))
    for method in loaded.naive, loaded.bootstrap, loaded.diagnostics, loaded.predict:
        with pytest.raises(ValueError, match="saved"):
            method()


def test_rows_are_stored_only_on_request(results, path):
    with np.load(path) as archive:
        assert set(archive) == {"header", "params", "support", "cov"}
    assert path.stat().st_size < 8000
    results.save(path, include_data=True)
    assert_series_equal(mepenal.load(path).resid, results.resid)


def test_version_1_stays_readable():
    loaded = mepenal.load(Path(__file__).with_name("version1.mepenal"))
    assert "Over-identification (Hansen)" in str(loaded.summary())
    terms = loaded.params
    expected = terms @ pd.Series([1, 50, np.log(200), 1, 30], terms.index)
    new = {"age": 50, "chol": 200, "gender": "male", "bmi": 30}
    assert_allclose(loaded.predict(new), expected)
    assert loaded.params["bmi"] == pytest.approx(0.526, abs=1e-4)


def test_loading_evaluates_nothing(path, tmp_path):
    marker = tmp_path / "ran"
    code = json.dumps(f"np.save({str(marker)!r}, 1) or np.log(chol)")[1:-1]
    rewrite(path, lambda text: text.replace("np.log(chol)", code))
    assert "np.save" in str(mepenal.load(path).summary())
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_file(results, path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left")

    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        results.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-200]), "damaged"),
        (lambda p: rewrite(p, params=np.array([{}] * 7)), "damaged"),
        (lambda p: rewrite(p, params=np.zeros(99)), "disagree"),
        (lambda p: rewrite(p, write=np.savez_compressed, big=np.zeros(10**6)), "expands"),
        (lambda p: rewrite(p, lambda t: t.replace('"version": 1', '"version": 2', 1)), "Upgrade"),
    ],
    ids=["truncated", "pickle", "sizes", "compressed", "later"],
)
def test_bad_files_are_refused(path, damage, message):
    damage(path)
    with pytest.raises(DataError, match=message):
        mepenal.load(path)


def test_a_users_function_is_not_saved(tmp_path):
    data = simulate.MeasurementError(error_dist="laplace", error_var=0.3)(0).frame()
    known = errors.Known(var={"x1": 0.3}, dist="laplace")
    results = mepenal.ModifiedMoments.from_formula(
        "y ~ 0 + x1", data, known, mean=lambda p, x: p[0] * x[:, 0], start={"slope": 0.5}
    ).fit()
    prediction = results.get_prediction({"x1": [2]})
    assert_allclose(prediction.predicted_mean, 2 * results.params)
    assert_allclose(prediction.se_mean, 2 * results.bse)
    results.save(tmp_path / "fit")
    loaded = mepenal.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(results.summary())
    with pytest.raises(ValueError, match="function"):
        loaded.predict(data)

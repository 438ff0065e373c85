import datetime as dt
import io
import json
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_index_equal, assert_series_equal

import mepenal
from mepenal import errors, simulate
from mepenal.exceptions import DataError
from mepenal.report import archive

FORMULA = "sbp ~ bs(age, df=3) + np.log(chol) + gender + [bmi ~ waist + hip]"
VERSION_2 = Path(__file__).with_name("version2")


@pytest.fixture
def results(diabetes):
    return mepenal.RIV.from_formula(FORMULA, diabetes).fit(penalty=None)


@pytest.fixture
def path(results, tmp_path):
    results.save(tmp_path / "fit.mepenal")
    return tmp_path / "fit.mepenal"


def rewrite(path, edit=lambda text: text, write=np.savez, **arrays):
    with np.load(path) as stored:
        arrays = {**stored, **arrays}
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
    with np.load(path) as stored:
        assert (
            max(max(stored[name].shape, default=0) for name in {*stored} - {"header", "digest"})
            < 20
        )
    results.given_selection().save(path)
    with np.load(path) as stored:
        # The last three are the covariance, its axes and its degrees of freedom.
        assert set(stored) == {
            "header",
            "digest",
            "params",
            "support",
            "array_2",
            "array_3",
            "array_4",
        }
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


@pytest.mark.parametrize(
    ("name", "term", "figures", "given"),
    [
        ("selected", "bmi", [0.40228, 0.46146, 0.87176, 0.43480, -0.60727, 1.45681], 0.51509),
        ("cox", "x1", [0.81743, 0.21424, 3.81544, 0.00554, 0.31964, 1.31522], 0.20984),
        ("absorbed", "age", [0.61152, 0.06597, 9.27023, 0.0, 0.48124, 0.74181], 0.06597),
    ],
)
def test_version_2_stays_readable(name, term, figures, given):
    loaded = mepenal.load(VERSION_2 / f"{name}.mepenal")
    assert_allclose(loaded.summary_frame().loc[term], figures, atol=1e-5)
    assert_allclose(loaded.given_selection().bse[term], given, atol=1e-5)
    assert term in str(loaded.summary())


def test_version_2_still_predicts():
    selected, cox, absorbed = (
        mepenal.load(VERSION_2 / f"{name}.mepenal") for name in ("selected", "cox", "absorbed")
    )
    new = {"age": 50, "hdl": 50, "bmi": 30, "gender": "male"}
    assert_allclose(selected.predict(new), 139.39733)
    assert_allclose([*absorbed.predict(new), absorbed.rsquared_within], [140.60309, 0.21049564])
    curves = cox.survival({"x1": 0, "z1": 1, "group": [0, 1]}, 0.3)
    assert_allclose(np.ravel(curves), [0.376633, 0.457876], atol=1e-6)


def test_an_unknown_kind_of_set_is_damage(tmp_path):
    header, arrays, _ = archive.unpack((VERSION_2 / "selected.mepenal").read_bytes())
    header["reference"]["sets"][0][0] = "Unknown"
    archive.write(tmp_path / "fit", header | arrays)
    with pytest.raises(DataError, match=r"damaged.*Unknown"):
        mepenal.load(tmp_path / "fit")


def test_loading_evaluates_nothing(path, tmp_path):
    marker = tmp_path / "ran"
    code = json.dumps(f"np.save({str(marker)!r}, 1) or np.log(chol)")[1:-1]
    header, arrays, _ = archive.unpack(path.read_bytes())
    text = json.dumps(header | arrays, default=np.ndarray.tolist).replace("np.log(chol)", code)
    forged = json.loads(text)
    archive.write(path, header | arrays | {key: forged[key] for key in ("encoder", "description")})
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
        (lambda p: rewrite(p, params=np.zeros(7)), "damaged.*changed"),
        (lambda p: rewrite(p, lambda t: t.replace('"nobs": ', '"nobs": 1')), "damaged"),
        (lambda p: rewrite(p, lambda t: t.replace('"version": 2', '"version": 1')), "damaged"),
        (lambda p: rewrite(p, write=np.savez_compressed, big=np.zeros(10**6)), "compressed"),
        (lambda p: rewrite(p, lambda t: t.replace('"version": 2', '"version": 3', 1)), "Upgrade"),
    ],
    ids=[
        "truncated",
        "pickle",
        "numbers",
        "field",
        "earlier",
        "compressed",
        "later",
    ],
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


def small_fit(index=None):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 3)), index, ["y", "x", "o"])
    return mepenal.PenalizedGLM.from_formula("y ~ x", data, offset="o").fit(penalty=None)


def saved(results):
    results.save(file := io.BytesIO(), include_data=True)
    return file.getvalue()


DAYS = pd.date_range("2021-03-26", periods=6, tz="Europe/Paris", name="day")
MONTHS = pd.period_range("1990", periods=6, freq="M")
INDEXES = {
    "range": pd.RangeIndex(20, 2, -3, name=7),
    "unsigned": pd.Index(np.arange(6, dtype=np.uint64) + np.uint64(2**63), name=("a", 1)),
    "float": pd.Index([0.5, np.nan, np.inf, 1, 1, 2], dtype=np.float32),
    "bool": pd.Index([True, False] * 3),
    "text": pd.Index(["a", "", None, "é\0", "1", "nan"]),
    "string": pd.Index(["a", None] * 3, dtype="string"),
    "nullable": pd.Index([2**60 + 1, None] * 3, dtype="Int64"),
    "arrow": pd.Index([1.5, None] * 3, dtype="double[pyarrow]"),
    "arrow dates": pd.Index([dt.date(2020, 1, 1), None] * 3, dtype="date32[pyarrow]"),
    "mixed": pd.Index([1, "1", 1.5, None, (1, ("a", np.int8(2))), b"\xff"]),
    "objects": pd.Index([Decimal("1.10"), UUID(int=5), dt.time(3), DAYS[0], MONTHS[0], pd.NA]),
    "dates": pd.Index([dt.date(2020, 1, 1), dt.datetime(1500, 1, 1), dt.timedelta(1)] * 2),
    "zoned": DAYS,
    "fixed offset": DAYS.tz_convert(dt.timezone(dt.timedelta(hours=-3.5))).insert(0, pd.NaT)[:6],
    "naive": pd.DatetimeIndex(["2020-01-01", None] * 3).as_unit("s"),
    "spans": pd.timedelta_range("1h", periods=6, freq="90min"),
    "periods": MONTHS.insert(0, pd.NaT)[:6],
    "fiscal quarters": pd.period_range("1990Q1", periods=6, freq="Q-MAR"),
    "intervals": pd.interval_range(0, 6, closed="left"),
    "categories": pd.CategoricalIndex(["b", None, "a"] * 2, ["c", "b", "a"], ordered=True),
    "bins": pd.Index(pd.cut(np.arange(6), 2)),
    "panel": pd.MultiIndex.from_arrays([["a", None] * 3, DAYS, MONTHS], names=["id", "day", None]),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_every_kind_of_index_comes_back(index):
    fit = small_fit(index)
    resid = mepenal.load(io.BytesIO(saved(fit))).resid
    assert_index_equal(resid.index, index, exact=True)
    assert_series_equal(resid, fit.resid)


def test_a_nameless_zone_keeps_its_instants_and_a_custom_frequency_its_days():
    days = pd.bdate_range("2021-03-26", periods=6, freq="C", holidays=["2021-03-29"])
    days = days.tz_localize("dateutil/Europe/Paris")
    for index in days, pd.bdate_range("2021-03-26", periods=6, freq="C", holidays=["2021-03-29"]):
        assert list(mepenal.load(io.BytesIO(saved(small_fit(index)))).resid.index) == list(index)


def test_labels_that_cannot_come_back_are_refused():
    with pytest.raises(ValueError, match="index holds a frozenset"):
        saved(small_fit(pd.Index([frozenset([i]) for i in range(6)])))


def test_a_file_that_cannot_be_read_is_not_called_damaged(path):
    with pytest.raises(FileNotFoundError):
        mepenal.load(path.with_name("absent"))
    with path.open() as file, pytest.raises(TypeError, match="binary"):
        mepenal.load(file)


def test_any_damage_is_named_or_harmless():
    raw = saved(small_fit(DAYS))
    whole = saved(mepenal.load(io.BytesIO(raw)))
    directory = raw.index(b"PK\x01\x02")
    # Checksums guard the arrays, but nothing guards the directory at the end.
    places = [*range(0, directory, 7), *range(directory, len(raw))]
    copies = [raw[:end] for end in places[::5]]
    copies += [
        raw[:i] + bytes([raw[i] ^ bits]) + raw[i + 1 :] for i in places for bits in (1, 0xFF)
    ]
    messages = []
    for copy in copies:
        try:
            loaded = mepenal.load(io.BytesIO(copy))
        except DataError as error:
            messages.append(str(error))
        else:
            assert members(saved(loaded)) == members(whole)
    assert len(messages) > len(copies) / 2
    assert all("damaged" in message for message in messages)


def test_a_shortened_array_is_damage():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(9000, 2)), columns=["y", "x"])
    data.index = data.index.to_numpy() ** 2
    raw = saved(mepenal.PenalizedGLM.from_formula("y ~ x", data).fit(penalty=None))
    before, shape, after = raw.rpartition(b"(9000,)")
    with pytest.raises(DataError, match="checksum"):
        mepenal.load(io.BytesIO(before + shape.replace(b"9", b"1") + after))


def members(raw):
    with np.load(io.BytesIO(raw)) as stored:
        return {name: array.tobytes() for name, array in stored.items()}

import functools
import hashlib
import http.server
import threading

import numpy as np
import pandas as pd
import pooch
import pytest

from mepenal import datasets

COLUMNS = ["age", "sbp21", "sbp22", "sbp31", "sbp32", "smoke", "chol2", "chol3", "chd"]


def test_diabetes(diabetes):
    assert diabetes.shape == (403, 20)
    assert diabetes[["sbp2", "dbp2"]].isna().sum().tolist() == [262, 262]
    assert diabetes.loc[0, ["stab_glu", "sbp", "dbp", "time_ppn"]].tolist() == [82, 118, 59, 720]
    assert diabetes.bmi[0] == pytest.approx(703 * 121 / 62**2)


def test_framingham(framingham):
    assert list(framingham) == [*COLUMNS, "log_sbp2", "log_sbp3"]
    assert (len(framingham), framingham.chd.sum()) == (1615, 128)
    pressure = framingham[["sbp31", "sbp32"]].mean(axis=1)
    np.testing.assert_allclose(np.exp(framingham.log_sbp3) + 50, pressure)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Serve an invented file of the same form on loopback, and return its path."""
    names = ["OBS", "AGE", "SBP21", "SBP22", "SBP31", "SBP32", "SMOKE", "CHOLEST2", "CHOLEST3"]
    frame = pd.DataFrame(np.arange(100, 130).reshape(3, 10), columns=[*names, "FIRSTCHD"])
    path = tmp_path / "framingham.rda"
    pytest.importorskip("rdata", "1.0").write_rda(path, {"framingham": frame})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/framingham.rda"
        monkeypatch.setattr(datasets, "_FRAMINGHAM_URL", url)
        monkeypatch.setattr(
            datasets, "_FRAMINGHAM_SHA256", hashlib.sha256(path.read_bytes()).hexdigest()
        )
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache" / name)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("MEPENAL_DATA", raising=False)
        yield path
        server.shutdown()


def test_framingham_is_downloaded_once(served):
    first = datasets.load_framingham()
    assert first.loc[0, COLUMNS].tolist() == list(range(101, 110))
    served.unlink()
    pd.testing.assert_frame_equal(datasets.load_framingham(), first)


def test_a_named_folder_is_read_but_never_written(served, tmp_path, monkeypatch):
    folder = tmp_path / "mine"
    folder.mkdir()
    monkeypatch.setenv("MEPENAL_DATA", str(folder))
    assert len(datasets.load_framingham()) == 3
    assert not list(folder.iterdir())

    (folder / served.name).write_bytes(b"the user's own file")
    with pytest.raises(ValueError, match="checksum"):
        datasets.load_framingham()
    assert (folder / served.name).read_bytes() == b"the user's own file"


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_a_failed_download_says_where_to_put_the_file(served, tmp_path, damage):
    damage(served)
    with pytest.raises(OSError, match=r"save it as .*cache.*framingham\.rda"):
        datasets.load_framingham()
    assert not (tmp_path / "cache" / "mepenal" / served.name).exists()

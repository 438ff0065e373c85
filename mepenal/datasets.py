"""Example data sets."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError

__all__ = ["load_diabetes", "load_framingham"]

_FRAMINGHAM_URL = (
    "https://raw.githubusercontent.com/TimothyHyndman/deconvolve/"
    "05a18c54a2a70563c51179db33ef55ef39bf4b5f/data/framingham.rda"
)
_FRAMINGHAM_SHA256 = "4c8850371dea1a627bfe3a8eedf9d488e62816b67c2075c2a83f85304097e863"


def load_diabetes() -> pd.DataFrame:
    """Load a diabetes screening study of 403 residents of two counties in Virginia.

    Returns
    -------
    DataFrame
        All the rows, with missing values kept. The columns are ``id``, ``chol``, ``stab_glu``,
        ``hdl``, ``ratio``, ``glyhb``, ``location``, ``age``, ``gender``, ``height`` (inches),
        ``weight`` (pounds), ``frame``, the blood pressures ``sbp`` and ``dbp``, their second
        readings ``sbp2`` and ``dbp2``, ``waist`` and ``hip`` (inches), ``time_ppn`` (minutes
        since eating) and ``bmi``.

    References
    ----------
    Willems, Saunders, Hunt and Schorling (1997), *Southern Medical Journal* 90, 814-820.
    """
    package = Path(__file__).parent
    # A wheel holds the files inside the package; a checkout holds them beside it.
    folder = package / "data" if (package / "data").is_dir() else package.parent / "datasets"
    data = pd.read_csv(folder / "diabetes.csv")
    pressures = {"bp.1s": "sbp", "bp.1d": "dbp", "bp.2s": "sbp2", "bp.2d": "dbp2"}
    data = data.rename(columns=lambda name: pressures.get(name, name.replace(".", "_")))
    return data.assign(bmi=703 * data["weight"] / data["height"] ** 2)


def load_framingham() -> pd.DataFrame:
    """Load coronary heart disease and blood pressure of 1,615 men in the Framingham study.

    The file is read from the folder that the environment variable ``MEPENAL_DATA`` names, or
    else from the user's cache. If it is in neither, it is downloaded from GitHub to the cache.

    Returns
    -------
    DataFrame
        ``age``; systolic pressures ``sbp21``, ``sbp22``, ``sbp31`` and ``sbp32`` (exam, then
        reading); ``smoke``; cholesterol ``chol2`` and ``chol3``; the outcome ``chd``; and
        ``log_sbp2`` and ``log_sbp3``, the log of an exam's mean reading less 50.

    Raises
    ------
    OSError
        If the file is absent and cannot be downloaded. The message says where to put it.

    References
    ----------
    Carroll, Ruppert, Stefanski and Crainiceanu (2006), *Measurement Error in Nonlinear Models*.
    """
    import rdata

    (data,) = rdata.read_rda(_find_framingham()).values()
    names = {"CHOLEST2": "chol2", "CHOLEST3": "chol3", "FIRSTCHD": "chd"}
    data = data.rename(columns=lambda name: names.get(name, str(name).lower()))
    columns = ["age", "sbp21", "sbp22", "sbp31", "sbp32", "smoke", "chol2", "chol3", "chd"]
    data = data[columns].astype("int64").reset_index(drop=True)
    for exam in "23":
        data[f"log_sbp{exam}"] = np.log((data[f"sbp{exam}1"] + data[f"sbp{exam}2"]) / 2 - 50)
    return data


def _find_framingham() -> Path:
    import pooch

    name, cache = "framingham.rda", pooch.os_cache("mepenal")
    # pooch replaces a file whose checksum differs, so it is not let near the user's own folder.
    folder = os.environ.get("MEPENAL_DATA")
    if folder and (path := Path(folder, name).expanduser()).exists():
        if pooch.file_hash(str(path)) != _FRAMINGHAM_SHA256:
            raise DataError(f"{path} has the wrong checksum. Replace it with {_FRAMINGHAM_URL}.")
        return path
    try:
        downloader = pooch.HTTPDownloader(timeout=30)
        return Path(
            pooch.retrieve(_FRAMINGHAM_URL, _FRAMINGHAM_SHA256, name, cache, downloader=downloader)
        )
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not get the Framingham data. Download {_FRAMINGHAM_URL} and save it as "
            f"{cache / name}, or set MEPENAL_DATA to a folder that holds it."
        ) from error

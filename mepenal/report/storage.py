"""Saved results: a NumPy archive of plain arrays, one of which holds JSON."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mepenal.core.arrays import Floats
from mepenal.core.estimate import Estimate
from mepenal.core.families import Family, get_family
from mepenal.core.options import Options
from mepenal.core.table import Table
from mepenal.core.terms import Terms
from mepenal.design.design import NO_TERMS, Design, Mismeasured
from mepenal.design.encoder import Encoder
from mepenal.exceptions import DataError
from mepenal.inference.coefficients import Coefficients, need_rows
from mepenal.report.summary import Description

Fit = TypeVar("Fit", bound=Coefficients)

FORMAT, VERSION = "mepenal results", 1

# Other extras may hold a value for each of the user's rows.
_EXTRAS = ("simex_zeta", "simex_params", "simex_grid", "simex_curve")


class SavedModel:
    """What a loaded result knows of its model: names, the family and how to encode new data."""

    can_fit = False

    def __init__(self, design: Design, family: Family, names: list[str], own_mean: bool) -> None:
        self.design, self.family = design, family
        self.exog_names, self.endog_names = names, design.endog_name
        self.mean_at = self._refuse if own_mean else None

    def _refuse(self, params: Floats, regressors: Floats, offset: Floats | None) -> Floats:
        raise ValueError(
            "This model predicts with a function of yours, and a saved file holds no functions. "
            "Apply it to params, or keep the results with pickle."
        )


def save(
    results: Coefficients,
    description: Description,
    path: str | os.PathLike[str],
    include_data: bool,
) -> None:
    """Write results, so that the file is never seen half written."""
    arrays = _arrays(results) | (_rows(need_rows(results, "Saved data")) if include_data else {})
    header = json.dumps(_header(results, description)).encode()
    path = Path(path).expanduser().resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mepenal-") as folder:
        draft = Path(folder, "results")
        with draft.open("wb") as file:
            np.savez(file, header=np.frombuffer(header, dtype=np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)


def read(path: str | os.PathLike[str], kind: type[Fit]) -> tuple[Fit, Description]:
    """Read a file, as an object of the class `kind`."""
    try:
        arrays = _read(Path(path).expanduser())
        header = json.loads(arrays.pop("header").tobytes())
        if header["format"] != FORMAT:
            raise ValueError("it has another format")
        if header["version"] <= VERSION:
            return _rebuild(header, arrays, kind), Description(**header["description"])
    except (zipfile.BadZipFile, ValueError, LookupError, TypeError, MemoryError) as error:
        raise DataError(
            f"{path} is damaged, or was not written by Results.save ({error})."
        ) from error
    raise DataError(f"{path} has format version {header['version']}. Upgrade mepenal to read it.")


def _header(results: Coefficients, description: Description) -> dict[str, Any]:
    model, design, estimate = results.model, results.model.design, results.estimate
    return {
        "format": FORMAT,
        "version": VERSION,
        "description": description._asdict(),
        "family": [model.family.name, model.family.link],
        "outcome": design.endog_name,
        "params": model.exog_names,
        "columns": list(design.names),
        "mismeasured": design.mismeasured.columns.tolist(),
        "intercept": bool(design.intercept),
        "offset": design.offset is not None,
        "formula": design.formula,
        "encoder": design.encoder.to_json(),
        "own_mean": model.mean_at is not None,
        "double_selection": results.by_double_selection,
        "nobs": int(results.nobs),
        "n_groups": results.n_groups,
        "cov_type": results.cov_type,
        "converged": results.converged,
        "alpha": None if estimate.alpha is None else float(estimate.alpha),
    }


def _arrays(results: Coefficients) -> dict[str, Any]:
    estimate = results.estimate
    arrays = {"params": estimate.params, "support": estimate.support, "cov": estimate.cov}
    arrays |= {key: estimate.extras.get(key) for key in _EXTRAS}
    arrays |= {f"curve_{key}": value for key, value in estimate.extras.get("curve", {}).items()}
    return {key: value for key, value in arrays.items() if value is not None}


def _rows(design: Design) -> dict[str, Any]:
    index = np.arange(design.nobs) if design.index is None else design.index.to_numpy()
    if index.dtype == object:
        index = np.array([str(label) for label in index])
    offset = {} if design.offset is None else {"offset": design.offset}
    return {"endog": design.endog, "exog": design.exog.take(), "index": index, **offset}


def _read(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        # `save` does not compress, so a small file cannot ask for much memory.
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise ValueError("it expands beyond its own size")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(
                archive.open(name), allow_pickle=False
            )
            for name in archive.namelist()
        }


def _rebuild(header: dict[str, Any], arrays: dict[str, Any], kind: type[Fit]) -> Fit:
    params, support, cov = arrays["params"], arrays["support"], arrays.get("cov")
    size = len(params[support])
    if len(params) != len(header["params"]) or (cov is not None and set(cov.shape) != {size}):
        raise ValueError("its arrays disagree in size")
    extras = {key: arrays[key] for key in _EXTRAS if key in arrays}
    extras["double_selection"] = header["double_selection"]
    if "curve_knots" in arrays:
        extras["curve"] = {"knots": arrays["curve_knots"], "column": int(arrays["curve_column"])}
    estimate = Estimate(params, support, cov, header["converged"], header["alpha"], extras=extras)
    family = get_family(*header["family"])
    model = SavedModel(_design(header, arrays), family, header["params"], header["own_mean"])
    results = kind(model, Options(cov_type=header["cov_type"]), estimate)
    results.nobs, results.n_groups = header["nobs"], header["n_groups"]
    return results


def _design(header: dict[str, Any], arrays: dict[str, Any]) -> Design:
    """Rebuild the outcome and the regressors, with no rows unless they were saved."""
    names, endog = header["columns"], arrays.get("endog", np.empty(0))
    nobs = len(endog)
    return Design(
        endog=endog,
        endog_name=header["outcome"],
        exog=Table(nobs, [arrays.get("exog", np.empty((0, len(names))))]),
        names=names,
        terms=Terms.single(names),
        intercept=header["intercept"],
        mismeasured=replace(Mismeasured.none(nobs), columns=np.array(header["mismeasured"], int)),
        instruments=Table(nobs),
        instrument_names=(),
        instrument_terms=NO_TERMS,
        offset=arrays.get("offset", np.empty(0)) if header["offset"] else None,
        index=pd.Index(arrays.get("index", [])),
        formula=header["formula"],
        encoder=Encoder.from_json(header["encoder"]),
    )

"""What a saved result holds.

To add a field, write it in `_fields` or `_estimate_fields`, read it back in the function that
follows, and give its value for older files in `_from_version_1`.
"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal.design.design import NO_TERMS, Design, Measurement

# Loading finds each kind of `RobustSet` by its name, so their modules must be imported.
from mepenal.estimators.iv_glm import attenuation  # noqa: F401
from mepenal.estimators.weak import sets  # noqa: F401
from mepenal.exceptions import DataError
from mepenal.fitting.estimate import Details, Estimate, Knots, Limit, SimexCurve
from mepenal.fitting.structural import Structural
from mepenal.formula.encoder import Encoder
from mepenal.inference.coefficients import Coefficients, need_rows
from mepenal.inference.hazards import Baseline
from mepenal.least_squares.absorbed import Absorbed
from mepenal.linalg.arrays import Floats
from mepenal.linalg.table import Table
from mepenal.outcomes.families import Family, get_family
from mepenal.report import archive
from mepenal.report.index import read_index, write_index
from mepenal.report.levels import absorbed_fields
from mepenal.report.summary import Description
from mepenal.sampling.design import Sampling
from mepenal.selection.blocks import Terms
from mepenal.selection.options import Options
from mepenal.variance.covariance import Adjustment, Covariance
from mepenal.variance.intervals import RobustSet
from mepenal.variance.pooled import PooledCovariance

FORMAT, VERSION = "mepenal results", 2
#: The attributes of a result that need its rows, and are plain JSON.
KEPT = (
    "_n_absorbed",
    "_statistics",
    "_first_stage_f",
    "_clusters",
    "_absorbed",
    "_term_columns",
    "_spans",
)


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
    results: Any,
    description: Description,
    given: Coefficients,
    given_description: Description,
    file: archive.File,
    include_data: bool,
) -> None:
    """Write a fit, its form given the selection, their summaries' text, and perhaps the rows."""
    rows = _row_fields(need_rows(results, "Saved data")) if include_data else {}
    rows["absorbed"] = absorbed_fields(results, include_data)
    if results.model.family.survival:
        with suppress(ValueError):
            rows["baseline"] = results._baseline._asdict()
    rows["given"] = {"cov_type": given.cov_type, "description": given_description._asdict()}
    archive.write(
        file,
        _fields(results, description)
        | rows
        | {"kept": {name: getattr(results, name) for name in KEPT}},
    )


def read[Fit: Coefficients](
    file: archive.File, kind: type[Fit]
) -> tuple[Fit, Description, tuple[Options, Description]]:
    """Read a fit, as an object of the class `kind`, with the other things that `save` takes."""
    raw, name = archive.contents(file), file if isinstance(file, str | os.PathLike) else "The file"
    try:
        header, arrays = archive.unpack(raw)
        if header["format"] != FORMAT:
            raise ValueError("it has another format")
        if header["version"] <= VERSION:
            fields = _from_version_1(header, arrays) if header["version"] == 1 else header | arrays
            given = fields["given"]
            given = Options(cov_type=given["cov_type"]), Description(**given["description"])
            results = _results(fields, kind)
            vars(results).update({k: v for k, v in fields["kept"].items() if k in KEPT})
            if fields.get("baseline"):
                vars(results)["_baseline"] = Baseline(**fields["baseline"])
            return results, Description(**fields["description"]), given
    except archive.UNREADABLE as error:
        raise DataError(
            f"{name} is damaged, or was not written by Results.save ({error})."
        ) from error
    raise DataError(f"{name} has format version {header['version']}. Upgrade mepenal to read it.")


def without_rows(results: Any, estimate: Estimate, absorbed: dict[str, Any] | None) -> Any:
    """Return another estimate of a fit's model, as a result that holds no rows."""
    found = _results(_fields(results, results.description) | {"absorbed": absorbed}, type(results))
    found.estimate = estimate
    vars(found).update(
        {
            name: getattr(results, name)
            for name in ("_n_absorbed", "_clusters", "_absorbed", "_spans")
        }
    )
    terms = {k: np.intersect1d(v, estimate.support) for k, v in results._term_columns.items()}
    vars(found)["_term_columns"] = {k: v.tolist() for k, v in terms.items() if len(v)}
    return found


def _from_version_1(header: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a version 1 file as they are written now."""
    fields = {**header, **arrays, "simex": None, "knots": None, "structural": None, "cov": None}
    fields |= {
        "given": header,
        "reference": None,
        "comparable": None,
        "sets": [],
        "kept": {},
        "limit": None,
    }
    if "cov" in arrays:
        sampling = Sampling(header["nobs"], None, None, header["n_groups"], header["cov_type"])
        df = sampling.df(len(arrays["support"]), get_family(*header["family"]).has_dispersion)
        fields["cov"] = {
            "inner": arrays["cov"],
            "axes": None,
            "df": df,
            "adjustment": None,
            "floors": [],
        }
    if "simex_zeta" in arrays:
        fields["simex"] = {name: arrays[f"simex_{name}"] for name in SimexCurve._fields}
    if "curve_knots" in arrays:
        fields["knots"] = {"values": arrays["curve_knots"], "column": int(arrays["curve_column"])}
    fields |= {"names": header["params"], "has_offset": header["offset"]}
    fields["offset"] = arrays.get("offset")
    intercept = header["intercept"] and header["params"][:1] == header["columns"][:1]
    fields["df_model"] = len(arrays["support"]) - int(intercept and 0 in arrays["support"])
    if "index" in arrays:
        fields["index"] = write_index(pd.Index(arrays["index"]))
    return fields


def _fields(results: Coefficients, description: Description) -> dict[str, Any]:
    model, design = results.model, results.model.design
    return {
        "format": FORMAT,
        "version": VERSION,
        "description": description._asdict(),
        "family": [model.family.name, model.family.link],
        "outcome": design.endog_name,
        "names": model.exog_names,
        "columns": list(design.names),
        "mismeasured": design.mismeasured.columns.tolist(),
        "intercept": design.intercept,
        "has_offset": design.offset is not None,
        "formula": design.formula,
        "encoder": design.encoder.to_json(),
        "own_mean": model.mean_at is not None,
        "nobs": results.nobs,
        "n_groups": results.n_groups,
        "df_model": results.df_model,
        "cov_type": results.cov_type,
        **_estimate_fields(results.estimate),
    }


def _results[Fit: Coefficients](fields: dict[str, Any], kind: type[Fit]) -> Fit:
    family = get_family(*fields["family"])
    model = SavedModel(_design(fields), family, fields["names"], fields["own_mean"])
    estimate = _estimate(fields, len(model.exog_names))
    results = kind(model, Options(cov_type=fields["cov_type"]), estimate)
    results.nobs, results.n_groups = fields["nobs"], fields["n_groups"]
    results.df_model = fields["df_model"]
    return results


def _estimate_fields(estimate: Estimate) -> dict[str, Any]:
    cov, details, structural = estimate.cov, estimate.details, estimate.details.structural
    if structural is not None:
        structural = structural._asdict() | {
            "cov": structural.cov and _covariance_fields(structural.cov)
        }
    return {
        "params": estimate.params,
        "support": estimate.support,
        "cov": cov and _covariance_fields(cov),
        "reference": estimate.reference and _estimate_fields(estimate.reference),
        "comparable": estimate.comparable,
        "sets": [each.fields() for each in details.sets],
        "converged": estimate.converged,
        "alpha": estimate.alpha,
        "double_selection": estimate.separate,
        "simex": details.simex and details.simex._asdict(),
        "structural": structural,
        "limit": estimate.limit and estimate.limit._asdict(),
        "knots": details.knots and details.knots._asdict(),
    }


def _covariance_fields(cov: Covariance) -> dict[str, Any]:
    adjustment = cov.adjustment and cov.adjustment._asdict()
    pooled: dict[str, Any] = {}
    if isinstance(cov, PooledCovariance):
        pooled = {"within": list(map(_covariance_fields, cov.within)), "df_resid": cov.df_resid}
    return pooled | {
        "inner": cov.inner,
        "axes": cov.axes,
        "df": np.asarray(cov.df),
        "adjustment": adjustment,
        "floors": [_covariance_fields(each) for each in cov.floors],
    }


def _covariance(fields: dict[str, Any]) -> Covariance:
    adjustment = fields["adjustment"] and Adjustment(**fields["adjustment"])
    df, floors = np.asarray(fields["df"])[()], tuple(map(_covariance, fields["floors"]))
    if "within" in fields:
        within, df_resid = tuple(map(_covariance, fields["within"])), fields["df_resid"]
        return PooledCovariance(
            fields["inner"], fields["axes"], df, within=within, df_resid=df_resid
        )
    return Covariance(fields["inner"], fields["axes"], df, adjustment, floors)


def _estimate(fields: dict[str, Any], width: int) -> Estimate:
    params, support, simex, knots = (fields[key] for key in ("params", "support", "simex", "knots"))
    cov = _covariance(fields["cov"]) if fields["cov"] and fields["converged"] else None
    if len(params) != width or (cov is not None and cov.bse.shape != params[support].shape):
        raise ValueError("its arrays disagree in size")
    details = Details(simex=simex and SimexCurve(**simex), knots=knots and Knots(**knots))
    estimate = Estimate(params, support, cov, fields["converged"], fields["alpha"], details=details)
    estimate.limit = fields["limit"] and Limit(**fields["limit"])
    details.sets = list(map(RobustSet.from_fields, fields["sets"]))
    if found := fields["structural"]:
        spread = found["cov"] and _covariance(found["cov"])
        details.structural = Structural(found["offsets"], found["shares"], spread)
    estimate.reference = fields["reference"] and _estimate(fields["reference"], width)
    estimate.separate, estimate.comparable = fields["double_selection"], fields["comparable"]
    return estimate


def _row_fields(design: Design) -> dict[str, Any]:
    index = write_index(pd.RangeIndex(design.nobs) if design.index is None else design.index)
    rows = {"endog": design.endog, "exog": design.exog.take(), "offset": design.offset}
    return {**rows, "index": index}


def _design(fields: dict[str, Any]) -> Design:
    """Rebuild the outcome and the regressors, with no rows unless they were saved."""
    names, endog = fields["columns"], fields.get("endog", np.empty(0))
    nobs = len(endog)
    return Design(
        endog=endog,
        endog_name=fields["outcome"],
        exog=Table(nobs, [fields.get("exog", np.empty((0, len(names))))]),
        names=names,
        terms=Terms.single(names),
        intercept=fields["intercept"],
        mismeasured=replace(Measurement.none(nobs), columns=np.array(fields["mismeasured"], int)),
        instruments=Table(nobs),
        instrument_names=(),
        instrument_terms=NO_TERMS,
        offset=(fields["offset"] if nobs else np.empty(0)) if fields["has_offset"] else None,
        index=read_index(fields["index"]) if nobs else None,
        formula=fields["formula"],
        absorbed=(absorbed := fields.get("absorbed")) and Absorbed(**absorbed),
        encoder=Encoder.from_json(fields["encoder"]),
    )

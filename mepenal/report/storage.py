"""What a saved result holds.

To add a field, write it in `_model_fields` or `_estimate_fields`, read it back in the function that
follows, and give its value for older files in `_from_version_1`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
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
from mepenal.inference.coefficients import kept_values, need_rows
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


@dataclass
class SavedModel:
    """What a loaded or pooled result knows of its model, which cannot be fitted again.

    Attributes
    ----------
    design : Design
        Names the columns and encodes new data. It has no rows unless they were saved.
    kept : dict
        The values of the results' `kept` properties.
    description : Description
        The summary's text.
    given : tuple
        The kind of standard errors, and the description, of the fit given its selection.
    """

    design: Design
    family: Family
    exog_names: list[str]
    mean_at: Callable[..., Floats] | None
    kept: dict[str, Any]
    description: Description
    given: tuple[str, Description]

    can_fit = False

    @classmethod
    def of(cls, results: Any) -> SavedModel:
        """Return a fit's model without its rows."""
        return _model(_model_fields(results, include_data=False))

    @property
    def endog_names(self) -> str:
        """The name of the outcome."""
        return self.design.endog_name

    def given_selection(self) -> tuple[SavedModel, Options]:
        """Return the model and the options of the fit given its selection."""
        return replace(self, description=self.given[1]), Options(cov_type=self.given[0])


def save(results: Any, file: archive.File, include_data: bool) -> None:
    """Write some `Results`, perhaps with their rows."""
    head = {"format": FORMAT, "version": VERSION, "cov_type": results.cov_type}
    fields = _model_fields(results, include_data) | _estimate_fields(results.estimate)
    archive.write(file, head | fields)


def read(file: archive.File) -> tuple[SavedModel, Options, Estimate]:
    """Return the arguments of the `Results` that were saved."""
    raw, name = archive.contents(file), file if isinstance(file, str | os.PathLike) else "The file"
    try:
        header, arrays, intact = archive.unpack(raw)
        if header["format"] != FORMAT:
            raise ValueError("it has another format")
        if header["version"] <= VERSION:
            if header["version"] != 1 and not intact:
                raise ValueError("it was changed after it was saved")
            fields = _from_version_1(header, arrays) if header["version"] == 1 else header | arrays
            estimate = _estimate(fields, len(fields["names"]))
            return _model(fields), Options(cov_type=fields["cov_type"]), estimate
    except archive.UNREADABLE as error:
        raise DataError(
            f"{name} is damaged, or was not written by Results.save ({error})."
        ) from error
    raise DataError(f"{name} has format version {header['version']}. Upgrade mepenal to read it.")


def _from_version_1(header: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a version 1 file as they are written now."""
    absent = ("simex", "knots", "structural", "reference", "comparable", "limit", "absorbed")
    fields = {**header, **arrays, **dict.fromkeys(absent), "given": header, "sets": [], "cov": None}
    support, nobs, n_groups = arrays["support"], header["nobs"], header["n_groups"]
    if "cov" in arrays:
        sampling = Sampling(nobs, None, None, n_groups, header["cov_type"])
        df = sampling.df(len(support), get_family(*header["family"]).has_dispersion)
        fields["cov"] = _covariance_fields(Covariance(arrays["cov"], df=df))
    if "simex_zeta" in arrays:
        fields["simex"] = {name: arrays[f"simex_{name}"] for name in SimexCurve._fields}
    if "curve_knots" in arrays:
        fields["knots"] = {"values": arrays["curve_knots"], "column": int(arrays["curve_column"])}
    if "index" in arrays:
        fields["index"] = write_index(pd.Index(arrays["index"]))
    intercept = header["intercept"] and header["params"][:1] == header["columns"][:1]
    df_model = len(support) - int(intercept and 0 in support)
    return fields | {
        "names": header["params"],
        "has_offset": header["offset"],
        "kept": {"nobs": nobs, "n_groups": n_groups, "df_model": df_model},
    }


def _model_fields(results: Any, include_data: bool) -> dict[str, Any]:
    model, design = results.model, results.model.design
    given = results if results.estimate.reference is None else results.given_selection()
    fields = {
        "description": results.description._asdict(),
        "given": {"cov_type": given.cov_type, "description": given.description._asdict()},
        "kept": kept_values(results),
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
        "absorbed": absorbed_fields(results, include_data),
    }
    if include_data:
        need_rows(results, "Saved data")
        fields |= {"endog": design.endog, "exog": design.exog.take(), "offset": design.offset}
        index = pd.RangeIndex(design.nobs) if design.index is None else design.index
        fields["index"] = write_index(index)
    return fields


def _model(fields: dict[str, Any]) -> SavedModel:
    names, endog = fields["columns"], fields.get("endog", np.empty(0))
    nobs, given = len(endog), fields["given"]
    design = Design(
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
        absorbed=fields["absorbed"] and Absorbed(**fields["absorbed"]),
        encoder=Encoder.from_json(fields["encoder"]),
    )
    return SavedModel(
        design,
        get_family(*fields["family"]),
        fields["names"],
        _unsaved_mean if fields["own_mean"] else None,
        fields["kept"],
        Description(**fields["description"]),
        (given["cov_type"], Description(**given["description"])),
    )


def _unsaved_mean(*arguments: Any) -> Floats:
    raise ValueError(
        "This model predicts with a function of yours, and a saved file holds no functions. "
        "Apply it to params, or keep the results with pickle."
    )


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
    fields: dict[str, Any] = {"inner": cov.inner, "axes": cov.axes, "df": np.asarray(cov.df)}
    if isinstance(cov, PooledCovariance):
        within = list(map(_covariance_fields, cov.within))
        return fields | {"within": within, "df_resid": cov.df_resid}
    floors = list(map(_covariance_fields, cov.floors))
    return fields | {"adjustment": cov.adjustment and cov.adjustment._asdict(), "floors": floors}


def _covariance(fields: dict[str, Any]) -> Covariance:
    shared = fields["inner"], fields["axes"], np.asarray(fields["df"])[()]
    if "within" in fields:
        within = tuple(map(_covariance, fields["within"]))
        return PooledCovariance(*shared, within=within, df_resid=fields["df_resid"])
    adjustment = fields["adjustment"] and Adjustment(**fields["adjustment"])
    return Covariance(*shared, adjustment, tuple(map(_covariance, fields["floors"])))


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

"""One pass over a Dask DataFrame, for all that its partitions must agree on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from pandas.util import hash_array, hash_pandas_object

from mepenal.design.builder import Builder, outcome_values
from mepenal.design.coding import factor_names
from mepenal.design.columns import check_finite, is_numeric, read_column
from mepenal.design.design import Design
from mepenal.design.factors import Learnt, first_values, learn_levels
from mepenal.design.frame import Frame
from mepenal.design.levels import find_levels
from mepenal.design.messages import unknown_column
from mepenal.design.outcome import read_outcome
from mepenal.design.partitioned import Elsewhere, PartitionedDesign, refuse, tree_reduce
from mepenal.design.roles import Formula
from mepenal.design.rows import NoRows, check_clusters, zero_weight_notes
from mepenal.exceptions import DataError, FormulaError

_FIRST_ROWS = 16
_GROUPS = "groups="


@dataclass
class Survey:
    """What some partitions hold.

    Attributes
    ----------
    counts : Counter
        The rows ``"used"``, ``"dropped"`` and of ``"zero"`` weight, and the total ``"weight"``.
    checksums : list of int
        One for each partition, in order.
    first : DataFrame or None
        The first few complete rows.
    states : dict
        What each factor's code learnt.
    distinct : dict
        The values of each categorical factor, the cluster labels, and the outcome's extremes.
    """

    counts: Counter[str]
    checksums: list[int]
    first: pd.DataFrame | None = None
    states: dict[str, Any] = field(default_factory=dict)
    distinct: dict[str, pd.Series] = field(default_factory=dict)


@dataclass(frozen=True)
class Reader:
    """Makes a `Design` of a partition, with the levels, weights and clusters of the whole."""

    builder: Builder
    formula: Formula
    learnt: Mapping[str, Learnt]
    event: str | None
    mean_weight: float
    clusters: pd.Index | None

    def __call__(self, data: pd.DataFrame) -> Design | None:
        frame = Frame(data)
        try:
            found = self.builder.keep_usable(self.formula, frame)
        except NoRows:
            return None
        del found["n_zero"]
        if "weights" in found:
            found["weights"] = found["weights"] / self.mean_weight
        if self.clusters is not None:
            found["groups"] = self.clusters.get_indexer(pd.Index(found["groups"]))
        endog = outcome_values(self.formula, frame)[0]
        if not is_numeric(endog):
            codes, levels = find_levels(endog)
            endog = np.array([str(level) == self.event for level in levels])[codes]
        learnt = {
            name: replace(each, values=each.factor.evaluate(frame, frame.index))
            for name, each in self.learnt.items()
        }
        found |= {"event": self.event, "notes": ()}
        return self.builder.assemble(self.formula, frame, learnt, endog.astype(float), found)


def from_partitions(builder: Builder, data: Any) -> PartitionedDesign:
    """Build the design of a Dask DataFrame."""
    import dask

    if builder.family.name != "gaussian":
        refuse(f"The {builder.family.name} family")
    for role, value in builder.per_row.items():
        if value is not None and not isinstance(value, str):
            raise TypeError(f"With a Dask DataFrame, {role} must be the name of a column.")
    labels = {str(label): label for label in data.columns}
    formula = builder.parse(labels)
    used = set(formula.used).difference(builder.means).union(builder.reserved)
    for name in sorted(used - labels.keys()):
        raise DataError(unknown_column(name, labels))
    frames = _partitions(data[[label for name, label in labels.items() if name in used]])

    examine = dask.delayed(partial(_survey, builder, formula), pure=False)
    survey = tree_reduce([examine(frame) for frame in frames], _merge)
    if survey.first is None:
        raise NoRows("The data have no complete rows.")
    reader = _reader(builder, formula, survey)
    first = reader(survey.first)
    assert first is not None
    n_groups = None if reader.clusters is None else len(reader.clusters)
    return PartitionedDesign(
        **_without_rows(first, survey.counts),
        frames=list(map(dask.delayed(_unchanged, pure=False), frames, survey.checksums)),
        read=dask.delayed(reader, pure=False, traverse=False),
        first=first,
        counts=(survey.counts["used"], n_groups),
    )


def _partitions(data: Any) -> list[Any]:
    """Return the delayed partitions, each with the categories that ``data.compute()`` has."""
    import dask

    frames = data.to_delayed()
    unknown = [name for name in data.select_dtypes("category") if not data[name].cat.known]
    if not unknown:
        return frames
    found = dask.compute(*(dask.delayed(_categories)(frame, unknown) for frame in frames))
    union = {name: list(dict.fromkeys(chain(*(each[name] for each in found)))) for name in unknown}
    return [dask.delayed(partial(_with_categories, union))(frame) for frame in frames]


def _categories(data: pd.DataFrame, names: Sequence[Any]) -> dict[Any, pd.Index]:
    return {name: data[name].cat.categories for name in names}


def _with_categories(categories: Mapping[Any, list[Any]], data: pd.DataFrame) -> pd.DataFrame:
    data = data.copy(deep=False)
    for name, levels in categories.items():
        data[name] = data[name].cat.set_categories(levels)
    return data


def _checksum(data: pd.DataFrame) -> int:
    """Hash every cell. The order of the rows is left out, as a shuffle does not fix it."""
    rows = hash_pandas_object(data, index=False).to_numpy()
    # pandas joins a row's cells almost linearly, so each row is mixed again before the sum.
    return int(hash_array(rows).sum())


def _unchanged(data: pd.DataFrame, checksum: int) -> pd.DataFrame:
    if _checksum(data) != checksum:
        raise DataError(
            "The Dask DataFrame no longer holds the rows that the model was built from: a file "
            "has changed, or a step is random. Build the model again, after data.persist() if "
            "the source may change."
        )
    return data


def _survey(builder: Builder, formula: Formula, data: pd.DataFrame) -> Survey:
    frame = Frame(data)
    try:
        found = builder.keep_usable(formula, frame)
    except NoRows as error:
        return Survey(Counter(dropped=len(data), zero=error.n_zero), [_checksum(data)])
    index, kept = frame.index, found["positions"]
    weight: Any = found["weights"].sum() if "weights" in found else len(index)
    survey = Survey(
        Counter(used=len(index), dropped=found["n_dropped"], zero=found["n_zero"], weight=weight),
        [_checksum(data)],
        data.iloc[:_FIRST_ROWS].copy() if kept is None else data.iloc[kept[:_FIRST_ROWS]],
    )
    outcome, survey.states[formula.outcome] = outcome_values(formula, frame)
    if is_numeric(outcome):
        check_finite(outcome.astype(float, copy=False), formula.outcome, index)
        outcome = np.array([outcome.min(), outcome.max()])
    values = {formula.outcome: outcome, _GROUPS: found.get("groups")}
    for name in factor_names(formula, frame):
        factor = formula.factor(name)
        value, _, is_categorical = first_values(factor, frame, index)
        values[name], survey.states[name] = value if is_categorical else None, factor.state
    for name, each in values.items():
        if each is not None:
            survey.distinct[name] = pd.Series(each).drop_duplicates(ignore_index=True)
    return survey


def _merge(*surveys: Survey) -> Survey:
    counts = sum((survey.counts for survey in surveys), Counter[str]())
    checksums = [checksum for survey in surveys for checksum in survey.checksums]
    if not (present := [survey for survey in surveys if survey.first is not None]):
        return Survey(counts, checksums)
    lead = present[0]
    for survey in present[1:]:
        for name in sorted(lead.distinct.keys() ^ survey.distinct.keys()):
            raise DataError(f"{name} is numeric in some partitions only. Give it one dtype.")
        for name in (name for name, state in lead.states.items() if survey.states[name] != state):
            raise FormulaError(
                f"{name} learns from all the rows, which a Dask DataFrame does not hold at once. "
                "Compute it as a column, or give a spline its knots, lower_bound and upper_bound."
            )
    distinct = {name: _union([each.distinct[name] for each in present]) for name in lead.distinct}
    return Survey(counts, checksums, lead.first, lead.states, distinct)


def _union(parts: Sequence[pd.Series]) -> pd.Series:
    union = pd.concat(parts).drop_duplicates(ignore_index=True)
    # Partitions with different categories lose the type, though not what it says.
    return union.astype("category") if parts[0].dtype == "category" else union


def _reader(builder: Builder, formula: Formula, survey: Survey) -> Reader:
    frame, counts = Frame(survey.first), survey.counts
    builder.keep_usable(formula, frame)
    distinct = {name: read_column(each, name).values for name, each in survey.distinct.items()}
    outcome = distinct[formula.outcome]
    event = read_outcome(outcome, formula.outcome, builder.family, pd.RangeIndex(len(outcome)))[1]
    learnt = {}
    for name in factor_names(formula, frame):
        factor = replace(formula.factor(name), state=survey.states[name])
        value, declared, _ = first_values(factor, frame, frame.index)
        if name in distinct:
            learnt[name] = learn_levels(factor, distinct[name], declared, counts["used"])
        else:
            learnt[name] = Learnt.numeric(factor, value)
    clusters = pd.Index(distinct[_GROUPS]) if _GROUPS in distinct else None
    if clusters is not None:
        check_clusters(clusters[:2].tolist())
    return Reader(builder, formula, learnt, event, counts["weight"] / counts["used"], clusters)


def _without_rows(first: Design, counts: Counter[str]) -> dict[str, Any]:
    """Return the fields of the whole design, from those of its first rows."""
    roles = first.mismeasured
    if roles.recipe is not None:
        refuse("A nonlinear term in a variable whose error is stated")
    if first.instruments.width and (columns := roles.modifiers.keys() - roles.instrumented):
        raise FormulaError(
            f"On a Dask DataFrame, {first.names[min(columns)]} needs an instrument of its own, "
            "as w:z is for x:z. Add one to the formula."
        )
    away: Any = Elsewhere()
    values = {each.name: getattr(first, each.name) for each in fields(Design)}
    values |= {
        name: None if values[name] is None else away
        for name in ("endog", "weights", "groups", "offset")
    }
    return values | {
        "exog": Elsewhere(first.exog.width),
        "instruments": Elsewhere(first.instruments.width),
        "mismeasured": replace(roles, values=away, modifiers=dict.fromkeys(roles.modifiers, away)),
        "extra": dict.fromkeys(first.extra, away),
        "index": None,
        "n_dropped": counts["dropped"],
        "notes": zero_weight_notes(counts["zero"]) + first.notes,
    }

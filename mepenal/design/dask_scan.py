"""One pass over a Dask DataFrame, for all that its partitions must agree on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from pandas.util import hash_array

from mepenal.design.builder import Builder, outcome_values
from mepenal.design.dask_rows import PartitionedDesign, Remote, refuse, tree_reduce
from mepenal.design.design import Design
from mepenal.exceptions import DataError, FormulaError
from mepenal.formula.coding import factor_names
from mepenal.formula.factors import Learnt, first_values, learn_levels
from mepenal.formula.roles import Formula
from mepenal.inputs.clusters import code_clusters
from mepenal.inputs.columns import check_finite, is_numeric, read_column
from mepenal.inputs.frame import Frame
from mepenal.inputs.levels import find_levels
from mepenal.inputs.messages import unknown_column
from mepenal.inputs.rows import NoRows, read_outcome, unused_notes

_FIRST_ROWS = 16


@dataclass
class PartitionScan:
    """Counts, levels and checksums of some partitions.

    Attributes
    ----------
    counts : Counter
        The rows ``"used"``, ``"dropped"`` and unused by cause, and the total ``"weight"``.
    checksums : list of int
        One for each partition, in order.
    labels : DataFrame
        The distinct rows of what `code_clusters` takes.
    first : DataFrame or None
        The first few complete rows.
    states : dict
        What each factor's code learnt.
    distinct : dict
        The values of each categorical factor, and the outcome's extremes.
    """

    counts: Counter[str]
    checksums: list[int]
    labels: pd.DataFrame
    first: pd.DataFrame | None = None
    states: dict[str, Any] = field(default_factory=dict)
    distinct: dict[str, pd.Series] = field(default_factory=dict)


@dataclass(frozen=True)
class PartitionReader:
    """Makes a `Design` of a partition, with the levels, weights and clusters of the whole."""

    builder: Builder
    formula: Formula
    learnt: Mapping[str, Learnt]
    event: str | None
    mean_weight: float
    cells: pd.Series | None

    def __call__(self, data: pd.DataFrame) -> Design | None:
        frame = Frame(data)
        try:
            found = self.builder.read(frame, self.formula.used, self.formula.transforms)
        except NoRows:
            return None
        labels = pd.DataFrame(found.pop("labels"))
        del found["unused"], found["absorb"]
        if "weights" in found:
            found["weights"] = found["weights"] / self.mean_weight
        if self.cells is not None:
            found["groups"] = self.cells.to_numpy()[
                self.cells.index.get_indexer(_cell_keys(labels))
            ]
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


def from_partitions(builder: Builder, text: str, instruments: bool, data: Any) -> PartitionedDesign:
    """Build the design of a Dask DataFrame."""
    import dask

    if not builder.family.linear:
        refuse(f"The {builder.family.name} family")
    for role, value in builder.per_row.items():
        if not isinstance(value, str):
            raise TypeError(f"With a Dask DataFrame, {role} must be the name of a column.")
        if role.startswith("absorb"):
            refuse("absorb=")
    if "strata" in builder.per_row and "groups" not in builder.per_row:
        refuse("strata= without the PSUs as groups=")
    labels = {str(label): label for label in data.columns}
    formula = builder.parse(text, labels, instruments)
    used = set(formula.used).difference(builder.means).union(builder.reserved)
    for name in sorted(used - labels.keys()):
        raise DataError(unknown_column(name, labels))
    frames = _partitions(data[[label for name, label in labels.items() if name in used]])

    scan_one = dask.delayed(partial(_scan, builder, formula), pure=False)
    scan = tree_reduce([scan_one(frame) for frame in frames], _merge)
    if scan.first is None:
        raise NoRows("The data have no complete rows.")
    coded = code_clusters(
        {r: read_column(c, str(r)).values for r, c in scan.labels.items()}, builder.lonely_psu
    )
    cells = pd.Series(coded["groups"], _cell_keys(scan.labels)) if coded else None
    reader = _reader(builder, formula, scan, cells)
    first = reader(scan.first)
    assert first is not None
    whole = replace(first, formula=text, **coded)
    return PartitionedDesign(
        **_without_rows(whole, scan.counts),
        frames=list(map(dask.delayed(_unchanged, pure=False), frames, scan.checksums, strict=True)),
        read=dask.delayed(reader, pure=False, traverse=False),
        first=first,
        counts=(scan.counts["used"], whole.n_groups),
    )


def _cell_keys(labels: pd.DataFrame) -> pd.Index:
    used = labels[labels["used"]] if "used" in labels else labels
    return pd.MultiIndex.from_frame(used) if used.shape[1] > 1 else pd.Index(used.iloc[:, 0])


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
    rows = np.zeros(len(data), dtype=np.uint64)
    for name, column in data.items():
        values, missing, _ = read_column(column, str(name))
        rows = hash_array(rows + hash_array(values))
        if missing is not None:
            rows += missing  # A missing integer is held as zero.
    return int(rows.sum())


def _unchanged(data: pd.DataFrame, checksum: int) -> pd.DataFrame:
    if _checksum(data) != checksum:
        raise DataError(
            "The Dask DataFrame no longer holds the rows that the model was built from: a file "
            "has changed, or a step is random. Build the model again, after data.persist() if "
            "the source may change."
        )
    return data


def _scan(builder: Builder, formula: Formula, data: pd.DataFrame) -> PartitionScan:
    frame = Frame(data)
    try:
        found = builder.read(frame, formula.used, formula.transforms)
    except NoRows as error:
        labels = pd.DataFrame(error.labels).drop_duplicates()
        return PartitionScan(Counter(dropped=len(data), **error.unused), [_checksum(data)], labels)
    index, kept = frame.index, found["positions"]
    weight: Any = found["weights"].sum() if "weights" in found else len(index)
    scan = PartitionScan(
        Counter(found["unused"], used=len(index), dropped=found["n_dropped"], weight=weight),
        [_checksum(data)],
        pd.DataFrame(found["labels"]).drop_duplicates(),
        data.iloc[:_FIRST_ROWS].copy() if kept is None else data.iloc[kept[:_FIRST_ROWS]],
    )
    outcome, scan.states[formula.outcome] = outcome_values(formula, frame)
    if is_numeric(outcome):
        check_finite(outcome.astype(float, copy=False), formula.outcome, index)
        outcome = np.array([outcome.min(), outcome.max()])
    values = {formula.outcome: outcome}
    for name in factor_names(formula, frame):
        factor = formula.factor(name)
        value, _, is_categorical = first_values(factor, frame, index)
        values[name], scan.states[name] = value if is_categorical else None, factor.state
    for name, each in values.items():
        if each is not None:
            scan.distinct[name] = pd.Series(each).drop_duplicates(ignore_index=True)
    return scan


def _merge(*scans: PartitionScan) -> PartitionScan:
    counts = sum((scan.counts for scan in scans), Counter[str]())
    checksums = [checksum for scan in scans for checksum in scan.checksums]
    tables = [scan.labels for scan in scans if len(scan.labels)] or [scans[0].labels]
    labels = pd.concat(tables).drop_duplicates(ignore_index=True)
    if not (present := [scan for scan in scans if scan.first is not None]):
        return PartitionScan(counts, checksums, labels)
    first = present[0]
    for scan in present[1:]:
        for name in sorted(first.distinct.keys() ^ scan.distinct.keys()):
            raise DataError(f"{name} is numeric in some partitions only. Give it one dtype.")
        for name in (name for name, state in first.states.items() if scan.states[name] != state):
            raise FormulaError(
                f"{name} learns from all the rows, which a Dask DataFrame does not hold at once. "
                "Compute it as a column, or give a spline its knots, lower_bound and upper_bound."
            )
    distinct = {name: _union([each.distinct[name] for each in present]) for name in first.distinct}
    return PartitionScan(counts, checksums, labels, first.first, first.states, distinct)


def _union(parts: Sequence[pd.Series]) -> pd.Series:
    union = pd.concat(parts).drop_duplicates(ignore_index=True)
    # Partitions with different categories lose the type, though not what it says.
    return union.astype("category") if parts[0].dtype == "category" else union


def _reader(
    builder: Builder, formula: Formula, scan: PartitionScan, cells: pd.Series | None
) -> PartitionReader:
    frame, counts = Frame(scan.first), scan.counts
    builder.read(frame, formula.used, formula.transforms)
    distinct = {name: read_column(each, name).values for name, each in scan.distinct.items()}
    outcome = distinct[formula.outcome]
    event = read_outcome(outcome, formula.outcome, builder.family, pd.RangeIndex(len(outcome)))[1]
    learnt = {}
    for name in factor_names(formula, frame):
        factor = replace(formula.factor(name), state=scan.states[name])
        value, declared, _ = first_values(factor, frame, frame.index)
        if name in distinct:
            learnt[name] = learn_levels(factor, distinct[name], declared, counts["used"])
        else:
            learnt[name] = Learnt.numeric(factor, value)
    return PartitionReader(
        builder, formula, learnt, event, counts["weight"] / counts["used"], cells
    )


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
    remote: Any = Remote()
    values = {each.name: getattr(first, each.name) for each in fields(Design)}
    values |= {
        name: None if values[name] is None else remote
        for name in ("endog", "weights", "offset", "groups")
    }
    return values | {
        "exog": Remote(first.exog.width),
        "instruments": Remote(first.instruments.width),
        "mismeasured": replace(
            roles, values=remote, modifiers=dict.fromkeys(roles.modifiers, remote)
        ),
        "extra": dict.fromkeys(first.extra, remote),
        "data": {},
        "index": None,
        "n_dropped": counts["dropped"],
        "notes": unused_notes(counts) + first.notes,
    }

"""From the labels of clusters and strata to their codes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError
from mepenal.inputs.levels import find_labels
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Floats, Ints
from mepenal.sampling.clusters import Strata, TwoWay

# Surveys number their PSUs 1, 2 and sometimes 3 within each stratum.
_FEWEST_CLUSTERS = 4
_LONELY_RULES = ("fail", "certainty", "remove", "adjust", "average")


def code_clusters(labels: Mapping[str, Any], lonely_psu: str) -> dict[str, Any]:
    """Return the design's `groups` and `clustering`.

    `labels` holds ``groups``, ``groups 2`` and ``strata``, where given. With strata it has the
    rows that are not used too, and ``used`` marks the others.
    """
    if lonely_psu not in _LONELY_RULES:
        raise ValueError(f"lonely_psu must be one of {listing(_LONELY_RULES)}; not {lonely_psu!r}.")
    if "strata" in labels:
        return _survey(labels, lonely_psu)
    ways = [_clusters(values) for values in labels.values()]
    if len(ways) < 2:
        return {"groups": ways[0]} if ways else {}
    groups, first, second = _cells(*ways)
    if len(first) in (ways[0].max() + 1, ways[1].max() + 1):  # One way lies within the other.
        return {"groups": min(ways, key=np.max)}
    return {"groups": groups, "clustering": TwoWay([first, second])}


def _clusters(values: Any) -> Ints:
    codes, levels = find_labels(values, "groups")
    if len(levels) < _FEWEST_CLUSTERS:
        count = "one cluster" if len(levels) == 1 else f"{len(levels)} clusters"
        raise DataError(
            f"groups has only {count}, {listing(map(repr, levels))}, and clustered standard errors "
            "need more. If these are a survey's PSUs, numbered within strata, give strata= too. "
            "Otherwise leave groups out, or give other labels."
        )
    return codes


def _cells(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """Code the pairs that occur. Return each row's code, and each pair's two members."""
    count = int(second.max()) + 1
    codes, pairs = pd.factorize(first.astype(np.int64) * count + second, sort=True)
    return codes, pairs // count, pairs % count


def _survey(labels: Mapping[str, Any], lonely_psu: str) -> dict[str, Any]:
    if "groups 2" in labels:
        raise ValueError("With strata, groups are the PSUs: give one column, not two.")
    strata, names = find_labels(labels["strata"], "strata")
    units = find_labels(labels.get("groups", np.arange(len(strata))), "groups")[0]
    units, of_unit, _ = _cells(strata, units)
    sizes = np.bincount(of_unit)
    groups, cells = pd.factorize(units[np.asarray(labels["used"])], sort=True)
    lonely = (sizes == 1) & np.isin(np.arange(len(sizes)), of_unit[cells])
    if lonely.any() and (lonely_psu == "fail" or sizes.max() == 1):
        named = listing(repr(names[h]) for h in lonely.nonzero()[0])
        raise DataError(
            f"Only one PSU was sampled in the stratum {named}, so its variance is unknown. If rows "
            "were removed beforehand, keep them and give subset=. Otherwise merge it with a like "
            "stratum, or set lonely_psu='adjust' or 'certainty'."
        )
    factors: Floats = np.where(sizes > 1, sizes / np.maximum(sizes - 1, 1), lonely_psu == "adjust")
    if lonely_psu == "average":
        factors *= len(sizes) / (len(sizes) - lonely.sum())
    return {"groups": groups, "clustering": Strata(of_unit[cells], sizes, factors)}

"""The rows and columns of a model with absorbed effects."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from mepenal.design.design import Design
from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Flags, Ints
from mepenal.outcomes.families import Family


def absorbing(design: Design, family: Family) -> Design:
    """Remove the intercept and the rows that absorbed effects fit exactly, if there are any."""
    if design.absorbed is None:
        return design
    names, codes, design = design.absorbed.names, design.absorbed.codes, design.without_intercept()
    rows, notes = np.arange(design.nobs), []
    if family.counts:
        while len(rows):
            if not (lost := _separated([c[rows] for c in codes], design.endog[rows] > 0)).any():
                break
            rows = rows[~lost]
            if len(codes) <= 2:  # One pass finds them all.
                break
        if len(rows) < design.nobs:
            notes.append(
                f"Rows dropped as zeros that absorbed effects fit: {design.nobs - len(rows):,}."
            )
    count = len(rows)
    while (alone := _in_any([_alone(each[rows]) for each in codes])).any():
        rows = rows[~alone]
    if len(rows) < count:
        notes.append(f"Rows dropped as alone in an absorbed level: {count - len(rows):,}.")
    if not len(rows):
        raise DataError(
            "The absorbed effects fit every row exactly, as each is alone in some level. "
            "Absorb factors whose levels have two rows or more."
        )
    for name, each in zip(names, codes, strict=True):
        by_level = np.zeros(each.max() + 1)
        by_level[each] = design.endog
        if np.array_equal(by_level[each], design.endog):
            raise DataError(
                f"The outcome {design.endog_name} is constant within each level of {name}, so "
                "absorbing it leaves nothing to fit."
            )
    if not notes:
        return design
    return replace(
        design.take(rows),
        data={name: values[rows] for name, values in design.data.items()},
        index=None if design.index is None else design.index[rows],
        positions=rows if design.positions is None else design.positions[rows],
        n_dropped=design.n_dropped + design.nobs - len(rows),
        notes=(*design.notes, *notes),
    )


def _separated(codes: list[Ints], positive: Flags) -> Flags:
    """Mark the zeros whose means one or two factors' effects can take to zero, moving no other."""
    empty = [np.bincount(each, positive)[each] == 0 for each in codes]
    pairs = combinations(sorted(codes, key=np.max, reverse=True), 2)
    return _in_any(empty + [_one_way(*pair, positive) for pair in pairs if not positive.all()])


def _one_way(first: Ints, second: Ints, positive: Flags) -> Flags:
    """Mark the rows that lie on no cycle, if a count links its levels both ways and a zero one way.

    Each level of the first factor is merged with one of the second that a count links it to.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    size = second.max() + 2
    merged = np.full(first.max() + 1, size - 1)
    merged[first[positive]] = second[positive]
    starts = merged[first]
    links = np.append(starts, second[positive]), np.append(second, starts[positive])
    graph = coo_array((np.ones(len(links[0]), dtype=bool), links), shape=(size, size))
    labels = connected_components(graph, connection="strong")[1]
    return labels[starts] != labels[second]


def _alone(codes: Ints) -> Flags:
    return (np.bincount(codes) == 1)[codes]


def _in_any(masks: list[Flags]) -> Flags:
    return np.logical_or.reduce(masks)

"""From the arguments of `fit` to checked options."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal import criteria, penalties
from mepenal.design.design import Design, find_terms
from mepenal.linalg.arrays import Floats, Ints
from mepenal.sampling.design import Sampling
from mepenal.selection.options import Options
from mepenal.solvers import kernel

_DEFAULT_SEED = 0


def check_options(
    design: Design,
    penalty: Any,
    criterion: Any,
    alpha: Any,
    refit: bool | None,
    keep: str | Iterable[str],
    cov_type: str | None,
    rng: Any,
    protect: Any,
    settings: Mapping[str, Any],
) -> Options:
    """Check the arguments against each other and the design, and resolve names of terms."""
    penalty = _named("penalty", penalty, penalties.BY_NAME, penalties.Penalty)
    criterion = _named("criterion", criterion, criteria.BY_NAME, criteria.Criterion)
    if not (refit is None or isinstance(refit, bool | np.bool_)):
        raise TypeError(f"refit must be True or False, not {refit!r}.")
    refit = penalty is None or (penalty.selects if refit is None else bool(refit))
    common: dict[str, Any] = {
        "keep": find_terms(design, keep, "keep"),
        "cov_type": Sampling.check_type(cov_type, design, not refit),
        "robust_sets": cov_type is None and refit,
        "seed": _DEFAULT_SEED if rng is None else int(np.random.default_rng(rng).integers(2**63)),
        "settings": settings,
    }
    if penalty is None:
        _protected(design, protect, (), True)
        if alpha is not None:
            raise ValueError("alpha is the level of a penalty, and penalty is None.")
        return Options(**common)
    if refit and not penalty.selects:
        raise ValueError(
            "Ridge drops no term, so a refit would be the unpenalised fit. Use refit=False, or "
            "penalty=None."
        )
    if alpha is not None and penalty.code == kernel.SEQUENTIAL:
        raise ValueError("The sequential lasso adds one term a step, and has no alpha to set.")
    if isinstance(criterion, criteria.CV):
        design.require_rows("Cross-validation")
        if not np.isscalar(criterion.folds):
            criterion = replace(criterion, folds=_fold_labels(design, criterion.folds))
    return Options(
        penalty,
        criterion,
        None if alpha is None else _levels(alpha),
        refit,
        protect=_protected(design, protect, common["keep"], refit),
        all_terms=refit,
        term_weights=_term_weights(design, penalty.weights),
        term_groups=_term_groups(design, penalty.groups),
        **common,
    )


def _named(argument: str, value: Any, by_name: Mapping[str, Any], kind: type) -> Any:
    if isinstance(value, str):
        if value.lower() not in by_name:
            raise ValueError(f"{argument} must be one of {', '.join(by_name)}; not {value!r}.")
        return by_name[value.lower()]
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"{argument} must be a name, or an instance of a class in {kind.__module__}; "
            f"not {value!r}."
        )
    return value


def _protected(
    design: Design, protect: Any, keep: tuple[int, ...], refit: bool
) -> tuple[int, ...] | None:
    if protect is None or isinstance(protect, bool | np.bool_):
        if protect and not refit:
            raise ValueError("protect= returns terms to a refit. Leave out one or the other.")
        return design.protected_terms(keep) if refit and (protect is None or protect) else None
    _protected(design, True, keep, refit)
    return find_terms(design, protect, "protect")


def _levels(alpha: Any) -> Floats:
    levels = np.asarray(alpha, dtype=float)
    if levels.ndim > 1 or not levels.size or not (np.isfinite(levels) & (levels >= 0)).all():
        raise ValueError(f"alpha must be a number, or a list of them, of 0 or more; not {alpha!r}.")
    return np.unique(levels)[::-1].copy()


def _term_weights(design: Design, weights: Mapping[str, float]) -> dict[int, float]:
    if not hasattr(weights, "items"):
        raise TypeError("A penalty's weights must map names of terms to numbers, as {'age': 0.5}.")
    named = dict(weights.items())
    for name, weight in named.items():
        if not 0 <= weight < np.inf:
            raise ValueError(f"The penalty weight of {name!r} must be 0 or more, not {weight}.")
    return dict(zip(find_terms(design, named, "weights"), named.values(), strict=True))


def _term_groups(design: Design, groups: Any) -> tuple[tuple[int, ...], ...]:
    groups = list(groups.values() if isinstance(groups, Mapping) else groups)
    if any(isinstance(group, str) or not np.iterable(group) for group in groups):
        raise TypeError("A penalty's groups must be lists of terms, as [['waist', 'hip']].")
    found = [tuple(set(find_terms(design, group, "groups"))) for group in groups]
    seen = set(range(design.intercept))
    for term in (term for group in found for term in group):
        if term in seen:
            raise ValueError(
                f"{design.terms.names[term]!r} cannot join this group: groups may not overlap, "
                "nor hold the intercept."
            )
        seen.add(term)
    return tuple(group for group in found if group)


def _fold_labels(design: Design, folds: Any) -> Ints:
    """Return a code for each row used, from labels or from pairs of training and test rows."""
    if hasattr(folds, "split") and not isinstance(folds, str):
        folds = list(folds.split(design.endog, design.endog, design.groups))
    if isinstance(folds, list | tuple) and len(folds) and isinstance(folds[0], list | tuple):
        folds = _labels_of_pairs(folds)
    if isinstance(folds, pd.Series) and design.index is not None:
        aligned = folds.index.equals(design.index) or not folds.index.is_unique
        folds = folds if aligned else folds.reindex(design.index)
    labels = np.asarray(folds)
    if labels.shape == (design.nobs + design.n_dropped,) and design.n_dropped:
        labels = labels[design.positions]
    if labels.shape != (design.nobs,):
        raise ValueError(f"folds has {len(labels)} labels, and the model {design.nobs} rows.")
    codes, levels = pd.factorize(labels)
    if codes.min() < 0 or len(levels) < 2:
        raise ValueError("folds must give every row a label, and at least two labels in all.")
    if design.groups is not None:
        pairs = np.unique(design.groups.astype(np.int64) * len(levels) + codes)
        if len(pairs) > design.groups.max() + 1:
            raise ValueError("These folds split a cluster. Give all its rows the same fold.")
    return codes


def _labels_of_pairs(pairs: Any) -> Ints:
    tests = [np.asarray(test) for _, test in pairs]
    rows = np.concatenate(tests)
    whole = all(len(train) + len(test) == len(rows) for train, test in pairs)
    if not whole or not np.array_equal(np.sort(rows), np.arange(len(rows))):
        raise ValueError("Each row must be held out in one fold, and train in all the others.")
    return np.repeat(np.arange(len(tests)), [len(test) for test in tests])[np.argsort(rows)]

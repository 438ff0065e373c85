"""The choice of one model from a path: the one route from a loss to selected terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.candidates import Candidates
from mepenal.core.crossvalidation import Fold, held_out_errors, levels_to_validate
from mepenal.core.estimate import Note, Path
from mepenal.core.loss import Loss, Shrinkage
from mepenal.core.options import Options
from mepenal.core.path import PRECISE, ROUGH, Walk
from mepenal.core.search import Choice, Search
from mepenal.criteria import BIC, CV, EBIC, Criterion, InformationCriterion
from mepenal.exceptions import ConvergenceWarning, EstimationError
from mepenal.penalties import Lasso

# Among more columns than this share of the rows, no fit with all of them is relied on.
MANY_COLUMNS = 0.5
# In place of a pilot of zero: it gives a weight that no score overcomes.
_NO_PILOT = 1e-100


@dataclass
class Selection:
    """The chosen model. Coefficients are on all the sample's shifted columns.

    Attributes
    ----------
    columns : ndarray
        The sample's columns in the model, in order.
    params : ndarray
        The penalised minimiser or, under ``refit``, the loss's unpenalised one.
    curvature : ndarray or None
        For a penalised minimiser, the penalty's second derivatives among `columns`; None if
        they are as many as the rows.
    alpha : float or None
        The penalty level.
    criterion : str or None
        What chose it.
    converged : bool
        Whether the fit met its optimality conditions.
    separating : ndarray
        Columns that have no finite estimate, in the model or one that would have beaten it.
    path : Path or None
        The whole path, if the options ask for it.
    notes : list of Note
        For the summary.
    """

    columns: Ints
    params: Floats
    curvature: Floats | None = None
    alpha: float | None = None
    criterion: str | None = None
    converged: bool = True
    separating: Ints = field(default_factory=lambda: np.zeros(0, dtype=int))
    path: Path | None = None
    notes: list[Note] = field(default_factory=list)


def has_many_columns(basis: Basis) -> bool:
    """Whether the columns are too many for a fit with all of them to be a guide."""
    return basis.width - basis.sample.intercept > MANY_COLUMNS * basis.sample.nobs


def select(
    loss: Loss, options: Options, folds: Callable[[], Iterable[Fold]] | None = None
) -> Selection:
    """Follow the penalised path of a loss and choose a model from it.

    Parameters
    ----------
    loss : Loss
        Over the blocks that the options describe.
    options : Options
        With a penalty.
    folds : callable, optional
        Gives the folds, should the criterion be cross-validation.
    """
    many, width = has_many_columns(loss.basis), loss.basis.width
    criterion: Criterion = options.criterion or _usual(many)
    only_supports = options.refit and not options.full_path
    walk = _start(loss, options, options.alphas, ROUGH if only_supports else PRECISE)
    n_free, notes = int(walk.blocks.free.sum()), []
    if n_free >= loss.nobs:
        raise EstimationError(f"{n_free} unpenalised columns need more than {loss.nobs} rows.")
    most = min(width, loss.nobs - 1, n_free + (options.most_columns or width))
    if options.alphas is not None and len(options.alphas) == 1:
        candidates = Candidates(walk, options.refit, most if options.refit else width)
        candidates.advance(width)
        choice, label = _only_choice(candidates), None
    else:
        if many:
            most = min(most, _size_cap(walk))
            notes.append(Note(_many_columns_note(loss, most - n_free, criterion)))
        candidates, label = Candidates(walk, options.refit, most), str(criterion)
        if isinstance(criterion, CV):
            choice = _cross_validate(candidates, options, criterion, folds)
            choice = Search(candidates, _usual(many), many).flag_separation(choice, 1.0)
        else:
            assert isinstance(criterion, InformationCriterion)
            choice = Search(candidates, criterion, many).run(options)
    selection = _describe(walk, choice, options.refit)
    selection.criterion, selection.notes = label, notes + selection.notes
    if options.full_path:
        selection.path = _whole_path(walk, choice, options)
    return selection


def _size_cap(walk: Walk) -> int:
    """Return the most columns that a model may have among many: the free ones and n / log n."""
    nobs = walk.loss.nobs
    return int(walk.blocks.free.sum()) + int(nobs / math.log(nobs))


def _usual(many: bool) -> InformationCriterion:
    return EBIC() if many else BIC()


def _start(loss: Loss, options: Options, alphas: Floats | None, precision: float) -> Walk:
    penalty, blocks = options.penalty, loss.basis.blocks
    assert penalty is not None
    loss.check_penalty(penalty.code, penalty.label)
    weights = blocks.weights
    if penalty.adaptive:
        sizes = blocks.norms(_pilot(loss, options)) / np.sqrt(blocks.terms.sizes)
        weights = weights / np.maximum(sizes, _NO_PILOT)
    return Walk(loss, Shrinkage(penalty.code, penalty.shape, weights), alphas, precision)


def _pilot(loss: Loss, options: Options) -> Floats:
    """Return the coordinates from which the adaptive lasso takes its weights."""
    if not has_many_columns(loss.basis) and loss.full_fit.converged[0]:
        return loss.full_fit.coefs[0]
    walk = _start(loss, replace(options, penalty=Lasso()), None, PRECISE)
    walk.advance(_size_cap(walk))
    sound = walk.fits.converged.nonzero()[0]
    return walk.fits.coefs[sound[-1]] if len(sound) else walk.null.coefs[0]


def _many_columns_note(loss: Loss, most: int, criterion: Criterion) -> str:
    columns = len(loss.basis.columns(np.ones(loss.basis.width, dtype=bool)))
    columns -= loss.basis.sample.intercept
    return (
        f"With {columns} columns for {loss.nobs} rows, {criterion} chose among models of at most "
        f"{most} penalised columns."
    )


def _only_choice(candidates: Candidates) -> Choice:
    walk = candidates.walk
    if len(walk) and walk.sizes[0] > candidates.most_columns:
        raise EstimationError(
            f"At this alpha the model has {walk.sizes[0]} columns, too many to refit on "
            f"{walk.loss.nobs} rows. Use a larger alpha, or refit=False."
        )
    if not len(walk):
        raise EstimationError("The fit is saturated before alpha is reached. Use a larger alpha.")
    return Choice.at(candidates, 0, np.full(1, np.nan))


def _cross_validate(
    candidates: Candidates,
    options: Options,
    criterion: CV,
    folds: Callable[[], Iterable[Fold]] | None,
) -> Choice:
    if folds is None:
        raise ValueError(
            "This estimator minimises no loss that held-out rows could measure, so it has no "
            "cross-validation. Use criterion='bic'."
        )
    walk = candidates.walk

    def start(loss: Loss) -> Walk:
        return _start(loss, options, walk.alphas, ROUGH)

    for margin in levels_to_validate(candidates, shortcut=not options.full_path):
        mean, error = held_out_errors(folds(), start, options.refit, len(walk))
        mean[np.isnan(candidates.deviances)] = np.nan
        level = candidates.best(mean)
        if level is not None and mean[-1] > mean[level] + margin:
            break
    if level is None and walk.loss.quadratic:
        raise EstimationError("The folds leave too few rows to fit. Use more folds, or BIC.")
    if level is not None and criterion.rule == "1se":
        level = int((mean <= mean[level] + error[level]).argmax())
    return replace(Choice.at(candidates, level, mean), errors=error)


def _describe(walk: Walk, choice: Choice, refit: bool) -> Selection:
    basis = walk.loss.basis
    selection = Selection(
        np.sort(basis.columns(choice.support)), basis.params(choice.coef), notes=choice.notes
    )
    selection.converged, selection.separating = choice.converged, choice.separating
    if choice.level is not None:
        selection.alpha = float(walk.alphas[choice.level])
    if not refit and choice.level is not None:
        curvature, flat = walk.penalty_curvature(choice.level)
        if len(selection.columns) < walk.loss.nobs:
            selection.curvature = _on_params(walk, choice.support, selection.columns, curvature)
        if not len(selection.separating):
            selection.separating = walk.loss.separating(flat, choice.coef)
    if len(selection.separating):
        selection.converged = False
    elif not selection.converged:
        selection.notes.append(Note("The penalised fit did not converge.", ConvergenceWarning))
    return selection


def _on_params(walk: Walk, support: Flags, columns: Ints, curvature: Floats) -> Floats:
    """Convert second derivatives among coordinates to ones among coefficients."""
    if not curvature.any():
        return curvature
    basis = walk.loss.basis
    to_coordinates = np.linalg.inv(basis.params(basis.units(support.nonzero()[0]))[:, columns])
    return to_coordinates @ curvature @ to_coordinates.T


def _whole_path(walk: Walk, choice: Choice, options: Options) -> Path:
    loss = walk.loss
    assert options.penalty is not None
    walk.advance(min(loss.basis.width, loss.nobs) if options.penalty.selects else loss.basis.width)

    def padded(values: Floats) -> Floats:
        return np.append(values, np.full(len(walk), np.nan))[: len(walk)]

    return Path(
        walk.alphas[: len(walk)],
        loss.basis.params(walk.fits.coefs),
        walk.fits.converged,
        padded(choice.values),
        None if choice.errors is None else padded(choice.errors),
    )

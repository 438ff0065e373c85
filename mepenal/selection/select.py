"""The choice of one model from a path: the one route from a loss to selected terms."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from mepenal.criteria import BIC, CV, EBIC, Criterion, InformationCriterion
from mepenal.exceptions import ConvergenceWarning, EstimationError, Note
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.penalties import Lasso
from mepenal.selection.basis import Basis
from mepenal.selection.loss import Loss, Shrinkage
from mepenal.selection.options import Options
from mepenal.selection.path import PRECISE, ROUGH, Candidates, PathTracer
from mepenal.selection.search import Choice, Search
from mepenal.selection.validation import Fold, held_out_errors, levels_to_validate

# Among more columns than this share of the rows, no fit with all of them is relied on.
MANY_COLUMNS = 0.5
# In place of a pilot of zero: it gives a weight that no score overcomes.
_NO_PILOT = 1e-100


@dataclass
class Path:
    """Fits along a decreasing grid of penalty levels.

    Attributes
    ----------
    alphas : ndarray
        The penalty levels.
    params : ndarray
        The penalised coefficients in the user's units, one row a level.
    converged : ndarray
        Whether each fit met its optimality conditions.
    criterion : ndarray
        The criterion at each level; NaN where the fit could not be chosen.
    criterion_se : ndarray or None
        Its standard error, under cross-validation.
    """

    alphas: Floats
    params: Floats
    converged: Flags
    criterion: Floats
    criterion_se: Floats | None = None


@dataclass
class Selection:
    """The chosen model. Coefficients are on all the sample's shifted columns.

    Attributes
    ----------
    columns : ndarray
        The sample's columns in the model, in order.
    params : ndarray
        The penalised minimiser or, under ``refit``, the loss's unpenalised one.
    hessian : ndarray or None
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
    facts : dict
        Lines for its head, where something other than the penalty chose.
    all_finite : bool
        Whether the search found a minimum of the loss over all the columns.
    """

    columns: Ints
    params: Floats
    hessian: Floats | None = None
    alpha: float | None = None
    criterion: str | None = None
    converged: bool = True
    separating: Ints = field(default_factory=lambda: np.zeros(0, dtype=int))
    path: Path | None = None
    notes: list[Note] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    all_finite: bool = False


def has_many_columns(basis: Basis) -> bool:
    """Whether the columns are too many for a fit with all of them to be a guide."""
    return basis.width - basis.sample.intercept > MANY_COLUMNS * _room(basis)


def select(loss: Loss, options: Options, folds: Callable[[], Iterable[Fold]] = list) -> Selection:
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
    criterion: Criterion = options.criterion or _usual(many or not loss.bounded)
    only_supports = options.refit and not options.full_path
    tracer = _start(loss, options, options.alphas, ROUGH if only_supports else PRECISE)
    n_free, notes = int(tracer.blocks.free.sum()), []
    if n_free >= (rows := loss.basis.sample.room):
        raise EstimationError(f"{n_free} unpenalised columns need more than {rows} rows.")
    most = min(width, rows - 1, n_free + (options.most_columns or width))
    if options.alphas is not None and len(options.alphas) == 1:
        candidates = Candidates(tracer, options.refit, most if options.refit else width)
        candidates.advance(width)
        choice, label = _only_choice(candidates), None
    else:
        if many:
            most = min(most, _size_cap(tracer))
            notes.append(Note(_many_columns_note(loss, most - n_free, criterion)))
        candidates, label = Candidates(tracer, options.refit, most), str(criterion)
        if isinstance(criterion, CV):
            choice = _cross_validate(candidates, options, criterion, folds)
            choice = Search(candidates, _usual(many), many).flag_separation(choice, 1.0)
        else:
            assert isinstance(criterion, InformationCriterion)
            choice = Search(candidates, criterion, many).run(options)
    selection = _describe(tracer, choice, options.refit)
    selection.criterion, selection.notes = label, notes + selection.notes
    selection.all_finite = "full_fit" in vars(loss) and bool(loss.full_fit.converged[0])
    if not choice.from_path:
        selection.facts["Penalty"] = f"unused: {label} chose by backward elimination"
    if not loss.bounded:
        text = "The path was followed only while the corrected loss was convex on its terms."
        selection.notes.append(Note(text))
    if options.full_path:
        selection.path = _whole_path(tracer, choice, options)
    return selection


def _room(basis: Basis) -> int:
    """Return the events of a Cox model, or else the rows that absorbed effects leave."""
    return min(basis.size, basis.sample.room)


def _size_cap(tracer: PathTracer) -> int:
    """Return the most columns that a model may have among many: the free ones and n / log n."""
    size = max(_room(tracer.loss.basis), 3)
    return int(tracer.blocks.free.sum()) + int(size / math.log(size))


def _usual(many: bool) -> InformationCriterion:
    return EBIC() if many else BIC()


def _start(loss: Loss, options: Options, alphas: Floats | None, precision: float) -> PathTracer:
    penalty, blocks = options.penalty, loss.basis.blocks
    assert penalty is not None
    loss.check_penalty(penalty.code, penalty.label)
    weights = blocks.weights
    if penalty.adaptive:
        sizes = blocks.norms(_pilot(loss, options)) / np.sqrt(blocks.terms.sizes)
        weights = weights / np.maximum(sizes, _NO_PILOT)
    return PathTracer(loss, Shrinkage(penalty.code, penalty.shape, weights), alphas, precision)


def _pilot(loss: Loss, options: Options) -> Floats:
    """Return the coordinates from which the adaptive lasso takes its weights."""
    if not has_many_columns(loss.basis) and loss.full_fit.converged[0]:
        return loss.full_fit.coefs[0]
    tracer = _start(loss, replace(options, penalty=Lasso()), None, PRECISE)
    tracer.advance(_size_cap(tracer))
    sound = tracer.fits.converged.nonzero()[0]
    return tracer.fits.coefs[sound[-1]] if len(sound) else tracer.null.coefs[0]


def _many_columns_note(loss: Loss, most: int, criterion: Criterion) -> str:
    columns = len(loss.basis.columns(np.ones(loss.basis.width, dtype=bool)))
    columns -= loss.basis.sample.intercept
    return (
        f"With {columns} columns for {loss.nobs} rows, {criterion} chose among models of at most "
        f"{most} penalised columns."
    )


def _only_choice(candidates: Candidates) -> Choice:
    tracer = candidates.tracer
    if len(tracer) and tracer.sizes[0] > candidates.most_columns:
        raise EstimationError(
            f"At this alpha the model has {tracer.sizes[0]} columns, too many to refit on "
            f"{tracer.loss.nobs} rows. Use a larger alpha, or refit=False."
        )
    if not len(tracer):
        raise EstimationError("The fit is saturated before alpha is reached. Use a larger alpha.")
    return Choice.at(candidates, 0, np.full(1, np.nan))


def _cross_validate(
    candidates: Candidates,
    options: Options,
    criterion: CV,
    folds: Callable[[], Iterable[Fold]],
) -> Choice:
    tracer = candidates.tracer

    def start(loss: Loss) -> PathTracer:
        return _start(loss, options, tracer.alphas, ROUGH)

    for margin in levels_to_validate(candidates, shortcut=not options.full_path):
        mean, error = held_out_errors(folds(), start, options.refit, len(tracer))
        mean[np.isnan(candidates.deviances)] = np.nan
        level = candidates.best(mean)
        if level is not None and mean[-1] > mean[level] + margin:
            break
    if level is None and tracer.loss.quadratic:
        raise EstimationError("The folds leave too few rows to fit. Use more folds, or BIC.")
    if level is not None and criterion.rule == "1se":
        level = int((mean <= mean[level] + error[level]).argmax())
    return replace(Choice.at(candidates, level, mean), errors=error)


def _describe(tracer: PathTracer, choice: Choice, refit: bool) -> Selection:
    basis = tracer.loss.basis
    selection = Selection(np.sort(basis.columns(choice.support)), basis.params(choice.coef))
    selection.converged, selection.separating = choice.converged, choice.separating
    if choice.level is not None:
        selection.alpha = float(tracer.alphas[choice.level])
    if not refit and choice.level is not None:
        hessian, flat = tracer.penalty_hessian(choice.level)
        if len(selection.columns) < tracer.loss.nobs:
            selection.hessian = _on_params(tracer, choice.support, selection.columns, hessian)
        if not len(selection.separating):
            selection.separating = tracer.loss.separating(flat, choice.coef)
    if len(selection.separating):
        selection.converged = False
    elif not selection.converged:
        selection.notes.append(Note("The penalised fit did not converge.", ConvergenceWarning))
    return selection


def _on_params(tracer: PathTracer, support: Flags, columns: Ints, hessian: Floats) -> Floats:
    """Convert second derivatives among coordinates to ones among coefficients."""
    if not hessian.any():
        return hessian
    basis = tracer.loss.basis
    to_coordinates = np.linalg.inv(basis.params(basis.units(support.nonzero()[0]))[:, columns])
    return to_coordinates @ hessian @ to_coordinates.T


def _whole_path(tracer: PathTracer, choice: Choice, options: Options) -> Path:
    loss = tracer.loss
    assert options.penalty is not None
    tracer.advance(
        min(loss.basis.width, loss.nobs) if options.penalty.selects else loss.basis.width
    )

    def padded(values: Floats) -> Floats:
        return np.append(values, np.full(len(tracer), np.nan))[: len(tracer)]

    return Path(
        tracer.alphas[: len(tracer)],
        loss.basis.params(tracer.fits.coefs),
        tracer.fits.converged,
        padded(choice.values),
        None if choice.errors is None else padded(choice.errors),
    )

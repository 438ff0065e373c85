"""The penalised search for the columns that predict the mismeasured variables."""

from dataclasses import replace

import numpy as np

from mepenal.criteria import BIC, EBIC
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Ints
from mepenal.linalg.dense import orthonormalize, squared_norms
from mepenal.linalg.sweep import sweep_fits
from mepenal.penalties import SCAD
from mepenal.selection.basis import Basis
from mepenal.selection.blocks import Blocks, Terms
from mepenal.selection.linear import LeastSquares
from mepenal.selection.options import Options
from mepenal.selection.quadratic import Gram
from mepenal.selection.select import has_many_columns, select

# With more instruments than this share of the rows, they are selected too.
_MANY_INSTRUMENTS = 0.1
# A needless column in the first stage costs only a little precision, so the search needs no
# design effect, and can stop soon after its best model.
_FEW = Options(SCAD(), BIC(adjust=False), patience=6)
_MANY = replace(_FEW, criterion=EBIC(adjust=False))
_FEW_BLOCKS, _FEW_COLUMNS = 16, 64


def has_many_instruments(problem: Problem) -> bool:
    """Whether there are so many instruments that using all would fit the errors too."""
    count = len(problem.instruments)
    return count > max(_MANY_INSTRUMENTS * problem.sample.room, len(problem.variables))


def screen(problem: Problem) -> tuple[Ints, Ints]:
    """Return the exact columns and the instruments that SCAD keeps for any mismeasured variable.

    The instruments are all kept unless they are many (Lin, Feng and Li 2015).
    """
    design, sample, many = problem.design, problem.sample, has_many_instruments(problem)
    exact, instruments = problem.exact(problem.regressors), problem.instruments
    if len(exact) == design.intercept and not many:
        return exact, instruments
    terms = _joined(design.terms, design.instrument_terms)
    # An interaction's exact factor is needed to fit the interaction, whatever it says of x.
    factors = [
        p for c in design.mismeasured.modifiers for p in terms.parents.get(terms.of_column[c], ())
    ]
    keep = (
        *problem.options.keep,
        *factors,
        *(() if many else range(len(design.terms), len(terms))),
    )
    columns = np.concatenate([exact, instruments])
    basis = Basis.of(sample, Blocks.of(terms, columns, design.intercept, replace(_FEW, keep=keep)))
    gram, kept = Gram.of(basis), np.zeros(sample.width, dtype=bool)
    options, unserved = _MANY if many or has_many_columns(basis) else _FEW, []
    losses = [LeastSquares(basis, variable, gram) for variable in problem.variables.tolist()]
    kept[basis.blocks.columns[basis.blocks.free]] = True
    limits = [basis.width] * len(losses) if options is _MANY else _most_worth_keeping(losses)
    for loss, most in zip(losses, limits, strict=True):
        if not most:
            continue
        chosen = select(loss, replace(options, most_columns=most)).columns
        kept[chosen] = True
        if many and not (chosen >= len(design.names)).any():
            unserved.append(loss.outcome)
    if many:
        _add_instruments(problem, kept, unserved)
    return exact[kept[exact]], instruments[kept[instruments]]


def _most_worth_keeping(losses: list[LeastSquares]) -> list[int]:
    """Return, for each variable, the most columns whose cost in BIC all together could repay.

    That is none, rather than one, if no block gains the cost of a column alone.
    """
    blocks, gram, nobs = losses[0].basis.blocks, losses[0].gram.matrix, losses[0].nobs
    if gram is None or np.count_nonzero(blocks.weights) > _FEW_BLOCKS or len(gram) > _FEW_COLUMNS:
        return [len(blocks.columns)] * len(losses)
    each = blocks.spread_over(np.eye(len(blocks.weights), dtype=bool))
    supports = np.concatenate([each, [~blocks.free, blocks.free]]) | blocks.free
    crosses = np.array([loss.linear for loss in losses])
    totals = np.diag([loss.total for loss in losses])
    squares = sweep_fits(gram, crosses, totals, supports)[1].diagonal(axis1=1, axis2=2)
    misfits = np.log([loss.deviances(own) for loss, own in zip(losses, squares.T, strict=True)]).T
    repaid = ((misfits[-1] - misfits[:-1]) * (nobs / np.log(nobs))).astype(int)
    return np.where(repaid[-1] > 1, repaid[-1], repaid[:-1].max(axis=0)).tolist()


def _joined(first: Terms, second: Terms) -> Terms:
    bounds = np.concatenate([first.bounds, first.bounds[-1] + second.bounds[1:]])
    return Terms((), bounds, first.parents)


def _add_instruments(problem: Problem, kept: Ints, unserved: list[int]) -> None:
    """Mark the best instrument of each variable that has none, then enough to identify all."""
    root, instruments = problem.sample.root, problem.instruments
    roles = problem.design.mismeasured
    needed = min(len(roles.names) + len(roles.instrumented), len(instruments))
    turns = [*unserved, *np.resize(problem.variables, needed).tolist()]
    for turn, variable in enumerate(turns):
        if turn >= len(unserved) and kept[instruments].sum() >= needed:
            return
        span = orthonormalize(root[:, problem.independent(kept.nonzero()[0])])[0]
        fresh = root[:, instruments] - span @ (span.T @ root[:, instruments])
        lengths = squared_norms(fresh) + 1e-12 * problem.sample.spread[instruments] ** 2
        kept[instruments[((root[:, variable] @ fresh) ** 2 / lengths).argmax()]] = True

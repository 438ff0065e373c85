"""Which intervals a fit with instruments needs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mepenal.design.design import Design
from mepenal.estimators.weak.reduced import Reduced, pooled_stage, with_products
from mepenal.estimators.weak.scores import JackknifeScore, likelihood_ratio
from mepenal.estimators.weak.selected import SelectedScore
from mepenal.estimators.weak.sets import QuadricSet, SlopeSet, TabulatedSet, tabulate
from mepenal.estimators.weak.strength import Strength
from mepenal.exceptions import Note, WeakInstrumentWarning
from mepenal.fitting.estimate import Details, Estimate
from mepenal.fitting.problem import Problem
from mepenal.inputs.messages import listing
from mepenal.least_squares.first_stage import FirstStage
from mepenal.least_squares.moments import SampleMoments
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.table import Table
from mepenal.sampling.design import weights_of

# The likelihood ratio estimates a covariance of all the instruments' moments, so it needs them to
# be few, and this many rows or clusters for each.
_FEW_INSTRUMENTS = _UNITS_EACH = 10


class Working(NamedTuple):
    """A nonlinear fit, as the weighted linear one that matches it at the solution.

    Attributes
    ----------
    eta : ndarray
        The linear predictor of the fit's own loss, with any offset.
    score, information : ndarray
        Each row's, in `eta`, without sampling weights.
    ratio, bend : float
        A binary outcome's attenuation changes with the slope, so that the linear fit's b stands
        for ``b sqrt(ratio / (1 - bend ratio b))``.
    """

    eta: Floats
    score: Floats
    information: Floats
    ratio: float = 1.0
    bend: float = 0.0

    def stage(self, design: Design, stage: FirstStage) -> FirstStage:
        """Weight a stage's rows by their information, with the working outcome as a last column.

        Its fits are left for `pooled_stage` to find again.
        """
        sample = stage.sample
        information, offset = np.maximum(self.information, 1e-12), design.offset
        outcome = self.eta + self.score / information - (0.0 if offset is None else offset)
        weights = information * weights_of(sample.rows)
        rows = sample.rows.under(replace(sample.sampling, weights=weights / weights.mean()))
        table = Table(rows.nobs, [*rows.table.blocks, outcome])
        if (follow_up := design.follow_up) is not None:  # In place of an intercept.
            table = Table(rows.nobs, [follow_up.centred(table.take(), weights)])
        sample = SampleMoments.of(replace(rows, table=table), sample.intercept, sample.nobs)
        return replace(stage, sample=sample)

    def slopes(self, linear: Floats) -> Floats:
        """Return what the linear fit's slopes stand for."""
        room = 1 - self.bend * self.ratio * linear
        return linear * np.sqrt(self.ratio / np.maximum(room, 1e-100))


def given_instruments(problem: Problem, stage: FirstStage) -> Ints:
    """Return those of a stage's instruments that are the user's, and not generated."""
    return stage.instruments[stage.instruments < problem.response]


def review(
    problem: Problem, strength: Strength, working: Callable[[], Working] | None, fit: Estimate
) -> Details:
    """Return the set and the warning that a fit needs."""
    found, stage, columns = Details(), strength.stage, fit.support[~problem.is_exact[fit.support]]
    wanted = problem.options.robust_sets and fit.cov is not None and len(columns)
    linear = working is not None or problem.outcome.family.linear
    if wanted and linear and (weak := strength.needs_set).any():
        # A nonlinear fit's stage holds the variables, and not their interactions.
        weak = weak if np.array_equal(stage.columns, columns) else np.ones(len(columns), bool)
        own = _slope_set(problem, stage, fit, weak, working() if working else None)
        found.sets += [] if own is None else [own]
    if (weak := strength.weak).any():
        figures = [
            f"{stage.names[c]} (F = {f:.3g})"
            for c, f in zip(stage.columns[weak], strength.conditional[weak], strict=True)
        ]
        picked = len(stage.instruments) < len(problem.instruments)
        allowing = ", allowing for their selection" if picked else ""
        advice = "Wald intervals do not allow for that; see anderson_rubin()."
        if found.sets:
            advice = f"The intervals ({found.sets[0].label}) and p-values allow for that."
        text = (
            f"The instruments are weak for {listing(figures)}{allowing}, so the estimates are "
            f"imprecise and may be biased. {advice}"
        )
        found.notes.append(Note(text, WeakInstrumentWarning))
    return found


def _slope_set(
    problem: Problem, stage: FirstStage, fit: Estimate, weak: Flags, working: Working | None
) -> SlopeSet | None:
    """Return the set for a fit's slopes, of which `weak` marks those that need one."""
    assert fit.cov is not None
    assert fit.cov.axes is not None
    places = (~problem.is_exact[fit.support]).nonzero()[0]
    columns, given = fit.support[places], given_instruments(problem, stage)
    offered = len(problem.instruments)
    exact = np.union1d(problem.exact(fit.support), stage.exact[stage.exact < problem.response])
    wider, instruments = with_products(problem.design, stage, given)
    fits = len(exact) + len(instruments) < stage.sample.room
    stage, instruments = (wider, instruments) if fits else (stage, stage.instruments)
    outcome = problem.response
    if working is not None:
        outcome, stage = stage.sample.width, working.stage(problem.design, stage)
    reduced = Reduced(pooled_stage(stage, np.append(outcome, columns), exact, instruments))
    if reduced.is_perfect:
        return None
    # The swept columns are the mismeasured ones less their fits on the exact ones.
    moves = (reduced.swept * reduced.scale)[:, 1:]
    moves = reduced.sample.unshift(moves.T).T[fit.support]
    moves[places] = np.eye(len(places))
    common: dict[str, Any] = {"moves": moves, "axes": fit.cov.axes[places]}
    picked, chosen = len(given) < offered, None
    if len(columns) == 1 and not (picked and len(instruments) > len(given)):
        chosen = _test(reduced, problem.instruments if picked else None)
    if chosen is None:
        return QuadricSet(
            "Anderson-Rubin",
            holds_wald=True,
            weak=weak,
            share=1 / math.comb(offered, len(given)),
            **common,
            **QuadricSet.forms(reduced, fit.params[columns]),
        )
    name, test = chosen
    slope, unit = fit.params[columns[0]], 2 * fit.cov.bse[places[0]]
    unit = unit if unit > 0 else reduced.units[0]
    angles, deviates = tabulate(test, reduced, slope, unit)
    if working is not None:
        name = f"{name} and Wald"
        angles = np.arctan((working.slopes(slope + unit * np.tan(angles)) - slope) / unit)
        angles[[0, -1]] = -np.pi / 2, np.pi / 2
        place = angles.searchsorted(0.0)
        deviates = np.insert(deviates, place, np.interp(0.0, angles, deviates))
        angles = np.insert(angles, place, 0.0)
    table: dict[str, Any] = {"unit": float(unit), "angles": angles, "deviates": deviates}
    holds_wald = working is not None or problem.sampling.is_conventional
    return TabulatedSet(name, holds_wald=holds_wald, **common, **table)


def _test(
    reduced: Reduced, candidates: Ints | None
) -> tuple[str, Callable[[Floats], Floats]] | None:
    """Return the name and the test that suit the number of instruments, if any does."""
    if candidates is not None:
        return "score test with selected instruments", SelectedScore(reduced, candidates)
    count, units = len(reduced.moments), reduced.sample.sampling.n_clusters or reduced.sample.room
    if count > _FEW_INSTRUMENTS or units < _UNITS_EACH * count:
        independent = reduced.sample.sampling.clustering is None
        return ("jackknife score", JackknifeScore(reduced)) if independent else None
    name = "Anderson-Rubin" if count == 1 else "conditional likelihood ratio"
    return name, partial(likelihood_ratio, reduced.moments, reduced.noise)

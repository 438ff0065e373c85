"""Which columns the first stage uses, and whether its instruments are strong enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mepenal.estimators.iv.screening import has_many_instruments, screen
from mepenal.estimators.weak.review import Working, given_instruments, review
from mepenal.estimators.weak.strength import Strength
from mepenal.exceptions import IdentificationError, Note
from mepenal.fitting.estimator import Solution
from mepenal.fitting.problem import Problem
from mepenal.inputs.messages import listing
from mepenal.least_squares.first_stage import FirstStage
from mepenal.least_squares.moments import SampleMoments
from mepenal.linalg.arrays import Flags, Ints
from mepenal.linalg.dense import cholesky, squared_norms
from mepenal.selection.select import MANY_COLUMNS

MODES = ("auto", "full", "instruments")
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Plan:
    """The first stage on which terms are selected.

    Attributes
    ----------
    problem : Problem
        Its options also keep the terms that weak instruments cannot do without.
    strength : Strength
        That of the mismeasured variables' first stage.
    refits : bool
        Whether the first stage is fitted again once the terms are selected.
    notes : list of Note
        For the summary.
    """

    problem: Problem
    strength: Strength
    refits: bool
    notes: list[Note]

    @property
    def stage(self) -> FirstStage:
        """That first stage."""
        return self.strength.stage

    def annotated(
        self, solution: Solution, stage: FirstStage, working: Callable[[], Working] | None = None
    ) -> Solution:
        """Add to a solution its first stage, and the intervals and notes that go with that.

        `working` gives a nonlinear fit's linear form. It is called only if the instruments need it.
        """
        solution.details.first_stage = stage
        solution.details.notes += self._notes(stage, solution.support)
        strength = self.strength if stage is self.stage else replace(self.strength, stage=stage)
        solution.reviews.append(partial(review, self.problem, strength, working))
        return solution

    def _notes(self, stage: FirstStage, columns: Ints) -> list[Note]:
        problem, notes = self.problem, list(self.notes)
        if len(given := given_instruments(problem, stage)) < len(problem.instruments):
            kept = f"{len(given)} of the {len(problem.instruments)} instruments"
            notes.append(Note(f"A penalised first stage kept {kept}: {problem.listing(given)}."))
        if problem.is_exact[columns].all():
            notes.append(Note("No mismeasured term is in the model, so nothing is corrected."))
        elif not self.refits and len(dropped := np.setdiff1d(stage.exact, columns)):
            text = "These terms were dropped, but stay in the first stage and act as instruments"
            notes.append(Note(f"{text}: {problem.listing(dropped)}."))
        return notes


def plan(problem: Problem, mode: str) -> Plan:
    """Fit the first stage that selection starts from, and guard against weak instruments."""
    options = problem.options
    stage, screened = opening_stage(problem, mode)
    strength, notes = Strength(stage, len(problem.instruments)), []
    if options.penalty is not None and (weak := strength.weak).any():
        # Otherwise a dropped predictor of x would stand in for the useless instrument.
        roles = problem.design.mismeasured
        needed = roles.columns[np.isin(problem.variables[roles.variable], stage.columns[weak])]
        alone = [column for column in needed.tolist() if column not in roles.modifiers]
        needed = np.array(alone) if len(alone) == weak.sum() else needed
        if mode != "instruments":
            needed = np.append(needed, stage.exact if screened else screen(problem)[0])
        needed = np.intersect1d(needed, problem.regressors[problem.design.intercept :])
        terms = np.unique(problem.design.terms.of_column[needed]).tolist()
        problem = replace(problem, options=replace(options, keep=(*options.keep, *terms)))
        text = "As the instruments are weak, these could not be dropped"
        notes.append(Note(f"{text}: {problem.listing(needed)}."))
    refits = mode == "auto" and options.penalty is not None and options.refit
    return Plan(problem, strength, refits, notes)


def opening_stage(problem: Problem, mode: str) -> tuple[FirstStage, bool]:
    """Fit the variables on what `mode` allows; also say whether exact columns were screened."""
    options, design = problem.options, problem.design
    exact, instruments = problem.exact(problem.regressors), problem.instruments
    screened = False
    if mode == "instruments":
        exact = exact[: int(design.intercept)]
    elif mode == "auto" and options.penalty is not None:
        room = MANY_COLUMNS * problem.sample.room
        if options.refit or has_many_instruments(problem) or len(exact) + len(instruments) > room:
            kept, instruments = screen(problem)
            screened = options.refit or len(exact) + len(instruments) > room
            exact = kept if screened else exact
    variables = variables_of(problem, problem.regressors)
    return fit_stage(problem, variables, exact, instruments, mode == "instruments"), screened


def variables_of(problem: Problem, columns: Ints) -> Ints:
    """Return the sample's columns for the mismeasured variables in some regressors."""
    roles = problem.design.mismeasured
    present = np.zeros(len(problem.is_exact), dtype=bool)
    present[columns] = True
    used = np.zeros(len(roles.names), dtype=bool)
    used[roles.variable[present[roles.columns]]] = True
    return problem.variables[used]


def fit_stage(
    problem: Problem, variables: Ints, exact: Ints, instruments: Ints, by_bracket: bool = False
) -> FirstStage:
    """Regress some mismeasured variables on exact columns and instruments, and check the fit."""
    if not problem.sample.well_conditioned:
        predictors = problem.independent(np.concatenate([exact, instruments]))
        exact = exact[np.isin(exact, predictors)]
        instruments = instruments[np.isin(instruments, predictors)]
    own, brackets = None, problem.design.mismeasured.brackets
    if by_bracket and brackets is not None:
        rows = (variables[:, None] == problem.variables).argmax(axis=1)
        own = brackets[np.ix_(rows, instruments - len(problem.design.names))]
    return checked_stage(problem.sample, problem.names, variables, exact, instruments, own)


def checked_stage(
    sample: SampleMoments,
    names: Sequence[str],
    columns: Ints,
    exact: Ints,
    instruments: Ints,
    own: Flags | None,
) -> FirstStage:
    """Fit a first stage, refusing one that reproduces a column or cannot tell them apart."""
    if len(exact) + len(instruments) >= sample.room:
        raise IdentificationError(
            f"A first stage with {len(exact) + len(instruments)} columns for {sample.nobs} rows "
            "would reproduce the mismeasured values, and so the naive fit. Use fewer columns, or "
            "first_stage='auto' with a penalty."
        )
    stage = FirstStage.fit(sample, names, columns, exact, instruments, own)
    noise = sample.spread[columns]
    if not sample.well_conditioned:
        noise = np.sqrt(squared_norms(sample.values(stage.residuals)))
    if (copied := noise <= _NEGLIGIBLE**1.5 * sample.spread[columns]).any():
        raise IdentificationError(
            f"The instruments and exact columns reproduce {names[columns[copied][0]]}, so they "
            "share its error and would give the naive fit. Use an independent instrument."
        )
    for projection in stage.projections:
        loadings = projection.loadings / noise[projection.targets]
        count, n_targets = loadings.shape
        factor = cholesky(loadings.T @ loadings) if count >= n_targets else None
        if n_targets and (factor is None or factor.diagonal().min() <= _NEGLIGIBLE):
            targets = listing([names[c] for c in columns[projection.targets]])
            raise IdentificationError(
                f"The instruments do not identify {targets}: once constant and collinear ones are "
                f"set aside, {count} are left, and each term needs one that predicts it."
            )
    return stage

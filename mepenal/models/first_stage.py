"""Which columns the first stage uses, and whether its instruments are strong enough."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.estimate import Note
from mepenal.core.first_stage import FirstStage
from mepenal.core.linalg import cholesky, squared_norms
from mepenal.core.sample import Sample
from mepenal.core.selection import MANY_COLUMNS
from mepenal.design.messages import listing
from mepenal.exceptions import IdentificationError, WeakInstrumentWarning
from mepenal.inference.strength import WEAK_F, strength_floor
from mepenal.models.regression import Regression
from mepenal.models.screening import has_many_instruments, screen

MODES = ("auto", "full", "instruments")
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Plan:
    """The first stage on which terms are selected.

    Attributes
    ----------
    regression : Regression
        Its options also keep the terms that weak instruments cannot do without.
    stage : FirstStage
        Of the mismeasured variables.
    strength : ndarray
        Their conditional F.
    refits : bool
        Whether the first stage is fitted again once the terms are selected.
    notes : list of Note
        For the summary.
    """

    regression: Regression
    stage: FirstStage
    strength: Floats
    refits: bool
    notes: list[Note]

    def closing_notes(self, stage: FirstStage, columns: Ints) -> list[Note]:
        """Return the notes for a model with these columns, whose first stage is `stage`."""
        regression, notes = self.regression, list(self.notes)
        if regression.is_exact[columns].all():
            notes.append(Note("No mismeasured term is in the model, so nothing is corrected."))
        elif not self.refits and len(dropped := np.setdiff1d(stage.exact, columns)):
            text = "These terms were dropped, but stay in the first stage and act as instruments"
            notes.append(Note(f"{text}: {regression.listing(dropped)}."))
        if not regression.options.covariance:
            return notes
        strength = self.strength if stage is self.stage else judge(regression, stage)
        if (weak := strength < WEAK_F).any():
            figures = [
                f"{stage.names[c]} (F = {f:.3g})"
                for c, f in zip(stage.columns[weak], strength[weak], strict=True)
            ]
            picked = len(stage.instruments) < len(regression.instruments)
            allowing = ", allowing for their selection" if picked else ""
            text = (
                f"The instruments are weak for {listing(figures)}{allowing}: with a conditional F "
                f"below {WEAK_F:g}, estimates and intervals are unreliable. See anderson_rubin()."
            )
            notes.append(Note(text, WeakInstrumentWarning))
        return notes


def plan(regression: Regression, mode: str) -> Plan:
    """Fit the first stage that selection starts from, and guard against weak instruments."""
    options, given = regression.options, regression.instruments
    stage, screened = opening_stage(regression, mode)
    strength, notes = judge(regression, stage), []
    if len(stage.instruments) < len(given):
        kept = f"{len(stage.instruments)} of the {len(given)} instruments"
        notes.append(
            Note(f"A penalised first stage kept {kept}: {regression.listing(stage.instruments)}.")
        )
    weak = strength < WEAK_F
    if options.penalty is not None and weak.any():
        # Otherwise a dropped predictor of x would stand in for the useless instrument.
        roles = regression.design.mismeasured
        needed = roles.columns[np.isin(regression.variables[roles.variable], stage.columns[weak])]
        alone = [column for column in needed.tolist() if column not in roles.modifiers]
        needed = np.array(alone) if len(alone) == weak.sum() else needed
        if mode != "instruments":
            needed = np.append(needed, stage.exact if screened else screen(regression)[0])
        needed = np.intersect1d(needed, regression.regressors[regression.design.intercept :])
        terms = np.unique(regression.design.terms.of_column[needed]).tolist()
        regression = replace(regression, options=replace(options, keep=(*options.keep, *terms)))
        text = "As the instruments are weak, these could not be dropped"
        notes.append(Note(f"{text}: {regression.listing(needed)}."))
    refits = mode == "auto" and options.penalty is not None and options.refit
    return Plan(regression, stage, strength, refits, notes)


def opening_stage(regression: Regression, mode: str) -> tuple[FirstStage, bool]:
    """Fit the variables on what `mode` allows; also say whether exact columns were screened."""
    options, design = regression.options, regression.design
    exact, instruments = regression.exact(regression.regressors), regression.instruments
    screened = False
    if mode == "instruments":
        exact = exact[: int(design.intercept)]
    elif mode == "auto" and options.penalty is not None:
        room = MANY_COLUMNS * regression.sample.nobs
        if (
            options.refit
            or has_many_instruments(regression)
            or len(exact) + len(instruments) > room
        ):
            kept, instruments = screen(regression)
            screened = options.refit or len(exact) + len(instruments) > room
            exact = kept if screened else exact
    variables = variables_of(regression, regression.regressors)
    return fit_stage(regression, variables, exact, instruments, mode == "instruments"), screened


def variables_of(regression: Regression, columns: Ints) -> Ints:
    """Return the sample's columns for the mismeasured variables in some regressors."""
    roles = regression.design.mismeasured
    present = np.zeros(len(regression.is_exact), dtype=bool)
    present[columns] = True
    used = np.zeros(len(roles.names), dtype=bool)
    used[roles.variable[present[roles.columns]]] = True
    return regression.variables[used]


def fit_stage(
    regression: Regression,
    variables: Ints,
    exact: Ints,
    instruments: Ints,
    by_bracket: bool = False,
) -> FirstStage:
    """Regress some mismeasured variables on exact columns and instruments, and check the fit."""
    if not regression.sample.well_conditioned:
        predictors = regression.independent(np.concatenate([exact, instruments]))
        exact = exact[np.isin(exact, predictors)]
        instruments = instruments[np.isin(instruments, predictors)]
    own, brackets = None, regression.design.mismeasured.brackets
    if by_bracket and brackets is not None:
        rows = (variables[:, None] == regression.variables).argmax(axis=1)
        own = brackets[np.ix_(rows, instruments - len(regression.design.names))]
    return checked_stage(regression.sample, regression.names, variables, exact, instruments, own)


def checked_stage(
    sample: Sample,
    names: Sequence[str],
    columns: Ints,
    exact: Ints,
    instruments: Ints,
    own: Flags | None,
) -> FirstStage:
    """Fit a first stage, refusing one that reproduces a column or cannot tell them apart."""
    if len(exact) + len(instruments) >= sample.nobs:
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


def judge(regression: Regression, stage: FirstStage) -> Floats:
    """Return each column's conditional F, less what picking the best instruments adds to it."""
    strength = strength_floor(stage, regression.options.cov_type)
    picked = len(regression.instruments) / max(len(stage.instruments), 1)
    return np.maximum(strength - 2 * math.log(picked), 0.0) if picked > 1 else strength

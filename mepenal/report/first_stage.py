"""The first stage as users see it, with the tests of its instruments."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mepenal.core.first_stage import FirstStage
from mepenal.core.linalg import squared_norms
from mepenal.inference import diagnostics
from mepenal.inference.diagnostics import Statistic
from mepenal.report.tables import Printable, Report, TextTable
from mepenal.report.text import degrees, number, pvalue, statistic

if TYPE_CHECKING:
    from mepenal.report.results import Results

TEST_HEADER = ["Instruments", "statistic", "df", "p-value"]


class FirstStageResults(Printable):
    """The least-squares fit of each mismeasured column on instruments and exact columns."""

    def __init__(self, results: Results) -> None:
        self._model, self._estimate = results.model, results.estimate
        self._cov_type = results.cov_type
        stage = results.estimate.first_stage
        self._targets = [stage.names[column] for column in stage.columns]
        self._predictors = np.concatenate([stage.exact, stage.instruments])
        self._names = [stage.names[column] for column in self._predictors]

    @cached_property
    def params(self) -> pd.DataFrame:
        """The coefficients: a row for each predictor, a column for each mismeasured column."""
        return self._frame(self._stage.params)

    @cached_property
    def bse(self) -> pd.DataFrame:
        """Their standard errors, under the fit's `cov_type`."""
        return self._frame(diagnostics.first_stage_errors(self._stage, self._cov_type))

    @cached_property
    def strength(self) -> pd.DataFrame:
        """Each column's ``partial_r2``, ``partial_f``, ``conditional_f`` and ``effective_f``."""
        stage, explained = self._stage, np.empty(len(self._targets))
        for projection in stage.projections:
            explained[projection.targets] = squared_norms(projection.loadings)
        unexplained = squared_norms(stage.sample.values(stage.residuals))
        figures = {
            "partial_r2": explained / (explained + unexplained),
            "partial_f": [test.statistic for test in self._partial],
            "conditional_f": [test.statistic for test in self._conditional],
            "effective_f": diagnostics.effective_f(stage, self._cov_type),
        }
        return pd.DataFrame(figures, self._targets)

    def summary(self) -> Report:
        """Print the coefficients, with standard errors in parentheses, and the tests."""
        rows = []
        for (name, *params), errors in zip(self.params.itertuples(), self.bse.values, strict=True):
            shown = ~np.isnan(errors)
            rows.append([name, *np.where(shown, [number(value) for value in params], "")])
            rows.append(["", *np.where(shown, [f"({number(error)})" for error in errors], "")])
        rows.append(["Partial R-squared", *(f"{r2:.3f}" for r2 in self.strength["partial_r2"])])
        tables = [
            TextTable(rows, ["", *self._targets], rule_after=len(rows) - 1),
            TextTable(self.test_rows(), TEST_HEADER),
        ]
        note = f"Standard errors ({self._cov_type}) are in parentheses."
        return Report("First stage", tables, [*self.doubts(), note])

    def diagnostics(self) -> pd.DataFrame:
        """Return every test, as `Results.diagnostics` describes them."""
        effective = [Statistic(value) for value in self.strength["effective_f"]]
        tests = {
            **self._by_target("Partial F", self._partial),
            **self._by_target("Conditional F", self._conditional),
            **self._by_target("Effective F", effective),
            "Cragg-Donald": diagnostics.cragg_donald(self._stage),
            self._overidentification_name: self._overidentification,
            "Wu-Hausman": diagnostics.wu_hausman(self._model, self._estimate, self._cov_type),
        }
        return pd.DataFrame(list(tests.values()), list(tests), Statistic._fields, dtype=float)

    def test_rows(self) -> list[list[str]]:
        """Return the tests that a summary prints, as text."""
        tests = self._by_target("Partial F", self._partial)
        if len(self._targets) > 1:
            tests |= self._by_target("Conditional F", self._conditional)
        rows = [_row(name, test) for name, test in tests.items()]
        test = self._overidentification
        return [*rows, _row(f"Over-identification ({self._overidentification_name})", test)]

    def doubts(self) -> list[str]:
        """Return a note if the over-identification test rejects."""
        if not self._overidentification.pvalue < 0.05:
            return []
        return [
            "The over-identification test rejects: some instrument is related to the outcome "
            "beyond what the fitted terms explain, so the estimates may be biased. It may belong "
            "among the regressors. See sensitivity()."
        ]

    @property
    def _stage(self) -> FirstStage:
        return self._estimate.first_stage

    @cached_property
    def _partial(self) -> list[Statistic]:
        return diagnostics.strength(self._stage, self._cov_type, conditional=False)

    @cached_property
    def _conditional(self) -> list[Statistic]:
        return diagnostics.strength(self._stage, self._cov_type, conditional=True)

    @cached_property
    def _overidentification(self) -> Statistic:
        return diagnostics.overidentification(self._model, self._estimate, self._cov_type)

    @property
    def _overidentification_name(self) -> str:
        return "Sargan" if self._cov_type == "nonrobust" else "Hansen"

    def _by_target(self, label: str, tests: list[Statistic]) -> dict[str, Statistic]:
        return {f"{label} ({name})": test for name, test in zip(self._targets, tests, strict=True)}

    def _frame(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values[self._predictors], self._names, self._targets)


def _row(name: str, test: Statistic) -> list[str]:
    if np.isnan(test.statistic):
        return [name, "exactly identified" if test.df == 0 else "not available", "", ""]
    return [name, statistic(test.statistic), degrees(test.df, test.df_denom), pvalue(test.pvalue)]

"""What regression tables need of a result: ours, and those of maketables and stargazer."""

import sys
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from mepenal.inference.coefficients import Coefficients, kept
from mepenal.report.statistics import FitStatistics

#: The rows that a table's foot can hold, with their labels.
STATISTICS = {
    "nobs": "Rows",
    "rsquared": "R-squared",
    "first_stage_f": "First-stage F",
    "clusters": "Clusters",
    "absorbed": "Absorbed effects",
}
# More dropped terms than these would bury the fitted ones.
_MOST_DROPPED = 20
_ADDED = ("first_stage_f", "absorbed")


class _Word(float):
    """Prints as a word, in tables that format every cell as a number."""

    text: str

    def __new__(cls, text: str) -> _Word:
        word = super().__new__(cls, 0.0)
        word.text = text
        return word

    def __format__(self, spec: str) -> str:
        return self.text


def clusters_text(results: Coefficients) -> str:
    """Say how many clusters a fit has, if any."""
    return (
        str(results.model.design.clustering or f"{results.n_groups:,}") if results.n_groups else ""
    )


class TableAdapters(FitStatistics):
    """The hooks that regression tables look for."""

    first_stage: Any

    def table_statistics(self) -> dict[str, str]:
        """Return the statistics that `compare` can print, as text; empty where there is none."""
        rsquared = getattr(self, "rsquared", None)
        return {
            "nobs": f"{self.nobs:,}",
            "rsquared": "" if rsquared is None else f"{rsquared:.3f}",
            "first_stage_f": "; ".join(f"{value:.1f}" for value in self._first_stage_f),
            "clusters": self._clusters,
            "absorbed": ", ".join(self._absorbed),
        }

    @kept
    def _first_stage_f(self) -> list[float]:
        if self.estimate.details.first_stage is None:
            return []
        return self.first_stage.strength["partial_f"].dropna().tolist()

    @kept
    def _clusters(self) -> str:
        return clusters_text(self)

    @property
    def _absorbed(self) -> list[str]:
        return [] if (absorbed := self.model.design.absorbed) is None else list(absorbed.names)

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        names = ["b", "se", "t", "p", "ci95l", "ci95u"]
        return _fitted(self).set_axis(names, axis=1)

    @property
    def __maketables_depvar__(self) -> str:
        return _outcome(self)

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        return {"vcov_type": self.cov_type}

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(self._absorbed) or None

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        keys = ["N", "r2", "fstat_1st", "n_clusters"]
        return [key for key in keys if self.__maketables_stat__(key) is not None]

    def __maketables_stat__(self, key: str) -> Any:
        names = {"N": "nobs", "n_clusters": "n_groups", "r2": "rsquared", "ll": "llf"}
        if key == "fstat_1st":
            return min(self._first_stage_f, default=None)
        return self.cov_type if key == "se_type" else getattr(self, names.get(key, key), None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Both packages ask for `__class__` before they read a model. Joining their registries here
        # works whichever is imported first, and spares everyone else a slow import.
        for name, join in (
            ("stargazer.stargazer", _join_stargazer),
            ("maketables", _join_maketables),
        ):
            if hasattr(module := sys.modules.get(name), "Stargazer") or hasattr(module, "ETable"):
                join(module)
        return type(self)


@cache
def _join_stargazer(module: Any) -> None:
    sys.modules["stargazer.translators"].register_class(TableAdapters, _for_stargazer)
    # Its list of statistics is fixed. A row that no model fills is not printed.
    module.Stargazer._auto_stats += [("n", key, STATISTICS[key]) for key in _ADDED]


@cache
def _join_maketables(module: Any) -> None:
    # It takes anything with `params` for statsmodels' results before it looks for the hooks.
    extractor = module.extractors.PluginExtractor()
    extractor.can_handle = lambda model: isinstance(model, TableAdapters)
    module.extractors._EXTRACTOR_REGISTRY.insert(0, extractor)


def _for_stargazer(results: TableAdapters) -> dict[str, Any]:
    frame = _fitted(results)
    absent = ["r2_adj", "pseudo_r2", "f_statistic", "f_p_value", "resid_std_err"]
    return {
        **dict.fromkeys(absent),
        "dependent_variable": _outcome(results),
        "cov_names": frame.index.to_numpy(),
        "cov_values": frame["coef"],
        "cov_std_err": frame["std_err"],
        "p_values": frame["pvalue"],
        "conf_int_low_values": frame["lower"],
        "conf_int_high_values": frame["upper"],
        "nobs": results.nobs,
        "r2": getattr(results, "rsquared", None),
        "ngroups": results.table_statistics()["clusters"],
        **{key: results.table_statistics()[key] for key in _ADDED},
        "degree_freedom": results.df_model,
        "degree_freedom_resid": results.df_resid,
    }


def _fitted(results: Coefficients) -> pd.DataFrame:
    """Return the fitted rows, and the dropped ones: all if they are few, or the mismeasured."""
    frame, support = results.summary_frame(), results.estimate.support
    dropped = np.setdiff1d(np.flatnonzero(frame["coef"] == 0), support)
    if len(dropped) > _MOST_DROPPED:
        dropped = np.intersect1d(dropped, results.model.design.mismeasured.columns)[:_MOST_DROPPED]
    if not len(dropped):
        return frame.iloc[support]
    cells, blank = frame.to_numpy(dtype=object, copy=True), _Word("-")
    cells[dropped] = np.array([_Word("dropped"), blank, blank, 1.0, blank, blank], dtype=object)
    shown = np.union1d(support, dropped)
    return pd.DataFrame(cells, frame.index, frame.columns, dtype=object).iloc[shown]


def _outcome(results: Coefficients) -> str:
    return results.model.endog_names + ("" if results.converged else " (NOT CONVERGED)")

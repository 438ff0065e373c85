"""What maketables and stargazer need of a result. Dropped terms are blank in both."""

from __future__ import annotations

import sys
from typing import Any

import pandas as pd

from mepenal.inference.coefficients import Coefficients


class TableAdapters(Coefficients):
    """The hooks that other packages' regression tables look for."""

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        names = ["b", "se", "t", "p", "ci95l", "ci95u"]
        return _fitted(self).set_axis(names, axis=1)

    @property
    def __maketables_depvar__(self) -> str:
        return _outcome(self)

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        return {"vcov_type": self.sampling.name}

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N"]

    def __maketables_stat__(self, key: str) -> Any:
        return {
            "N": self.nobs,
            "se_type": self.sampling.name,
            "n_clusters": self.n_groups,
        }.get(key)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # stargazer has no hook: it looks up `__class__` in a registry. Joining that registry here
        # works whichever package is imported first, and spares everyone else a slow import.
        translators = sys.modules.get("stargazer.translators")
        if hasattr(translators, "register_class"):
            translators.register_class(TableAdapters, _for_stargazer)  # type: ignore[union-attr]
        return type(self)


def _for_stargazer(results: Coefficients) -> dict[str, Any]:
    frame = _fitted(results)
    absent = ["r2", "r2_adj", "pseudo_r2", "f_statistic", "f_p_value", "resid_std_err"]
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
        "degree_freedom": results.df_model,
        "degree_freedom_resid": results.df_resid,
    }


def _fitted(results: Coefficients) -> pd.DataFrame:
    return results.summary_frame().iloc[results.estimate.support]


def _outcome(results: Coefficients) -> str:
    return results.model.endog_names + ("" if results.converged else " (NOT CONVERGED)")

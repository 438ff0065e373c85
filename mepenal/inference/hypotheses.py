"""Tests of linear hypotheses, in statsmodels' containers."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from statsmodels.stats.contrast import ContrastResults, WaldTestResults

from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Estimate
from mepenal.inference.contrasts import Contrasts
from mepenal.linalg.arrays import Floats
from mepenal.variance.wald import wald_pvalue


class _Restrictions(ContrastResults):
    """Tests whose intervals need not be an estimate plus or minus a margin."""

    contrasts: Contrasts

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper limits of each left side."""
        return self.contrasts.limits(alpha)


def t_test(contrasts: Contrasts, null: Floats, df_resid: int) -> ContrastResults:
    """Test each restriction by itself."""
    effect, sd, df = contrasts.effect, contrasts.bse, np.min(contrasts.df)
    if np.isfinite(df):
        found = _Restrictions(effect=effect, t=(effect - null) / sd, sd=sd, df_denom=df)
    else:
        keywords = {"df_denom": df_resid, "distribution": "norm"}
        found = _Restrictions(effect=effect, statistic=(effect - null) / sd, sd=sd, **keywords)
    found.contrasts, found.pvalue = contrasts, contrasts.pvalues(null).squeeze()
    return found


def wald_test(
    contrasts: Contrasts, null: Floats, df_resid: int, use_f: bool | None
) -> ContrastResults:
    """Test the restrictions jointly, leaving out any that the others imply."""
    statistic, count, df, pvalue = contrasts.joint_test(null)
    wald, student = statistic * count, bool(np.isfinite(df))
    if use_f or (use_f is None and student):
        found = ContrastResults(F=statistic, df_num=count, df_denom=df if student else df_resid)
    else:
        keywords = {"distribution": "chi2", "distargs": (count,)}
        found = ContrastResults(chi2=wald, statistic=wald, df_denom=count, **keywords)
    # Another distribution than the fit's own is used as asked, unless a robust set rejects less.
    robust = not np.isclose(pvalue, wald_pvalue(wald, int(count), df), rtol=1e-6, atol=0)
    if robust or use_f is None or use_f == student:
        found.pvalue = np.float64(pvalue)
    return found


def term_tests(
    estimate: Estimate, terms: Mapping[str, list[int]], df_resid: int, use_f: bool
) -> WaldTestResults:
    """Test the columns of each term jointly."""
    if estimate.reported.cov is None:
        raise EstimationError("This fit has no standard errors; its summary says why.")
    rows = []
    for columns in terms.values():
        contrasts = Contrasts.coefficients(estimate, np.array(columns))
        if (cov := contrasts.claims[-1].cov).axes is None or not cov.joints:
            rows.append([np.nan, np.nan, len(columns), np.nan])
            continue
        test = wald_test(contrasts, np.zeros(len(columns)), df_resid, use_f)
        count = test.df_num if use_f else test.df_denom
        rows.append([float(test.statistic), float(test.pvalue), count, test.df_denom])
    table = pd.DataFrame(rows, list(terms), ["statistic", "pvalue", "df_constraint", "df_denom"])
    table = table if use_f else table.drop(columns="df_denom")
    return WaldTestResults(None, "F" if use_f else "chi2", None, table=table)

"""Each Python package's way to do each job. speed.py runs this file once for each of them.

A contender takes the data and returns the call to time. Imports are local because adelie has an
environment of its own, and because the cost of importing is itself measured.
"""

import json
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from timing import best_seconds, peak_mebibytes

LEVELS = 100
REPLICATES = 1000


def load(folder):
    """Read the column-major table that speed.py wrote: y, x, z and w, side by side."""
    job = SimpleNamespace(**json.loads((folder / "job.json").read_text()))
    job.table = np.fromfile(folder / "table.bin").reshape(-1, job.n).T
    y, job.x, job.z, job.w = np.split(job.table, np.cumsum([1, job.p, job.k]), axis=1)
    job.y, job.regressors = y[:, 0], job.table[:, 1 : 1 + job.p + job.k]
    job.factors = np.fromfile(folder / "factors.bin", np.int32).reshape(-1, job.n)
    job.extra = np.fromfile(folder / "extra.bin")
    job.wide = job.k > job.n
    job.ratio = 0.05 if job.wide else 0.001
    return job


def frame_and_terms(job):
    import pandas as pd

    blocks = {"x": job.p, "z": job.k, "w": job.w.shape[1]}
    names = [[f"{letter}{j + 1}" for j in range(count)] for letter, count in blocks.items()]
    frame = pd.DataFrame(job.table, columns=["y", *names[0], *names[1], *names[2]], copy=False)
    for j, codes in enumerate(job.factors, 1):
        frame[f"f{j}"] = codes
        names[1] += [] if job.task == "absorb" else [f"C(f{j})"]
    return frame, *(" + ".join(block) for block in names)


def fitted(job, model):
    """Fit a model, and ask for what the job's peers give."""
    if job.task in ("path", "cv"):
        return model.fit(criterion="cv" if job.task == "cv" else None, protect=False).params
    if job.task == "summary":
        return str(model.fit().summary())
    return (model.fit() if job.task == "default" else model.fit(penalty=None)).bse


def keywords(job):
    rows = {}
    if job.task == "absorb":
        rows = {"absorb": ["f1", "f2"], "groups": "f1"}
    if job.task == "survey":
        cluster = np.arange(job.n) // 50
        rows = {"weights": job.extra, "groups": cluster, "strata": cluster // 10}
    return {"family": job.family, **rows}


def riv_arrays(job):
    from mepenal import RIV

    return lambda: fitted(job, RIV(job.y, job.z, job.x, job.w, **keywords(job)))


def riv_formula(job):
    from mepenal import RIV

    frame, x, z, w = frame_and_terms(job)
    return lambda: fitted(job, RIV.from_formula(f"y ~ {z} | {x} | {w}", frame, **keywords(job)))


def glm_arrays(job):
    from mepenal import PenalizedGLM, Surv

    def call():
        y = Surv(job.y, job.extra) if job.family == "cox" else job.y
        return fitted(job, PenalizedGLM(y, job.regressors, **keywords(job)))

    return call


def glm_formula(job):
    from mepenal import PenalizedGLM

    frame, x, z, _ = frame_and_terms(job)
    return lambda: fitted(job, PenalizedGLM.from_formula(f"y ~ {x} + {z}", frame, **keywords(job)))


def simex(job):
    from mepenal import SIMEX
    from mepenal.errors import Known

    frame, x, z, _ = frame_and_terms(job)
    errors = Known(var={x: job.error_var})
    formula = f"y ~ {x} + {z}"
    if job.family == "cox":
        frame["event"], formula = job.extra, f"Surv(y, event) ~ {x} + {z}"
    return lambda: fitted(job, SIMEX.from_formula(formula, frame, errors, **keywords(job)))


def riv_bootstrap(job):
    from mepenal import RIV

    return lambda: RIV(job.y, job.z, job.x, job.w).fit(protect=False).bootstrap(REPLICATES)


def standardised_columns(job):
    """Return the peers' regressors, after a first stage if the outcome is Gaussian."""
    # The fitted x goes in the place of x, so that the data are copied once.
    columns = job.table[:, 1:] - job.table[:, 1:].mean(axis=0)
    if job.family == "gaussian":
        first = columns[:, job.p + job.k * job.wide :]
        x = columns[:, : job.p]
        x[:] = first @ np.linalg.solve(first.T @ first, first.T @ x)
    regressors = columns[:, : job.p + job.k]
    regressors /= np.sqrt(np.einsum("ij,ij->j", regressors, regressors) / job.n)
    return regressors


def least_bic(job, deviance, sizes):
    fit = job.n * np.log(deviance) if job.family == "gaussian" else deviance
    return np.argmin(fit + np.log(job.n) * sizes)


def best_by_gram(job, betas, gram, xy, y):
    rss = y @ y + (betas * (gram @ betas - 2 * xy[:, None])).sum(axis=0)
    return betas[:, least_bic(job, rss, (betas != 0).sum(axis=0))]


def scikit_learn(job):
    from sklearn.linear_model import LassoCV, lasso_path

    def path():
        x, y = standardised_columns(job), job.y - job.y.mean()
        settings = {"eps": job.ratio, "alphas": LEVELS, "copy_X": False}
        if job.task == "cv":
            return LassoCV(cv=10, **settings).fit(x, y).coef_
        betas = lasso_path(x, y, **settings)[1]
        used = betas.any(axis=1) if job.wide else slice(None)
        return best_by_gram(job, betas[used], x[:, used].T @ x[:, used], y @ x[:, used], y)

    return path


def scikit_learn_unchecked(job):
    """An expert's call: one Gram matrix for the path and BIC, and no checks on the input."""
    from sklearn.linear_model import lasso_path

    def path():
        x, y = standardised_columns(job), job.y - job.y.mean()
        gram, xy = x.T @ x, y @ x
        settings = {"eps": job.ratio, "alphas": LEVELS, "copy_X": False, "check_input": False}
        betas = lasso_path(x, y, precompute=gram, Xy=xy, **settings)[1]
        return best_by_gram(job, betas, gram, xy, y)

    return path


def skglm(job):
    from skglm import datafits, penalties, solvers

    losses = {"gaussian": "Quadratic", "binomial": "Logistic", "poisson": "Poisson"}
    loss = getattr(datafits, losses[job.family])()
    method = solvers.AndersonCD if job.family == "gaussian" else solvers.ProxNewton
    solver = method(tol=1e-4, fit_intercept=True, warm_start=True)
    y = 2 * job.y - 1 if job.family == "binomial" else job.y

    def path():
        x = standardised_columns(job)
        top = np.abs(x.T @ job.y).max() / job.n
        beta, eta, fits = np.zeros(x.shape[1] + 1), np.zeros(job.n), []
        for alpha in np.geomspace(top, top * job.ratio, LEVELS):
            beta = solver.solve(x, y, loss, penalties.L1(alpha), beta, eta)[0]
            fits.append((2 * job.n * loss.value(y, beta, eta), np.count_nonzero(beta), beta.copy()))
        deviance, sizes, betas = map(np.array, zip(*fits, strict=True))
        return betas[least_bic(job, deviance, sizes)]

    return path


def adelie(job, by_gram=False):
    import adelie as ad

    settings = {"min_ratio": job.ratio, "lmda_path_size": LEVELS, "progress_bar": False}

    def path():
        x, glm = standardised_columns(job), getattr(ad.glm, job.family)(job.y)
        if job.task == "cv":
            return ad.cv_grpnet(x, glm, n_folds=10, seed=0, **settings).best_idx
        if by_gram:
            gram, y = x.T @ x, job.y - job.y.mean()
            state = ad.gaussian_cov(gram.T / job.n, y @ x / job.n, **settings)
            return best_by_gram(job, state.betas.toarray().T, gram, y @ x, y)
        state = ad.grpnet(x, glm, **settings)
        deviance = 2 * job.n * (state.loss_null - state.loss_full) * (1 - state.devs)
        return state.betas[least_bic(job, deviance, np.diff(state.betas.indptr))]

    return path


def adelie_by_gram(job):
    """An expert's call: one Gram matrix for the path and BIC."""
    return adelie(job, by_gram=True)


def linearmodels(job):
    from linearmodels.iv import IV2SLS

    frame, x, z, w = frame_and_terms(job)
    return lambda: IV2SLS.from_formula(f"y ~ 1 + {z} + [{x} ~ {w}]", frame).fit().std_errors


def pyfixest(job):
    """Absorb the factors. It takes one mismeasured variable, so any others count as exact."""
    import pyfixest as pf

    frame, x, z, w = frame_and_terms(job)
    z, vcov = z.partition(" + C(")[0], {"CRV1": "f1"} if job.task == "absorb" else "hetero"
    if job.family == "poisson":
        return lambda: pf.fepois(f"y ~ {x} + {z} | f1 + f2", frame, vcov=vcov).se()
    first, *others = x.split(" + ")
    formula = f"y ~ {' + '.join([*others, z])} | f1 + f2 | {first} ~ {w}"
    return lambda: pf.feols(formula, frame, vcov=vcov).se()


def double_ml(job):
    """One coefficient's interval, from one instrument and lassos at a plug-in penalty."""
    from doubleml import DoubleMLData, DoubleMLPLIV
    from sklearn.linear_model import Lasso

    def call():
        lasso = Lasso(np.sqrt(2 * np.log(job.k) / job.n))
        data = DoubleMLData.from_arrays(job.regressors[:, 1:], job.y, job.x[:, 0], job.w[:, 0])
        return DoubleMLPLIV(data, lasso, lasso, lasso).fit().confint()

    return call


def lifelines(job):
    """Model-based errors; its robust ones take time in the square of the rows."""
    from lifelines import CoxPHFitter

    frame = frame_and_terms(job)[0].iloc[:, : 1 + job.p + job.k].assign(event=job.extra)
    return lambda: CoxPHFitter().fit(frame, "y", "event").standard_errors_


def linearmodels_bootstrap(job):
    from linearmodels.iv import IV2SLS

    blocks = job.y, np.column_stack([np.ones(job.n), job.z]), job.x, job.w
    resamples = np.random.default_rng(0).integers(job.n, size=(REPLICATES, job.n))
    return lambda: [IV2SLS(*(block[rows] for block in blocks)).fit().params for rows in resamples]


def main(contender, folder, budget):
    """Print the best time of a call (none if the budget is zero), the total and the peak."""
    warnings.simplefilter("ignore")
    call = globals()[contender](load(Path(folder)))
    call()
    best = best_seconds(call, float(budget), at_least=1) if float(budget) else 0
    print(best, time.process_time(), peak_mebibytes())


if __name__ == "__main__":
    main(*sys.argv[1:])

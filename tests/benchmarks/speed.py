"""Time mepenal beside its peers, each in a process of its own on one thread.

    python tests/benchmarks/speed.py [--program PATTERN=PATH] [--rst FILE] [JOB ...]

Our times cover the constructor and the fit. A selection ends at ``fit(protect=False).params``,
a default fit at its printed summary, and the others at their standard errors. The penalised peers
fit a first stage, a lasso path of 100 levels and BIC. The ratio is the fastest peer's time over
ours, unless the target names a peer.

It needs Linux; adelie, scikit-learn, skglm, linearmodels, pyfixest, lifelines and DoubleML; and R
with glmnet, AER, fixest, survival, survey, jsonlite and OpenBLAS. A peer that fails is reported.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pandas as pd
from timing import single_thread_environment

from mepenal import datasets, simulate

HERE = Path(__file__).parent
R_CONTENDERS = {"glmnet", "aer", "fixest", "simex_loop", "coxph_fit", "svyglm"}
LABELS = {
    "riv_arrays": "RIV, arrays",
    "riv_formula": "RIV, formula",
    "riv_bootstrap": "RIV",
    "glm_arrays": "PenalizedGLM, arrays",
    "glm_formula": "PenalizedGLM, formula",
    "simex": "SIMEX",
    "scikit_learn": "scikit-learn",
    "scikit_learn_unchecked": "scikit-learn by Gram",
    "adelie_by_gram": "adelie by Gram",
    "aer": "AER",
    "simex_loop": "R loop",
    "linearmodels_bootstrap": "linearmodels",
    "double_ml": "DoubleML",
    "coxph_fit": "coxph.fit",
}
PATHS, BY_GRAM = ("adelie", "glmnet"), ("scikit_learn_unchecked", "adelie_by_gram")
# A call that takes longer than this is timed in the first round alone.
SLOW_MILLISECONDS = 1000
SLOPES = {"gaussian": 1.0, "binomial": 0.5, "poisson": 0.25, "cox": 0.3}


@dataclass(frozen=True)
class Job:
    """A workload. `ours` gives each of our calls its target: the ratio to reach, or a ceiling."""

    title: str
    ours: dict
    peers: tuple
    shape: tuple | None = None
    family: str = "gaussian"
    task: str = "path"
    #: The peer that the target refers to, if not the best.
    against: str | None = None
    measure: str = "call"
    #: The number of levels of each factor.
    factors: tuple = ()
    #: The number of mismeasured columns.
    mismeasured: int = 3


def sized(title, ours, peers, shape, *rest, **more):
    return Job("{} {:,} x {:,}".format(title, *shape), ours, peers, shape, *rest, **more)


def gaussian(title, shape, target, task="path", **more):
    ours = {"riv_arrays": target} | ({"riv_formula": target} if task == "path" else {})
    peers = ("scikit_learn", *PATHS) + BY_GRAM * (shape[0] > shape[1] and task != "cv")
    peers += ("double_ml",) if task == "summary" else ("skglm",) * (task == "cv")
    return sized(title, ours, peers, shape, task=task, **more)


def glm(title, family, shape):
    return sized(f"Selection, {title}", {"glm_arrays": 4, "riv_arrays": 1}, PATHS, shape, family)


def default_logit(shape, target):
    return sized("Default, logit", {"riv_arrays": target}, PATHS, shape, "binomial", "summary")


def cox(title, shape, task, *peers):
    return sized(title, {"glm_arrays": 2}, peers, shape, "cox", task, mismeasured=1)


def unpenalised(shape, target):
    ours, peers = {"riv_formula": target}, ("linearmodels", "aer")
    return sized("No penalty", ours, peers, shape, task="unpenalised", against=peers[0])


def fixed_effects(title, family, call, absorbs):
    rest = {call: 2}, ("fixest", "pyfixest")
    if absorbs:
        more = {"factors": (100_000, 20), "mismeasured": 1}
        return sized(f"Absorbed, {title}", *rest, (1_000_000, 5), family, "absorb", **more)
    return sized(f"Factors, {title}", *rest, (200_000, 7), family, "unpenalised", factors=(500, 20))


def simex(title, family, shape=(2000, 5), target=15):
    rest = {"simex": target}, ("simex_loop",), shape, family, "simex"
    return sized(f"SIMEX, {title}", *rest, mismeasured=1)


SMALL, ONE_CALL = (200, 7), {"riv_formula": 1}
JOBS = {
    "gaussian-small": gaussian("Selection, Gaussian", SMALL, 1, against="adelie"),
    "gaussian-medium": gaussian("Selection, Gaussian", (5000, 200), 2),
    "gaussian-tall": gaussian("Selection, Gaussian", (500_000, 50), 3),
    "gaussian-wide": gaussian("Selection, Gaussian", (500, 5000), 4),
    "cv": gaussian("10-fold CV", (5000, 200), 8, "cv", against="scikit_learn"),
    "logit-medium": glm("logit", "binomial", (5000, 200)),
    "logit-tall": glm("logit", "binomial", (100_000, 50)),
    "poisson-medium": glm("Poisson", "poisson", (5000, 200)),
    "poisson-tall": glm("Poisson", "poisson", (100_000, 50)),
    "cox-medium": cox("Selection, Cox", (5000, 50), "path", "glmnet"),
    "cox-tall": cox("Selection, Cox", (100_000, 20), "path", "glmnet"),
    "bootstrap": Job(
        "1,000 resamples, diabetes", {"riv_bootstrap": 5}, ("linearmodels_bootstrap",)
    ),
    "default-small": gaussian("Default, Gaussian", (300, 10), 10, "summary", against="double_ml"),
    "default-medium": gaussian("Default, Gaussian", (4000, 240), 1, "summary"),
    "default-tall": gaussian("Default, Gaussian", (300_000, 70), 1.5, "summary"),
    "default-wide": gaussian("Default, Gaussian", (400, 3000), 1.5, "summary"),
    "default-logit-medium": default_logit((4000, 240), 2),
    "default-logit-tall": default_logit((80_000, 60), 1.5),
    "unpenalised-small": unpenalised(SMALL, 2),
    "unpenalised-tall": unpenalised((500_000, 50), 20),
    "cox-plain-medium": cox("No penalty, Cox", (5000, 50), "unpenalised", "coxph_fit", "lifelines"),
    "cox-plain-tall": cox(
        "No penalty, Cox", (100_000, 20), "unpenalised", "coxph_fit", "lifelines"
    ),
    "survey": sized(
        "Survey logit", {"glm_formula": 10}, ("svyglm",), (20_000, 20), "binomial", "survey"
    ),
    "absorbed-gaussian": fixed_effects("2SLS", "gaussian", "riv_formula", absorbs=True),
    "absorbed-poisson": fixed_effects("Poisson", "poisson", "glm_formula", absorbs=True),
    "factors-gaussian": fixed_effects("2SLS", "gaussian", "riv_formula", absorbs=False),
    "factors-poisson": fixed_effects("Poisson", "poisson", "glm_formula", absorbs=False),
    "simex-gaussian": simex("Gaussian", "gaussian"),
    "simex-logit": simex("logit", "binomial"),
    "simex-cox": simex("Cox", "cox", (5000, 50), 50),
    "start": Job(
        "New process", ONE_CALL, ("linearmodels",), SMALL, task="default", measure="process"
    ),
    "compile": Job(
        "New process, compiling",
        {"riv_formula": 5000},
        (),
        SMALL,
        task="default",
        measure="compile",
    ),
    "memory": sized(
        "Peak MiB",
        {"riv_arrays": 1, "riv_formula": 1},
        ("scikit_learn",),
        (500_000, 50),
        task="default",
        measure="memory",
    ),
}


def write_data(job, folder):
    """Write the data where every contender can read it."""
    rng, event = np.random.default_rng(1), None
    if job.shape is None:
        names = ["sbp", "bmi", "age", "chol", "hdl", "waist", "hip"]
        table, p, k = datasets.load_diabetes()[names].dropna().to_numpy(float), 1, 3
    else:
        (n, k), p, size = job.shape, job.mismeasured, SLOPES[job.family]
        draw = simulate.MeasurementError(
            n=n,
            family=job.family,
            x_params=(size, -size, size)[:p],
            z_params=(size, 0, -size, 0, size),
            n_exact=k,
            n_instruments=5,
            rho=0.5,
            positions=(1, 3, 5, 7, 9),
            u_var=0.5,
        )(rng=0)
        y = draw.endog
        if job.family == "cox":
            y, event = y.T
        table = np.column_stack([y, draw.observed, draw.instruments])
    # The one further column holds a Cox model's events, or else a survey's weights.
    extra = rng.uniform(1, 3, len(table)) if event is None else np.asarray(event, float)
    extra.tofile(folder / "extra.bin")
    codes = np.array([rng.integers(count, size=len(table)) for count in job.factors], np.int32)
    for count, own in zip(job.factors, codes, strict=True):
        effects, y = rng.uniform(0.5, 1, count)[own], table[:, 0]
        y[:] = y + effects if job.family == "gaussian" else rng.binomial(y.astype(int), effects)
    codes.tofile(folder / "factors.bin")
    np.ascontiguousarray(table.T).tofile(folder / "table.bin")
    facts = {"n": len(table), "p": p, "k": k, "family": job.family, "task": job.task}
    (folder / "job.json").write_text(json.dumps(facts | {"error_var": 1.0}))


def launch(contender, folder, budget, options, **variables):
    """Return a contender's best call and whole process in CPU milliseconds, and its peak MiB."""
    in_r = contender in R_CONTENDERS
    program = ["Rscript" if in_r else sys.executable, HERE / f"contenders.{'R' if in_r else 'py'}"]
    for pattern, path in (given.split("=", 1) for given in options.program):
        if fnmatch(contender, pattern):
            program[0] = path
    environment = single_thread_environment() | variables
    command = [*program, contender, folder, str(budget)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    best, total, peak = map(float, done.stdout.split()[-3:])
    return {"call": 1000 * best, "process": 1000 * total, "memory": peak}


def measure(job, contender, folder, options):
    if job.measure == "call":
        return launch(contender, folder, options.seconds, options)["call"]
    if job.measure == "compile":
        empty = tempfile.mkdtemp(dir=folder)
        return launch(contender, folder, 0, options, NUMBA_CACHE_DIR=empty)["process"]
    return launch(contender, folder, 0, options)[job.measure]


def measure_all(job, options):
    """Return each contender's best figure. They take turns, as a machine's speed drifts."""
    figures, turns = {}, (*job.ours, *job.peers) * options.rounds
    with tempfile.TemporaryDirectory() as name:
        write_data(job, Path(name))
        for contender in turns:
            best = figures.get(contender, np.inf)
            slow = job.measure == "call" and SLOW_MILLISECONDS < best < np.inf
            if slow or any(fnmatch(contender, pattern) for pattern in options.skip):
                continue
            try:
                figures[contender] = min(best, measure(job, contender, Path(name), options))
            except (subprocess.CalledProcessError, FileNotFoundError) as error:
                reason = getattr(error, "stderr", "").strip().rpartition("\n")[2] or error
                print(f"{job.title}: {contender} failed: {reason}", file=sys.stderr)
    return figures


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def compare(job, figures):
    """Return a row of the report for each of our calls."""
    peers = {name: figures[name] for name in job.peers if name in figures}
    order = sorted(peers, key=peers.get)
    listed = {name: f"{LABELS.get(name, name)} {number(peers[name])}" for name in order}
    decisive = [text for name, text in listed.items() if name in (order[0], job.against)]
    baseline = (
        peers.get(job.against, np.nan) if job.against else min(peers.values(), default=np.nan)
    )
    others, rows = [text for text in listed.values() if text not in decisive], []
    for call, target in job.ours.items():
        ours = figures.get(call, np.nan)
        if job.measure == "compile":
            goal, margin = f"under {target:,}", target / ours
        else:
            goal = f"{target}x {LABELS.get(job.against, job.against) or ''}".strip()
            margin = baseline / ours / target
        rows.append(
            {
                "Job": job.title,
                "Call": LABELS[call],
                "mepenal": "" if np.isnan(ours) else number(ours),
                "Ratio": "" if np.isnan(baseline / ours) else f"{baseline / ours:.1f}x",
                "Target": goal,
                "Met": "" if np.isnan(margin) else "yes" if margin >= 1 else "no",
                "Peers": "" if rows else "; ".join(decisive),
                "Others": "" if rows else "; ".join(others),
            }
        )
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=["*"], help=f"patterns over {', '.join(JOBS)}")
    parser.add_argument(
        "--program", action="append", default=[], help="PATTERN=PATH: some peers' Python or Rscript"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the turns of each contender")
    parser.add_argument("--skip", action="append", default=[], help="a pattern over contenders")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each call, a round")
    parser.add_argument("--rst", type=Path, help="write the table to this file too")
    options = parser.parse_args()
    chosen = [name for name in JOBS if any(fnmatch(name, pattern) for pattern in options.jobs)]
    if not chosen:
        parser.error(f"no such job; choose from {', '.join(JOBS)}")
    rows = []
    print("Times are CPU milliseconds.")
    for name in chosen:
        for row in compare(JOBS[name], measure_all(JOBS[name], options)):
            print("{:34} {:22} {:>7} {:>7}  {:16} {:3}  {}  {}".format(*row.values()), flush=True)
            rows.append(row)
    if options.rst:
        report = pd.DataFrame(rows).drop(columns="Others")
        report["Job"] = report["Job"].mask(report["Job"].duplicated(), "")
        lines = ["   " + line for line in report.to_csv(index=False).splitlines()]
        options.rst.write_text("\n".join([".. csv-table::", "   :header-rows: 1", "", *lines, ""]))


if __name__ == "__main__":
    main()

"""Time mepenal beside its peers, each in a process of its own on one thread.

    python tests/benchmarks/speed.py [--adelie PYTHON] [--fixest RSCRIPT] [--rst FILE] [JOB ...]

mepenal's times cover the constructor, the default fit and the standard errors. The penalised
peers fit a first stage, a lasso path of 100 levels and BIC. The ratio is the fastest peer's time
over ours, unless the target names a peer.

It needs Linux; adelie, scikit-learn, skglm, linearmodels and pyfixest; and R with glmnet, AER,
fixest, jsonlite and OpenBLAS. A peer that fails is reported.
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
R_CONTENDERS = {"glmnet", "aer", "fixest", "simex_loop"}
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
    "linearmodels_bootstrap": "linearmodels by arrays",
    "linearmodels_formula_bootstrap": "linearmodels by formula",
}
LASSO = ("scikit_learn", "adelie", "glmnet", "skglm")
# A call that takes longer than this is timed in the first round alone.
ROUNDS, SLOW_MILLISECONDS = 3, 4000
SLOPES = {"gaussian": 1.0, "binomial": 0.5, "poisson": 0.25}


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


def gaussian(n, k, target, title="Gaussian", **more):
    ours = {"riv_arrays": target, "riv_formula": target}
    expert = () if k > n or "task" in more else ("scikit_learn_unchecked", "adelie_by_gram")
    return Job(f"{title} {n:,} x {k:,}", ours, LASSO + expert, (n, k), **more)


def glm(title, family, n, k):
    ours = {"glm_arrays": 2, "glm_formula": 2, "riv_arrays": 1}
    return Job(f"{title} {n:,} x {k:,}", ours, LASSO[1:], (n, k), family)


def unpenalised(n, k, target):
    title, peers = f"No penalty {n:,} x {k:,}", ("linearmodels", "aer")
    return Job(title, {"riv_formula": target}, peers, (n, k), task="unpenalised", against=peers[0])


def fixed_effects(title, family, call):
    title, peers = f"Factors, {title} 200,000 x 7", ("fixest", "pyfixest")
    return Job(title, {call: 2}, peers, (200_000, 7), family, "unpenalised", factors=(500, 20))


def simex(title, family):
    return Job(
        f"SIMEX, {title} 2,000 x 5", {"simex": 15}, ("simex_loop",), (2000, 5), family, "simex"
    )


JOBS = {
    "gaussian-small": gaussian(200, 7, 4, against="scikit_learn"),
    "gaussian-medium": gaussian(5000, 200, 2),
    "gaussian-tall": gaussian(500_000, 50, 2.5),
    "gaussian-wide": gaussian(500, 5000, 2),
    "cv": gaussian(5000, 200, 8, "10-fold CV", task="cv"),
    "logit-medium": glm("Logit", "binomial", 5000, 200),
    "logit-tall": glm("Logit", "binomial", 100_000, 50),
    "poisson-medium": glm("Poisson", "poisson", 5000, 200),
    "poisson-tall": glm("Poisson", "poisson", 100_000, 50),
    "unpenalised-tall": unpenalised(500_000, 50, 20),
    "unpenalised-small": unpenalised(200, 7, 2),
    "factors-gaussian": fixed_effects("Gaussian", "gaussian", "riv_formula"),
    "factors-poisson": fixed_effects("Poisson", "poisson", "glm_formula"),
    "simex-gaussian": simex("Gaussian", "gaussian"),
    "simex-logit": simex("logit", "binomial"),
    "bootstrap": Job(
        "1,000 resamples, diabetes",
        {"riv_bootstrap": 5},
        ("linearmodels_bootstrap", "linearmodels_formula_bootstrap"),
    ),
    "start": Job(
        "New process", {"riv_formula": 1}, ("linearmodels", "skglm"), (200, 7), measure="process"
    ),
    "compile": Job(
        "New process, compiling", {"riv_formula": 10_000}, (), (200, 7), measure="compile"
    ),
    "memory": Job(
        "Peak MiB 500,000 x 50",
        {"riv_arrays": 450, "riv_formula": 450},
        LASSO[:3],
        (500_000, 50),
        measure="memory",
    ),
}


def write_data(job, folder):
    """Write the data where every contender can read it."""
    if job.shape is None:
        names = ["sbp", "bmi", "age", "chol", "hdl", "waist", "hip"]
        table, p, k = datasets.load_diabetes()[names].dropna().to_numpy(float), 1, 3
    else:
        (n, k), size = job.shape, SLOPES[job.family]
        p = 1 if job.task == "simex" else 3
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
        table = np.column_stack([draw.endog, draw.observed, draw.instruments])
    rng = np.random.default_rng(1)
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
    if contender in R_CONTENDERS:
        program = [options.fixest if contender == "fixest" else "Rscript", HERE / "contenders.R"]
    else:
        program = [
            options.adelie if contender.startswith("adelie") else sys.executable,
            HERE / "contenders.py",
        ]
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
    figures, turns = {}, (*job.ours, *job.peers) * ROUNDS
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
    listed = "; ".join(
        f"{LABELS.get(name, name)} {number(peers[name])}" for name in sorted(peers, key=peers.get)
    )
    baseline = (
        peers.get(job.against, np.nan) if job.against else min(peers.values(), default=np.nan)
    )
    rows = []
    for call, target in job.ours.items():
        ours = figures.get(call, np.nan)
        if job.measure in ("memory", "compile"):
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
                "Peers": "" if rows else listed,
            }
        )
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=["*"], help=f"patterns over {', '.join(JOBS)}")
    parser.add_argument("--adelie", default=sys.executable, help="a Python that has adelie")
    parser.add_argument("--fixest", default="Rscript", help="an Rscript that has fixest")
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
            print("{:26} {:22} {:>7} {:>7}  {:16} {:3}  {}".format(*row.values()), flush=True)
            rows.append(row)
    if options.rst:
        report = pd.DataFrame(rows)
        report["Job"] = report["Job"].mask(report["Job"].duplicated(), "")
        lines = ["   " + line for line in report.to_csv(index=False).splitlines()]
        options.rst.write_text("\n".join([".. csv-table::", "   :header-rows: 1", "", *lines, ""]))


if __name__ == "__main__":
    main()

"""Fit Parquet files that are far larger than the workers' memory.

python tests/studies/dask_scale.py [--rows 20000000] [--workers 2]

The files, about 400 bytes a row, go in a temporary folder that is removed afterwards.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

from mepenal import RIV, CorrectedGLM, PenalizedGLM
from mepenal.errors import Known

ROWS_IN_FILE = 200_000
EXACT = [f"z{j}" for j in range(1, 47)]
TRUTH = {"x": 2.0, "z1": 1.0, "z2": -0.5}


def write(folder, rows):
    for seed in range(rows // ROWS_IN_FILE):
        rng = np.random.default_rng(seed)
        values = rng.standard_normal((50, ROWS_IN_FILE)).T
        data = pd.DataFrame(values, columns=["y", "x", "w1", "w2", *EXACT], copy=False)
        true = data.w1 + data.w2 + 0.5 * data.z1 + rng.standard_normal(ROWS_IN_FILE)
        data["x"] += true
        data["y"] += TRUTH["x"] * true + TRUTH["z1"] * data.z1 + TRUTH["z2"] * data.z2
        data.to_parquet(folder / f"{seed}.parquet", compression=None, use_dictionary=False)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    formula = "y ~ x + " + " + ".join(EXACT)
    models = {
        "RIV": lambda data: RIV.from_formula("y ~ . + [x ~ w1 + w2]", data),
        "PenalizedGLM": lambda data: PenalizedGLM.from_formula(formula, data),
        "CorrectedGLM": lambda data: CorrectedGLM.from_formula(formula, data, Known(var={"x": 1})),
    }
    cluster = LocalCluster(
        n_workers=arguments.workers,
        threads_per_worker=1,
        memory_limit="1GiB",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client, tempfile.TemporaryDirectory() as folder:
        write(Path(folder), arguments.rows)
        data = dd.read_parquet(folder)
        workers = set(client.nthreads())
        print(f"{'model':14}{'rows':>12}{'seconds':>9}{'slope':>8}{'se':>8}  selected")
        for label, build in models.items():
            start = time.perf_counter()
            results = build(data).fit()
            seconds, slope, se = time.perf_counter() - start, results.params.x, results.bse.x
            row = f"{label:14}{results.nobs:12,}{seconds:9.0f}{slope:8.4f}{se:8.4f}"
            print(f"{row}  {results.selected}", flush=True)
        print(f"True slope {TRUTH['x']}. Peak MiB: client {peak_mib():.0f}, workers", end=" ")
        print(*(f"{peak:.0f}" for peak in client.run(peak_mib).values()))
        print("Workers restarted:", len(workers - set(client.nthreads())))


if __name__ == "__main__":
    main()

"""Coverage of the intervals that the default summary prints, on every design in this folder.

python tests/studies/default_coverage.py [--runs N] [--seconds S] [--jobs N] [--csv FILE] [PATTERN]

A pattern such as "instruments/*" picks designs. With --seconds, a design stops once it has had that
much processor time. With --csv, the rows replace those of the same names in that file. With
--resume FOLDER, the runs are kept there, and a later call adds to them.
"""

import argparse
import time
import warnings
import zlib
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from mepenal.exceptions import FAILURES
from mepenal.inference.contrasts import Contrasts

LEAST_COVERAGE, MOST_SIGNIFICANT = 0.92, 0.07


def all_designs():
    """Each takes a generator, and returns a model, keywords of fit, the truth and the exposure."""
    return {
        f"{path.stem.removeprefix('designs_')}/{name}": design
        for path in sorted(Path(__file__).parent.glob("designs_*.py"))
        for name, design in import_module(path.stem).DESIGNS.items()
    }


def one_run(design, rng):
    """Return the figures of one sample, or None if the fit gives no intervals."""
    try:
        model, options, truth, exposure = design(rng)
        results = model.fit(**options)
    except FAILURES:
        return None
    reference, names = results.estimate.reported, results.params.index
    if reference.cov is None:
        return None
    place, fitted = names.get_loc(exposure), results.estimate.support
    limits, whole = results.conf_int().to_numpy(copy=True), np.full((len(names), 2), np.nan)
    # The summary gives a dropped term the interval that it has with all the terms in.
    wanted = np.union1d(np.setdiff1d(reference.support, fitted), [place])
    wanted = np.intersect1d(wanted, reference.support)
    whole[wanted] = np.column_stack(
        Contrasts.coefficients(reference, wanted).claims[-1].limits(0.05)
    )
    limits = np.where(np.isnan(limits), whole, limits)
    true = truth.reindex(names).to_numpy(float, copy=True)
    if reference.comparable is not None:  # Without a product, its factors' slopes are at the mean.
        at_mean = reference.comparable @ np.nan_to_num(true[reference.support])
        true[reference.support] += at_mean - np.nan_to_num(true[reference.support])
    missed = (limits[:, 0] > true) | (limits[:, 1] < true)
    with np.errstate(invalid="ignore"):
        width = np.ptp(limits[place]) / np.ptp(whole[place])
    errors = dict(zip(reference.support, reference.cov.bse, strict=True))
    return {
        "missed": names[missed].tolist(),
        "exposure": not (missed[place] or np.isnan(limits[place]).any()),
        "truth": true[place],
        "error": results.params.iloc[place] - true[place],
        "se": errors.get(place, np.nan),
        "width": width,
        "infinite": np.isinf(limits[place]).any(),
    }


def study(name, runs, seconds, folder):
    design, start, seed = all_designs()[name], time.process_time(), zlib.crc32(name.encode())
    kept = folder and folder / f"{seed}.pickle"
    found = pd.read_pickle(kept) if kept and kept.exists() else []
    with warnings.catch_warnings(action="ignore"):
        while len(found) < runs and time.process_time() < start + seconds:
            found.append(one_run(design, np.random.default_rng([seed, len(found)])))
    if kept:
        pd.to_pickle(found, kept)
    fits = pd.DataFrame([each for each in found if each is not None])
    row = {"Design": name, "Runs": len(found), "Refused": 100 - 100 * len(fits) / len(found)}
    if fits.empty:
        return row
    misses = fits.missed.explode().value_counts()
    covered = fits.exposure.mean()
    worst = min(1 - max(misses, default=0) / len(fits), covered)
    null = (fits.truth == 0).all()
    allowance = 2 * np.sqrt(LEAST_COVERAGE * (1 - LEAST_COVERAGE) / len(fits))
    passes = worst >= LEAST_COVERAGE - allowance
    passes &= not null or 1 - covered <= MOST_SIGNIFICANT + allowance
    return row | {
        "Exposure": 100 * covered,
        "Worst": 100 * worst,
        "Significant": 100 * (1 - covered) if null else np.nan,
        "Bias": fits.error.mean() / fits.se.mean(),
        "Bias %": np.nan if null else 100 * (fits.error / fits.truth).median(),
        "Width": fits.width[np.isfinite(fits.width)].mean(),
        "Infinite": 100 * fits.infinite.mean(),
        "Met": "yes" if passes else "NO",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=np.inf)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--resume", type=Path)
    given, designs = parser.parse_args(), all_designs()
    names = [name for name in designs if any(fnmatch(name, each) for each in given.patterns)]
    tasks = (delayed(study)(name, given.runs, given.seconds, given.resume) for name in names)
    for row in Parallel(given.jobs, return_as="generator")(tasks):
        table = pd.DataFrame([row]).set_index("Design").round({"Bias": 2, "Width": 2})
        table = table.round(dict.fromkeys(table.columns.difference(["Bias", "Width"]), 1))
        print(table.to_csv(header=row["Design"] == names[0]), end="", flush=True)
        if given.csv is not None:
            if given.csv.exists():
                table = pd.concat([pd.read_csv(given.csv, index_col="Design"), table])
            table = table[~table.index.duplicated(keep="last")]
            table.loc[[name for name in designs if name in table.index]].to_csv(given.csv)


if __name__ == "__main__":
    main()

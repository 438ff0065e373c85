"""Rerun the published tables and figures, and write them for the replication page.

python docs/replication/run.py                          everything, at full size
python docs/replication/run.py --replications 50 "he-*"   some of it, quickly
"""

import argparse
import time
from fnmatch import fnmatch
from pathlib import Path

import figures
import he
import real_data
import song
import xue

PARTS = xue.TABLES | figures.FIGURES | song.TABLES | he.TABLES | real_data.ANALYSES


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["*"], help=f"patterns over {', '.join(PARTS)}")
    parser.add_argument("--replications", type=int, help="in place of each source's own number")
    parser.add_argument("--jobs", type=int, default=-1, help="workers; by default one a core")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    chosen = [name for name in PARTS if any(fnmatch(name, pattern) for pattern in options.parts)]
    if not chosen:
        parser.error(f"no such part; choose from {', '.join(PARTS)}")
    options.output.mkdir(parents=True, exist_ok=True)
    for name in chosen:
        start, part = time.perf_counter(), PARTS[name]
        part.write(options.output / name, options.replications or part.replications, options.jobs)
        print(f"{name:20} {time.perf_counter() - start:6.1f} s", flush=True)


if __name__ == "__main__":
    main()

"""Selection with 500 rows, 5,000 exact columns and three mismeasured ones.

Usage: python tests/studies/wide.py [REPLICATIONS]
"""

import sys

from mepenal import simulate

if __name__ == "__main__":
    estimators = {"default": simulate.riv(), "naive": simulate.naive()}
    scores = simulate.run(["wide"], estimators, int(sys.argv[1]) if len(sys.argv) > 1 else 100)
    print(simulate.table(scores, "fp", "fn", "mcc", "failed").to_string())
